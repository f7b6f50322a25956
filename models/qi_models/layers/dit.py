"""GR00T's action network. Even blocks read the backbone's tokens; odd ones, the actions and their lead."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import NORM_EPSILON, Span, Stream, Weight
from qi_models.layers.blocks import (
    DIFFUSERS,
    DIFFUSERS_EPSILON,
    Blocks,
    Norm,
    Stack,
    attend_to_all,
    center,
    joined,
)
from qi_models.layers.time import Affine, mix_in_times, waves
from qi_models.weights import Loader, Shapes, under, with_biases

HEAD = "action_head"
DIT = f"{HEAD}.model"
USED_AT_LOAD = (".norm1.linear.", ".timestep_encoder.", ".proj_out_1.")
TIME_WIDTH = 256
DEPTH_UNIT = 16
"""The kernels need the state and the actions padded to a multiple of it."""
Source = tuple[Tensor, Span | None]
"""Tokens that some blocks read, and how many of them are real."""


def dit_shapes(dit: Stack, source: int, hidden: int, inputs: int, actions: int, positions: int) -> Shapes:
    """With one embodiment's projections. But for `positions`, the numbers are widths."""
    width, crossing = dit.width, range(0, dit.depth, 2)
    keys = (f"{DIFFUSERS.blocks}.{index}.{name}" for index in crossing for name in DIFFUSERS.qkv[1:])
    blocks = dit.shapes(DIFFUSERS, {"norm1.linear": (2 * width, width)}) | {
        **dict.fromkeys(keys, (width, source)),
        "timestep_encoder.timestep_embedder.linear_1": (width, TIME_WIDTH),
        "timestep_encoder.timestep_embedder.linear_2": (width, width),
        "proj_out_1": (2 * width, width),
        "proj_out_2": (hidden, width),
    }
    ends: Shapes = {
        "action_encoder.W1": (width, inputs),
        "action_encoder.W2": (width, 2 * width),
        "action_encoder.W3": (width, width),
        "action_decoder.layer1": (hidden, hidden),
        "action_decoder.layer2": (actions, hidden),
    }
    shapes = with_biases(under(DIT, blocks) | under(HEAD, ends))
    return shapes | {f"{HEAD}.position_embedding.weight": (positions, width)}


class Dit:
    """All but its first and its last projection, in which the families differ."""

    def __init__(
        self, load: Loader, sizes: Stack, times: Tensor, rows: int, readers: Sequence[Sequence[int]]
    ) -> None:
        """`times` has each moment's bucket, and `readers` the blocks that read each source."""
        ops = self.ops = load.ops
        self.sizes, self.readers, head, dit = sizes, readers, load / HEAD, load / DIT
        norms, crossing = _load_norms(dit, sizes.depth, times), range(0, sizes.depth, 2)
        self.blocks = Blocks(dit, DIFFUSERS, norms, centered=True, crossing=crossing)
        self.keys = [load.hold(_load_keys, load, indices) for indices in readers]

        matrix, bias = center(head.affine("action_encoder.W3"))
        positions = head.floats("position_embedding.weight")[None, :rows]
        self.actions_out = ops.pack(matrix)
        self.positions = positions - positions.mean(2, keepdim=True) + bias

        (out, out_bias), (up, up_bias) = dit.affine("proj_out_2"), head.affine("action_decoder.layer1")
        self.decoder_in = ops.pack(up @ out, F.linear(F.linear(norms[-1].shift, out, out_bias), up, up_bias))

    def prepare(
        self, lead: Tensor, sources: Sequence[Source], depth: int | None
    ) -> Callable[[Tensor, int], Tensor]:
        """Does what all steps share. `lead` is the centred tokens that come before the actions.

        A step goes from the first projection's result and a moment to the last one's input, for all tokens.
        """
        ops, heads, first = self.ops, (self.sizes.heads, -1), self.blocks.norms[0]
        context: dict[int, tuple[Tensor, Span | None]] = {}
        for readers, held, (tokens, seen) in zip(self.readers, self.keys, sources, strict=True):
            if weight := held():
                keys = ops.linear(tokens, weight).unflatten(-1, (len(readers), 2, *heads)).unbind(2)
                context |= {index: (pair, seen) for index, pair in zip(readers, keys, strict=True)}
        entry = torch.cat([lead.float(), self.positions.expand(len(lead), -1, -1)], 1)

        def cross(pair: Tensor, seen: Span | None, stream: Stream, query: Weight) -> Tensor:
            q = ops.linear(stream, query).unflatten(-1, heads)
            return ops.attend(q, pair[:, :, 0], pair[:, :, 1], seen)

        def step(encoded: Tensor, moment: int) -> Tensor:
            # The leading rows are zero here, and so stay as they are in `entry`.
            hidden = F.pad(encoded, (0, 0, lead.shape[1], 0))
            stream = ops.add_linear(
                entry, hidden, self.actions_out, first.scale[moment], epsilon=first.epsilon
            )
            for index in range(self.sizes.depth)[:depth]:
                attend = partial(cross, *context[index]) if index in context else attend_to_all(ops, heads[0])
                stream = self.blocks.run(index, stream, attend, moment)
            return ops.linear(stream, self.decoder_in.at(moment), "relu")

        return step


def first_projection(load: Loader, times: Tensor) -> Affine:
    """The action encoder up to its SiLU, with a bias for each time."""
    project, mix = (load.affine(f"{HEAD}.action_encoder.{name}") for name in ("W1", "W2"))
    half = len(project[0]) // 2
    return mix_in_times(project, mix, torch.cat(waves(times, half, half), 1).to(load.ops.device))


def pad_depth(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[-1] % DEPTH_UNIT))


def _load_norms(load: Loader, depth: int, times: Tensor) -> list[Norm]:
    """Time modulates each block's first norm, and the last. The weights that do so are not kept."""
    half, embedder = TIME_WIDTH // 2, load / "timestep_encoder.timestep_embedder"
    hidden = torch.cat(waves(times, half, half - 1)[::-1], 1).to(load.ops.device)
    for name in ("linear_1", "linear_2"):
        hidden = F.silu(F.linear(hidden, *embedder.affine(name)))
    norms, plain = [], Norm(torch.ones_like(hidden), torch.zeros_like(hidden), DIFFUSERS_EPSILON)
    for index in range(depth):
        scale, shift = F.linear(hidden, *load.affine(f"{DIFFUSERS.blocks}.{index}.norm1.linear")).chunk(2, 1)
        norms += [Norm(1 + scale, shift, DIFFUSERS_EPSILON), plain]
    shift, scale = F.linear(hidden, *load.affine("proj_out_1")).chunk(2, 1)
    return [*norms, Norm(1 + scale, shift, NORM_EPSILON)]


def _load_keys(load: Loader, readers: Sequence[int]) -> Weight | None:
    """The keys and values of all these blocks, as one projection."""
    names = [f"{DIT}.{DIFFUSERS.blocks}.{index}.{name}" for index in readers for name in DIFFUSERS.qkv[1:]]
    return load.pack(*joined(load, names)) if names else None
