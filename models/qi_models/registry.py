"""Finds the family that a model's name or files belong to."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Model, Options, Shape
from qi_models.sources import fetch_checkpoint

RANDOM = "random:"
TINY = "-tiny"


@dataclass(frozen=True)
class Family:
    name: str
    summary: str
    module: str
    """It has `open_checkpoint(folder, options)` and `open_random(name, tiny, options)`."""
    shapes: dict[str, Shape]


FAMILIES = {
    family.name: family
    for family in (
        Family(
            "pi05",
            "pi0.5: PaliGemma and a flow-matching action network; LeRobot or openpi checkpoints",
            "qi_models.pi",
            {"libero": Shape("libero", 10), "aloha": Shape("aloha", 128), "full": Shape("aloha", 200)},
        ),
        Family(
            "pi0",
            "pi0: as pi0.5, with the state as a token of the action network",
            "qi_models.pi",
            {"libero": Shape("libero", 10)},
        ),
        Family(
            "fastwam",
            "FastWAM: a world-action model on Wan2.2; LeRobot's checkpoints or upstream's .pt",
            "qi_models.fastwam",
            {"libero": Shape("libero", 128), "robotwin": Shape("robotwin", 128)},
        ),
    )
}


def random_family(name: str) -> Family | None:
    return _family(name.removeprefix(RANDOM).removesuffix(TINY)) if name.startswith(RANDOM) else None


def open_model(name: str, options: Options) -> Model:
    if name == "demo":
        name = f"{RANDOM}pi05{TINY}"
    if family := random_family(name):
        return import_module(family.module).open_random(family.name, name.endswith(TINY), options)
    if (file := Path(name).expanduser()).suffix == ".pt" and not file.is_dir():
        return import_module(FAMILIES["fastwam"].module).open_checkpoint(file, options)
    folder = fetch_checkpoint(name, options.cache_dir)
    config = folder / "config.json"
    # openpi is the one stack that records no type.
    family = _family(str(read_json(config, dict).get("type", "pi05")) if config.exists() else "pi05")
    return import_module(family.module).open_checkpoint(folder, options)


def _family(name: str) -> Family:
    if name not in FAMILIES:
        raise LoadError(f"the model family {name!r} is not supported; Qi serves {', '.join(FAMILIES)}")
    return FAMILIES[name]
