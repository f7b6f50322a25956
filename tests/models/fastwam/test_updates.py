"""FastWAM's checkpoints leave out the frozen parts, and so do its state dicts."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.server.test_rollouts import stacked


def read_state_dict(saved):
    if saved.path.is_dir():
        return load_file(saved.path / "model.safetensors")
    content = torch.load(saved.path, weights_only=True)
    return {
        f"{part}.{key}": value for part in ("mot", "proprio_encoder") for key, value in content[part].items()
    }


@pytest.mark.parametrize("name", ["lerobot", "upstream-libero"])
def test_a_state_dict_replaces_the_trained_part_and_a_reload_brings_it_back(recorded, name):
    saved = recorded(name)
    policy = saved.load(weight_updates=True)
    policy.update_weights({key: 1.1 * tensor for key, tensor in read_state_dict(saved).items()})
    assert np.abs(policy.infer(saved.observation)["actions"] - saved.case.actions).max() > 0.01
    policy.update_weights()
    reply = policy.infer_batch(stacked([saved.observation]))
    np.testing.assert_allclose(reply["actions"][0], saved.case.actions, rtol=0, atol=1e-4)
    assert reply["weights_version"] == 2
