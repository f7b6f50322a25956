"""What is GR00T's own. test_conformance.py has the rest."""

import sys

import numpy as np
import pytest

from qi_models.errors import RequestError
from scripts.recordings import TOLERANCE, draw_observation, image
from tests.models.checks import assert_as_recorded, assert_refused

LIBERO, DROID = "nvidia-groot-libero", "nvidia-groot-droid"
WRIST = "observation.images.wrist"


def test_the_embodiment_must_be_named_unless_it_is_the_only_one(checkpoint):
    saved = checkpoint(LIBERO)
    for embodiment in (None, "new_embodiment"):
        assert_refused(saved, "--embodiment from libero_sim, droid", embodiment=embodiment)
    with saved.json("statistics.json") as statistics:
        del statistics["droid"]
    assert_as_recorded(saved, embodiment=None)
    assert_refused(checkpoint("lerobot-groot"), "was trained for new_embodiment", embodiment="droid")


def test_the_processors_files_may_have_their_own_folder(checkpoint):
    saved = checkpoint(LIBERO)
    (saved.folder / "processor").mkdir()
    for name in ("processor_config.json", "statistics.json", "embodiment_id.json"):
        (saved.folder / name).rename(saved.folder / "processor" / name)
    assert_as_recorded(saved)


def test_groups_are_published_and_nvidias_camera_names_work(checkpoint):
    saved = checkpoint(DROID)
    policy = saved.load()
    assert list(policy.metadata["state_groups"].items()) == [("fingers", 1), ("joints", 3), ("pose", 9)]
    assert list(policy.metadata["action_groups"].items()) == [("pose", 9), ("fingers", 1), ("arm", 3)]
    assert policy.metadata["action_names"][8:11] == ["pose.8", "fingers", "arm.0"]
    renamed = {
        key.replace("observation.images.", "video."): value for key, value in saved.observation.items()
    }
    np.testing.assert_allclose(policy.infer(renamed)["actions"], saved.case.actions, rtol=0, atol=TOLERANCE)


def test_earlier_frames_come_first(checkpoint):
    saved, earlier = checkpoint(DROID), draw_observation(image(64, 64, 3), "earlier")
    policy = saved.load()
    without, given = (
        [
            frame.pixels.tobytes()
            for frame in policy.model.processor.encode(policy.reader.read(message)).frames
        ]
        for message in (saved.observation, saved.observation | {f"{WRIST}_minus15": earlier})
    )
    assert without[:2] == without[2:]
    assert [a == b for a, b in zip(without, given, strict=True)] == [False, True, True, True]


def test_the_libero_preset_and_a_shorter_chunk_than_the_noise(checkpoint):
    saved = checkpoint(LIBERO)
    policy, keys = saved.load(preset="libero"), ("observation.images.", "observation.")
    message = {
        k.replace(keys[0], keys[1]).replace(keys[1], "observation/"): v for k, v in saved.observation.items()
    }
    np.testing.assert_allclose(policy.infer(message)["actions"], saved.case.actions, rtol=0, atol=TOLERANCE)
    assert (policy.metadata["horizon"], policy.metadata["noise_shape"]) == (8, [12, 20])
    assert set(saved.case.actions[:, 6]) <= {-1, 1}


@pytest.mark.parametrize("name", [LIBERO, DROID, "lerobot-groot-relative"])
def test_committed_actions_go_back_into_the_models_units(checkpoint, name):
    saved = checkpoint(name)
    embodiment, state = saved.load().model.processor.embodiment, saved.observation["observation.state"]
    output = np.random.default_rng(0).uniform(-0.9, 0.9, embodiment.actions.low.shape)
    for part in embodiment.relative:
        if part.is_pose:  # Only a true rotation can come back as it went.
            rotation = np.tile([0, 0.6, 0.8, 0.6, 0.64, -0.48], (len(output), 1))
            output[:, 3:9] = embodiment.actions.normalize(np.pad(rotation, ((0, 0), (3, 4))))[:, 3:9]
    actions = embodiment.to_robot(output, state)
    np.testing.assert_allclose(embodiment.from_robot(actions[:5], state), output[:5], atol=1e-5)


@pytest.mark.parametrize("sizes", [[(64, 64), (48, 85)], [(85, 48)] * 2, [(20, 64)] * 2])
def test_frames_whose_proportions_have_no_graph_are_refused(checkpoint, sizes):
    saved = checkpoint(LIBERO)
    policy, keys = saved.load(), [key for key in saved.observation if "images" in key]
    frames = {key: np.zeros((*size, 3), np.uint8) for key, size in zip(keys, sizes, strict=True)}
    with pytest.raises(RequestError, match=r"images\.\w+: got \d+x\d+ pixels.*1:1 to 16:9"):
        policy.infer(saved.observation | frames)


def test_a_prompt_cannot_pass_for_an_image_or_lose_its_end(checkpoint):
    saved = checkpoint("lerobot-groot")
    policy = saved.load()
    for task, cause in (("<|image_pad|>", "stands for an image"), ("x" * 200, "at most 128")):
        with pytest.raises(RequestError, match=cause):
            policy.infer(saved.observation | {"task": task})


def action_config(content, index):
    return content["modality_configs"]["droid"]["action"]["action_configs"][index]


@pytest.mark.parametrize(
    ("place", "change", "cause"),
    [
        (lambda c: c, {"use_mean_std": True}, "use_mean_std"),
        (lambda c: c, {"apply_sincos_state_encoding": True}, "apply_sincos_state_encoding"),
        (
            lambda c: c["modality_configs"]["droid"]["state"],
            {"mean_std_embedding_keys": ["pose"]},
            "mean_std",
        ),
        (
            lambda c: c["modality_configs"]["droid"]["state"],
            {"modality_keys": ["toes"]},
            "'toes' lack min and max",
        ),
        (
            lambda c: c["modality_configs"]["droid"]["action"],
            {"delta_indices": [1, 2]},
            "actions from now on",
        ),
        (lambda c: action_config(c, 0), {"format": "XYZ_ROTVEC"}, "only xyz_rot6d"),
        (lambda c: action_config(c, 2), {"state_key": "pose"}, "'arm' need a state 'pose' of their size"),
    ],
)
def test_processing_that_qi_does_not_do_is_refused(checkpoint, place, change, cause):
    saved = checkpoint(DROID)
    with saved.json("processor_config.json") as content:
        place(content["processor_kwargs"]).update(change)
    assert_refused(saved, cause)


def test_an_embodiment_that_the_weights_lack_is_refused(checkpoint):
    saved = checkpoint(DROID)
    with saved.json("embodiment_id.json") as indices:
        indices["droid"] = 11
    assert_refused(saved, "no embodiment number 11")


def test_opencv_is_needed_only_where_training_used_it(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert_as_recorded(checkpoint("lerobot-groot"))
    assert_refused(checkpoint(LIBERO), "needs cv2...[groot]")
