"""pi0 and pi0.5."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qi_kernels.ops import Ops
from qi_models import peft
from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Model, Network, Options
from qi_models.orbax import OrbaxArrays
from qi_models.pi import lerobot, lerobot_legacy, openpi
from qi_models.pi.jax import JaxTensors
from qi_models.pi.network import PiNetwork
from qi_models.pi.processor import PiProcessor
from qi_models.pi.random import FULL, TINY, random_processor, random_tensors
from qi_models.pi.tensors import EXPERT, canonical_name, canonical_names, check_sizes
from qi_models.robot import is_file, read_robot
from qi_models.sampler import reused_steps
from qi_models.weights import Loader, RandomTensors, TensorFile, Tensors

log = logging.getLogger(__name__)
WEIGHTS = "model.safetensors"
SPARE_TOKENS = 64
"""PaliGemma's embedding and its tokenizer files differ in size by up to this many."""


def open_checkpoint(folder: Path, options: Options) -> Model:
    weights = folder / WEIGHTS
    has_weights, has_adapter = any(folder.glob(f"{WEIGHTS}*")), (folder / peft.CONFIG).exists()
    if has_weights and has_adapter:
        raise LoadError(f"{folder} has both {WEIGHTS} and an adapter; keep the one that you mean to serve")
    if options.base_model and not has_adapter:
        raise LoadError(f"--base-model is for a PEFT adapter, and {folder} has no {peft.CONFIG}")
    if (folder / "_METADATA").exists():
        raise LoadError(f"{folder} is part of an Orbax checkpoint; give the folder with params and assets")
    if (folder / "params").is_dir() and not (has_weights or has_adapter):
        return _open_jax(folder, options)

    file = TensorFile(peft.find_base(folder, options) / WEIGHTS if has_adapter else weights, canonical_names)
    sizes = check_sizes(file.shapes, file.path)
    file.require_floats()
    tensors = peft.Adapted(file, folder, canonical_name) if has_adapter else file
    config = read_json(folder / "config.json", dict) if (folder / "config.json").exists() else {}
    if config.get("use_peft") and not has_adapter:
        raise LoadError(f"{folder / peft.CONFIG} is missing; if the adapter is merged, set use_peft to false")
    if "num_steps" in config:
        reader, format = lerobot_legacy.read_processor, "LeRobot 0.3"
    elif "type" in config or any(folder.glob("policy_p*")):
        reader, format = lerobot.read_processor, f"LeRobot {options.lerobot_version or '0.5 or later'}"
    else:
        reader, format = openpi.read_processor, "openpi PyTorch"
    return _model(tensors, reader(folder, sizes, options), options, format + " with LoRA" * has_adapter)


def open_random(family: str, tiny: bool, options: Options) -> Model:
    sizes = replace(TINY if tiny else FULL, family=family)
    return _model(random_tensors(sizes), random_processor(sizes, options), options, "random weights")


def _open_jax(folder: Path, options: Options) -> Model:
    training = read_robot(options.preset).openpi if options.preset and is_file(options.preset) else None
    tensors = JaxTensors(
        OrbaxArrays(folder / "params", options.cache_dir), training.lora_scale if training else None
    )
    processor = openpi.read_processor(folder, check_sizes(tensors.shapes, folder / "params"), options)
    return _model(tensors, processor, options, "openpi JAX" + " with LoRA" * tensors.has_lora)


def _model(tensors: Tensors, processor: PiProcessor, options: Options, format: str) -> Model:
    if options.variant or options.shift or options.predict_frames:
        raise LoadError(f"variant, shift and predict_frames are not for {processor.sizes.family}")
    sizes, signature = processor.sizes, processor.signature.with_optional(options.optional_cameras)
    if signature.action_dim > sizes.action_width or (
        sizes.family == "pi0" and signature.state_dim > sizes.state_width
    ):
        raise LoadError(
            f"{signature.state_dim} state values and {signature.action_dim} actions do not fit "
            f"the model's widths of {sizes.state_width} and {sizes.action_width}"
        )
    if abs(processor.tokenizer.size - sizes.vocabulary) > SPARE_TOKENS:
        log.warning(
            "the tokenizer has %d tokens and the model %d: unless it is training's, actions are wrong",
            processor.tokenizer.size,
            sizes.vocabulary,
        )
    signature = replace(
        signature,
        state_range=processor.joints.state_range(processor.state_normalizer.usual),
        action_range=processor.action_normalizer.usual,
    )
    steps = options.steps or processor.steps
    reused = reused_steps(options.dit_cache, steps)
    processor = replace(processor, signature=signature, steps=steps, reused=reused)

    def build(ops: Ops, resident: bool = True, on_read: Callable[[int, int], None] | None = None) -> Network:
        return PiNetwork(Loader(tensors, ops, resident, on_read, (EXPERT,)), sizes, processor.workload())

    parameters, random = sizes.resident_parameters(), isinstance(tensors, RandomTensors)
    return Model(sizes.family, processor, build, parameters, steps, random, format, tensors.files, reused)
