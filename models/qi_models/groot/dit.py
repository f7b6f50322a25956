"""The action network. Even blocks read the text or the images; odd ones, the state and the actions."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Span, Stream, Weight
from qi_models.groot.blocks import DIFFUSERS_EPSILON, Blocks, Norm, center, joined
from qi_models.groot.tensors import DIFFUSERS, DIT, HEAD, TIME_WIDTH, Sizes
from qi_models.layers.time import Affine, mix_in_times
from qi_models.sampler import Euler, Moment, Velocity
from qi_models.weights import Loader

DEPTH_UNIT = 16
"""The kernels need the state and the actions padded to a multiple of it."""


class Dit:
    def __init__(self, load: Loader, sizes: Sizes, sampler: Euler) -> None:
        ops = self.ops = load.ops
        self.sizes, head, dit = sizes, load / HEAD, load / DIT
        buckets, width = sizes.architecture.num_timestep_buckets, sizes.dit.width
        # GR00T's time rises from noise to actions, and the sampler's falls. Its velocity changes sign too.
        times = torch.tensor([int(round((1 - time) * buckets, 6)) for time in sampler.times])

        crossing, period = range(0, sizes.dit.depth, 2), 2 * sizes.architecture.attend_text_every_n_blocks
        self.blocks = Blocks(dit, DIFFUSERS, _load_norms(dit, sizes, times), centered=True, crossing=crossing)
        self.text_readers = [index for index in crossing if index % period == 0]
        self.image_readers = [index for index in crossing if index % period]
        self.text_keys, self.image_keys = (
            load.hold(_load_keys, load, readers) for readers in (self.text_readers, self.image_readers)
        )

        self.state_in = ops.pack(*_padded(head.affine("state_encoder.layer1")))
        self.state_out = ops.pack(*center(head.affine("state_encoder.layer2")))
        waves = torch.cat(_waves(times, width // 2, width // 2), 1).to(ops.device)
        encoder = head / "action_encoder"
        self.actions_in = ops.pack(*_padded(mix_in_times(encoder.affine("W1"), encoder.affine("W2"), waves)))
        matrix, bias = center(encoder.affine("W3"))
        positions = head.floats("position_embedding.weight")[None, : sampler.shape[0]]
        self.actions_out = ops.pack(matrix)
        self.positions = positions - positions.mean(2, keepdim=True) + bias

        (out, out_bias), (up, up_bias) = dit.affine("proj_out_2"), head.affine("action_decoder.layer1")
        self.decoder_in = ops.pack(
            up @ out, F.linear(F.linear(self.blocks.norms[-1].shift, out, out_bias), up, up_bias)
        )
        matrix, bias = head.affine("action_decoder.layer2")
        spare = -len(matrix) % DEPTH_UNIT
        self.decoder_out = ops.pack(F.pad(-matrix, (0, 0, 0, spare)), F.pad(-bias, (0, spare)))

    def prepare(
        self, images: Tensor, text: Tensor, length: Tensor, state: Tensor, depth: int | None
    ) -> Velocity:
        """Does what all steps share."""
        ops, heads, norms = self.ops, (self.sizes.dit.heads, -1), self.blocks.norms
        context: dict[int, tuple[Tensor, Span | None]] = {}
        for readers, held, tokens, seen in (
            (self.text_readers, self.text_keys, text, Span(length)),
            (self.image_readers, self.image_keys, images, None),
        ):
            if weight := held():
                keys = ops.linear(tokens, weight).unflatten(-1, (len(readers), 2, *heads)).unbind(2)
                context |= {index: (pair, seen) for index, pair in zip(readers, keys, strict=True)}
        token = ops.linear(ops.linear(_pad(state).to(ops.dtype), self.state_in, "relu"), self.state_out)
        entry = torch.cat([token.float(), self.positions.expand(len(token), -1, -1)], 1)

        def attend(index: int, stream: Stream, qkv: Weight) -> Tensor:
            if index not in context:
                q, k, v = ops.linear(stream, qkv).unflatten(-1, (3, *heads)).unbind(2)
                return ops.attend(q, k, v)
            pair, seen = context[index]
            return ops.attend(
                ops.linear(stream, qkv).unflatten(-1, heads), pair[:, :, 0], pair[:, :, 1], seen
            )

        def velocity(actions: Tensor, step: int, moment: Moment) -> Tensor:
            assert isinstance(moment, int)
            # The state's row is zero here, and so stays as it is in `entry`.
            hidden = F.pad(ops.linear(_pad(actions), self.actions_in.at(moment), "silu"), (0, 0, 1, 0))
            stream = ops.add_linear(
                entry, hidden, self.actions_out, norms[0].scale[moment], epsilon=norms[0].epsilon
            )
            for index in range(self.sizes.dit.depth)[:depth]:
                stream = self.blocks.run(index, stream, partial(attend, index), moment)
            hidden = ops.linear(stream, self.decoder_in.at(moment), "relu")
            return ops.linear(hidden, self.decoder_out)[:, 1:, : actions.shape[2]]

        return velocity


def _load_norms(load: Loader, sizes: Sizes, times: Tensor) -> list[Norm]:
    """Time modulates each block's first norm, and the last. The weights that do so are not kept."""
    half, embedder = TIME_WIDTH // 2, load / "timestep_encoder.timestep_embedder"
    hidden = torch.cat(_waves(times, half, half - 1)[::-1], 1).to(load.ops.device)
    for name in ("linear_1", "linear_2"):
        hidden = F.silu(F.linear(hidden, *embedder.affine(name)))
    norms, plain = [], Norm(torch.ones_like(hidden), torch.zeros_like(hidden), DIFFUSERS_EPSILON)
    for index in range(sizes.dit.depth):
        scale, shift = F.linear(hidden, *load.affine(f"{DIFFUSERS.blocks}.{index}.norm1.linear")).chunk(2, 1)
        norms += [Norm(1 + scale, shift, DIFFUSERS_EPSILON), plain]
    shift, scale = F.linear(hidden, *load.affine("proj_out_1")).chunk(2, 1)
    return [*norms, Norm(1 + scale, shift, NORM_EPSILON)]


def _load_keys(load: Loader, readers: list[int]) -> Weight | None:
    """The keys and values of all these blocks, as one projection."""
    names = [f"{DIT}.{DIFFUSERS.blocks}.{index}.{name}" for index in readers for name in DIFFUSERS.qkv[1:]]
    return load.pack(*joined(load, names)) if names else None


def _waves(times: Tensor, count: int, span: int) -> tuple[Tensor, Tensor]:
    angles = times[:, None] * torch.exp(-math.log(10_000) * torch.arange(count) / span)
    return angles.sin(), angles.cos()


def _pad(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % DEPTH_UNIT))


def _padded(affine: Affine) -> Affine:
    return _pad(affine[0]), affine[1]
