"""What either kind of checkpoint may lack or hold, and what a request may."""

import json
import re

import numpy as np
import pytest
import torch

from qi_models.errors import LoadError, RequestError
from qi_models.robot import BUILT_IN
from qi_server import Policy
from tests.models.checks import assert_as_recorded, assert_refused

AFTER = "policy_postprocessor.json"


def test_lerobots_files_may_keep_upstreams_names(recorded):
    saved = recorded("lerobot")
    with saved.tensors() as tensors:
        for name in list(tensors):
            tensors[re.sub(r"layers\.(\d+)\.blocks\.(\w+)", r"mixtures.\2.blocks.\1", name)] = tensors.pop(
                name
            )
    assert not any("layers" in name for name in tensors)
    assert_as_recorded(saved)


def test_a_missing_tensor_is_named_even_if_no_call_reads_it(recorded):
    saved = recorded("lerobot")
    with saved.tensors() as tensors:
        del tensors["model.mot.layers.2.blocks.video.ffn.2.bias"]
    assert_refused(saved, "1 missing (video.blocks.2.ffn.2.bias)")


@pytest.mark.parametrize(
    ("place", "value", "cause"),
    [
        ("video_dit_config.video_attention_mask_mode", "bidirectional", "first_frame_causal"),
        ("video_dit_config.action_conditioned", True, "action_conditioned"),
        ("action_dit_config.eps", 1e-5, "action_dit_config.eps"),
        ("action_scheduler.num_train_timesteps", 500, "num_train_timesteps"),
        ("prompt_template", "{task.__class__}", "prompt_template"),
        ("image_size", [64, 129], "2 cameras cannot share"),
        ("image_size", [48, 128], "multiples of 32"),
        ("num_video_frames", 25, "makes 7 frames"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(recorded, place, value, cause):
    saved, (*tables, key) = recorded("lerobot"), place.split(".")
    with saved.json("config.json") as config:
        (config[tables[0]] if tables else config)[key] = value
    assert_refused(saved, cause)


@pytest.mark.parametrize("toggles", [[7], [6, -1]])
def test_toggles_name_each_action_once(recorded, toggles):
    saved = recorded("lerobot")
    with saved.step("fastwam_action_toggle_processor", AFTER) as step:
        step["config"]["toggle_dimensions"] = toggles
    assert_refused(saved, "repeat or exceed the 7 actions")


def test_without_a_seed_in_the_config_each_call_draws_its_noise(recorded):
    saved = recorded("lerobot")
    with saved.json("config.json") as config:
        config["inference_seed"] = None
    policy = saved.load()
    assert not np.allclose(*(policy.infer(saved.observation)["actions"] for _ in range(2)))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("vae", "vae is missing, and Wan-AI/"),
        ("text_encoder", "text_encoder is missing"),
        ("tokenizer", "--tokenizer"),
    ],
)
def test_a_part_that_is_nowhere_is_named(recorded, part, cause):
    saved = recorded("lerobot")
    (saved.folder / part).unlink()
    assert_refused(saved, cause)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("lerobot", {"variant": "joint"}, "only the base variant"),
        ("lerobot", {"optional_cameras": ["observation.images.top"]}, "needs each"),
        ("lerobot", {"tasks": ["cup " * 115]}, "tasks cannot be encoded...129 tokens"),
        ("upstream-libero", {"shift": None}, "does not record how it was trained"),
        ("upstream-libero", {"variant": None}, "does not record how it was trained"),
        ("upstream-libero", {"preset": "droid"}, "no [fastwam] table"),
        (
            "upstream-libero",
            {"preset": "robotwin"},
            "14 state values and 14 actions; the checkpoint has 8 and 7",
        ),
    ],
)
def test_settings_that_do_not_fit_are_refused(recorded, name, settings, cause):
    assert_refused(recorded(name), cause, **settings)


def test_pi_refuses_fastwams_settings_and_the_robot_that_it_was_never_trained_for():
    with pytest.raises(LoadError, match="not for pi05"):
        Policy.load("random:pi05-tiny", predict_frames=True)
    with pytest.raises(LoadError, match="robotwin does not fit") as raised:
        Policy.load("random:pi05-tiny", preset="robotwin")
    assert str(raised.value).count("robotwin") == 1


def test_a_pickle_that_would_run_code_is_refused_without_running_it(recorded, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    saved = recorded("upstream-libero")
    torch.save({"mot": Touches()}, saved.path)
    assert_refused(saved, "holds more than tensors")
    assert not (tmp_path / "ran").exists()


def test_a_pt_that_is_cut_incomplete_or_absent_is_refused(recorded):
    saved = recorded("upstream-libero")
    content, data = torch.load(saved.path), saved.path.read_bytes()
    saved.path.write_bytes(data[: len(data) // 2])
    assert_refused(saved, "is cut short")
    torch.save({"mot": content["mot"]}, saved.path)
    assert_refused(saved, "has no 'proprio_encoder'")
    saved.path.unlink()
    assert_refused(saved, "model.pt is missing")


def test_statistics_are_found_by_name_or_given_and_must_fit(recorded):
    saved = recorded("upstream-libero")
    moved = (saved.folder / "model_dataset_stats.json").rename(saved.folder / "run.json")
    assert_refused(saved, "model_dataset_stats.json is missing; pass --statistics")
    moved.write_text(moved.read_text(), "utf-8-sig", newline="\r\n")
    assert_as_recorded(saved, statistics=str(moved))
    content = json.loads(moved.read_bytes())
    (saved.folder / "dataset_stats.json").write_text(json.dumps(content | {"action": content["state"]}))
    assert_refused(saved, "for 8 state values and 8 actions; the tensors have 8 and 7")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[0, 224, 224, 224]", "[0, 192, 224, 256]", "without gap or overlap"),
        ('tiles."observation/image"', "tiles.image", "fastwam.tiles: 'image'"),
        ('grippers = ["gripper"]', 'grippers = ["hand"]', "fastwam.grippers: 'hand'"),
        ('resize = "crop"', 'resize = "crop"\nvideo_frames = 8', "multiple of 4"),
    ],
)
def test_a_robots_file_is_checked(recorded, tmp_path, old, new, cause):
    (path := tmp_path / "arm.toml").write_text(BUILT_IN["libero"].read_text().replace(old, new))
    assert_refused(recorded("upstream-libero"), cause, preset=str(path))


def test_a_prompt_past_the_limit_is_refused_and_not_cut(recorded):
    saved = recorded("lerobot")
    with pytest.raises(RequestError, match="129 tokens, and the model takes at most 128"):
        saved.load().infer(saved.observation | {"task": "cup " * 115})
