"""The text encoder's process: token ids come as JSON on stdin, and rows leave as safetensors on stdout."""

import json
import os
import sys
from pathlib import Path

NICENESS = 10


def main() -> None:
    # First of all, because a server's real-time priority is inherited, and importing torch takes seconds.
    if sys.platform == "linux":
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.nice(NICENESS)
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]

    from safetensors.numpy import save

    from qi_models.layers.umt5 import Umt5

    encoded = Umt5(Path(sys.argv[1]))(request["prompts"])
    if not all(rows.isfinite().all() for rows in encoded):
        sys.exit("it gave NaN or infinity")
    sys.stdout.buffer.write(save({str(index): rows.numpy() for index, rows in enumerate(encoded)}))


if __name__ == "__main__":
    main()
