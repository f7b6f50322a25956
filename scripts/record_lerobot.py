"""Records LeRobot's pi0.5 and pi0 on tiny checkpoints: python scripts/record_lerobot.py OUTDIR

It needs `lerobot[pi]` 0.4 or later, and no network. From 0.5 on it also needs `peft`.
Nothing of Qi is imported.
"""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.utils import prepare_observation_for_inference
from recordings import (
    GEMMA_SIZES,
    TOKENIZER,
    WEIGHTS,
    Case,
    array,
    draw_observation,
    draw_statistics,
    draw_weight,
    lerobot_outlines,
    record_reference,
    redraw,
    shrink,
    write_recording,
)
from transformers import AutoTokenizer, GemmaTokenizer

IMAGES, STATE = "observation.images.", "observation.state"
IS_04 = version("lerobot").startswith("0.4.")
JOINTS = ["shoulder.pos", "elbow.pos", "Left_Gripper.pos", "wrist.pos", "lift.pos", "right_gripper.pos"]
CAMERAS = ("wrist", "top", "side")
"""Not in alphabetical order, so that sorting them shows."""


ADAPTERS: dict[str, dict[str, Any]] = {
    "pi05": {},
    "pi0": {
        "target_modules": ["v_proj", "gate_proj", "fc1", "patch_embedding", "action_time_mlp_in"],
        "full_training_modules": ["action_out_proj"],
        "use_rslora": True,
        "rank_pattern": {"fc1": 2},
        "alpha_pattern": {r"layers\.1\.mlp\.gate_proj": 3},
    },
}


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
    if IS_04:
        return {f"lerobot-0.4-{family}": Setup({"empty_cameras": 1}, 6, 6, {})}
    return {
        f"lerobot-{family}": Setup({"empty_cameras": 1}, 6, 6, {}),
        # A fine-tune's config keeps its base model's state size.
        f"lerobot-{family}-relative": Setup(fine_tune, 32, 8, renames),
    }


@contextmanager
def tiny_lerobot(family: str) -> Iterator[None]:
    module = import_module(f"lerobot.policies.{family}.modeling_{family}")
    classes = ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM")
    if IS_04:
        classes = ("PaliGemmaForConditionalGeneration", "GemmaForCausalLM")
    tokenizer = (GemmaTokenizer if IS_04 else AutoTokenizer).from_pretrained(TOKENIZER)
    with (
        patch.multiple(module, **{name: shrink(getattr(module, name)) for name in classes}),
        patch.object(module, "get_gemma_config", lambda name: module.GemmaConfig(**GEMMA_SIZES[name])),
        patch.object(AutoTokenizer, "from_pretrained", return_value=tokenizer),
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
    write_cases(folder, policy, setup)


def record_adapter(folder: Path, base: Path, family: str, setup: Setup, overrides: dict[str, Any]) -> None:
    """`overrides` are on top of LeRobot's own LoRA targets. `folder / "merged"` gets PEFT's own merge."""
    from peft import PeftModel

    checkpoint = shutil.copytree(base, folder / "checkpoint", ignore=shutil.ignore_patterns(WEIGHTS))
    policy = get_policy_class(family).from_pretrained(base)
    policy.config.pretrained_path = f"lab/{family}-base"
    adapted = policy.wrap_with_peft(peft_cli_overrides={"r": 4} | overrides)
    for name, tensor in adapted.named_parameters():
        if tensor.requires_grad:
            tensor.data.copy_(
                torch.from_numpy(draw_weight(name, tensor.shape)) / (4 if "lora_" in name else 1)
            )
    adapted.save_pretrained(checkpoint, save_embedding_layers=False)
    adapted.config.save_pretrained(checkpoint)
    (checkpoint / "README.md").unlink()

    loaded = PeftModel.from_pretrained(get_policy_class(family).from_pretrained(base), checkpoint)
    write_cases(folder, loaded, setup)
    merged = shutil.copytree(base, folder / "merged")
    loaded.config.use_peft = False
    loaded.merge_and_unload().save_pretrained(merged)


def write_cases(folder: Path, policy: Any, setup: Setup) -> None:
    before, after = make_pre_post_processors(policy.config, pretrained_path=str(folder / "checkpoint"))
    keys, cases = list(setup.renames) or [IMAGES + name for name in CAMERAS], []
    for name, outline in lerobot_outlines(keys).items():
        outline[STATE] = array("normal", setup.state_dim)
        outline["noise"] = array("normal", policy.config.chunk_size, policy.config.max_action_dim)
        observation = draw_observation(outline, name)
        task, noise = observation.pop("task"), torch.from_numpy(observation.pop("noise"))
        if IS_04 and name == "float":  # Its helper takes every frame to be from 0 to 255.
            observation |= {key: observation[key] * 255 for key in keys}
        batch = before(prepare_observation_for_inference(observation, torch.device("cpu"), task))
        actions = after(policy.predict_action_chunk(batch, noise=noise[None]))[0]
        tokens = batch["observation.language.tokens"][batch["observation.language.attention_mask"]]
        settings: dict[str, Any] = {"optional_cameras": [key for key in keys if key not in outline]}
        settings |= {"lerobot_version": "0.4"} if IS_04 else {}
        cases.append(Case(name, settings, outline, tokens.tolist(), actions.numpy()))
    write_recording(folder, f"LeRobot {version('lerobot')}", cases)


def main(out: Path) -> None:
    for family in ("pi05", "pi0"):
        with tiny_lerobot(family):
            for name, setup in setups(family).items():
                record(out / name, family, setup)
            if family == "pi05" and not IS_04:
                record_reference("lerobot", out / "lerobot-pi05-relative", "--device", "cpu")
            if not IS_04:
                base = f"lerobot-{family}"
                record_adapter(
                    out / f"{base}-lora",
                    out / base / "checkpoint",
                    family,
                    setups(family)[base],
                    ADAPTERS[family],
                )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
