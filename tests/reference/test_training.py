"""Qi beside a trainer: LeRobot's own model, and the example's simulator."""

import runpy
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from qi_server import Policy
from qi_server.samples import sample_observation
from scripts.recordings import TOKENIZER

ROOT = Path(__file__).parents[2]


def test_lerobots_live_state_dict_gives_what_its_next_checkpoint_does(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = import_module("record_lerobot")
    with script.tiny_lerobot("pi05"):
        trainer = script.save_checkpoint(tmp_path, "pi05", script.setups("pi05")["lerobot-pi05-relative"])
    policy = Policy.load(tmp_path, device="cpu", tokenizer=TOKENIZER, weight_updates=True)
    message = sample_observation(policy.metadata["inputs"], 0, frame=(48, 64)) | {"seed": 0}
    before = policy.infer(message)["actions"]

    sum(parameter.square().sum() for parameter in trainer.parameters()).backward()
    torch.optim.SGD(trainer.parameters(), 0.05).step()
    policy.update_weights(trainer.state_dict(keep_vars=True))
    trainer.save_pretrained(tmp_path)
    expected = Policy.load(tmp_path, device="cpu", tokenizer=TOKENIZER).infer(message)["actions"]
    assert np.abs(expected - before).max() > 0.01
    np.testing.assert_array_equal(policy.infer(message)["actions"], expected)


def test_the_example_succeeds_while_it_explores():
    example = runpy.run_path(str(ROOT / "examples/metaworld_rollouts.py"))
    assert example["main"](episodes=1, noise_level=0.5) >= 4
