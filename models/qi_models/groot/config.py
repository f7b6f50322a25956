"""What GR00T's files say. The defaults are the released model's; what Qi cannot serve is refused."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, PositiveInt, model_validator

from qi_models.files import Halves, Stored, UsualEpsilon
from qi_models.robot import Count, Name

COSMOS = "nvidia/Cosmos-Reason2-2B"
Index = Annotated[int, Field(ge=0)]
Pixels = Annotated[int, Field(ge=1, le=1024**2)]
Lowered = BeforeValidator(lambda value: value.lower().replace("+", "_") if isinstance(value, str) else value)
Table = list[FiniteFloat] | list[list[FiniteFloat]]
"""For each value, or for each time step and value."""


class Blocks(Stored):
    num_attention_heads: Count = 32
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"
    norm_eps: Annotated[float, Field(ge=1e-5, le=1e-5)] = 1e-5


class Architecture(Stored):
    """NVIDIA's config.json."""

    model_name: str = COSMOS
    action_horizon: Count = 40
    num_inference_timesteps: Count = 4
    num_timestep_buckets: PositiveInt = 1000
    attend_text_every_n_blocks: Count = 2
    diffusion_model_cfg: Blocks = Blocks()
    vl_self_attention_cfg: Annotated[Blocks, BeforeValidator(lambda value: value or {})] = Blocks()
    use_alternate_vl_dit: Literal[True] = True
    state_history_length: Literal[1] = 1


class Vision(Stored):
    num_heads: Count = 16
    deepstack_visual_indexes: tuple[Index, ...] = (5, 11, 17)
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Text(Stored):
    rms_norm_eps: UsualEpsilon = 1e-6
    rope_theta: Annotated[FiniteFloat, Field(gt=1)] = 5e6
    rope_type: Literal["default"] = "default"
    mrope_section: tuple[Index, Index, Index] = (24, 20, 20)

    @model_validator(mode="before")
    @classmethod
    def _lift_rope(cls, content: Any) -> Any:
        """transformers 4 and 5 keep these in different places."""
        for key in ("rope_scaling", "rope_parameters") if isinstance(content, dict) else ():
            content = content | (content[key] if isinstance(content.get(key), dict) else {})
        return content


class Backbone(Stored):
    """Qwen3-VL's config.json."""

    vision_config: Vision = Vision()
    text_config: Text = Text()


class Area(Stored):
    shortest_edge: Pixels = 256**2
    """In spite of its name, the least number of pixels."""


class QwenImages(Stored):
    """Qwen3-VL's preprocessor_config.json."""

    size: Area = Area()
    min_pixels: Pixels | None = None
    image_mean: Halves = Field([])
    image_std: Halves = Field([])


class Images(Stored):
    image_target_size: tuple[Count, Count] = (256, 256)
    image_crop_size: tuple[Count, Count] | None = (230, 230)
    shortest_image_edge: Count | None = None
    crop_fraction: Annotated[float, Field(ge=0.1)] | None = None
    use_albumentations: bool = False
    letter_box_transform: bool = False


class ActionConfig(Stored):
    rep: Annotated[Literal["relative", "absolute", "delta"], Lowered] = "absolute"
    type: Annotated[Literal["eef", "non_eef"], Lowered] = "non_eef"
    format: Annotated[str, Lowered] = "default"
    state_key: Name | None = None


class Modality(Stored):
    modality_keys: Annotated[list[Name], Field(min_length=1)]
    delta_indices: Annotated[list[int], Field(min_length=1)] = Field([0])
    action_configs: list[ActionConfig] | None = None
    mean_std_embedding_keys: Annotated[list[str], Field(max_length=0)] | None = None


class Modalities(Stored):
    video: Modality | None = None
    state: Modality
    action: Modality


class Bounds(Stored):
    min: Table | None = None
    max: Table | None = None
    q01: Table | None = None
    q99: Table | None = None


class Statistics(Stored):
    state: dict[str, Bounds]
    action: dict[str, Bounds]
    relative_action: dict[str, Bounds] = Field({})


class Scaling(Stored):
    use_percentiles: bool = False
    use_relative_action: bool = False
    use_mean_std: Literal[False] = False
    apply_sincos_state_encoding: Literal[False] = False
    exclude_state: Literal[False] = False
