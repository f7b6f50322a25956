"""The built-in policy against LeRobot, and the scripts that made it."""

import sys
from pathlib import Path

import numpy as np
import torch
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi05.modeling_pi05 import PI05Policy
from lerobot.policies.utils import prepare_observation_for_inference
from transformers import AutoTokenizer

import qi_models
from qi_server import Policy
from qi_server.demo import RECORDED
from scripts import collect_demo, train_demo
from scripts.recordings import TOLERANCE

CHECKPOINT = Path(qi_models.__file__).with_name("demo")


def test_trained_weights_give_lerobots_actions():
    with train_demo.small_lerobot(AutoTokenizer.from_pretrained(CHECKPOINT / "tokenizer")):
        reference = PI05Policy.from_pretrained(CHECKPOINT)
        before, after = make_pre_post_processors(reference.config, pretrained_path=str(CHECKPOINT))
    policy, random = Policy.load("demo", device="cpu"), np.random.default_rng(0)
    for episode in map(np.load, sorted(RECORDED.iterdir())):
        seen = {train_demo.CAMERA: episode["frames"][4], train_demo.STATE: episode["states"][4]}
        task, noise = str(episode["prompt"]), random.standard_normal((20, 32), np.float32)
        actions = policy.infer(seen | {"task": task, "noise": noise})["actions"]
        batch = before(prepare_observation_for_inference(seen, torch.device("cpu"), task))
        expected = after(reference.predict_action_chunk(batch, noise=torch.from_numpy(noise)[None]))[0]
        np.testing.assert_allclose(actions, expected, rtol=0, atol=TOLERANCE)


def test_the_scripts_make_the_recorded_episodes_and_a_checkpoint_like_the_demos(tmp_path, monkeypatch):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", ["script", *map(str, arguments)])
        script.main()

    run(collect_demo, tmp_path, "--episodes", 1, "--first", 400)
    for path in RECORDED.iterdir():
        np.testing.assert_allclose(
            np.load(tmp_path / path.name)["chunks"][0], np.load(path)["chunks"][0], atol=1e-3
        )
    run(train_demo, tmp_path, tmp_path / "new", "--device", "cpu", "--eager", "--batch", 2, "--seconds", 0.1)
    for name in ("config.json", "tokenizer/tokenizer.json"):
        assert (tmp_path / "new" / name).read_text() == (CHECKPOINT / name).read_text()
    assert Policy.load(tmp_path / "new", device="cpu").metadata["horizon"] == 20
