"""How time, state and noisy actions enter the action network: the one place where pi0 and pi0.5 differ.

The times of all steps are known at load, so all that depends on time alone is computed then.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Stream, pick
from qi_models.layers.gemma import GemmaSizes, adaptive_norms, plain_norms
from qi_models.pi.tensors import EXPERT
from qi_models.sampler import Moment
from qi_models.weights import Loader


def embed_times(times: list[float], width: int, shortest: float, longest: float) -> Tensor:
    periods = shortest * (longest / shortest) ** torch.linspace(0, 1, width // 2, dtype=torch.float64)
    angles = torch.tensor(times, dtype=torch.float32)[:, None] * (2 * math.pi / periods)
    return torch.cat([angles.sin(), angles.cos()], 1).float()


class Pi05Embedding:
    """Time modulates every norm. The state is in the prompt, if anywhere."""

    state_tokens = 0

    def __init__(self, load: Loader, sizes: GemmaSizes, times: Tensor) -> None:
        self.ops = load.ops
        hidden = F.silu(F.linear(times, *load.affine("time_mlp_in")))
        self.norms = adaptive_norms(
            load / EXPERT, sizes, F.silu(F.linear(hidden, *load.affine("time_mlp_out")))
        )
        matrix, bias = load.affine("action_in_proj")
        # Where one vector of a product is picked by row, all must be.
        self.actions = self.ops.pack(matrix, bias.expand(len(times), -1))

    def __call__(self, actions: Tensor, state: Tensor | None, moment: Moment) -> Stream:
        return self.ops.add_linear(None, actions, self.actions.at(moment), pick(self.norms[0].scale, moment))


class Pi0Embedding:
    """Time is mixed into each action, and the state is a token before them."""

    state_tokens = 1

    def __init__(self, load: Loader, sizes: GemmaSizes, times: Tensor) -> None:
        self.ops = load.ops
        self.norms = plain_norms(load / EXPERT, sizes, len(times))
        self.state = self.ops.pack(*load.affine("state_proj"))
        matrix, bias = load.affine("action_in_proj")
        mixer, mixer_bias = load.affine("time_mlp_in")
        for_actions, for_time = mixer.chunk(2, 1)
        self.mix_in = self.ops.pack(
            for_actions @ matrix, for_actions @ bias + F.linear(times, for_time, mixer_bias)
        )
        self.mix_out = self.ops.pack(*load.affine("time_mlp_out"))

    def __call__(self, actions: Tensor, state: Tensor | None, moment: Moment) -> Stream:
        ops, scale = self.ops, pick(self.norms[0].scale, moment)
        hidden = ops.linear(actions, self.mix_in.at(moment), "silu")
        stream = ops.add_linear(None, hidden, self.mix_out, scale)
        if state is None:
            return stream
        return ops.norm(torch.cat([ops.linear(state.to(ops.dtype), self.state), stream.values], 1), scale)
