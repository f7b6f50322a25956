"""An export's graphs in ONNX Runtime, as a network."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file
from torch import Tensor

from qi_models.errors import LoadError
from qi_models.exports.manifest import IMAGES, OUTPUT, TOLERANCE, Graph, Manifest
from qi_models.exports.ops import resize_all
from qi_models.exports.probes import fill_buffers, observation_of
from qi_models.files import first_line
from qi_models.interface import Processor, Stage, Variant
from qi_models.outputs import relative_error, run_stages

CPU = "CPUExecutionProvider"
ERRORS_ONLY = 3


class OnnxNetwork:
    def __init__(self, folder: Path, manifest: Manifest, providers: Sequence[str]) -> None:
        self._folder, self._manifest = folder, manifest
        self.buffers = {
            name: (shape, getattr(torch, dtype)) for name, (shape, dtype) in manifest.buffers.items()
        }
        self._graphs: dict[Variant, tuple[int, Any]] = {}
        for graph in manifest.graphs:
            session = _open_session(folder / graph.file, list(providers or [CPU]))
            self._graphs |= dict.fromkeys(graph.variants, (graph.cameras, session))

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        cameras, session = self._graphs[variant]

        def run(images: Tensor) -> Tensor:
            given = {**inputs, IMAGES: images.contiguous()}
            feeds = {each.name: given[each.name].numpy() for each in session.get_inputs()}
            return torch.from_numpy(session.run([OUTPUT], feeds)[0])

        return {"resize": lambda frames: resize_all(frames, cameras, self._manifest.canvas), "network": run}

    def check(self, processor: Processor, tolerance: float) -> float:
        """The largest relative error of the probes."""
        try:
            errors = [self._check(graph, processor) for graph in self._manifest.graphs]
        except (OSError, SafetensorError, LookupError, ValueError) as fault:
            raise LoadError(f"{self._folder}: its probes cannot be run: {fault!r:.200}") from fault
        if not (error := float(np.max(errors))) <= tolerance:
            raise LoadError(
                f"ONNX Runtime's output is {error:.1e} from the plain network's, over {tolerance:g}; "
                "the weights are damaged, or the execution provider computes otherwise"
            )
        return error

    def _check(self, graph: Graph, processor: Processor) -> float:
        probe = load_file(self._folder / graph.probe)
        call = processor.encode(observation := observation_of(probe))
        inputs, frames = fill_buffers(self, call)
        processed = {name: value.numpy() for name, value in inputs.items()} | {
            IMAGES: resize_all(frames, graph.cameras, self._manifest.canvas).numpy(),
            "robot_actions": processor.decode(probe[OUTPUT][0].copy(), observation),
        }
        for name, array in processed.items():
            if not np.allclose(array, probe[name], 1e-5, TOLERANCE):
                raise LoadError(
                    f"{self._manifest.source} and its options now give other {name} than at the export; "
                    "restore them, or export again"
                )
        output = run_stages(self.stages(inputs, call.variant).values(), frames)
        return relative_error(output.numpy(), probe[OUTPUT])


def _open_session(path: Path, providers: list[str]) -> Any:
    available = onnxruntime.get_available_providers()
    if missing := [name for name in providers if name not in available]:
        raise LoadError(f"--onnx-provider {missing[0]}: this ONNX Runtime has {', '.join(available)}")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = ERRORS_ONLY, torch.get_num_threads()
    # It would keep a packed copy of a weight for each step that reads it.
    options.add_session_config_entry("session.disable_prepacking", "1")
    try:
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:  # Its errors have no common type.
        raise LoadError(f"ONNX Runtime cannot load {path}: {first_line(error)}") from error
    if missing := [name for name in providers if name not in session.get_providers()]:
        raise LoadError(f"--onnx-provider {missing[0]} did not start; ONNX Runtime has printed the cause")
    return session
