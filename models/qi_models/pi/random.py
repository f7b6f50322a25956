"""pi models with seeded random weights. They need no file, and their actions mean nothing."""

from dataclasses import replace

from qi_models.interface import Options
from qi_models.paligemma import openpi, tensors
from qi_models.pi.tensors import Sizes
from qi_models.processor import FlowProcessor
from qi_models.weights import RandomTensors

FULL = Sizes("pi05", tensors.FULL, replace(tensors.FULL.language, width=1024, hidden=4096), 32, 32)
TINY = replace(FULL, backbone=tensors.TINY, expert=replace(tensors.TINY.language, width=32, hidden=64))


def random_tensors(sizes: Sizes) -> RandomTensors:
    return tensors.draw_tensors(sizes.shapes())


def random_processor(sizes: Sizes, options: Options) -> FlowProcessor:
    return openpi.random_processor(openpi.Network(sizes.family, sizes.backbone, sizes.capacity), options)
