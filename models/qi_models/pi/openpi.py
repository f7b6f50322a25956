"""openpi's PyTorch checkpoints. They record neither robot nor prompt format, so a config is named."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from qi_kernels.frames import Canvas
from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Camera, Options, Signature
from qi_models.normalize import Normalizer, check_statistics
from qi_models.pi import prompt
from qi_models.pi.joints import AlohaJoints, Joints, UnitreeJoints
from qi_models.pi.processor import PiProcessor
from qi_models.pi.tensors import Sizes
from qi_models.tokenizer import Tokenizer, find_tokenizer

SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
EPSILON = 1e-6


@dataclass(frozen=True)
class Config:
    robot: str
    asset: str
    state_dim: int
    action_dim: int
    cameras: tuple[Literal["required", "optional"], ...] = ("required", "required")
    horizon: int = 50
    relative: tuple[int, ...] = ()
    joints: type[Joints] = Joints
    state_in_prompt: bool = True
    """For pi0.5 alone."""
    default_prompt: str | None = None
    max_tokens: int | None = None
    """Where it is not the family's."""


THREE_CAMERAS: tuple[Literal["required", "optional"], ...] = ("required", "optional", "optional")
LIBERO = Config("libero", "physical-intelligence/libero", 8, 7)
DROID = Config("droid", "droid", 8, 8)
DROID_POSITIONS = replace(DROID, relative=tuple(range(7)))
ALOHA = Config(
    "aloha", "trossen", 14, 14, THREE_CAMERAS, relative=(*range(6), *range(7, 13)), joints=AlohaJoints
)
UNITREE = Config(
    "unitree_g1",
    "unitree_g1",
    16,
    16,
    THREE_CAMERAS,
    relative=(*range(7), *range(8, 15)),
    joints=UnitreeJoints,
)
CONFIGS = {
    "pi0_libero": replace(LIBERO, relative=tuple(range(6))),
    "pi05_libero": replace(LIBERO, horizon=10, state_in_prompt=False),
    "pi0_droid": replace(DROID, horizon=10),
    "pi05_droid": replace(DROID, horizon=15),
    "pi05_droid_finetune": replace(DROID, horizon=16),
    "pi05_full_droid_finetune": replace(DROID_POSITIONS, horizon=16),
    "pi05_droid_jointpos_polaris": replace(DROID_POSITIONS, horizon=15),
    "pi0_droid_jointpos_polaris": replace(DROID_POSITIONS, horizon=10, max_tokens=100),
    "pi0_droid_jointpos_100k_polaris": replace(DROID_POSITIONS, horizon=10, max_tokens=100),
    "pi0_aloha": ALOHA,
    "pi05_aloha": ALOHA,
    "pi0_aloha_towel": replace(ALOHA, default_prompt="fold the towel"),
    "pi0_aloha_tupperware": replace(
        ALOHA, default_prompt="open the tupperware and put the food on the plate"
    ),
    "pi0_aloha_pen_uncap": replace(ALOHA, default_prompt="uncap the pen"),
    "pi05_aloha_pen_uncap": replace(ALOHA, default_prompt="uncap the pen"),
    "pi0_aloha_sim": replace(
        ALOHA, asset="lerobot/aloha_sim_transfer_cube_human", relative=(), default_prompt="Transfer cube"
    ),
    "pi0_unitree_g1": UNITREE,
    "pi05_unitree_g1": UNITREE,
}


class Recorded(BaseModel):
    """What openpi's converter writes to config.json."""

    action_horizon: Annotated[int, Field(ge=1, le=1024)] | None = None


class Statistics(BaseModel):
    mean: list[float]
    std: list[float]
    q01: list[float] | None = None
    q99: list[float] | None = None


class StatisticsFile(BaseModel):
    norm_stats: dict[str, Statistics]


def find_config(preset: str | None, family: str) -> Config:
    name = preset if preset in CONFIGS else f"{family}_{preset}"
    if name not in CONFIGS or not name.startswith(f"{family}_"):
        robots = dict.fromkeys(config.robot for config in CONFIGS.values())
        choices = ", ".join([*robots, *(name for name in CONFIGS if name.startswith(f"{family}_"))])
        fault = f"--preset {preset} does not fit" if preset else "--preset is needed for"
        raise LoadError(f"{fault} this {family} model in openpi's format; choose from {choices}")
    return CONFIGS[name]


def read_processor(folder: Path, sizes: Sizes, options: Options) -> PiProcessor:
    config = find_config(options.preset, sizes.family)
    recorded = folder / "config.json"
    horizon = read_json(recorded, Recorded).action_horizon if recorded.exists() else None
    if horizon and horizon != config.horizon:
        # A different horizon may be the only sign of a config whose actions mean something else.
        rivals = [
            name
            for name, other in CONFIGS.items()
            if name.startswith(f"{sizes.family}_") and (other.robot, other.horizon) == (config.robot, horizon)
        ]
        if rivals:
            raise LoadError(f"{recorded} records a horizon of {horizon}: use --preset {' or '.join(rivals)}")
        config = replace(config, horizon=horizon)

    path = _find_statistics(folder / "assets", config)
    statistics = read_json(path, StatisticsFile).norm_stats
    state, actions = (
        _normalizer(statistics.get(key), f"{key!r} in {path}", dim, quantiles=sizes.family == "pi05")
        for key, dim in (("state", config.state_dim), ("actions", config.action_dim))
    )
    names = ("tokenizer.model", "paligemma_tokenizer.model", "tokenizer.json")
    tokenizer = find_tokenizer(options.tokenizer, folder, prompt.PALIGEMMA, names)
    return make_processor(config, sizes, tokenizer, state, actions)


def make_processor(
    config: Config, sizes: Sizes, tokenizer: Tokenizer, state: Normalizer, actions: Normalizer
) -> PiProcessor:
    side, is_pi05 = sizes.image_side, sizes.family == "pi05"
    cameras = tuple(
        Camera((slot,), (side, side), presence) for slot, presence in zip(SLOTS, config.cameras, strict=False)
    )
    noise_shape = (config.horizon, sizes.action_width)
    return PiProcessor(
        sizes,
        Signature(
            cameras,
            ("state",),
            config.state_dim,
            config.action_dim,
            noise_shape,
            config.robot,
            config.default_prompt,
        ),
        Canvas(side, sizes.vision.patch, pad=-1.0, quantized=True),
        tokenizer,
        prompt.with_state if is_pi05 and config.state_in_prompt else prompt.openpi_task,
        max_tokens=config.max_tokens or (200 if is_pi05 else 48),
        state_normalizer=state,
        action_normalizer=actions,
        relative=config.relative,
        joints=config.joints(),
    )


def _find_statistics(assets: Path, config: Config) -> Path:
    found = {
        path.parent.relative_to(assets).as_posix(): path for path in sorted(assets.rglob("norm_stats.json"))
    }
    if config.asset in found:
        return found[config.asset]
    # A fine-tune's one set is named after its own data. Another config's set means that the preset is wrong.
    if len(found) == 1 and not any(other.asset in found for other in CONFIGS.values()):
        return found.popitem()[1]
    others = f"; there are statistics for {', '.join(found)}" if found else ""
    raise LoadError(f"the statistics {assets / config.asset / 'norm_stats.json'} are missing{others}")


def _normalizer(statistics: Statistics | None, name: str, dim: int, quantiles: bool) -> Normalizer:
    if statistics is None:
        raise LoadError(f"the statistics of {name} are missing")
    pair = (statistics.q01, statistics.q99) if quantiles else (statistics.mean, statistics.std)
    if None in pair:
        raise LoadError(f"the statistics of {name} have no q01 and q99, which pi0.5 needs")
    origin, other = map(np.array, pair)
    check_statistics(name, origin, other, quantiles)
    spread = other - origin if quantiles else other
    # Older files are padded with zeros to the model's width.
    if len(origin) < dim or (spread[dim:] > EPSILON).any():
        raise LoadError(
            f"the statistics of {name} are for {len(np.trim_zeros(spread, 'b'))} values; the preset has {dim}"
        )
    origin, spread = origin[:dim], spread[:dim]
    normalizer = Normalizer(origin, spread + EPSILON, spread + EPSILON, centered=quantiles)
    return normalizer.holding_constants(name, spread <= EPSILON)
