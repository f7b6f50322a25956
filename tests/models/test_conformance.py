"""What every registered family must do. For one family: pytest tests/models/test_conformance.py -k NAME

A family's recordings are the folders in `recordings/` that have its name between hyphens.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch

from qi_kernels.device import Gpu
from qi_kernels.tuned import TunedOps
from qi_models.errors import LoadError
from qi_models.interface import Options
from qi_models.outputs import relative_error
from qi_models.registry import families, open_model
from qi_server import Policy
from qi_server.bench.floors import count_work
from qi_server.bench.run import measure_error
from qi_server.checks.kernels import act
from qi_server.checks.report import Plan, run_checks
from qi_server.description import as_text, describe_model
from qi_server.engine import Engine
from qi_server.observation import ObservationReader
from qi_server.samples import sample_observation
from qi_server.settings import Settings
from qi_server.verify import encode, plain_engine, run_calls
from scripts import fastwam_recordings
from scripts.recordings import COMMITTED, TOLERANCE, draw_observation, read_cases
from tests.models.checks import assert_refused
from tests.models.fastwam.conftest import Recorded, parts  # noqa: F401
from tests.server.live import load, raw_stream, serve, stock_client

FAMILIES = families()
FOLDERS = {path.parent.name: path.parent for path in sorted(COMMITTED.glob("*/cases.jsonl"))} | {
    f"fastwam-{path.parent.name}": path.parent
    for path in sorted(fastwam_recordings.COMMITTED.glob("*/cases.jsonl"))
}
RECORDINGS = {family: [name for name in FOLDERS if family in name.split("-")] for family in FAMILIES}
ANSWERING = [name for name in FOLDERS if "openpi-jax-pi0_fast" not in name]
"""The other one writes a chunk only when it is fed one: see test_pi0_fast.py."""

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture
def recording(checkpoint, request, tmp_path):
    def restore(name):
        if not name.startswith("fastwam-"):
            return checkpoint(name)
        frozen = request.getfixturevalue("parts")
        folder = fastwam_recordings.restore(FOLDERS[name], tmp_path / name, frozen)
        return Recorded(FOLDERS[name].name, folder, frozen.with_name("prompt-cache"))

    return restore


def varied(policy):
    """Frames of several sizes, and prompts that need several graphs."""
    frames = [(224, 224), (480, 640), (720, 1280), (60, 100)]
    return [
        sample_observation(policy.metadata["inputs"], seed, "lift it " * (1 + 7 * seed), frame)
        | {"seed": seed}
        for seed, frame in enumerate(frames)
    ]


def learned(policy):
    """Calls for `varied`, once the policy knows their prompts."""
    observations = varied(policy)
    for observation in observations:
        policy.infer(observation)
    return encode(policy, observations)


# Layer 2: against the training stack's recordings.


@each_family
def test_it_has_a_recording_of_its_reference(family):
    assert RECORDINGS[family]


@pytest.mark.parametrize("name", ANSWERING)
def test_actions_equal_the_references_whatever_came_before(recording, name):
    """If this fails, scripts/first_difference.py names the layer."""
    saved = recording(name)
    for settings, group in groupby(read_cases(FOLDERS[name]), lambda case: case.settings):
        policy, cases = saved.load(**settings), list(group)
        for case in [*cases, *cases[-2::-1]]:
            observation = draw_observation(case.outline, case.name)
            actions = policy.infer(observation)["actions"]
            if "tokens" in (arrays := encode(policy, [observation])[0].arrays):
                assert arrays["tokens"].tolist() == case.tokens
            np.testing.assert_allclose(actions, case.actions, rtol=0, atol=TOLERANCE, err_msg=case.name)


@pytest.mark.parametrize("name", FOLDERS)
def test_each_input_moves_the_output_far_more_than_the_tolerance(recording, name):
    saved = recording(name)
    policy, other = saved.load(), draw_observation(saved.case.outline, "other")
    model = policy.model.comparable
    changes = {key: {key: value} for key, value in other.items() if isinstance(value, np.ndarray)}
    for key in other.get("images", {}).keys() - {"cam_low"}:
        changes[key] = {"images": saved.observation["images"] | {key: other["images"][key]}}
    prompts = model.processor.signature.prompts or ["fold the towel"]
    changes["prompt"] = {"task" if "task" in other else "prompt": prompts[-1]}
    changes["noise"] = {"noise": np.ones(policy.metadata["noise_shape"], np.float32)}
    if "state" in other:
        changes["state"] = {"state": other["state"][::-1]}
    if not model.draws:
        del changes["noise"]
    assert len(changes) >= 4

    # Decoded under one state, which must move the network and not only the origin of relative actions.
    same = policy.reader.read(saved.observation)
    calls = encode(policy, [saved.observation | change for change in ({}, *changes.values())])
    first, *others = act(model, policy.engine, [(same, call) for call in calls])
    for key, actions in zip(changes, others, strict=True):
        assert np.abs(actions - first).max() > 50 * TOLERANCE, key


@pytest.mark.parametrize("fault", ["missing", "unexpected", "misshapen"])
@each_family
def test_loading_is_strict(recording, family, fault):
    saved = recording(RECORDINGS[family][0])
    with saved.tensors() as tensors:
        name = max(name for name, tensor in tensors.items() if name.endswith(".bias"))
        bias = tensors.pop(name)
        if fault != "missing":
            tensors[name] = bias[1:] if fault == "misshapen" else bias
        if fault == "unexpected":
            tensors[f"{name}2"] = bias.clone()
    assert_refused(saved, f"1 {fault}...bias")


# What the engine and the commands rely on, with random weights.


@pytest.mark.slow
@each_family
def test_at_full_size_it_needs_no_value_on_the_host_and_has_its_benchmarks_shape(family):
    """The meta device has no values to wait for, or to take a shape from."""
    preset, tokens = next(iter(FAMILIES[family].shapes.values()))
    model = open_model(f"random:{family}", Options(preset=preset))
    reader = ObservationReader(model.processor.signature)
    observation = reader.read(sample_observation(reader.inputs(), 0, "wait"))
    assert model.processor.count_tokens(observation.prompt, observation.state) <= tokens
    work = count_work(model, model.processor.samples(observation)[0].variant, load(family).backend.ops)
    assert all(work.values())


@each_family
def test_every_graph_is_known_before_the_first_request(family):
    policy = load(family)
    engine = policy.engine
    samples = policy.model.comparable.processor.samples(policy.reader.read(policy.sample))
    met = {call.variant for call in learned(policy)}
    assert len(met) >= min(2, len(samples)) and met <= {call.variant for call in samples}
    assert np.isfinite(run_calls(engine, samples)).all()
    value = engine.frames
    for stage in engine.network.stages(engine.inputs, samples[-1].variant, brief=True).values():
        value = stage(value)
    assert value.isfinite().all()


@each_family
def test_reading_a_layer_at_a_time_changes_nothing(family):
    policy = load(family, kernels="portable")
    calls = learned(policy)[:2]
    assert np.array_equal(
        run_calls(plain_engine(policy, torch.float32), calls), run_calls(policy.engine, calls)
    )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "int8"])
@each_family
def test_verify_passes_in_a_narrower_precision(family, precision, tmp_path, monkeypatch):
    monkeypatch.setattr("qi_kernels.ops.SMALLEST_NARROWED", 32)
    policy = Policy.load(
        f"random:{family}-tiny", device="cpu", precision=precision, cache_dir=tmp_path, self_check=False
    )
    policy.infer(policy.sample | {"prompt": "lift"})
    (result,) = run_checks(policy, Plan(prompt="lift"))
    assert result.passed and result.error.max() > 0


@each_family
def test_inspect_describes_what_is_served(family):
    facts, metadata = describe_model(f"random:{family}-tiny", Settings()), load(family).metadata
    assert all(facts[key] == metadata[key] for key in ("family", "inputs", "horizon", "action_dim"))
    assert f"{metadata['horizon']} actions of {metadata['action_dim']} values" in "".join(as_text(facts))


@each_family
def test_an_option_of_another_family_is_refused(family):
    with pytest.raises(LoadError, match=f"is not for {family}"):
        open_model(f"random:{family}-tiny", Options(embodiment="arm", action_tokenizer=COMMITTED))


@each_family
def test_clients_are_isolated(family):
    policy = load(family)
    observations = varied(policy)
    alone = [policy.infer(observation)["actions"] for observation in observations]

    def ask(url, index):
        with stock_client(url) as client:
            return [client.infer(observations[index])["actions"] for _ in range(2)]

    with serve(policy) as url, ThreadPoolExecutor(len(alone)) as clients:
        for expected, replies in zip(
            alone, clients.map(ask, [url] * len(alone), range(len(alone))), strict=True
        ):
            np.testing.assert_array_equal(replies, [expected] * 2)
    assert len({actions.tobytes() for actions in alone}) > 1


@each_family
def test_a_stream_continues_its_last_chunk_where_the_model_can(family):
    policy = load(family)
    first, second = varied(policy)[:2]
    with serve(policy) as url, raw_stream(url) as stream:
        chunks = [
            stream.ask(tick, each | {"inference_delay": 2}, tick=tick)["actions"]
            for tick, each in enumerate((first, second))
        ]
    free = policy.infer(second)["actions"]
    if policy.model.continues:
        assert np.abs(chunks[1][:2] - chunks[0][1:3]).mean() < 0.25 * np.abs(free[:2] - chunks[0][1:3]).mean()
    else:
        np.testing.assert_array_equal(chunks[1], free)


@pytest.mark.gpu
@each_family
def test_orins_kernels_give_what_the_reference_operations_do(family):
    """Without its mark this also runs in Triton's interpreter, in half a minute for each family."""
    options, gpu = {"steps": 1} if load(family).model.draws else {}, Gpu("Orin", 87, 16, 163 * 1024)
    policy = Policy.load(
        f"random:{family}-tiny", precision="fp32", self_check=False, tuning_seconds=0, **options
    )
    backend = replace(policy.backend, ops=TunedOps(policy.backend.ops.device, torch.float32, gpu))
    calls = encode(policy, [policy.sample])
    with backend.active():
        engine = Engine(policy.model.build(backend.ops), backend, len(calls[0].frames))
    expected = run_calls(plain_engine(policy, torch.float32), calls)
    assert 0 < relative_error(run_calls(engine, calls), expected) < 1e-5


# Layer 3: full size, on a GPU.


@pytest.fixture(scope="module", params=FAMILIES)
def on_gpu(request, tmp_path_factory):
    preset = next(iter(FAMILIES[request.param].shapes.values())).preset
    folder = tmp_path_factory.mktemp("cache")
    return Policy.load(f"random:{request.param}", preset=preset, tuning_seconds=0, cache_dir=folder)


@pytest.mark.gpu
def test_graphs_equal_eager_runs(on_gpu, monkeypatch):
    learned(on_gpu)
    calls = [on_gpu.model.processor.encode(on_gpu.reader.read(each)) for each in varied(on_gpu)]
    replayed = run_calls(on_gpu.engine, calls)
    assert np.array_equal(run_calls(on_gpu.engine, calls[::-1] * 5)[::-1], np.concatenate([replayed] * 5))
    monkeypatch.setattr(on_gpu.engine, "graphs", {})
    assert np.array_equal(run_calls(on_gpu.engine, calls), replayed)
    assert np.abs(replayed[0] - replayed[1]).max() > 0.1


@pytest.mark.gpu
def test_once_ready_nothing_is_launched_captured_or_allocated(on_gpu, monkeypatch):
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    monkeypatch.setattr(on_gpu.backend.ops, "launch", None)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", None)
    learned(on_gpu)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.gpu
def test_the_tuned_error_is_near_plain_torchs(on_gpu, record_property):
    errors = measure_error(on_gpu, learned(on_gpu)[:2])
    record_property("errors", errors)
    assert 0 < errors["rel_error"] <= 1.5 * errors["plain_rel_error"]
