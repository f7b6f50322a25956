"""Runs LeRobot itself. These tests need Python 3.12 and the `reference` dependency group."""

import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.policies.factory import get_policy_class, make_policy_config
from safetensors.torch import load_file

from qi_models.paligemma.tensors import canonical_names
from qi_models.pi.random import FULL
from qi_server import Policy
from qi_server.checks.report import Plan, run_checks
from qi_server.client import connect
from scripts import recordings
from scripts.recordings import (
    COMMITTED,
    TOKENIZER,
    TOLERANCE,
    draw_observation,
    read_cases,
    restore_checkpoint,
)
from tests.server.live import serve

NAMES = ["lerobot-pi05", "lerobot-pi05-relative", "lerobot-pi0", "lerobot-pi0-relative"]


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    script = Path(recordings.__file__).with_name("record_lerobot.py")
    subprocess.run([sys.executable, script, folder], check=True)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_qi_equals_lerobot_on_the_checkpoint_it_just_saved(fresh, name):
    cases = read_cases(fresh / name)
    assert len(cases) == 4
    for case in cases:
        policy = Policy.load(fresh / name / "checkpoint", device="cpu", tokenizer=TOKENIZER, **case.settings)
        actions = policy.infer(draw_observation(case.outline, case.name))["actions"]
        np.testing.assert_allclose(actions, case.actions, rtol=0, atol=TOLERANCE, err_msg=case.name)


@pytest.mark.parametrize("name", NAMES)
def test_the_committed_recording_is_current(fresh, name, tmp_path):
    for new, old in zip(read_cases(fresh / name), read_cases(COMMITTED / name), strict=True):
        assert new._replace(actions=None) == old._replace(actions=None)
        np.testing.assert_allclose(new.actions, old.actions, rtol=0, atol=TOLERANCE, err_msg=new.name)
    restored = restore_checkpoint(COMMITTED / name, tmp_path)
    for path in (fresh / name / "checkpoint").iterdir():
        if path.suffix == ".json":
            assert path.read_text() == (restored / path.name).read_text()
        else:
            torch.testing.assert_close(load_file(path), load_file(restored / path.name), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["lerobot-pi05-relative", "lerobot-pi0-lora"])
def test_the_users_script_answers_a_flight_recording(fresh, name, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(recordings.__file__).parent)
    checkpoint = shutil.copytree(fresh / name / "checkpoint", tmp_path / "checkpoint")
    if (adapter := checkpoint / "adapter_config.json").exists():
        adapter.write_text(adapter.read_text().replace("lab/pi0-base", str(fresh / "lerobot-pi0/checkpoint")))
    policy = Policy.load(checkpoint, device="cpu", tokenizer=TOKENIZER)
    with serve(policy, record=tmp_path / "flight") as url, connect(url) as client:
        for case in read_cases(fresh / name)[:3]:
            client.infer(draw_observation(case.outline, case.name))
    with import_module("record_lerobot").tiny_lerobot(policy.model.family):
        recordings.record_reference(
            "lerobot", tmp_path, "--device", "cpu", "--observations", str(tmp_path / "flight")
        )
    for path in [tmp_path / "reference.mcap", *(fresh / name).glob("reference.mcap")]:
        _, result = run_checks(policy, Plan(str(path)))
        assert "LeRobot 0.6.1 in fp32, on 3 calls" in result.title
        assert result.passed
        assert result.largest.max() < TOLERANCE


@pytest.mark.parametrize("family", ["pi05", "pi0"])
def test_an_adapter_equals_lerobots_run_and_pefts_own_merge(fresh, family):
    folder, base = fresh / f"lerobot-{family}-lora", fresh / f"lerobot-{family}/checkpoint"
    for case, committed in zip(read_cases(folder), read_cases(COMMITTED / folder.name), strict=True):
        np.testing.assert_allclose(case.actions, committed.actions, rtol=0, atol=TOLERANCE)
        for name, settings in (("checkpoint", {"base_model": str(base)}), ("merged", {})):
            policy = Policy.load(folder / name, device="cpu", tokenizer=TOKENIZER, **case.settings | settings)
            actions = policy.infer(draw_observation(case.outline, case.name))["actions"]
            np.testing.assert_allclose(actions, case.actions, rtol=0, atol=TOLERANCE, err_msg=name)


@pytest.mark.parametrize("family", ["pi05", "pi0"])
def test_full_size_tensors_equal_lerobots(family):
    config = make_policy_config(family, device="cpu")
    config.device = "meta"
    with torch.device("meta"):
        policy = get_policy_class(family)(config)
    tensors = policy.state_dict()
    shapes = {name: tuple(tensors[key].shape) for name, key in canonical_names(list(tensors)).items()}
    assert shapes == replace(FULL, family=family).shapes()

    # No shape records the number of heads.
    paligemma = policy.model.paligemma_with_expert.paligemma.config
    heads = (paligemma.vision_config.num_attention_heads, paligemma.text_config.num_attention_heads)
    assert heads == (FULL.backbone.vision.heads, FULL.backbone.language.heads)
