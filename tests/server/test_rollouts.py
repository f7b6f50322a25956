"""`infer_batch` gives each environment what `infer` would, and explores as RLinf does."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from qi_models.errors import RequestError
from qi_models.registry import families
from qi_server import Policy
from qi_server.rollouts import Exploration, runner
from qi_server.samples import sample_observation
from tests.server.live import STATE, TOP, WRIST, load

WORDS = (1, 20, 3, 2, 5)


def singles(policy, count, frame=(48, 64)):
    """Each has its own frames, state, prompt and noise."""
    signature, messages = policy.model.processor.signature, []
    for seed in range(count):
        prompt = signature.made_up_prompt("lift " * WORDS[seed % len(WORDS)])
        size = None if any(camera.keeps_proportions for camera in signature.cameras) else frame
        noise = np.random.default_rng(seed).standard_normal(signature.noise_shape, np.float32)
        messages.append(sample_observation(policy.metadata["inputs"], seed, prompt, size) | {"noise": noise})
    return messages


def stacked(messages, device="cpu"):
    def stack(values):
        if isinstance(values[0], dict):
            return stacked(values, device)
        return values if isinstance(values[0], str) else torch.tensor(np.stack(values), device=device)

    return {key: stack([message[key] for message in messages]) for key in messages[0]}


def require_equal_to_infer(policy, messages, atol=1e-4):
    reply = policy.infer_batch(stacked(messages, policy.backend.ops.device))
    expected = np.stack([policy.infer(message)["actions"] for message in messages])
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    assert reply["valid"].all() and reply["actions"].device.type == policy.backend.ops.device.type
    np.testing.assert_allclose(reply["actions"].cpu(), expected, rtol=0, atol=atol)


@pytest.fixture
def downloads(monkeypatch):
    """The shapes of what is copied to the host."""
    shapes, download = [], runner._download
    monkeypatch.setattr(runner, "_download", lambda tensor: shapes.append(tensor.shape) or download(tensor))
    return shapes


@pytest.mark.parametrize("family", families())
def test_three_environments_get_what_a_served_pair_and_a_lone_call_do(family):
    policy = load(family, max_batch=2)
    messages = singles(policy, 3)
    actions = policy.infer_batch(stacked(messages))["actions"]
    with policy.prepare(messages[0]) as first, policy.prepare(messages[1]) as second:
        policy.steer(first)
        policy.steer(second)
        expected = [chunk.actions for chunk in policy.run([first, second])]
    expected.append(policy.infer(messages[2])["actions"])
    assert np.abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(actions, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("family", "preset", "expected"),
    [
        ("pi05", "libero", []),
        ("pi05", "aloha", [(2, 14)]),
        ("pi0", "aloha", []),
        ("pi0", "unitree_g1", []),
        ("smolvla", None, []),
        ("fastwam", "libero", []),
    ],
)
def test_only_a_state_that_the_prompt_spells_out_visits_the_host(family, preset, expected, downloads):
    policy = load(family, preset, max_batch=2, steps=2)
    require_equal_to_infer(policy, singles(policy, 2))
    assert downloads == expected


@pytest.mark.parametrize("family", ["pi0", "smolvla"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image.transpose(2, 0, 1),
        lambda image: (image / 255).astype(np.float32),
        lambda image: (image / 255).astype(np.float16).transpose(2, 0, 1),
    ],
)
def test_frames_may_be_planar_or_floats(family, convert, downloads):
    policy = load(family, max_batch=2)
    require_equal_to_infer(policy, [each | {TOP: convert(each[TOP])} for each in singles(policy, 2)])
    assert not downloads


def test_frames_too_large_for_a_lane_run_one_by_one():
    policy = load(max_batch=2)
    require_equal_to_infer(policy, singles(policy, 2, frame=(1080, 1920)))


@pytest.mark.parametrize(
    "limits", [{"action_min": [-0.3] * 7, "action_max": [0.4] * 7}, {"action_step": [0.1] * 7}]
)
def test_limits_hold(limits):
    policy = Policy.load("random:pi0-tiny", device="cpu", max_batch=2, steps=2, **limits)
    messages = [each | {"last_action": each[STATE][:7] / 4} for each in singles(policy, 2)]
    require_equal_to_infer(policy, messages)


@pytest.mark.parametrize("family", ["pi05", "pi0", "groot"])
def test_an_environment_with_bad_values_gets_nan_and_spoils_no_other(family):
    policy = load(family, max_batch=2)
    batch = stacked(singles(policy, 5))
    camera = next(key for key, values in batch.items() if getattr(values, "ndim", 0) == 4)
    state = next(key for key, values in batch.items() if getattr(values, "ndim", 0) == 2)
    batch[camera] = batch[camera] / 255
    expected = policy.infer_batch(batch)["actions"]
    batch[state][0, 0], batch[camera][2, 0, 0, 0], batch["noise"][4, 0, 0] = math.nan, 255, math.inf
    reply = policy.infer_batch(batch)
    assert reply["valid"].tolist() == [False, True, False, True, False]
    assert reply["actions"][::2].isnan().all()
    torch.testing.assert_close(reply["actions"][1::2], expected[1::2], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({WRIST: None}, f"{WRIST}.*missing"),
        ({WRIST: torch.zeros(3, 48, 64, 3, dtype=torch.uint8)}, "got 3 environments, and .* has 2"),
        ({WRIST: torch.zeros(2, 48, 64, 3, dtype=torch.int32)}, "expected uint8, or float"),
        ({WRIST: [b"\xff\xd8\xff"] * 2}, "expected a tensor with a row for each"),
        ({STATE: torch.zeros(2, 9)}, r"for each environment, .* expected numbers of shape \[8\]"),
        ({STATE: torch.zeros(0, 8)}, "a row for each environment"),
        ({"noise": torch.zeros(2, 3, 4)}, "noise: got"),
        ({"last_action": torch.zeros(2, 3)}, "last_action: got"),
        ({"prompt": ["wait"]}, "prompt: got 1 environments"),
        ({"prompt": ["wait", 3]}, "expected text"),
        ({"prompt": ["wait", "lift " * 500]}, "the model takes at most"),
        ({"task": ["lift ", "drop"]}, "both came, and they differ"),
        ({"committed_actions": torch.zeros(2, 3, 7)}, "neither seeds nor earlier actions"),
    ],
)
def test_a_malformed_batch_is_refused_by_name(change, message):
    policy = load(max_batch=2)
    with pytest.raises(RequestError, match=message):
        policy.infer_batch(stacked(singles(policy, 2)) | change)


def test_a_generator_makes_the_draws_repeatable():
    policy = load(max_batch=2)
    batch = stacked(singles(policy, 1) * 2) | {"noise": None, "prompt": "wait"}
    first, again, other = (
        policy.infer_batch(batch, Exploration(), torch.Generator().manual_seed(seed)) for seed in (1, 1, 2)
    )
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert (first["actions"] - other["actions"]).abs().max() > 0.01
    assert (first["path"][0, 0] != first["path"][1, 0]).all()


def transition(exploration, x, velocity, times, step):
    """The Gaussian of one noisy step, through the clean chunk and the noise that the velocity implies."""
    now, then, level = times[step], times[step + 1], exploration.noise_level
    clean, noise = x - now * velocity, x + (1 - now) * velocity
    if exploration.noise_method == "flow_cps":
        kept, deviation = then * math.cos(level * math.pi / 2), then * math.sin(level * math.pi / 2)
    else:
        sigma = level * math.sqrt(now / (1 - (now if step else then)))
        kept, deviation = then - sigma**2 * (now - then) / (2 * now), sigma * math.sqrt(now - then)
    return Normal((1 - then) * clean + kept * noise, deviation, validate_args=False)


def velocities(policy, message, path):
    """The network's, at each point of a path, from a call that is steered along it."""
    ops, seen = policy.backend.ops, []

    def follow(x, velocity, *_):
        seen.append(velocity[0].double())
        return path[None, len(seen)], path[None, len(seen)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ops, "flow_step", follow)
        policy.infer(message)
    return seen


@pytest.mark.parametrize(
    ("family", "exploration"),
    [
        ("pi05", Exploration()),
        ("pi0", Exploration("flow_cps", 0.7)),
        ("groot", Exploration(noise_level=0.2, ignore_last=True)),
        ("fastwam", Exploration()),
    ],
)
def test_the_path_and_its_log_probabilities_are_those_of_the_network(family, exploration):
    policy = load(family, max_batch=2, steps=3)
    messages, times = singles(policy, 7), [*policy.engine.network.sampler.times[:3], 0]
    reply = policy.infer_batch(stacked(messages), exploration, torch.Generator().manual_seed(3))
    assert set(reply["noisy_step"].tolist()) == {0, 1, 2 - exploration.ignore_last}
    for index, message in enumerate(messages):
        path, log_probs, noisy = (reply[key][index] for key in ("path", "log_probs", "noisy_step"))
        np.testing.assert_array_equal(path[0], message["noise"])
        for step, velocity in enumerate(velocities(policy, message, path)):
            before, after = path[step : step + 2].double()
            gaussian = transition(exploration, before, velocity, times, step)
            if step == noisy and gaussian.scale.all():
                torch.testing.assert_close(log_probs.double(), gaussian.log_prob(after), rtol=0, atol=1e-3)
                assert 0.8 < ((after - gaussian.loc) / gaussian.scale).std() < 1.2
            else:
                euler = before + (times[step + 1] - times[step]) * velocity
                torch.testing.assert_close(after, euler, rtol=0, atol=1e-4)
                assert step != noisy or not log_probs.any()
        actions = policy.model.processor.decode(path[-1].numpy(), policy.reader.read(message))
        np.testing.assert_allclose(
            reply["actions"][index], policy.reader.signature.switched(actions), atol=1e-6
        )


def test_exploration_that_would_be_wrong_is_refused(monkeypatch):
    for arguments in (("flow_noise",), ("flow_sde", 0), ("flow_sde", math.nan), ("flow_cps", 1.5)):
        with pytest.raises(RequestError, match="noise_"):
            Exploration(*arguments)
    network = load(max_batch=2).engine.network
    monkeypatch.setattr(network, "sampler", replace(network.sampler, clamps=True))
    for policy in (load(max_batch=2), load("pi0_fast", max_batch=2)):
        with pytest.raises(RequestError, match="plain Euler steps"):
            policy.infer_batch(stacked(singles(policy, 1)), Exploration())


def on_gpu(model, tmp_path, **settings):
    return Policy.load(f"random:{model}", tuning_seconds=0, self_check=False, cache_dir=tmp_path, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("family", families())
def test_on_a_gpu_the_same_graph_gives_the_same_actions(family, tmp_path):
    policy = on_gpu(f"{family}-tiny", tmp_path)
    require_equal_to_infer(policy, singles(policy, 3), atol=1e-5)


@pytest.mark.gpu
def test_on_a_gpu_batches_never_wait_for_the_host_and_explore(tmp_path):
    policy = on_gpu("pi05", tmp_path, preset="libero", max_batch=4)
    messages, exploration = singles(policy, 7), Exploration()
    batch = stacked(messages, "cuda")
    policy.infer_batch(batch)  # The first call uploads the statistics.
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            plain = policy.infer_batch(batch)
            explored = policy.infer_batch(batch, exploration, torch.Generator("cuda").manual_seed(0))
            actions = plain["actions"].clone()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()

    alone = np.stack([policy.infer(message)["actions"] for message in messages])
    errors = np.linalg.norm(actions.cpu().numpy()[:, None] - alone, axis=(2, 3)) / np.linalg.norm(alone[0])
    assert errors.diagonal().max() < 0.05 < errors[~np.eye(7, dtype=bool)].min()

    # The least noise leaves a plain path, which has the velocities up to the first noisy step.
    faint = policy.infer_batch(batch, Exploration(noise_level=1e-4), torch.Generator("cuda").manual_seed(0))
    times = np.linspace(1, 0, 11).tolist()
    for index, step in enumerate(explored["noisy_step"].tolist()):
        before, after = explored["path"][index, step : step + 2].double()
        velocity = (faint["path"][index, step + 1] - before) / (times[step + 1] - times[step])
        expected = transition(exploration, before, velocity, times, step).log_prob(after)
        torch.testing.assert_close(explored["log_probs"][index].double(), expected, rtol=0, atol=0.02)
