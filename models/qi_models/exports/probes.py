"""One call of each graph with its result, by which an export is checked wherever it is opened."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels.frames import FrameWriter, buffer_bytes
from qi_models.interface import WARM_UP_PROMPT, Call, Network, Observation, Signature

FRAME = (48, 64, 3)
Probe = dict[str, NDArray[Any]]


def draw_scene(signature: Signature, cameras: int) -> Probe:
    random = np.random.default_rng(cameras)
    low, high = np.array(signature.state_range or [(-1, 1)] * signature.state_dim).T
    return {
        "frames": random.integers(0, 256, (cameras, *FRAME), np.uint8),
        "robot_state": random.uniform(low, high),
        "noise": random.standard_normal((1, *signature.noise_shape), np.float32),
    }


def observation_of(probe: Probe) -> Observation:
    return Observation(list(probe["frames"]), probe["robot_state"], WARM_UP_PROMPT, probe["noise"][0])


def fill_buffers(network: Network, call: Call) -> tuple[dict[str, Tensor], Tensor]:
    """The call's arrays, padded with zeros, and its frames."""
    inputs = {name: torch.zeros(shape, dtype=dtype) for name, (shape, dtype) in network.buffers.items()}
    for name, array in call.arrays.items():
        inputs[name].numpy().reshape(-1)[: array.size] = array.ravel()
    frames = np.zeros(buffer_bytes(len(call.frames)), np.uint8)
    FrameWriter(frames).write(call.frames)
    return inputs, torch.from_numpy(frames)[None]
