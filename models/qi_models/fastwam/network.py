"""FastWAM: a video network fills a key cache from one picture, and an action network reads it at every step.

The present frame sees only itself, and video never sees actions. So each of the present frame, the future
frames and the actions is a pass of its own, over the keys of those before it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qi_models.fastwam.mosaic import Mosaic
from qi_models.fastwam.tensors import ACTION, STATE, VIDEO, Sizes
from qi_models.fastwam.video import Scene, VideoNetwork, VideoPlan
from qi_models.interface import Stage
from qi_models.layers.wan_decoder import WanDecoder
from qi_models.layers.wan_dit import Context, Pass, WanDit, rotary_angles
from qi_models.layers.wan_files import VAE
from qi_models.layers.wan_vae import VaeConfig, WanEncoder, to_latents, to_patches, to_tokens
from qi_models.sampler import Euler, Moment, StepCache
from qi_models.weights import Loader

BRIEF_DEPTH, BRIEF_STEPS = 3, 1

Kind = Literal["base", "joint", "idm"]
"""The actions read only the present frame, or also the future: while it is denoised, or once it is clean."""


class Variant(NamedTuple):
    keys: int
    """Of the context: the state, the prompt's tokens, one for all padding, and unused ones."""


@dataclass(frozen=True)
class Workload:
    mosaic: Mosaic
    max_keys: int
    sampler: Euler
    kind: Kind
    video: VideoPlan


class FastWamNetwork:
    def __init__(self, load: Loader, sizes: Sizes, vae: VaeConfig, workload: Workload, decodes: bool) -> None:
        ops = self.ops = load.ops
        self.mosaic, self.sampler, self.kind = workload.mosaic, workload.sampler, workload.kind
        self.buffers = {
            "text": ((1, workload.max_keys - 1, sizes.video.text_width), torch.float32),
            "log_counts": ((1, workload.max_keys), torch.float32),
            "state": ((1, 1, sizes.state_dim), torch.float32),
            **self.sampler.buffers,
        }
        self.sources = to_patches(self.mosaic.sources())[0].to(ops.device)
        self.encoder = WanEncoder(load / VAE, vae)
        self.decoder = load.hold(WanDecoder, load / VAE, vae) if decodes else None
        self.state = ops.pack(*load.affine(STATE))
        denoises, horizon = decodes or self.kind != "base", self.sampler.shape[0]
        self.video = VideoNetwork(
            load / VIDEO, sizes.video, self.mosaic.size, workload.video, self.sampler.steps, denoises
        )
        self.action = WanDit(load / ACTION, sizes.action, self.sampler.times)
        self.embedding, self.head = (ops.pack(*(load / ACTION).affine(n)) for n in ("action_encoder", "head"))
        self.angles = rotary_angles((horizon,), sizes.action.head_dim, ops.device)

        seen = self.video.present_tokens if self.kind == "base" else len(self.video.angles)
        self.cache = self.action.new_cache(seen + horizon, load.batch)
        self.contexts = [
            dit.new_cache(workload.max_keys, load.batch) for dit in (self.video.dit, self.action)
        ]

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        ops, (depth, steps) = self.ops, (BRIEF_DEPTH, BRIEF_STEPS) if brief else (None, None)
        batch, log_counts = len(inputs["state"]), inputs["log_counts"][:, : variant.keys].contiguous()
        for_video, for_actions = (Context(context[:, :batch], log_counts) for context in self.contexts)
        cache = self.cache[:, :batch]
        scene, step_cache = Scene(cache, for_video, depth), StepCache(ops, self.sampler)

        def video(present: Tensor) -> Tensor:
            self.video.dit.read_context(self._context_rows(inputs, variant.keys), for_video, depth)
            self.video.see(present, 0, scene)
            if self.kind != "idm":
                return cache[:, :, : self.video.present_tokens]
            future = self.video.noise.expand(batch, -1, -1)
            for step in range(self.sampler.steps)[:steps]:
                future = self.video.denoise(future, step, scene)
            self.video.see(future, self.video.present_tokens, scene)
            return cache[:, :, : len(self.video.angles)]

        def action(_: Tensor) -> Tensor:
            self.action.read_context(self._context_rows(inputs, variant.keys), for_actions, depth)
            future = self.video.noise.expand(batch, -1, -1) if self.kind == "joint" else None

            def velocity(actions: Tensor, step: int, moment: Moment) -> Tensor:
                nonlocal future
                assert isinstance(moment, int)
                if future is not None:
                    future = self.video.denoise(future, step, scene)
                stream = self.action.embed(actions, self.embedding, moment)
                blocks = partial(self.action, at=Pass(cache, self.angles, for_actions, moment), depth=depth)
                stream = step_cache.run(step, stream, blocks, self.action.final_scale[moment])
                return ops.linear(stream.values.to(ops.dtype), self.head)

            return self.sampler.sample(ops, velocity, inputs, steps)

        return {"vision": self._encode, "video": video, "action": action}

    def predict_frames(self, inputs: Mapping[str, Tensor], frames: Tensor) -> Iterator[Tensor]:
        assert self.decoder
        video, keys = self.video, inputs["log_counts"].shape[1]
        yield (present := self._encode(frames))
        context = Context(video.dit.new_cache(keys), inputs["log_counts"])
        video.dit.read_context(self._context_rows(inputs, keys), context)
        scene = Scene(video.dit.new_cache(len(video.angles)), context)
        video.see(present, 0, scene)
        yield (future := video.noise)
        for step in range(self.sampler.steps):
            yield (future := video.denoise(future, step, scene))
        tokens = torch.cat([present, future.to(present.dtype)], 1)
        yield from self.decoder()(to_latents(tokens, video.rows, video.columns))

    def _encode(self, frames: Tensor) -> Tensor:
        patches = self.ops.patchify(frames, len(self.mosaic.tiles), self.mosaic.canvas)
        return to_tokens(
            self.encoder(patches.view(-1, len(self.mosaic.tiles) * patches[0].numel())[:, self.sources])
        )

    def _context_rows(self, inputs: Mapping[str, Tensor], keys: int) -> Tensor:
        """The state needs every cross-attention's weights at each call, so the text's few rows ride along."""
        state = self.ops.linear(inputs["state"].to(self.ops.dtype), self.state)
        return torch.cat([state, inputs["text"][:, : keys - 1].to(self.ops.dtype)], 1)
