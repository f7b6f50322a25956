"""FastWAM with seeded random weights. It needs no file, and its actions mean nothing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from qi_models.fastwam import upstream
from qi_models.fastwam.mosaic import Mosaic
from qi_models.fastwam.parts import Parts
from qi_models.fastwam.processor import FastWamProcessor
from qi_models.fastwam.prompts import Ids, Rows
from qi_models.fastwam.tensors import HEAD_DIM, Sizes
from qi_models.interface import Camera, Options
from qi_models.layers.wan_dit import DitSizes
from qi_models.layers.wan_files import random_vae
from qi_models.normalize import Normalizer
from qi_models.robot import Tile
from qi_models.tokenizer import hashing_tokenizer
from qi_models.weights import RandomTensors, Shapes, Tensors

VIDEO = DitSizes(30, 3072, 14336, 24, HEAD_DIM, text_width=4096, time_width=256)
FULL = Sizes(VIDEO, replace(VIDEO, width=1024, hidden=4096), state_dim=8, action_dim=7)
TINY_VIDEO = DitSizes(2, 64, 96, 2, 32, text_width=32, time_width=16)
TINY = replace(FULL, video=TINY_VIDEO, action=replace(TINY_VIDEO, width=32, hidden=64))
TINY_SIDE, VOCABULARY = 64, 256384


def read(tiny: bool, options: Options) -> tuple[Tensors, Sizes, Parts, FastWamProcessor]:
    """With a preset, as upstream trains for it. Without, two cameras under LeRobot's kind of names."""
    robot, training = upstream.find_robot(options.preset or "libero")
    sizes = TINY if tiny else FULL
    sizes = replace(sizes, state_dim=len(robot.state_names), action_dim=len(robot.actions.names))
    encode = hashing_tokenizer(VOCABULARY).encode
    encoder = partial(_draw_rows, sizes.video.text_width)
    parts = Parts(random_vae(tiny, options.predict_frames), lambda text: [*encode(text), 0], encoder)
    state, actions = (Normalizer.identity(dim, np.float32) for dim in (sizes.state_dim, sizes.action_dim))
    processor = upstream.make_processor(robot, training, sizes, parts, state, actions, options)
    if not options.preset:
        side = TINY_SIDE if tiny else processor.mosaic.size[0]
        cameras = tuple(Camera((f"observation.images.{name}",), (side, side)) for name in ("top", "wrist"))
        signature = replace(
            processor.signature, cameras=cameras, state_names=("observation.state",), robot=None, switches=()
        )
        mosaic = Mosaic((Tile(0, 0, side, side), Tile(0, side, side, side)), quantized=False)
        processor = replace(processor, signature=signature, mosaic=mosaic)
    return _tensors(sizes.shapes()), sizes, parts, processor


def _tensors(shapes: Shapes) -> RandomTensors:
    return RandomTensors(shapes, lambda name: "norm" in name and not name.endswith("bias"))


def _draw_rows(width: int, prompts: Sequence[Ids]) -> list[Rows]:
    """In place of a text encoder, which no call's time depends on."""
    return [np.random.default_rng(ids).standard_normal((len(ids), width), np.float32) for ids in prompts]
