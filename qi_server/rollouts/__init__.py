"""Many environments in one call, from tensors on the device to tensors on the device."""

from qi_server.rollouts.exploration import Exploration
from qi_server.rollouts.runner import Rollouts

__all__ = ["Exploration", "Rollouts"]
