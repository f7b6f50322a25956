"""MiniCPM's steps. The network predicts the clean chunk, and the next step mixes the same noise into that."""

from collections.abc import Mapping

from torch import Tensor

from qi_models.sampler import WARM, WARM_TIME, Euler


class Renoising(Euler):
    """That is an Euler step along the line from the noise to the prediction, so guidance applies as it is."""

    def set_out(
        self, actions: Tensor, output: Tensor, time: float, inputs: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        noise = inputs["noise"]
        if WARM in inputs:  # The buffer then has it mixed with the guess.
            noise = inputs["committed"].lerp(noise, 1 / WARM_TIME)
        return output.lerp(noise, time), noise - output
