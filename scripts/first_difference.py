"""Names the first layer at which Qi differs from LeRobot: python scripts/first_difference.py CHECKPOINT

Run it where both are installed. Both run on the CPU in fp32, on one made-up observation.
"""

import sys
from typing import Any

import numpy as np

from qi_models.interface import Options
from qi_models.registry import open_model
from qi_server.checks.layers import Difference, first_difference
from qi_server.checks.record_reference import Stack, open_lerobot
from qi_server.observation import ObservationReader


def compare(
    stack: Stack, checkpoint: str, observation: dict[str, Any], options: Options
) -> Difference | None:
    model = open_model(checkpoint, options)
    read = ObservationReader(model.processor.signature).read(observation)
    call, noise = model.processor.encode(read), read.noise.astype(np.float32)
    return first_difference(model, call, stack.module.float(), lambda: stack.act(observation, noise))


def main(checkpoint: str) -> None:
    stack = open_lerobot(checkpoint, "cpu")
    stack.module.config.use_bf16 = False
    observation = stack.make_up(np.random.default_rng(0)) | {"prompt": "pick up the cup"}
    if difference := compare(stack, checkpoint, observation, Options()):
        sys.exit(str(difference))
    print("Every layer agrees. If the actions do not, the fault lies in the last projections or after them.")


if __name__ == "__main__":
    main(sys.argv[1])
