"""Batches on a live server: each request gets what it would get alone."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from qi_models.errors import Undecodable
from qi_server.client import connect
from qi_server.samples import sample_observation
from tests.server.live import TOP, Gate, load, observe, poll_as_a_gpu, raw_stream, scrape, serve

SETTINGS = {"steps": 2, "warm_start": 2}


@pytest.fixture(scope="module")
def policy():
    return load(max_batch=4, **SETTINGS)


@pytest.fixture(scope="module")
def url(policy):
    with serve(policy) as url:
        yield url


@pytest.fixture(params=["on a thread", "polled"])
def together(request, policy, url, monkeypatch):
    """Has observations wait behind a call. Gives their answers, and the sizes of their batches."""

    def ask(observations):
        with ExitStack() as stack:
            patch = stack.enter_context(monkeypatch.context())
            gate = Gate(policy, patch)
            if request.param == "polled":
                poll_as_a_gpu(policy, patch)
            first, *streams = (stack.enter_context(raw_stream(url)) for _ in range(len(observations) + 1))
            first.observe(0)
            gate.await_run()
            for stream, observation in zip(streams, observations, strict=True):
                stream.observe(0, observation)
                stream.sync()
            gate.open()
            return [stream.receive() for stream in streams], gate.sizes[1:]

    return ask


def assert_as_alone(answer, observation):
    alone = load(**SETTINGS).infer(observation)["actions"]
    np.testing.assert_allclose(answer["actions"], alone, atol=1e-4)


def test_each_keeps_its_prompt_noise_frames_and_committed_actions(together, url):
    cold, committed = {"previous_actions": []}, {"committed_actions": np.ones((6, 7)), "inference_delay": 2}
    observations = [
        observe(1),
        observe(2) | {"prompt": "fold the towel and " * 4},
        observe(3) | committed | cold,
        observe(4) | {TOP: np.full((100, 80, 3), 0.25)},
    ]
    before = scrape(url)["qi_batch_size_sum",]
    answers, sizes = together(observations)
    assert sizes == [4]
    assert scrape(url)["qi_batch_size_sum",] == before + 5
    for answer, observation in zip(answers, observations, strict=True):
        assert_as_alone(answer, observation)


def test_warm_starts_run_apart_from_cold_ones(together):
    warm = {"previous_actions": np.ones((6, 7))}
    observations = [observe(1), observe(2) | warm, observe(3), observe(4) | warm]
    answers, sizes = together(observations)
    assert sizes == [2, 2]
    for answer, observation in zip(answers, observations, strict=True):
        assert_as_alone(answer, observation)


def test_a_nan_stays_in_its_own_row_and_call(together):
    observations = [observe(seed) for seed in range(4)]
    wild = observe() | {"seed": None, "noise": np.full(load().metadata["noise_shape"], 3e38)}
    wild |= {"committed_actions": np.full((6, 7), -3e38), "inference_delay": 2, "previous_actions": []}
    answers, sizes = together([observations[0], wild, *observations[2:]])
    assert (answers[1]["cause"], sizes) == ("invalid_output", [4])
    for index in (0, 2, 3):
        assert_as_alone(answers[index], observations[index])
    assert_as_alone(together(observations)[0][1], observations[1])


@pytest.mark.parametrize(
    ("error", "cause"), [(Undecodable("short"), "invalid_output"), (KeyError(), "internal")]
)
def test_an_output_that_does_not_decode_fails_no_other(together, policy, monkeypatch, error, cause):
    def picky(processor, output, observation):
        if observation.prompt == "fail":
            raise error
        return decode(processor, output, observation)

    decode = type(policy.model.processor).decode
    monkeypatch.setattr(type(policy.model.processor), "decode", picky)
    (bad, good), sizes = together([observe(1) | {"prompt": "fail"}, observe(2)])
    assert (bad["cause"], sizes) == (cause, [2])
    assert_as_alone(good, observe(2))


def test_more_large_frames_than_large_slots_take_turns(url, policy):
    def ask(observation):
        with connect(url) as client:
            return client.infer(observation)

    frames = [(1440, 1920), (48, 64)] * 5
    observations = [
        sample_observation(policy.metadata["inputs"], seed, frame=frame) | {"seed": seed}
        for seed, frame in enumerate(frames)
    ]
    with ThreadPoolExecutor(len(frames)) as robots:
        for answer, observation in zip(list(robots.map(ask, observations)), observations, strict=True):
            assert_as_alone(answer, observation)
