"""Qwen-Drive: Qwen3.5 reads the frames and the prompt once, then the planner attends to its keys."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qi_models.interface import Stage, Variant
from qi_models.layers.decoder import origin
from qi_models.layers.qwen35 import Pass, Qwen35
from qi_models.layers.qwen_vision import Grid, Tower, lay_out_chat
from qi_models.qwen_drive.config import Config
from qi_models.qwen_drive.images import Group, Patcher
from qi_models.qwen_drive.planner import Planner
from qi_models.qwen_drive.tensors import EGO_READERS, LANGUAGE, PLANNER, VISION, tower_sizes
from qi_models.weights import Loader

BRIEF_DEPTH = 4


class Workload(NamedTuple):
    groups: tuple[Group, ...]
    images: dict[int, Grid]
    """In the order of a call's frames, by the token of the text that each follows."""
    tokens: int
    """The most that the text has. Its length varies by a few digits, so one graph serves all."""
    steps: int


class DriveNetwork:
    def __init__(self, load: Loader, config: Config, workload: Workload, written: int = 0) -> None:
        """Up to `written` tokens may follow the prompt."""
        self.ops, self.origin, points = load.ops, origin(load), config.num_future_points
        self.buffers = {
            "tokens": ((1, workload.tokens), torch.int32),
            "length": ((1,), torch.int32),
            "ego": ((1, sum(EGO_READERS.values())), torch.float32),
            "noise": ((1, points, 3), torch.float32),
        }
        self.patchers = [Patcher(load, group) for group in workload.groups]
        grids, views = zip(*((group.grid, group.views) for group in workload.groups), strict=True)
        self.tower = Tower(load / VISION, tower_sizes(config), grids, max(views))

        # What follows the prompt counts on as its text does, so a place's position is the same in every call.
        sources, positions = lay_out_chat(workload.tokens + written + points, workload.images)
        self.sources = sources[: -written - points].to(self.ops.device)
        self.qwen = Qwen35(load / LANGUAGE, config.vlm_config.text_config)
        self.angles = self.qwen.angles(positions)
        self.past = self.qwen.new_past(load.batch, len(positions), decodes=written > 0)
        self.planner = Planner(load / PLANNER, config, workload.steps, positions[:, 0])

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        depth, length = BRIEF_DEPTH if brief else None, inputs["length"]

        def language(images: Tensor) -> Tensor:
            self.qwen.fill_keys(*self.prompt(images, inputs), self.language_depth(brief))
            return self.past.keys[:, : len(length)]

        return {
            "vision": lambda frames: self.see(frames, depth),
            "language": language,
            "plan": lambda keys: self.planner(keys, length, inputs["ego"], inputs["noise"], depth),
        }

    def see(self, frames: Tensor, depth: int | None) -> Tensor:
        groups = (self.tower(patcher(frames), patcher.group.grid, depth)[0] for patcher in self.patchers)
        return torch.cat([tokens.unflatten(0, (len(frames), -1)) for tokens in groups], 1)

    def prompt(self, images: Tensor, inputs: Mapping[str, Tensor]) -> tuple[Tensor, Pass]:
        tokens = torch.cat([images, self.qwen.embed(inputs["tokens"])], 1).index_select(1, self.sources)
        past, lengths = self.past.first(*tokens.shape[:2]), inputs["length"] if self.past.memories else None
        return tokens, Pass(past, self.angles, self.origin.first(len(tokens)), lengths)

    def language_depth(self, brief: bool) -> int | None:
        """A brief pass ends at the second layer that attends, so that the first runs whole."""
        return 1 + self.qwen.config.attending[:2][-1] if brief else None
