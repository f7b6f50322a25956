"""Which device, precision and operations a model runs on."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import torch

from qi_kernels.cpu import CpuOps
from qi_kernels.device import OLDEST_CAPABILITY, Gpu, prefer_shared_memory
from qi_kernels.ops import Ops
from qi_models.errors import LoadError
from qi_server.settings import PolicySettings

PRECISIONS = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
    "int8": torch.int8,
}
"""What the weights are stored in."""
FP8_CAPABILITY = 89
SM_GROUP = 8
WORKING_SHARE = 0.08
"""Buffers and activations, beside the weights."""


@dataclass(frozen=True)
class Backend:
    ops: Ops
    precision: str
    gpu: Gpu | None = None
    stream: Any = None

    @classmethod
    def choose(cls, settings: PolicySettings) -> "Backend":
        if settings.device == "cpu" or not torch.cuda.is_available():
            if settings.device == "cuda" or settings.sms:
                reason = "finds no GPU or driver" if torch.version.cuda else "was built without CUDA"
                raise LoadError(f"--device cuda and --sms need a GPU; torch {torch.__version__} {reason}")
            precision = settings.precision or "fp32"
            dtype, code = _types(precision, torch.float32)
            kind = CpuOps if CpuOps.runs(dtype) and settings.kernels != "portable" else Ops
            return cls(kind(torch.device("cpu"), dtype, code), precision)

        from qi_kernels.tuned import TunedOps  # A CPU build of torch has no Triton.

        gpu = Gpu.current(settings.sms, settings.kernels == "portable")
        if gpu.capability < OLDEST_CAPABILITY:
            raise LoadError(f"{gpu.name} is older than Ampere, which the kernels need; use --device cpu")
        if settings.precision == "fp8" and gpu.capability < FP8_CAPABILITY:
            raise LoadError(
                f"--precision fp8: {gpu.name} has no fp8 arithmetic, which came with Ada; use int8"
            )
        if gpu.dependent_launch:
            prefer_shared_memory()
        stream = _confined_stream(settings.sms) if settings.sms else torch.cuda.Stream()
        precision = settings.precision or "bf16"
        dtype, code = _types(precision, torch.bfloat16)
        return cls(TunedOps(torch.device("cuda"), dtype, gpu, code), precision, gpu, stream)

    def active(self) -> AbstractContextManager[object]:
        """All work for this backend happens inside, in whichever thread."""
        if not self.gpu:
            return nullcontext()
        # As `torch.cuda.stream` would, without its 30 microseconds of Python.
        return torch.Stream(self.stream.stream_id, self.stream.device_index, self.stream.device_type)

    def free_bytes(self) -> int:
        # On a Jetson, CUDA counts the page cache as used, though the kernel gives it up on demand.
        if self.gpu and not torch.cuda.get_device_properties(self.ops.device).is_integrated:
            return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return psutil.virtual_memory().available

    def require_room(self, parameters: int) -> None:
        needed, free = (
            parameters * PRECISIONS[self.precision].itemsize * (1 + WORKING_SHARE),
            self.free_bytes(),
        )
        if needed > free:
            raise LoadError(
                f"too little memory: the model needs {needed / 1e9:.1f} GB in {self.precision}, "
                f"and {free / 1e9:.1f} GB are free on the {self.ops.device.type} device"
            )


def _types(precision: str, default: torch.dtype) -> tuple[torch.dtype, torch.dtype | None]:
    """Of the activations, and of the weights if they are in 8 bits."""
    stored = PRECISIONS[precision]
    return (default, stored) if stored.itemsize == 1 else (stored, None)


@cache
def _confined_stream(sms: int) -> Any:
    from torch.cuda.green_contexts import GreenContext

    most = Gpu.current().sms
    if sms % SM_GROUP or sms > most:
        raise LoadError(f"--sms {sms}: it must be a multiple of {SM_GROUP}, and at most {most}")
    context: Any = GreenContext.create(sms, torch.cuda.current_device())
    # Never destroyed: torch aborts if it frees pinned memory that a destroyed context's stream has used.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(context))
    return context.Stream()
