"""`--precision fp8` and `int8`, on the trained policy."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qi_models
from qi_kernels.device import Gpu
from qi_models.errors import LoadError
from qi_server import Policy
from qi_server.checks.scenes import make_scene

DEMO = Path(qi_models.__file__).with_name("demo")
eight_bits = pytest.mark.parametrize("precision", ["fp8", "int8"])


def act(model, precision):
    policy = Policy.load(model, precision=precision, tuning_seconds=0)
    assert policy.metadata["precision"] == precision
    return policy.infer(make_scene(policy.reader, seed=1, prompt="open the drawer"))["actions"]


@eight_bits
def test_the_actions_change_a_little(precision):
    assert 1e-4 < np.abs(act("demo", precision) - act("demo", "fp32")).mean() < 0.1


@eight_bits
def test_weights_that_rounding_ruins_are_refused_at_start(precision, tmp_path):
    folder = shutil.copytree(DEMO, tmp_path / "demo")
    tensors = load_file(folder / "model.safetensors")
    # A hidden unit that is always zero, with weights so large that all others of their rows round to nothing.
    for name in [name for name in tensors if "expert" in name and name.endswith("down_proj.weight")]:
        tensors[name][:, 0], tensors[name.replace("down", "up")][0] = 2.0**24, 0
    save_file(tensors, folder / "model.safetensors")
    Policy.load(folder, precision="bf16", tuning_seconds=0)
    with pytest.raises(LoadError, match=f"the self-check failed: in {precision}"):
        Policy.load(folder, precision=precision, tuning_seconds=0)


def test_fp8_is_refused_where_the_gpu_lacks_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(Gpu, "current", lambda *_: Gpu("Orin", 87, 16, 163 * 1024))
    with pytest.raises(LoadError, match=r"Orin has no fp8.*use int8"):
        Policy.load("demo", precision="fp8")
