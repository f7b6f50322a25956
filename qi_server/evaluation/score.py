"""Success, and how sure it is."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import Any

from qi_server.evaluation.episode import Outcome

Z = NormalDist().inv_cdf(0.975)


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """At 95%. Unlike the normal one, it holds for few trials and for rates near 0 or 1."""
    centre, total = successes + Z**2 / 2, trials + Z**2
    spread = Z * math.sqrt(successes * (trials - successes) / trials + Z**2 / 4)
    return round((centre - spread) / total, 4) + 0.0, round((centre + spread) / total, 4)


def score(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    steps = [outcome.steps for outcome in outcomes if outcome.success]
    return {
        "success_rate": len(steps) / len(outcomes),
        "interval": wilson_interval(len(steps), len(outcomes)),
        "successes": len(steps),
        "episodes": len(outcomes),
        "steps_to_success": fmean(steps) if steps else None,
    }
