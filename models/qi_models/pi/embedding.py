"""How time, state and noisy actions enter the action network: the one place where pi0 and pi0.5 differ.

The times of all steps are known at load, so all that depends on time alone is computed then.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Stream, pick
from qi_models.layers.decoder import DecoderSizes, adaptive_norms, plain_norms
from qi_models.layers.time import mix_in_times
from qi_models.paligemma.tensors import EXPERT
from qi_models.sampler import Moment
from qi_models.weights import Loader


class Pi05Embedding:
    """Time modulates every norm. The state is in the prompt, if anywhere."""

    state_tokens = 0

    def __init__(self, load: Loader, sizes: DecoderSizes, times: Tensor) -> None:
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

    def __init__(self, load: Loader, sizes: DecoderSizes, times: Tensor) -> None:
        self.ops = load.ops
        self.norms = plain_norms(load / EXPERT, sizes, len(times))
        self.state = self.ops.pack(*load.affine("state_proj"))
        mixer = mix_in_times(load.affine("action_in_proj"), load.affine("time_mlp_in"), times)
        self.mix_in = self.ops.pack(*mixer)
        self.mix_out = self.ops.pack(*load.affine("time_mlp_out"))

    def __call__(self, actions: Tensor, state: Tensor | None, moment: Moment) -> Stream:
        ops, scale = self.ops, pick(self.norms[0].scale, moment)
        hidden = ops.linear(actions, self.mix_in.at(moment), "silu")
        stream = ops.add_linear(None, hidden, self.mix_out, scale)
        if state is None:
            return stream
        return ops.norm(torch.cat([ops.linear(state.to(ops.dtype), self.state), stream.values], 1), scale)
