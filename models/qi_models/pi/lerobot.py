"""LeRobot's pi0 and pi0.5 checkpoints, from its release 0.4 on."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Options
from qi_models.lerobot import TOKENIZE, Period
from qi_models.paligemma import lerobot, prompt
from qi_models.pi.tensors import Sizes
from qi_models.processor import FlowProcessor
from qi_models.robot import Count

PROMPT_STEPS = {"pi05": "pi05_prepare_state_tokenizer_processor_step", "pi0": "pi0_new_line_processor"}


class Config(lerobot.Config):
    num_inference_steps: Count
    min_period: Period = 0.004
    max_period: Period = 4.0
    rtc_training_max_delay: Annotated[int, Field(ge=0)] = 0


def read_processor(folder: Path, sizes: Sizes, options: Options) -> FlowProcessor:
    path = folder / "config.json"
    config = read_json(path, Config)
    check_family(path, config.type, sizes)
    if config.rtc_training_max_delay >= (config.chunk_size if config.type == "pi05" else 1):
        raise LoadError(f"{path}: rtc_training_max_delay is for pi05 alone, and must be below chunk_size")
    prompt_format = prompt.with_state if sizes.family == "pi05" else prompt.lerobot_task
    processor = lerobot.read_processor(
        folder,
        config,
        sizes.backbone,
        sizes.capacity,
        options,
        prompt_format,
        PROMPT_STEPS[sizes.family],
        TOKENIZE,
    )
    return replace(
        processor,
        steps=config.num_inference_steps,
        periods=(config.min_period, config.max_period),
        trained_delay=config.rtc_training_max_delay,
    )


def check_family(path: Path, family: str, sizes: Sizes) -> None:
    if family != sizes.family:
        raise LoadError(f"{path} says {family}, but the tensors are those of {sizes.family}")
