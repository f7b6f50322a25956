"""What is Qwen-Drive's own. test_conformance.py compares its recorded trajectories."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file

from qi_kernels.frames import FrameWriter, used_bytes
from qi_kernels.ops import Ops
from qi_models.errors import RequestError
from qi_models.interface import Options
from qi_models.qwen_drive import random
from qi_models.qwen_drive.images import Group, Patcher
from qi_models.qwen_drive.tensors import planner_shapes
from qi_models.registry import open_model
from qi_models.robot import BUILT_IN
from qi_models.weights import Loader, RandomTensors
from qi_server import Policy
from qi_server.checks.report import Plan, run_checks
from qi_server.samples import sample_observation
from qi_server.verify import run_calls
from scripts.recordings import COMMITTED, TOLERANCE, WEIGHTS, draw_observation, read_cases
from tests.models.checks import assert_as_recorded, assert_refused
from tests.models.test_batches import build, together
from tests.server.live import serve, stock_client

NAME = "qwen-qwen_drive"
CASES = {case.name: case for case in read_cases(COMMITTED / NAME)}
EXTRAS = json.loads((COMMITTED / NAME / "extras.json").read_text())


@pytest.fixture
def saved(checkpoint):
    return checkpoint(NAME)


def observed(name):
    return draw_observation(CASES[name].outline, name)


def car(folder, *changes):
    text = BUILT_IN["waymo"].read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (path := folder / "car.toml").write_text(text)
    return str(path)


def test_the_reasoning_is_the_makers_and_reaches_a_stock_client(saved):
    with serve(saved.load(planner="rl")) as url, stock_client(url) as client:
        for name in ("rewarded", "rewarded-again"):
            assert client.infer(observed(name))["reasoning"] == EXTRAS["reasoning"][name]
    assert "reasoning" not in saved.load().infer(saved.observation)


def test_reasonings_of_different_lengths_run_as_one_batch(saved):
    policy, names = saved.load(planner="rl"), ("rewarded-again", "rewarded")
    processor, observations = policy.model.processor, [policy.reader.read(observed(name)) for name in names]
    outputs = together(build(policy, policy.backend, 2), [*map(processor.encode, observations)])
    assert len({*np.count_nonzero(outputs, 1)}) == 2
    for name, output, observation in zip(names, outputs, observations, strict=True):
        assert processor.explain(output) == EXTRAS["reasoning"][name]
        np.testing.assert_allclose(processor.decode(output, observation), CASES[name].actions, atol=TOLERANCE)


@pytest.mark.gpu
def test_the_graphs_around_the_reasoning_equal_eager_runs(tmp_path, monkeypatch):
    settings = {"preset": "waymo", "planner": "rl", "max_batch": 2, "tuning_seconds": 0}
    policy = Policy.load("random:qwen_drive", cache_dir=tmp_path, **settings)
    observations = [sample_observation(policy.metadata["inputs"], seed) for seed in range(2)]
    calls = [policy.model.processor.encode(policy.reader.read(each)) for each in observations]
    alone, batched = run_calls(policy.engine, calls), together(policy.engine, calls)
    monkeypatch.setattr(policy.engine, "graphs", {})
    assert np.array_equal(run_calls(policy.engine, calls), alone) and not np.array_equal(*alone)
    assert np.array_equal(together(policy.engine, calls), batched)


def test_tuning_leaves_the_reasoning_where_it_was(saved):
    policy = saved.load(planner="rl")
    engine, call = policy.engine, policy.model.processor.encode(policy.reader.read(saved.observation))
    engine.upload(call)
    value = engine.frames
    for stage in engine.network.stages(engine.inputs, call.variant, brief=True).values():
        first, value = stage(value).clone(), stage(value)
        assert torch.equal(first, value)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_verify_passes_with_reasoning(saved, precision, monkeypatch):
    monkeypatch.setattr("qi_kernels.ops.SMALLEST_NARROWED", 32)
    policy = saved.load(planner="rl", precision=precision)
    (result,) = run_checks(policy, Plan())
    assert result.passed and result.error.max() > 0
    probe = policy.model.probe
    assert not probe.explain(run_calls(policy.engine, [probe.encode(policy.reader.read(policy.sample))])[0])


def test_set_sizes_give_the_makers_trajectory(saved, tmp_path):
    sized = EXTRAS["sized"]
    preset = car(tmp_path, ("[416, 384]", str(sized["past"])), ("[799, 720]", str(sized["present"])))
    actions = saved.load(preset=preset).infer(draw_observation(sized["outline"], "sized"))["actions"]
    np.testing.assert_allclose(actions, sized["actions"], rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_both_resizes_give_pillows_pixels_in_every_precision(device, dtype):
    ops = Ops(torch.device(device), dtype)
    if device == "cuda":
        from qi_kernels.device import Gpu
        from qi_kernels.tuned import TunedOps

        ops = TunedOps(ops.device, dtype, Gpu("Orin", 87, 16, 163 * 1024))
    group = Group(first=1, views=2, size=(79, 50), patch=16)
    images = np.random.default_rng(0).choice(np.array([0, 77, 255], np.uint8), (2, 3, 107, 97, 3))
    calls = [[*map(group.frame, each)] for each in images]
    buffers = np.zeros((2, used_bytes(calls[0])), np.uint8)
    for buffer, frames in zip(buffers, calls, strict=True):
        FrameWriter(buffer).write(frames)
    patcher = Patcher(Loader(RandomTensors({}, bool), ops, batch=3), group)
    patches = patcher(torch.from_numpy(buffers).to(device)).float().cpu().view(4, 4, 4, 3, 16, 16)
    levels = (patches.permute(0, 1, 4, 2, 5, 3).reshape(4, 64, 64, 3) * 127.5 + 127.5).round()
    for found, image in zip(levels, images[:, 1:].reshape(4, 107, 97, 3), strict=True):
        np.testing.assert_array_equal(
            found, PIL.Image.fromarray(image).resize((50, 79), 3).resize((64, 64), 3)
        )


@pytest.mark.parametrize(("preset", "grids"), [("waymo", [(13, 12), (25, 22)]), (None, [(9, 17), (22, 40)])])
def test_the_released_sizes(preset, grids):
    processor = open_model("random:qwen_drive", Options(preset=preset)).processor
    assert [processor.past.grid, processor.present.grid] == grids
    shapes = planner_shapes(random.FULL)
    kept = {name: list(shape) for name, shape in shapes.items() if ".layers." not in name or ".31." in name}
    assert kept == EXTRAS["released_planner"]


def test_poses_may_be_in_any_fixed_frame(saved):
    observation, turn = observed("driven"), 3.1
    x, y, heading = (np.array(observation[f"history/{name}"]) for name in ("x", "y", "heading"))
    places = (x + 1j * y) * np.exp(1j * turn) + 5e5 + 4e6j
    moved = {"x": places.real, "y": places.imag, "heading": np.angle(np.exp(1j * (heading + turn)))}
    policy = saved.load()
    given, expected = (
        policy.model.processor.encode(policy.reader.read(each)).arrays["ego"]
        for each in (observation | {f"history/{name}": moved[name] for name in moved}, observation)
    )
    np.testing.assert_allclose(given, expected, atol=1e-7)


def test_a_preset_may_group_the_state_in_its_own_way(saved, tmp_path):
    old = 'velocity = ["vx", "vy"]\nacceleration = ["ax", "ay"]'
    preset = car(tmp_path, (old, 'imu = ["ay", "vx", "ax", "vy"]'), ("[qwen_drive]", "[metadata]"))
    (vx, vy), (ax, ay) = saved.observation.pop("velocity"), saved.observation.pop("acceleration")
    saved.observation["imu"] = np.array([ay, vx, ax, vy])
    assert_as_recorded(saved, preset=preset)


def test_what_would_give_a_plausible_wrong_trajectory_is_refused(saved):
    policy, good = saved.load(), saved.observation
    faults = {
        "prompt: got 'left', expected one of go straight": {"prompt": "left"},
        "prompt or task: missing": {"prompt": None},
        "images/front_left: got 48x36 pixels": {
            "images": good["images"] | {"front_left": np.zeros((36, 48, 3), np.uint8)}
        },
        "images/front_minus5: missing": {"images": good["images"] | {"front_minus5": None}},
        "expected metres and radians": {"history/x": 1000 * np.arange(-15, 1)},
    }
    for message, change in faults.items():
        with pytest.raises(RequestError, match=message):
            policy.infer(good | change)
    farthest = {"history/x": [-199.99] * 15 + [0], "history/y": [-199.99] * 15 + [0]}
    assert np.isfinite(policy.infer(good | farthest | {"history/heading": [-3] * 15 + [0]})["actions"]).all()
    floats = {key: image / 255 for key, image in good["images"].items()}
    actions = policy.infer(good | {"prompt": " GO_STRAIGHT\n", "images": floats})["actions"]
    np.testing.assert_allclose(actions, saved.case.actions, rtol=0, atol=TOLERANCE)


def test_a_whole_model_in_one_file_loads_unless_a_planner_lies_beside_it(saved):
    with saved.tensors() as tensors:
        tensors |= load_file(saved.folder / "planner-sft" / WEIGHTS)
    assert_refused(saved, "holds a planner, and so does planner-sft")
    shutil.rmtree(saved.folder / "planner-sft")
    assert_as_recorded(saved)


def test_a_head_of_its_own_writes_the_reasoning(saved):
    with saved.tensors() as tensors:
        tensors["vlm.lm_head.weight"] = -tensors["vlm.model.language_model.embed_tokens.weight"]
    assert (
        saved.load(planner="rl").infer(observed("rewarded"))["reasoning"] != EXTRAS["reasoning"]["rewarded"]
    )


def test_a_planner_that_is_absent_or_incomplete_is_refused(saved):
    shutil.rmtree(saved.folder / "planner-rl")
    assert_refused(saved, "planner-rl/model.safetensors is missing", planner="rl")
    with saved.tensors(f"planner-sft/{WEIGHTS}") as tensors:
        del tensors["planning_expert.out_proj.bias"]
    assert_refused(saved, "planner-sft...1 missing...out_proj.bias")


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        (None, {"num_history_points": 8}, "num_history_points"),
        (None, {"trajectory_hz": 4}, "trajectory_hz"),
        (None, {"image_patch_size": 8}, "image_patch_size is not"),
        (None, {"history_image_pixels": 64}, "no row of tokens"),
        ("expert_config", {"partial_rotary_factor": 0.25}, "those of the language model"),
        ("expert_config", {"layers_per_kv": 1}, "more than the 2 layers"),
        ("vlm_config", {"vision_end_token_id": 5}, "not this model's tokenizer"),
        ("vlm_config", {"tie_word_embeddings": False}, "1 missing...lm_head"),
    ],
)
def test_a_config_that_qi_cannot_follow_is_refused(saved, part, change, cause):
    with saved.json("config.json") as config:
        config.get(part, config).update(change)
    assert_refused(saved, cause)


def test_options_that_cannot_take_effect_are_refused(saved):
    assert_refused(saved, "needs the state and the actions", preset="libero")
    assert_refused(saved, "all of its twelve frames", optional_cameras=["front_left"])
    assert_refused(saved, "cannot continue a chunk", warm_start=2)
