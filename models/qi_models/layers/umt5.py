"""The UMT5 encoder, under the tensor names of transformers. It runs on the host, a tensor at a time."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from qi_models.files import Stored, read_json
from qi_models.robot import Count
from qi_models.weights import Rows, Shapes, TensorFile, expect

EMBEDDING, TIED_EMBEDDING = "shared.weight", "encoder.embed_tokens.weight"
ATTENTION, MLP = "0.SelfAttention", "1.DenseReluDense"


class Umt5Config(Stored):
    model_type: Literal["umt5"]
    feed_forward_proj: Literal["gated-gelu"]
    vocab_size: PositiveInt
    d_model: PositiveInt
    d_ff: PositiveInt
    d_kv: Count
    num_heads: Count
    num_layers: Count
    relative_attention_num_buckets: Annotated[int, Field(ge=4)]
    relative_attention_max_distance: Count = 128
    layer_norm_epsilon: float = 1e-6

    def shapes(self) -> Shapes:
        width, heads = self.d_model, self.num_heads * self.d_kv
        layer: Shapes = {f"{ATTENTION}.{part}": (heads, width) for part in "qkv"}
        layer |= {f"{MLP}.wi_{n}": (self.d_ff, width) for n in (0, 1)}
        layer |= {f"{n}.layer_norm": (width,) for n in (0, 1)}
        layer |= {
            f"{ATTENTION}.o": (width, heads),
            f"{ATTENTION}.relative_attention_bias": (self.relative_attention_num_buckets, self.num_heads),
            f"{MLP}.wo": (width, self.d_ff),
        }
        return {EMBEDDING: (self.vocab_size, width), "encoder.final_layer_norm.weight": (width,)} | {
            f"encoder.block.{index}.layer.{name}.weight": shape
            for index in range(self.num_layers)
            for name, shape in layer.items()
        }


def canonical_names(keys: list[str]) -> dict[str, str]:
    """Either name of the embedding may be the one that was saved."""
    return {EMBEDDING if key == TIED_EMBEDDING else key: key for key in sorted(keys)}


class Umt5:
    def __init__(self, folder: Path) -> None:
        """Checks the files, and reads no weight."""
        self.folder, self.config = folder, read_json(folder / "config.json", Umt5Config)
        self.tensors = TensorFile(folder / "model.safetensors", canonical_names)
        expect(self.tensors.shapes, self.config.shapes(), self.tensors.path)
        self.tensors.require_floats()

    def __call__(self, prompts: Sequence[Sequence[int]]) -> Sequence[Tensor]:
        """[tokens, width] for each prompt's ids, in fp32. All share one reading of the weights."""
        lengths = [len(ids) for ids in prompts]
        x = self._read(EMBEDDING, [token for ids in prompts for token in ids])
        for index in range(self.config.num_layers):
            layer = f"encoder.block.{index}.layer"
            normed = self._norm(x, f"{layer}.0.layer_norm")
            qkv = torch.stack([self._linear(normed, f"{layer}.{ATTENTION}.{part}") for part in "qkv"], 1)
            biases = self._read(f"{layer}.{ATTENTION}.relative_attention_bias.weight")
            mixed = torch.cat([self._attend(each, biases) for each in qkv.split(lengths)])
            x = x + self._linear(mixed, f"{layer}.{ATTENTION}.o")
            normed = self._norm(x, f"{layer}.1.layer_norm")
            gate, up = (self._linear(normed, f"{layer}.{MLP}.wi_{n}") for n in (0, 1))
            x = x + self._linear(F.gelu(gate, approximate="tanh") * up, f"{layer}.{MLP}.wo")
        return self._norm(x, "encoder.final_layer_norm").split(lengths)

    def _attend(self, qkv: Tensor, biases: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(2, (self.config.num_heads, -1)).permute(1, 2, 0, 3)
        bias = biases[self._buckets(len(qkv))].permute(2, 0, 1)
        return F.scaled_dot_product_attention(q, k, v, bias, scale=1).transpose(0, 1).flatten(1)

    def _buckets(self, tokens: int) -> Tensor:
        """Each direction has half of them: one for each short distance, then a logarithmic scale."""
        half = self.config.relative_attention_num_buckets // 2
        short, offsets = half // 2, torch.arange(tokens) - torch.arange(tokens)[:, None]
        distances = offsets.abs()
        ratios = (distances.clamp(min=1) / short).log()
        far = short + (
            ratios / math.log(self.config.relative_attention_max_distance / short) * (half - short)
        )
        return half * (offsets > 0) + torch.where(
            distances < short, distances, far.long().clamp(max=half - 1)
        )

    def _norm(self, x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], self._read(f"{name}.weight"), self.config.layer_norm_epsilon)

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self._read(f"{name}.weight"))

    def _read(self, name: str, rows: Rows = None) -> Tensor:
        return self.tensors.read(name, torch.device("cpu"), torch.float32, rows)
