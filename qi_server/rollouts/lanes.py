"""Writes calls into the engine's lanes, with their frames from tensors on the device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels.frames import FrameWriter, Placement, used_bytes
from qi_models.interface import Call, Image, Observation, Processor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Through pinned memory, or the host would wait for all that is queued."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Route(NamedTuple):
    """How a processor that leaves pixels as they are lays out frames of some shapes."""

    stand_ins: list[Image | None]
    """Images for `encode`, which it need not convert."""
    template: Tensor
    """The bytes of one call's frames."""
    places: list[tuple[int, Placement]]
    """For each frame that shows a camera: which one, and where its pixels go."""

    def write(self, frames: Tensor, images: Sequence[Tensor | None]) -> None:
        """`frames` is [batch, bytes]."""
        frames[:, : len(self.template)] = self.template
        for camera, place in self.places:
            pixels = images[camera]
            assert pixels is not None
            if pixels.is_floating_point() and not place.is_float:
                pixels = 255 * pixels
            values = (frames.view(torch.float32) if place.is_float else frames)[:, place.pixels :]
            strides = (values.stride(0), place.row_stride, place.column_stride, place.channel_stride)
            values.as_strided(pixels.shape, strides).copy_(pixels)


def find_route(processor: Processor, like: Observation, device: torch.device) -> Route | None:
    """Shows the processor two observations that differ in pixels and noise, and sees where those end up.

    None if it computes anything from them, as one that resizes on the host does.
    """
    (first, call), (second, other) = (_probe(processor, like, seed) for seed in range(2))
    for name, array in call.arrays.items():
        if not np.array_equal(array, first.noise if name == "noise" else other.arrays[name]):
            return None
    template = np.zeros(used_bytes(call.frames), np.uint8)
    FrameWriter(template).write(call.frames)
    headers: NDArray[np.int32] = np.ndarray((len(call.frames), len(Placement._fields)), np.int32, template)
    stand_ins, places = list(second.images), []
    for frame, again, header in zip(call.frames, other.frames, headers, strict=True):
        shown = [camera for camera, image in enumerate(first.images) if _shows(frame.pixels, image)]
        if shown:
            stand_ins[shown[0]] = frame.pixels
            places.append((shown[0], Placement(*header.tolist())))
        elif not np.array_equal(frame.pixels, again.pixels):
            return None
    return Route(stand_ins, upload(template, device), places) if places else None


def write_arrays(targets: Mapping[str, Tensor], calls: Sequence[Call], skipped: Mapping[str, object]) -> None:
    """`targets` are [batch, values]. What all calls share is uploaded once."""
    for name in calls[0].arrays.keys() - skipped.keys():
        arrays, target = [call.arrays[name] for call in calls], targets[name]
        arrays = arrays[:1] if all(array is arrays[0] for array in arrays) else arrays
        rows = torch.empty(
            len(arrays), target.shape[1], dtype=target.dtype, device="cpu", pin_memory=target.is_cuda
        )
        for row, array in zip(rows.numpy(), arrays, strict=True):
            row[: array.size], row[array.size :] = array.ravel(), 0
        target.copy_(rows.to(target.device, non_blocking=True))


def write_tensors(targets: Mapping[str, Tensor], tensors: Mapping[str, Tensor]) -> None:
    """Each is cut or padded with zeros to its target's width."""
    for name, tensor in tensors.items():
        target = targets[name]
        values = tensor.flatten(1)[:, : target.shape[1]]
        target[:, : values.shape[1]] = values
        target[:, values.shape[1] :].zero_()


def _probe(processor: Processor, like: Observation, seed: int) -> tuple[Observation, Call]:
    random = np.random.default_rng(seed)

    def draw(image: Image) -> Image:
        return (random.random(image.shape) * (1 if image.dtype.kind == "f" else 256)).astype(image.dtype)

    images = [None if image is None else draw(image) for image in like.images]
    observation = like._replace(images=images, noise=random.standard_normal(like.noise.shape, np.float32))
    return observation, processor.encode(observation)


def _shows(pixels: Image, image: Image | None) -> bool:
    """Whether `Route.write` would make these pixels of the image."""
    if image is None:
        return False
    is_quantized = image.dtype.kind == "f" and pixels.dtype == np.uint8
    return np.array_equal(pixels, (255 * image if is_quantized else image).astype(pixels.dtype))
