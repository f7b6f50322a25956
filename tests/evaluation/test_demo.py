"""The built-in policy, with nothing but the base install."""

import re
from pathlib import Path

import numpy as np
import pytest

import qi_models
from qi_server import Policy, demo
from qi_server.evaluation.metaworld import PLAIN_CAMERA, STATE


def test_on_recorded_frames_it_follows_the_expert_and_needs_its_camera(capsys, monkeypatch):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    demo.run_demo()
    said = capsys.readouterr().out
    distances = re.findall(r"(\d\.\d\d) +with the camera blacked out: (\d\.\d\d)", said)
    assert len(distances) == 5
    assert all(float(seeing) < 0.15 and float(blind) > 3 * float(seeing) for seeing, blind in distances)
    assert "Median round trip" in said and "plain: missing" in said and ".[metaworld]" in said


def test_the_checkpoint_is_small():
    files = Path(qi_models.__file__).with_name("demo").rglob("*")
    assert 10**6 < sum(file.stat().st_size for file in files) <= 10**7


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
def test_on_a_gpu_it_follows_the_expert_as_closely_as_fp32_does(precision):
    def distance(policy):
        gaps = []
        for episode in map(np.load, sorted(demo.RECORDED.iterdir())):
            for frame, state, chunk in zip(
                episode["frames"], episode["states"], episode["chunks"], strict=True
            ):
                seen = {
                    PLAIN_CAMERA: frame,
                    STATE: state,
                    "prompt": str(episode["prompt"]),
                    "seed": len(gaps),
                }
                gaps.append(policy.infer(seen)["actions"] - chunk)
        return np.abs(gaps).mean()

    on_gpu = distance(Policy.load("demo", device="cuda", precision=precision, tuning_seconds=0))
    assert on_gpu < 1.2 * distance(Policy.load("demo", device="cpu"))
