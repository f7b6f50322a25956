"""How a clip's parts become the video tower's tokens, and how its output becomes their velocities."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Stream, Weight
from qi_models.cosmos3.clip import DOMAIN, JOINTS
from qi_models.cosmos3.tensors import TIME_WIDTH, TOKEN_WIDTH
from qi_models.layers.time import waves
from qi_models.weights import Loader


class Ends:
    """The actions' channels past the joints are zero going in and masked coming out, so they are left out."""

    def __init__(self, load: Loader, width: int, times: Tensor) -> None:
        ops = self.ops = load.ops
        sines, cosines = waves(times, TIME_WIDTH // 2, TIME_WIDTH // 2)
        hidden = F.linear(
            torch.cat([cosines, sines], 1).to(ops.device), *load.affine("time_embedder.linear_1")
        )
        # A row for each step, then one for what is clean, which is told no time.
        shifts = F.pad(F.linear(F.silu(hidden), *load.affine("time_embedder.linear_2")), (0, 0, 0, 1))

        matrix, bias = load.affine("proj_in")
        self.frames = ops.pack(matrix, bias + shifts)
        matrix, bias = _of_domain(load / "action_proj_in", -1, width)
        self.joints = ops.pack(matrix[:, :JOINTS], bias + load.floats("action_modality_embed") + shifts)
        heads = zip(load.affine("proj_out"), _of_domain(load / "action_proj_out", width, -1), strict=True)
        self.head = ops.pack(*(torch.cat([frames, joints[:JOINTS]]) for frames, joints in heads))

    def embed(self, frames: Tensor, joints: Tensor, step: int = -1) -> list[Tensor]:
        """Without a step, they are clean."""
        parts: list[tuple[Tensor, Weight]] = [(frames, self.frames), (joints, self.joints)]
        return [self.ops.linear(values.to(self.ops.dtype), weight.at(step)) for values, weight in parts]

    def read_out(self, stream: Stream) -> Tensor:
        """For every token, a frame's velocity and then the joints'."""
        return self.ops.linear(stream, self.head)


def split_velocities(both: Tensor, horizon: int) -> tuple[Tensor, Tensor]:
    return both[:, :-horizon, :TOKEN_WIDTH], both[:, -horizon:, TOKEN_WIDTH:]


def _of_domain(load: Loader, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    return load.floats("fc.weight")[DOMAIN].view(inputs, outputs).T, load.floats("bias.weight")[DOMAIN]
