"""MiniCPM-RobotManip with seeded random weights. It needs no file, and its actions mean nothing."""

import re

from qi_models.interface import Options, stand_in_signature
from qi_models.layers.blocks import Stack
from qi_models.layers.qwen35 import Qwen35Config, Rope, is_scale
from qi_models.layers.siglip import SiglipSizes
from qi_models.minicpm_robot.chat import Chat
from qi_models.minicpm_robot.config import Backbone, Config, Vision
from qi_models.minicpm_robot.processor import MiniCpmProcessor
from qi_models.minicpm_robot.sampler import Renoising
from qi_models.minicpm_robot.tensors import LANGUAGE, Sizes
from qi_models.tokenizer import hashing_tokenizer
from qi_models.weights import RandomTensors

QWEN = Qwen35Config(
    vocab_size=248094,
    hidden_size=1024,
    intermediate_size=3584,
    layer_types=("linear_attention", "linear_attention", "linear_attention", "full_attention") * 6,
    num_attention_heads=8,
    num_key_value_heads=2,
    linear_num_value_heads=16,
    rope_parameters=Rope(rope_theta=1e7),
)
TINY_QWEN = Qwen35Config(
    vocab_size=1024,
    hidden_size=64,
    intermediate_size=128,
    layer_types=("linear_attention", "full_attention"),
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    rope_parameters=QWEN.rope_parameters,
)


def _config(text: Qwen35Config, vision_heads: int, merges_after: int) -> Config:
    vision = Vision(num_attention_heads=vision_heads)
    backbone = Backbone(
        vision_config=vision, text_config=text, image_token_id=0, insert_layer_id=merges_after
    )
    return Config(vlm_config=backbone, action_horizon=30, num_inference_timesteps=4)


FULL = Sizes(_config(QWEN, 16, 6), SiglipSizes(27, 1152, 4304, 16, 14, 70**2), Stack(16, 768, 3072, 12))
TINY = Sizes(
    _config(TINY_QWEN, 4, 0), SiglipSizes(2, 64, 96, 4, 8, 100), Stack(2, 128, 128, 2), 64, 8, side=64
)


def read(tiny: bool, options: Options) -> tuple[RandomTensors, MiniCpmProcessor]:
    sizes = TINY if tiny else FULL
    config, vocabulary = sizes.config, sizes.config.vlm_config.text_config.vocab_size
    signature = stand_in_signature(options.preset, sizes.side, (config.action_horizon, config.action_dim))
    training = signature.robot.minicpm_robot if signature.robot else None
    # As in the real one, each mark of the chat is one token.
    words = hashing_tokenizer(vocabulary)
    tokenizer = words._replace(encode=lambda text: words.encode(re.sub(r"<[^<>]+>|\n+", "§", text)))
    introduction = training.introduction if training else ""
    chat = Chat(tokenizer, vocabulary, 0, len(signature.cameras), sizes.image_tokens, True, introduction)
    channels = list(training.channels if training else range(config.action_dim))
    sampler = Renoising(options.steps or config.num_inference_timesteps, signature.noise_shape)
    tensors = RandomTensors(sizes.shapes(), lambda name: is_scale(name, LANGUAGE))
    return tensors, MiniCpmProcessor(signature, sizes, chat, channels, sampler)
