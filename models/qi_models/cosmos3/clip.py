"""The clip that Cosmos3 denoises: the present picture and state, then the future's frames and actions."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qi_models.layers.decoder import interleaved_axes, rotary_frequencies
from qi_models.layers.wan_vae import FRAMES_PER_LATENT, LATENTS, REDUCTION, TOKEN_SIDE, to_tokens

JOINTS = 8
"""Seven of the arm, and the gripper."""
DOMAIN = 8
"""DROID's, among the robots that have projections."""


@dataclass(frozen=True)
class Clip:
    horizon: int = 32
    """Actions, and also frames after the present one."""
    fps: int = 15
    picture: tuple[int, int] = (540, 640)
    padded: tuple[int, int] = (544, 736)
    """What the VAE sees, with the picture mirrored below and to the right."""

    @property
    def latents(self) -> tuple[int, int]:
        """Those that lie wholly in the picture. The network sees no others."""
        return self.picture[0] // REDUCTION, self.picture[1] // REDUCTION

    @property
    def grid(self) -> tuple[int, int]:
        return math.ceil(self.latents[0] / TOKEN_SIDE), math.ceil(self.latents[1] / TOKEN_SIDE)

    @property
    def future_latents(self) -> tuple[int, int, int, int]:
        return self.horizon // FRAMES_PER_LATENT, *self.latents, LATENTS

    def sources(self) -> Tensor:
        """For each value of the padded picture, [height, width, 3], its index in the picture."""
        margins = [(0, padded - side) for side, padded in zip(self.picture, self.padded, strict=True)]
        indices = np.arange(math.prod(self.picture) * 3).reshape(*self.picture, 3)
        return torch.from_numpy(np.pad(indices, [*margins, (0, 0)], "reflect"))

    def tokens(self, latents: Tensor) -> Tensor:
        """[frames, height, width, 48] to [frames, tokens, 192]. Zeros fill up a token at an odd edge."""
        height, width = self.latents
        margins = (0, 0, 0, -width % TOKEN_SIDE, 0, -height % TOKEN_SIDE)
        return to_tokens(F.pad(latents[:, :height, :width], margins))


@dataclass(frozen=True)
class Rope:
    """Each frequency turns with the time, the row or the column. In text, all three count the tokens.

    In training a clip's time starts `margin` after the text's end. Only differences matter, so here the
    text's time ends at zero instead, and a clip has the same angles under every prompt.
    """

    base: float = 5e6
    sections: tuple[int, int, int] = (24, 20, 20)
    margin: int = 15000
    base_fps: float = 24

    def frequencies(self, dim: int) -> tuple[Tensor, Tensor]:
        """And the axis of each."""
        return rotary_frequencies(dim, self.base), torch.tensor(interleaved_axes(dim // 2, self.sections))

    def clip_angles(self, clip: Clip, dim: int) -> Tensor:
        """[tokens, dim / 2], for the present frame, the state, the future frames, then the actions."""

        def positions(count: int, frames_each: int, grid: tuple[int, int]) -> Tensor:
            # In fp32, as in training, where the margin costs the times their last bits.
            times = torch.arange(count) / (clip.fps / frames_each) * (self.base_fps / FRAMES_PER_LATENT)
            places = (torch.arange(side, dtype=torch.float32) for side in grid)
            return torch.cartesian_prod(times + self.margin, *places).view(count, -1, 3)

        frames = positions(1 + clip.future_latents[0], FRAMES_PER_LATENT, clip.grid)
        actions = positions(1 + clip.horizon, 1, (1, 1))
        ordered = torch.cat([frames[0], actions[0], frames[1:].flatten(0, 1), actions[1:, 0]])
        frequencies, axes = self.frequencies(dim)
        return ordered[:, axes].double() * frequencies
