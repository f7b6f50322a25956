"""FastWAM's tensors: their names in either stack's files, and the sizes that their shapes imply."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from qi_models.errors import LoadError
from qi_models.layers.wan_dit import DitSizes
from qi_models.layers.wan_vae import LATENTS, REDUCTION
from qi_models.weights import Shapes, expect, with_biases

VIDEO, ACTION, STATE = "video", "action", "proprio_encoder"
PATCH = 2
TOKEN_PIXELS = PATCH * REDUCTION
HEAD_DIM = 128
"""Where no config says otherwise."""


@dataclass(frozen=True)
class Sizes:
    video: DitSizes
    action: DitSizes
    state_dim: int
    action_dim: int

    def shapes(self) -> Shapes:
        wide, narrow = self.video.width, self.action.width
        ends: Shapes = {
            f"{VIDEO}.patch_embedding": (wide, LATENTS, 1, PATCH, PATCH),
            f"{VIDEO}.head.head": (LATENTS * PATCH**2, wide),
            f"{ACTION}.action_encoder": (narrow, self.action_dim),
            f"{ACTION}.head": (self.action_dim, narrow),
            STATE: (self.video.text_width, self.state_dim),
        }
        shapes = with_biases(ends) | {f"{VIDEO}.head.modulation": (1, 2, wide)}
        for part, sizes in ((VIDEO, self.video), (ACTION, self.action)):
            shapes |= {f"{part}.{name}": shape for name, shape in sizes.shapes().items()}
        return shapes

    def resident_parameters(self, predicts: bool) -> int:
        """`predicts`: the video network runs to its end."""
        unused = r"\w+\.time_"
        if not predicts:
            unused += rf"|{VIDEO}\.(head|blocks\.{self.video.depth - 1}\.(?!self_attn\.[kv]\.))"
        return sum(math.prod(shape) for name, shape in self.shapes().items() if not re.match(unused, name))


def canonical_names(keys: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for key in keys:
        name = key.removeprefix("model.").removeprefix("mot.").removeprefix("mixtures.")
        name = re.sub(r"^layers\.(\d+)\.blocks\.(\w+)", r"\2.blocks.\1", name)
        if names.setdefault(name, key) != key:
            raise LoadError(f"{key} and {names[name]} are two names for one tensor")
    return names


def check_sizes(shapes: Shapes, source: Path, head_dim: int = HEAD_DIM) -> Sizes:
    def matrix(name: str) -> tuple[int, ...]:
        if len(shape := shapes.get(f"{name}.weight", ())) != 2:
            raise LoadError(f"{source} has no matrix {name}.weight, so it is not a whole FastWAM model")
        return shape

    # The two networks attend together, so they share all sizes but their widths.
    depth = sum(bool(re.fullmatch(rf"{VIDEO}\.blocks\.\d+\.modulation", name)) for name in shapes)
    heads, (text_width, state_dim) = matrix(f"{VIDEO}.blocks.0.self_attn.q")[0] // head_dim, matrix(STATE)

    def network(part: str) -> DitSizes:
        hidden, width = matrix(f"{part}.blocks.0.ffn.0")
        return DitSizes(
            depth, width, hidden, heads, head_dim, text_width, matrix(f"{part}.time_embedding.0")[1]
        )

    sizes = Sizes(network(VIDEO), network(ACTION), state_dim, matrix(f"{ACTION}.head")[0])
    expect(shapes, sizes.shapes(), source)
    return sizes
