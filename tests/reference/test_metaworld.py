"""The built-in policy in the simulator, through the socket. These tests need the `metaworld` extra."""

import json
import subprocess
import sys
from contextlib import closing

import imageio.v2 as imageio
import numpy as np
import PIL.Image
import pytest

from qi_models.errors import LoadError
from qi_server import Policy
from qi_server.demo import FILM, run_demo
from qi_server.evaluation.episode import Rules
from qi_server.evaluation.metaworld import PLAIN_CAMERA, PROMPTS, MetaWorld, open_suite
from qi_server.evaluation.run import Evaluation, Server
from tests.server.live import serve

OPEN, CLOSE = "faucet-open-v3", "faucet-close-v3"


@pytest.fixture(scope="module")
def url():
    with serve(Policy.load("demo", device="cpu")) as url:
        yield url


@pytest.fixture
def successes(url, tmp_path):
    def run(tasks=(), **rules):
        evaluation = Evaluation(open_suite(tasks), Server(url), Rules(120, replan=10, **rules), episodes=1)
        return evaluation.run(None, tmp_path, "demo")["successes"]

    return run


def test_the_demo_succeeds_and_needs_its_camera(successes):
    assert successes() == 5
    assert successes(blackout=True) <= 1


def test_the_prompt_chooses_the_task(successes):
    assert successes([f"{OPEN}={PROMPTS[CLOSE]}", f"{CLOSE}={PROMPTS[OPEN]}"]) == 0


def test_an_episode_has_its_own_scene_whichever_ran_before_it():
    with closing(MetaWorld("drawer-open-v3", 7, PLAIN_CAMERA, (112, 112))) as scene:

        def start(episode):
            scene.reset(episode)
            frame, drawer = scene.observe()[PLAIN_CAMERA], scene.truth[4:7]
            scene.step(np.zeros(4))
            np.testing.assert_allclose(drawer, scene.truth[4:7], atol=1e-4)  # It is in place from the start.
            return frame

        first, other, again = map(start, (1, 0, 1))
    assert (first == again).all() and (first != other).any()


def test_any_other_camera_is_lerobots():
    with closing(MetaWorld(OPEN, 7, "observation.image", (480, 480))) as scene:
        scene.reset(0)
        ours, place = scene.observe(), scene.env._last_rand_vec
    # Only now that the scene has chosen MuJoCo's headless renderer.
    from lerobot.envs.metaworld import MetaworldEnv

    env = MetaworldEnv(OPEN, obs_type="pixels_agent_pos")
    env.reset(0)
    env._env._freeze_rand_vec, env._env._last_rand_vec = True, place
    theirs, _ = env.reset(0)
    env.close()
    assert env.task_description == PROMPTS[OPEN]
    np.testing.assert_allclose(ours["observation.state"], theirs["agent_pos"], atol=1e-3)
    assert np.abs(ours["observation.image"].astype(int) - theirs["pixels"]).mean() < 1


@pytest.mark.parametrize(("task", "said"), [("drawer", "has no 'drawer'"), ("push-v3", "push-v3=PROMPT")])
def test_a_task_needs_a_known_name_and_a_prompt(task, said):
    with pytest.raises(LoadError, match=said):
        open_suite([task])


def test_the_command_reports_json_and_writes_a_video(url, tmp_path):
    command = [sys.executable, "-m", "qi_server", "eval", "metaworld", "--url", url, "--task", OPEN, "--json"]
    flags = ["--episodes", "1", "--delay", "4", "--videos", tmp_path, "--results", tmp_path / "results"]
    report = json.loads(subprocess.check_output([*command, *flags]))
    assert (report["success_rate"], report["episodes"]) == (1, 1)
    assert len(imageio.mimread(tmp_path / f"{OPEN}-0-success.mp4")) == report["steps_to_success"]


def test_qi_demo_films_every_task(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    run_demo()
    assert capsys.readouterr().out.count("  done after") == len(PROMPTS)
    with PIL.Image.open(FILM) as film:
        assert film.n_frames > 10 and film.width == len(PROMPTS) * film.height
