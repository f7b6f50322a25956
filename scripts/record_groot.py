"""Records LeRobot's GR00T N1.7 on tiny checkpoints: python scripts/record_groot.py OUTDIR

It needs `lerobot[groot]` 0.6.1, and no network. Nothing of Qi is imported. The `nvidia` recordings are in
NVIDIA's format, as LeRobot reads it.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from lerobot.policies.factory import make_policy_config, make_pre_post_processors
from lerobot.policies.groot import processor_groot
from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config
from lerobot.policies.groot.modeling_groot import GrootPolicy
from lerobot_recordings import (
    BYTE_TOKENS,
    CAMERAS,
    IMAGES,
    STATE,
    byte_tokenizer,
    features,
    inside,
    open_saved,
    save_policy,
    statistics_for,
)
from recordings import (
    Case,
    array,
    draw_statistics,
    image,
    redraw,
    reference_script,
    run_case,
    write_recording,
)
from transformers import Qwen2VLImageProcessor, Qwen3VLConfig, Qwen3VLVideoProcessor

HORIZON, WIDTH = 12, 20
SPECIAL = [
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
CHAT = (
    "<|im_start|>user\n{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>{{ '\n' }}"
)
"""What Qwen3-VL's template makes of one turn."""
OUTLINES = {
    "square": (image(64, 64, 3), "put the red cup on the plate"),
    "wide": (image(480, 640, 3), " Stack_the_blocks,\nthen WAIT! "),
    "float": (image(90, 160, 3, dtype="float32"), "Tasse é 杯 42\n"),
    "small": (image(31, 40, 3), "?"),
}
AREA = {"use_albumentations": True, "shortest_image_edge": 64, "crop_fraction": 0.95}
LIBERO = dict.fromkeys(("x", "y", "z", "roll", "pitch", "yaw"), 1)
ROBOTS: dict[str, dict[str, Any]] = {
    "libero_sim": {
        "id": 2,
        "video": {"modality_keys": ["wrist_image", "image"], "delta_indices": [0]},
        "state": LIBERO | {"gripper": 2},
        "action": LIBERO | {"gripper": 1},
        "rows": 8,
    },
    "droid": {
        "id": 3,
        "video": {"modality_keys": ["wrist", "top"], "delta_indices": [-15, 0]},
        "state": {"fingers": 1, "joints": 3, "pose": 9},
        "action": {"pose": 9, "fingers": 1, "arm": 3},
        "rows": HORIZON,
        "relative": {"pose": {"type": "EEF", "format": "XYZ_ROT6D"}, "arm": {"state_key": "joints"}},
    },
}


@contextmanager
def stand_ins() -> Iterator[None]:
    with patch.object(processor_groot, "GROOT_N1_7_BACKBONE_MODEL", "tokenizer"):
        yield


def save_backbone() -> None:
    tokenizer = byte_tokenizer(SPECIAL, chat_template=CHAT)
    tokenizer.save_pretrained("tokenizer")
    pictures = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    size = {"shortest_edge": 64**2, "longest_edge": 2**24}
    Qwen2VLImageProcessor(**pictures, size=size).save_pretrained("tokenizer")
    Qwen3VLVideoProcessor(**pictures).save_pretrained("tokenizer")
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 48}
    vision |= {"patch_size": 16, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 1]}
    text = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 4, "vocab_size": BYTE_TOKENS}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 2, 2]}
    names = ("vision_start", "vision_end", "image", "video")
    ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in zip(names, SPECIAL[2:], strict=True)
    }
    Qwen3VLConfig(text_config=text, vision_config=vision, **ids).save_pretrained("tokenizer")


def save_base(folder: str, **processing: Any) -> None:
    blocks = {"positional_embeddings": None, "num_attention_heads": 2}
    dit = blocks | {
        "num_layers": 6,
        "attention_head_dim": 16,
        "output_dim": 24,
        "interleave_self_attention": True,
    }
    config = GR00TN17Config(
        model_name="tokenizer",
        dtype="float32",
        backbone_embedding_dim=48,
        select_layer=3,
        diffusion_model_cfg=dit,
        vl_self_attention_cfg=blocks | {"num_layers": 2, "num_attention_heads": 3, "attention_head_dim": 16},
        **{"hidden_size": 24, "input_embedding_dim": 32, "max_seq_len": 16, "max_num_embodiments": 11},
        **{"action_horizon": HORIZON, "max_action_dim": WIDTH, "max_state_dim": WIDTH},
    )
    model = GR00TN17(config, load_backbone_weights=False)
    del model.backbone.model.lm_head.weight  # As in the released files, the embedding alone is saved.
    redraw(model)
    model.save_pretrained(folder)
    sizes = {"image_target_size": [64, 64], "image_crop_size": [57, 57], "max_action_horizon": HORIZON}
    modalities = {tag: describe(robot) for tag, robot in ROBOTS.items()}
    files = {
        "processor_config.json": {"processor_kwargs": sizes | processing | {"modality_configs": modalities}},
        "statistics.json": {tag: draw_groups(tag, robot) for tag, robot in ROBOTS.items()},
        "embodiment_id.json": {tag: robot["id"] for tag, robot in ROBOTS.items()} | {"new_embodiment": 10},
    }
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content) + "\n")


def describe(robot: dict[str, Any]) -> dict[str, Any]:
    plain, relative = {"rep": "ABSOLUTE", "type": "NON_EEF", "format": "DEFAULT"}, robot.get("relative", {})
    configs = [
        plain | ({"rep": "RELATIVE"} | relative[key] if key in relative else {}) for key in robot["action"]
    ]
    return {
        "video": robot["video"],
        "state": {"modality_keys": list(robot["state"]), "delta_indices": [0]},
        "action": {
            "modality_keys": list(robot["action"]),
            "delta_indices": list(range(robot["rows"])),
            "action_configs": configs,
        },
    }


def draw_groups(tag: str, robot: dict[str, Any]) -> dict[str, Any]:
    def listed(statistics: dict[str, Any]) -> dict[str, Any]:
        return {
            name: statistics[name].round(3).tolist() for name in ("min", "max", "q01", "q99", "mean", "std")
        }

    groups = {
        kind: {key: listed(draw_statistics(f"{tag}/{kind}/{key}", dim)) for key, dim in robot[kind].items()}
        for kind in ("state", "action")
    }
    groups["relative_action"] = {
        key: listed(by_row(key, robot["action"][key])) for key in robot.get("relative", ())
    }
    still = groups["state"][next(iter(robot["state"]))]  # One value never moved.
    still |= dict.fromkeys(("min", "max", "q01", "q99"), still["mean"])
    return groups


def by_row(seed: str, dim: int) -> dict[str, Any]:
    return {name: row.reshape(-1, dim) for name, row in draw_statistics(seed, HORIZON * dim).items()}


def configure(cameras: Any, state_dim: int, action_dim: int, **settings: Any) -> Any:
    sizes = {
        "chunk_size": HORIZON,
        "n_action_steps": HORIZON,
        "max_state_dim": WIDTH,
        "max_action_dim": WIDTH,
    }
    return make_policy_config(
        "groot", **features(cameras, state_dim, action_dim), use_bf16=False, **sizes | settings
    )


def run_cases(stack: Any, keys: list[str], **settings: Any) -> list[Case]:
    state = {STATE: array("normal", stack.module.config.robot_state_feature.shape[0])}
    return [
        run_case(stack, name, dict.fromkeys(keys, frame) | state | {"task": task}, **settings)
        for name, (frame, task) in OUTLINES.items()
    ]


def record_nvidia(folder: Path, tag: str, **processing: Any) -> None:
    robot, cameras = ROBOTS[tag], ROBOTS[tag]["video"]["modality_keys"]
    with inside(folder), stand_ins():
        save_backbone()
        save_base(".", **processing)
        dims = (sum(robot[kind].values()) for kind in ("state", "action"))
        config = configure(cameras, *dims, base_model_path=".", embodiment_tag=tag)
        stack = reference_script()["lerobot_stack"](GrootPolicy(config), *make_pre_post_processors(config))
        cases = run_cases(stack, [IMAGES + name for name in cameras], embodiment=tag)
    write_recording(folder, stack.name, cases)


def record_fine_tune(
    folder: Path, cameras: list[str], dims: tuple[int, int], processing: dict[str, Any], **settings: Any
) -> None:
    renames = {f"{IMAGES}front": IMAGES + cameras[0]}
    with inside(folder), stand_ins():
        save_backbone()
        save_base("base", **processing)
        config = configure(cameras, *dims, base_model_path="./base", **settings)
        statistics, given = statistics_for(config), {}
        if config.use_relative_actions:
            joints = [*(f"joint{index}.pos" for index in range(dims[1] - 1)), "gripper.pos"]
            meta = SimpleNamespace(stats=statistics, features={"action": {"names": joints}})
            offsets = {"action": by_row("offsets", dims[1])}
            given = {"dataset_stats": statistics | offsets, "dataset_meta": meta}
        save_policy(config, renames, **given)
        stack = open_saved()
        cases = run_cases(stack, [*renames, *(IMAGES + name for name in cameras[1:])])
    write_recording(folder, stack.name, cases)


def main(out: Path) -> None:
    record_nvidia(out / "nvidia-groot-libero", "libero_sim", **AREA, use_percentiles=True)
    record_nvidia(
        out / "nvidia-groot-droid", "droid", **AREA, letter_box_transform=True, use_relative_action=True
    )
    # A new embodiment takes the data's statistics. One that the base knows keeps the base's.
    plain = {"formalize_language": False, "clip_outliers": False}
    relative = {"use_relative_actions": True, "relative_exclude_joints": ["gripper"]}
    record_fine_tune(out / "lerobot-groot", [*CAMERAS], (4, 4), plain, n_action_steps=9)
    record_fine_tune(
        out / "lerobot-groot-relative", [*CAMERAS], (4, 4), AREA, **relative, num_inference_timesteps=3
    )
    record_fine_tune(
        out / "lerobot-groot-libero", ["image", "image2"], (8, 7), {}, **relative, embodiment_tag="libero_sim"
    )
    record_fine_tune(
        out / "lerobot-groot-droid",
        ["top", "wrist"],
        (13, 13),
        {"use_relative_action": True},
        embodiment_tag="droid",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
