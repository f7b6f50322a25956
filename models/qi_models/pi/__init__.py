"""pi0 and pi0.5."""

from dataclasses import replace
from pathlib import Path

from qi_models import peft
from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Model, Options
from qi_models.paligemma import openpi
from qi_models.paligemma.tensors import EXPERT, canonical_name, canonical_names
from qi_models.pi import lerobot, lerobot_legacy
from qi_models.pi.network import PiNetwork
from qi_models.pi.random import FULL, TINY, random_processor, random_tensors
from qi_models.pi.tensors import Sizes, check_sizes
from qi_models.processor import FlowProcessor
from qi_models.weights import WEIGHTS, RandomTensors, Tensors, builder


def open_checkpoint(folder: Path, options: Options) -> Model:
    has_adapter = peft.has_adapter(folder, options)
    if (folder / "_METADATA").exists():
        raise LoadError(f"{folder} is part of an Orbax checkpoint; give the folder with params and assets")
    if (folder / "params").is_dir() and not (has_adapter or any(folder.glob(f"{WEIGHTS}*"))):
        arrays = openpi.open_jax(folder, options)
        sizes = check_sizes(arrays.shapes, folder / "params")
        format = "openpi JAX" + " with LoRA" * arrays.has_lora
        return _model(arrays, sizes, _read_openpi(folder, sizes, options), options, format)

    tensors, path = peft.open_weights(folder, options, canonical_name, canonical_names)
    sizes = check_sizes(tensors.shapes, path)
    config = read_json(folder / "config.json", dict) if (folder / "config.json").exists() else {}
    if "num_steps" in config:
        reader, format = lerobot_legacy.read_processor, "LeRobot 0.3"
    elif "type" in config or any(folder.glob("policy_p*")):
        reader, format = lerobot.read_processor, f"LeRobot {options.lerobot_version or '0.5 or later'}"
    else:
        reader, format = _read_openpi, "openpi PyTorch"
    return _model(
        tensors, sizes, reader(folder, sizes, options), options, format + " with LoRA" * has_adapter
    )


def open_random(family: str, tiny: bool, options: Options) -> Model:
    sizes = replace(TINY if tiny else FULL, family=family)
    return _model(random_tensors(sizes), sizes, random_processor(sizes, options), options, "random weights")


def _read_openpi(folder: Path, sizes: Sizes, options: Options) -> FlowProcessor:
    return openpi.read_processor(
        folder, openpi.Network(sizes.family, sizes.backbone, sizes.capacity), options
    )


def _model(tensors: Tensors, sizes: Sizes, processor: FlowProcessor, options: Options, format: str) -> Model:
    options.refuse_others(sizes.family, "steps", "dit_cache", "statistics", "lerobot_version")
    processor = processor.configured(options)
    build = builder(tensors, (EXPERT,), PiNetwork, sizes, processor.workload())
    parameters, random = sizes.resident_parameters(), isinstance(tensors, RandomTensors)
    steps, reused = processor.steps, processor.reused
    return Model(sizes.family, processor, build, parameters, steps, random, format, tensors.files, reused)
