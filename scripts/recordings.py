"""A recording: a tiny checkpoint that a training stack saved, and what that stack made of some observations.

Weights, frames and noise are drawn from their names, so only their shapes need to be kept. numpy's
`RandomState` draws them, because its stream is frozen for all versions.
"""

import json
import math
import re
import runpy
import shutil
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

COMMITTED = Path(__file__).parents[1] / "tests/models/recordings"
TOKENIZER = COMMITTED / "tokenizer"
FAST_PARTS = COMMITTED / "fast"
"""The text's and the actions' tokenizers for pi0-FAST."""
WEIGHTS = "model.safetensors"
FITTED, FORCED = "fitted.safetensors", "forced.safetensors"
"""The weights that are not drawn; and for each case, the tokens fed to a model, and its logits."""
TOLERANCE = 1e-4
"""On any action, in the robot's units, in fp32."""

SCALES = re.compile(
    r"(vision_tower|vlm_with_expert|backbone|action_head|visual|merger|planning_expert)\..*norm\d?\.weight$"
    r"|(vlln|linear_attn\.norm)\.weight$|\.gamma$|^(layers\.\d+\.(self_attn\.)?\w*)?norm\w*\.weight$"
)
"""The norms whose weights lie around one."""
VOCABULARY, FAST_VOCABULARY = 400, 656
GEMMA_SIZES = {
    name: {
        "width": width,
        "mlp_dim": 2 * width,
        "depth": 3,
        "num_heads": 8,
        "num_kv_heads": 1,
        "head_dim": 16,
    }
    for name, width in (("gemma_2b", 64), ("gemma_300m", 32))
}


class Case(NamedTuple):
    name: str
    settings: dict[str, Any]
    """The keywords of `Policy.load`."""
    outline: dict[str, Any]
    """The observation, with an `array(...)` in place of each array."""
    tokens: list[int]
    actions: NDArray[np.float64]


def seeded(name: str) -> np.random.RandomState:
    return np.random.RandomState(zlib.crc32(name.encode()))


def array(kind: str, *shape: int, dtype: str = "float32") -> dict[str, Any]:
    return {"kind": kind, "shape": shape, "dtype": dtype}


def image(*shape: int, dtype: str = "uint8") -> dict[str, Any]:
    return array("image", *shape, dtype=dtype)


def lerobot_outlines(keys: list[str]) -> dict[str, dict[str, Any]]:
    frames = {
        "square": [image(224, 224, 3)] * 3,
        "non-square": [image(480, 640, 3), image(333, 187, 3), image(225, 225, 3)],
        "float": [image(*size, 3, dtype="float32") for size in ((90, 160), (40, 31), (224, 224))],
        "missing-camera": [image(240, 320, 3), None, image(360, 640, 3)],
    }
    tasks = ["put the red cup on the plate", " stack_the_blocks\nthen wait ", "Tasse é 杯 42\n", "wait"]
    return {
        name: {key: frame for key, frame in zip(keys, cameras, strict=True) if frame} | {"task": task}
        for (name, cameras), task in zip(frames.items(), tasks, strict=True)
    }


def draw_observation(outline: Any, seed: str) -> Any:
    if not isinstance(outline, dict):
        return outline
    if "kind" not in outline:
        return {key: draw_observation(value, f"{seed}/{key}") for key, value in outline.items()}
    random, shape, dtype = seeded(seed), outline["shape"], outline["dtype"]
    if outline["kind"] != "image":
        return random.standard_normal(shape).astype(dtype)
    # Blocks of colour outlast a resize, and the grain tells one filter from another.
    blocks = random.rand(3, 3, 3)[np.ix_(*(np.arange(size) * 3 // size for size in shape))]
    pixels = 0.7 * blocks + 0.3 * random.rand(*shape)
    return (pixels * (256 if dtype == "uint8" else 1)).astype(dtype)


def draw_statistics(seed: str, dim: int) -> dict[str, NDArray[np.float64]]:
    """A standard normal state falls outside the quantiles now and then, on either side."""
    random = seeded(seed)
    mean, std = random.uniform(-0.5, 0.5, dim), random.uniform(0.4, 1, dim)
    distances = {"min": -3.1, "q01": -2.3, "q10": -1.3, "q90": 1.1, "q99": 2.1, "max": 2.9}
    return {"mean": mean, "std": std} | {name: mean + std * away for name, away in distances.items()}


def draw_chunk(seed: str, rows: int, dim: int) -> NDArray[np.float64]:
    """Smooth, and within about [-1, 1]."""
    random = seeded(seed)
    return random.uniform(-0.7, 0.7, dim) + random.normal(0, 0.3 / rows**0.5, (rows, dim)).cumsum(0)


def draw_weight(name: str, shape: Sequence[int]) -> NDArray[np.float32]:
    """None is left at zero or one, where it could hide. Activations keep their size."""
    if ".buffer_" in name:  # LeRobot 0.3's statistics.
        feature, _, statistic = name.partition(".buffer_")[2].partition(".")
        return draw_statistics(feature.replace("_", "."), shape[0])[statistic].astype(np.float32)
    # Cosmos3's state is one token among hundreds, so it shows only where attention is sharp.
    mean = 2.5 if "norm_added_q" in name else float(bool(SCALES.search(name)))
    spread = math.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.2
    if name.endswith((".W", ".b")):  # GR00T's, for each embodiment.
        spread = shape[1] ** -0.5
    return seeded(name).normal(mean, spread, shape).astype(np.float32)


def redraw(model: torch.nn.Module) -> None:
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.from_numpy(draw_weight(name, tensor.shape)))


def shrink(model_class: Any, vocabulary: int = VOCABULARY) -> Any:
    """Wraps PaliGemma's or Gemma's class, whose sizes both stacks fix in code."""

    def build(config: Any) -> Any:
        text = getattr(config, "text_config", config)
        text.vocab_size = vocabulary
        if vision := getattr(config, "vision_config", None):
            vision.num_hidden_layers, vision.hidden_size, vision.intermediate_size = 2, 128, 144
            vision.projection_dim = text.hidden_size
        return model_class(config)

    return build


def write_recording(folder: Path, source: str, cases: Sequence[Case]) -> None:
    """Beside `folder / "checkpoint"`, which the training stack has saved."""
    for path in sorted((folder / "checkpoint").rglob(f"*{WEIGHTS}")):
        if path.name.startswith("adapter"):
            continue
        weights, is_main = load_file(path), path == folder / "checkpoint" / WEIGHTS
        shapes = {name: weights[name].shape for name in sorted(weights)}
        for name, weight in _draw_weights(folder, shapes).items():
            np.testing.assert_array_equal(weights[name], weight, name)
        _write_lines(folder / "tensors.jsonl" if is_main else Path(f"{path}.jsonl"), list(shapes.items()))
    (folder / "source.txt").write_text(f"{source}\n")
    _write_lines(folder / "cases.jsonl", [case[:-1] for case in cases])
    save_file(
        {case.name: np.ascontiguousarray(case.actions) for case in cases}, folder / "actions.safetensors"
    )


def reference_script() -> dict[str, Any]:
    """The one that `qi verify --script` gives to users."""
    return runpy.run_path(str(Path(__file__).parents[1] / "qi_server/checks/record_reference.py"))


def record_reference(stack: str, folder: Path, *options: str) -> None:
    paths = (str(folder / name) for name in ("checkpoint", "reference.mcap"))
    reference_script()["main"]([stack, *paths, "--calls", "3", *options])


def run_case(stack: Any, name: str, outline: dict[str, Any], **settings: Any) -> Case:
    """`stack` is one of the reference script's."""
    outline = outline | {"noise": array("normal", *stack.noise_shape)}
    observation = draw_observation(outline, name)
    reply = stack.act(observation, observation["noise"])
    return Case(name, settings, outline, reply["inputs"]["tokens"].tolist(), reply["actions"])


def read_cases(folder: Path) -> list[Case]:
    actions = load_file(folder / "actions.safetensors")
    return [Case._make([*row, actions[row[0]]]) for row in _read_lines(folder / "cases.jsonl")]


def restore_checkpoint(folder: Path, target: Path) -> Path:
    """The whole checkpoint, with its weights drawn again and its tokenizer."""
    shutil.copytree(folder / "checkpoint", target, dirs_exist_ok=True)
    if "pi0_fast" in folder.name:
        shutil.copytree(FAST_PARTS, target, dirs_exist_ok=True)
    if not ((target / "tokenizer").exists() or any(target.rglob("tokenizer.json"))):
        shutil.copytree(TOKENIZER, target / "tokenizer")
    lists = {path: path.with_suffix("") for path in target.rglob(f"*{WEIGHTS}.jsonl")}
    for shapes, path in (lists | dict.fromkeys(folder.glob("tensors.jsonl"), target / WEIGHTS)).items():
        save_file(_draw_weights(folder, dict(_read_lines(shapes))), path)
    return target


def _draw_weights(folder: Path, shapes: Mapping[str, Sequence[int]]) -> dict[str, NDArray[np.float32]]:
    fitted = load_file(folder / FITTED) if (folder / FITTED).exists() else {}
    return {name: draw_weight(name, shape) for name, shape in shapes.items()} | fitted


def _write_lines(path: Path, rows: Sequence[Any]) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def _read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text().splitlines()]
