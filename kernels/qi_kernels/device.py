"""What kernels need to know of a GPU."""

from dataclasses import dataclass

import torch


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
        found = torch.cuda.get_device_properties(torch.cuda.current_device())
        capability = 10 * found.major + found.minor
        sms = sms or found.multi_processor_count
        return cls(found.name, capability, sms, found.shared_memory_per_block_optin, portable)

    @property
    def dependent_launch(self) -> bool:
        return self.capability >= 90 and not self.portable
