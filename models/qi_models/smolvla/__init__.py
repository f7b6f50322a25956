"""SmolVLA."""

from pathlib import Path

from qi_models.interface import Model, Options
from qi_models.processor import FlowProcessor
from qi_models.smolvla import lerobot, random
from qi_models.smolvla.network import SmolVlaNetwork
from qi_models.smolvla.tensors import EXPERT, Sizes
from qi_models.weights import RandomTensors, Tensors, builder


def open_checkpoint(folder: Path, options: Options) -> Model:
    return _model(*lerobot.read(folder, options), options, "LeRobot")


def open_random(family: str, tiny: bool, options: Options) -> Model:
    return _model(*random.read(tiny, options), options, "random weights")


def _model(tensors: Tensors, sizes: Sizes, processor: FlowProcessor, options: Options, format: str) -> Model:
    options.refuse_others("smolvla", "steps", "dit_cache", "statistics")
    processor = processor.configured(options)
    return Model(
        "smolvla",
        processor,
        builder(tensors, (EXPERT,), SmolVlaNetwork, sizes, processor.workload()),
        sizes.resident_parameters(),
        processor.steps,
        isinstance(tensors, RandomTensors),
        format,
        tensors.files,
        processor.reused,
    )
