"""NVIDIA's GR00T N1.7."""

from dataclasses import replace
from pathlib import Path

from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.groot import lerobot, nvidia, random
from qi_models.groot.checkpoint import assemble
from qi_models.groot.network import GrootNetwork
from qi_models.groot.processor import GrootProcessor
from qi_models.groot.tensors import Sizes
from qi_models.interface import Model, Options
from qi_models.layers.dit import DIT
from qi_models.weights import RandomTensors, Tensors, builder


def open_checkpoint(folder: Path, options: Options) -> Model:
    is_lerobots = "type" in read_json(folder / "config.json", dict)
    found = (lerobot.describe if is_lerobots else nvidia.describe)(folder, options)
    return _model(*assemble(folder, found, options), options, "LeRobot" if is_lerobots else "NVIDIA")


def open_random(family: str, tiny: bool, options: Options) -> Model:
    return _model(*random.read(tiny, options), options, "random weights")


def _model(tensors: Tensors, sizes: Sizes, processor: GrootProcessor, options: Options, format: str) -> Model:
    options.refuse_others("groot", "steps", "embodiment")
    if options.optional_cameras:
        raise LoadError(
            "--optional-camera: GR00T knows a camera by its place among the others, so it needs each"
        )
    sampler = replace(processor.sampler, steps=options.steps or processor.sampler.steps)
    processor, embodiment = replace(processor, sampler=sampler), processor.embodiment
    return Model(
        "groot",
        processor,
        builder(tensors, (DIT,), GrootNetwork, sizes, processor.workload()),
        sizes.resident_parameters(),
        sampler.steps,
        isinstance(tensors, RandomTensors),
        format,
        tensors.files,
        metadata={
            "embodiment": embodiment.tag,
            "state_groups": dict(embodiment.state_groups),
            "action_groups": dict(embodiment.action_groups),
            "libero_gripper": embodiment.gripper,
        },
    )
