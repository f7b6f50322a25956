"""The network on other operations than the plain ones: Triton's, and those that hold no data."""

import numpy as np
import pytest
import torch

from qi_kernels.device import Gpu
from qi_kernels.ops import Ops
from qi_kernels.tuned import TunedOps
from qi_models.fastwam.network import Variant
from qi_models.interface import Options
from qi_models.outputs import relative_error
from qi_models.registry import open_model
from qi_server import Policy
from qi_server.backend import Backend
from qi_server.bench.floors import count_work
from qi_server.engine import Engine
from qi_server.frames import FramePredictor
from qi_server.samples import sample_observation
from qi_server.verify import encode, plain_engine, run_calls

TINY, META = "random:fastwam-tiny", torch.device("meta")
ORIN = Gpu("Orin", 87, 16, 163 * 1024)


def observe(policy, seed, words=3):
    return sample_observation(policy.metadata["inputs"], seed, "go " * words, (48, 80)) | {"seed": seed}


@pytest.mark.parametrize(
    ("variant", "dtype", "limit"), [("joint", torch.float16, 5e-3), ("base", torch.float32, 1e-5)]
)
def test_the_tuned_operations_agree_with_the_plain_ones(variant, dtype, limit):
    """In Triton's interpreter, unless there is a GPU."""
    policy = Policy.load(TINY, precision="fp32", steps=2, dit_cache=[1], variant=variant, tuning_seconds=0)
    calls, served = encode(policy, [observe(policy, 0)]), policy.backend
    ops = TunedOps(served.ops.device, dtype, served.gpu or ORIN)
    backend = Backend(ops, "", served.gpu, served.stream)
    with backend.active():
        engine = Engine(policy.model.build(ops), backend, max_frames=2)
    expected = run_calls(plain_engine(policy, torch.float32), calls)
    assert relative_error(run_calls(engine, calls), expected) < limit
    assert {"attention", "counted", "partial"} <= {site.kind for site in ops.visited}


class Blind(Ops):
    """Its tensors hold nothing, so a read on the host or a shape that depends on data raises an error."""

    def __init__(self):
        super().__init__(META, torch.bfloat16)
        self.products = set()

    def patchify(self, frames, count, canvas):
        return frames.new_empty(count, canvas.patches, canvas.patch_width, dtype=self.dtype)

    def linear(self, x, weight, activation="none"):
        out = super().linear(x, weight, activation)
        self.products.add((out.shape, weight.matrix.shape, activation))
        return out

    def norm(self, values, *arguments):
        self.products.add(values.shape)
        return super().norm(values, *arguments)


@pytest.mark.parametrize("variant", ["base", "joint", "idm"])
def test_nothing_is_read_on_the_host_and_the_brief_stages_meet_every_product(variant):
    """A graph can hold no such read, and a kernel that tuning has not met would compile during capture."""
    options = Options(variant=variant, steps=3, dit_cache=[2], predict_frames=variant == "idm")
    ops, met = Blind(), []
    network = open_model(TINY, options).build(ops)
    inputs = {
        name: torch.empty(shape, dtype=kind, device=META) for name, (shape, kind) in network.buffers.items()
    }
    for brief in (True, False):
        value = frames = torch.empty(0, device=META)
        for stage in network.stages(inputs, Variant(48), brief).values():
            value = stage(value)
        met.append(set(ops.products))
    assert value.shape == (1, 32, 7) and met[0] == met[1]
    if options.predict_frames:
        assert [*network.predict_frames(inputs, frames)][-1].shape == (9, 64, 128, 3)


def test_at_full_size_the_savings_leave_these_bytes_to_read():
    model = open_model("random:fastwam", Options(preset="libero", steps=1))
    work = count_work(model, Variant(48), Ops(META, torch.bfloat16))
    read = {stage: sum(part.bytes for part in parts) for stage, parts in work.items()}
    # Of 0.3, 10.0 and 2.04 GB. Each is read once, and little stays in memory that is not read.
    assert read == pytest.approx({"vision": 0.11e9, "video": 9.6e9, "action": 2.08e9}, rel=0.02)
    assert 2 * model.parameters == pytest.approx(sum(read.values()), rel=0.02)


def test_bf16_is_near_fp32():
    policy = Policy.load(TINY, device="cpu", precision="bf16")
    calls = encode(policy, [observe(policy, 0)])
    assert (
        relative_error(run_calls(policy.engine, calls), run_calls(plain_engine(policy, torch.float32), calls))
        < 0.02
    )


def test_calls_between_the_slices_of_a_prediction_change_neither():
    policy = Policy.load(TINY, variant="joint", steps=2, predict_frames=True, tuning_seconds=0)
    mine, theirs = observe(policy, 0), observe(policy, 1, words=40)
    frames, actions = policy.predict_frames(mine), policy.infer(theirs)["actions"]
    policy.predict_frames(theirs)
    assert isinstance(policy.frames, FramePredictor)
    with policy.frames.predicting(encode(policy, [mine])[0]) as slices:
        for work in slices:
            work()
            np.testing.assert_array_equal(policy.infer(theirs)["actions"], actions)
        np.testing.assert_array_equal(policy.frames.result(), frames)
    assert len(slices) > 10


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{}, {"variant": "joint"}, {"variant": "idm"}, {"dit_cache": True}])
def test_the_graphs_equal_eager_on_changing_inputs(settings):
    policy = Policy.load(TINY, tuning_seconds=0, **settings)
    calls = encode(policy, [observe(policy, seed, words) for seed, words in enumerate((3, 40, 100, 5))])
    assert {call.variant for call in calls} == {variant for variant, _ in policy.engine.graphs}
    replayed = run_calls(policy.engine, calls)
    policy.engine.graphs = {}
    np.testing.assert_array_equal(replayed, run_calls(policy.engine, calls))


@pytest.mark.gpu
def test_predicted_frames_from_graphs_are_those_of_eager():
    policy = Policy.load(TINY, tuning_seconds=0, predict_frames=True)
    replayed = policy.predict_frames(observe(policy, 0))
    policy.frames._graphs = []
    np.testing.assert_array_equal(replayed, policy.predict_frames(observe(policy, 0)))


@pytest.mark.gpu
def test_at_full_size_tuned_bf16_is_about_as_near_to_fp32_as_plain_bf16():
    policy = Policy.load("random:fastwam", preset="libero", tuning_seconds=0, self_check=False)
    calls = encode(policy, [observe(policy, seed) for seed in range(2)])
    exact, plain = (
        run_calls(plain_engine(policy, dtype), calls) for dtype in (torch.float32, torch.bfloat16)
    )
    assert relative_error(run_calls(policy.engine, calls), exact) <= 1.5 * relative_error(plain, exact)
