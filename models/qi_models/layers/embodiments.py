"""The projections that GR00T's kind of action network keeps for each of several robots."""

import re

import torch
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.weights import Rows, Shapes, TensorFile


class OneEmbodiment:
    """A checkpoint stacks some projections for all embodiments, transposed. Here each is a plain one."""

    def __init__(self, file: TensorFile, index: int) -> None:
        self._file, self.index, self.files = file, index, file.files
        self._stacked: dict[str, str] = {}
        self.shapes: Shapes = {}
        for name, shape in file.shapes.items():
            if not (match := re.fullmatch(r"(.*)\.([Wb])", name)):
                self.shapes[name] = shape
                continue
            if not shape or index >= shape[0]:
                raise LoadError(
                    f"{file.path}: {name} of shape {list(shape)} has no embodiment number {index}"
                )
            plain = f"{match[1]}.{'weight' if match[2] == 'W' else 'bias'}"
            self._stacked[plain], self.shapes[plain] = name, shape[:0:-1]

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        if name not in self._stacked:
            return self._file.read(name, device, dtype, rows)
        return self._file.read(self._stacked[name], device, dtype, [self.index])[0].t().contiguous()
