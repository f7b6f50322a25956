"""Cosmos3's tensors: their names in the folder of diffusers, and the sizes that their shapes imply.

Each stored layer holds a layer of both towers. Here each tower has the names of a plain Qwen3.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from qi_models.layers.decoder import DecoderSizes, Style
from qi_models.layers.wan_vae import LATENTS, TOKEN_SIDE
from qi_models.ruler import Ruler
from qi_models.weights import Shapes, count_parameters, expect, renamed, under, with_biases

TEXT, VIDEO = "text", "video"
QWEN3 = Style("silu", norms_heads=True)
TOKEN_WIDTH, TIME_WIDTH = LATENTS * TOKEN_SIDE**2, 256
STORED_AS = {
    "self_attn.q_proj": ("self_attn.to_q", "self_attn.add_q_proj"),
    "self_attn.k_proj": ("self_attn.to_k", "self_attn.add_k_proj"),
    "self_attn.v_proj": ("self_attn.to_v", "self_attn.add_v_proj"),
    "self_attn.o_proj": ("self_attn.to_out", "self_attn.to_add_out"),
    "self_attn.q_norm": ("self_attn.norm_q", "self_attn.norm_added_q"),
    "self_attn.k_norm": ("self_attn.norm_k", "self_attn.norm_added_k"),
    **{f"mlp.{p}_proj": (f"mlp.{p}_proj", f"mlp_moe_gen.{p}_proj") for p in ("gate", "up", "down")},
    **{name: (name, f"{name}_moe_gen") for name in ("input_layernorm", "post_attention_layernorm", "norm")},
}
"""In the text tower, and in the video tower."""
MODULES = {
    stored: (tower, name)
    for name, both in STORED_AS.items()
    for tower, stored in zip((TEXT, VIDEO), both, strict=True)
}


@dataclass(frozen=True)
class Sizes:
    tower: DecoderSizes
    vocabulary: int
    action_width: int
    domains: int

    def shapes(self) -> Shapes:
        width, tower = self.tower.width, self.tower.shapes()
        ends = {
            "proj_in": (width, TOKEN_WIDTH),
            "proj_out": (TOKEN_WIDTH, width),
            "time_embedder.linear_1": (width, TIME_WIDTH),
            "time_embedder.linear_2": (width, width),
        }
        others: Shapes = {"embed_tokens.weight": (self.vocabulary, width), "action_modality_embed": (width,)}
        for name, outputs in (("action_proj_in", width), ("action_proj_out", self.action_width)):
            others[f"{name}.fc.weight"] = (self.domains, self.action_width * width)
            others[f"{name}.bias.weight"] = (self.domains, outputs)
        return under(TEXT, tower) | under(VIDEO, tower) | with_biases(dict(ends)) | others

    @property
    def resident_parameters(self) -> int:
        last = f"{TEXT}.layers.{self.tower.depth - 1}"
        unused = (f"{last}.{name}" for name in ("mlp", "self_attn.q_proj", "self_attn.o_proj"))
        return count_parameters(self.shapes(), "time_embedder", "action_proj", *unused)


def canonical_names(keys: list[str]) -> dict[str, str]:
    def rename(key: str) -> str | None:
        if (match := re.fullmatch(r"(layers\.\d+\.|)(.+)\.weight", key)) and match[2] in MODULES:
            tower, name = MODULES[match[2]]
            return f"{tower}.{match[1]}{name}.weight"
        return None if key == "lm_head.weight" else key

    return renamed(rename, keys)


def check_sizes(shapes: Shapes, source: Path, head_dim: int) -> Sizes:
    ruler = Ruler(shapes, source)
    domains, action_width = (ruler.size("action_proj_out.bias", axis) for axis in (0, 1))
    sizes = Sizes(ruler.decoder(VIDEO, head_dim, QWEN3), ruler.size("embed_tokens", 0), action_width, domains)
    expect(shapes, sizes.shapes(), source)
    return sizes
