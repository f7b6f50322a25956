"""Real-time chunking against LeRobot itself, from raw observation to actions in the robot's units."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from lerobot.configs import RTCAttentionSchedule
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.pi_gemma import PiGemmaRMSNorm
from lerobot.policies.rtc.configuration_rtc import RTCConfig
from lerobot.policies.rtc.relative import reanchor_relative_rtc_prefix
from lerobot.policies.utils import prepare_observation_for_inference
from lerobot.processor import NormalizerProcessorStep, RelativeActionsProcessorStep

from qi_server import Policy
from scripts import recordings
from scripts.recordings import TOKENIZER, TOLERANCE, array, draw_observation, image


class Reference:
    """A tiny checkpoint that LeRobot saved, and one observation."""

    def __init__(self, recorder, folder, name):
        family = name.split("-")[1]
        setup, self.folder = recorder.setups(family)[name], folder
        with recorder.tiny_lerobot(family):
            self.policy = recorder.save_checkpoint(folder, family, setup).eval()
            self.before, self.after = make_pre_post_processors(self.policy.config, str(folder))
        horizon = self.policy.config.chunk_size
        keys = list(setup.renames) or [recorder.IMAGES + camera for camera in recorder.CAMERAS]
        outline = {key: image(60, 80, 3) for key in keys} | {recorder.STATE: array("normal", setup.state_dim)}
        inputs = draw_observation(outline, name)
        drawn = draw_observation(
            {"noise": array("normal", horizon, 32), "tail": array("normal", 12, 6)}, name
        )
        self.noise, self.tail = drawn["noise"], drawn["tail"]
        self.observation = inputs | {"task": "pour", "noise": self.noise}
        self.state = torch.from_numpy(inputs[recorder.STATE])
        self.batch = self.before(prepare_observation_for_inference(dict(inputs), torch.device("cpu"), "pour"))

    def left_over(self, tail):
        """As LeRobot's rollout makes it of absolute actions."""
        relative, normalizer = (
            next(step for step in self.before.steps if isinstance(step, kind))
            for kind in (RelativeActionsProcessorStep, NormalizerProcessorStep)
        )
        state = self.state if relative.enabled else torch.zeros_like(self.state)
        return reanchor_relative_rtc_prefix(torch.from_numpy(tail), state, relative, normalizer, "cpu")

    def actions(self, **options):
        noise = torch.from_numpy(self.noise)[None]
        return self.after(self.policy.predict_action_chunk(self.batch, noise=noise, **options))[0].numpy()

    def load(self, **settings):
        return Policy.load(self.folder, device="cpu", tokenizer=TOKENIZER, **settings)


@pytest.fixture
def reference(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(recordings.__file__).parent)
    import record_lerobot

    return lambda name: Reference(record_lerobot, tmp_path, name)


@pytest.mark.parametrize("name", ["lerobot-pi05", "lerobot-pi05-relative", "lerobot-pi0-relative"])
def test_guidance_equals_lerobots(reference, name):
    lerobot = reference(name)
    unguided = lerobot.actions()
    # Only the first runs under Qi's defaults and LeRobot's, and only where there are ten steps.
    configs = [{}] if name == "lerobot-pi05" else []
    configs += [{"schedule": s, "cap": c} for s, c in (("linear", 7), ("exp", 5), ("ones", 2), ("zeros", 10))]
    for config, (rows, delay, end) in product(configs, [(12, 3, None), (5, 2, 9), (4, 7, None), (9, 0, 6)]):
        ours = {"rtc_schedule": config["schedule"], "rtc_max_guidance": config["cap"]} if config else {}
        theirs = RTCConfig(enabled=True)
        if config:
            theirs.prefix_attention_schedule = RTCAttentionSchedule[config["schedule"].upper()]
            theirs.max_guidance_weight = config["cap"]
        lerobot.policy.config.rtc_config = theirs
        lerobot.policy.init_rtc_processor()
        tail, timing = lerobot.tail[:rows], {"inference_delay": delay, "execution_horizon": end}
        expected = lerobot.actions(prev_chunk_left_over=lerobot.left_over(tail), **timing)
        actions = lerobot.load(**ours).infer(lerobot.observation | timing | {"committed_actions": tail})
        np.testing.assert_allclose(actions["actions"], expected, rtol=0, atol=TOLERANCE)
        if delay or config.get("schedule") != "zeros":
            assert np.abs(expected - unguided).max() > 1000 * TOLERANCE


@pytest.mark.parametrize("delay", [0, 1, 4])
def test_clamping_equals_lerobots_network_with_a_time_for_each_row(reference, monkeypatch, delay):
    """LeRobot 0.6.1 has no clamping, so the test hands its network the clean rows and their time itself."""
    lerobot = reference("lerobot-pi05-relative")
    model, left_over = lerobot.policy.model, lerobot.left_over(lerobot.tail)
    clean = torch.nn.functional.pad(left_over[:delay], (0, 32 - left_over.shape[1]))
    step, norm = model.denoise_step, PiGemmaRMSNorm.forward
    with torch.no_grad():
        at_time_zero = model.embed_suffix(torch.zeros(1, 1, 32), torch.zeros(1))[3]

    def norm_by_row(self, x, cond=None):
        if cond is None:
            return norm(self, x)
        halves = zip(norm(self, x, at_time_zero), norm(self, x, cond), strict=True)
        return tuple(torch.where(torch.arange(x.shape[1])[:, None] < delay, *half) for half in halves)

    def clamped_step(x_t, **others):
        return step(x_t=torch.cat([clean[None], x_t[:, delay:]], 1), **others)

    monkeypatch.setattr(model, "denoise_step", clamped_step)
    without_time = lerobot.actions()
    monkeypatch.setattr(PiGemmaRMSNorm, "forward", norm_by_row)
    expected = np.concatenate([lerobot.tail[:delay], lerobot.actions()[delay:]])
    assert not delay or np.abs(expected - without_time)[delay:].max() > 10 * TOLERANCE

    config = lerobot.folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rtc_training_max_delay": 4}))
    observation = lerobot.observation | {"committed_actions": lerobot.tail, "inference_delay": delay}
    np.testing.assert_allclose(lerobot.load().infer(observation)["actions"], expected, rtol=0, atol=TOLERANCE)
