"""openpi's JAX parameters under the names and layouts of its PyTorch ones, with any LoRA merged."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.orbax import OrbaxArrays
from qi_models.paligemma.tensors import EMBEDDING, EXPERT, LANGUAGE, PROJECTOR, VISION, canonical_names
from qi_models.weights import Rows, Shapes

IMAGE, TEXT = "PaliGemma/img", "PaliGemma/llm"
BLOCKS, LAYERS = f"{IMAGE}/Transformer/encoderblock", f"{TEXT}/layers"
ATTENTION = f"{BLOCKS}/MultiHeadDotProductAttention_0"
TABLE, TABLE_CHUNK = f"{TEXT}/embedder/input_embedding", 256
STOCK_RANKS = {False: 16, True: 32}
"""Of the language model and of the expert. openpi's own configs give these a scale of 1."""
MAX_LAYERS = 1000


def _same(array: Tensor) -> Tensor:
    return array


def _kernel(array: Tensor) -> Tensor:
    """[in, ...out] to [out, in]."""
    return array.flatten(1).T


def _from_heads(array: Tensor) -> Tensor:
    """[heads, dim, out] to [out, heads * dim]."""
    return array.flatten(0, 1).T


def _to_heads(array: Tensor) -> Tensor:
    """[heads, in, dim] to [heads * dim, in]."""
    return array.mT.flatten(0, 1)


class Source(NamedTuple):
    array: str
    arrange: Callable[[Tensor], Tensor] = _same
    position: tuple[int, ...] = ()

    @property
    def adapters(self) -> tuple[str, str]:
        stem = self.array.removesuffix("w") if self.array.endswith("/w") else f"{self.array}_"
        return f"{stem}lora_a", f"{stem}lora_b"


Sources = Iterator[tuple[str, Source]]


def _dense(name: str, array: str, arrange: Callable[[Tensor], Tensor] = _kernel) -> Sources:
    yield f"{name}.weight", Source(f"{array}/kernel", arrange)
    yield f"{name}.bias", Source(f"{array}/bias", torch.flatten)


def _norm(name: str, array: str) -> Sources:
    """Of any kind: the parts that a checkpoint lacks are left out later."""
    yield f"{name}.weight", Source(f"{array}/scale")
    yield f"{name}.bias", Source(f"{array}/bias")
    yield from _dense(f"{name}.dense", f"{array}/Dense_0")


def _vision_layer() -> Sources:
    for number in (0, 1):
        yield from _norm(f"layer_norm{number + 1}", f"{BLOCKS}/LayerNorm_{number}")
        yield from _dense(f"mlp.fc{number + 1}", f"{BLOCKS}/MlpBlock_0/Dense_{number}")
    for part in ("query", "key", "value"):
        yield from _dense(f"self_attn.{part[0]}_proj", f"{ATTENTION}/{part}")
    yield from _dense("self_attn.out_proj", f"{ATTENTION}/out", _from_heads)


def _gemma_layer(suffix: str) -> Sources:
    yield from _norm("input_layernorm", f"{LAYERS}/pre_attention_norm{suffix}")
    yield from _norm("post_attention_layernorm", f"{LAYERS}/pre_ffw_norm{suffix}")
    yield "self_attn.q_proj.weight", Source(f"{LAYERS}/attn/q_einsum{suffix}/w", _to_heads)
    yield "self_attn.o_proj.weight", Source(f"{LAYERS}/attn/attn_vec_einsum{suffix}/w", _from_heads)
    yield "mlp.down_proj.weight", Source(f"{LAYERS}/mlp{suffix}/linear", _kernel)
    for half, (head, gate) in enumerate((("k", "gate"), ("v", "up"))):
        yield (
            f"self_attn.{head}_proj.weight",
            Source(f"{LAYERS}/attn/kv_einsum{suffix}/w", _to_heads, (half,)),
        )
        yield f"mlp.{gate}_proj.weight", Source(f"{LAYERS}/mlp{suffix}/gating_einsum", _kernel, (half,))


def _sources(shapes: Shapes) -> Sources:
    def stacked(prefix: str, layer: Sources) -> Sources:
        for name, source in layer:
            for index in range(min(MAX_LAYERS, *shapes.get(source.array, ())[:1] or (0,))):
                yield f"{prefix}.layers.{index}.{name}", source._replace(position=(index, *source.position))

    embeddings = f"{VISION}.embeddings"
    yield from _dense(f"{embeddings}.patch_embedding", f"{IMAGE}/embedding", lambda k: k.permute(3, 2, 0, 1))
    yield f"{embeddings}.position_embedding.weight", Source(f"{IMAGE}/pos_embedding", position=(0,))
    yield from stacked(f"{VISION}.encoder", _vision_layer())
    yield from _norm(f"{VISION}.post_layernorm", f"{IMAGE}/Transformer/encoder_norm")
    yield from _dense(PROJECTOR, f"{IMAGE}/head")
    yield f"{EMBEDDING}.weight", Source(TABLE)
    for tower, suffix in ((LANGUAGE, ""), (EXPERT, "_1")):
        yield from stacked(tower, _gemma_layer(suffix))
        yield from _norm(f"{tower}.norm", f"{TEXT}/final_norm{suffix}")
    for name in ("state_proj", "action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out"):
        yield from _dense(name, f"action_{name}" if f"action_{name}/kernel" in shapes else name)


class JaxTensors:
    rename = staticmethod(canonical_names)
    """For a state dict, which has the names of openpi's PyTorch model."""

    def __init__(self, arrays: OrbaxArrays, lora_scale: float | None = None) -> None:
        self._arrays, folder = arrays, arrays.folder
        self.files, self._lora_scale, self._is_split = arrays.files, lora_scale, False
        self._sources = {
            name: found for name, found in _sources(arrays.shapes) if found.array in arrays.shapes
        }
        self._adapted = {s.array for s in self._sources.values() if set(s.adapters) <= set(arrays.shapes)}
        used = {name for source in self._sources.values() for name in self._parts(source)}
        if unknown := sorted(set(arrays.shapes) - used):
            raise LoadError(
                f"{folder} has {len(unknown)} unexpected or unpaired arrays ({'; '.join(unknown[:3])})"
            )
        self.shapes: Shapes = {name: self._shape(source) for name, source in self._sources.items()}

    @property
    def has_lora(self) -> bool:
        return bool(self._adapted)

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        if not self._is_split:
            # Now, while no weight is in memory yet.
            stacked = {array: 1 for array in self._arrays.shapes if array.startswith((BLOCKS, LAYERS))}
            self._arrays.split(stacked | {TABLE: TABLE_CHUNK}, device)
            self._is_split = True
        source = self._sources[name]
        index = source.position if rows is None else (*source.position, rows)
        parts = [self._arrays.read(part, index, device) for part in self._parts(source)]
        return self._combine(source, *parts).to(dtype).contiguous()

    def _parts(self, source: Source) -> tuple[str, ...]:
        return (source.array, *source.adapters) if source.array in self._adapted else (source.array,)

    def _shape(self, source: Source) -> tuple[int, ...]:
        shapes = {part: self._arrays.shapes[part] for part in self._parts(source)}
        try:
            parts = [torch.empty(shape, device="meta")[source.position] for shape in shapes.values()]
            return tuple(self._combine(source, *parts).shape)
        except (RuntimeError, IndexError) as error:
            raise LoadError(f"{self._arrays.folder}: misshapen arrays: {shapes}") from error

    def _combine(self, source: Source, weight: Tensor, *adapters: Tensor) -> Tensor:
        if adapters:
            down, up = (adapter.float() for adapter in adapters)
            if "attn_vec" in source.array:
                # openpi's first product sums the heads away, so every head's `up` acts on all of them.
                up = up.sum(0)
            # Its feed-forward adapters are never scaled.
            scale = self._scale(source, down.shape[-1]) if "/attn/" in source.array else 1
            weight = weight.float().add_(down @ up, alpha=scale)
        return source.arrange(weight)

    def _scale(self, source: Source, rank: int) -> float:
        if self._lora_scale or rank == STOCK_RANKS[source.array.endswith("_1/w")]:
            return self._lora_scale or 1
        raise LoadError(
            f"{self._arrays.folder}: {source.array} has a LoRA of rank {rank}, which is not openpi's own, "
            "and its scale is not recorded: set lora_scale (alpha / rank) under [openpi] in a robot file"
        )
