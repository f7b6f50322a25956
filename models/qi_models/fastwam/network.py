"""FastWAM: a video network fills a key cache from one picture, and an action network reads it at every step.

The first frame sees only itself, and video never sees actions. So each of the first frame, the future frames
and the actions is a pass of its own, over the keys of those before it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qi_models.fastwam.mosaic import Mosaic
from qi_models.fastwam.shared import Euler
from qi_models.fastwam.tensors import ACTION, PATCH, STATE, TOKEN_PIXELS, VAE, VIDEO, Sizes
from qi_models.interface import Stage
from qi_models.layers.wan_dit import Pass, WanDit, rotary_angles
from qi_models.layers.wan_vae import LATENTS, VaeConfig, WanEncoder, to_patches
from qi_models.sampler import Moment
from qi_models.weights import Loader

BRIEF_DEPTH, BRIEF_STEPS = 3, 1


class Variant(NamedTuple):
    keys: int
    """Of the context: the state, the prompt's tokens, one for all padding, and unused ones."""


class Imagining(NamedTuple):
    """For the variants whose actions read predicted video."""

    joint: bool
    """Video and actions are denoised together. Otherwise the video is finished first."""
    frames: int
    """Latent ones, after the first."""
    shift: float
    seed: int


@dataclass(frozen=True)
class Workload:
    mosaic: Mosaic
    max_keys: int
    sampler: Euler
    future: Imagining | None


class FastWamNetwork:
    def __init__(self, load: Loader, sizes: Sizes, vae: VaeConfig, workload: Workload) -> None:
        ops = self.ops = load.ops
        self.mosaic, self.sampler, self.future = workload.mosaic, workload.sampler, workload.future
        self.buffers = {
            "text": ((1, workload.max_keys - 1, sizes.video.text_width), torch.float32),
            "log_counts": ((1, workload.max_keys), torch.float32),
            "state": ((1, 1, sizes.state_dim), torch.float32),
            **self.sampler.buffers,
        }
        self.sources = to_patches(self.mosaic.sources()).to(ops.device)
        self.vae = WanEncoder(load / VAE, vae)
        self.state = ops.pack(*load.affine(STATE))

        video, dit, horizon = load / VIDEO, sizes.video, self.sampler.shape[0]
        rows, columns = (side // TOKEN_PIXELS for side in self.mosaic.size)
        grid, times = (1, rows, columns), [0.0]
        if self.future:
            grid = (1 + self.future.frames, rows, columns)
            noise = draw_noise((LATENTS, grid[0], PATCH * rows, PATCH * columns), self.future.seed)
            self.video_noise = _to_tokens(noise[:, 1:].permute(1, 2, 3, 0)).to(ops.device)
            self.video_steps = Euler(self.sampler.steps, (0, 0), shift=self.future.shift)
            times += self.video_steps.times
        self.video = WanDit(video, dit, times, workload.max_keys, has_head=bool(self.future))
        kernel, bias = video.affine("patch_embedding")
        self.video_in = ops.pack(kernel.movedim(1, -1).flatten(1), bias)
        if self.future:
            shift, scale = (video.floats("head.modulation") + self.video.times[:, None]).unbind(1)
            self.video.final_scale = 1 + scale
            self.video_out = load.after_norm(shift, *video.affine("head.head"))

        action = load / ACTION
        self.action = WanDit(action, sizes.action, self.sampler.times, workload.max_keys)
        self.action_in, self.action_out = (ops.pack(*action.affine(n)) for n in ("action_encoder", "head"))

        angles = rotary_angles(grid, dit.head_dim, ops.device)
        self.first_angles, self.future_angles = angles[: rows * columns], angles[rows * columns :]
        self.action_angles = rotary_angles((horizon,), dit.head_dim, ops.device)
        self.cache = torch.zeros(
            dit.depth,
            1,
            len(angles) + horizon,
            2,
            dit.heads,
            dit.head_dim,
            device=ops.device,
            dtype=ops.dtype,
        )

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        ops, (depth, steps) = self.ops, (BRIEF_DEPTH, BRIEF_STEPS) if brief else (None, None)
        log_counts = inputs["log_counts"][:, : variant.keys]

        def vision(frames: Tensor) -> Tensor:
            patches = ops.patchify(frames, len(self.mosaic.tiles), self.mosaic.canvas)
            return _to_tokens(self.vae(patches.flatten()[self.sources]))

        def context(latents: Tensor) -> Tensor:
            # The state needs these weights at every call, and the text's few rows ride along.
            state = ops.linear(inputs["state"].to(ops.dtype), self.state)
            rows = torch.cat([state, inputs["text"][:, : variant.keys - 1].to(ops.dtype)], 1)
            self.video.read_context(rows, depth)
            self.action.read_context(rows, depth)
            return latents

        def see(latents: Tensor, angles: Tensor, cache: Tensor) -> None:
            """Clean frames leave their keys."""
            stream = self.video.embed(latents.to(ops.dtype), self.video_in, 0)
            self.video(stream, Pass(cache, angles, log_counts, 0, keys_only=True), depth)

        def denoise_video(latents: Tensor, step: int) -> Tensor:
            moment = 1 + step
            stream = self.video.embed(latents.to(ops.dtype), self.video_in, moment)
            stream = self.video(stream, Pass(video_cache, self.future_angles, log_counts, moment), depth)
            velocity = ops.linear(stream, self.video_out.at(moment))
            return latents.add(velocity, alpha=-self.video_steps.lengths[step])

        def video(latents: Tensor) -> Tensor:
            see(latents, self.first_angles, self.cache[:, :, : latents.shape[1]])
            if not self.future:
                return latents
            future = self.video_noise
            if not self.future.joint:
                for step in range(self.sampler.steps)[:steps]:
                    future = denoise_video(future, step)
                see(future, self.future_angles, video_cache)
            return future

        def action(future: Tensor) -> Tensor:
            def velocity(actions: Tensor, step: int, _: Moment) -> Tensor:
                nonlocal future
                if self.future and self.future.joint:
                    future = denoise_video(future, step)
                stream = self.action.embed(actions, self.action_in, step)
                stream = self.action(stream, Pass(self.cache, self.action_angles, log_counts, step), depth)
                return ops.linear(stream.values.to(ops.dtype), self.action_out)

            return self.sampler.sample(ops, velocity, inputs, steps)

        video_cache = self.cache[:, :, : -len(self.action_angles)]
        return {"vision": vision, "context": context, "video": video, "action": action}


def draw_noise(shape: tuple[int, ...], seed: int) -> Tensor:
    """As both training stacks do."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _to_tokens(latents: Tensor) -> Tensor:
    """[frames, height, width, 48] to [1, tokens, 192], in the order in which the video head writes."""
    blocks = latents.unflatten(2, (-1, PATCH)).unflatten(1, (-1, PATCH))
    return blocks.transpose(2, 3).reshape(1, -1, LATENTS * PATCH**2)
