import io

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from qi_models.errors import LoadError, RequestError
from qi_models.interface import Camera, Signature
from qi_models.robot import read_robot
from qi_server.noise import Noise
from qi_server.observation import ObservationReader
from tests.server.test_wire import messages

CAMERAS = (Camera(("images/top",), (8, 8)), Camera(("images/wrist",), (8, 8), "optional"))
READER = ObservationReader(Signature(CAMERAS, ("state",), 2, 2, (3, 2)))
FRAME = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
GOOD = {"images/top": FRAME, "state": np.array([0.5, -1]), "prompt": "pick"}


def encoded(frame, format):
    file = io.BytesIO()
    PIL.Image.fromarray(frame).save(file, format)
    return file.getvalue()


def read_or_refuse(message):
    """What is read is fit for a model."""
    try:
        images, state, prompt, noise = READER.read(message)
    except RequestError as error:
        assert 0 < len(str(error).encode()) < 8000
        return
    for image in filter(lambda image: image is not None, images):
        assert image.shape[2:] == (3,)
        assert image.dtype == np.uint8 or 0 <= image.min() <= image.max() <= 1
    assert (state.shape, noise.shape, type(prompt)) == ((2,), (3, 2), str)
    assert np.isfinite(np.float32([*state, *noise.flat])).all()
    prompt.encode()


nearly_right = npst.arrays(npst.scalar_dtypes(), st.sampled_from([(), (2,), (3, 2), (8, 8, 3), (3, 8, 8)]))


@pytest.mark.parametrize("key", [*GOOD, "images/wrist", "images", "task", "seed", "noise"])
@given(value=messages | nearly_right)
def test_any_value_is_read_or_refused(key, value):
    read_or_refuse(GOOD | {key: value})


@given(st.sampled_from(["JPEG", "PNG"]), st.integers(0), st.binary(min_size=1, max_size=4))
def test_damaged_files_are_read_or_refused(format, place, damage):
    data = encoded(FRAME, format)
    place %= len(data)
    read_or_refuse(GOOD | {"images/top": data[:place] + damage + data[place + len(damage) :]})


@given(npst.arrays(np.uint8, st.tuples(st.integers(8, 20), st.integers(8, 20), st.just(3))))
def test_every_form_of_a_frame_gives_the_same_pixels(frame):
    for form in (frame, frame.transpose(2, 0, 1).copy(), encoded(frame, "PNG")):
        np.testing.assert_array_equal(READER.read(GOOD | {"images/top": form}).images[0], frame)


def test_red_stays_red_in_a_jpeg():
    red = np.tile(np.uint8([255, 0, 0]), (16, 16, 1))
    image = READER.read(GOOD | {"images/top": encoded(red, "JPEG")}).images[0]
    np.testing.assert_allclose(image.astype(int), red, atol=2)


@pytest.mark.parametrize(
    "prompt", ["café", "café".encode(), np.array("café"), np.array("café", ">U9"), np.array("café".encode())]
)
@pytest.mark.parametrize("key", ["prompt", "task"])
def test_every_form_of_a_prompt(key, prompt):
    assert READER.read(GOOD | {"prompt": None} | {key: prompt}).prompt == "café"


def test_cameras_go_by_name_and_may_be_nested():
    images = READER.read(GOOD | {"images/top": None, "images": {"wrist": FRAME[:8], "top": FRAME}}).images
    assert [len(image) for image in images] == [16, 8]
    assert READER.read(GOOD).images[1] is None


def test_noise_is_fresh_unless_given_or_seeded():
    def noise(**fields):
        return READER.read(GOOD | fields).noise.tolist()

    assert noise() != noise()
    assert noise(seed=0) == noise(seed=np.int32(0)) != noise(seed=1)
    assert noise(noise=[[1, 2], [3, 4], [5, 6]]) == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"images/wirst": FRAME}, "images/wirst: the model has no such camera"),
        ({"images": {"top": FRAME}}, "images/top: it came twice"),
        ({"task": "place"}, "they differ"),
        ({"seed": 1, "noise": np.zeros((3, 2))}, "both came"),
        ({"seed": True}, "seed: got True"),
        ({"state": [1e39, 0]}, "NaN or infinity"),
        ({"state": ["x" * 10**7] + [0] * 4095}, "a list of something else"),
        ({"noise": [[1], [1, 2]]}, "ragged"),
        ({"prompt": b"\xff"}, "not valid UTF-8"),
        ({"prompt": np.uint32([0x110000]).view("U1").reshape(())}, "not valid UTF-8"),
        ({"prompt": "x" * 4097}, "the limit is 4096"),
        ({"k" * 257: 0}, "at most 256 characters"),
        ({"images/top": encoded(np.zeros((4096, 4096), np.uint8), "PNG")}, "got 4096x4096"),
        ({"images/top": encoded(np.zeros((8, 8), np.uint16), "PNG")}, "expected 8-bit RGB"),
        ({"images/top": encoded(FRAME, "BMP")}, "not a whole JPEG or PNG"),
        ({"images/top": FRAME[:7]}, "sides of 8 or more"),
    ],
)
def test_refused(fields, reason):
    with pytest.raises(RequestError, match=reason):
        READER.read(GOOD | fields)


@pytest.mark.parametrize(("state", "reason"), [(9, "has 8 state values"), (8, "no camera for")])
def test_preset_that_does_not_fit_the_model(state, reason):
    with pytest.raises(LoadError, match=reason):
        ObservationReader(Signature(CAMERAS, ("state",), state, 7, (3, 7), read_robot("libero")))


def test_drawing_noise_ahead_does_not_change_its_sequence():
    plain, early = Noise(3), Noise(3)
    for times in (1, 0, 2):
        for _ in range(times):
            early.draw_ahead((3, 2))
        np.testing.assert_array_equal(early.draw((3, 2)), plain.draw((3, 2)))
