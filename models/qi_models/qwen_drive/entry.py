"""What goes into the planner: its waypoints' tokens, and the condition of its norms.

These networks are small and read metres, so they stay in fp32. Projections in a row are multiplied out.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_models.layers.time import waves
from qi_models.qwen_drive.config import Config
from qi_models.qwen_drive.tensors import EGO_READERS, FUSED
from qi_models.weights import Loader


class Entry:
    def __init__(self, load: Loader, config: Config, steps: int) -> None:
        expert, device = config.expert_config, load.ops.device
        fusion, fusion_bias = load.affine("query_fusion.0")
        fused = dict(zip(FUSED, fusion.chunk(len(FUSED), 1), strict=True))
        self.last = load.affine("query_fusion.2")

        matrices, biases = zip(*(load.affine(f"{name}.0") for name in EGO_READERS), strict=True)
        self.ego_in = torch.block_diag(*matrices), torch.cat(biases)
        *history, command, status = (load.affine(f"{name}.2") for name in EGO_READERS)
        self.ego_to_condition = torch.cat([command[0], status[0]], 1)

        # Training kept these in bf16. Which way they round depends on the device, for the makers too.
        highest, count = math.log10(expert.fourier_max_frequency), expert.fourier_num_features
        self.frequencies = torch.logspace(0, highest, count, device=device, dtype=torch.bfloat16).float()
        self.waves_in = load.affine("fourier_encoder.net.0")

        readers = {"waypoint": load.affine("trajectory_proj"), "waves": load.affine("fourier_encoder.net.2")}
        readers |= zip(("poses", "velocities", "accelerations"), history, strict=True)
        products = [fused[name] @ matrix for name, (matrix, _) in readers.items()]
        self.for_step, self.for_call = torch.cat(products[:2], 1), torch.cat(products[2:], 1)
        bias = fusion_bias + sum(fused[name] @ its_bias for name, (_, its_bias) in readers.items())

        rising, half = torch.arange(steps) / steps, expert.time_embed_dim // 2
        times = torch.cat(waves(expert.time_embed_scale * rising, half, half - 1), 1).to(device)
        times = F.linear(F.silu(F.linear(times, *load.affine("time_mlp.0"))), *load.affine("time_mlp.2"))
        indices = F.linear(load.floats("waypoint_embed.weight"), fused["index"], bias)
        self.constants = F.linear(times, fused["time"])[:, None] + indices
        self.conditions = times + command[1] + status[1]

    def prepare(self, ego: Tensor) -> tuple[Tensor, Tensor]:
        """What each step adds to its waypoints, [batch, steps, waypoints, width], and its condition."""
        history, status = F.silu(F.linear(ego, *self.ego_in))[:, None].split(self.for_call.shape[1], 2)
        constants = self.constants + F.linear(history, self.for_call)[:, None]
        return constants, F.silu(self.conditions + F.linear(status, self.ego_to_condition))

    def __call__(self, waypoints: Tensor, constant: Tensor) -> Tensor:
        angles = waypoints[..., None] * self.frequencies * math.tau
        encoded = F.silu(F.linear(torch.cat([angles.sin(), angles.cos()], 3).flatten(2), *self.waves_in))
        fused = constant + F.linear(torch.cat([waypoints, encoded], 2), self.for_step)
        return F.linear(F.silu(fused), *self.last)
