"""The steps of an update: open, build, try, copy."""

import logging
import threading
from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from os import PathLike
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.files import first_line
from qi_models.interface import Network, Options
from qi_models.registry import open_model
from qi_models.state_dict import with_state_dict
from qi_models.weights import Builder, Rows, Tensors, expect
from qi_server.backend import Backend
from qi_server.engine import Engine
from qi_server.settings import PolicySettings
from qi_server.updates.reserve import Reserve, run_on_cpu
from qi_server.updates.twins import Differs, Pair, overwrite, pair_tensors, require_equal
from qi_server.verify import run_calls

if TYPE_CHECKING:
    from qi_server.policy import Policy

log = logging.getLogger(__name__)

NO_UPDATES = "weight updates need their memory from the start: load the model with weight_updates"
LAST_VERSION = 2**53
"""JSON and Prometheus hold no larger number exactly."""

Source = Mapping[str, Tensor] | str | PathLike[str] | None


class Updater:
    def __init__(self, policy: "Policy", name: str | None, settings: PolicySettings) -> None:
        """`name` is what the policy was loaded from."""
        if not isinstance(build := policy.model.build, Builder):
            raise LoadError(f"weight_updates: this model ({policy.model.format}) cannot be updated in place")
        self._policy, self._name, self._settings = policy, name, settings
        self._build: Builder[Network] = build
        self._turn = threading.Lock()
        self.applied = self.refused = 0
        self.pause_seconds = 0.0
        """For how long the last update kept calls from starting."""
        backend = policy.backend
        self._run = Reserve(backend, self._rehearse).run if backend.gpu else partial(run_on_cpu, backend)

    def update(self, source: Source, version: int | None) -> int:
        with self._turn:
            started, present = perf_counter(), self._policy.weights_version
            try:
                version = _next_version(present, version)
                self._apply(source, version)
            except LoadError as error:
                self.refused += 1
                log.error("The update was refused, and version %d still serves: %s", present, error)
                raise
            self.applied += 1
            times = perf_counter() - started, 1e3 * self.pause_seconds
            log.info("Weights of version %d serve, after %.1f s and a pause of %.1f ms", version, *times)
            return version

    def _apply(self, source: Source, version: int) -> None:
        faults: list[str] = []

        def work(backend: Backend) -> None:
            try:
                pairs = self._stage(tensors, backend)
            except Exception as error:
                # Only its text is kept: the traceback holds the staged network, and so the reserve.
                faults.append(_describe(error))
            else:
                self._swap(pairs, version)

        try:
            if isinstance(source, Mapping):
                stored, tensors = self._build.tensors, with_state_dict(self._build.tensors, source)
            else:
                stored = tensors = self._open(source)
        except Exception as error:  # Whatever a folder that is being rewritten brings, serving goes on.
            raise LoadError(_describe(error)) from error
        self._run(work)
        if faults:
            raise LoadError(faults[0])
        self._build = replace(self._build, tensors=stored)

    def _open(self, path: str | PathLike[str] | None) -> Tensors:
        """The processor and the graphs stay, so all but the weights must be as it was."""
        if not isinstance(name := self._name if path is None else path, str | PathLike):
            raise LoadError(f"got {type(name).__name__}, expected a state dict or a checkpoint's path")
        old, new = self._policy.model, open_model(str(name), Options.among(self._settings))
        if not isinstance(new.build, Builder) or (new.family, new.random) != (old.family, old.random):
            raise LoadError(f"{name} is {new.family} ({new.format}); {old.family} ({old.format}) is served")
        expect(new.build.tensors.shapes, self._build.tensors.shapes, str(name))
        try:
            require_equal(old.processor, new.processor, "processor")
            require_equal(self._build.arguments, new.build.arguments, "network")
        except Differs as place:
            raise LoadError(
                f"{name} differs in more than its weights, at {place}; "
                "another config, tokenizer or set of statistics needs a restart"
            ) from None
        return new.build.tensors

    def _rehearse(self, backend: Backend) -> None:
        self._stage(self._build.tensors, backend)

    def _stage(self, tensors: Tensors, backend: Backend) -> list[Pair]:
        """Returns once the device has finished."""
        policy, backend = self._policy, replace(backend, ops=copy(backend.ops))  # Operations have state.
        network = replace(self._build, tensors=_Finite(tensors))(backend.ops, batch=self._settings.max_batch)
        engine = Engine(network, backend, len(policy.model.processor.signature.cameras))
        processor = policy.model.comparable.processor
        observation = policy.reader.read(policy.sample | {"seed": 0})
        with np.errstate(all="ignore"):
            output = run_calls(engine, [processor.encode(observation)])[0]
            if not (np.isfinite(output).all() and np.isfinite(processor.decode(output, observation)).all()):
                raise LoadError("with these weights the model gives NaN or infinity")
        try:
            return pair_tensors(policy.engine.network, network, "network")
        except Differs as place:
            raise LoadError(f"these weights change {place}, which cannot be updated in place") from None

    def _swap(self, pairs: list[Pair], version: int) -> None:
        policy, backend = self._policy, self._policy.backend
        with policy.engine_lock, backend.active():
            started = perf_counter()
            overwrite(pairs)
            if policy.engine.prompts:
                policy.engine.prompts.forget()
            if backend.gpu:
                backend.stream.synchronize()
            policy.weights_version, self.pause_seconds = version, perf_counter() - started


class _Finite:
    """A trial call reads only a few rows of a table, so every tensor is checked too."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self.shapes, self.files = tensors, tensors.shapes, tensors.files

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        tensor = self._tensors.read(name, device, dtype, rows)
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise LoadError(f"{name} holds NaN or infinity in {str(dtype).removeprefix('torch.')}")
        return tensor


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, LoadError) else f"{type(error).__name__}: {first_line(error)}"


def _next_version(present: int, given: object) -> int:
    if given is None:
        return present + 1
    if not isinstance(given, int) or not present < given <= LAST_VERSION:
        raise LoadError(f"version: got {given!r:.40}, expected a whole number above the present {present}")
    return int(given)
