"""Calls that run together get what each would get alone, in every family."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from qi_kernels.device import Gpu
from qi_kernels.tuned import TunedOps
from qi_models.errors import LoadError
from qi_models.outputs import relative_error
from qi_models.pi.network import PiNetwork
from qi_models.registry import families
from qi_models.sampler import Prefix
from qi_server import Policy
from qi_server.engine import Engine
from qi_server.samples import sample_observation
from qi_server.verify import plain_engine, run_calls
from tests.server.live import load

FAMILIES = families()
WORDS = (1, 30, 8, 2)


def differing(policy, count):
    """Calls with their own frames, prompt, state and noise. Every third continues a chunk."""
    processor, calls = policy.model.comparable.processor, []
    for seed in range(count):
        prompt, frame = "lift " * WORDS[seed % len(WORDS)], (48 + seed, 64 + seed)
        message = sample_observation(policy.metadata["inputs"], seed, prompt, frame) | {"seed": seed}
        actions = policy.infer(message)["actions"]
        call = processor.encode(observation := policy.reader.read(message))
        if policy.model.continues and seed % 3 == 1:
            prefix = processor.encode_prefix(Prefix(actions[::-1][:4], 2, "exp", 5.0), observation)
            call = call._replace(arrays={**call.arrays, **prefix})
        calls.append(call)
    return calls


def together(engine, calls):
    assert len({call.variant[:-1] for call in calls}) == 1
    with engine.backend.active():
        engine.upload(*calls)
        return engine.run_batch(max(call.variant for call in calls))


def build(policy, backend, batch):
    with backend.active():
        network = policy.model.build(backend.ops, batch=batch)
        return Engine(network, backend, len(policy.model.processor.signature.cameras), max_batch=batch)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_gets_what_it_would_alone_whatever_runs_beside_it(family):
    policy = load(family)
    calls, engine = differing(policy, 3), build(policy, policy.backend, 3)
    alone = run_calls(policy.engine, calls)
    assert engine.batch_sizes == [1, 2, 3]
    assert np.abs(alone[0] - alone[1]).max() > 0.01
    np.testing.assert_allclose(together(engine, calls), alone, rtol=0, atol=1e-4)

    floats = {name: np.nan * array for name, array in calls[0].arrays.items() if array.dtype.kind == "f"}
    spoilt = calls[0]._replace(arrays={**calls[0].arrays, **floats})
    np.testing.assert_allclose(together(engine, [spoilt, calls[2]])[1], alone[2], rtol=0, atol=1e-4)
    np.testing.assert_allclose(run_calls(engine, calls[:1]), alone[:1], rtol=0, atol=1e-4)


def test_the_start_up_check_finds_a_fault_that_only_a_batch_has(monkeypatch, tmp_path):
    run_batch = Engine.run_batch

    def faulty(engine, variant):
        outputs = run_batch(engine, variant)
        outputs[2:] += 1
        return outputs

    monkeypatch.setattr(Engine, "run_batch", faulty)
    settings = {"device": "cpu", "precision": "bf16", "steps": 1, "cache_dir": tmp_path}
    Policy.load("random:pi05-tiny", max_batch=2, **settings)
    with pytest.raises(LoadError, match="the self-check failed"):
        Policy.load("random:pi05-tiny", max_batch=3, **settings)


def test_a_network_that_knows_no_batches_does_not_start_with_them(monkeypatch):
    stages = PiNetwork.stages
    monkeypatch.setattr(PiNetwork, "stages", lambda *given: stages(*given) | {"first": lambda out: out[:1]})
    with pytest.raises(LoadError, match="gave 1 results for 2 calls"):
        Policy.load("random:pi05-tiny", device="cpu", steps=1, max_batch=2)


def test_only_a_large_slot_takes_frames_that_fit_no_lane():
    policy = load()
    engine, inputs = build(policy, policy.backend, 2), policy.metadata["inputs"]
    usual, large = (
        policy.model.processor.encode(policy.reader.read(sample_observation(inputs, 0, frame=frame)))
        for frame in ((720, 1280), (1080, 1920))
    )
    assert [(slot.holds(usual), slot.holds(large)) for slot in engine.slots] == [(True, True), (True, False)]
    for call in (usual, large):
        np.testing.assert_array_equal(run_calls(engine, [call]), run_calls(policy.engine, [call]))
        assert engine.slots[0].fits_lane == (call is usual)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_orins_kernels_keep_the_calls_of_a_batch_apart(family):
    """Without its mark this also runs in Triton's interpreter."""
    policy = Policy.load(f"random:{family}-tiny", precision="fp32", self_check=False, tuning_seconds=0)
    ops = TunedOps(policy.backend.ops.device, torch.float32, Gpu("Orin", 87, 16, 163 * 1024))
    calls, engine = differing(policy, 2), build(policy, replace(policy.backend, ops=ops), 2)
    expected = run_calls(plain_engine(policy, torch.float32), calls)
    assert 0 < relative_error(together(engine, calls), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_at_full_size_a_batch_is_as_near_to_fp32_as_a_lone_call(family, tmp_path):
    preset = next(iter(FAMILIES[family].shapes.values())).preset
    policy = Policy.load(f"random:{family}", preset=preset, max_batch=4, tuning_seconds=0, cache_dir=tmp_path)
    calls = differing(policy, 4)
    exact = run_calls(plain_engine(policy, torch.float32), calls)
    alone = relative_error(run_calls(policy.engine, calls), exact)
    assert 0 < relative_error(together(policy.engine, calls), exact) <= 1.5 * alone
