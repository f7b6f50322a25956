"""FastWAM's video network: it reads the present frame, and can denoise the future ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from qi_models.fastwam.tensors import PATCH, TOKEN_PIXELS
from qi_models.layers.wan_dit import Context, DitSizes, Pass, WanDit, rotary_angles
from qi_models.layers.wan_vae import FRAMES_PER_LATENT, LATENTS, to_tokens
from qi_models.sampler import Euler
from qi_models.weights import Loader


class VideoPlan(NamedTuple):
    frames: int
    """With the present one."""
    shift: float
    seed: int


class Scene(NamedTuple):
    """What the video's passes of one call share."""

    cache: Tensor
    """With room for the present frame, and then for the future ones if they are denoised."""
    context: Context
    depth: int | None = None


class VideoNetwork:
    def __init__(
        self,
        load: Loader,
        sizes: DitSizes,
        picture: tuple[int, int],
        plan: VideoPlan,
        steps: int,
        denoises: bool,
    ) -> None:
        ops = self.ops = load.ops
        self.rows, self.columns = (side // TOKEN_PIXELS for side in picture)
        frames, self.present_tokens = 1 + plan.frames // FRAMES_PER_LATENT, self.rows * self.columns
        self.angles = rotary_angles((frames, self.rows, self.columns), sizes.head_dim, ops.device)
        self.sampler = Euler(steps, (len(self.angles), LATENTS * PATCH**2), shift=plan.shift)
        self.dit = WanDit(load, sizes, [0, *self.sampler.times] if denoises else [0], has_head=denoises)
        kernel, bias = load.affine("patch_embedding")
        self.embedding = ops.pack(kernel.movedim(1, -1).flatten(1), bias)
        if denoises:
            noise = draw_noise((LATENTS, frames, PATCH * self.rows, PATCH * self.columns), plan.seed)
            self.noise = to_tokens(noise[:, 1:].movedim(0, -1)).flatten(0, 1)[None].to(ops.device)
            shift, scale = (load.floats("head.modulation") + self.dit.times[:, None]).unbind(1)
            self.dit.final_scale = 1 + scale
            self.head = load.after_norm(shift, *load.affine("head.head"))

    def see(self, tokens: Tensor, start: int, scene: Scene) -> None:
        """Clean frames leave their keys, from position `start` on."""
        end = start + tokens.shape[1]
        at = Pass(scene.cache[:, :, :end], self.angles[start:end], scene.context, 0, keys_only=True)
        self.dit(self.dit.embed(tokens.to(self.ops.dtype), self.embedding, 0), at, scene.depth)

    def denoise(self, future: Tensor, step: int, scene: Scene) -> Tensor:
        """One step, in fp32. The keys of `future` as it came stay in the cache."""
        moment, cache = 1 + step, scene.cache[:, :, : len(self.angles)]
        stream = self.dit.embed(future.to(self.ops.dtype), self.embedding, moment)
        stream = self.dit(
            stream, Pass(cache, self.angles[self.present_tokens :], scene.context, moment), scene.depth
        )
        return future.add(self.ops.linear(stream, self.head.at(moment)), alpha=-self.sampler.lengths[step])


def draw_noise(shape: tuple[int, ...], seed: int) -> Tensor:
    """As both training stacks do."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
