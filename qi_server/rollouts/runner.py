"""Runs a batch of any size on the engine's graphs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from qi_kernels.frames import used_bytes
from qi_models.errors import RequestError
from qi_models.interface import Call, Floats, Observation
from qi_models.units import HasUnits
from qi_server.motion import Motion
from qi_server.rollouts.batch import Batch, numpy_type, read_batch
from qi_server.rollouts.exploration import Exploration, draw
from qi_server.rollouts.lanes import Route, find_route, upload, write_arrays, write_tensors
from qi_server.staging import Slot

if TYPE_CHECKING:
    from qi_server.policy import Policy


class Rollouts:
    def __init__(self, policy: "Policy") -> None:
        self._policy, self._processor = policy, policy.model.processor
        self._device = policy.engine.memory.device
        self._units = self._processor.units(self._device) if isinstance(self._processor, HasUnits) else None
        bounds, dim = policy.limits.metadata, self._processor.signature.action_dim
        self._low, self._high = (
            upload(np.array(bounds.get(name, [free] * dim)), self._device)
            for name, free in (("action_min", -np.inf), ("action_max", np.inf))
        )
        self._limits_steps = "action_step" in bounds
        self._last_route: tuple[object, Route | None] = None, None

    def infer(
        self, message: Mapping[str, Any], exploration: Exploration | None, generator: torch.Generator | None
    ) -> dict[str, Any]:
        policy, units = self._policy, self._units
        batch = read_batch(message, policy.reader, self._device, generator)
        for prompt in dict.fromkeys(batch.prompts):
            while (learn := policy.model.learn_prompts) and (future := learn([prompt])):
                future.result()
        drawn = exploration and draw(exploration, policy.engine.network, batch.noise, generator)
        with np.errstate(all="ignore"):
            # Only the engine's `load` learns prompts.
            route = None if policy.engine.prompts else self._route(batch)
            observations, calls = self._encode(batch, route)
        tensors = {"noise": batch.noise} if route else {}
        if route and units:
            tensors["state"] = units.encode(batch.states)
        tensors = {name: tensors[name] for name in tensors.keys() & calls[0].arrays.keys()}
        tensors |= drawn.arrays if drawn else {}

        with policy.engine_lock:
            version = policy.weights_version
            outputs, steps = policy.compute(partial(self._run, batch, route, calls, tensors, bool(drawn)))
        if route and units and not self._limits_steps:
            actions = self._decode_on_device(outputs, batch)
        else:
            actions = self._decode_on_host(outputs, batch, observations)
        # The raw output is checked too, because clipping a gripper would hide an infinity.
        valid = batch.valid & outputs.flatten(1).isfinite().all(1) & actions.flatten(1).isfinite().all(1)
        reply = {"actions": actions.where(valid[:, None, None], torch.nan), "valid": valid}
        if drawn:
            path = torch.cat([batch.noise[:, None], steps], 1)
            reply |= {"path": path, "noisy_step": drawn.noisy_step, "log_probs": drawn.log_probs}
        return reply | {"weights_version": version}

    def _route(self, batch: Batch) -> Route | None:
        kinds = [None if each is None else (each.shape[1:], numpy_type(each)) for each in batch.images]
        known, route = self._last_route
        if kinds != known:
            signature, images = self._processor.signature, [kind and np.empty(*kind) for kind in kinds]
            state, noise = np.zeros(signature.state_dim), np.zeros(signature.noise_shape)
            like = Observation(images, state, batch.prompts[0], noise)
            route = find_route(self._processor, like, self._device)
            self._last_route = kinds, route
        return route

    def _encode(self, batch: Batch, route: Route | None) -> tuple[list[Observation], list[Call]]:
        """Whatever goes into the lanes from the device is left blank."""
        count, signature = len(batch.prompts), self._processor.signature
        reads_state = not (route and self._units and not self._units.spells_state)
        states = _download(batch.states) if reads_state else np.zeros((count, signature.state_dim))
        if route:
            images, noise = [route.stand_ins] * count, [np.zeros(signature.noise_shape)] * count
        else:
            cameras = [[None] * count if each is None else _download(each) for each in batch.images]
            images, noise = [*map(list, zip(*cameras, strict=True))], list(_download(batch.noise))
        observations = list(map(Observation, images, states, batch.prompts, noise))
        if reads_state:
            return observations, list(map(self._processor.encode, observations))
        distinct = {observation.prompt: observation for observation in observations}
        calls = {prompt: self._processor.encode(observation) for prompt, observation in distinct.items()}
        return observations, [calls[prompt] for prompt in batch.prompts]

    def _run(
        self, batch: Batch, route: Route | None, calls: list[Call], tensors: dict[str, Tensor], traced: bool
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and if `traced` the chunks after each step."""
        engine, outputs, paths = self._policy.engine, [], []
        with self._on_engine_stream() as caller:
            for rows in self._split(calls):
                part, given = calls[rows], {name: tensor[rows] for name, tensor in tensors.items()}
                if not route:
                    self._load_from_host(part)
                if route or given:
                    targets = engine.block.arrays(lanes := engine.open_lanes(len(part)))
                    write_tensors(targets, given)
                if route:
                    images = [None if each is None else each[rows] for each in batch.images]
                    route.write(lanes[:, engine.block.frames_start :], images)
                    write_arrays(targets, part, skipped=given)
                output, path = engine.run_on_device(max(call.variant for call in part))
                outputs.append(output.to(torch.float32, copy=True))
                paths.append(torch.stack(path, 1) if traced else output.new_empty(0))
            results = torch.cat(outputs), torch.cat(paths)
            for result in results:
                if caller is not None:
                    result.record_stream(caller)
        return results

    def _split(self, calls: Sequence[Call]) -> Iterator[slice]:
        """Into runs of neighbours, each as long as one of the engine's batches."""
        engine, start = self._policy.engine, 0
        fits_lane = engine.block.frames_start + used_bytes(calls[0].frames) <= engine.block.lane_size
        sizes = engine.batch_sizes if fits_lane else [1]
        while start < len(calls):
            shared = calls[start].variant[:-1]
            alike = [call.variant[:-1] == shared for call in calls[start : start + sizes[-1]]]
            size = max(size for size in sizes if size <= len(alike) and all(alike[:size]))
            yield slice(start, start := start + size)

    def _load_from_host(self, calls: Sequence[Call]) -> None:
        if self._policy.backend.gpu:
            self._policy.backend.stream.synchronize()  # The last batch may still be reading the slots.
        for slot, call in zip(self._slots, calls, strict=False):
            slot.write(call)
        self._policy.engine.load(*self._slots[: len(calls)])

    @cached_property
    def _slots(self) -> list[Slot]:
        """Not the engine's own: a request may hold one of those while it waits for the lock."""
        engine = self._policy.engine
        return [Slot(engine.block, engine.memory, 0, lane > 0) for lane in range(engine.batch_sizes[-1])]

    @contextmanager
    def _on_engine_stream(self) -> Iterator[torch.cuda.Stream | None]:
        """Between what the caller has queued and what it will queue, with no wait on the host."""
        backend = self._policy.backend
        if not backend.gpu:
            yield None
            return
        backend.stream.wait_stream(caller := torch.cuda.current_stream(self._device))
        try:
            with backend.active():
                yield caller
        finally:
            caller.wait_stream(backend.stream)

    def _decode_on_device(self, outputs: Tensor, batch: Batch) -> Tensor:
        assert self._units
        actions = self._units.decode(outputs, batch.states)
        is_finite = actions.isfinite()  # A sign or a limit would hide it.
        for index in self._processor.signature.switches:
            actions[..., index].sign_()
        return actions.clamp(self._low, self._high).where(is_finite, torch.nan)

    def _decode_on_host(self, outputs: Tensor, batch: Batch, observations: Sequence[Observation]) -> Tensor:
        signature, limits = self._processor.signature, self._policy.limits
        chunks = np.full((len(outputs), signature.horizon, signature.action_dim), np.nan)
        lasts = [None] * len(chunks) if batch.last_actions is None else _download(batch.last_actions.double())
        rows = zip(chunks, _download(outputs), _download(batch.states), lasts, observations, strict=True)
        for chunk, output, state, last, observation in rows:
            with np.errstate(all="ignore"), suppress(RequestError):
                actions = self._processor.decode(output, observation._replace(state=state))
                if np.isfinite(actions).all():
                    chunk[:] = limits.apply(signature.switched(actions), state, Motion(last_action=last))[0]
        return upload(chunks, self._device)


def _download(tensor: Tensor) -> Floats:
    return tensor.cpu().numpy()
