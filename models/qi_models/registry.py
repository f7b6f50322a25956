"""Finds the family that a model's name or files belong to."""

from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from qi_models.errors import LoadError
from qi_models.files import first_line, read_json
from qi_models.interface import Family, Model, Options, Shape
from qi_models.sources import fetch_checkpoint

RANDOM = "random:"
TINY = "-tiny"
ENTRY_POINTS = "qi.families"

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
            "pi0_fast",
            "pi0-FAST: PaliGemma, writing its actions as tokens; LeRobot or openpi checkpoints",
            "qi_models.pi0_fast",
            {"libero": Shape("libero", 48)},
        ),
        Family(
            "fastwam",
            "FastWAM: a world-action model on Wan2.2; LeRobot's checkpoints or upstream's .pt",
            "qi_models.fastwam",
            {"libero": Shape("libero", 128), "robotwin": Shape("robotwin", 128)},
        ),
        Family(
            "groot",
            "GR00T N1.7: Qwen3-VL and a flow-matching DiT; NVIDIA's or LeRobot's checkpoints",
            "qi_models.groot",
            {"libero": Shape("libero", 20)},
            types=("Gr00tN1d7",),
        ),
        Family(
            "smolvla",
            "SmolVLA: SmolVLM2 and a flow-matching action network; LeRobot's checkpoints",
            "qi_models.smolvla",
            {"libero": Shape("libero", 20)},
        ),
        Family(
            "minicpm_robot",
            "MiniCPM-RobotManip: MiniCPM-V 4.6 and a DiT of GR00T's kind; OpenBMB's checkpoints",
            "qi_models.minicpm_robot",
            {
                "frame": Shape("unified_80d", 8),
                "libero": Shape("libero_pose", 12),
                "robotwin": Shape("robotwin_pose", 20),
            },
            types=("minicpm_vla",),
        ),
        Family(
            "qwen_drive",
            "Qwen-Drive 1.0: Qwen3.5 and a flow-matching planner of a car's trajectory; Qwen's checkpoints",
            "qi_models.qwen_drive",
            {"waymo": Shape("waymo", 3420)},
        ),
        Family(
            "cosmos3",
            "Cosmos3's DROID policy: a world-action model on two Qwen3 towers; NVIDIA's diffusers folders",
            "qi_models.cosmos3",
            {"droid": Shape("droid_cosmos3", 112)},
            types=("cosmos3_omni",),
        ),
    )
}
"""The built-in ones."""


def families() -> dict[str, Family]:
    return {name: find_family(name) for name in _names()}


def find_family(name: str) -> Family:
    """Another package's family is imported only when it is asked for, and never replaces one of Qi's."""
    for family in FAMILIES.values():
        if name in (family.name, *family.types):
            return family
    for point in entry_points(group=ENTRY_POINTS, name=name):
        try:
            family = point.load()
        except Exception as error:
            raise LoadError(f"the family {name!r} in {point.value} is broken: {first_line(error)}") from error
        if not (isinstance(family, Family) and family.name == name):
            raise LoadError(f"the entry point {point.value} must be a Family named {name!r}")
        return family
    raise LoadError(f"the model family {name!r} is not supported; Qi serves {', '.join(_names())}")


def random_family(name: str) -> Family | None:
    return find_family(name.removeprefix(RANDOM).removesuffix(TINY)) if name.startswith(RANDOM) else None


def open_model(name: str, options: Options) -> Model:
    if name == "demo":
        name = str(Path(__file__).with_name("demo"))
    if family := random_family(name):
        return import_module(family.module).open_random(family.name, name.endswith(TINY), options)
    if (file := Path(name).expanduser()).suffix == ".pt" and not file.is_dir():
        return import_module(FAMILIES["fastwam"].module).open_checkpoint(file, options)
    folder = fetch_checkpoint(name, options.cache_dir)
    if (folder / "qi_export.json").exists():
        return import_module("qi_models.exports.reader").open_export(folder, options)
    return import_module(find_family(_type(folder)).module).open_checkpoint(folder, options)


def _type(folder: Path) -> str:
    config = read_json(folder / "config.json", dict) if (folder / "config.json").exists() else {}
    if stated := config.get("type") or config.get("model_type"):
        return str(stated)
    # openpi is the one stack that records no type. Its pi0-FAST has no action network.
    with suppress(OSError):
        if b"PaliGemma" in (index := (folder / "params/_METADATA").read_bytes()) and b"action_" not in index:
            return "pi0_fast"
    return "pi05"


def _names() -> list[str]:
    return list(dict.fromkeys([*FAMILIES, *sorted(entry_points(group=ENTRY_POINTS).names)]))
