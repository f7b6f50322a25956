"""Plays Meta-World's five demo tasks side by side, with one call to the policy for all environments.

python examples/metaworld_rollouts.py [--episodes 4] [--noise-level 0.5]

It needs the `metaworld` extra. MuJoCo renders on the host, so its frames are uploaded here. A simulator on
the GPU would hand its own tensors over.
"""

import argparse
from contextlib import ExitStack, closing

import numpy as np
import torch

from qi_server import Policy
from qi_server.evaluation.metaworld import PLAIN_CAMERA, PROMPTS, MetaWorld
from qi_server.rollouts import Exploration

MAX_STEPS, REPLAN = 200, 5


def roll_out(
    policy: Policy, scenes: dict[str, MetaWorld], exploration: Exploration | None, generator: torch.Generator
) -> tuple[int, list[dict[str, torch.Tensor]]]:
    """One episode in each scene. Returns the successes, and the replies, which a trainer would learn from."""
    playing, replies = dict(scenes), []
    while playing and len(replies) < MAX_STEPS // REPLAN:
        seen = [scene.observe() for scene in playing.values()]
        batch = {key: torch.tensor(np.stack([each[key] for each in seen])) for key in seen[0]}
        prompts = [PROMPTS[task] for task in playing]
        replies.append(reply := policy.infer_batch(batch | {"prompt": prompts}, exploration, generator))
        assert reply["valid"].all()
        for task, actions in zip(list(playing), reply["actions"][:, :REPLAN].cpu().numpy(), strict=True):
            if any(map(playing[task].step, actions)):
                del playing[task]
    return len(scenes) - len(playing), replies


def main(episodes: int, noise_level: float) -> int:
    policy = Policy.load("demo", max_batch=len(PROMPTS))
    exploration = Exploration(noise_level=noise_level) if noise_level else None
    generator, successes = torch.Generator(policy.backend.ops.device).manual_seed(0), 0
    size = tuple(policy.metadata["inputs"][PLAIN_CAMERA]["shape"][:2])
    with ExitStack() as stack:
        scenes = {
            task: stack.enter_context(closing(MetaWorld(task, 7, PLAIN_CAMERA, size))) for task in PROMPTS
        }
        for episode in range(episodes):
            for scene in scenes.values():
                scene.reset(episode)
            count, replies = roll_out(policy, scenes, exploration, generator)
            successes += count
            print(f"Round {episode}: {count} of {len(scenes)} succeeded, in {len(replies)} calls")
            if exploration:
                print(
                    "  " + ", ".join(f"{key} {list(replies[0][key].shape)}" for key in ("path", "log_probs"))
                )
    print(f"{successes} of {episodes * len(PROMPTS)} episodes succeeded")
    return successes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=4, help="of each task")
    parser.add_argument("--noise-level", type=float, default=0.5, help="of flow-SDE; 0 for plain sampling")
    main(**vars(parser.parse_args()))
