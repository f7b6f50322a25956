"""Records LeRobot's pi0.5 and pi0 on tiny checkpoints: python scripts/record_lerobot.py OUTDIR

It needs Python 3.12 and `lerobot[pi]`, and no network. Nothing of Qi is imported.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from recordings import (
    GEMMA_SIZES,
    TOKENIZER,
    Case,
    array,
    draw_observation,
    draw_statistics,
    image,
    redraw,
    shrink,
    write_recording,
)
from transformers import AutoTokenizer

IMAGES, STATE = "observation.images.", "observation.state"
JOINTS = ["shoulder.pos", "elbow.pos", "Left_Gripper.pos", "wrist.pos", "lift.pos", "right_gripper.pos"]
CAMERAS = ("wrist", "top", "side")
"""Not in alphabetical order, so that sorting them shows."""


class Setup(NamedTuple):
    config: dict[str, Any]
    listed_state: int
    state_dim: int
    renames: dict[str, str]
    """From the robot's key to the model's."""


def setups(family: str) -> dict[str, Setup]:
    state_mode, action_mode = {"pi05": ("MIN_MAX", "MEAN_STD"), "pi0": ("QUANTILES", "QUANTILE10")}[family]
    modes = {"VISUAL": "IDENTITY", "STATE": state_mode, "ACTION": action_mode}
    fine_tune = {
        "use_relative_actions": True,
        "relative_exclude_joints": ["gripper", "LIFT"],
        "action_feature_names": JOINTS,
        "normalization_mapping": {kind: NormalizationMode(mode) for kind, mode in modes.items()},
        "image_resolution": (56, 56),
        "chunk_size": 12,
        "n_action_steps": 4,
        "num_inference_steps": 7,
        "max_period": 3.0,
    }
    # Two cameras trade names, and one takes another's.
    renames = {
        f"{IMAGES}{a}": f"{IMAGES}{b}" for a, b in (("top", "wrist"), ("wrist", "top"), ("front", "side"))
    }
    return {
        f"lerobot-{family}": Setup({"empty_cameras": 1}, 6, 6, {}),
        # A fine-tune's config keeps its base model's state size.
        f"lerobot-{family}-relative": Setup(fine_tune, 32, 8, renames),
    }


def outlines(keys: list[str]) -> dict[str, dict[str, Any]]:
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


@contextmanager
def tiny_lerobot(family: str) -> Iterator[None]:
    module = import_module(f"lerobot.policies.{family}.modeling_{family}")
    classes = ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM")
    with (
        patch.multiple(module, **{name: shrink(getattr(module, name)) for name in classes}),
        patch.object(module, "get_gemma_config", lambda name: module.GemmaConfig(**GEMMA_SIZES[name])),
        patch.object(AutoTokenizer, "from_pretrained", return_value=AutoTokenizer.from_pretrained(TOKENIZER)),
    ):
        yield


def save_checkpoint(folder: Path, family: str, setup: Setup) -> Any:
    cameras = {IMAGES + name: PolicyFeature(FeatureType.VISUAL, (3, 480, 640)) for name in CAMERAS}
    config = make_policy_config(
        family,
        device="cpu",
        input_features=cameras | {STATE: PolicyFeature(FeatureType.STATE, (setup.listed_state,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (len(JOINTS),))},
        **setup.config,
    )
    policy = get_policy_class(family)(config)
    redraw(policy)
    policy.save_pretrained(folder)
    statistics = {
        STATE: draw_statistics(STATE, setup.state_dim),
        "action": draw_statistics("action", len(JOINTS)),
    }
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = setup.renames
    before.save_pretrained(folder)
    after.save_pretrained(folder)
    return policy


def record(folder: Path, family: str, setup: Setup) -> None:
    checkpoint = folder / "checkpoint"
    saved = save_checkpoint(checkpoint, family, setup)
    policy = get_policy_class(family).from_pretrained(checkpoint)
    # The loader swallows errors, and then returns fresh weights.
    torch.testing.assert_close(policy.state_dict(), saved.state_dict(), rtol=0, atol=0)
    before, after = make_pre_post_processors(policy.config, pretrained_path=str(checkpoint))

    keys, cases = list(setup.renames) or [IMAGES + name for name in CAMERAS], []
    for name, outline in outlines(keys).items():
        outline[STATE] = array("normal", setup.state_dim)
        outline["noise"] = array("normal", policy.config.chunk_size, policy.config.max_action_dim)
        observation = draw_observation(outline, name)
        task, noise = observation.pop("task"), torch.from_numpy(observation.pop("noise"))
        batch = before(prepare_observation_for_inference(observation, torch.device("cpu"), task))
        actions = after(policy.predict_action_chunk(batch, noise=noise[None]))[0]
        tokens = batch["observation.language.tokens"][batch["observation.language.attention_mask"]]
        settings = {"optional_cameras": [key for key in keys if key not in outline]}
        cases.append(Case(name, settings, outline, tokens.tolist(), actions.numpy()))
    write_recording(folder, f"LeRobot {version('lerobot')}", cases)


def main(out: Path) -> None:
    for family in ("pi05", "pi0"):
        with tiny_lerobot(family):
            for name, setup in setups(family).items():
                record(out / name, family, setup)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
