"""Qwen-Drive's config.json. The defaults are those of the makers' code; what Qi cannot serve is refused."""

from typing import Annotated, Literal

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt, model_validator

from qi_models.files import Stored
from qi_models.layers.qwen35 import Qwen35Config
from qi_models.robot import Count, Offset, Positive

Pixels = Annotated[int, Field(ge=1, le=2048 * 1152)]


class Text(Qwen35Config):
    eos_token_id: NonNegativeInt


class Vision(Stored):
    depth: Count
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_heads: Count
    num_position_embeddings: PositiveInt
    patch_size: Count = 16
    spatial_merge_size: Literal[2] = 2
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @model_validator(mode="after")
    def _check_heads(self) -> "Vision":
        if self.hidden_size % (4 * self.num_heads):
            raise ValueError("hidden_size makes no heads whose size is a multiple of 4")
        return self


class Backbone(Stored):
    model_type: Literal["qwen3_5"] = "qwen3_5"
    text_config: Text
    vision_config: Vision
    vision_start_token_id: NonNegativeInt
    vision_end_token_id: NonNegativeInt
    tie_word_embeddings: bool = False


class Expert(Stored):
    """The planner. Its `mrope_section` does not matter: a waypoint's three positions are the same."""

    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 3584
    num_hidden_layers: Count = 32
    num_attention_heads: Count = 16
    num_key_value_heads: Count = 4
    head_dim: Count = 256
    layers_per_kv: Count = 4
    rms_norm_eps: Positive = 1e-5
    time_embed_dim: Annotated[Count, Field(ge=4, multiple_of=2)] = 128
    time_embed_scale: FiniteFloat = 1000
    fourier_num_features: Count = 16
    fourier_max_frequency: Positive = 16
    nav_command_classes: Literal[3] = 3
    ego_status_dim: Literal[8] = 8
    history_dynamics_dim: Literal[2] = 2
    rope_theta: Annotated[FiniteFloat, Field(gt=1)] = 1e7
    partial_rotary_factor: FiniteFloat = 0.25


class Config(Stored):
    vlm_config: Backbone
    expert_config: Expert = Expert()
    num_future_points: Count = 50
    num_history_points: Literal[16] = 16
    trajectory_point_dim: Literal[3] = 3
    trajectory_hz: Annotated[float, Field(ge=10, le=10)] = 10
    trajectory_scale: tuple[Positive, Positive, Positive] = (165, 25, 1.5703125)
    num_inference_steps: Annotated[Count, Field(le=100)] = 10
    noise_init_std: Positive = 1
    noise_seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    min_one_minus_t: Annotated[float, Field(ge=0, le=1)] = 0.1
    history_image_pixels: Pixels = 174080
    current_image_pixels: Pixels = 921600
    image_patch_size: Count = 16
    image_temporal_patch_size: Literal[2] = 2
    image_spatial_merge_size: Literal[2] = 2
    max_reasoning_tokens: Count = 256
    min_reasoning_tokens: Offset = 10

    @model_validator(mode="after")
    def _check_fit(self) -> "Config":
        backbone, expert = self.vlm_config, self.expert_config
        text = backbone.text_config
        if self.image_patch_size != backbone.vision_config.patch_size:
            raise ValueError("image_patch_size is not the image encoder's patch_size")
        theirs = text.num_key_value_heads, text.head_dim, text.rope_parameters.partial_rotary_factor
        if (expert.num_key_value_heads, expert.head_dim, expert.partial_rotary_factor) != theirs:
            raise ValueError(
                "the planner's num_key_value_heads, head_dim and partial_rotary_factor "
                "must be those of the language model, whose keys it reads"
            )
        if expert.num_attention_heads % expert.num_key_value_heads:
            raise ValueError("the planner's num_attention_heads is not a multiple of num_key_value_heads")
        if expert.num_hidden_layers > expert.layers_per_kv * len(text.attending):
            raise ValueError(f"the planner reads more than the {len(text.attending)} layers that have keys")
        return self
