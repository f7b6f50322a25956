"""Where an operation runs, and how."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from triton import cdiv

ELEMENTWISE = ("plain", "gated", "partial")
"""The kinds of product whose epilogue writes one output and reads nothing of its size."""
ATTENTIONS = ("attention", "counted")


class Site(NamedTuple):
    """An operation at one shape. For attention, `width` is a head's and `depth` counts keys.

    For a kernel that takes whole rows, `depth` counts the parts that it sums.
    """

    kind: str
    rows: int
    width: int
    depth: int
    key_heads: int = 1
    shared: int = 1
    weight_bytes: int = 2
    input_bytes: int = 2

    def rounded(self) -> "Site":
        """Shapes this close share a tactic."""
        return self._replace(rows=cdiv(self.rows, 16) * 16)


@dataclass(frozen=True)
class Tactic:
    """A kernel and its tile. For attention, `columns` counts keys, and `depth` those in one fetch."""

    kernel: Literal["cublas", "portable", "streaming", "resident", "registers"]
    rows: int = 0
    columns: int = 0
    depth: int = 0
    splits: int = 1
    """Blocks that share the depth, or the keys. A second kernel joins their results."""
    warps: int = 4
    stages: int = 3
    """Tiles in the pipeline. Attention with one stage gives each block of keys a split of its own."""
    tail: int = 0
    """More rows, for a tile whose height is not a power of two."""
    short: int = 0
    """A last tile with no more rows than this costs only that many."""
    chunk: int = 0
    """Rows that the epilogue takes at a time."""
    blocks: int = 1
    """Blocks that share an SM."""
    flight: int = 0
    """Pieces of the weights that are on their way at any time."""
    early: bool = True
    """The next kernel may start at once, and not only when this one's inputs are ready."""
