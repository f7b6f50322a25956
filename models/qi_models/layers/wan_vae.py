"""Wan2.2's VAE encoder on a single frame, under the tensor names of diffusers.

Its convolutions are causal in time, so on a first frame only each kernel's last slice meets anything but
padding, and the encoder is two-dimensional.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, FiniteFloat
from torch import Tensor

from qi_kernels.ops import Weight
from qi_models.files import Stored
from qi_models.layers.wan_ops import convolve
from qi_models.robot import Count
from qi_models.weights import Loader, Shapes, with_biases

PATCH, REDUCTION, LATENTS = 2, 16, 48
PER_LATENT = Field(min_length=LATENTS, max_length=LATENTS)


class VaeConfig(Stored):
    base_dim: Count
    dim_mult: tuple[Count, Count, Count, Count]
    num_res_blocks: Count
    temperal_downsample: tuple[bool, bool, bool]
    latents_mean: Annotated[list[FiniteFloat], PER_LATENT]
    latents_std: Annotated[list[Annotated[FiniteFloat, Field(gt=0)]], PER_LATENT]
    is_residual: Literal[True]
    patch_size: Literal[2]

    @property
    def widths(self) -> list[int]:
        return [self.base_dim * factor for factor in (1, *self.dim_mult)]

    def shapes(self) -> Shapes:
        """Of the tensors that one frame needs."""
        last, cube, point = self.widths[-1], (3, 3, 3), (1, 1, 1)
        blocks = {f"mid_block.resnets.{index}": (last, last) for index in range(2)}
        kernels: Shapes = {
            "conv_in": (self.base_dim, 3 * PATCH**2, *cube),
            "mid_block.attentions.0.to_qkv": (3 * last, last, 1, 1),
            "mid_block.attentions.0.proj": (last, last, 1, 1),
            "conv_out": (2 * LATENTS, last, *cube),
        }
        scales: Shapes = {"mid_block.attentions.0.norm.gamma": (last, 1, 1), "norm_out.gamma": (last, *point)}
        for level, (narrow, wide) in enumerate(pairwise(self.widths)):
            for index in range(self.num_res_blocks):
                blocks[f"down_blocks.{level}.resnets.{index}"] = (wide if index else narrow, wide)
            if level < len(self.temperal_downsample):
                kernels[f"down_blocks.{level}.downsampler.resample.1"] = (wide, wide, 3, 3)
        for name, (narrow, wide) in blocks.items():
            scales |= {f"{name}.norm1.gamma": (narrow, *point), f"{name}.norm2.gamma": (wide, *point)}
            kernels |= {f"{name}.conv1": (wide, narrow, *cube), f"{name}.conv2": (wide, wide, *cube)}
            if narrow != wide:
                kernels[f"{name}.conv_shortcut"] = (wide, narrow, *point)
        encoder = {f"encoder.{name}": shape for name, shape in (with_biases(kernels) | scales).items()}
        return encoder | with_biases({"quant_conv": (2 * LATENTS, 2 * LATENTS, *point)})

    def resident_parameters(self) -> int:
        shapes = self.shapes().values()
        return sum(math.prod(shape) // (shape[2] if len(shape) == 5 else 1) for shape in shapes)


@dataclass(frozen=True)
class Block:
    scales: tuple[Tensor, Tensor]
    first: Weight
    second: Weight
    shortcut: Weight | None


class Level(NamedTuple):
    blocks: list[Block]
    down: Weight | None
    average: Weight


class WanEncoder:
    def __init__(self, load: Loader, config: VaeConfig) -> None:
        self.ops, encoder = load.ops, load / "encoder"
        self.entry = _convolution(encoder, "conv_in")
        self.levels = [_level(encoder / "down_blocks" / index, config, index) for index in range(4)]
        middle = encoder / "mid_block"
        self.middle = [_block(middle / "resnets" / index) for index in range(2)]
        attention = middle / "attentions.0"
        self.attention_scale = attention.floats("norm.gamma").flatten() * math.sqrt(config.widths[-1])
        self.qkv, self.attention_out = (_convolution(attention, name) for name in ("to_qkv", "proj"))

        # The last convolution, the choice of the mean and its standardisation are one linear map.
        mean, std = (
            torch.tensor(values, device=load.ops.device)
            for values in (config.latents_mean, config.latents_std)
        )
        mixer, mixer_bias = (part[:LATENTS] for part in load.affine("quant_conv"))
        mixer = mixer.flatten(1) / std[:, None]
        kernel, bias = _kernel(encoder, "conv_out")
        self.exit_scale = encoder.floats("norm_out.gamma").flatten()
        self.exit = self.ops.pack(torch.tensordot(mixer, kernel, 1), mixer @ bias + (mixer_bias - mean) / std)

    def __call__(self, patches: Tensor) -> Tensor:
        """From `to_patches` of images in [-1, 1] to standardised latents, [batch, height, width, 48]."""
        ops = self.ops
        x = convolve(ops, patches, self.entry)
        for level in self.levels:
            average = convolve(ops, x, level.average, stride=2 if level.down else 1)
            for block in level.blocks:
                x = self._run_block(x, block)
            x = convolve(ops, x, level.down, residual=average, stride=2) if level.down else x + average
        x = self._run_block(self._attend(self._run_block(x, self.middle[0])), self.middle[1])
        return convolve(ops, x, self.exit, self.exit_scale)

    def _run_block(self, x: Tensor, block: Block) -> Tensor:
        residual = convolve(self.ops, x, block.shortcut) if block.shortcut else x
        hidden = convolve(self.ops, x, block.first, block.scales[0])
        return convolve(self.ops, hidden, block.second, block.scales[1], residual)

    def _attend(self, x: Tensor) -> Tensor:
        normed = (F.normalize(x.float(), dim=-1) * self.attention_scale).to(x.dtype)
        q, k, v = convolve(self.ops, normed, self.qkv).flatten(1, 2)[:, None].chunk(3, -1)
        # Its one head is too wide for the tiles of `Ops.attend`.
        mixed = F.scaled_dot_product_attention(q, k, v).reshape(x.shape)
        return convolve(self.ops, mixed, self.attention_out, residual=x)


def to_patches(image: Tensor) -> Tensor:
    """[height, width, 3] to [1, height / 2, width / 2, 12], in the encoder's order of channels."""
    blocks = image.unflatten(1, (-1, PATCH)).unflatten(0, (-1, PATCH))
    return blocks.permute(0, 2, 4, 3, 1).flatten(2)[None].contiguous()


def _kernel(load: Loader, name: str) -> tuple[Tensor, Tensor]:
    kernel, bias = load.affine(name)
    return (kernel[:, :, -1] if kernel.ndim == 5 else kernel).permute(0, 2, 3, 1), bias


def _convolution(load: Loader, name: str) -> Weight:
    return load.ops.pack(*_kernel(load, name))


def _block(load: Loader) -> Block:
    before, after = (load.floats(f"norm{n}.gamma").flatten() for n in (1, 2))
    shortcut = _convolution(load, "conv_shortcut") if len(before) != len(after) else None
    return Block((before, after), _convolution(load, "conv1"), _convolution(load, "conv2"), shortcut)


def _level(load: Loader, config: VaeConfig, index: int) -> Level:
    narrow, wide = config.widths[index : index + 2]
    halves, device = index < len(config.temperal_downsample), load.ops.device
    side, frames = (2, 1 + config.temperal_downsample[index]) if halves else (1, 1)
    # The skip path lists its input by channel, frame, row and column, and averages equal runs of that list.
    run = narrow * frames * side**2 // wide
    outputs = torch.arange(wide * run, device=device).view(narrow, frames, side, side)[:, -1] // run
    average = (outputs.permute(1, 2, 0) == torch.arange(wide, device=device)[:, None, None, None]) / run
    return Level(
        [_block(load / "resnets" / block) for block in range(config.num_res_blocks)],
        _convolution(load, "downsampler.resample.1") if halves else None,
        load.ops.pack(average, torch.zeros(wide, device=device)),
    )
