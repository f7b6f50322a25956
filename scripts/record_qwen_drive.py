"""Records Qwen-Drive's own code on a tiny checkpoint: python scripts/record_qwen_drive.py OUTDIR

It needs the makers' `qwen_drive` package, and the transformers that they pin: in 5.5, DeltaNet forgets the
prompt when it reads the two tokens that close the reasoning. It needs no network. Nothing of Qi is imported.
"""

import json
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
from make_tokenizer import CORPUS
from qwen_drive import CameraFrame, DrivingScene, QwenDriveConfig, QwenDriveForPlanning
from qwen_drive.planning_expert import PlanningExpert
from qwen_drive.scene import CAMERA_VIEWS, NAV_COMMANDS
from recordings import WEIGHTS, Case, array, draw_observation, draw_weight, image, write_recording
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

SOURCE = "QwenLM/Qwen-Drive-1.0 ac4d2300ad255ab9e0bb4a54b1b699280b0eed51"
NAME, PLANNER = "qwen-qwen_drive", "planning_expert."
SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
]
VOCABULARY, POINTS = 288, 12
EARLY_END = 177
"""As the end of text, it comes both too soon and in time in one reasoning. The others run to the limit."""
KEYS = [
    f"{view}{age}"
    for view in ("front", "front_left", "front_right")
    for age in ("_minus15", "_minus10", "_minus5", "")
]
SERIES = ("x", "y", "heading", "vx", "vy", "ax", "ay")
PAST, PRESENT = (27, 22), (45, 35)
"""Set sizes that are no whole tokens, so that each frame is resized twice."""
ROPE = {"rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "rope_parameters": ROPE | {"rope_type": "default"},
    "eos_token_id": EARLY_END,
}
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 56, "num_heads": 2, "out_hidden_size": 48}
EXPERT = {"hidden_size": 40, "intermediate_size": 64, "num_hidden_layers": 4, "layers_per_kv": 2}
EXPERT |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 24, "time_embed_dim": 16}
# The epsilon is so large that a wrong one shows.
EXPERT |= {"rms_norm_eps": 0.01, "time_embed_scale": 30, "fourier_num_features": 5}
EXPERT |= ROPE | {"rope_theta": 300.0, "fourier_max_frequency": 1.3}
CONFIG = {
    "vlm_config": {
        "model_type": "qwen3_5",
        "text_config": TEXT,
        "vision_config": VISION | {"patch_size": 4, "num_position_embeddings": 25},
        "vision_start_token_id": 3,
        "vision_end_token_id": 4,
        "image_token_id": 5,
        "tie_word_embeddings": True,
    },
    "expert_config": EXPERT,
    "num_future_points": POINTS,
    "trajectory_scale": [2.0, 1.25, 2.5],
    "num_inference_steps": 5,
    "noise_init_std": 0.8,
    "noise_seed": 7,
    "min_one_minus_t": 0.3,
    "history_image_pixels": 640,
    "current_image_pixels": 1900,
    "image_patch_size": 4,
    "max_reasoning_tokens": 9,
    "min_reasoning_tokens": 3,
}


def save_checkpoint(folder: Path) -> None:
    """Laid out as the release is."""
    config = QwenDriveConfig(**CONFIG)
    config.save_pretrained(folder)
    shapes = {name: tensor.shape for name, tensor in QwenDriveForPlanning(config).state_dict().items()}
    planner = {name: shape for name, shape in shapes.items() if name.startswith(PLANNER)}
    parts = {
        ".": {name: shape for name, shape in shapes.items() if name.startswith("vlm.model.")},
        "planner-sft": planner,
        # The makers read these names too, and other names draw other weights.
        "planner-rl": {name.removeprefix(PLANNER): shape for name, shape in planner.items()},
    }
    for part, its_shapes in parts.items():
        weights = {name: draw_weight(name, shape) for name, shape in its_shapes.items()}
        (folder / part).mkdir(exist_ok=True)
        save_file(weights, folder / part / WEIGHTS, {"format": "pt"})
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(CORPUS, VOCABULARY, special_tokens=SPECIAL, show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer).save_pretrained(folder)
    (folder / "tokenizer.json").write_text(f"{bpe.to_str()}\n")


def released_planner() -> dict[str, Any]:
    """The shapes under the makers' defaults, of the last layer and all that is in no layer."""
    config = QwenDriveConfig(CONFIG["vlm_config"])
    points = config.num_future_points, config.num_history_points, config.trajectory_point_dim
    with torch.device("meta"):
        planner = PlanningExpert(config.expert_config, *points)
    last = f"layers.{len(planner.layers) - 1}."
    kept = (item for item in planner.state_dict().items() if "layers." not in item[0].replace(last, ""))
    return {PLANNER + name: tensor.shape for name, tensor in kept}


def outline(prompt: str, size: tuple[int, int], **changes: Any) -> dict[str, Any]:
    return {
        "images": dict.fromkeys(KEYS, image(*size, 3)),
        **{f"history/{series}": array("normal", 16) for series in SERIES},
        **dict.fromkeys(("velocity", "acceleration"), array("normal", 2)),
        "prompt": prompt,
        "noise": array("normal", POINTS, 3),
    } | changes


def as_scene(observation: dict[str, Any], is_sized: bool) -> DrivingScene:
    x, y, heading, *rates = (np.array(observation[f"history/{series}"], np.float64) for series in SERIES)
    if x[-1]:  # The makers take poses only in the car's present frame.
        places = (x - x[-1] + 1j * (y - y[-1])) * np.exp(-1j * heading[-1])
        x, y, heading = places.real + 0, places.imag + 0, np.angle(np.exp(1j * (heading - heading[-1])))
    frames = [
        CameraFrame(
            PIL.Image.fromarray(observation["images"][key]),
            (PAST if "minus" in key else PRESENT)[::-1] if is_sized else None,
        )
        for key in KEYS
    ]
    command = NAV_COMMANDS.index(observation["prompt"].upper())
    return DrivingScene(
        {view: frames[4 * index :][:4] for index, view in enumerate(CAMERA_VIEWS)},
        np.column_stack([x, y, heading]),
        np.column_stack(rates[:2]),
        np.column_stack(rates[2:]),
        observation["velocity"],
        observation["acceleration"],
        [word in observation["prompt"] for word in ("left", "straight", "right", "unknown")],
        command,
    )


def run(folder: Path, name: str, planner: str, outline: dict[str, Any]) -> tuple[Case, str | None]:
    """In fp32, but for the two tables that the makers' code rounds on purpose when it runs in bf16."""
    model = QwenDriveForPlanning.from_pretrained(
        folder, planner=folder / f"planner-{planner.removesuffix('-reasoning')}", dtype=torch.float32
    ).eval()
    rotary, logspace = model.planning_expert.rotary_emb, torch.logspace
    rotary.register_forward_pre_hook(lambda _, arguments: (arguments[0], torch.bfloat16))
    observation = draw_observation(outline, name)
    if "noise" in observation:
        model._initial_noise = lambda *_: torch.from_numpy(observation["noise"])[None]
    scene, reasons = as_scene(observation, name == "sized"), planner != "sft"
    with patch.object(torch, "logspace", lambda *a, **k: logspace(*a, **k | {"dtype": torch.bfloat16})):
        result = model.generate_trajectory(scene, "reasoning_planning" if reasons else "direct_planning")
    ids = model.processor(scene, reasons)["input_ids"][0].tolist()
    tokens = [token for token in ids if token != SPECIAL.index("<|image_pad|>")]
    return Case(name, {"planner": planner}, outline, tokens, result.trajectory), result.reasoning


def main(out: Path) -> None:
    folder, ticks = out / NAME, np.arange(-15, 1)
    save_checkpoint(folder / "checkpoint")
    bend = {"x": 0.9 * ticks, "y": -0.004 * ticks**2, "heading": -0.01 * ticks * (ticks < -7)}
    driven = {f"history/{series}": values.tolist() for series, values in bend.items()}
    seeded = {key: value for key, value in outline("turn right", (54, 96)).items() if key != "noise"}
    plans = {
        "straight": ("sft", outline("go straight", (36, 64))),
        "driven": ("sft", outline("turn left", (90, 160), **driven)),
        "seeded": ("sft", seeded),
        "reasoned": ("sft-reasoning", outline("turn left", (36, 64))),
        "rewarded": ("rl", outline("go straight", (36, 64))),
        "rewarded-again": ("rl", outline("turn right", (45, 80), **driven)),
        "sized": ("sft", outline("turn left", (81, 63))),
    }
    record = partial(run, folder / "checkpoint")
    results = {name: record(name, *plan) for name, plan in plans.items()}
    sized, _ = results.pop("sized")
    cases = [case for case, _ in results.values()]
    write_recording(folder, f"{SOURCE}, transformers {version('transformers')}", cases)
    extras = {
        "released_planner": released_planner(),
        "reasoning": {name: text for name, (_, text) in results.items() if text is not None},
        "sized": {
            "past": PAST,
            "present": PRESENT,
            "outline": sized.outline,
            "actions": sized.actions.tolist(),
        },
    }
    (folder / "extras.json").write_text(f"{json.dumps(extras)}\n")
    for weights in folder.rglob(WEIGHTS):
        weights.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
