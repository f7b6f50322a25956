"""Where the tensors of Wan2.2's VAE come from: a folder of diffusers, or a seed."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from qi_models.files import read_json
from qi_models.layers.wan_decoder import decoder_shapes
from qi_models.layers.wan_vae import LATENTS, VaeConfig, encoder_shapes
from qi_models.weights import RandomTensors, Rows, Shapes, TensorFile, Tensors, expect

VAE = "vae"
DIFFUSERS_WEIGHTS = "diffusion_pytorch_model.safetensors"
FULL_VAE = VaeConfig(
    base_dim=160,
    decoder_base_dim=256,
    dim_mult=(1, 2, 4, 4),
    num_res_blocks=2,
    temperal_downsample=(False, True, True),
    latents_mean=[0] * LATENTS,
    latents_std=[1] * LATENTS,
    is_residual=True,
    patch_size=2,
)
TINY_VAE = FULL_VAE.model_copy(update={"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1})


class Vae(NamedTuple):
    config: VaeConfig
    tensors: Tensors


def read_vae(folder: Path, decodes: bool) -> Vae:
    config = read_json(folder / "config.json", VaeConfig)
    tensors = TensorFile(folder / DIFFUSERS_WEIGHTS, used_names(decodes))
    expect(tensors.shapes, vae_shapes(config, decodes), tensors.path)
    tensors.require_floats()
    return Vae(config, tensors)


def random_vae(tiny: bool, decodes: bool) -> Vae:
    config = TINY_VAE if tiny else FULL_VAE
    return Vae(config, RandomTensors(vae_shapes(config, decodes), lambda name: name.endswith("gamma")))


def vae_shapes(config: VaeConfig, decodes: bool) -> Shapes:
    return encoder_shapes(config) | (decoder_shapes(config) if decodes else {})


def used_names(decodes: bool) -> Callable[[list[str]], dict[str, str]]:
    unused = re.compile(r"encoder.*time_conv" + ("" if decodes else "|decoder|post_quant_conv"))
    return lambda keys: {key: key for key in keys if not unused.match(key)}


class WithVae:
    """A model's own tensors, and the VAE's under `VAE`."""

    def __init__(self, own: Tensors, vae: Tensors) -> None:
        self.own, self.vae, self.files = own, vae, [*own.files, *vae.files]
        self.shapes = own.shapes | {f"{VAE}.{name}": shape for name, shape in vae.shapes.items()}

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        source = self.own if name in self.own.shapes else self.vae
        return source.read(name.removeprefix(f"{VAE}."), device, dtype, rows)
