"""Cosmos3 with seeded random weights. It needs no file, and its actions mean nothing."""

import re

from qi_models.cosmos3.clip import Clip, Rope
from qi_models.cosmos3.nvidia import Parts
from qi_models.cosmos3.tensors import QWEN3, Sizes
from qi_models.interface import Options
from qi_models.layers.decoder import DecoderSizes
from qi_models.layers.wan_files import random_vae
from qi_models.tokenizer import hashing_tokenizer
from qi_models.weights import RandomTensors, is_norm_weight

FULL = Sizes(DecoderSizes(36, 4096, 12288, 32, 128, 8, QWEN3), 151936, action_width=64, domains=32)
TINY = Sizes(DecoderSizes(3, 64, 256, 8, 32, 4, QWEN3), 512, action_width=16, domains=9)
TINY_CLIP = Clip(picture=(60, 64), padded=(64, 96))


def read(tiny: bool, options: Options) -> Parts:
    sizes, clip = (TINY, TINY_CLIP) if tiny else (FULL, Clip())
    encode = hashing_tokenizer(sizes.vocabulary).encode
    return Parts(
        RandomTensors(sizes.shapes(), is_norm_weight),
        sizes,
        random_vae(tiny, options.predict_frames),
        lambda text: encode(re.sub(r"<\|(\w+)\|>", r" \1", text)),
        clip,
        Rope(),
    )
