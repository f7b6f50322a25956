"""`qi verify --against`: a recording of the training stack, a flight recording, and a running server."""

import json
import socket
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from openpi_client import msgpack_numpy
from websockets.sync.server import serve as serve_socket

from qi_models.robot import BUILT_IN
from qi_server import Policy
from qi_server.checks.against import compare_means
from qi_server.client import connect
from scripts.recordings import COMMITTED
from tests.server.live import load, observe, raw_stream, serve

CPU = ("--device", "cpu")
LEROBOT, OPENPI = "lerobot-pi05-relative", "openpi-jax-pi05"
TOP, WRIST = "observation.images.top", "observation.images.wrist"


def swap_cameras(saved):
    """As a config written by hand might."""
    if saved.folder.name == LEROBOT:
        with saved.step("rename_observations_processor") as step:
            step["config"]["rename_map"] |= {TOP: TOP, WRIST: WRIST}
        return ()
    text = BUILT_IN["droid"].read_text().replace("base_0", "@").replace("left_wrist_0", "base_0")
    (path := saved.folder / "robot.toml").write_text(text.replace("@", "left_wrist_0"))
    return "--preset", path


def spoil_statistics(key):
    def spoil(saved):
        if saved.folder.name == LEROBOT:
            with saved.tensors("*_normalizer*" if key == "state" else "*_unnormalizer*") as statistics:
                statistics["observation.state.max" if key == "state" else "action.mean"] += 0.5
        else:
            with saved.json("assets/droid/norm_stats.json") as content:
                content["norm_stats"][key]["q99"][:8] = np.add(
                    content["norm_stats"][key]["q99"][:8], 2
                ).tolist()
        return ()

    return spoil


MISTAKES = {
    "cameras": swap_cameras,
    "state": spoil_statistics("state"),
    "actions": spoil_statistics("actions"),
}


def verify(qi, saved, against, *options):
    preset = ("--preset", saved.case.settings["preset"]) if "preset" in saved.case.settings else ()
    return qi("verify", saved.folder, *CPU, *preset, "--against", against, "--json", *options)


def verdicts(result):
    return result.exit_code, [check["passed"] for check in result.facts["checks"]]


@pytest.mark.parametrize("name", [LEROBOT, OPENPI])
def test_the_scripts_recording_of_the_training_stack_passes(qi, checkpoint, name):
    assert verdicts(verify(qi, checkpoint(name), COMMITTED / name / "reference.mcap")) == (0, [True, True])


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("name", [LEROBOT, OPENPI])
def test_a_mistake_that_the_first_check_cannot_see_fails_against_a_recording(qi, checkpoint, name, mistake):
    saved = checkpoint(name)
    result = verify(qi, saved, COMMITTED / name / "reference.mcap", *MISTAKES[mistake](saved))
    assert verdicts(result) == (1, [True, False])


def test_another_prompt_is_found_by_its_tokens_however_little_the_actions_move(qi, checkpoint):
    reference = COMMITTED / LEROBOT / "reference.mcap"
    result = verify(qi, checkpoint(LEROBOT), reference, "--lerobot-version", "0.4", "--tolerance", 1)
    assert verdicts(result) == (1, [True, False])
    assert all(joint["passed"] for joint in result.facts["checks"][1]["joints"])
    assert "input 'tokens' differs" in result.facts["checks"][1]["note"]


def test_action_limits_are_left_out_against_a_training_stack(qi, checkpoint, monkeypatch):
    monkeypatch.setenv("QI_ACTION_MAX", json.dumps([0] * 6))
    assert verify(qi, checkpoint(LEROBOT), COMMITTED / LEROBOT / "reference.mcap").exit_code == 0


def test_a_recording_that_is_damaged_absent_or_of_another_model(qi, checkpoint, tmp_path):
    saved, whole, path = (
        checkpoint(LEROBOT),
        (COMMITTED / LEROBOT / "reference.mcap").read_bytes(),
        tmp_path / "r.mcap",
    )

    def refusal(against):
        result = verify(qi, saved, against)
        assert (result.exit_code, result.stdout) == (1, "")
        assert str(against) in result.stderr
        return result.stderr

    assert "No such file" in refusal(path)
    assert "holds no call" in refusal(tmp_path)
    middle = len(whole) // 2
    for content in (
        b"",
        b"not a recording",
        whole[:middle],
        whole[:middle] + b"\xff" * 4 + whole[middle + 4 :],
    ):
        path.write_bytes(content)
        assert "damaged, cut short or not MCAP" in refusal(path)
    path.write_bytes(whole.replace(b"version\x01\0\0\x001", b"version\x01\0\0\x002"))
    assert "format version 1" in refusal(path)
    assert "does not fit the model" in refusal(COMMITTED / OPENPI / "reference.mcap")


def test_a_flight_recording_replays_with_its_noise_guidance_and_limits(qi, tmp_path, monkeypatch):
    limit = [0.5] * 7
    with serve(Policy.load("random:pi05-tiny", device="cpu", action_max=limit), record=tmp_path) as url:
        with connect(url) as client:
            client.infer(observe(0))
            client.infer(observe(1) | {"seed": None})
        with raw_stream(url) as stream:
            for tick in (0, 3):
                assert stream.ask(tick, observe(tick) | {"inference_delay": 2}, tick=tick)["type"] == "chunk"
    replay = ("verify", "random:pi05-tiny", *CPU, "--against", tmp_path, "--observations", tmp_path, "--json")
    assert verdicts(qi(*replay)) == (1, [True, False])
    monkeypatch.setenv("QI_ACTION_MAX", json.dumps(limit))
    check = qi(*replay).facts["checks"][1]
    assert "on 4 calls" in check["title"]
    assert [joint["largest"] for joint in check["joints"]] == [0] * 7
    assert verdicts(qi(*replay, "--steps", 2)) == (1, [True, False])


@contextmanager
def openpi_server(answer):
    """As openpi's: empty metadata, no way to pass noise, and a traceback on any error."""

    def handle(connection):
        connection.send(msgpack_numpy.packb({}))
        for seed, frame in enumerate(connection, 1000):
            message = msgpack_numpy.unpackb(frame) | {"noise": None, "seed": seed}
            try:
                connection.send(msgpack_numpy.packb(answer(message)))
            except KeyError as error:
                connection.send(f"Traceback (most recent call last):\n  ...\nKeyError: {error}\n")

    with serve_socket(handle, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{server.socket.getsockname()[1]}"


@pytest.mark.parametrize("mistake", [None, "cameras", "actions"])
def test_a_server_that_draws_its_own_noise(qi, checkpoint, mistake):
    saved = checkpoint(LEROBOT)
    # A trained policy's actions follow what it sees far more than its noise. Random weights' do not.
    with saved.tensors() as tensors:
        tensors["model.action_in_proj.weight"] /= 100
        tensors["model.action_out_proj.weight"] *= 10
    with saved.tensors("*_unnormalizer*") as statistics:
        statistics["action.std"] /= 10
    with openpi_server(saved.load(steps=1).infer) as url:
        options = MISTAKES[mistake](saved) if mistake else ()
        result = verify(qi, saved, url, "--steps", 1, *options)
    assert verdicts(result) == (int(bool(mistake)), [True, not mistake])
    assert "draws its own noise" in result.facts["checks"][1]["note"]


def test_a_server_that_takes_the_noise_is_compared_exactly(qi):
    with serve() as url:
        right, wrong = (
            qi("verify", "random:pi05-tiny", *CPU, "--against", url, "--steps", n, "--json") for n in (10, 9)
        )
    assert (verdicts(right), verdicts(wrong)) == ((0, [True, True]), (1, [True, False]))
    assert not right.facts["checks"][1]["note"]


@pytest.mark.parametrize(
    ("missing", "cause"),
    [("velocity", "KeyError: 'velocity'"), (None, "shape [10, 14], and the model [50, 14]")],
)
def test_aloha_is_sent_as_openpi_takes_it_and_its_errors_are_told(qi, missing, cause):
    def answer(message):
        assert {image.shape for image in message["images"].values()} == {(3, 240, 320)}
        return message[missing] if missing else {"actions": np.zeros((10, 14))}

    with openpi_server(answer) as url:
        result = qi("verify", "random:pi05-tiny", *CPU, "--preset", "aloha", "--against", url)
    assert (result.exit_code, cause in result.stderr, "Traceback" in result.stderr) == (1, True, False)


def test_an_address_where_nothing_listens(qi):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for scheme, cause in (("ws", "refused"), ("http", "isn't ws or wss")):
            url = f"{scheme}://127.0.0.1:{unused.getsockname()[1]}"
            result = qi("verify", "random:pi05-tiny", *CPU, "--against", url)
            assert (result.exit_code, url in result.stderr, cause in result.stderr) == (1, True, True)


@pytest.mark.parametrize("modes", [False, True])
def test_chance_alone_does_not_part_two_equal_policies_and_a_shift_does(modes):
    """The hardest case: a whole chunk moves as one, so its rows add no evidence."""
    random, signature = np.random.default_rng(0), load().reader.signature

    def draw():
        shape = (4, 32, 1, 7)
        return (random.choice([-1.0, 1], shape) if modes else random.standard_normal(shape)).repeat(3, 2)

    assert all(compare_means("", signature, draw(), draw(), 1e-9).passed for _ in range(40))
    shifted = compare_means("", signature, draw() + np.eye(7)[2], draw(), 1e-9)
    assert [joint["passed"] for joint in shifted.joints()] == [index != 2 for index in range(7)]


def test_the_script_is_printed_whole_and_imports_nothing_of_qi(qi):
    script = qi("verify", "--script").stdout
    compile(script, "record_reference.py", "exec")
    assert script.endswith("main(sys.argv[1:])\n")
    assert "qi_" not in script
