"""Made-up observations on which a mistake shows: each camera has its own picture, and the state is usual."""

from typing import Any

import numpy as np
import PIL.Image

from qi_server.observation import ObservationReader

PROMPT = "pick up the cup"
WIDTH, HEIGHT = 320, 240
"""Not square, so that the padding counts."""


def make_scene(reader: ObservationReader, seed: int, prompt: str | None = None) -> dict[str, Any]:
    random, signature = np.random.default_rng(seed), reader.signature
    scene: dict[str, Any] = {
        "prompt": prompt or signature.default_prompt or signature.made_up_prompt(PROMPT),
        "noise": random.standard_normal(signature.noise_shape, np.float32),
    }
    low, high = np.array(signature.state_range or ((-1, 1),) * signature.state_dim).T
    state = (low + (high - low) * random.uniform(0.2, 0.8, len(low))).astype(np.float32)
    for names, count in reader.layout.state.items():
        scene[names[0]], state = state[:count], state[count:]
    for camera in reader.layout.cameras:
        if camera.presence != "unused":
            blocks = PIL.Image.fromarray(random.integers(256, size=(3, 4, 3), dtype=np.uint8))
            size = camera.size[::-1] if camera.keeps_proportions else (WIDTH, HEIGHT)
            scene[camera.names[0]] = np.asarray(blocks.resize(size, PIL.Image.Resampling.NEAREST))
    return scene
