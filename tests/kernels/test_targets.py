"""Each GPU that Qi claims has a whole set of kernels, which compile for it and fit its shared memory."""

import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from itertools import product
from pathlib import Path

import pytest
import triton

from qi_kernels.candidates import GLUON_RELEASE, candidates
from qi_kernels.device import Gpu
from qi_kernels.tactics import Site

# Capability, SMs and KiB of shared memory for a block.
GPUS = {
    "A100": (80, 108, 163),
    "Orin": (87, 16, 163),
    "RTX4090": (89, 128, 99),
    "H100": (90, 132, 227),
    "Thor": (110, 20, 227),
    "RTX5090": (120, 170, 99),
}


@pytest.mark.parametrize("name", GPUS)
def test_kernels_compile_and_fit(name):
    capability, sms, kib = GPUS[name]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    if name == "Thor":
        ptxas = str(distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/ptxas"))
        environment |= {"TRITON_PTXAS_PATH": ptxas, "TRITON_PTXAS_BLACKWELL_PATH": ptxas}
    command = [
        sys.executable,
        Path(__file__).with_name("compile_for.py"),
        *map(str, (capability, sms, kib * 1024)),
    ]
    kernels = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    expected = {"patchify", "matmul", "joins", "attention", "flow", "pixels", "delta"}
    if name == "H100" and triton.__version__.startswith(GLUON_RELEASE):
        expected |= {f"hopper.{module}" for module in ("attention", "registers", "resident", "streaming")}
    assert {module for module, _ in kernels} == expected
    assert max(shared for _, shared in kernels) <= kib * 1024


@pytest.mark.parametrize("name", GPUS)
def test_every_shape_has_a_candidate(name):
    capability, sms, kib = GPUS[name]
    kinds, sizes = ("plain", "gated", "rotary", "residual"), (32, 1024, 1152, 16384)
    for count, rows in product((8, sms), (16, 32, 48, 64, 80, 272, 1232)):
        sites = [Site(kind, rows, width, depth) for kind, width, depth in product(kinds, sizes, sizes)]
        sites += [Site("attention", rows, dim, 600, 1, shared) for dim, shared in ((72, 1), (256, 8))]
        sites += [site._replace(weight_bytes=1, input_bytes=size) for site in sites[:-2] for size in (1, 2)]
        for site in sites:
            found = candidates(site, Gpu(name, capability, count, kib * 1024))
            assert found and all(tactic.stages >= 2 for tactic in found if site.kind != "attention"), site
