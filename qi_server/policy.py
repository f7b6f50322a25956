"""A loaded model: an observation in, an action chunk out. Transports call this, and so can a program."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from os import PathLike
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import torch

from qi_models.errors import LoadError, RequestError
from qi_models.files import first_line, validate
from qi_models.interface import Model, Options
from qi_models.registry import open_model
from qi_server.backend import Backend
from qi_server.engine import Engine
from qi_server.observation import ObservationReader
from qi_server.progress import Report, show_progress
from qi_server.samples import sample_observation
from qi_server.settings import PolicySettings

log = logging.getLogger(__name__)

T = TypeVar("T")
OLDEST_TORCH = (2, 10)


class Policy:
    def __init__(self, name: str, settings: PolicySettings) -> None:
        if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
            raise LoadError(f"torch {torch.__version__} is too old; Qi needs 2.10 or newer")
        self.backend = Backend.choose(settings)
        options = Options(
            settings.preset,
            settings.tokenizer,
            settings.steps,
            settings.optional_cameras,
            settings.lerobot_version,
        )
        self.model = open_model(name, options)
        self.reader = ObservationReader(self.model.processor.signature)
        self.metadata = self._describe(self.model)
        self._lock = threading.Lock()
        self._thread = None if self.backend.gpu else ThreadPoolExecutor(1, "qi-cpu")
        self.backend.require_room(self.model.parameters)
        if self.model.random:
            log.warning("%s has random weights: its actions mean nothing, and must not move a robot", name)
        try:
            with self.backend.active(), show_progress() as report:
                self._start(settings, report)
        except torch.OutOfMemoryError as error:
            raise LoadError(f"too little memory: {first_line(error)}") from error
        except RequestError as error:
            raise LoadError(f"the first inference failed: {error}") from error

    @classmethod
    def load(cls, model: str | PathLike[str], **settings: Any) -> "Policy":
        """`model` is a folder, a hub id or `random:FAMILY`; the keywords are those of `PolicySettings`."""
        return cls(str(model), validate(settings, PolicySettings, "Policy.load"))

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `actions` and `policy_timing`, or raises `RequestError`. Threads take turns."""
        with self._lock, np.errstate(all="ignore"):
            started = perf_counter()
            checked = self.reader.read(observation)
            call = self.model.processor.encode(checked)
            with self.backend.active():
                self.engine.upload(call)
                uploaded = perf_counter()
                output = self._compute(self.engine.run, call.variant)
            computed = perf_counter()
            actions = self.model.processor.decode(output, checked)
            # The raw output is checked too, because clipping a gripper would hide an infinity.
            if not (np.isfinite(output).all() and np.isfinite(actions).all()):
                hint = "; fp16 may have overflowed, so try bf16" if self.backend.precision == "fp16" else ""
                raise RequestError(f"actions: the model gave NaN or infinity{hint}", "invalid_output")
        timing = {
            "preprocess_ms": 1e3 * (uploaded - started),
            "infer_ms": 1e3 * (computed - uploaded),
            "postprocess_ms": 1e3 * (perf_counter() - computed),
        }
        return {"actions": actions, "policy_timing": timing}

    def _compute(self, work: Callable[..., T], *arguments: Any) -> T:
        """On a CPU, torch is only ever called from one thread.

        Each caller would get an OpenMP pool of its own, and with more threads than cores OpenMP puts them
        to sleep between operations.
        """
        return self._thread.submit(work, *arguments).result() if self._thread else work(*arguments)

    def _start(self, settings: PolicySettings, report: Report) -> None:
        on_read = partial(report, "Loading weights")
        network = self._compute(partial(self.model.build, self.backend.ops, on_read=on_read))
        self.engine = Engine(network, self.backend, len(self.model.processor.signature.cameras))
        sample = sample_observation(self.metadata["inputs"], seed=0, prompt="wait")
        if self.backend.gpu:
            samples = self.model.processor.samples(self.reader.read(sample))
            self.engine.tune(samples, settings.cache_dir, settings.tuning_seconds, report)
            self.engine.capture(samples, report)
        report("Warming up", 0, 1)
        self.infer(sample)

    def _describe(self, model: Model) -> dict[str, Any]:
        signature = model.processor.signature
        return self.reader.layout.metadata | {
            "inputs": self.reader.inputs(),
            "horizon": signature.noise_shape[0],
            "action_dim": signature.action_dim,
            "noise_shape": list(signature.noise_shape),
            "family": model.family,
            "precision": self.backend.precision,
            "steps": model.steps,
            "device": self.backend.gpu.name if self.backend.gpu else "cpu",
            "random_weights": model.random,
            "qi_version": version("qi-server"),
        }
