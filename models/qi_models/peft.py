"""A PEFT LoRA adapter, merged into its base model's tensors as they are read."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import Field, FiniteFloat
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.files import Stored, read_json
from qi_models.interface import Options
from qi_models.sources import fetch_checkpoint
from qi_models.weights import WEIGHTS, Rows, TensorFile, Tensors, pick, renamed

CONFIG = "adapter_config.json"
DOWN, UP = ".lora_A.weight", ".lora_B.weight"


class Config(Stored):
    """A variant that is not a plain sum with the base's weights is refused."""

    peft_type: Literal["LORA"]
    base_model_name_or_path: str | None = None
    revision: str | None = None
    lora_alpha: FiniteFloat
    alpha_pattern: dict[str, FiniteFloat] = Field({})
    use_rslora: bool = False
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    use_dora: Literal[False] = False
    use_qalora: Literal[False] = False
    fan_in_fan_out: Literal[False] = False
    layer_replication: None = None
    alora_invocation_tokens: None = None
    target_parameters: Annotated[list[str], Field(max_length=0)] | None = None


def has_adapter(folder: Path, options: Options) -> bool:
    found = (folder / CONFIG).exists()
    if found and any(folder.glob(f"{WEIGHTS}*")):
        raise LoadError(f"{folder} has both {WEIGHTS} and an adapter; keep the one that you mean to serve")
    if options.base_model and not found:
        raise LoadError(f"--base-model is for a PEFT adapter, and {folder} has no {CONFIG}")
    return found


def open_weights(
    folder: Path,
    options: Options,
    rename: Callable[[str], str | None],
    rename_all: Callable[[list[str]], dict[str, str]] | None = None,
) -> tuple[Tensors, Path]:
    """A folder's own weights, or its base's with its adapter merged, and the file that holds most."""
    is_adapter, config = has_adapter(folder, options), folder / "config.json"
    home = _find_base(folder, options) if is_adapter else folder
    file = TensorFile(home / WEIGHTS, rename_all or partial(renamed, rename))
    file.require_floats()
    if not is_adapter and config.exists() and read_json(config, dict).get("use_peft"):
        raise LoadError(f"{folder / CONFIG} is missing; if the adapter is merged, set use_peft to false")
    return Adapted(file, folder, rename) if is_adapter else file, file.path


def _find_base(folder: Path, options: Options) -> Path:
    config = read_json(folder / CONFIG, Config)
    name = options.base_model or config.base_model_name_or_path
    if not name:
        raise LoadError(f"{folder / CONFIG} names no base model; pass --base-model")
    if config.revision and not options.base_model and not Path(name).exists():
        name = f"{name}@{config.revision}"
    try:
        return fetch_checkpoint(name, options.cache_dir)
    except LoadError as error:
        raise LoadError(f"the adapter's base: {error}. Say where it is with --base-model") from error


class Adapted:
    def __init__(self, base: Tensors, folder: Path, rename: Callable[[str], str | None]) -> None:
        """`rename` gives the base's name for a tensor, or None for part of a module that never runs."""

        def names(keys: list[str]) -> dict[str, str]:
            plain = {key: key.removeprefix("base_model.model.").replace(".base_layer.", ".") for key in keys}
            return {name: key for key in keys if (name := rename(plain[key]))}

        config = read_json(folder / CONFIG, Config)
        self.base, self._adapter = base, TensorFile(folder / "adapter_model.safetensors", names)
        self._adapter.require_floats()
        self.shapes, self.files = base.shapes, [*base.files, *self._adapter.files, folder / CONFIG]
        self._scales: dict[str, float] = {}
        found, path = self._adapter.shapes, self._adapter.path
        if not found:
            raise LoadError(f"{path} holds no tensor")
        for name, shape in found.items():
            module = name.removesuffix(DOWN).removesuffix(UP)
            if module == name and shape == base.shapes.get(name):
                continue  # It was trained whole, and replaces the base's.
            weight, down, up = (
                base.shapes.get(f"{module}.weight"),
                found.get(module + DOWN),
                found.get(module + UP),
            )
            if not (
                weight
                and down
                and up
                and down[0]
                and (up[:2], down[1:]) == ((weight[0], down[0]), weight[1:])
            ):
                raise LoadError(
                    f"{path}: {name} of shape {list(shape)} fits nothing in the base, or lacks its pair"
                )
            alpha = _alpha(config, self._adapter.stored[module + DOWN].removesuffix(DOWN), folder)
            self._scales[module] = alpha / (math.sqrt(down[0]) if config.use_rslora else down[0])

    def read(self, name: str, device: torch.device, dtype: torch.dtype, rows: Rows = None) -> Tensor:
        source, module = (
            self._adapter if name in self._adapter.shapes else self.base,
            name.removesuffix(".weight"),
        )
        if module not in self._scales:
            return source.read(name, device, dtype, rows)
        down, up = (
            self._adapter.read(module + part, device, torch.float32).flatten(1) for part in (DOWN, UP)
        )
        weight = (
            source.read(name, device, torch.float32).flatten(1).addmm_(up, down, alpha=self._scales[module])
        )
        return pick(weight.reshape(self.shapes[name]), rows).to(dtype)


def _alpha(config: Config, module: str, folder: Path) -> float:
    module = module.removeprefix("base_model.model.")
    try:
        patterns = (key for key in config.alpha_pattern if re.fullmatch(rf"(.*\.)?({key})", module))
        return next((config.alpha_pattern[key] for key in patterns), config.lora_alpha)
    except re.error as error:
        raise LoadError(f"{folder / CONFIG}: alpha_pattern: {error}") from error
