"""What is Cosmos3's own. The conformance suite compares its actions with the recording's."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from qi_kernels.ops import Ops
from qi_models.cosmos3.picture import make_picture
from qi_models.errors import LoadError, RequestError
from qi_models.interface import Options
from qi_models.registry import open_model
from qi_models.robot import BUILT_IN
from qi_server import Policy
from qi_server.backend import Backend
from qi_server.bench.floors import count_work
from qi_server.engine import Engine
from qi_server.frames import FramePredictor
from qi_server.observation import ObservationReader
from qi_server.samples import sample_observation
from qi_server.settings import PolicySettings
from qi_server.verify import run_calls
from scripts.fastwam_recordings import VIDEO, thin_out
from scripts.recordings import COMMITTED, TOLERANCE, array, draw_observation, read_cases
from tests.models.checks import assert_refused
from tests.server.live import load, raw_stream, serve

NAME = "nvidia-cosmos3"
CASES = read_cases(COMMITTED / NAME)


def observe(policy, seed=0, prompt="lift"):
    return sample_observation(policy.metadata["inputs"], seed, prompt) | {"seed": seed}


def without_warm_up(folder, outline, **options):
    """A network, its backend and one call."""
    model, backend = open_model(str(folder), Options(**options)), Backend.choose(PolicySettings(device="cpu"))
    observation = ObservationReader(model.processor.signature).read(draw_observation(outline, "droid"))
    return model.build(backend.ops), backend, model.processor.encode(observation)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_prompt_is_that_of_nvidias_server(restored, case):
    processor = open_model(str(restored(NAME)), Options(**case.settings)).processor
    assert processor.token_ids(case.outline["prompt"]) == case.tokens


@pytest.mark.slow
def test_the_released_clip_of_33_frames_gives_the_servers_actions(checkpoint):
    saved = checkpoint(NAME)
    (saved.folder / "checkpoint.json").unlink()
    network, backend, call = without_warm_up(
        saved.folder, saved.case.outline | {"noise": array("normal", 32, 8)}
    )
    (actions,) = run_calls(Engine(network, backend, 3), [call])
    actions[:, -1] = 1 - actions[:, -1]
    expected = load_file(COMMITTED / NAME / "released.safetensors")["droid"]
    np.testing.assert_allclose(actions, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.slow
def test_the_predicted_video_is_the_servers(restored):
    network, backend, call = without_warm_up(restored(NAME), CASES[0].outline, predict_frames=True)
    video = FramePredictor(network, backend, call)._last.numpy()
    assert video.shape == (5, 528, 640, 3)
    assert np.abs(thin_out(video).astype(int) - np.load(COMMITTED / NAME / VIDEO)).max() <= 1


def test_a_stream_gets_its_frames_and_the_same_actions():
    policy = load("cosmos3", predict_frames=True, steps=2)
    observation = observe(policy)
    with serve(policy) as url, raw_stream(url) as stream:
        actions = stream.ask(0, observation, frames=True)["actions"]
        assert len(stream.receive()["frames"]) == 33
    np.testing.assert_array_equal(policy.infer(observation)["actions"], actions)


def test_the_text_tower_runs_once_for_a_prompt_until_sixteen_newer_ones_have_come(monkeypatch):
    policy, runs = load("cosmos3", steps=1), []
    tower = policy.engine.network.text
    monkeypatch.setattr(policy.engine.network, "text", lambda prompt: runs.append(prompt) or tower(prompt))

    def ask(*tasks):
        runs.clear()
        return [policy.infer(observe(policy, prompt=f"push {task}"))["actions"] for task in tasks]

    first = ask(*range(16))
    assert len(runs) == 16 and len({actions.tobytes() for actions in first}) == 16
    np.testing.assert_array_equal(ask(*range(15, -1, -1)), first[::-1])
    assert not runs
    np.testing.assert_array_equal(ask(16, 0, 15)[1:], [first[0], first[15]])
    assert len(runs) == 2


def test_a_prompt_past_the_limit_is_refused_and_the_next_is_served():
    policy = load("cosmos3")
    with pytest.raises(RequestError, match=r"prompt: it makes \d+ tokens, and the model takes at most 256"):
        policy.infer(observe(policy, prompt="lift " * 200))
    assert policy.infer(observe(policy))["actions"].shape == (32, 8)


def test_committed_actions_are_kept_exactly_and_the_later_ones_follow():
    policy = load("cosmos3")
    committed, observation = policy.infer(observe(policy, 1))["actions"], observe(policy)
    free = policy.infer(observation)["actions"]
    held = policy.infer(observation | {"committed_actions": committed, "inference_delay": 4})["actions"]
    np.testing.assert_allclose(held[:4], committed[:4], rtol=0, atol=1e-6)
    assert np.abs(held - committed)[4:7].mean() < 0.5 * np.abs(free - committed)[4:7].mean()
    assert np.abs(held - free)[10:].max() > 1e-3


def test_a_client_may_send_the_picture_whole(tmp_path):
    lines = BUILT_IN["droid_cosmos3"].read_text().replace('"wrist"', '"picture"').splitlines()
    (robot := tmp_path / "whole.toml").write_text("\n".join(line for line in lines if "exterior" not in line))
    views, whole = load("cosmos3"), Policy.load("random:cosmos3-tiny", preset=str(robot), device="cpu")
    observation = observe(views)
    picture = make_picture(views.reader.read(observation).images, (60, 64))
    np.testing.assert_array_equal(
        whole.infer(observation | {"observation/wrist_image_left": picture})["actions"],
        views.infer(observation)["actions"],
    )


def test_what_no_output_reads_is_not_computed():
    policy = load("cosmos3")
    work = count_work(policy.model, (256,), Ops(policy.backend.ops.device, policy.backend.ops.dtype))
    tokens, future, horizon, width, heads, hidden = 36 + 33, 32, 32, 64, 8 * 32, 256
    keys = heads
    rest = 2 * width * (heads + 3 * hidden) + 4 * heads * (tokens + 256)
    first = tokens * 2 * width * (heads + keys) + 2 * tokens * rest
    middle = 2 * tokens * (2 * width * (heads + keys) + rest)
    last = [
        2 * (tokens * 2 * width * keys + rows * (2 * width * heads + rest))
        for rows in (future + horizon, horizon)
    ]
    layers = 4 * (first + middle) + 3 * last[0] + last[1]
    ends = 2 * width * (4 * 192 + 8 + 4 * (future * 192 + horizon * 8) + 2 * 200 * (3 * future + 4 * horizon))
    assert sum(part.operations for part in work["action"]) == layers + ends


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("transformer/config.json", {"sound_gen": True}, "a general Cosmos3 model"),
        ("transformer/config.json", {"hidden_act": "relu2"}, "hidden_act"),
        ("transformer/config.json", {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ("transformer/config.json", {"enable_fps_modulation": False}, "enable_fps_modulation"),
        ("transformer/config.json", {"head_dim": 24}, "expected a multiple of 24"),
        ("config.json", {"model": {"config": {"video_temporal_causal": True}}}, "video_temporal_causal"),
        ("config.json", {"model": {"config": {"fixed_step_sampler_config": {}}}}, "fixed_step_sampler"),
        ("config.json", {"model": {"config": {"vlm_config": {"use_system_prompt": True}}}}, "system_prompt"),
        ("checkpoint.json", {"policy": {"domain_name": "libero"}}, "domain_name"),
        ("checkpoint.json", {"policy": {"action_chunk_size": 30}}, "multiple of 4"),
        ("checkpoint.json", {"config_file": "outputs/config.yaml"}, "Pass --prompt-format"),
        ("text_tokenizer/tokenizer.json", {"added_tokens": []}, "has no <|im_start|> token"),
    ],
)
def test_what_would_change_the_actions_is_refused(checkpoint, file, changes, cause):
    saved = checkpoint(NAME)
    with saved.json(file) as content:
        content.update(changes)
    assert_refused(saved, cause)


def test_an_export_that_was_not_converted_is_told_so(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "cosmos3_omni"}))
    with pytest.raises(LoadError, match="convert_model_to_diffusers"):
        Policy.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"preset": "droid"}, "needs the cameras wrist, left, right"),
        ({"optional_cameras": ["left"]}, "needs each"),
        ({"dit_cache": [1]}, "is not for cosmos3"),
        ({"warm_start": 8}, "has no such steps"),
    ],
)
def test_settings_that_it_cannot_follow_are_refused(settings, cause):
    with pytest.raises(LoadError, match=cause):
        Policy.load("random:cosmos3-tiny", device="cpu", **settings)
