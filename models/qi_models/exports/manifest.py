"""What an export says of itself."""

from typing import Annotated, Any, Literal

from pydantic import Field

from qi_kernels.frames import Canvas
from qi_models.interface import Model
from qi_models.robot import Table

MANIFEST, WEIGHTS = "qi_export.json", "weights.bin"
IMAGES, OUTPUT = "images", "actions"
PATH_OPTIONS = {"preset", "tokenizer", "statistics", "base_model"}
TOLERANCE = 1e-4
"""Of the output's relative error, on a CPU."""


class Graph(Table):
    """For one number of cameras. It is traced at the longest prompt, whose length is data."""

    cameras: int
    variants: list[tuple[int, ...]]

    @property
    def file(self) -> str:
        return f"cameras-{self.cameras}.onnx"

    @property
    def probe(self) -> str:
        return f"cameras-{self.cameras}.safetensors"


class Manifest(Table):
    version: Literal[1]
    source: str
    """The checkpoint, whose small files still say how observations and actions are processed."""
    options: dict[str, Any]
    facts: dict[str, Any]
    canvas: Canvas
    buffers: dict[str, tuple[tuple[int, ...], Literal["float32", "int32"]]]
    graphs: Annotated[list[Graph], Field(min_length=1)]


def fixed_facts(model: Model) -> dict[str, Any]:
    """What the graphs have built in."""
    signature = model.processor.signature
    return {
        "family": model.family,
        "steps": model.steps,
        "reused_steps": list(model.reused_steps),
        "noise_shape": list(signature.noise_shape),
        "cameras": [camera.names[0] for camera in signature.cameras],
        **model.metadata,
    }
