"""pi0-FAST."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from qi_models import peft
from qi_models.files import read_json
from qi_models.interface import Model, Options
from qi_models.lerobot import TOKENIZE
from qi_models.paligemma import lerobot, openpi, prompt
from qi_models.paligemma.tensors import FULL, LANGUAGE, TINY, draw_tensors
from qi_models.pi0_fast.code import AnyTokens, Code, read_code
from qi_models.pi0_fast.network import FastNetwork, Writing
from qi_models.pi0_fast.processor import BLACK, PROBED_TOKENS, FastProcessor, Probe
from qi_models.pi0_fast.tensors import Sizes, canonical_name, canonical_names, check_sizes
from qi_models.processor import FlowProcessor
from qi_models.robot import Count, Offset
from qi_models.weights import RandomTensors, Tensors, builder, count_parameters

FAMILY = "pi0_fast"
STEPS = ("pi0_fast_prepare_state_tokenizer_processor_step", TOKENIZE, "action_tokenizer_processor")
OPENPI_CODE, OPENPI_SKIPPED, OPENPI_TOKENS = "physical-intelligence/fast", 128, 256
RANDOM_TOKENS = 32


class Config(lerobot.Config):
    action_tokenizer_name: str
    fast_skip_tokens: Offset
    max_decoding_steps: Count
    temperature: Annotated[float, Field(ge=0, le=0)] = 0
    """Qi takes the likeliest token."""


def open_checkpoint(folder: Path, options: Options) -> Model:
    return (_open_lerobot if (folder / "config.json").exists() else _open_openpi)(folder, options)


def open_random(family: str, tiny: bool, options: Options) -> Model:
    """It writes a fixed number of tokens."""
    sizes = Sizes(TINY if tiny else FULL)
    inner = openpi.random_processor(openpi.Network(FAMILY, sizes.backbone, sizes.capacity), options)
    code = AnyTokens()
    writing = Writing(RANDOM_TOKENS, code.stop)
    return _model(draw_tensors(sizes.shapes()), sizes, inner, code, writing, options, "random weights")


def _open_lerobot(folder: Path, options: Options) -> Model:
    config = read_json(folder / "config.json", Config)
    tensors, path = peft.open_weights(folder, options, canonical_name, canonical_names)
    sizes = check_sizes(tensors.shapes, path)
    inner = lerobot.read_processor(
        folder, config, sizes.backbone, sizes.capacity, options, prompt.lerobot_fast, *STEPS
    )
    # The second <bos> is added after the limit.
    inner = replace(inner, max_tokens=inner.max_tokens + 1)
    code = read_code(folder, config.action_tokenizer_name, inner.tokenizer, config.fast_skip_tokens, options)
    return _model(
        tensors, sizes, inner, code, Writing(config.max_decoding_steps, code.stop), options, "LeRobot"
    )


def _open_openpi(folder: Path, options: Options) -> Model:
    tensors = openpi.open_jax(folder, options)
    sizes = check_sizes(tensors.shapes, folder / "params")
    inner = openpi.read_processor(folder, openpi.Network(FAMILY, sizes.backbone, sizes.capacity), options)
    robot, cameras = inner.signature.robot, list(inner.signature.cameras)
    assert robot and robot.openpi
    for place in sorted(robot.openpi.black_views or ()):
        cameras.insert(place, BLACK)
    inner = replace(inner, signature=replace(inner.signature, cameras=tuple(cameras)))
    code = read_code(folder, OPENPI_CODE, inner.tokenizer, OPENPI_SKIPPED, options)
    writing = Writing(OPENPI_TOKENS, code.stop, skipped=1)
    format = "openpi JAX" + " with LoRA" * tensors.has_lora
    return _model(tensors, sizes, inner, code, writing, options, format)


def _model(
    tensors: Tensors,
    sizes: Sizes,
    inner: FlowProcessor,
    code: Code,
    writing: Writing,
    options: Options,
    format: str,
) -> Model:
    options.refuse_others(FAMILY, "statistics", "lerobot_version", "action_tokenizer")
    inner = inner.configured(options)
    return Model(
        FAMILY,
        FastProcessor(inner, code, writing.most),
        builder(tensors, (LANGUAGE,), FastNetwork, sizes, inner.workload(), writing),
        count_parameters(sizes.shapes()),
        writing.most,
        isinstance(tensors, RandomTensors),
        format,
        tensors.files,
        continues=False,
        draws=False,
        probe=Probe(inner, code, min(PROBED_TOKENS, writing.most)),
    )
