"""No package holds Qwen-Drive's planner. Its backbone is transformers' Qwen3.5."""

import torch
from transformers import Qwen3_5Config, Qwen3_5ForConditionalGeneration

from qi_models.qwen_drive.random import FULL
from qi_models.qwen_drive.tensors import backbone_shapes


def test_the_full_size_backbone_has_transformers_tensors():
    backbone = FULL.vlm_config.model_dump(mode="json", exclude={"model_type"})
    backbone["vision_config"]["out_hidden_size"] = backbone["text_config"]["hidden_size"]
    with torch.device("meta"):
        model = Qwen3_5ForConditionalGeneration(Qwen3_5Config(**backbone))
    shapes = {f"vlm.{name}": tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    assert shapes == backbone_shapes(FULL, has_head=True)
