"""What a client is told of the policy when it connects."""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from qi_server.settings import PolicySettings

if TYPE_CHECKING:
    from qi_server.policy import Policy


def describe_policy(policy: "Policy", settings: PolicySettings) -> dict[str, Any]:
    model, backend, signature = policy.model, policy.backend, policy.model.processor.signature
    return (
        policy.reader.layout.metadata
        | policy.limits.metadata
        | dict(model.metadata)
        | {
            "inputs": policy.reader.inputs(),
            "horizon": signature.horizon,
            "action_dim": signature.action_dim,
            "noise_shape": list(signature.noise_shape),
            "chunking": policy.motions.chunking,
            "max_delay": policy.motions.max_delay,
            "family": model.family,
            "precision": backend.precision,
            "steps": model.steps,
            "reused_steps": list(model.reused_steps),
            "warm_start": settings.warm_start,
            "predicts_frames": settings.predict_frames,
            "weight_updates": settings.weight_updates,
            "guidance_parallel": settings.guidance_parallel,
            "tensor_parallel": settings.tensor_parallel,
            "max_batch": settings.max_batch,
            "device": backend.gpu.name if backend.gpu else "cpu",
            "random_weights": model.random,
            "qi_version": version("qi-server"),
        }
    )
