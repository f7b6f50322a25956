"""The served path against plain fp32: at every start, and by `qi verify`."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

from qi_kernels.ops import Ops
from qi_models.errors import LoadError
from qi_models.paligemma.tensors import EXPERT
from qi_server import Policy
from qi_server.backend import Backend
from qi_server.checks import kernels

CPU = ("--device", "cpu")
FAULTS = {
    "gated_linear": lambda right: lambda *given, **named: right(*given, **named).roll(1, -1),
    "rotary_qkv": lambda right: (
        lambda x, w, angles, *rest, **named: right(x, w, angles.flip(0), *rest, **named)
    ),
    "patchify": lambda right: lambda *arguments: right(*arguments).flip(0),
}
"""A column out of place, sines for cosines, and cameras in reverse order."""


@pytest.fixture
def break_kernel(monkeypatch):
    """The served operations become a tuned set with one fault; the plain ones stay as they are."""
    choose = Backend.choose

    def apply(name):
        def broken(settings):
            backend = choose(settings)
            ops = (
                backend.ops
                if backend.gpu
                else type("Tuned", (Ops,), {})(backend.ops.device, backend.ops.dtype)
            )
            setattr(ops, name, FAULTS[name](getattr(ops, name)))
            return replace(backend, ops=ops)

        monkeypatch.setattr(Backend, "choose", broken)

    return apply


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_right_kernels_pass_with_each_joints_error_in_the_robots_units(qi, checkpoint, precision):
    saved = checkpoint("lerobot-pi05-relative")

    def joints():
        result = qi("verify", saved.folder, *CPU, "--precision", precision, "--json")
        assert (result.exit_code, result.facts["passed"]) == (0, True)
        return result.facts["checks"][0]["joints"]

    before = joints()
    assert [joint["joint"] for joint in before[:2]] == ["shoulder.pos", "elbow.pos"]
    assert all(0 < joint["error"] <= joint["largest"] for joint in before)
    with saved.tensors("*_unnormalizer*") as statistics:
        statistics["action.std"][1] *= 100
    ratios = [after["error"] / joint["error"] for joint, after in zip(before, joints(), strict=True)]
    assert ratios == pytest.approx([1, 100, 1, 1, 1, 1], rel=0.01)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kernel", FAULTS)
def test_a_broken_kernel_fails_verify_and_stops_the_start(qi, checkpoint, break_kernel, kernel, precision):
    saved = checkpoint("lerobot-pi05")
    break_kernel(kernel)
    result = qi("verify", saved.folder, *CPU, "--precision", precision)
    assert (result.exit_code, result.stdout[:6], "too far" in result.stdout) == (1, "FAILED", True)
    with pytest.raises(LoadError, match=r"self-check failed.*joint \d is off by"):
        saved.load(precision=precision)
    assert saved.load(precision=precision, self_check=False)


def test_plain_fp32_against_itself_says_what_it_cannot_show(qi):
    result = qi("verify", "random:pi0-tiny", *CPU)
    assert result.exit_code == 0
    assert "torch's own operations" in result.stdout
    assert "does not check cameras" in result.stdout


def test_a_tolerance_of_the_users_is_kept_to(qi):
    assert qi("verify", "random:pi05-tiny", *CPU, "--precision", "bf16", "--tolerance", "1e-4").exit_code == 1
    assert qi("verify", "random:pi05-tiny", "--tolerance", "nan").exit_code == 2


def test_weights_that_overflow_fp16_stop_the_start_and_pass_in_bf16(checkpoint):
    saved = checkpoint("lerobot-pi0")
    with saved.tensors() as tensors:
        tensors[f"model.{EXPERT}.layers.2.mlp.down_proj.weight"] *= 1e5
    with pytest.raises(LoadError, match=r"self-check failed: in fp16.*--precision bf16"):
        saved.load(precision="fp16")
    assert saved.load(precision="bf16")


def test_weights_that_magnify_rounding_are_held_to_plain_bf16(qi, checkpoint):
    saved = checkpoint("lerobot-pi05")
    with saved.tensors() as tensors:
        tensors["model.action_out_proj.weight"] *= 20
    result = qi("verify", saved.folder, *CPU, "--precision", "bf16")
    assert (result.exit_code, "Plain bf16 is itself off" in result.stdout) == (0, True)


def test_the_plain_answer_is_kept_until_the_weights_change_and_never_fails_a_start(
    checkpoint, monkeypatch, caplog
):
    saved, builds, build = checkpoint("lerobot-pi05"), [], kernels.build_plain
    monkeypatch.setattr(kernels, "build_plain", lambda *arguments: builds.append(1) or build(*arguments))
    caplog.set_level(logging.INFO)

    def plain_runs(**settings):
        builds.clear()
        caplog.clear()
        saved.load(precision="bf16", **settings)
        assert "The self-check passed" in caplog.text
        return len(builds)

    assert [plain_runs(), plain_runs()] == [1, 0]
    (kept,) = saved.cache.glob("checks/*")
    np.save(kept, np.load(kept) + 1)
    assert [plain_runs(), plain_runs()] == [1, 0]
    kept.write_bytes(kept.read_bytes()[:100])
    assert [plain_runs(), plain_runs(steps=3)] == [1, 1]
    with saved.tensors() as tensors:
        tensors["model.action_out_proj.bias"] += 1e-3
    assert plain_runs() == 1


@pytest.mark.parametrize("name", ["lerobot-pi05-lora", "openpi-jax-pi0-lora", "lerobot-0.3-pi0"])
def test_the_plain_path_equals_the_training_stack(checkpoint, name):
    saved = checkpoint(name)
    policy = saved.load(precision="bf16")
    observation = policy.reader.read(saved.observation)
    plain = kernels.build_plain(policy.model, policy.backend, torch.float32)
    actions = kernels.act(policy.model, plain, [(observation, policy.model.processor.encode(observation))])
    np.testing.assert_allclose(actions[0], saved.case.actions, rtol=0, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lerobot-pi05", "lerobot-pi0-lora"])
def test_every_graph_passes_on_a_gpu(qi, checkpoint, monkeypatch, name):
    monkeypatch.setenv("QI_TUNING_SECONDS", "0")
    result = qi("verify", checkpoint(name).folder, "--device", "cuda")
    assert result.exit_code == 0, result.output


@pytest.mark.gpu
def test_a_broken_kernel_in_a_graph_stops_the_start(break_kernel):
    break_kernel("gated_linear")
    with pytest.raises(LoadError, match="self-check failed"):
        Policy.load("random:pi05-tiny", device="cuda", tuning_seconds=0)
