"""The decoder of Wan2.2's VAE, on a whole short video at once."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from qi_models.layers.wan_vae import (
    CUBE,
    LATENTS,
    PATCH,
    POINT,
    Block,
    Middle,
    VaeConfig,
    block_shapes,
    convolution,
    middle_shapes,
    read_kernel,
)
from qi_models.weights import Loader, Shapes, with_biases


def decoder_shapes(config: VaeConfig) -> Shapes:
    base = config.decoder_base_dim or config.base_dim
    widths = [base * factor for factor in (config.dim_mult[-1], *config.dim_mult[::-1])]
    kernels: Shapes = {
        "post_quant_conv": (LATENTS, LATENTS, *POINT),
        "decoder.conv_in": (widths[0], LATENTS, *CUBE),
        "decoder.conv_out": (3 * PATCH**2, widths[-1], *CUBE),
    }
    shapes = middle_shapes("decoder.mid_block", widths[0]) | {"decoder.norm_out.gamma": (widths[-1], *POINT)}
    for level, (before, after) in enumerate(pairwise(widths)):
        name = f"decoder.up_blocks.{level}"
        for index in range(config.num_res_blocks + 1):
            shapes |= block_shapes(f"{name}.resnets.{index}", after if index else before, after)
        if level < len(config.temperal_downsample):
            kernels[f"{name}.upsampler.resample.1"] = (after, after, 3, 3)
            if config.temperal_downsample[-1 - level]:
                kernels[f"{name}.upsampler.time_conv"] = (2 * after, after, 3, 1, 1)
    return shapes | with_biases(kernels)


class Upsampler:
    """Doubles the height and width, and perhaps every frame but the first."""

    def __init__(self, load: Loader, in_time: bool) -> None:
        self.ops, self.space = load.ops, convolution(load, "resample.1")
        self.time = convolution(load, "time_conv", video=True) if in_time else None

    def __call__(self, x: Tensor, skipped: Tensor) -> Tensor:
        width, frames = x.shape[-1], 2 if self.time else 1
        if self.time:
            pairs = self.ops.convolve(x[1:], self.time).unflatten(-1, (2, width))
            x = torch.cat([x[:1], pairs.movedim(3, 1).flatten(0, 1)])
        # The skip path repeats its channels, and deals them out by channel, frame, row and column.
        copies = _repeat(skipped, 3, width * frames * 4 // skipped.shape[-1]).unflatten(
            3, (width, frames, 2, 2)
        )
        spread = copies.permute(0, 4, 1, 5, 2, 6, 3).flatten(4, 5).flatten(2, 3).flatten(0, 1)[frames - 1 :]
        return self.ops.convolve(_repeat(_repeat(x, 1, 2), 2, 2), self.space, residual=spread)


class WanDecoder:
    def __init__(self, load: Loader, config: VaeConfig) -> None:
        self.ops, decoder = load.ops, load / "decoder"
        mean, std = config.statistics(self.ops.device)
        mixer, bias = read_kernel(load, "post_quant_conv")
        self.mixer = self.ops.pack(mixer * std, mixer.flatten(1) @ mean + bias)
        self.entry, self.exit = (convolution(decoder, name, video=True) for name in ("conv_in", "conv_out"))
        self.exit_scale = decoder.floats("norm_out.gamma").flatten()
        self.middle = Middle(decoder / "mid_block", video=True)
        levels, blocks = (
            [decoder / "up_blocks" / index for index in range(4)],
            range(config.num_res_blocks + 1),
        )
        self.levels = [[Block(level / "resnets" / index, video=True) for index in blocks] for level in levels]
        self.upsamplers = [
            Upsampler(level / "upsampler", in_time)
            for level, in_time in zip(levels, config.temperal_downsample[::-1], strict=False)
        ]

    def __call__(self, latents: Tensor) -> Iterator[Tensor]:
        """From standardised latents. Yields after each block, last the video: [frames, height, width, 3]."""
        ops = self.ops
        yield (x := self.middle(ops.convolve(ops.convolve(latents, self.mixer), self.entry)))
        for index, blocks in enumerate(self.levels):
            skipped = x
            for block in blocks:
                yield (x := block(x))
            if index < len(self.upsamplers):
                yield (x := self.upsamplers[index](x, skipped))
        patches = ops.convolve(x, self.exit, self.exit_scale).unflatten(-1, (3, PATCH, PATCH))
        video = patches.permute(0, 1, 5, 2, 4, 3).flatten(3, 4).flatten(1, 2).float()
        yield ((video.clamp(-1, 1) + 1) * 127.5).to(torch.uint8).contiguous()


def _repeat(x: Tensor, axis: int, times: int) -> Tensor:
    return (
        x.unsqueeze(axis + 1)
        .expand(*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
        .flatten(axis, axis + 1)
    )
