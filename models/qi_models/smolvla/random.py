"""SmolVLA with seeded random weights. It needs no file, and its actions mean nothing."""

import math
from dataclasses import replace

from qi_kernels.frames import Canvas
from qi_models.interface import Options, stand_in_signature
from qi_models.layers.decoder import DecoderSizes, Style
from qi_models.layers.siglip import SiglipSizes
from qi_models.normalize import Normalizer
from qi_models.processor import FlowProcessor
from qi_models.smolvla.lerobot import write_prompt
from qi_models.smolvla.tensors import Sizes
from qi_models.tokenizer import hashing_tokenizer
from qi_models.weights import RandomTensors, Tensors, is_norm_weight

LLAMA = DecoderSizes(16, 960, 2560, 15, 64, key_heads=5, style=Style("silu", 1e-5))
FULL = Sizes(
    SiglipSizes(12, 768, 3072, 12, patch=16, patches=1024),
    4,
    LLAMA,
    replace(LLAMA, width=720, hidden=2048),
    crossing=tuple(range(1, 16, 2)),
    vocabulary=49280,
)
TINY_LLAMA = replace(LLAMA, depth=2, width=96, hidden=128, heads=6, head_dim=16, key_heads=2)
TINY = Sizes(
    SiglipSizes(2, 64, 128, 4, patch=16, patches=16), 2, TINY_LLAMA, replace(TINY_LLAMA, width=48), (1,), 1024
)
HORIZON, MAX_TOKENS, FRAME_SIDE = 50, 48, 256


def read(tiny: bool, options: Options) -> tuple[Tensors, Sizes, FlowProcessor]:
    sizes = TINY if tiny else FULL
    signature = stand_in_signature(options.preset, FRAME_SIDE, (HORIZON, sizes.action_width))
    patch = sizes.vision.patch
    processor = FlowProcessor(
        sizes.capacity,
        signature,
        Canvas(math.isqrt(sizes.vision.patches) * patch, patch, pad=-1.0, quantized=False),
        hashing_tokenizer(sizes.vocabulary),
        write_prompt,
        MAX_TOKENS,
        Normalizer.identity(signature.state_dim),
        Normalizer.identity(signature.action_dim),
        centered=False,
    )
    return RandomTensors(sizes.shapes(), is_norm_weight), sizes, processor
