"""Drives a simulated arm with and without real-time chunking: python scripts/plot_seams.py OUT.png [SECONDS]

The server, the sampler and the client are Qi's own, in real time. Random weights give chunks of white noise,
which have no seams to speak of, so the network is a flow model in closed form whose chunks are smooth.
"""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qi_kernels.ops import Ops
from qi_models.interface import Options, Stage
from qi_models.pi.network import PiNetwork
from qi_models.registry import open_model
from qi_server import Policy
from qi_server.client import Controller
from qi_server.samples import sample_observation
from qi_server.server import serving
from qi_server.settings import PolicySettings, ServerSettings

RATE_HZ, DELAY_S = 50, 0.1
JOINTS, STATE = 6, "observation/state"
SPEED, SMOOTH_TICKS, HOMING = 0.03, 12, 0.5


class Wanderer:
    """Its chunks are Gaussian: offsets from the present pose, at a smooth random speed, drawn toward zero."""

    def __init__(self, network: PiNetwork, delay_s: float) -> None:
        self.buffers, self._sampler, self._ops = network.buffers, network.sampler, network.ops
        self._delay_s, ticks = delay_s, torch.arange(network.sampler.shape[0])
        speeds = SPEED**2 * torch.exp(-0.5 * ((ticks[:, None] - ticks) / SMOOTH_TICKS) ** 2)
        self._covariance = speeds.cumsum(0).cumsum(1)
        self._homing = -HOMING * (1 + ticks[:, None]) / len(ticks)

    def stages(self, inputs: Mapping[str, Tensor], variant: Any, brief: bool = False) -> dict[str, Stage]:
        def velocity(x: Tensor, step: int, _: object) -> Tensor:
            t, mean = self._sampler.times[step], self._homing * inputs["state"]
            spread = (1 - t) ** 2 * self._covariance + t**2 * torch.eye(len(self._covariance))
            clean = mean + (1 - t) * self._covariance @ torch.linalg.solve(spread, x - (1 - t) * mean)
            return (x - clean) / t

        def action(_: Tensor) -> Tensor:
            time.sleep(self._delay_s)
            return self._sampler.sample(self._ops, velocity, inputs)

        return {"action": action}


def wandering_policy(delay_s: float) -> Policy:
    """pi0's processing for LIBERO: 50 actions a chunk, the first six relative to the state."""
    model = open_model("random:pi0-tiny", Options(preset="libero"))

    def build(ops: Ops, resident: bool = True, on_read: object = None, batch: int = 1) -> Wanderer:
        network = model.build(ops)
        assert isinstance(network, PiNetwork)
        return Wanderer(network, delay_s)

    return Policy(replace(model, build=build), PolicySettings(device="cpu", self_check=False))


@dataclass
class Arm:
    """It reaches each commanded position within the tick."""

    inputs: Mapping[str, Any]
    path: list[NDArray[np.float64]] = field(default_factory=lambda: [np.zeros(JOINTS)])
    seams: list[int] = field(default_factory=list)
    """The places in `path` at which another chunk took over."""

    def observe(self) -> dict[str, Any]:
        observation = sample_observation(self.inputs, seed=0, frame=(32, 32))
        observation[STATE] = np.pad(self.path[-1], (0, len(observation[STATE]) - JOINTS))
        return observation

    def move(self, action: NDArray[np.float64] | None, chunks: int) -> None:
        if chunks > 1 + len(self.seams):
            self.seams.append(len(self.path))
        self.path.append(self.path[-1] if action is None else action[:JOINTS])

    def steps(self) -> NDArray[np.float64]:
        """Into each place, of the joint that moved most."""
        return np.abs(np.diff(self.path, axis=0, prepend=0)).max(1)


def drive(url: str, chunking: bool, seconds: float) -> Arm:
    with Controller(url, RATE_HZ, chunking=chunking) as controller:
        arm, started = Arm(controller.metadata["inputs"]), time.perf_counter()
        controller.reset(seed=0)
        for tick in range(round(seconds * RATE_HZ)):
            time.sleep(max(0, started + tick / RATE_HZ - time.perf_counter()))
            arm.move(controller.next_action(arm.observe), controller.report().chunks)
        report = controller.report()
    print(
        f"chunking {'on' if chunking else 'off'}: {report.stalls} stalls, {len(arm.seams)} seams, "
        f"largest jump at one {arm.steps()[arm.seams].max():.3f}, "
        f"largest step elsewhere {np.delete(arm.steps(), arm.seams).max():.3f}, "
        f"delay {report.delay_ticks} ticks"
    )
    return arm


def plot(arms: Mapping[str, Arm], out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.6), layout="constrained")
    columns = figure.subplots(2, len(arms), sharex=True, sharey="row", squeeze=False).T
    for (name, arm), (position, step) in zip(arms.items(), columns, strict=True):
        times, steps = np.arange(len(arm.path)) / RATE_HZ, arm.steps()
        position.plot(times, np.array(arm.path)[:, :3], linewidth=1)
        position.set_title(name)
        step.plot(times, steps, color="gray", linewidth=1)
        step.plot(times[arm.seams], steps[arm.seams], "o", color="crimson", markersize=3, label="at a seam")
        step.set_xlabel("seconds")
    columns[-1][1].legend()
    columns[0][0].set_ylabel("three of six joints (rad)")
    columns[0][1].set_ylabel("largest step in a tick (rad)")
    figure.savefig(out, dpi=90)


def main(out: str, seconds: str = "10") -> None:
    with serving(wandering_policy(DELAY_S), ServerSettings(port=0)) as url:
        names = {"Without real-time chunking": False, "With real-time chunking": True}
        arms = {name: drive(url, chunking, float(seconds)) for name, chunking in names.items()}
    plot(arms, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
