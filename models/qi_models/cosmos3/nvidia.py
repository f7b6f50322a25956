"""NVIDIA's checkpoints, in the folders of diffusers. Like its server, Qi reads no `scheduler/`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from qi_models.cosmos3.clip import DOMAIN, JOINTS, Clip, Rope
from qi_models.cosmos3.prompt import SPECIAL_TOKENS
from qi_models.cosmos3.tensors import Sizes, canonical_names, check_sizes
from qi_models.errors import LoadError
from qi_models.files import Stored, UsualEpsilon, read_json
from qi_models.interface import Options
from qi_models.layers.wan_files import DIFFUSERS_WEIGHTS, Vae, read_vae
from qi_models.layers.wan_vae import FRAMES_PER_LATENT
from qi_models.robot import Count, Offset, Positive
from qi_models.tokenizer import check_size, locate_tokenizer, read_tokenizer
from qi_models.weights import TensorFile, Tensors

QWEN = "Qwen/Qwen3-VL-8B-Instruct"


class Parts(NamedTuple):
    tensors: Tensors
    sizes: Sizes
    vae: Vae
    tokenize: Callable[[str], list[int]]
    clip: Clip
    rope: Rope
    time_scale: float = 0.001


class RopeScaling(Stored):
    rope_type: Literal["default"] = "default"
    mrope_section: tuple[Offset, Offset, Offset] = Rope.sections


class Transformer(Stored):
    head_dim: Annotated[Count, Field(multiple_of=2)] = 128
    rope_theta: Positive = Rope.base
    rope_scaling: RopeScaling | None = None
    base_fps: Positive = Rope.base_fps
    timestep_scale: Positive = 0.001
    unified_3d_mrope_temporal_modality_margin: Annotated[int, Field(ge=0, le=10**6)] = Rope.margin
    unified_3d_mrope_reset_spatial_ids: Literal[True] = True
    enable_fps_modulation: Literal[True] = True
    rms_norm_eps: UsualEpsilon = 1e-6
    hidden_act: Literal["silu"] = "silu"
    qk_norm_for_text: Literal[True] = True
    use_und_k_norm_for_gen: Literal[False] = False
    action_gen: bool = False
    sound_gen: bool = False


class Solver(Stored):
    scheduler_type: Literal["unipc"] = "unipc"
    num_train_timesteps: Literal[1000] = 1000
    shift: Annotated[float, Field(ge=1, le=1)] = 1
    use_dynamic_shifting: Literal[False] = False


class Language(Stored):
    use_system_prompt: Literal[False] = False


class Positions(Stored):
    vision_temporal_position_mode: Literal["latent_index"] = "latent_index"


class Framework(Stored):
    """What changes the actions in NVIDIA's code, and has no key in diffusers."""

    joint_attn_implementation: Literal["two_way"] = "two_way"
    video_temporal_causal: Literal[False] = False
    fixed_step_sampler_config: None = None
    rectified_flow_inference_config: Solver | None = None
    vlm_config: Language | None = None
    diffusion_expert_config: Positions | None = None


class Wrapper(Stored):
    config: Framework


class Root(Stored):
    model: Wrapper | None = None


class Trained(Stored):
    action_chunk_size: Annotated[int, Field(ge=4, le=128, multiple_of=FRAMES_PER_LATENT)] = Clip.horizon
    conditioning_fps: Annotated[int, Field(ge=1, le=256)] = Clip.fps
    domain_name: Literal["droid_lerobot"] = "droid_lerobot"


class Provenance(Stored):
    """A fine-tune names the config of its training, but does not hold it."""

    config_file: str | None = None
    policy: Trained = Trained()


def read(folder: Path, options: Options) -> Parts:
    read_json(folder / "config.json", Root)
    if not (folder / "transformer").is_dir():
        raise LoadError(f"{folder} has no transformer/; convert it with NVIDIA's convert_model_to_diffusers")
    config = read_json(folder / "transformer/config.json", Transformer)
    if config.sound_gen or not config.action_gen:
        raise LoadError(f"{folder} is a general Cosmos3 model, and no policy for DROID")
    clip = _read_clip(folder / "checkpoint.json", options)

    tensors = TensorFile(folder / "transformer" / DIFFUSERS_WEIGHTS, canonical_names)
    sizes = check_sizes(tensors.shapes, tensors.path, config.head_dim)
    tensors.require_floats()
    if sizes.domains <= DOMAIN or sizes.action_width < JOINTS or sizes.tower.depth < 2:
        raise LoadError(
            f"{tensors.path} has {sizes.domains} domains of {sizes.action_width} channels and "
            f"{sizes.tower.depth} layers; expected at least {DOMAIN + 1}, {JOINTS} and 2"
        )
    sections, margin = (
        (config.rope_scaling or RopeScaling()).mrope_section,
        config.unified_3d_mrope_temporal_modality_margin,
    )
    rope = Rope(config.rope_theta, sections, margin, config.base_fps)
    vae, tokenize = read_vae(folder / "vae", options.predict_frames), _read_tokenizer(folder, options, sizes)
    return Parts(tensors, sizes, vae, tokenize, clip, rope, config.timestep_scale)


def _read_clip(path: Path, options: Options) -> Clip:
    provenance = read_json(path, Provenance) if path.exists() else Provenance()
    if provenance.config_file and not options.prompt_format:
        raise LoadError(
            f"{path} is a fine-tune's, and does not say how its prompts were written. Pass --prompt-format: "
            "json for NVIDIA's DROID recipe, or text. Only joint positions on DROID are served"
        )
    return Clip(provenance.policy.action_chunk_size, provenance.policy.conditioning_fps)


def _read_tokenizer(folder: Path, options: Options, sizes: Sizes) -> Callable[[str], list[int]]:
    own = folder / "text_tokenizer/tokenizer.json"
    given = options.tokenizer or (own if own.exists() else None)
    tokenizer = read_tokenizer(path := locate_tokenizer(given, folder, QWEN, (own.name,)), needs_bos=False)
    for token in SPECIAL_TOKENS:
        if len(tokenizer.encode(token)) != 1:
            raise LoadError(f"the tokenizer {path} has no {token} token, so it is not Qwen's")
    check_size(tokenizer, sizes.vocabulary)
    return tokenizer.encode
