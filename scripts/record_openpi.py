"""Records openpi's PyTorch policies on tiny checkpoints: python scripts/record_openpi.py OUTDIR COMMIT

Run it in openpi's own environment, set up for PyTorch as its README says. COMMIT is openpi's, for the record.
It needs no network. Nothing of Qi is imported.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors.torch
from openpi.models import gemma, pi0_config
from openpi.models_pytorch import gemma_pytorch, pi0_pytorch
from openpi.policies.policy_config import create_trained_policy
from openpi.shared import download, normalize
from openpi.training import config as training
from recordings import (
    GEMMA_SIZES,
    TOKENIZER,
    WEIGHTS,
    Case,
    array,
    draw_observation,
    draw_statistics,
    image,
    redraw,
    shrink,
    write_recording,
)

ASSETS = {
    "physical-intelligence/libero": (8, 7),
    "droid": (8, 8),
    "trossen": (14, 14),
    "lerobot/aloha_sim_transfer_cube_human": (14, 14),
}
OUTLINES: dict[str, dict[str, Any]] = {
    "libero": {
        "observation/image": image(256, 256, 3),
        "observation/wrist_image": image(3, 150, 201, dtype="float32"),
        "observation/state": array("normal", 8, dtype="float64"),
        "prompt": " pick up the black_bowl\nthen wait ",
    },
    "droid": {
        "observation/exterior_image_1_left": image(180, 320, 3),
        "observation/wrist_image_left": image(333, 187, 3),
        "observation/joint_position": array("normal", 7),
        "observation/gripper_position": 0.3,
        "prompt": "Tasse é 杯 42",
    },
    "aloha": {
        "images": {
            f"cam_{name}": image(3, 480, 640) for name in ("low", "right_wrist", "high", "left_wrist")
        },
        "state": [0.1, -0.9, 1.2, -2.5, 0.3, 2.8, 0.35, -0.2, -0.7, 0.9, 0.4, -0.3, 0.6, 0.95],
        "prompt": "put the red cup on the plate",
    },
}


@contextmanager
def tiny_openpi() -> Iterator[None]:
    def local_tokenizer(url: str, **_: Any) -> Path:
        return TOKENIZER / "tokenizer.model" if url.endswith("tokenizer.model") else Path(url)

    classes = ("PaliGemmaForConditionalGeneration", "GemmaForCausalLM")
    with (
        patch.multiple(gemma_pytorch, **{name: shrink(getattr(gemma_pytorch, name)) for name in classes}),
        patch.object(gemma, "get_config", lambda name: gemma.Config(**GEMMA_SIZES[name])),
        patch.object(download, "maybe_download", local_tokenizer),
        # Serving would otherwise cast to bf16.
        patch.object(
            gemma_pytorch.PaliGemmaWithExpertModel,
            "to_bfloat16_for_selected_params",
            lambda model, _: model.float(),
        ),
    ):
        yield


def configs(family: str) -> list[Any]:
    """All of the family's, but for LoRA ones, which PyTorch checkpoints cannot hold."""
    return [
        replace(config, model=replace(config.model, dtype="float32", pytorch_compile_mode=None))
        for config in training._CONFIGS
        if config.name.startswith(f"{family}_")
        and isinstance(config.model, pi0_config.Pi0Config)
        and "lora" not in config.model.paligemma_variant
    ]


def save_statistics(folder: Path, config: Any, assets: Iterable[str] = ASSETS) -> None:
    for asset in assets:
        statistics = {}
        for key, dim in zip(("state", "actions"), ASSETS[asset], strict=True):
            drawn = draw_statistics(f"{asset}/{key}", dim)
            # Files from before September 2025 are padded to the model's width.
            padding = (0, config.model.action_dim - dim if asset == "droid" else 0)
            statistics[key] = normalize.NormStats(
                **{name: np.pad(drawn[name], padding) for name in ("mean", "std", "q01", "q99")}
            )
        normalize.save(folder / "assets" / asset, statistics)


def save_checkpoint(folder: Path, config: Any) -> None:
    save_statistics(folder, config)
    model = pi0_pytorch.PI0Pytorch(config.model)
    redraw(model)
    safetensors.torch.save_model(model, str(folder / WEIGHTS))


def record(checkpoint: Path, config: Any) -> Case:
    outline = dict(next(outline for robot, outline in OUTLINES.items() if robot in config.name))
    if getattr(config.data, "default_prompt", None):
        # These also go without the left wrist, whose slot is between the other two.
        del outline["prompt"]
        outline["images"] = {key: frame for key, frame in outline["images"].items() if "left" not in key}
    outline["noise"] = array("normal", config.model.action_horizon, config.model.action_dim)
    observation = draw_observation(outline, config.name)
    if "state" in observation:
        observation["state"] = np.array(observation["state"])
    noise = observation.pop("noise")
    policy = create_trained_policy(config, checkpoint, pytorch_device="cpu")
    actions = policy.infer(observation, noise=noise)["actions"]
    inputs = policy._input_transform(observation)
    tokens = inputs["tokenized_prompt"][inputs["tokenized_prompt_mask"]]
    return Case(config.name, {"preset": config.name}, outline, tokens.tolist(), actions)


def main(out: Path, commit: str) -> None:
    with tiny_openpi():
        for family in ("pi05", "pi0"):
            folder = out / f"openpi-{family}"
            save_checkpoint(folder / "checkpoint", configs(family)[0])
            cases = [record(folder / "checkpoint", config) for config in configs(family)]
            write_recording(folder, f"openpi {commit}", cases)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
