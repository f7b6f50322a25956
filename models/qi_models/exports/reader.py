"""An export as a model: its graphs, between the processing of the checkpoint that it came from."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from qi_kernels.ops import Ops
from qi_models.errors import LoadError
from qi_models.exports.manifest import MANIFEST, PATH_OPTIONS, TOLERANCE, Manifest, fixed_facts
from qi_models.extras import needing_extra
from qi_models.files import read_json, validate
from qi_models.interface import Model, Network, Options
from qi_models.registry import open_model

ACCELERATED_TOLERANCE = 1e-2
"""Other providers than the CPU's may compute in 16 bits."""


def open_export(folder: Path, options: Options) -> Model:
    with needing_extra("onnx", f"The ONNX export {folder}"):
        from qi_models.exports.runtime import CPU, OnnxNetwork
    if options.predict_frames:
        raise LoadError("predict_frames: an ONNX export holds only what the actions need")
    manifest = read_json(folder / MANIFEST, Manifest)
    source, providers = _open_source(folder, manifest, options), list(options.onnx_providers or [CPU])
    for name, value in fixed_facts(source).items():
        if value != manifest.facts.get(name):
            raise LoadError(f"{folder} was exported with {name} {manifest.facts.get(name)}, not {value}")

    def build(
        ops: Ops, resident: bool = True, on_read: Callable[[int, int], None] | None = None, batch: int = 1
    ) -> Network:
        if not resident:  # That is the plain path, which checks hold the served one to.
            return source.build(ops, resident, on_read, batch)
        if batch > 1:
            raise LoadError(f"max_batch: got {batch}, and an ONNX export's graphs take one call at a time")
        if (ops.device.type, ops.dtype, ops.code) != ("cpu", torch.float32, None):
            raise LoadError(
                "an ONNX export takes --device cpu, in fp32; --onnx-provider picks the accelerator"
            )
        network = OnnxNetwork(folder, manifest, providers)
        network.check(source.processor, TOLERANCE if providers == [CPU] else ACCELERATED_TOLERANCE)
        return network

    metadata = {**source.metadata, "onnx_providers": providers}
    return replace(source, build=build, format=f"ONNX, from {source.format}", metadata=metadata)


def _open_source(folder: Path, manifest: Manifest, options: Options) -> Model:
    """The options that are given now beat the stored ones."""

    def located(name: object) -> str:
        return str(folder / str(name) if (folder / str(name)).exists() else name)

    if unknown := manifest.options.keys() - asdict(options).keys():
        raise LoadError(f"{folder / MANIFEST}: {unknown.pop()!r} is not an option")
    stored = {
        name: located(value) if name in PATH_OPTIONS else value for name, value in manifest.options.items()
    }
    given = {name: value for name, value in asdict(options).items() if value and name != "onnx_providers"}
    options = validate(stored | given, Options, str(folder / MANIFEST))
    if Path(source := located(manifest.source), MANIFEST).exists():
        raise LoadError(f"{folder / MANIFEST}: its source is an export, expected a checkpoint")
    try:
        return open_model(source, options)
    except LoadError as error:
        raise LoadError(f"the source that {folder / MANIFEST} names cannot be opened: {error}") from error
