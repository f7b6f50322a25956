"""pi0 and pi0.5."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from qi_kernels.ops import Ops
from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Model, Network, Options
from qi_models.pi import lerobot, openpi
from qi_models.pi.network import PiNetwork
from qi_models.pi.processor import PiProcessor
from qi_models.pi.random import FULL, TINY, random_processor, random_tensors
from qi_models.pi.tensors import open_tensors
from qi_models.weights import Loader, RandomTensors, Tensors

log = logging.getLogger(__name__)
SPARE_TOKENS = 64
"""PaliGemma's embedding and its tokenizer files differ in size by up to this many."""


def open_checkpoint(folder: Path, options: Options) -> Model:
    if (folder / "adapter_config.json").exists():
        raise LoadError(f"{folder} holds a PEFT adapter; merge it into its base model first")
    if (folder / "params").exists() and not (folder / "model.safetensors").exists():
        raise LoadError(f"{folder} is in openpi's JAX format; convert it with openpi's script first")
    tensors, sizes = open_tensors(folder)
    config = folder / "config.json"
    is_lerobot = any(folder.glob("policy_p*")) or (config.exists() and "type" in read_json(config, dict))
    return _model(
        tensors, (lerobot if is_lerobot else openpi).read_processor(folder, sizes, options), options
    )


def open_random(family: str, tiny: bool, options: Options) -> Model:
    sizes = replace(TINY if tiny else FULL, family=family)
    return _model(random_tensors(sizes), random_processor(sizes, options), options)


def _model(tensors: Tensors, processor: PiProcessor, options: Options) -> Model:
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
    processor = replace(processor, signature=signature, steps=options.steps or processor.steps)

    def build(ops: Ops, resident: bool = True, on_read: Callable[[int, int], None] | None = None) -> Network:
        return PiNetwork(Loader(tensors, ops, resident, on_read), sizes, processor.workload())

    random = isinstance(tensors, RandomTensors)
    return Model(sizes.family, processor, build, sizes.resident_parameters(), processor.steps, random)
