"""Runs LeRobot's FastWAM itself."""

import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan
from lerobot.policies.fastwam.configuration_fastwam import FastWAMConfig
from lerobot.policies.fastwam.wan import ActionDiT, FastWAM, MoT, WanVideoDiT
from transformers import UMT5Config, UMT5EncoderModel

from qi_models.fastwam.lerobot import Config
from qi_models.fastwam.random import FULL
from qi_models.fastwam.tensors import canonical_names, check_sizes
from qi_models.layers import umt5
from qi_models.layers.wan_files import FULL_VAE, used_names, vae_shapes
from scripts import fastwam_recordings
from scripts.fastwam_recordings import COMMITTED, SHAPES, VIDEO
from scripts.recordings import TOLERANCE, read_cases


def shapes(model, rename, prefix=""):
    tensors = model.state_dict(prefix=prefix)
    return {name: tuple(tensors[key].shape) for name, key in rename(list(tensors)).items()}


def test_the_recordings_are_what_lerobot_gives(tmp_path):
    script = Path(fastwam_recordings.__file__).with_name("record_fastwam.py")
    subprocess.run([sys.executable, script, tmp_path], check=True)
    for name in ("lerobot", "lerobot-custom"):
        for fresh, kept in zip(read_cases(tmp_path / name), read_cases(COMMITTED / name), strict=True):
            assert fresh[:-1] == kept[:-1]
            np.testing.assert_allclose(fresh.actions, kept.actions, rtol=0, atol=TOLERANCE / 4)
        videos = [np.load(folder / name / VIDEO).astype(int) for folder in (tmp_path, COMMITTED)]
        assert abs(videos[0] - videos[1]).mean() < 0.01
    for path in [*tmp_path.glob(f"*/{SHAPES}"), *tmp_path.glob("lerobot*/checkpoint/*.json")]:
        assert path.read_text() == (COMMITTED / path.relative_to(tmp_path)).read_text(), path


def test_names_and_shapes_at_full_size():
    config = FastWAMConfig(device="cpu")
    with torch.device("meta"):
        video, action = WanVideoDiT(**config.video_dit_config), ActionDiT(**config.action_dit_config)
    mot, vae = MoT({"video": video, "action": action}), torch.nn.Identity()
    model = FastWAM(video, action, mot, vae, text_dim=4096, proprio_dim=8, device="meta")
    head_dim = Config.model_validate(asdict(config)).video_dit_config.attn_head_dim
    assert check_sizes(shapes(model, canonical_names, "model."), Path(), head_dim) == FULL


@pytest.mark.parametrize("decodes", [False, True])
def test_names_and_shapes_of_the_vae_at_full_size(decodes):
    with torch.device("meta"):
        vae = AutoencoderKLWan(**FULL_VAE.model_dump(mode="json"), z_dim=48, in_channels=12, out_channels=12)
    assert shapes(vae, used_names(decodes)) == vae_shapes(FULL_VAE, decodes)


def test_names_and_shapes_of_umt5_at_full_size():
    config = UMT5Config(vocab_size=256384, d_model=4096, d_ff=10240, num_heads=64, num_layers=24)
    with torch.device("meta"):
        model = UMT5EncoderModel(config)
    assert shapes(model, umt5.canonical_names) == umt5.Umt5Config.model_validate(config.to_dict()).shapes()
