"""Prompts, bins, normalisation and joint conventions, against values from the stacks' definitions."""

import numpy as np
import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from qi_models.errors import RequestError
from qi_models.interface import Observation, Options
from qi_models.joints import AlohaJoints
from qi_models.paligemma import prompt
from qi_models.registry import open_model
from qi_models.tokenizer import read_tokenizer
from scripts.recordings import TOKENIZER, TOLERANCE

PIECES, FAST = (read_tokenizer(TOKENIZER / name) for name in ("tokenizer.model", "tokenizer.json"))
TEXT = sentencepiece.SentencePieceProcessor(model_file=str(TOKENIZER / "tokenizer.model")).decode
STATE = "observation.state"


def observe(state):
    return Observation([np.zeros((8, 8, 3), np.uint8)], np.asarray(state, float), "wait", np.zeros(0))


def test_bins_at_the_edges():
    state = np.array([-1.001, -1, -1 + 1 / 128, -1e-9, 0, 0.999, 1, 50])
    text = TEXT(prompt.with_state(PIECES, " open_the\ndoor ", state))
    assert text == "Task: open the door, State: -1 0 1 127 128 255 255 255;\nAction: "


@given(st.lists(st.floats(-1.5, 1.5, width=32) | st.integers(-128, 128).map(lambda n: n / 128), min_size=1))
def test_bins_equal_numpys_digitize(values):
    state = np.array(values, np.float32)
    bins = " ".join(map(str, np.digitize(state, np.linspace(-1, 1, 257)[:-1]) - 1))
    assert TEXT(prompt.with_state(PIECES, "a", state)) == f"Task: a, State: {bins};\nAction: "


@pytest.mark.parametrize(
    ("format", "task", "text"),
    [
        (prompt.openpi_task, " open_the\ndoor\n", "open the door\n"),
        (prompt.lerobot_task, " open_the\ndoor", " open_the\ndoor\n"),
        (prompt.lerobot_task, "open\n\n", "open\n\n"),
    ],
)
def test_only_openpi_cleans_a_pi0_task(format, task, text):
    ids = format(PIECES, task, np.zeros(1))
    assert (ids[0], TEXT(ids)) == (2, text)


@given(st.text() | st.text("the plate_\n0123-, "))
def test_both_tokenizer_formats_give_the_same_ids(text):
    assert FAST.encode(text) == PIECES.encode(text)


@pytest.mark.parametrize(("version", "numbers"), [("0.4", 32), ("0.5", 6)])
def test_lerobot_04_writes_the_padding_into_the_prompt(restored, version, numbers):
    processor = open_model(str(restored("lerobot-pi05")), Options(lerobot_version=version)).processor
    text = TEXT(processor.encode(observe(np.ones(6))).arrays["tokens"].tolist())
    bins = text.partition("State: ")[2].partition(";")[0].split()
    assert (len(bins), bins[6:]) == (numbers, ["128"] * (numbers - 6))


def test_a_prompt_that_training_would_cut_is_refused(checkpoint):
    saved = checkpoint("lerobot-pi0")
    policy = saved.load()
    assert policy.infer(saved.observation | {"task": "7" * 46})["actions"].shape == (50, 6)
    with pytest.raises(RequestError, match=r"49 tokens.* at most 48"):
        policy.infer(saved.observation | {"task": "7" * 47})


def test_a_longer_state_or_task_only_picks_a_variant_known_beforehand(restored):
    processor = open_model(str(restored("lerobot-pi05")), Options()).processor
    images = [np.zeros((8, 8, 3), np.uint8)] * 3
    known = {call.variant for call in processor.samples(Observation(images, np.zeros(6), "", np.zeros(0)))}
    calls = [
        processor.encode(Observation(images, np.full(6, value), "a " * words, np.zeros(0)))
        for value in (-9, -0.6, 0, 9)
        for words in range(0, 70, 3)
    ]
    assert len({len(call.arrays["tokens"]) for call in calls}) > len(known) >= 5
    assert {call.variant for call in calls} <= known


def test_a_camera_is_required_unless_named_optional(checkpoint):
    saved = checkpoint("lerobot-pi05")
    del saved.observation["observation.images.top"]
    with pytest.raises(RequestError, match=r"observation\.images\.top: missing"):
        saved.actions()


def test_aloha_flips_four_joints_and_maps_the_grippers():
    values, signs = np.arange(1.0, 15), np.array([1, -1, -1, 1, 1, 1, 1, 1, -1, -1, 1, 1, 1, 1])
    values[[6, 13]] = 0, 1
    state, actions = values * signs, values * signs
    state[[6, 13]] = -1.07987, 0.94565
    actions[[6, 13]] = 0.55338, 1.02680
    np.testing.assert_allclose(AlohaJoints().to_model(values), state, atol=1e-5)
    np.testing.assert_allclose(AlohaJoints().to_robot(values[None]), [actions], atol=1e-5)


@pytest.mark.parametrize("family", ["pi05", "pi0"])
def test_unitree_arms_are_relative_and_its_grippers_absolute_and_clipped(family):
    processor = open_model(f"random:{family}-tiny", Options(preset="unitree_g1")).processor
    observation = observe([0.5] * 7 + [1.5] + [-0.5] * 7 + [-0.2])
    assert processor.encode(observation).arrays["state"].tolist() == [0.5] * 7 + [1] + [-0.5] * 7 + [0]
    actions = processor.decode(np.repeat([[0.25], [2], [-1]], 32, 1), observation)
    assert actions.tolist() == [
        [0.75] * 7 + [0.25] + [-0.25] * 7 + [0.25],
        [2.5] * 7 + [1] + [1.5] * 7 + [1],
        [-0.5] * 7 + [0] + [-1.5] * 7 + [0],
    ]


@pytest.mark.parametrize(("family", "robot"), [("pi05", "libero"), ("pi0", "droid"), ("pi05", "aloha")])
def test_a_robots_name_means_its_familys_config(restored, family, robot):
    short, full = (
        open_model(str(restored(f"openpi-{family}")), Options(preset=preset)).processor
        for preset in (robot, f"{family}_{robot}")
    )
    assert (short.signature, short.relative) == (full.signature, full.relative)


@pytest.mark.parametrize(
    ("config", "relative"),
    [
        ({"action_names": None}, (0, 1, 2, 3, 4, 5)),
        ({"exclude_joints": [""]}, (0, 1, 2, 3, 4, 5)),
        ({"action_names": ["a", "GRIPPER"]}, (0, 2, 3, 4, 5)),
    ],
)
def test_which_lerobot_joints_are_relative(checkpoint, config, relative):
    saved = checkpoint("lerobot-pi0-relative")
    with saved.step("relative_actions_processor") as step:
        step["config"] |= config
    assert saved.load().model.processor.relative == relative


def test_an_identity_mode_needs_no_statistics(checkpoint):
    saved = checkpoint("lerobot-pi0")
    with saved.tensors("*_normalizer*") as statistics:
        mean, std = (statistics[f"{STATE}.{name}"].numpy() for name in ("mean", "std"))
    with saved.step("normalizer_processor") as step:
        step["config"]["norm_map"]["STATE"], step["state_file"] = "IDENTITY", None
    saved.observation[STATE] = (saved.observation[STATE] - mean) / std
    np.testing.assert_allclose(saved.actions(), saved.case.actions, rtol=0, atol=TOLERANCE)


def freeze_lerobot_joint(saved):
    for file, key in (("*_normalizer*", STATE), ("*_unnormalizer*", "action")):
        with saved.tensors(file) as statistics:
            for name in ("mean", "std", "q01", "q99"):
                statistics[f"{key}.{name}"][2] = 0 if name == "std" else 0.5


def freeze_openpi_joint(saved):
    with saved.json("assets/droid/norm_stats.json") as content:
        for statistics in content["norm_stats"].values():
            for name in statistics:
                statistics[name][2] = 0 if name == "std" else 0.5


@pytest.mark.parametrize(("family", "seen"), [("pi05", -1), ("pi0", 0)])
@pytest.mark.parametrize(
    ("stack", "preset", "freeze"),
    [("lerobot", None, freeze_lerobot_joint), ("openpi", "droid", freeze_openpi_joint)],
)
def test_a_joint_that_never_moved_is_flagged_and_held(
    checkpoint, caplog, stack, preset, freeze, family, seen
):
    saved = checkpoint(f"{stack}-{family}")
    freeze(saved)
    processor = saved.load(preset=preset).model.processor
    assert caplog.text.count("joints [2] never moved in training, so the model holds them at 0.5") == 2
    observation = observe([0.501] * processor.signature.state_dim)
    state = processor.encode(observation).arrays["state"]
    assert (state[2], state.dtype) == (seen, np.float32 if stack == "lerobot" else np.float64)
    assert processor.decode(np.full((1, 32), 3.0), observation)[0, 2] == 0.5
