"""Records LeRobot 0.3.3's pi0 on tiny checkpoints: python scripts/record_lerobot_legacy.py OUTDIR

It needs `lerobot==0.3.3` and transformers 4.53, and no network. Nothing of Qi is imported.
"""

import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.pi0 import paligemma_with_expert
from lerobot.policies.pi0.modeling_pi0 import PI0Config, PI0Policy
from recordings import (
    GEMMA_SIZES,
    TOKENIZER,
    Case,
    array,
    draw_observation,
    lerobot_outlines,
    redraw,
    shrink,
    write_recording,
)
from transformers import AutoTokenizer, GemmaTokenizer

STATE = "observation.state"
CAMERAS = [f"observation.images.{name}" for name in ("wrist", "top", "side")]
RANGES = {"STATE": NormalizationMode.MIN_MAX, "ACTION": NormalizationMode.MIN_MAX}
SETUPS: dict[str, tuple[int, dict[str, Any]]] = {
    "lerobot-0.3-pi0": (6, {"empty_cameras": 1}),
    "lerobot-0.3-pi0-aloha": (
        14,
        {"adapt_to_pi_aloha": True, "normalization_mapping": RANGES, "n_action_steps": 12, "num_steps": 7},
    ),
}


def tiny(model_class: Any, variant: str) -> Any:
    def build(config: Any) -> Any:
        text, sizes = getattr(config, "text_config", config), GEMMA_SIZES[variant]
        config.hidden_size = text.hidden_size = sizes["width"]
        text.intermediate_size, text.num_hidden_layers = sizes["mlp_dim"], sizes["depth"]
        text.head_dim = sizes["head_dim"]
        return shrink(model_class)(config)

    return build


def record(folder: Path, joints: int, settings: dict[str, Any]) -> None:
    cameras = {key: PolicyFeature(FeatureType.VISUAL, (3, 480, 640)) for key in CAMERAS}
    config = PI0Config(
        device="cpu",
        input_features=cameras | {STATE: PolicyFeature(FeatureType.STATE, (joints,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (joints,))},
        proj_width=GEMMA_SIZES["gemma_300m"]["width"],
        **settings,
    )
    policy = PI0Policy(config)
    paligemma = policy.model.paligemma_with_expert.paligemma
    # As in the published checkpoint, the file keeps the head and not the embedding that is tied to it.
    assert paligemma.lm_head.weight is paligemma.language_model.embed_tokens.weight
    redraw(policy)
    policy.save_pretrained(folder / "checkpoint")
    policy = PI0Policy.from_pretrained(folder / "checkpoint")

    cases = []
    for name, outline in lerobot_outlines(CAMERAS).items():
        outline[STATE] = array("normal", joints)
        outline["noise"] = array("normal", config.n_action_steps, config.max_action_dim)
        observation = draw_observation(outline, name)
        batch = {key: torch.tensor(value)[None] for key, value in observation.items() if key != "task"}
        for key in set(CAMERAS) & set(batch):
            batch[key] = batch[key].permute(0, 3, 1, 2) / (255 if observation[key].dtype == np.uint8 else 1)
        batch["task"], noise = [observation["task"]], batch.pop("noise")
        tokens, mask = policy.prepare_language(batch)
        policy.reset()
        actions = torch.cat([policy.select_action(batch, noise), *policy._action_queue])
        optional = {"optional_cameras": [key for key in CAMERAS if key not in outline]}
        cases.append(Case(name, optional, outline, tokens[mask].tolist(), actions.numpy()))
    write_recording(folder, f"LeRobot {version('lerobot')}", cases)


def main(out: Path) -> None:
    module = paligemma_with_expert
    with (
        patch.multiple(
            module,
            PaliGemmaForConditionalGeneration=tiny(module.PaliGemmaForConditionalGeneration, "gemma_2b"),
            GemmaForCausalLM=tiny(module.GemmaForCausalLM, "gemma_300m"),
        ),
        patch.object(
            AutoTokenizer, "from_pretrained", return_value=GemmaTokenizer.from_pretrained(TOKENIZER)
        ),
        # This release casts to bf16 by name, all through its forward pass.
        patch.object(torch, "bfloat16", torch.float32),
    ):
        for name, (joints, settings) in SETUPS.items():
            record(out / name, joints, settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
