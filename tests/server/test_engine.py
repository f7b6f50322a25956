"""Correctness layer 3: the graphs against eager runs, and the tuned path against fp32."""

import numpy as np
import pytest
import torch

from qi_models.errors import LoadError
from qi_models.weights import RandomTensors
from qi_server.bench.run import make_observations, measure_error
from qi_server.policy import Policy
from qi_server.verify import encode, run_calls

pytestmark = pytest.mark.gpu


@pytest.fixture(
    scope="module",
    params=[
        ("random:pi05", {"preset": "libero"}),
        ("random:pi05", {"preset": "aloha"}),
        ("random:pi05", {"preset": "libero", "precision": "fp16"}),
        ("random:pi05", {"preset": "libero", "kernels": "portable", "sms": 8}),
        ("random:pi05", {"preset": "libero", "sms": 8}),
        ("random:pi0", {"preset": "libero"}),
    ],
    ids=lambda case: "-".join(map(str, (case[0], *case[1].values()))),
)
def policy(request, tmp_path_factory):
    name, settings = request.param
    return Policy.load(name, **settings, tuning_seconds=0, cache_dir=tmp_path_factory.mktemp("tactics"))


def varied(policy):
    """Frames of several sizes, and prompts that need several graphs."""
    frames = [(224, 224), (480, 640), (720, 1280), (100, 60)]
    observations = [make_observations(policy, None, frame)[seed] for seed, frame in enumerate(frames)]
    return [each | {"prompt": "lift it " * (1 + 6 * seed)} for seed, each in enumerate(observations)]


def test_graphs_equal_eager_runs(policy, monkeypatch):
    calls = encode(policy, varied(policy))
    assert len({call.variant for call in calls}) > 1
    replayed = run_calls(policy.engine, calls)
    assert np.array_equal(run_calls(policy.engine, calls[::-1] * 10)[::-1], np.concatenate([replayed] * 10))
    monkeypatch.setattr(policy.engine, "graphs", {})
    assert np.array_equal(run_calls(policy.engine, calls), replayed)
    assert np.abs(replayed[0] - replayed[1]).max() > 0.1


def test_a_ready_engine_launches_and_allocates_nothing(policy, monkeypatch):
    observations, allocations = varied(policy), torch.cuda.memory_stats()["allocation.all.allocated"]
    monkeypatch.setattr(policy.backend.ops, "launch", None)
    for observation in observations:
        policy.infer(observation)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


def test_tuned_error_is_near_plain_torchs(policy, record_property):
    errors = measure_error(policy, encode(policy, varied(policy)[:2]))
    record_property("errors", errors)
    assert 0 < errors["rel_error"] <= 1.5 * errors["plain_rel_error"]


def test_fp16_is_refused_where_it_overflows(monkeypatch, tmp_path):
    read = RandomTensors.read

    def with_outliers(self, name, *rest):
        return read(self, name, *rest) * (3e4 if "embed_tokens" in name else 1)

    monkeypatch.setattr(RandomTensors, "read", with_outliers)
    Policy.load("random:pi05-tiny", precision="bf16", cache_dir=tmp_path)
    with pytest.raises(LoadError, match="fp16"):
        Policy.load("random:pi05-tiny", precision="fp16", cache_dir=tmp_path)
