"""The DiT cache, in every flow model."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from qi_kernels.ops import Ops, Stream
from qi_models.errors import LoadError
from qi_models.interface import Options
from qi_models.outputs import relative_error
from qi_models.registry import open_model
from qi_models.sampler import Euler, StepCache
from qi_server import Policy
from qi_server.bench.floors import count_work
from qi_server.cli import app
from qi_server.samples import sample_observation
from qi_server.verify import encode


def test_a_reused_step_adds_what_the_blocks_added_last():
    ops, ran = Ops(torch.device("cpu"), torch.float32), []
    cache = StepCache(ops, Euler(5, (1, 2), reused=(1, 2, 4)))

    def blocks(stream):
        ran.append(stream)
        return Stream(3 * stream.values, stream.scaled)

    inputs = [torch.full((1, 1, 2), 1.0 + step) for step in range(5)]
    outputs = [cache.run(step, Stream(x, x), blocks, torch.ones(2)) for step, x in enumerate(inputs)]
    assert [stream.values[0, 0, 0] for stream in outputs] == [3, 2 + 2, 3 + 2, 12, 5 + 8]
    assert len(ran) == 2


@pytest.mark.parametrize("family", ["pi05", "pi0", "fastwam"])
def test_it_skips_four_steps_stays_near_and_keeps_nothing_between_calls(family):
    exact, cached = (Policy.load(f"random:{family}-tiny", device="cpu", dit_cache=on) for on in (False, True))
    assert [policy.metadata["reused_steps"] for policy in (exact, cached)] == [[], [1, 3, 5, 7]]
    first, other = (sample_observation(exact.metadata["inputs"], seed) | {"seed": seed} for seed in (0, 1))
    actions, _, again = (cached.infer(observation)["actions"] for observation in (first, other, first))
    np.testing.assert_array_equal(actions, again)
    assert 1e-4 < relative_error(actions, exact.infer(first)["actions"]) < 0.2

    variant = encode(exact, [first])[0].variant
    work = [
        len(count_work(policy.model, variant, policy.backend.ops)["action"]) for policy in (cached, exact)
    ]
    assert 0.6 < work[0] / work[1] < 0.7


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dit_cache": True, "steps": 5}, "for 10 steps, not 5"),
        ({"dit_cache": [0]}, "step 0"),
        ({"dit_cache": [3, 10]}, "step 10"),
    ],
)
def test_a_schedule_that_cannot_run_is_refused(settings, cause):
    with pytest.raises(LoadError, match=cause):
        open_model("random:pi05-tiny", Options(**settings))


def test_verify_reports_its_cost_and_does_not_judge_it():
    result = CliRunner().invoke(
        app, ["verify", "random:fastwam-tiny", "--dit-cache", "--device", "cpu", "--json"]
    )
    assert result.exit_code == 0, result.output
    own, cost = json.loads(result.stdout)["checks"]
    assert "Reusing steps [1, 3, 5, 7]" in cost["title"]
    assert max(j["error"] for j in own["joints"]) < 1e-5 < min(j["error"] for j in cost["joints"])
    assert {joint["limit"] for joint in cost["joints"]} == {None}
