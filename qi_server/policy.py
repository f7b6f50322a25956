"""A loaded model: an observation in, an action chunk out. Transports call this, and so can a program."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from os import PathLike
from time import perf_counter, sleep
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from qi_models.errors import LoadError, RequestError
from qi_models.files import first_line, validate
from qi_models.interface import WARM_UP_PROMPT, Floats, Model, Options
from qi_models.registry import open_model
from qi_server.backend import Backend
from qi_server.calls import Chunk, Flight, Learning, Request
from qi_server.checks.kernels import StartupCheck
from qi_server.engine import Engine, Warm
from qi_server.frames import FramePredictor
from qi_server.limits import Limits
from qi_server.metadata import describe_policy
from qi_server.motion import MotionReader
from qi_server.noise import Noise
from qi_server.observation import ObservationReader
from qi_server.progress import Report, show_progress
from qi_server.ranges import StateWatch
from qi_server.ranks.leader import Leader, find_share
from qi_server.recorder import Recorder
from qi_server.rollouts import Exploration, Rollouts
from qi_server.samples import sample_observation
from qi_server.settings import PolicySettings
from qi_server.slots import BATCHES, FreeSlots
from qi_server.updates import NO_UPDATES, Updater
from qi_server.verify import is_plain
from qi_server.warm_up import learn_prompts, require_warm_start, time_batches

log = logging.getLogger(__name__)

T = TypeVar("T")
OLDEST_TORCH = (2, 10)
IDLE_SECONDS = 0.0005
NO_FRAMES = "frames: they need a world model, loaded with predict_frames"


class Policy:
    def __init__(
        self, model: str | Model, settings: PolicySettings, on_progress: Report | None = None
    ) -> None:
        if tuple(map(int, torch.__version__.split(".")[:2])) < OLDEST_TORCH:
            raise LoadError(f"torch {torch.__version__} is too old; Qi needs 2.10 or newer")
        self.model = model if isinstance(model, Model) else open_model(model, Options.among(settings))
        if "onnx_providers" in self.model.metadata and settings.device == "auto":
            settings = settings.model_copy(update={"device": "cpu"})  # ONNX Runtime has the accelerator.
        self.backend = Backend.choose(settings)
        self.reader = ObservationReader(self.model.processor.signature)
        self.motions = MotionReader(self.model, settings)
        self.limits = Limits(settings, self.model.processor.signature, self.reader.layout)
        self.metadata = describe_policy(self, settings)
        self.recorder: Recorder | None = None
        self.frames: FramePredictor | None = None
        self.updater: Updater | None = None
        self.weights_version = 0
        """It only changes under `engine_lock`."""
        self._watch: StateWatch | None = None
        self.engine_lock = threading.Lock()
        self._thread = None if self.backend.gpu else ThreadPoolExecutor(1, "qi-cpu")
        self._name = model if isinstance(model, str) else None
        self._share = find_share(self._name, self.model, settings, self.backend)
        parameters = self._share.parameters(self.model) if self._share else self.model.parameters
        self.backend.require_room(parameters * (1 + settings.weight_updates))
        if self.model.random:
            log.warning("The model has random weights: its actions mean nothing, and must not move a robot")
        try:
            with self.backend.active(), show_progress(on_progress) as report:
                self._start(settings, report)
                if settings.weight_updates:
                    report("Reserving memory for updates", 0, 1)
                    self.updater = Updater(self, self._name, settings)
        except torch.OutOfMemoryError as error:
            raise LoadError(f"too little memory: {first_line(error)}") from error
        except RequestError as error:
            raise LoadError(f"the first inference failed: {error}") from error
        # Only now, because the warm-up's state is made up.
        self._watch = StateWatch(self.model.processor.signature)

    @classmethod
    def load(cls, model: str | PathLike[str], **settings: Any) -> "Policy":
        """`model` is a folder, a hub id or `random:FAMILY`; the keywords are those of `PolicySettings`."""
        return cls(str(model), validate(settings, PolicySettings, "Policy.load"))

    def infer(self, observation: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `actions` and `policy_timing`, or raises `RequestError`. Threads take turns."""
        while True:
            try:
                with self.prepare(observation) as request:
                    self.steer(request)
                    (result,) = self.run([request])
            except Learning as learning:
                learning.future.result()
                continue
            if isinstance(result, Exception):
                raise result
            return result.reply()

    def infer_batch(
        self,
        observations: Mapping[str, Any],
        exploration: Exploration | None = None,
        generator: torch.Generator | None = None,
    ) -> dict[str, Any]:
        """As `infer`, with a row for each environment in each tensor. The results stay on the device."""
        return self._rollouts.infer(observations, exploration, generator)

    @cached_property
    def _rollouts(self) -> Rollouts:
        return Rollouts(self)

    def update_weights(
        self,
        source: Mapping[str, torch.Tensor] | str | PathLike[str] | None = None,
        version: int | None = None,
    ) -> int:
        """From a state dict, a checkpoint, or the loaded one again. After a `LoadError`, nothing changed."""
        if not self.updater:
            raise LoadError(NO_UPDATES)
        return self.updater.update(source, version)

    def predict_frames(
        self, observation: Mapping[str, Any], is_wanted: Callable[[], bool] = lambda: True
    ) -> NDArray[np.uint8] | None:
        """The present frame and those that the model expects, as [frames, height, width, 3].

        It only works while no call does, and gives None as soon as the frames are not wanted.
        """
        if not self.frames:
            raise RequestError(NO_FRAMES)
        with np.errstate(all="ignore"):
            call = self.model.processor.encode(self.reader.read(observation))
        version = self.weights_version
        with self.frames.predicting(call) as slices:
            for work in slices:
                while (wanted := is_wanted()) and not self.is_idle():
                    sleep(IDLE_SECONDS)
                if not wanted:
                    return None
                with self.engine_lock:
                    if self.weights_version != version:
                        return None  # Its slices so far were the old weights'.
                    self.compute(work)
            return self.frames.result()

    @property
    def lost(self) -> str | None:
        """Why no call can succeed again, if one of several GPUs' processes has been lost."""
        return self.engine.team.lost if isinstance(self.engine, Leader) else None

    def is_idle(self) -> bool:
        return self._slots.are_all()

    def prepare(self, message: Mapping[str, Any], noise: Noise | None = None, wait: bool = True) -> Request:
        """All that can be done while another call runs. Use the request in a `with` block.

        It raises `Learning` rather than hold a slot while a new prompt is encoded, and `queue.Empty`
        if it is not to `wait` for one.
        """
        slot, noise = self._slots.take(wait), noise or self.reader.noise
        started = perf_counter()
        try:
            with np.errstate(all="ignore"):
                observation = self.reader.read(message, noise)
                if (learn := self.model.learn_prompts) and (future := learn([observation.prompt])):
                    raise Learning(future)
                call = self.model.processor.encode(observation)
                if slot not in self._slots.large and not slot.holds(call):
                    slot = self._slots.trade_for_large(slot, wait)
                slot.write(call)
        except BaseException:
            self._slots.put(slot)
            raise
        return Request(message, observation, call.variant, noise, slot, self._slots, perf_counter() - started)

    def steer(self, request: Request, history: Mapping[str, Any] | None = None) -> None:
        """`history` holds what the caller knows of the motion under way, as fields of an observation."""
        started, observation = perf_counter(), request.observation
        if history:
            request.message = {**request.message, **history}
        with np.errstate(all="ignore"):
            request.motion, request.is_steered = self.motions.read(request.message), True
            if prefix := self.motions.for_sampler(request.motion, observation.noise):
                request.slot.write_arrays(self.model.processor.encode_prefix(prefix, observation))
        request.seconds += perf_counter() - started

    def run(self, requests: Sequence[Request]) -> list[Chunk | Exception]:
        """As many as one of the engine's `batch_sizes`, each steered and able to join the others."""
        with self.engine_lock:
            return self.compute(lambda: self.finish(self.launch(requests)))

    def launch(self, requests: Sequence[Request]) -> Flight:
        """The first half of `run`. Hold `engine_lock` until `finish` has returned."""
        launched, sizes = perf_counter(), max([request.variant for request in requests])
        variant = Warm(sizes) if requests[0].is_warm else sizes
        with self.backend.active():
            self.engine.load(*[request.slot for request in requests])
            self.engine.launch(variant)
        # What needs no output is done while the GPU works.
        far_states = []
        with np.errstate(all="ignore"):
            for request in requests:
                request.noise.draw_ahead(self.reader.signature.noise_shape)
                far_states.append(bool(self._watch and self._watch.is_far(request.observation.state)))
        return Flight(requests, variant, far_states, launched)

    def finish(self, flight: Flight) -> list[Chunk | Exception]:
        """Waits for the network, unless the engine `is_done`. One request's fault is returned as its own."""
        with self.backend.active():
            outputs = self.engine.run_batch(flight.variant)
        computed = perf_counter()
        results: list[Chunk | Exception] = []
        for request, output, far_state in zip(flight.requests, outputs, flight.far_states, strict=True):
            started = perf_counter()
            try:
                actions, limited = self._actions(request, output)
                reasoning = self.model.explain(output) if self.model.explain else None
            except Exception as error:
                results.append(error)
                continue
            notes = (request.motion, limited, far_state, self.weights_version, reasoning)
            seconds = (request.seconds, computed - flight.launched, perf_counter() - started)
            results.append(Chunk(actions, *notes, flight.launched, *seconds))
        return results

    def _actions(self, request: Request, output: Floats) -> tuple[Floats, dict[str, int]]:
        processor, observation = self.model.processor, request.observation
        with np.errstate(all="ignore"):
            actions = processor.decode(output, observation)
        # The raw output is checked too, because clipping a gripper would hide an infinity.
        if not (_is_finite(output) and _is_finite(actions)):
            if self.recorder:
                self.recorder.add(request.message, observation.noise, None)
            hint = "; fp16 may have overflowed, so try bf16" if self.backend.precision == "fp16" else ""
            raise RequestError(f"actions: the model gave NaN or infinity{hint}", "invalid_output")
        actions = processor.signature.switched(actions)
        actions, limited = self.limits.apply(actions, observation.state, request.motion)
        if self.recorder:
            self.recorder.add(request.message, observation.noise, actions)
        return actions, limited

    def compute(self, work: Callable[..., T], *arguments: Any) -> T:
        """On a CPU, torch is only ever called from one thread.

        Each caller would get an OpenMP pool of its own, and with more threads than cores OpenMP puts them
        to sleep between operations.
        """
        return self._thread.submit(work, *arguments).result() if self._thread else work(*arguments)

    def _start(self, settings: PolicySettings, report: Report) -> None:
        prompt = self.reader.signature.made_up_prompt(WARM_UP_PROMPT)
        learn_prompts(self.model, [*settings.tasks, prompt], report)
        check = None
        if settings.self_check and not is_plain(self.backend):
            report("Preparing the self-check", 0, 1)
            check = self.compute(StartupCheck, self.model, self.backend, self.reader, settings.cache_dir)
        self.engine = self.compute(self._build, settings, partial(report, "Loading weights"))
        self._slots = FreeSlots(self.engine.slots)
        sample = sample_observation(self.metadata["inputs"], seed=0, prompt=prompt)
        self.sample = sample | {"last_action": self.limits.allowed_action}
        if self.backend.gpu:
            samples = self.model.processor.samples(self.reader.read(sample))
            self.engine.tune(samples, settings.cache_dir, settings.tuning_seconds, report)
            self.engine.capture(samples, report, bool(settings.warm_start))
        if settings.predict_frames:
            report("Preparing to predict frames", 0, 1)
            call = self.model.processor.encode(self.reader.read(sample))
            self.frames = self.compute(FramePredictor, self.engine.network, self.backend, call)
        report("Warming up", 0, 1)
        if check:
            self.compute(check.run, self.engine)
        if settings.warm_start and not self.motions.clamps:
            self.compute(require_warm_start, self)
        times = {size: time_batches(self, size) for size in self.engine.batch_sizes}
        self.batch_seconds = {size: min(seconds) for size, seconds in times.items()}
        self.warm_up_seconds = max(map(max, times.values()))

    def _build(self, settings: PolicySettings, on_read: Callable[[int, int], None]) -> Engine:
        if self._name and self._share:
            return Leader(self._name, self.model, settings, self.backend, self._share, on_read)
        network = self.model.build(self.backend.ops, on_read=on_read, batch=settings.max_batch)
        cameras = len(self.model.processor.signature.cameras)
        return Engine(network, self.backend, cameras, BATCHES, settings.max_batch)


def _is_finite(values: Floats) -> bool:
    return np.count_nonzero(np.isfinite(values)) == values.size
