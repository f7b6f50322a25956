"""New weights in place: wholly or not at all, in every family."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from qi_models.errors import LoadError
from qi_models.registry import families
from qi_models.state_dict import sources, with_state_dict
from qi_server import Policy
from qi_server.samples import sample_observation
from qi_server.settings import PolicySettings
from qi_server.updates import updater
from qi_server.updates.twins import Differs, overwrite, pair_tensors
from qi_server.verify import encode, run_calls
from tests.server.live import load, observe, raw_stream, scrape, serve, stock_client, until
from tests.server.test_supervision import daemon

EMBEDDING = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"


def updatable(family="pi05", **settings):
    return Policy.load(f"random:{family}-tiny", device="cpu", weight_updates=True, **settings)


def trained(policy, seed=0, dtype=torch.float32):
    """A state dict in which every value is a little off the loaded one."""
    source, device = next(sources(policy.model.build.tensors)), policy.backend.ops.device
    generator = torch.Generator(device).manual_seed(seed)
    tensors = ((name, source.read(name, device, dtype)) for name in source.shapes)
    return {name: t.mul_(torch.empty_like(t).uniform_(0.7, 1.3, generator=generator)) for name, t in tensors}


def started_with(policy, state_dict, **settings):
    build = replace(policy.model.build, tensors=with_state_dict(policy.model.build.tensors, state_dict))
    return Policy(replace(policy.model, build=build), PolicySettings(self_check=False, **settings))


def output(policy):
    message = sample_observation(policy.metadata["inputs"], 1, "wait", (48, 64)) | {"seed": 1}
    return run_calls(policy.engine, encode(policy, [message]))


@pytest.fixture(scope="module")
def policy():
    return updatable()


@pytest.mark.parametrize(
    ("family", "precision"), [*((name, "fp32") for name in families()), ("pi05", "int8")]
)
def test_an_updated_model_equals_one_that_started_with_those_weights(family, precision, monkeypatch):
    policy = updatable(family, precision=precision, self_check=False)
    before, state_dict, staged = output(policy), trained(policy), []

    def watched(old, new, place):
        pairs = pair_tensors(old, new, place)
        staged.extend(weakref.ref(pair.new) for pair in pairs)
        return pairs

    monkeypatch.setattr(updater, "pair_tensors", watched)
    gc.disable()  # On a GPU, what waited for the collector would hold on to the reserve.
    try:
        assert policy.update_weights(state_dict) == 1
        assert staged and not any(reference() is not None for reference in staged)
    finally:
        gc.enable()
    expected = output(started_with(policy, state_dict, device="cpu", precision=precision))
    for tensor in state_dict.values():
        tensor.zero_()  # Training goes on with them.
    assert np.abs(expected - before).max() > 0.01
    np.testing.assert_array_equal(output(policy), expected)

    assert policy.update_weights() == 2
    np.testing.assert_array_equal(output(policy), before)


def test_weights_that_onednn_has_packed_are_updated(monkeypatch):
    monkeypatch.setattr("qi_kernels.cpu.SMALLEST_PACKED", 32)
    policy = updatable()
    policy.update_weights(state_dict := trained(policy))
    np.testing.assert_array_equal(output(policy), output(started_with(policy, state_dict, device="cpu")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.pop("time_mlp_in.bias"), r"1 missing \(time_mlp_in.bias"),
        (lambda d: d.update({"value_head.bias": torch.ones(1)}), r"1 unexpected \(value_head.bias"),
        (lambda d: d.update({"time_mlp_in.bias": torch.ones(3)}), r"time_mlp_in.bias is \[3\], expected"),
        (lambda d: d.update({EMBEDDING: d[EMBEDDING].int()}), "embed_tokens.weight is quantised or integer"),
        (lambda d: d.update({EMBEDDING: d[EMBEDDING].numpy()}), "is a ndarray, expected a tensor"),
        (lambda d: d.update({EMBEDDING: d[EMBEDDING].to("meta")}), "meta tensor"),
        (lambda d: d[EMBEDDING][-1, -1].fill_(np.nan), "embed_tokens.weight holds NaN or infinity"),
        (lambda d: d["action_out_proj.weight"].fill_(3e38), "the model gives NaN or infinity"),
        (lambda d: d.clear(), "missing"),
    ],
)
def test_a_bad_update_leaves_the_old_weights_serving(policy, change, message):
    before, refused, state_dict = policy.infer(observe()), policy.updater.refused, trained(policy, 7)
    change(state_dict)
    with pytest.raises(LoadError, match=message):
        policy.update_weights(state_dict)
    after = policy.infer(observe())
    np.testing.assert_array_equal(after["actions"], before["actions"])
    assert (after["weights_version"], policy.updater.refused) == (before["weights_version"], refused + 1)


def test_versions_only_rise(policy):
    state_dict, present = trained(policy), policy.weights_version
    assert policy.update_weights(state_dict, present + 100) == policy.infer(observe())["weights_version"]
    for version in (present + 100, 0, "best", 1e9, 2**64):
        with pytest.raises(LoadError, match=f"above the present {present + 100}"):
            policy.update_weights(state_dict, version)


def test_updates_are_opt_in():
    assert load().infer(observe())["weights_version"] == 0
    with pytest.raises(LoadError, match="weight_updates"):
        load().update_weights()


def replies_during_updates(policy, ask, state_dicts):
    """Each version serves at least one call."""
    replies, done = [], threading.Event()

    def is_current(reply):
        return reply["weights_version"] == policy.weights_version

    def keep_asking():
        while not done.is_set():
            replies.append(ask())

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(keep_asking)
        try:
            for state_dict in state_dicts:
                policy.update_weights(state_dict)
                until(lambda: asking.done() or (replies and is_current(replies[-1])))
        finally:
            done.set()
        asking.result()
    return replies


def require_no_mixture(policy, ask, message):
    state_dicts, expected = [trained(policy, seed, policy.backend.ops.dtype) for seed in range(2)], {}
    for state_dict in state_dicts:
        version = policy.update_weights(state_dict)
        expected[version % 2] = policy.infer(message)["actions"]
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    replies = replies_during_updates(policy, lambda: ask(message), 2 * state_dicts)
    assert len({reply["weights_version"] for reply in replies}) >= 4
    for reply in replies:
        np.testing.assert_array_equal(reply["actions"], expected[reply["weights_version"] % 2])


def test_under_load_each_reply_is_wholly_of_the_version_that_it_names(policy):
    with serve(policy) as url, stock_client(url) as client, raw_stream(url) as stream:
        require_no_mixture(policy, client.infer, observe())
        assert stream.ask(0)["weights_version"] == policy.weights_version
        assert scrape(url)["qi_weights_version",] == policy.weights_version


@pytest.mark.slow
def test_the_daemon_reloads_on_sighup(tmp_path):
    with daemon(tmp_path, QI_WEIGHT_UPDATES="1") as running, stock_client(running.await_url()) as client:
        assert client.infer(observe())["weights_version"] == 0
        running.process.send_signal(signal.SIGHUP)
        until(lambda: client.infer(observe())["weights_version"] == 1)


def test_a_prediction_of_frames_never_spans_an_update():
    settings = {"steps": 2, "predict_frames": True}
    policy = updatable("fastwam", **settings)
    message, state_dict = sample_observation(policy.metadata["inputs"], 0, "wait"), trained(policy)
    before, slices = policy.predict_frames(message), []

    def update_midway():
        slices.append(None)
        return len(slices) != 4 or policy.update_weights(state_dict)

    assert policy.predict_frames(message, update_midway) is None
    after = policy.predict_frames(message)
    assert (after != before).any()
    fresh = started_with(policy, state_dict, device="cpu", **settings)
    np.testing.assert_array_equal(after, fresh.predict_frames(message))


class Holder:
    def __init__(self, value, gain=1.0):
        hidden = torch.full((2,), value)
        self.parts = {"rows": [torch.full((1, 2), value).expand(3, 2)], "read": lambda: hidden}
        self.gain, self.itself = gain, self


def test_tensors_are_found_in_closures_and_a_number_that_a_graph_would_keep_is_refused():
    old = Holder(1.0)
    overwrite(pair_tensors(old, Holder(2.0), "network"))
    assert (old.parts["rows"][0] == 2).all() and (old.parts["read"]() == 2).all()
    with pytest.raises(Differs, match=r"network\.gain"):
        pair_tensors(old, Holder(2.0, gain=3.0), "network")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "settings"),
    [("pi05", {"preset": "libero"}), ("pi05", {"preset": "libero", "precision": "int8"})]
    + [(f"{name}-tiny", {}) for name in families()],
)
def test_the_graphs_serve_new_weights_and_no_memory_is_taken(model, settings, tmp_path):
    settings = settings | {"tuning_seconds": 0, "cache_dir": tmp_path}
    policy = Policy.load(f"random:{model}", weight_updates=True, self_check=False, **settings)
    before, graphs = output(policy), dict(policy.engine.graphs)
    state_dict = trained(policy, dtype=torch.bfloat16)
    spoilt = {name: tensor * np.nan if tensor.ndim == 1 else tensor for name, tensor in state_dict.items()}
    torch.cuda.empty_cache()  # As a trainer would.
    reserved = torch.cuda.memory_reserved()
    with pytest.raises(LoadError, match="NaN"):
        policy.update_weights(spoilt)
    np.testing.assert_array_equal(output(policy), before)
    for source in (state_dict, None, state_dict):
        policy.update_weights(source)
    assert torch.cuda.memory_reserved() <= reserved
    assert policy.engine.graphs == graphs

    expected = output(started_with(policy, state_dict, **settings))
    assert np.abs(expected - before).max() > 0.01
    np.testing.assert_array_equal(output(policy), expected)


@pytest.mark.gpu
def test_on_a_gpu_no_reply_is_a_mixture(tmp_path):
    settings = {"preset": "libero", "tuning_seconds": 0, "cache_dir": tmp_path, "self_check": False}
    policy = Policy.load("random:pi05", weight_updates=True, **settings)
    require_no_mixture(policy, policy.infer, sample_observation(policy.metadata["inputs"], 0) | {"seed": 0})
