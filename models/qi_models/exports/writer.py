"""Tracing a model's network into a folder of ONNX graphs that share one file of weights."""

import hashlib
import json
import logging
import warnings
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants
from safetensors.numpy import save
from torch import Tensor

from qi_kernels.ops import Ops
from qi_models.errors import LoadError
from qi_models.exports.manifest import (
    IMAGES,
    MANIFEST,
    OUTPUT,
    PATH_OPTIONS,
    TOLERANCE,
    WEIGHTS,
    Graph,
    Manifest,
    fixed_facts,
)
from qi_models.exports.ops import ExportOps, resize_all
from qi_models.exports.probes import Probe, draw_scene, fill_buffers, observation_of
from qi_models.exports.runtime import OnnxNetwork
from qi_models.interface import Model, Network, Options, Variant
from qi_models.outputs import run_stages
from qi_models.registry import open_model

log = logging.getLogger(__name__)

FAMILIES = ("pi05", "pi0", "fastwam")
OPSET = 20
INLINE_BYTES, PAGE_BYTES = 1024, 4096
SERVING_OPTIONS = {"cache_dir", "tasks", "onnx_providers", "predict_frames"}


def write_export(source: str, options: Options, folder: Path) -> float:
    """Returns how far ONNX Runtime's output is from the plain network's. No folder is left if that fails."""
    model = open_model(source, replace(options, predict_frames=False))
    if model.family not in FAMILIES or "onnx_providers" in model.metadata:
        raise LoadError(f"{source} cannot be exported; checkpoints of {', '.join(FAMILIES)} can")
    try:
        if folder.exists() and any(folder.iterdir()):
            raise LoadError(f"{folder} is not empty")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".qi-export-") as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            manifest = _write(model, _absolute(source), _stored(options), draft)
            log.info("Checking in ONNX Runtime")
            error = OnnxNetwork(draft, manifest, ()).check(model.processor, TOLERANCE)
            draft.rename(folder)
    except OSError as fault:
        raise LoadError(f"{folder} cannot be written: {fault.strerror}") from fault
    return error


def _write(model: Model, source: str, options: dict[str, Any], folder: Path) -> Manifest:
    signature, variants = model.processor.signature, dict[int, list[Variant]]()
    for call in model.processor.samples(observation_of(draw_scene(signature, len(signature.cameras)))):
        variants.setdefault(len(call.frames), []).append(call.variant)
    log.info("Running the plain network")
    probes = {cameras: _probe(model, cameras) for cameras in sorted(variants)}
    log.info("Loading weights")
    network, graphs = model.build(ops := ExportOps()), []
    with (folder / WEIGHTS).open("wb") as file:
        weights = _WeightFile(file)
        for cameras, probe in probes.items():
            graphs.append(graph := Graph(cameras=cameras, variants=sorted(variants[cameras])))
            log.info("Tracing %s", graph.file)
            inputs, frames = fill_buffers(network, model.processor.encode(observation_of(probe)))
            traced = _Traced(network, ops, max(variants[cameras]))
            inputs = {IMAGES: traced.resize(inputs, frames, cameras), **inputs}
            weights.save(_trace(traced, inputs), folder / graph.file)
            (folder / graph.probe).write_bytes(save(probe | {name: x.numpy() for name, x in inputs.items()}))
    buffers: Any = {
        name: (shape, str(dtype).removeprefix("torch.")) for name, (shape, dtype) in network.buffers.items()
    }
    manifest = Manifest(
        version=1,
        source=source,
        options=options,
        facts=fixed_facts(model),
        canvas=ops.canvas,
        buffers=buffers,
        graphs=graphs,
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")
    return manifest


def _probe(model: Model, cameras: int) -> Probe:
    network = model.build(Ops(torch.device("cpu"), torch.float32), resident=False)
    observation = observation_of(scene := draw_scene(model.processor.signature, cameras))
    call = model.processor.encode(observation)
    inputs, frames = fill_buffers(network, call)
    output = run_stages(network.stages(inputs, call.variant).values(), frames).numpy()
    actions = model.processor.decode(output[0].copy(), observation)
    return scene | {OUTPUT: output, "robot_actions": np.ascontiguousarray(actions)}


class _Traced(torch.nn.Module):
    def __init__(self, network: Network, ops: ExportOps, variant: Variant) -> None:
        super().__init__()
        self._network, self._ops, self._variant = network, ops, variant

    def resize(self, inputs: Mapping[str, Tensor], frames: Tensor, cameras: int) -> Tensor:
        """The first stage tells the canvas."""
        self._ops.start_call()
        next(iter(self._network.stages(inputs, self._variant).values()))(frames)
        return resize_all(frames, cameras, self._ops.canvas)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        self._ops.start_call()
        return run_stages(self._network.stages(inputs, self._variant).values(), inputs[IMAGES])


def _trace(traced: _Traced, inputs: dict[str, Tensor]) -> ir.Model:
    names: dict[str, Any] = {"input_names": list(inputs), "output_names": [OUTPUT]}
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(
            traced.eval(),
            (),
            kwargs={"inputs": inputs},
            opset_version=OPSET,
            optimize=False,
            verbose=False,
            **names,
        )
    assert program
    # The exporter's own optimiser also rewrites patterns, in a time that grows with the square of the nodes.
    fold_constants(program.model, onnx_shape_inference=True)
    tidy = ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.NameFixPass(),
        common.ClearMetadataAndDocStringPass(),  # Stack traces, with this machine's paths.
    )
    tidy(program.model)
    return program.model


class _WeightFile:
    """Protobuf holds at most 2 GB, so weights lie beside the graphs, and each only once."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._offsets = file, dict[bytes, int]()

    def save(self, model: ir.Model, path: Path) -> None:
        for name, value in model.graph.initializers.items():
            if (tensor := value.const_value) is None or tensor.nbytes <= INLINE_BYTES:
                continue
            data = np.ascontiguousarray(tensor.numpy()).data
            if (digest := hashlib.sha256(data).digest()) not in self._offsets:
                self._file.write(bytes(-self._file.tell() % PAGE_BYTES))
                self._offsets[digest] = self._file.tell()
                self._file.write(data)
            value.const_value = ir.ExternalTensor(
                WEIGHTS,
                self._offsets[digest],
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(data.shape or ()),
                name=name,
            )
        ir.save(model, path)


def _stored(options: Options) -> dict[str, Any]:
    given = {name: value for name, value in asdict(options).items() if value and name not in SERVING_OPTIONS}
    plain = json.loads(json.dumps(given, default=str))
    # A robot or a set of statistics may have the name of some folder here.
    names = {name for name in ("preset", "statistics") if Path(plain.get(name, "")).is_dir()}
    return plain | {name: _absolute(plain[name]) for name in plain.keys() & PATH_OPTIONS - names}


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name
