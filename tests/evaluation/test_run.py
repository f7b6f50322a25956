"""Whole evaluations against a live server, with LIBERO's adapter on a stand-in for its simulator."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from qi_models.errors import LoadError
from qi_server.cli import app
from qi_server.evaluation import libero
from qi_server.evaluation.episode import Outcome, Rules
from qi_server.evaluation.journal import Heading, Journal
from qi_server.evaluation.run import Evaluation, Server
from qi_server.evaluation.suite import Suite, Task
from tests.server.live import load, serve

FRAME = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)


class Simulator:
    """It logs what is asked of it. From an even start state, the third step after settling succeeds."""

    def __init__(self, stop_at=None):
        self.log, self.stop_at = [], stop_at

    def seed(self, seed):
        self.log.append(("seed", seed))

    def reset(self):
        self.log.append("reset")

    def set_init_state(self, state):
        if state == self.stop_at:
            raise KeyboardInterrupt
        self.log.append(("start", state))
        self.start, self.steps = state, 0

    def step(self, action):
        self.log.append(action)
        self.steps += 1
        seen = {
            "agentview_image": FRAME,
            "robot0_eye_in_hand_image": 255 - FRAME,
            "robot0_eef_pos": np.array([0.1, 0.2, 0.3]),
            "robot0_eef_quat": np.array([np.sin(1.6), 0, 0, np.cos(1.6)]),
            "robot0_gripper_qpos": np.array([0.04, -0.04]),
        }
        return seen, 0, self.start % 2 == 0 and self.steps == 13, {}

    def close(self):
        pass

    @property
    def starts(self):
        return [entry[1] for entry in self.log if entry[0] == "start"]


@pytest.fixture(scope="module")
def url():
    with serve(load(preset="libero")) as url:
        yield url


def evaluation(url, simulator):
    def open_scene(task, seed, metadata):
        return libero.Libero(simulator, range(50), seed)

    suite = Suite("stand-in", [Task("cup", "lift the cup")], open_scene, 4, 6, action_dim=7, rate_hz=20)
    return Evaluation(suite, Server(url), Rules(6), episodes=4)


def test_libero_settles_then_shows_turned_frames_and_an_angle_past_pi():
    simulator = Simulator()
    scene = libero.Libero(simulator, range(50), seed=7)
    scene.reset(0)
    assert simulator.log == [("seed", 7), "reset", ("start", 0), *[[0, 0, 0, 0, 0, 0, -1]] * 10]
    seen = scene.observe()
    np.testing.assert_array_equal(seen["observation/image"], np.rot90(FRAME, 2))
    np.testing.assert_array_equal(seen["observation/wrist_image"], np.rot90(255 - FRAME, 2))
    np.testing.assert_allclose(seen["observation/state"], [0.1, 0.2, 0.3, 3.2, 0, 0, 0.04, -0.04])
    assert not libero.axis_angle(np.array([0, 0, 0, 1 + 1e-9])).any()


def test_a_libero_episode_follows_as_many_resets_whichever_ran_before_it():
    simulator = Simulator()
    scene = libero.Libero(simulator, range(50), seed=7)
    for episode in (2, 3, 5, 1, 1, 49):
        scene.reset(episode)
        since_seeding = simulator.log[::-1][: simulator.log[::-1].index(("seed", 7))]
        assert since_seeding.count("reset") == episode + 1


def test_an_interrupted_run_resumes_and_then_leaves_nothing_behind(url, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        evaluation(url, Simulator(stop_at=2)).run(None, tmp_path, "tiny")
    (journal,) = tmp_path.glob("eval/*")
    with journal.open("a") as file:
        file.write('{"task": "cup", "epis')
    report = evaluation(url, simulator := Simulator()).run(None, tmp_path, "tiny")
    assert simulator.starts == [0, 2, 3]  # The first only checks that the model is the same.
    assert not journal.exists()
    assert (report["success_rate"], report["episodes"], report["steps_to_success"]) == (0.5, 4, 3)
    assert report == evaluation(url, Simulator()).run(None, tmp_path, "tiny")


def test_results_of_other_rules_or_weights_are_never_mixed_in(url, tmp_path):
    first, results = evaluation(url, Simulator()), tmp_path / "results.jsonl"
    first.run(results, tmp_path, "tiny")
    assert replace(first, episodes=1).run(results, tmp_path, "tiny")["episodes"] == 1
    with pytest.raises(LoadError, match="seed 7, not 8"):
        replace(first, rules=Rules(6, seed=8)).run(results, tmp_path, "tiny")
    heading, *rest = map(json.loads, results.read_text().splitlines())
    heading["chunk"].reverse()
    results.write_text("".join(f"{json.dumps(line)}\n" for line in (heading, *rest)))
    with pytest.raises(LoadError, match="answers differently"):
        first.run(results, tmp_path, "tiny")


def test_results_survive_an_editor_and_a_cut_and_other_files_are_left_alone(tmp_path):
    path, heading = tmp_path / "results.jsonl", Heading(conditions={"prompt": "Tasse é"}, chunk=[[1.0]])
    Journal(path, heading).add(outcome := Outcome("cup", 0, True, 3))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n").strip())
    Journal(path, heading).add(second := Outcome("cup", 1, False, 6))
    path.write_bytes(path.read_bytes() + b'{"task": "cu')
    Journal(path, heading).add(third := Outcome("cup", 2, True, 4))
    assert list(Journal(path, heading).outcomes.values()) == [outcome, second, third]
    for other in (b"my notes", b"\xff\xfe{", path.read_bytes().replace(b'"qi_eval":1', b'"qi_eval":2')):
        path.write_bytes(other)
        with pytest.raises(LoadError, match="not what qi eval writes"):
            Journal(path, heading)
        assert path.read_bytes() == other


@pytest.fixture
def qi_eval(monkeypatch, tmp_path):
    """The command, with the stand-in as the `libero` package."""
    task = SimpleNamespace(name="cup", language="lift the cup", problem_folder="tasks", bddl_file="cup.bddl")
    tasks = SimpleNamespace(n_tasks=1, get_task=lambda _: task, get_task_init_states=lambda _: range(50))
    package = SimpleNamespace(
        benchmark=SimpleNamespace(get_benchmark_dict=lambda: {"libero_10": lambda: print("hello") or tasks}),
        envs=SimpleNamespace(OffScreenRenderEnv=lambda **_: Simulator()),
        get_libero_path=str,
    )
    monkeypatch.setitem(sys.modules, "libero.libero", package)
    monkeypatch.setenv("QI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("qi_server.options.start_logging", lambda: None)
    return lambda *arguments: CliRunner().invoke(app, ["eval", *arguments])


def test_libero_follows_the_published_protocol_by_default(qi_eval, url):
    result = qi_eval("libero", "--url", url, "--episodes", "1", "--json")
    conditions = json.loads(result.stdout)["conditions"]
    assert [conditions[key] for key in ("suite", "seed", "replan", "max_steps")] == ["libero_10", 7, 5, 520]
    assert " of 50 " in qi_eval("libero", "--url", url, "--max-steps", "1").stdout


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("libero", "either --url"),
        ("libero --url URL --steps 1", "--steps is for --model"),
        ("pusht --url URL", "no suite 'pusht'"),
        ("libero --url URL --task plate", "has no 'plate'; it has cup"),
        ("libero --url URL --task cup --task cup", "given once"),
        ("libero --url URL --episodes 51", "has 50 start states"),
        ("libero --url URL --max-steps 521", "at most 520"),
        ("libero --url URL --replan 11", "a chunk has 10"),
        ("libero --url URL --results .", "Is a directory"),
        ("libero --url URL --ca-file ca.pem", "use wss://"),
        ("libero --url robot:8000", "isn't a valid URI"),
        ("libero --model random:pi05-tiny --preset aloha --device cpu", "takes 7 numbers for an action"),
    ],
)
def test_mistakes_are_named(qi_eval, url, arguments, said):
    result = qi_eval(*arguments.replace("URL", url).split())
    assert result.exit_code == 1 and said in result.stderr and not result.stdout


def test_the_key_is_sent_and_a_server_without_the_preset_is_refused(qi_eval, monkeypatch):
    with serve(api_key="secret") as url:
        assert "401" in qi_eval("libero", "--url", url).stderr
        monkeypatch.setenv("QI_API_KEY", "secret")
        assert "--preset libero" in qi_eval("libero", "--url", url).stderr
