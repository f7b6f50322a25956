"""OpenBMB's MiniCPM-RobotManip."""

from pathlib import Path

from qi_models.errors import LoadError
from qi_models.interface import Model, Options
from qi_models.layers.dit import DIT
from qi_models.minicpm_robot import checkpoint, random
from qi_models.minicpm_robot.network import MiniCpmNetwork
from qi_models.minicpm_robot.processor import MiniCpmProcessor
from qi_models.weights import RandomTensors, Tensors, builder

FAMILY = "minicpm_robot"


def open_checkpoint(folder: Path, options: Options) -> Model:
    tensors, processor = checkpoint.read(folder, options)
    return _model(tensors, processor, options, "OpenBMB", tensors.index)


def open_random(family: str, tiny: bool, options: Options) -> Model:
    return _model(*random.read(tiny, options), options, "random weights", 0)


def _model(
    tensors: Tensors, processor: MiniCpmProcessor, options: Options, format: str, embodiment: int
) -> Model:
    options.refuse_others(FAMILY, "steps", "embodiment")
    if options.optional_cameras:
        raise LoadError("--optional-camera: MiniCPM knows a camera by its place, so it needs each")
    sizes, chat, sampler = processor.sizes, processor.chat, processor.sampler
    return Model(
        FAMILY,
        processor,
        builder(tensors, (DIT,), MiniCpmNetwork, sizes, chat, sampler),
        sizes.resident_parameters(),
        sampler.steps,
        isinstance(tensors, RandomTensors),
        format,
        tensors.files,
        metadata={"embodiment": str(embodiment), "prompt_introduction": chat.introduction},
    )
