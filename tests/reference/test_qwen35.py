"""The Qwen3.5 layers against transformers' own."""

import pytest
import torch
from transformers import Qwen3_5TextConfig, Qwen3_5TextModel

from qi_kernels.ops import Ops, Span
from qi_models.layers.qwen35 import Pass, Qwen35, Qwen35Config, is_scale
from qi_models.weights import Loader, RandomTensors

CPU = torch.device("cpu")
ROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [4, 3, 1]}
TINY = Qwen3_5TextConfig(
    **{"vocab_size": 11, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 4},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32, "rope_parameters": ROPE},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32, "full_attention_interval": 2},
    partial_rotary_factor=0.5,
)
LENGTHS, PADDED, MORE = (70, 2), 80, 3


class SlowToFade(RandomTensors):
    """Drawn around zero, a rate would make DeltaNet forget a token within a few."""

    def read(self, name, *arguments):
        return super().read(name, *arguments) - 4 * name.endswith("A_log")


@pytest.fixture(scope="module")
def models():
    config = Qwen35Config.model_validate(TINY.to_dict())
    tensors = SlowToFade(config.shapes(), lambda name: is_scale(name, ""))
    theirs = Qwen3_5TextModel(TINY).eval().requires_grad_(False)
    theirs.load_state_dict({name: tensors.read(name, CPU, torch.float32) for name in tensors.shapes})
    return Qwen35(Loader(tensors, Ops(CPU, torch.float32)), config), theirs


def test_padded_prompts_and_the_tokens_after_them(models):
    ours, theirs = models
    generator = torch.Generator().manual_seed(0)
    embedded = torch.randn(2, PADDED, TINY.hidden_size, generator=generator)
    positions = torch.randint(0, 90, (PADDED, 3), generator=generator)
    lengths, angles = torch.tensor(LENGTHS, dtype=torch.int32), ours.angles(positions)
    past = ours.new_past(4, 99, decodes=True).first(2, PADDED)
    origin = Span(torch.zeros_like(lengths))
    prompts = embedded.clone()
    for row, length in enumerate(LENGTHS):
        prompts[row, length:] = 9
    states = ours(prompts, Pass(past, angles, origin, lengths)).scaled
    for count in range(MORE):
        places = lengths + count
        token = embedded[[0, 1], places][:, None]
        states[[0, 1], places] = ours(token, Pass(past, angles, Span(places))).scaled[:, 0]

    for row, length in enumerate(LENGTHS):
        end = length + MORE
        expected = theirs(inputs_embeds=embedded[None, row, :end], position_ids=positions.T[:, None, :end])
        torch.testing.assert_close(states[row, :end], expected.last_hidden_state[0], atol=1e-4, rtol=0)
        for kept, index in zip(past.keys, ours.config.attending, strict=True):
            layer = expected.past_key_values.layers[index]
            keys = torch.cat([layer.keys[0, ..., ours.config.head_order()], layer.values[0]])
            torch.testing.assert_close(kept[row, :end], keys.transpose(0, 1), atol=1e-4, rtol=0)


def test_keys_alone_are_those_of_a_whole_pass(models):
    ours, _ = models
    embedded, angles = ours.embed(torch.arange(9)[None]), ours.angles(torch.arange(27).view(9, 3))
    whole, short = (Pass(ours.new_past(1, 9), angles, Span(torch.zeros(1).int())) for _ in range(2))
    ours(embedded, whole)
    ours.fill_keys(embedded, short)
    assert whole.past.keys[-1].any()
    assert torch.equal(short.past.keys, whole.past.keys)
