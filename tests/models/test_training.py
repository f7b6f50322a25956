"""Updates and batches on what the training stacks save, and on state dicts under their names."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from qi_models.errors import LoadError
from qi_models.interface import Options
from qi_models.registry import open_model
from qi_server.verify import encode, run_calls
from scripts.recordings import TOLERANCE, WEIGHTS
from tests.server.test_rollouts import stacked

ADAPTER = "adapter_model.safetensors"


def train(saved, file=WEIGHTS):
    generator = torch.Generator().manual_seed(0)
    with saved.tensors(file) as tensors:
        for name, tensor in tensors.items():
            if ".buffer_" not in name:
                tensor.mul_(torch.empty_like(tensor).uniform_(0.7, 1.3, generator=generator))
    return tensors


def output(policy, saved):
    return run_calls(policy.engine, encode(policy, [saved.observation]))


@pytest.mark.parametrize(
    "name",
    ["lerobot-pi0-lora", "lerobot-pi0_fast", "lerobot-smolvla", "nvidia-groot-libero", "openpi-pi05"],
)
def test_a_state_dict_and_the_saved_file_both_give_what_a_restart_would(checkpoint, restored, name):
    saved = checkpoint(name)
    policy = saved.load(weight_updates=True)
    before, state_dict = output(policy, saved), train(saved, ADAPTER if "lora" in name else WEIGHTS)
    expected = output(saved.load(), saved)
    assert np.abs(expected - before).max() > 0.01
    for source, result in ((state_dict, expected), (restored(name), before), (None, expected)):
        policy.update_weights(source)
        np.testing.assert_array_equal(output(policy, saved), result)


def test_a_state_dict_may_span_several_files_or_leave_one_out(checkpoint):
    saved = checkpoint("qwen-qwen_drive")
    policy, planner = saved.load(weight_updates=True), train(saved, f"planner-sft/{WEIGHTS}")
    policy.update_weights(planner)
    np.testing.assert_array_equal(output(policy, saved), output(saved.load(), saved))
    backbone = train(saved)
    policy.update_weights(backbone | planner)
    np.testing.assert_array_equal(output(policy, saved), output(saved.load(), saved))


def test_whole_weights_take_the_place_of_an_adapter_too(checkpoint, restored):
    saved = checkpoint("lerobot-pi0-lora")
    policy, base = saved.load(weight_updates=True), restored("lerobot-pi0")
    before, tensors = output(policy, saved), open_model(str(saved.folder), Options()).build.tensors
    merged = {name: tensors.read(name, torch.device("cpu"), torch.float32) for name in tensors.shapes}
    policy.update_weights(load_file(base / WEIGHTS))
    assert np.abs(output(policy, saved) - before).max() > 0.01
    policy.update_weights(merged)
    np.testing.assert_array_equal(output(policy, saved), before)


def test_a_wrapped_model_with_a_tied_head_is_read_as_it_would_be_saved(checkpoint):
    saved = checkpoint("lerobot-pi0_fast")
    with saved.tensors() as tensors:
        del tensors[head := next(key for key in tensors if "lm_head" in key)]
    policy, state_dict = saved.load(weight_updates=True), train(saved)
    state_dict[head] = next(tensor for key, tensor in state_dict.items() if "embed_tokens" in key)
    policy.update_weights({f"module._orig_mod.{key}": tensor for key, tensor in state_dict.items()})
    np.testing.assert_array_equal(output(policy, saved), output(saved.load(), saved))


def change_statistics(saved):
    with saved.tensors("policy_postprocessor*.safetensors") as tensors:
        for tensor in tensors.values():
            tensor += 0.01


def change_config(saved):
    with saved.json("config.json") as config:
        config["max_period"] = 5.0


def change_tokenizer(saved):
    with saved.json("tokenizer/tokenizer.json") as tokenizer:
        vocabulary = tokenizer["model"]["vocab"]
        first, second = list(vocabulary)[-2:]
        vocabulary[first], vocabulary[second] = vocabulary[second], vocabulary[first]


def cut_short(saved):
    (saved.folder / WEIGHTS).write_bytes((saved.folder / WEIGHTS).read_bytes()[:-100])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_statistics, r"differs in more than its weights, at processor\.(signature\.)?action_"),
        (change_config, r"at processor\.periods"),
        (change_tokenizer, r"at processor\.tokenizer"),
        (cut_short, "cut short"),
        (lambda saved: saved.folder.rename(saved.folder.with_name("moved")), "no such folder"),
    ],
)
def test_a_checkpoint_that_changed_in_more_than_its_weights_is_refused(checkpoint, change, message):
    saved = checkpoint("lerobot-pi05")
    policy = saved.load(weight_updates=True)
    train(saved)
    change(saved)
    with pytest.raises(LoadError, match=message):
        policy.update_weights()
    reply = policy.infer(saved.observation)
    np.testing.assert_allclose(reply["actions"], saved.case.actions, rtol=0, atol=TOLERANCE)
    assert reply["weights_version"] == 0


def test_statistics_among_the_weights_cannot_slip_past(checkpoint):
    saved = checkpoint("lerobot-0.3-pi0")
    policy = saved.load(weight_updates=True)
    with saved.tensors() as tensors:
        tensors["unnormalize_outputs.buffer_action.mean"] += 1
    with pytest.raises(LoadError, match="differs in more than its weights"):
        policy.update_weights()
    with pytest.raises(LoadError, match="is a statistic"):
        policy.update_weights(tensors)


def test_a_jax_checkpoint_is_reloaded_or_updated_under_pytorchs_names(checkpoint):
    saved = checkpoint("openpi-jax-pi0-lora")
    policy = saved.load(weight_updates=True)
    before, tensors = output(policy, saved), policy.model.build.tensors
    state_dict = {
        name.replace("time_mlp", "action_time_mlp"): 1.1
        * tensors.read(name, torch.device("cpu"), torch.float32)
        for name in tensors.shapes
    }
    policy.update_weights(state_dict)
    assert np.abs(output(policy, saved) - before).max() > 0.01
    policy.update_weights()
    np.testing.assert_array_equal(output(policy, saved), before)


@pytest.mark.parametrize(
    "name", ["lerobot-pi05-relative", "lerobot-pi0-relative", "lerobot-0.3-pi0-aloha", "openpi-pi0"]
)
def test_a_batch_has_the_training_stacks_statistics_and_actions(checkpoint, name):
    saved = checkpoint(name)
    reply = saved.load(max_batch=2).infer_batch(stacked([saved.observation] * 2))
    np.testing.assert_allclose(reply["actions"], [saved.case.actions] * 2, rtol=0, atol=TOLERANCE)
