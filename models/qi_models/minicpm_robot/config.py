"""What MiniCPM-RobotManip's files say. What Qi cannot serve is refused."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from qi_models.files import Halves, Stored, UsualEpsilon
from qi_models.layers.qwen35 import Qwen35Config
from qi_models.robot import Count

SIDE = 448
"""The makers stretch every frame to this square before their processor sees it."""
Square = tuple[Literal[2], Literal[2]]


class Vision(Stored):
    num_attention_heads: Count
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: UsualEpsilon = 1e-6
    window_kernel_size: Square = (2, 2)


class Backbone(Stored):
    """MiniCPM-V 4.6."""

    vision_config: Vision
    text_config: Qwen35Config
    image_token_id: NonNegativeInt
    insert_layer_id: NonNegativeInt = 6
    """The image encoder's last layer before its first merge."""
    downsample_mode: Literal["16x"] = "16x"
    merge_kernel_size: Square = (2, 2)
    merger_times: Literal[1] = 1
    drop_vision_last_layer: Literal[False] = False


class Config(Stored):
    """config.json."""

    vlm_config: Backbone
    action_horizon: Count
    num_inference_timesteps: Count
    action_dim: Count = 80
    state_dim: Count = 80
    num_timestep_buckets: PositiveInt = 1000
    prediction_type: Literal["clean_action"] = "clean_action"
    proprio_inject: Literal["concat"] = "concat"


class Images(Stored):
    """preprocessor_config.json."""

    use_image_id: bool = True
    patch_size: PositiveInt = 14
    scale_resolution: Literal[448] = 448
    downsample_mode: Literal["16x"] = "16x"
    do_rescale: Literal[True] = True
    rescale_factor: Annotated[float, Field(ge=1 / 255, le=1 / 255)] = 1 / 255
    do_normalize: Literal[True] = True
    image_mean: Halves = Field([])
    image_std: Halves = Field([])
