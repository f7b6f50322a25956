"""GR00T with seeded random weights. It needs no file, and its actions mean nothing."""

from dataclasses import replace

import numpy as np

from qi_models.groot.config import Architecture, Backbone, Images, Vision
from qi_models.groot.embodiment import Embodiment, Range
from qi_models.groot.images import Resizer
from qi_models.groot.processor import GrootProcessor, Template
from qi_models.groot.tensors import Sizes
from qi_models.interface import Options, stand_in_signature
from qi_models.layers.blocks import Stack
from qi_models.layers.decoder import DecoderSizes, Style
from qi_models.sampler import Euler
from qi_models.tokenizer import hashing_tokenizer
from qi_models.weights import RandomTensors, Tensors, is_norm_weight

FULL = Sizes(
    Stack(24, 1024, 4096, 16),
    DecoderSizes(16, 2048, 6144, 16, 128, key_heads=8, style=Style("silu", norms_heads=True)),
    Stack(4, 2048, 8192, 32),
    Stack(32, 1536, 6144, 32),
    Architecture(),
    Backbone(),
)
TINY = Sizes(
    Stack(2, 64, 128, 4),
    replace(FULL.language, depth=2, width=64, hidden=128, heads=4, head_dim=16, key_heads=2),
    Stack(1, 64, 128, 4),
    Stack(4, 96, 128, 2),
    Architecture(),
    Backbone(vision_config=Vision(deepstack_visual_indexes=(0,))),
    position_side=8,
    vocabulary=1024,
    hidden=64,
)
TINY_IMAGES = Images(image_target_size=(64, 64), image_crop_size=(58, 58))
TEMPLATE = Template([1, 2, 3], opening=4, image=0, closing=5, end=[6, 3])


def read(tiny: bool, options: Options) -> tuple[Tensors, Sizes, GrootProcessor]:
    sizes, images = (TINY, TINY_IMAGES) if tiny else (FULL, Images())
    side, horizon = images.image_target_size[0], sizes.architecture.action_horizon
    signature = stand_in_signature(options.preset, side, (horizon, sizes.action_width))
    state, actions = np.ones(signature.state_dim), np.ones((horizon, signature.action_dim))
    processor = GrootProcessor(
        signature,
        Embodiment("random", 0, Range(-state, state), Range(-actions, actions), clips_actions=False),
        tuple((index, index) for index in range(len(signature.cameras))),
        Resizer(images, sizes.patch, side**2),
        hashing_tokenizer(sizes.vocabulary),
        TEMPLATE,
        sizes.vocabulary,
        True,
        Euler(sizes.architecture.num_inference_timesteps, signature.noise_shape),
    )
    tensors = RandomTensors(sizes.shapes(), lambda name: is_norm_weight(name) or name.endswith("vlln.weight"))
    return tensors, sizes, processor
