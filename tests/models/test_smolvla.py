"""What is SmolVLA's own. test_conformance.py has the rest."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from scripts.recordings import WEIGHTS
from tests.models.checks import assert_as_recorded, assert_refused

NAME = "lerobot-smolvla"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"adapt_to_pi_aloha": True}, "adapt_to_pi_aloha"),
        ({"add_image_special_tokens": True}, "add_image_special_tokens"),
        ({"resize_imgs_with_padding": [128, 128]}, "(128, 128)...tensors are for 64"),
        ({"self_attn_every_n_layers": 3}, "misshapen...k_proj"),
        ({"attention_mode": "self_attn"}, "misshapen...k_proj"),
        ({"vlm_model_name": "lab/another-vlm"}, "the hub did not give lab/another-vlm"),
    ],
)
def test_a_config_that_would_give_other_actions_is_refused(checkpoint, change, cause):
    saved = checkpoint(NAME)
    with saved.json("config.json") as config:
        config |= change
    assert_refused(saved, cause)


def test_a_checkpoint_from_before_the_processor_files_says_how_to_convert_it(checkpoint):
    saved = checkpoint(NAME)
    (saved.folder / "policy_preprocessor.json").unlink()
    assert_refused(saved, "migrate_policy_normalization")


def test_an_adapter_is_merged_into_its_base(checkpoint, tmp_path):
    """The base lacks what the adapter adds."""
    saved, module = checkpoint(NAME), "model.vlm_with_expert.lm_expert.layers.1.self_attn.v_proj"
    down, up = torch.linspace(-1, 1, 64).view(2, 32), torch.linspace(1, -2, 64).view(32, 2)
    with saved.tensors() as tensors:
        tensors[f"{module}.weight"] -= 2 * up @ down
    (base := tmp_path / "base").mkdir()
    shutil.move(saved.folder / WEIGHTS, base)
    adapter = {f"base_model.model.{module}.lora_{part}.weight": x for part, x in (("A", down), ("B", up))}
    save_file(adapter, saved.folder / "adapter_model.safetensors")
    (saved.folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 4}')
    assert_as_recorded(saved, base_model=str(base))
