"""The DiT as GR00T uses it: the state's token leads the actions, and blocks read the text or the images."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Span
from qi_models.groot.tensors import Sizes
from qi_models.layers import dit
from qi_models.layers.blocks import center
from qi_models.layers.dit import DEPTH_UNIT, HEAD, first_projection, pad_depth
from qi_models.sampler import Euler, Moment, Velocity
from qi_models.weights import Loader


class Dit:
    def __init__(self, load: Loader, sizes: Sizes, sampler: Euler) -> None:
        ops = self.ops = load.ops
        head, buckets = load / HEAD, sizes.architecture.num_timestep_buckets
        # GR00T's time rises from noise to actions, and the sampler's falls. Its velocity changes sign too.
        times = torch.tensor([int(round((1 - time) * buckets, 6)) for time in sampler.times])

        crossing, period = range(0, sizes.dit.depth, 2), 2 * sizes.architecture.attend_text_every_n_blocks
        readers = [index for index in crossing if index % period == 0], [i for i in crossing if i % period]
        self.body = dit.Dit(load, sizes.dit, times, sampler.shape[0], readers)

        self.state_in, self.actions_in = (
            ops.pack(pad_depth(matrix), bias)
            for matrix, bias in (head.affine("state_encoder.layer1"), first_projection(load, times))
        )
        self.state_out = ops.pack(*center(head.affine("state_encoder.layer2")))
        matrix, bias = head.affine("action_decoder.layer2")
        spare = -len(matrix) % DEPTH_UNIT
        self.decoder_out = ops.pack(F.pad(-matrix, (0, 0, 0, spare)), F.pad(-bias, (0, spare)))

    def prepare(
        self, images: Tensor, text: Tensor, length: Tensor, state: Tensor, depth: int | None
    ) -> Velocity:
        """Does what all steps share."""
        ops = self.ops
        token = ops.linear(ops.linear(pad_depth(state).to(ops.dtype), self.state_in, "relu"), self.state_out)
        run = self.body.prepare(token, [(text, Span(length)), (images, None)], depth)

        def velocity(actions: Tensor, step: int, moment: Moment) -> Tensor:
            assert isinstance(moment, int)
            hidden = run(ops.linear(pad_depth(actions), self.actions_in.at(moment), "silu"), moment)
            return ops.linear(hidden, self.decoder_out)[:, 1:, : actions.shape[2]]

        return velocity
