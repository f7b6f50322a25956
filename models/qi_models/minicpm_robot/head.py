"""The DiT as MiniCPM uses it: learned tokens lead the actions, and the state is joined to each of them.

States and actions are absolute poses in metres, of which bf16 holds only 8 mm. So both ends stay in fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from qi_kernels.ops import Span, Weight, pick
from qi_models.layers.dit import HEAD, Dit, first_projection, pad_depth
from qi_models.minicpm_robot.tensors import LEADING, Sizes
from qi_models.sampler import Euler, Moment, Velocity
from qi_models.weights import Loader


class Head:
    def __init__(self, load: Loader, sizes: Sizes, sampler: Euler) -> None:
        self.ops, config, (rows, width) = load.ops, sizes.config, sampler.shape
        buckets = config.num_timestep_buckets
        times = torch.tensor([min(int(round(time * buckets, 6)), buckets - 1) for time in sampler.times])
        self.dit = Dit(load, sizes.dit, times, rows, [range(0, sizes.dit.depth, 2)])
        leading = load.floats(f"{LEADING}.weight")
        self.leading = leading - leading.mean(1, keepdim=True)

        matrix, self.biases = first_projection(load, times)
        self.actions_in, self.state_in = (
            self.ops.pack(pad_depth(matrix[:, :width])),
            matrix[:, width:].contiguous(),
        )
        self.actions_out = load.affine(f"{HEAD}.action_decoder.layer2")
        requests = torch.arange(load.batch, device=self.ops.device, dtype=torch.int32)
        self.requests = requests[:, None].repeat(1, rows)

    def prepare(self, tokens: Tensor, length: Tensor, state: Tensor, depth: int | None) -> Velocity:
        """Does what all steps share. The result predicts the clean chunk."""
        batch, rows = len(tokens), self.requests.shape[1]
        run = self.dit.prepare(self.leading.expand(batch, -1, -1), [(tokens, Span(length))], depth)
        biases = self.biases[:, None] + F.linear(state, self.state_in)

        def predict(actions: Tensor, step: int, moment: Moment) -> Tensor:
            assert isinstance(moment, int)
            weight = Weight(self.actions_in.matrix, pick(biases[moment], self.requests[:batch]))
            hidden = run(self.ops.linear(pad_depth(actions), weight, "silu"), moment)
            return F.linear(hidden[:, -rows:].float(), *self.actions_out)

        return predict
