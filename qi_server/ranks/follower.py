"""A rank other than the first. Its engine repeats what the first's is asked, and it ends with the first."""

import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch

from qi_models.files import first_line
from qi_models.interface import Options
from qi_models.registry import open_model
from qi_models.shares import Share
from qi_server.backend import Backend
from qi_server.engine import Engine
from qi_server.ranks.sums import Sums
from qi_server.settings import PolicySettings


class Brief(NamedTuple):
    model: str
    settings: PolicySettings
    share: Share
    store_path: str
    threads: int


def main() -> None:
    # A terminal and systemd signal every process. The first rank may still have a call to finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    pipe = Connection(int(sys.argv[1]))
    orders: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(pipe, orders), daemon=True).start()
    try:
        _follow(pipe, orders)
    except Exception as error:
        with suppress(OSError):
            pipe.send(first_line(error))
    finally:
        os._exit(1)


def _listen(pipe: Connection, orders: SimpleQueue[Any]) -> None:
    """On a thread of its own, so that the process ends even while it waits for a sum."""
    try:
        while True:
            orders.put(pipe.recv())
    finally:
        os._exit(0)


def _follow(pipe: Connection, orders: SimpleQueue[Any]) -> None:
    name, settings, share, store_path, threads = orders.get()
    torch.set_num_threads(threads)
    if settings.device == "cuda":
        torch.cuda.set_device(share.rank)
    model, backend = open_model(name, Options.among(settings)), Backend.choose(settings)
    backend.require_room(share.parameters(model))
    pipe.send(None)
    orders.get()
    with backend.active():
        sums = Sums(share, store_path, backend.ops.device, settings.rank_timeout)
        pipe.send(None)
        network = share.build(
            model, backend.ops, sums.over_parts, sums.over_branches, batch=settings.max_batch
        )
        engine = Engine(
            network, backend, len(model.processor.signature.cameras), max_batch=settings.max_batch
        )
        pipe.send(None)
        while True:
            method, arguments = orders.get()
            with sums.being("skipped" if method == "tune" else "made"):
                if method == "load":
                    _load(engine, arguments)
                else:
                    getattr(engine, method)(*arguments)
            if method == "tune":
                pipe.send(None)


def _load(engine: Engine, blocks: list[bytes]) -> None:
    if engine.backend.gpu:
        engine.backend.stream.synchronize()  # The last call may still read the slots.
    for slot, block in zip(engine.slots, blocks, strict=False):
        slot.host.numpy()[: len(block)], slot.end = np.frombuffer(block, np.uint8), len(block)
    engine.load(*engine.slots[: len(blocks)])


def quietly(*_: object) -> None:
    """A follower's progress is not shown."""
