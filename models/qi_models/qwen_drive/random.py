"""Qwen-Drive with seeded random weights. It needs no file, and its trajectories mean nothing."""

import torch
from torch import Tensor

from qi_models.layers.qwen35 import Rope, is_scale
from qi_models.qwen_drive.chat import Chat
from qi_models.qwen_drive.config import Backbone, Config, Expert, Text, Vision
from qi_models.qwen_drive.tensors import LANGUAGE, backbone_shapes, planner_shapes
from qi_models.tokenizer import Tokenizer, hashing_tokenizer
from qi_models.weights import RandomTensors, Rows, Tensors

TURN_MARKS, IMAGE_MARKS, END = (1, 2), (3, 4), 5


class CalmTensors(RandomTensors):
    """Untrained weights on the planner's fast waves would magnify a rounding error at every step."""

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        tensor = super().read(name, device, dtype, rows)
        return tensor / 128 if name.endswith("fourier_encoder.net.0.weight") else tensor


def _backbone(text: Text, vision: Vision) -> Backbone:
    start, end = IMAGE_MARKS
    return Backbone(
        text_config=text,
        vision_config=vision,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
    )


FULL = Config(
    vlm_config=_backbone(
        Text(
            vocab_size=248320,
            hidden_size=2560,
            intermediate_size=9216,
            layer_types=("linear_attention", "linear_attention", "linear_attention", "full_attention") * 8,
            num_attention_heads=16,
            num_key_value_heads=4,
            rope_parameters=Rope(rope_theta=1e7),
            eos_token_id=END,
        ),
        Vision(
            depth=24, hidden_size=1024, intermediate_size=4096, num_heads=16, num_position_embeddings=2304
        ),
    ),
    min_reasoning_tokens=32,
    max_reasoning_tokens=32,
)
TINY = Config(
    vlm_config=_backbone(
        Text(
            vocab_size=1024,
            hidden_size=64,
            intermediate_size=128,
            layer_types=("linear_attention", "full_attention") * 2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=32,
            linear_num_key_heads=1,
            linear_num_value_heads=2,
            linear_key_head_dim=32,
            linear_value_head_dim=32,
            rope_parameters=Rope(rope_theta=1e7, mrope_section=(2, 1, 1)),
            eos_token_id=END,
        ),
        Vision(
            depth=1,
            hidden_size=64,
            intermediate_size=128,
            num_heads=2,
            num_position_embeddings=64,
            patch_size=4,
        ),
    ),
    expert_config=Expert(
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        layers_per_kv=1,
    ),
    history_image_pixels=16 * 32,
    current_image_pixels=24 * 48,
    image_patch_size=4,
    min_reasoning_tokens=4,
    max_reasoning_tokens=4,
)


def read(tiny: bool, reasons: bool) -> tuple[Config, Tensors, Chat]:
    config = TINY if tiny else FULL
    tensors = CalmTensors(
        backbone_shapes(config) | planner_shapes(config), lambda name: is_scale(name, LANGUAGE)
    )
    vocabulary = config.vlm_config.text_config.vocab_size
    words = hashing_tokenizer(vocabulary - END).encode
    tokenizer = Tokenizer(lambda text: [END + token for token in words(text)], 0, vocabulary)
    return config, tensors, Chat(tokenizer, TURN_MARKS, IMAGE_MARKS, reasons)
