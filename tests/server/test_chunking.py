"""A new chunk continues the committed actions. tests/reference compares the numbers with LeRobot's."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qi_kernels.device import Gpu
from qi_kernels.tuned import TunedOps
from qi_models import pi
from qi_models.errors import RequestError
from qi_models.outputs import relative_error
from qi_models.sampler import Prefix
from qi_server import Policy
from qi_server.engine import Engine
from qi_server.samples import sample_observation
from qi_server.verify import plain_engine, run_calls
from tests.server.live import TOP, load, observe, scrape, serve, stock_client
from tests.server.test_observation import nearly_right
from tests.server.test_wire import messages

TAIL = np.random.default_rng(0).uniform(-1, 1, (8, 7))


def continued(policy, observation, tail=TAIL, delay=3, **fields):
    return policy.infer(observation | {"committed_actions": tail, "inference_delay": delay} | fields)[
        "actions"
    ]


def continued_on(engine, policy, observation, tail=TAIL, delay=3):
    """What `continued` gives on another engine, for a policy without limits."""
    message = observation | {"committed_actions": tail, "inference_delay": delay}
    processor, checked = policy.model.processor, policy.reader.read(message)
    call, prefix = processor.encode(checked), policy.motions.read(message).prefix
    if prefix:
        call = call._replace(arrays=call.arrays | processor.encode_prefix(prefix, checked))
    return processor.decode(run_calls(engine, [call])[0], checked)


def trained_for_clamping(**settings):
    """A random pi0.5 that reads up to four clean rows."""
    plain = pi.random_processor
    with patch.object(pi, "random_processor", lambda *given: replace(plain(*given), trained_delay=4)):
        return Policy.load("random:pi05-tiny", **settings)


@pytest.mark.parametrize("steps", [1, 2, 5, 10, 20])
@pytest.mark.parametrize("family", ["pi05", "pi0"])
def test_the_first_rows_follow_the_committed_ones_at_any_number_of_steps(family, steps):
    policy = load(family, steps=steps)
    free, held = policy.infer(observe())["actions"], continued(policy, observe())
    assert np.abs(held[:3] - TAIL[:3]).mean() < 0.1 * np.abs(free[:3] - TAIL[:3]).mean()
    np.testing.assert_array_equal(policy.infer(observe())["actions"], free)


def test_the_stock_client_can_ask_for_it():
    with serve() as url, stock_client(url) as client:
        np.testing.assert_array_equal(
            continued(client, observe()), continued(load(), observe(), TAIL.tolist())
        )
        np.testing.assert_array_equal(continued(client, observe(), []), client.infer(observe())["actions"])
        assert scrape(url)["qi_guided_chunks_total",] == 1


def test_a_relative_action_is_anchored_to_the_new_state():
    """+0.3 was planned from 1.0, and the state is now 1.2."""
    policy = load("pi0", "libero")
    observation = sample_observation(policy.metadata["inputs"], 0) | {"observation/state": np.full(8, 1.2)}
    prefix = Prefix(np.full((4, 7), 1.3), 4, "linear", 10)
    arrays = policy.model.processor.encode_prefix(prefix, policy.reader.read(observation))
    np.testing.assert_allclose(arrays["committed"][0, 0, :7], [0.1] * 6 + [1.3], atol=1e-6)
    np.testing.assert_allclose(continued(policy, observation, prefix.actions, 4)[:4], 1.3, atol=0.05)


@pytest.mark.parametrize("preset", [None, "droid", "aloha", "unitree_g1"])
def test_clamped_rows_come_back_as_they_were_sent(preset):
    policy = trained_for_clamping(preset=preset, device="cpu")
    assert (policy.metadata["chunking"], policy.metadata["max_delay"]) == ("clamping", 4)
    before, now = (sample_observation(policy.metadata["inputs"], seed) | {"seed": seed} for seed in (1, 2))
    tail, free = policy.infer(before)["actions"][2:], policy.infer(now)["actions"]
    np.testing.assert_allclose(free, load("pi05", preset).infer(now)["actions"], atol=1e-5)
    held = continued(policy, now, tail)
    np.testing.assert_allclose(held[:3], tail[:3], atol=1e-5)
    assert np.abs(held[3:] - free[3:]).max() > 1e-3
    with pytest.raises(RequestError, match="it is 5 ticks and the model was trained for 4"):
        continued(policy, now, tail, 5)


def test_the_tuned_kernels_clamp_as_plain_torch_does():
    """In Triton's interpreter where there is no GPU."""
    policy = trained_for_clamping(steps=2, precision="fp32", tuning_seconds=0)
    if policy.backend.gpu:
        tuned, plain = policy.engine, plain_engine(policy, torch.float32)
        expected = continued_on(plain, policy, observe())
    else:
        ops = TunedOps(torch.device("cpu"), torch.float32, Gpu("Orin", 87, 16, 163 * 1024))
        tuned, expected = Engine(policy.model.build(ops), policy.backend, 2), continued(policy, observe())
    np.testing.assert_allclose(continued_on(tuned, policy, observe()), expected, atol=1e-4)


def test_a_delay_longer_than_the_horizon_is_reported():
    with serve() as url, stock_client(url) as client:
        for delay in (10, 24):
            with pytest.raises(
                RuntimeError, match=f"{delay} ticks .* 10 actions, so real-time chunking cannot"
            ):
                continued(client, observe(), delay=delay)
        assert scrape(url)["qi_errors_total", "delay_too_long"] == 2


def test_by_default_a_long_delay_is_held_to_its_end():
    policy = load("pi05", "aloha")
    observation, tail = sample_observation(policy.metadata["inputs"], 0), np.full((30, 14), 0.5)
    np.testing.assert_allclose(continued(policy, observation, tail, 20)[:20], 0.5, atol=0.05)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"inference_delay": None}, "inference_delay: got nothing"),
        ({"inference_delay": 1.5}, "inference_delay: got 1.5"),
        ({"execution_horizon": -1}, "execution_horizon: got -1"),
        ({"committed_actions": np.zeros((11, 7))}, "at most 10 rows of 7"),
        ({"committed_actions": np.zeros((3, 32))}, r"expected numbers of shape \[3, 7\]"),
        ({"committed_actions": np.full((3, 7), np.nan)}, "committed_actions: got NaN"),
        ({"last_action": np.zeros(8)}, "last_action: got float64 of shape"),
        ({"prev_chunk_left_over": TAIL}, "send committed_actions instead"),
    ],
)
def test_refused(fields, reason):
    with pytest.raises(RequestError, match=reason):
        continued(load(), observe(), **fields)


@given(
    st.sampled_from(["committed_actions", "inference_delay", "execution_horizon", "last_action"]),
    messages | nearly_right,
)
def test_any_value_is_read_or_refused(key, value):
    try:
        prefix = load().motions.read({"committed_actions": TAIL, "inference_delay": 3} | {key: value}).prefix
    except RequestError as error:
        assert key in str(error)
        return
    assert prefix is None or len(prefix.weights()) == len(prefix.actions) >= prefix.delay


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["pi05", "pi0", "clamping"])
def test_one_graph_serves_every_delay_and_tail(model):
    opened = trained_for_clamping if model == "clamping" else partial(Policy.load, f"random:{model}-tiny")
    served = opened(device="cuda", tuning_seconds=0)
    cases = [(TAIL[:rows], delay) for rows, delay in ((8, 3), (2, 4), (5, 0), (0, 1), (8, 1))]
    graphs, allocations = dict(served.engine.graphs), torch.cuda.memory_stats()["allocation.all.allocated"]
    replies = np.array([continued(served, observe(), *case) for case in cases])
    assert served.engine.graphs == graphs
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations

    plain = plain_engine(served, torch.float32)
    expected = np.array([continued_on(plain, served, observe(), *case) for case in cases])
    assert relative_error(replies, expected) < 0.05
    assert relative_error(replies[0], expected[3]) > 0.3


@pytest.mark.gpu
def test_frames_sent_ahead_give_the_same_actions():
    served = Policy.load("random:pi05-tiny", device="cuda", tuning_seconds=0)
    observations = [observe(seed) | {"committed_actions": TAIL, "inference_delay": seed} for seed in range(4)]
    expected = [served.infer(observation)["actions"] for observation in observations]
    too_large = observe() | {TOP: np.tile(observe()[TOP], (45, 60, 1))}
    observations.append(too_large)
    expected.append(served.infer(too_large)["actions"])
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    for first in range(4):
        with served.prepare(observations[first]) as running, served.prepare(observations[first + 1]) as ahead:
            ahead.slot.send_ahead()
            np.testing.assert_array_equal(served.run(running).actions, expected[first])
            np.testing.assert_array_equal(served.run(ahead).actions, expected[first + 1])
    with serve(served) as url, ThreadPoolExecutor(4) as robots:

        def drive(observation):
            with stock_client(url) as client:
                return [client.infer(observation)["actions"] for _ in range(50)]

        for replies, actions in zip(robots.map(drive, observations[:4]), expected[:4], strict=True):
            np.testing.assert_array_equal(replies, [actions] * 50)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
