"""Compiles full-size models' kernels for one GPU, without it. Prints each kernel's shared memory."""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from qi_kernels.delta import DeltaRule
from qi_kernels.device import Gpu
from qi_kernels.tuned import TunedOps
from qi_models.fastwam import network as fastwam
from qi_models.interface import Options
from qi_models.pi.network import Variant
from qi_models.registry import open_model


class OwnKernels(TunedOps):
    def candidates(self, site):
        return sorted(super().candidates(site), key=lambda tactic: tactic.kernel == "cublas")


gpu = Gpu("absent", *map(int, sys.argv[1:]))
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
    )
)
# Between them they use every kernel. Other families add only shapes.
code, compiled = torch.float8_e4m3fn if gpu.capability >= 89 else torch.int8, []
for name, variant, its_code in (
    ("pi0", Variant(2, 16), None),
    ("pi05", Variant(2, 16), None),
    ("fastwam", fastwam.Variant(48), code),
):
    ops = OwnKernels(torch.device("meta"), torch.bfloat16, gpu, its_code)
    ops.compiled = compiled
    network = open_model(f"random:{name}", Options(preset="libero", steps=1)).build(ops)
    inputs = {
        key: torch.empty(shape, dtype=kind, device="meta") for key, (shape, kind) in network.buffers.items()
    }
    value = torch.empty(1, 1024, dtype=torch.uint8, device="meta")
    for stage in network.stages(inputs, variant, brief=True).values():
        value = stage(value)
rule = DeltaRule(ops.floats(4, 8192), ops.floats(32), ops.floats(32), ops.floats(128), key_heads=16)
ops.gated_delta(ops.empty(1, 3421, 12352), rule)
print(json.dumps(list({(k.src.fn.module.split("gpu.")[1], k.metadata.shared) for k in compiled})))
