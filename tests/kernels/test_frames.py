import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from qi_kernels.frames import Canvas, Frame, FrameWriter, resize
from qi_models.resize import letterbox, torch_bilinear

CANVAS = Canvas(14, 14, pad=-1.0, quantized=False)
FORMATS = st.tuples(st.sampled_from([(9, 12), (12, 9)]), st.booleans(), st.booleans())


def make_frame(random, size, planar, floats):
    pixels = random.integers(0, 256, (3, *size), np.uint8).transpose(1, 2, 0)
    pixels = pixels if planar else pixels.copy()
    return Frame(
        pixels / np.float32(255) if floats else pixels, letterbox(*size, CANVAS.side, torch_bilinear)
    )


@given(st.lists(st.lists(FORMATS, min_size=1, max_size=2), min_size=2, max_size=4))
def test_nothing_of_an_earlier_call_shows(calls):
    random, reused = np.random.default_rng(0), np.zeros(2**14, np.uint8)
    writer = FrameWriter(reused)
    for formats in (*calls, calls[-1]):
        frames, fresh = [make_frame(random, *each) for each in formats], np.zeros_like(reused)
        assert writer.write(frames) == FrameWriter(fresh).write(frames)
        for index in range(len(frames)):
            got, expected = (resize(torch.from_numpy(buffer), index, CANVAS) for buffer in (reused, fresh))
            assert torch.equal(got, expected)
