"""Aligned text for a terminal."""

from collections.abc import Iterator, Sequence


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "".join(f"  {cell:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()


def _cell(value: object) -> str:
    text = "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
    # A name from a checkpoint must not move the cursor.
    return text if text.isprintable() else repr(text)
