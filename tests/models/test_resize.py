import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from openpi_client import image_tools

from qi_kernels.frames import Canvas, Frame, FrameWriter, buffer_bytes, resize
from qi_models.interface import Observation, Options
from qi_models.registry import open_model
from qi_models.resize import pillow_bicubic, stretch

BUFFER = np.zeros(buffer_bytes(1), np.uint8)
WRITER = FrameWriter(BUFFER)
OPENPI = open_model("random:pi05", Options(preset="libero")).processor
SIZES = st.tuples(st.integers(8, 700), st.integers(8, 700)).filter(lambda size: max(size) <= 16 * min(size))


def seen(processor, image):
    """What the model sees of an HWC image."""
    state = np.zeros(processor.signature.state_dim)
    WRITER.write(processor.encode(Observation([image], state, "wait", np.zeros(0))).frames)
    return resize(torch.from_numpy(BUFFER), 0, processor.canvas).numpy()


def draw(size, dtype="uint8", planar=False):
    random = np.random.default_rng(size)
    pixels = random.integers(256, size=(3, *size), dtype=np.uint8).transpose(1, 2, 0)
    return (pixels if dtype == "uint8" else pixels / 255).astype(dtype, order="K" if planar else "C")


@given(SIZES, st.sampled_from(["uint8", "float16", "float32", "float64"]), st.booleans())
@example((224, 224), "uint8", False)
@example((225, 225), "uint8", False)
@example((224, 100), "uint8", False)
@example((480, 640), "uint8", True)
@example((720, 1280), "uint8", False)
@example((1080, 1920), "float32", False)
@example((2160, 3840), "uint8", False)
@example((4096, 256), "uint8", False)
def test_openpi_pixels_equal_its_clients_exactly(size, dtype, planar):
    image = draw(size, dtype, planar)
    expected = image_tools.resize_with_pad(image_tools.convert_to_uint8(image), 224, 224)
    np.testing.assert_array_equal(seen(OPENPI, image), expected.astype(np.float32) / 255 * 2 - 1)


@given(SIZES, st.booleans())
@example((448, 448), False)
@example((256, 256), False)
@example((720, 1280), True)
@example((256, 4096), False)
@settings(max_examples=10)
def test_a_bicubic_stretch_equals_pillows_exactly(size, planar):
    image, canvas = draw(size, planar=planar), Canvas(448, 14, pad=0.0, quantized=True)
    WRITER.write([Frame(image, stretch(size, (448, 448), 448, pillow_bicubic))])
    expected = np.asarray(PIL.Image.fromarray(image).resize((448, 448)), np.float32) / 255 * 2 - 1
    np.testing.assert_array_equal(resize(torch.from_numpy(BUFFER), 0, canvas).numpy(), expected)


@pytest.mark.parametrize("value", [0, 255])
def test_flat_frames_stay_flat(value):
    assert np.unique(seen(OPENPI, np.full((999, 999, 3), value, np.uint8))[:223, :223]) == value / 127.5 - 1


def test_a_wide_frame_is_letterboxed_in_the_middle():
    rows = np.flatnonzero(seen(OPENPI, np.full((720, 1280, 3), 255, np.uint8))[:, 0, 0] == 1)
    assert rows.tolist() == list(range(49, 49 + 126))


@pytest.fixture(scope="module")
def lerobot(restored):
    return open_model(str(restored("lerobot-pi0")), Options()).processor


@given(SIZES, st.sampled_from(["uint8", "float32"]), st.booleans())
@example((225, 225), "uint8", False)
@example((720, 1280), "uint8", False)
def test_lerobot_pixels_equal_torchs_interpolation(lerobot, size, dtype, planar):
    height, width = (int(side / (max(size) / 224)) for side in size)
    top, left = (224 - height) // 2, (224 - width) // 2
    picture = torch.from_numpy(draw(size, "float32")).permute(2, 0, 1)[None]
    expected = np.full((224, 224, 3), -1, np.float32)
    resized = F.interpolate(picture, (height, width), mode="bilinear")[0].permute(1, 2, 0)
    expected[top : top + height, left : left + width] = resized.numpy() * 2 - 1
    # torch's builds differ in the last digit of a source coordinate; on each axis that spans a range of 2.
    tolerance = 4 * np.spacing(np.float32(max(size)))
    np.testing.assert_allclose(seen(lerobot, draw(size, dtype, planar)), expected, rtol=0, atol=tolerance)


def test_lerobot_04_pads_with_minus_three(restored):
    processor = open_model(str(restored("lerobot-pi0")), Options(lerobot_version="0.4")).processor
    image = seen(processor, np.zeros((112, 224, 3), np.uint8))
    assert image[:, 0, 0].tolist() == [-3] * 56 + [-1] * 112 + [-3] * 56
