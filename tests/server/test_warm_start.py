"""The two shortcuts of every flow model: fewer steps, and starting from the last chunk."""

import numpy as np
import pytest
import torch

from qi_kernels.ops import Ops
from qi_models.errors import LoadError, RequestError
from qi_models.outputs import relative_error
from qi_models.sampler import WARM, Euler, Prefix
from qi_server import Policy
from qi_server.engine import Engine, Warm
from qi_server.samples import sample_observation
from qi_server.verify import encode, plain_engine
from tests.server.live import load, observe, raw_stream, scrape, serve, stock_client
from tests.server.test_chunking import TAIL, trained_for_clamping

FAMILIES = ["pi05", "pi0", "fastwam", "smolvla", "groot"]


def warm(family="pi05", preset=None):
    return load(family, preset, steps=1, warm_start=4)


def actions(policy, observation, **fields):
    return policy.infer(observation | fields)["actions"]


def integrate(sampler, arrays, velocity):
    inputs = {name: torch.tensor(array).float() for name, array in arrays.items()} | {WARM: None}
    inputs["noise"] = inputs["noise"][None]
    ops = Ops(torch.device("cpu"), torch.float32)
    return sampler.sample(ops, lambda x, _, moment: velocity(x, sampler.times[moment]), inputs)[0].numpy()


@pytest.mark.parametrize(("steps", "shift"), [(1, 1), (1, 5), (4, 1), (4, 5)])
def test_the_steps_go_from_an_even_mix_at_half_time_to_the_end(steps, shift):
    guess, noise = np.random.default_rng(0).normal(size=(2, 6, 3))
    sampler, seen = Euler(steps, (6, 3), shift=shift), []

    def toward_one(x, time):
        seen.append((x[0].numpy(), time))
        return (x - 1) / time

    arrays = sampler.continuing(Prefix(guess, 0, "linear", 10, noise, guessed=6))
    np.testing.assert_allclose(integrate(sampler, arrays, toward_one), 1, atol=1e-5)
    np.testing.assert_allclose(seen[0][0], (guess + noise) / 2, atol=1e-6)
    assert (seen[0][1], len(seen)) == (pytest.approx(0.5), steps)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_warm_step_is_the_networks_own_step_at_that_time(family):
    """Of two even steps the second is at half time, so a start from where the first ends must end alike."""
    options = {"shift": 1} if family == "fastwam" else {}
    two, one = load(family, steps=2, **options), load(family, steps=1, warm_start=4, **options)
    observation = sample_observation(one.metadata["inputs"], 0) | {"seed": 0}
    (call,), (warm_call,) = encode(two, [observation]), encode(one, [observation])
    assert (two.metadata["steps"], one.metadata["steps"], len(call.arrays["strides"])) == (2, 1, 2)

    def run(policy, call, variant, **arrays):
        policy.engine.upload(call._replace(arrays=call.arrays | arrays))
        return policy.engine.run(variant)

    strides = call.arrays["strides"]
    halfway = run(two, call, call.variant, strides=np.stack([strides[0], 0 * strides[1]]))
    ended = run(one, warm_call, Warm(call.variant), noise=halfway, strides=strides[1])
    np.testing.assert_allclose(ended, run(two, call, call.variant), atol=1e-4)
    assert np.abs(ended - run(one, warm_call, call.variant, noise=halfway, strides=strides[1])).max() > 1e-2


def test_a_connection_starts_cold_and_then_from_its_own_last_chunk():
    policy, other_task = warm(), observe(3) | {"prompt": "wave"}
    with serve(policy) as url, stock_client(url) as client, stock_client(url) as other:
        assert client.get_server_metadata()["warm_start"] == 4
        first = actions(client, observe(1))
        np.testing.assert_array_equal(actions(other, observe(2)), actions(load(steps=1), observe(2)))
        second = actions(client, observe(2))
        np.testing.assert_array_equal(second, actions(policy, observe(2), previous_actions=first[4:]))
        assert np.abs(second - actions(policy, observe(2))).max() > 0.1
        for cold in (observe(3) | {"previous_actions": []}, other_task):
            np.testing.assert_array_equal(actions(client, cold), actions(load(steps=1), cold))
        assert scrape(url)["qi_warm_chunks_total",] == 1


def test_a_tick_says_what_is_left_and_a_reset_clears_it():
    policy, observation = warm(), observe() | {"inference_delay": 1}
    with serve(policy) as url, raw_stream(url) as stream:
        first = stream.ask(0, observation, tick=0)["actions"]
        expected = actions(policy, observation, committed_actions=first[2:], previous_actions=first[2:])
        np.testing.assert_array_equal(stream.ask(1, observation, tick=2)["actions"], expected)
        stream.send("reset")
        stream.receive()
        np.testing.assert_array_equal(stream.ask(2, observation)["actions"], first)


def test_a_relative_guess_is_anchored_to_the_new_state_and_its_last_row_fills_the_horizon():
    policy = warm("pi0", "libero")
    observation = sample_observation(policy.metadata["inputs"], 0) | {"observation/state": np.full(8, 1.2)}
    fields = {"previous_actions": [[1.3] * 7, [1.6] * 7], "noise": np.ones((50, 32))}
    policy.infer(observation | fields)
    expected = np.zeros((50, 32))
    expected[:, :7] = [[0.1] * 6 + [1.3]] + [[0.4] * 6 + [1.6]] * 49
    np.testing.assert_allclose(policy.engine.inputs["noise"][0], (1 + expected) / 2, atol=1e-5)


def test_committed_actions_still_hold():
    fields = {"committed_actions": TAIL, "inference_delay": 3}
    clamping = trained_for_clamping(steps=2, warm_start=4, device="cpu")
    np.testing.assert_allclose(actions(clamping, observe(), **fields)[:3], TAIL[:3], atol=1e-5)
    np.testing.assert_allclose(
        actions(clamping, observe(), previous_actions=TAIL),
        actions(load(steps=2, warm_start=4), observe(), previous_actions=TAIL),
        atol=1e-5,
    )
    held, free = actions(warm(), observe(), **fields), actions(warm(), observe(), previous_actions=TAIL)
    assert np.abs(held[:3] - TAIL[:3]).mean() < 0.1 * np.abs(free[:3] - TAIL[:3]).mean()


def test_it_is_off_unless_asked_for():
    assert load().metadata["warm_start"] is None
    np.testing.assert_array_equal(
        actions(load(), observe(), previous_actions=TAIL), actions(load(), observe())
    )


def test_refusals(monkeypatch):
    with pytest.raises(RequestError, match="previous_actions: got NaN"):
        actions(warm(), observe(), previous_actions=TAIL * np.nan)
    with pytest.raises(LoadError, match="10 actions leave nothing of a chunk of 10"):
        Policy.load("random:pi05-tiny", device="cpu", warm_start=10)
    run = Engine.run
    monkeypatch.setattr(
        Engine, "run", lambda engine, variant: run(engine, getattr(variant, "variant", variant))
    )
    with pytest.raises(LoadError, match="has no such steps"):
        Policy.load("random:pi05-tiny", device="cpu", steps=1, warm_start=4)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_warm_graphs_are_captured_before_ready(family, monkeypatch):
    served = Policy.load(f"random:{family}-tiny", device="cuda", steps=1, warm_start=4, tuning_seconds=0)
    observation = sample_observation(served.metadata["inputs"], 0) | {"seed": 0}
    graphs, allocations = dict(served.engine.graphs), torch.cuda.memory_stats()["allocation.all.allocated"]
    cold = actions(served, observation)
    replayed = actions(served, observation, previous_actions=cold[4:])
    assert served.engine.graphs == graphs
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations

    plain = plain_engine(served, torch.float32)
    with served.prepare(observation | {"previous_actions": cold[4:]}) as request:
        request.slot = plain.slots[0]
        request.slot.write(served.model.processor.encode(request.observation))
        monkeypatch.setattr(served, "engine", plain)
        expected = served.run(request).actions
    kept = [joint for joint in range(cold.shape[1]) if joint not in served.reader.signature.switches]
    assert relative_error(replayed[:, kept], expected[:, kept]) < 0.05
    assert relative_error(cold[:, kept], expected[:, kept]) > 0.1
