"""What kernels need to know of a GPU."""

import ctypes
from dataclasses import dataclass
from typing import Any

import torch

OLDEST_CAPABILITY = 80
CACHE_PREFER_SHARED = 1


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    sms: int
    shared_bytes: int
    portable: bool = False
    """Use only what Orin has: no TMA and no dependent launch."""

    @classmethod
    def current(cls, sms: int | None = None, portable: bool = False) -> "Gpu":
        found: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
        capability = 10 * found.major + found.minor
        count = sms or found.multi_processor_count
        return cls(found.name, capability, count, found.shared_memory_per_block_optin, portable)

    @property
    def dependent_launch(self) -> bool:
        return self.capability >= 90 and not self.portable


def prefer_shared_memory() -> None:
    """An SM divides its memory between L1 and shared only while it is idle.

    A small kernel that took the larger L1 would keep the next, large one from starting beside it.
    """
    torch.cuda.synchronize()  # Makes the context current.
    if status := ctypes.CDLL("libcuda.so.1").cuCtxSetCacheConfig(CACHE_PREFER_SHARED):
        raise RuntimeError(f"cuCtxSetCacheConfig failed with CUDA error {status}")
