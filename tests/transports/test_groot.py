from types import SimpleNamespace

import numpy as np
import pytest
import zmq

from qi_models.errors import LoadError
from qi_models.interface import Camera, Signature
from qi_server.observation import ObservationReader
from qi_server.samples import sample_observation
from qi_server.settings import ServerSettings
from qi_server.transports.modalities import Modalities
from tests.server.live import STATE, TOP, WRIST, load, observe, serve_all, stock_client
from tests.transports.conftest import KEY
from tests.transports.ways import groot_client, to_groot


def expected(policy, seed=0):
    """Under the server's seed."""
    return policy.infer(observe(seed) | {"seed": 0})["actions"].astype(np.float32)


def act(call, observation, **fields):
    return call("get_action", data={"observation": observation, "options": None}, **fields)


@pytest.mark.parametrize("npy", [False, True], ids=["N1.7", "N1.6"])
def test_an_episode(server, policy, npy):
    observation = to_groot(observe())
    observation["video"]["top"] = np.asfortranarray(observation["video"]["top"])
    with groot_client(server.groot, npy) as call:
        assert call("ping")["status"] == "ok"
        config = {name: part["as_json"] for name, part in call("get_modality_config").items()}
        assert {name: part["modality_keys"] for name, part in config.items()} == {
            name: list(keys) for name, keys in (observation | {"action": ["action"]}).items()
        }
        assert config["action"]["delta_indices"] == list(range(10))
        actions, info = act(call, observation)
        np.testing.assert_array_equal(actions["action"], expected(policy)[None], strict=True)
        assert info == {"weights_version": [0]}
        assert not np.array_equal(act(call, observation)[0]["action"], actions["action"])
        assert call("kill")["status"] == "ignored"
        assert call("reset", data={"options": None}) == {}
        np.testing.assert_array_equal(act(call, observation)[0]["action"], actions["action"])


def test_groups_of_joints_in_a_simulators_batch_and_from_n15(policy):
    def flat(observation):
        state = observation[STATE][None]
        frames = {"video.top": observation[TOP][None], "video.wrist": observation[WRIST][None]}
        return frames | {"state.gripper": state[:, 6:], "state.arm": state[:, :6]}

    groups = {"state_groups": {"arm": 6, "gripper": 2}, "action_groups": {"arm": 6, "gripper": 1}}
    rows, prompt = [flat(observe(seed)) for seed in (1, 2)], observe()["prompt"]
    batch = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    with serve_all(policy, ["groot"], seed=0, **groups) as server:
        with groot_client(server.groot) as call:
            actions, _ = act(call, batch | {"annotation.human.coarse_action": np.array([prompt] * 2)})
        with groot_client(server.groot, npy=True) as call:
            old = call("get_action", data=rows[1] | {"annotation.human.task_description": [prompt]})
    chunks = np.stack([expected(policy, seed) for seed in (1, 2)])
    np.testing.assert_equal(actions, {"action.arm": chunks[..., :6], "action.gripper": chunks[..., 6:]})
    np.testing.assert_equal(old, {key: value[1] for key, value in actions.items()})
    with pytest.raises(LoadError, match="add up to 6"), serve_all(policy, ["groot"], state_groups={"arm": 6}):
        pass


def test_a_groot_model_is_asked_by_what_its_config_names():
    policy = load("groot", steps=1)
    observation = sample_observation(policy.metadata["inputs"], 0)
    with serve_all(policy, ["groot"], seed=0) as server, groot_client(server.groot) as call:
        keys = {name: part["as_json"]["modality_keys"] for name, part in call("get_modality_config").items()}
        sent = to_groot(observation)
        assert keys["video"] == list(sent["video"])
        ends = np.cumsum(list(policy.metadata["state_groups"].values()))[:-1].astype(int)
        sent["state"] = dict(zip(keys["state"], np.split(*sent["state"].values(), ends, -1), strict=True))
        actions = act(call, sent)[0]
    chunk = np.concatenate([actions[name][0] for name in keys["action"]], 1)
    np.testing.assert_array_equal(
        chunk, policy.infer(observation | {"seed": 0})["actions"].astype(np.float32)
    )


def test_earlier_frames_and_liberos_gripper():
    cameras = (Camera(("video.top",), (8, 8)), Camera(("video.top_minus15",), (8, 8), "optional"))
    reader = ObservationReader(Signature(cameras, ("state",), 1, 2, (1, 2)))
    metadata = {"inputs": reader.inputs(), "horizon": 1, "action_dim": 2, "libero_gripper": 1}
    modalities = Modalities(SimpleNamespace(metadata=metadata, reader=reader), ServerSettings())
    assert modalities.config()["video"]["as_json"] == {"delta_indices": [-15, 0], "modality_keys": ["top"]}
    video = np.arange(2).repeat(192).reshape(1, 2, 8, 8, 3)
    batch = modalities.read({"observation": {"video.top": video, "state.state": np.zeros((1, 1, 1))}})
    fields = modalities.observation(batch, 0)
    assert (fields["video.top_minus15"].max(), fields["video.top"].min()) == (0, 1)
    assert modalities.actions(batch, np.array([[[-1.0, -1.0]]]))["action.action"].tolist() == [[[-1, 1]]]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"video": {}}, "video: expected arrays"),
        ({"video": {"top": np.zeros((1, 1, 8, 8, 3), np.uint8)}}, f"{WRIST}: missing"),
        ({"video": {"top": np.zeros((1, 2, 8, 8, 3), np.uint8)}}, "expected [1, 1] and 3 more axes"),
        ({"video": {"top": np.zeros((65, 1, 8, 8, 3), np.uint8)}}, "a batch of 65"),
        ({"state": {"arm": np.zeros((1, 1, 8))}}, "state.state: missing"),
        ({"state": {"state": np.zeros((1, 1, 7))}}, "state.state: got float64 of shape [7]"),
        ({"state": {"state": np.array([[[None]]])}}, "state: got an array whose dtype"),
        ({"language": {"a": [["wave"]], "b": [["pour"]]}}, "they differ"),
        ({"language": {"task": [[1]]}}, "expected a text"),
    ],
)
def test_refused(server, change, reason):
    with groot_client(server.groot) as call:
        assert reason in act(call, to_groot(observe()) | change)["error"]
        assert "endpoint" in call("set_state")["error"]
        assert "action" in act(call, to_groot(observe()))[0]


def test_an_oversized_message_ends_its_connection(server):
    with groot_client(server.groot) as call, call.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as ends:
        call.socket.send(bytes(10**6 + 1))
        assert ends.poll(60_000)
    with groot_client(server.groot) as call:
        assert call("ping")["status"] == "ok"


def test_the_key_and_the_limit_on_clients(locked):
    with groot_client(locked.groot) as call:
        for wrong in (None, "s3cre", [KEY]):
            assert "key is missing or wrong" in act(call, to_groot(observe()), api_token=wrong)["error"]
        assert "action" in act(call, to_groot(observe()), api_token=KEY)[0]
        with stock_client(locked.url, api_key=KEY):
            assert "max_connections" in call("ping", api_token=KEY)["error"]
