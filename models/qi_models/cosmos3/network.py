"""Cosmos3: the future's frames and the actions are denoised together, beside the present and a text.

The present sees the noisy tokens, so only the text's keys outlast a step.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qi_models.cosmos3.clip import JOINTS, Clip, Rope
from qi_models.cosmos3.ends import Ends, split_velocities
from qi_models.cosmos3.tensors import VIDEO
from qi_models.cosmos3.towers import Texts, TextTower, VideoTower
from qi_models.guidance import Guidance
from qi_models.interface import Stage
from qi_models.layers.decoder import DecoderSizes
from qi_models.layers.wan_decoder import WanDecoder
from qi_models.layers.wan_files import VAE
from qi_models.layers.wan_vae import VaeConfig, WanEncoder, to_latents, to_patches
from qi_models.sampler import Traced
from qi_models.unipc import Descent, UniPC
from qi_models.weights import Loader

MAX_TOKENS = 256
KEPT_TASKS = 16
BRIEF_DEPTH, BRIEF_STEPS = 2, 2


class Variant(NamedTuple):
    tokens: int = MAX_TOKENS
    """Attention stops at a text's end, so less room would save nothing."""


@dataclass(frozen=True)
class Workload:
    clip: Clip
    rope: Rope
    sampler: UniPC
    time_scale: float
    vae: VaeConfig
    decodes: bool


class Cosmos3Network:
    def __init__(self, load: Loader, tower: DecoderSizes, guidance: Guidance, workload: Workload) -> None:
        ops, clip, rope = load.ops, workload.clip, workload.rope
        self.ops, self.clip, self.guidance, self.sampler = ops, clip, guidance, workload.sampler
        self.buffers = {
            "picture": ((1, *clip.picture, 3), torch.uint8),
            "state": ((1, 1, JOINTS), torch.float32),
            "prompts": ((1, guidance.branches, 1 + MAX_TOKENS), torch.int32),
            "prompt_slots": ((1, guidance.branches), torch.int32),
            "noise_start": ((1, 1), torch.int32),
            **self.sampler.buffers,
        }
        self.sources = to_patches(clip.sources())[0].to(ops.device)
        self.encoder = WanEncoder(load / VAE, workload.vae)
        self.decoder = load.hold(WanDecoder, load / VAE, workload.vae) if workload.decodes else None
        self.text = TextTower(load, tower, rope)
        self.video = VideoTower(
            load / VIDEO, tower, rope.clip_angles(clip, tower.head_dim), guidance.branches
        )
        self.ends = Ends(load, tower.width, torch.tensor(self.sampler.timesteps) * workload.time_scale)

        self.prompt_slots = max(KEPT_TASKS, load.batch) + 1
        self.keys = ops.new_cache(
            tower.depth, self.prompt_slots, MAX_TOKENS, 2 * tower.key_heads, tower.head_dim
        )
        # The future's noise is a run of these, so that a call neither draws nor uploads half a million.
        normals = np.random.RandomState(0).standard_normal(2 * math.prod(clip.future_latents))
        self.normals = torch.from_numpy(normals).float().to(ops.device)
        self.inside = self._future_tokens(torch.ones(clip.future_latents)).to(ops.device)

    def learn(self, prompt: Tensor, slot: Tensor) -> None:
        self.keys.index_copy_(1, slot, self.text(prompt))

    def stages(self, inputs: Mapping[str, Tensor], variant: Variant, brief: bool = False) -> dict[str, Stage]:
        steps = min(self.sampler.steps, BRIEF_STEPS) if brief else self.sampler.steps

        def action(present: Tensor) -> Tensor:
            keys = self.keys.index_select(1, self.guidance.rows(inputs["prompt_slots"]))
            for _, actions in self._denoise(inputs, present, keys, steps, BRIEF_DEPTH if brief else None):
                if isinstance(inputs, Traced):
                    inputs.path.append(actions)
            return actions

        return {"vision": lambda _: self._see(inputs["picture"]), "action": action}

    def predict_frames(self, inputs: Mapping[str, Tensor], frames: Tensor) -> Iterator[Tensor]:
        assert self.decoder
        yield (present := self._see(inputs["picture"]))
        yield (keys := torch.cat([self.text(prompt) for prompt in self.guidance.rows(inputs["prompts"])], 1))
        for future, _ in self._denoise(inputs, present, keys, self.sampler.steps, whole=True):
            yield future
        latents = to_latents(torch.cat([present, future.to(present.dtype)], 1), *self.clip.grid)
        yield from self.decoder()(latents[:, : self.clip.latents[0], : self.clip.latents[1]].contiguous())

    def _see(self, pictures: Tensor) -> Tensor:
        patches = pictures.flatten(1)[:, self.sources] / 127.5 - 1
        return self.clip.tokens(self.encoder(patches.to(self.ops.dtype)))

    def _denoise(
        self, inputs: Mapping[str, Tensor], present: Tensor, keys: Tensor, steps: int,
        depth: int | None = None, whole: bool = False,
    ) -> Iterator[tuple[Tensor, Tensor]]:  # fmt: skip
        """The future and the actions after each step. Unless `whole`, the last moves only actions."""
        horizon, texts = self.clip.horizon, Texts(keys, self.guidance.rows(inputs["prompts"][..., 0]))
        run = inputs["noise_start"] + torch.arange(len(self.normals) // 2, device=self.ops.device)
        future = Descent(self.sampler, self._future_tokens(self.normals[run]))
        actions, clean = Descent(self.sampler, inputs["noise"]), self.ends.embed(present, inputs["state"])
        for step in range(steps):
            clips = torch.cat([*clean, *self.ends.embed(future.sample, actions.sample, step)], 1)
            moves_future = whole or step < steps - 1
            stream = self.video.run(clips, texts, horizon + moves_future * self.inside.shape[1], depth)
            of_future, of_actions = split_velocities(
                self.guidance.combine(self.ends.read_out(stream)), horizon
            )
            actions.advance(of_actions, (inputs["committed"], inputs["pulls"]))
            if moves_future:
                future.advance(of_future * self.inside)
            yield future.sample, actions.sample

    def _future_tokens(self, values: Tensor) -> Tensor:
        frames, *latents = self.clip.future_latents
        return self.clip.tokens(values.view(-1, *latents)).unflatten(0, (-1, frames)).flatten(1, 2)
