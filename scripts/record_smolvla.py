"""Records LeRobot's SmolVLA on tiny checkpoints: python scripts/record_smolvla.py OUTDIR

It needs `lerobot[smolvla]` 0.6.1, and no network. Nothing of Qi is imported.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

from lerobot.configs.types import NormalizationMode
from lerobot.policies.factory import make_policy_config
from lerobot.policies.smolvla import smolvlm_with_expert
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
)
from recordings import array, lerobot_outlines, run_case, write_recording
from transformers import SmolVLMConfig

SETUPS: dict[str, dict[str, Any]] = {
    "lerobot-smolvla": {"num_vlm_layers": 4, "empty_cameras": 1},
    "lerobot-smolvla-custom": {
        "num_vlm_layers": 0,
        "self_attn_every_n_layers": 3,
        "expert_width_multiplier": 0.5,
        "pad_language_to": "max_length",
        "prefix_length": 80,
        "chunk_size": 12,
        "n_action_steps": 4,
        "num_steps": 7,
        "max_period": 3.0,
        "normalization_mapping": {
            "VISUAL": NormalizationMode.IDENTITY,
            "STATE": NormalizationMode.MIN_MAX,
            "ACTION": NormalizationMode.QUANTILES,
        },
    },
}
RENAMES = {f"{IMAGES}front": f"{IMAGES}wrist"}


@contextmanager
def stand_ins() -> Iterator[None]:
    """Of SmolVLM's processor, LeRobot reads only two ids, which these checkpoints do not use."""
    processor = MagicMock(**{"tokenizer.fake_image_token_id": 0, "tokenizer.global_image_token_id": 0})
    with patch.object(smolvlm_with_expert.AutoProcessor, "from_pretrained", return_value=processor):
        yield


def save_backbone() -> None:
    vision = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 3}
    text = {"hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 5, "vocab_size": BYTE_TOKENS}
    # The epsilon is so large that a wrong one shows.
    text |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 0.01}
    vision |= {"image_size": 64, "patch_size": 8}
    config = SmolVLMConfig(vision_config=vision, text_config=text | {"pad_token_id": 0}, scale_factor=4)
    config.save_pretrained("tokenizer")
    byte_tokenizer(["<|im_end|>"]).save_pretrained("tokenizer")


def main(out: Path) -> None:
    for name, setup in SETUPS.items():
        renames = RENAMES if "custom" in name else {}
        keys = [*(renames or [IMAGES + CAMERAS[0]]), *(IMAGES + camera for camera in CAMERAS[1:])]
        with inside(out / name), stand_ins():
            save_backbone()
            settings = {"vlm_model_name": "tokenizer", "resize_imgs_with_padding": (64, 64)}
            save_policy(
                make_policy_config("smolvla", **features(CAMERAS, 8, 6), **settings, **setup), renames
            )
            stack, cases = open_saved(), []
            for case, outline in lerobot_outlines(keys).items():
                absent = [key for key in keys if key not in outline]
                cases.append(
                    run_case(stack, case, outline | {STATE: array("normal", 8)}, optional_cameras=absent)
                )
        write_recording(out / name, stack.name, cases)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
