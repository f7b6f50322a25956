"""Sums over ranks, by NCCL between GPUs and by gloo between CPUs. Both stay on the loopback interface.

The groups are torch's own classes, so a program's default process group is left alone.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from qi_models.shares import Share

distributed: Any = torch.distributed
Mode = Literal["refused", "skipped", "made"]
CONNECT_SECONDS = 60


class Sums:
    def __init__(self, share: Share, store_path: str, device: torch.device, seconds: float) -> None:
        """All ranks must come here at about the same time."""
        self._mode: Mode = "refused"
        self._groups: dict[str, Any] = {}
        store = distributed.FileStore(store_path)
        store.set_timeout(timeout := timedelta(seconds=CONNECT_SECONDS + seconds))
        for name, others, place, size in (
            ("parts", share.branch, share.part, share.parts),
            ("branches", share.part, share.branch, share.branches),
        ):
            if size > 1:
                own = distributed.PrefixStore(f"{name}-{others}", store)
                self._groups[name] = _connect(own, place, size, device, timeout)
                # NCCL connects at its first use, which must not be in a capture.
                self._groups[name].allreduce([torch.zeros(1, device=device)]).wait()
        self.over_parts, self.over_branches = (
            partial(self._add_up, "parts"),
            partial(self._add_up, "branches"),
        )

    @contextmanager
    def being(self, mode: Mode) -> Iterator[None]:
        """They are made while all ranks do the same, and skipped while one times its kernels."""
        self._mode = mode
        try:
            yield
        finally:
            self._mode = "refused"

    def abort(self) -> None:
        """From any thread. It ends the kernels that wait for a rank."""
        for group in self._groups.values():
            group.abort()

    def _add_up(self, name: str, tensor: Tensor) -> None:
        if self._mode == "refused":
            raise RuntimeError("a model on several GPUs runs only through its engine")
        if self._mode == "made":
            self._groups[name].allreduce([tensor]).wait()


def _connect(store: Any, place: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        return distributed.ProcessGroupNCCL(store, place, size)
    gloo = distributed.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname="127.0.0.1")], timeout
    return gloo(store, place, size, options)
