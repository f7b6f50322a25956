"""FastWAM's recordings: as in `recordings.py`, with the frozen parts that all of them share."""

import json
import math
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file

COMMITTED = Path(__file__).parents[1] / "tests/models/fastwam/recordings"
PARTS, SHAPES = "parts", "shapes.json"
PICKLE, VIDEO = "model.pt", "video.npy"
"""The video is that of a recording's last case."""


def thin_out(video: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """An odd stride meets every place in a patch."""
    return video[:, :: video.shape[1] // 32 | 1, :: video.shape[2] // 32 | 1]


def draw_weight(name: str, shape: Sequence[int]) -> torch.Tensor:
    """None is left at zero or one, where it could hide. Activations keep their size."""
    is_scale = "norm" in name and not name.endswith("bias")
    spread = 0.2 if is_scale or len(shape) == 1 or "modulation" in name else math.prod(shape[1:]) ** -0.5
    if "SelfAttention.q" in name:  # T5 leaves the scores unscaled.
        spread /= 3
    if "relative_attention_bias" in name or "proprio_encoder.weight" in name:
        spread = 1
    drawn = np.random.RandomState(zlib.crc32(name.encode())).normal(is_scale, spread, shape)
    return torch.from_numpy(drawn).float()


def redraw(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(draw_weight(name, tensor.shape))


def write_shapes(folder: Path, files: Mapping[str, Mapping[str, torch.Tensor]]) -> None:
    """Checks that the files' weights can be drawn again, and notes what that takes."""
    lines = []
    for file, tensors in files.items():
        for name, tensor in tensors.items():
            assert tensor.equal(draw_weight(name, tensor.shape)), name
            lines.append(json.dumps([file, name, tensor.shape]))
    (folder / SHAPES).write_text("[\n" + ",\n".join(sorted(lines)) + "\n]\n")


def restore(folder: Path, target: Path, parts: Path | None = None) -> Path:
    """A recording's files with their weights, and links to the restored `parts`."""
    shutil.copytree(folder / "checkpoint", target, dirs_exist_ok=True)
    files: dict[str, dict[str, torch.Tensor]] = {}
    for file, name, shape in json.loads((folder / SHAPES).read_text()):
        files.setdefault(file, {})[name] = draw_weight(name, shape)
    for file, tensors in files.items():
        if file == PICKLE:
            nested: dict[str, dict[str, torch.Tensor]] = {}
            for name, tensor in tensors.items():
                part, _, key = name.partition(".")
                nested.setdefault(part, {})[key] = tensor
            torch.save(nested | {"step": None, "torch_dtype": "torch.float32"}, target / file)
        else:
            save_file(tensors, target / file)
    for part in parts.iterdir() if parts else ():
        (target / part.name).symlink_to(part)
    return target
