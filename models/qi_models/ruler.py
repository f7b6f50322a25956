"""A network's sizes, from the shapes of its checkpoint's tensors."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from qi_models.errors import LoadError
from qi_models.layers.decoder import DecoderSizes, Style
from qi_models.layers.siglip import SiglipSizes
from qi_models.weights import Shapes


class Ruler(NamedTuple):
    shapes: Shapes
    source: Path

    def size(self, module: str, axis: int, part: str = "weight") -> int:
        if not all((shape := self.shapes.get(f"{module}.{part}", ()))[axis:][:1] or (0,)):
            raise LoadError(f"{self.source}: the tensor {module}.{part} is missing or misshapen")
        return shape[axis]

    def count(self, prefix: str) -> int:
        """Of the numbered modules under `prefix`."""
        found = (re.match(rf"{re.escape(prefix)}\.(\d{{1,3}})\.", name) for name in self.shapes)
        return 1 + max((int(match[1]) for match in found if match), default=-1)

    def divide(self, what: str, whole: int, part: int) -> int:
        if whole % part:
            raise LoadError(f"{self.source}: {what} is {whole}, expected a multiple of {part}")
        return whole // part

    def side(self, what: str, area: int) -> int:
        if math.isqrt(area) ** 2 != area:
            raise LoadError(f"{self.source}: {what} is {area}, expected a square")
        return math.isqrt(area)

    def siglip(self, prefix: str, heads: int) -> SiglipSizes:
        up, patches = f"{prefix}.encoder.layers.0.mlp.fc1", f"{prefix}.embeddings.position_embedding"
        depth, patch = self.count(f"{prefix}.encoder.layers"), f"{prefix}.embeddings.patch_embedding"
        width, hidden = self.size(up, 1), self.size(up, 0)
        sizes = SiglipSizes(depth, width, hidden, heads, self.size(patch, 3), self.size(patches, 0))
        self.divide("the image encoder's width", width, heads)
        self.side("the image encoder's number of patches", sizes.patches)
        return sizes

    def decoder(self, prefix: str, head_dim: int, style: Style) -> DecoderSizes:
        gate, attention = f"{prefix}.layers.0.mlp.gate_proj", f"{prefix}.layers.0.self_attn"
        heads, key_heads = (
            self.divide(f"the width of {name}", self.size(name, 0), head_dim)
            for name in (f"{attention}.q_proj", f"{attention}.k_proj")
        )
        self.divide(f"the number of heads in {attention}", heads, key_heads)
        depth, width, hidden = self.count(f"{prefix}.layers"), self.size(gate, 1), self.size(gate, 0)
        return DecoderSizes(depth, width, hidden, heads, head_dim, key_heads, style)
