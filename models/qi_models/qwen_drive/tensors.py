"""The names and shapes of Qwen-Drive's tensors. The planner's are in a folder beside the backbone's."""

import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.layers.blocks import Stack
from qi_models.layers.qwen_vision import TowerSizes
from qi_models.qwen_drive.config import Config
from qi_models.weights import (
    WEIGHTS,
    Rows,
    Shapes,
    TensorFile,
    Tensors,
    expect,
    renamed,
    under,
    with_biases,
)

VISION, LANGUAGE, HEAD = "vlm.model.visual", "vlm.model.language_model", "vlm.lm_head"
PLANNER = "planning_expert"
EGO_READERS = {
    "history_encoder": 15 * 3 + 3,
    "history_velocity_encoder": 16 * 2,
    "history_acceleration_encoder": 16 * 2,
    "nav_mlp": 3,
    "ego_mlp": 8,
}
"""The planner's networks that read the car's motion and its command, and how many values each takes."""
FUSED = ("waypoint", "waves", "time", "poses", "index", "velocities", "accelerations")
"""What a waypoint's token is made from, in the order of `query_fusion`'s inputs."""


def tower_sizes(config: Config) -> TowerSizes:
    vision, width = config.vlm_config.vision_config, config.vlm_config.text_config.hidden_size
    stack = Stack(vision.depth, vision.hidden_size, vision.intermediate_size, vision.num_heads)
    return TowerSizes(stack, width, vision.patch_size, math.isqrt(vision.num_position_embeddings))


def backbone_shapes(config: Config, has_head: bool = False) -> Shapes:
    text = config.vlm_config.text_config
    head: Shapes = {f"{HEAD}.weight": (text.vocab_size, text.hidden_size)} if has_head else {}
    return under(VISION, tower_sizes(config).shapes()) | under(LANGUAGE, text.shapes()) | head


def planner_shapes(config: Config) -> Shapes:
    expert = config.expert_config
    width, queries = expert.hidden_size, expert.num_attention_heads * expert.head_dim
    inputs = EGO_READERS | {
        "fourier_encoder.net": 6 * expert.fourier_num_features,
        "time_mlp": expert.time_embed_dim,
        "query_fusion": len(FUSED) * width,
    }
    biased: Shapes = {"trajectory_proj": (width, 3), "out_proj": (3, width)}
    for name, depth in inputs.items():
        biased |= {f"{name}.0": (width, depth), f"{name}.2": (width, width)}
    layer: Shapes = {
        **{f"{kind}_layernorm.weight": (width,) for kind in ("input", "post_attention")},
        **{f"{part}_norm.weight": (expert.head_dim,) for part in "qk"},
        "qkv_proj.weight": (2 * (queries + expert.num_key_value_heads * expert.head_dim), width),
        "o_proj.weight": (width, queries),
        "gate_up_proj.weight": (2 * expert.intermediate_size, width),
        "down_proj.weight": (width, expert.intermediate_size),
        **with_biases({"adaln_modulation.1": (6 * width, width)}),
    }
    shapes = with_biases(biased)
    shapes |= {"waypoint_embed.weight": (config.num_future_points, width), "final_layernorm.weight": (width,)}
    for index in range(expert.num_hidden_layers):
        shapes |= under(f"layers.{index}", layer)
    return under(PLANNER, shapes)


class WithPlanner:
    def __init__(self, backbone: Tensors, planner: Tensors) -> None:
        self._backbone, self._planner = backbone, planner
        self.shapes, self.files = backbone.shapes | planner.shapes, [*backbone.files, *planner.files]

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        return (self._planner if name.startswith(PLANNER) else self._backbone).read(name, device, dtype, rows)


def open_tensors(folder: Path, planner: str, config: Config) -> Tensors:
    """The release has each planner in a folder. A whole model that was saved has its own in the main file."""
    main = TensorFile(folder / WEIGHTS, partial(renamed, _main_name))
    main.require_floats()
    has_head = f"{HEAD}.weight" in main.shapes or not config.vlm_config.tie_word_embeddings
    if not any(name.startswith(PLANNER) for name in main.shapes):
        expect(main.shapes, backbone_shapes(config, has_head), main.path)
        beside = TensorFile(folder / planner / WEIGHTS, partial(renamed, _planner_name))
        beside.require_floats()
        expect(beside.shapes, planner_shapes(config), beside.path)
        return WithPlanner(main, beside)
    if (folder / planner).exists():
        raise LoadError(f"{main.path} holds a planner, and so does {planner}; keep the one that you mean")
    expect(main.shapes, backbone_shapes(config, has_head) | planner_shapes(config), main.path)
    return main


def _main_name(key: str) -> str | None:
    """Qwen3.5's layer for speculative decoding never runs."""
    name = key if key.startswith(("vlm.", PLANNER)) else f"vlm.{key}"
    return None if name.startswith("vlm.mtp.") else name


def _planner_name(key: str) -> str:
    return f"{PLANNER}.{key.removeprefix(f'{PLANNER}.')}"
