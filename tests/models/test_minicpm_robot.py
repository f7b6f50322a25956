"""What is MiniCPM-RobotManip's own. test_conformance.py compares its actions with the reference's."""

import numpy as np
import pytest
import torch

from qi_kernels.ops import Ops
from qi_models.errors import RequestError
from qi_models.minicpm_robot.sampler import Renoising
from qi_models.robot import BUILT_IN
from qi_models.sampler import WARM, Prefix
from tests.models.checks import assert_as_recorded, assert_refused


@pytest.fixture
def saved(checkpoint):
    return checkpoint("transformers-minicpm_robot")


def edited_preset(saved, old, new):
    text, path = BUILT_IN["libero_pose"].read_text(), saved.folder / "arm.toml"
    assert old in text
    path.write_text(text.replace(old, new))
    return str(path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"preset": None}, "needs --preset: libero_pose, robotwin_pose, unified_80d"),
        ({"preset": "libero"}, "a table minicpm_robot"),
        ({"embodiment": "5"}, "has no embodiment number 5"),
        ({"embodiment": "-1"}, "by its number"),
        ({"optional_cameras": ["observation/image"]}, "needs each"),
        ({"dit_cache": [1]}, "is not for minicpm_robot"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused(saved, settings, cause):
    assert_refused(saved, cause, **settings)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("15, 16]", "15, 80]", "has channel 80, and the model has 0 to 79"),
        ("15, 16]", "15, 15]", "minicpm_robot.channels"),
        ("15, 16]", "15]", "minicpm_robot.channels"),
        ("Task: ", "Task:\\n", "invisible character"),
    ],
)
def test_a_faulty_table_is_refused(saved, old, new, cause):
    assert_refused(saved, cause, preset=edited_preset(saved, old, new))


def test_a_preset_with_windows_line_ends_reads_the_same(saved):
    assert_as_recorded(saved, preset=edited_preset(saved, "\n", "\r\n"))


@pytest.mark.parametrize(
    ("file", "key", "value", "cause"),
    [
        ("config.json", "prediction_type", "velocity", "prediction_type"),
        ("config.json", "action_horizon", 10, "no positions for 10 actions"),
        ("config.json", "vlm_config.downsample_mode", "4x", "downsample_mode"),
        ("config.json", "vlm_config.insert_layer_id", 3, "has no layer 3"),
        ("config.json", "vlm_config.image_token_id", 1, "image_token_id, 1"),
        ("config.json", "vlm_config.text_config.rope_parameters.rope_type", "yarn", "rope_type"),
        ("config.json", "vlm_config.text_config.num_key_value_heads", 3, "not a multiple"),
        ("preprocessor_config.json", "scale_resolution", 896, "scale_resolution"),
        ("preprocessor_config.json", "patch_size", 14, "patch_size is 14"),
        ("preprocessor_config.json", "image_mean", [0.48, 0.46, 0.41], "image_mean"),
    ],
)
def test_a_config_that_it_cannot_follow_is_refused(saved, file, key, value, cause):
    *tables, last = key.split(".")
    with saved.json(file) as content:
        for table in tables:
            content = content[table]
        content[last] = value
    assert_refused(saved, cause)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("chat_template.jinja", "= false", "= true", "turns thinking off"),
        ("chat_template.jinja", "join('\\n')", "join('')", "on its own line"),
        ("tokenizer.json", "<image_id>", "<view>", "has no token <image_id>"),
    ],
)
def test_another_models_chat_is_refused(saved, file, old, new, cause):
    path = saved.folder / file
    path.write_text(path.read_text().replace(old, new))
    assert_refused(saved, cause)


def test_the_language_head_may_stand_in_for_the_embedding(saved):
    with saved.tensors() as tensors:
        tensors["vlm.lm_head.weight"] = tensors.pop("vlm.model.language_model.embed_tokens.weight")
    assert_as_recorded(saved)


def test_a_prompt_that_training_could_not_have_seen_is_refused(saved):
    policy = saved.load()
    for prompt, cause in (("lift <|image_pad|>", "stands for an image"), ("杯" * 90, "at most 288")):
        with pytest.raises(RequestError, match=cause):
            policy.infer(saved.observation | {"prompt": prompt})


def test_a_warm_start_goes_on_mixing_in_its_own_noise():
    guess, noise = np.random.default_rng(0).normal(size=(2, 6, 3))
    sampler, seen = Renoising(2, (6, 3)), []

    def predict(actions, step, moment):
        seen.append(actions[0])
        return torch.full_like(actions, 3 + step)

    arrays = sampler.continuing(Prefix(guess, 0, "linear", 10, noise, guessed=6))
    inputs = {name: torch.tensor(array).float() for name, array in arrays.items()} | {WARM: None}
    inputs["noise"] = inputs["noise"][None]
    result = sampler.sample(Ops(torch.device("cpu"), torch.float32), predict, inputs)
    np.testing.assert_allclose(seen, [(noise + guess) / 2, (noise + 3 * 3) / 4], atol=1e-5)
    np.testing.assert_allclose(result, 4, atol=1e-5)


def test_bf16_rounds_neither_the_state_nor_the_actions(saved):
    """Each is a pose in metres, where bf16's step is 8 mm."""
    policy, key = saved.load(precision="bf16", self_check=False), "observation/state"
    first, second = (policy.infer(saved.observation | {key: np.full(10, x)})["actions"] for x in (1, 1.003))
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, torch.tensor(first).bfloat16().double())
