"""Checks a batch of observations. Shapes are checked on the host, and values on the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qi_models.errors import RequestError
from qi_models.interface import Observation
from qi_server.fields import FLOAT32_MAX, describe
from qi_server.observation import ObservationReader, read_text
from qi_server.rollouts.lanes import upload
from qi_server.wire import PROMPT_KEYS

FOR_ONE_CALL = ("seed", "committed_actions", "previous_actions", "prev_chunk_left_over")


class Batch(NamedTuple):
    """Each tensor's first dimension is the environments."""

    images: list[Tensor | None]
    """Channels last."""
    states: Tensor
    prompts: list[str]
    noise: Tensor
    last_actions: Tensor | None
    valid: Tensor
    """Whether `infer` would have taken the values. Where not, the state is zero."""


def read_batch(
    message: Any, reader: ObservationReader, device: torch.device, generator: torch.Generator | None
) -> Batch:
    if not isinstance(message, Mapping):
        raise RequestError(f"the observations: got {describe(message)}, expected one map of batches")
    fields = _flatten(message)
    if keys := [key for key in FOR_ONE_CALL if key in fields]:
        raise RequestError(f"{keys[0]}: infer_batch takes neither seeds nor earlier actions")
    signature, layout = reader.signature, reader.layout
    cameras = [_key(fields, camera.names) for camera in layout.cameras]
    parts = [_key(fields, names) for names in layout.state]
    read = [key for key in (*cameras, *parts, "noise", "last_action") if key and key in fields]
    tensors = {key: _to_device(key, fields[key], device) for key in read}
    count = len(tensors[read[0]]) if read else 1
    prompts = {key: _read_prompts(key, fields[key], count) for key in PROMPT_KEYS if key in fields}
    for key, values in (tensors | prompts).items():
        if read and len(values) != count:
            raise RequestError(f"{key}: got {len(values)} environments, and {read[0]} has {count}")
    if len({*map(tuple, prompts.values())}) > 1:
        raise RequestError("prompt and task: both came, and they differ")
    first = _read_one(
        fields | {key: text for key, texts in prompts.items() for text in texts[:1]}, tensors, reader
    )

    images = [_channels_last(tensors[key]) if key else None for key in cameras]
    states = torch.cat([tensors[key].reshape(count, -1).double() for key in parts if key], 1)
    shape, last = (count, *signature.noise_shape), tensors.get("last_action")
    if "noise" in tensors:
        noise = tensors["noise"].float()
    elif signature.fixed_noise is not None:
        noise = upload(signature.fixed_noise.astype(np.float32), device).expand(shape)
    else:
        noise = torch.randn(shape, generator=generator, device=device, dtype=torch.float32)
    if last is not None and last.shape != (count, signature.action_dim):
        raise RequestError(f"last_action: got {list(last.shape)}, expected {[count, signature.action_dim]}")

    numbers = [values.flatten(1).double() for values in (states, noise, last) if values is not None]
    valid = (torch.cat(numbers, 1).abs() <= FLOAT32_MAX).all(1)
    for image in images:
        if image is not None and image.is_floating_point():
            valid &= (image.amin((1, 2, 3)) >= 0) & (image.amax((1, 2, 3)) <= 1)
    texts = next(iter(prompts.values()), [first.prompt] * count)
    return Batch(images, states.where(valid[:, None], 0), texts, noise, last, valid)


def numpy_type(tensor: Tensor) -> np.dtype[Any]:
    return torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype


def _read_one(fields: dict[str, Any], tensors: dict[str, Tensor], reader: ObservationReader) -> Observation:
    """Zeros in the shapes of one environment, so that keys and shapes meet the checks of `infer`."""
    blanks = {
        key: np.zeros(value.shape[1:], numpy_type(tensors[key]) if key in tensors else np.uint8)
        for key, value in fields.items()
        if isinstance(value, Tensor | np.ndarray)
    }
    try:
        return reader.read(fields | blanks | ({} if "noise" in fields else {"seed": 0}))
    except RequestError as error:
        raise RequestError(f"for each environment, {error}", error.cause) from None


def _flatten(message: Mapping[str, Any]) -> dict[str, Any]:
    entries = [
        (f"{key}/{inner}" if inner is not None else key, item)
        for key, value in message.items()
        for inner, item in (value.items() if isinstance(value, Mapping) else [(None, value)])
        if item is not None
    ]
    if len(fields := dict(entries)) < len(entries):
        raise RequestError("the observations: a key came twice, nested and with a slash")
    return fields


def _key(fields: dict[str, Any], names: tuple[str, ...]) -> str | None:
    return next((name for name in names if name in fields), None)


def _to_device(key: str, value: object, device: torch.device) -> Tensor:
    if isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
        value = torch.from_numpy(value.copy())
    if not (isinstance(value, Tensor) and value.ndim and len(value)):
        raise RequestError(f"{key}: got {describe(value)}, expected a tensor with a row for each environment")
    return value.detach().to(device, torch.float32 if value.dtype == torch.bfloat16 else value.dtype)


def _read_prompts(key: str, value: Any, count: int) -> list[str]:
    is_many = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
    return [read_text(key, text) for text in value] if is_many else [read_text(key, value)] * count


def _channels_last(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1) if images.shape[1] == 3 else images
