"""Runs diffusers' parts of Cosmos3. NVIDIA's own code is no package, so its recording names a commit."""

from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers import Cosmos3OmniTransformer, UniPCMultistepScheduler

from qi_models.cosmos3.clip import Rope
from qi_models.cosmos3.nvidia import Transformer
from qi_models.cosmos3.random import FULL
from qi_models.cosmos3.tensors import canonical_names, check_sizes
from qi_models.unipc import Descent, UniPC


def test_names_shapes_and_constants_at_full_size():
    with torch.device("meta"):
        model = Cosmos3OmniTransformer(action_gen=True, action_dim=64)
    tensors, config = model.state_dict(), Transformer.model_validate(dict(model.config))
    shapes = {name: tuple(tensors[key].shape) for name, key in canonical_names(list(tensors)).items()}
    assert check_sizes(shapes, Path(), config.head_dim) == FULL
    assert config == Transformer(action_gen=True) and tuple(model.config.rope_axes_dim) == Rope.sections


@pytest.mark.parametrize(("steps", "shift"), [(1, 5), (2, 1), (3, 5), (4, 5), (12, 2.5), (35, 10)])
def test_unipc_equals_diffusers_on_the_same_times(steps, shift):
    scheduler = UniPCMultistepScheduler(
        use_flow_sigmas=True, prediction_type="flow_prediction", flow_shift=shift
    )
    scheduler.set_timesteps(sigmas=np.linspace(0.999, 0, steps, endpoint=False))
    sampler, expected = UniPC(steps, (4, 3), shift), torch.linspace(-2, 2, 12).view(1, 4, 3)
    assert sampler.timesteps == scheduler.timesteps.tolist()
    descent = Descent(sampler, expected)
    for timestep in scheduler.timesteps:
        descent.advance((2 * descent.sample + timestep / 300).sin())
        expected = scheduler.step((2 * expected + timestep / 300).sin(), timestep, expected).prev_sample
        torch.testing.assert_close(descent.sample, expected, rtol=0, atol=1e-5)
