"""What is pi0-FAST's own. test_conformance.py has the rest."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from qi_models.errors import Undecodable
from qi_models.interface import Options
from qi_models.paligemma.jax import JaxTensors
from qi_models.paligemma.tensors import FULL
from qi_models.pi0_fast.code import read_code
from qi_models.robot import BUILT_IN
from qi_models.tokenizer import read_tokenizer
from qi_server.verify import run_calls
from scripts.recordings import COMMITTED, FAST_PARTS, FORCED, TOLERANCE, draw_observation, read_cases
from tests.models.checks import assert_as_recorded, assert_refused
from tests.server.live import get, raw_stream, serve

LEROBOT, OPENPI = "lerobot-pi0_fast", "openpi-jax-pi0_fast"
CODE = read_code(FAST_PARTS, "", read_tokenizer(FAST_PARTS / "tokenizer/tokenizer.json"), 128, Options())
ANSWER, SHAPE = load_file(COMMITTED / LEROBOT / FORCED)["square.tokens"].tolist(), (6, 3)


@pytest.mark.parametrize("name", [LEROBOT, OPENPI])
def test_fed_the_references_tokens_it_gives_its_logits_and_its_actions(checkpoint, name):
    saved, forced = checkpoint(name), load_file(COMMITTED / name / FORCED)
    for case in read_cases(COMMITTED / name):
        policy, tokens = saved.load(**case.settings), forced[f"{case.name}.tokens"]
        processor = policy.model.processor
        observation = policy.reader.read(draw_observation(case.outline, case.name))
        call = processor.encode(observation)
        (output,) = run_calls(policy.engine, [call._replace(arrays=call.arrays | {"forced": tokens + 1})])
        logits = forced[f"{case.name}.logits"][:, : output.shape[1] - 1]
        np.testing.assert_allclose(output[: len(logits), 1:], logits, rtol=0, atol=TOLERANCE)
        assert output[len(tokens) - 1].any() and not output[len(tokens) :].any()  # It stopped at the end.
        output[: len(tokens), 0] = tokens
        np.testing.assert_allclose(
            processor.decode(output, observation), case.actions, rtol=0, atol=TOLERANCE
        )


def test_a_token_after_the_end_changes_nothing(checkpoint):
    """On a GPU one is always queued."""
    saved = checkpoint(LEROBOT)
    policy = saved.load()
    policy.infer(saved.observation)
    network = policy.engine.network
    variant = policy.model.processor.encode(policy.reader.read(saved.observation)).variant
    before = network.output.clone()
    assert before[0, : len(ANSWER), 0].tolist() == ANSWER
    for _ in range(3):
        assert network.stages(policy.engine.inputs, variant)["token"](None).equal(before)


@pytest.mark.parametrize(
    ("tokens", "fault"),
    [
        (ANSWER[1:], "do not start"),
        (ANSWER[:-1], "no end"),
        (ANSWER[:-2] + ANSWER[-1:], r"coefficients, expected 6 x 3"),
        (ANSWER[:-1] + ANSWER[-2:], r"coefficients, expected 6 x 3"),
        ([*ANSWER[:-1], 5, CODE.stop], "5 is not one of FAST's"),
        ([*ANSWER[:-1], CODE.first + 1, CODE.stop], "is not one of FAST's"),
    ],
)
def test_tokens_that_are_no_chunk_are_an_error(tokens, fault):
    with pytest.raises(Undecodable, match=fault):
        CODE.decode(tokens, None, SHAPE)


@given(st.lists(st.integers(CODE.first - 125, CODE.first + 1), max_size=20))
def test_any_tokens_give_a_whole_chunk_or_that_error(tokens):
    try:
        chunk = CODE.decode([*CODE.opening, *tokens, CODE.stop], None, (2, 2))
    except Undecodable:
        return
    assert chunk.shape == (2, 2) and np.abs(chunk).max() < 20


def test_the_server_refuses_them_and_stays_ready(checkpoint):
    saved = checkpoint(LEROBOT)
    with serve(saved.load()) as url, raw_stream(url) as stream:
        refusal = stream.ask(0, saved.observation | {"task": "x" * 99})
        assert refusal["cause"] == "invalid_output" and "no action chunk" in refusal["message"]
        assert get(url, "/readyz")[0] == 200
        assert stream.metadata["chunking"] == "none"
        np.testing.assert_allclose(
            stream.ask(1, saved.observation)["actions"], saved.case.actions, atol=TOLERANCE
        )


def test_nan_is_not_taken_for_bad_tokens(checkpoint):
    saved = checkpoint(LEROBOT)
    with saved.tensors() as tensors:
        tensors[max(tensors)].fill_(np.nan)
    assert_refused(saved, "NaN")


def test_sampling_is_refused(checkpoint):
    saved = checkpoint(LEROBOT)
    with saved.json("config.json") as config:
        config["temperature"] = 0.5
    assert_refused(saved, "temperature")


def test_the_action_tokenizer_may_be_elsewhere_and_in_either_layout(checkpoint, tmp_path):
    saved = checkpoint(LEROBOT)
    elsewhere = shutil.move(saved.folder / "action_tokenizer", tmp_path / "fast")
    assert_refused(saved, "lerobot/fast-action-tokenizer...--action-tokenizer PATH")
    (elsewhere / "bpe_tokenizer").mkdir()
    shutil.move(elsewhere / "tokenizer.json", elsewhere / "bpe_tokenizer")
    assert_as_recorded(saved, action_tokenizer=elsewhere)


def test_a_robot_file_must_say_where_openpi_saw_black(checkpoint, tmp_path):
    saved, file = checkpoint(OPENPI), tmp_path / "arm.toml"
    file.write_text(text := BUILT_IN["libero"].read_text())
    assert_refused(saved, "openpi.black_views", preset=str(file))
    file.write_text(f"{text}black_views = [0]\n")
    policy = saved.load(preset=str(file))
    frames = policy.model.processor.encode(policy.reader.read(saved.observation)).frames
    assert [frame.pixels.any() for frame in frames] == [False, True, True]


def test_at_full_size_the_tensors_equal_openpis():
    shapes = {
        name: tuple(shape)
        for name, shape in json.loads((COMMITTED / OPENPI / "full_size.json").read_text()).items()
    }
    assert JaxTensors(SimpleNamespace(shapes=shapes, folder=None, files=())).shapes == FULL.shapes()
