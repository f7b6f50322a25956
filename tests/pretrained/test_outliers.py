"""8-bit rounding in a pretrained model, whose activations have outliers that random ones lack."""

import numpy as np
import pytest
import torch
from huggingface_hub import constants, snapshot_download
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoModel, AutoTokenizer

from qi_kernels.ops import Ops

MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
PROMPT = "<|im_start|>User: pick up the black bowl on the stove and place it on the plate.\n"


@pytest.fixture(scope="module")
def products():
    """The weights and inputs of each projection in both towers, for a photograph and a task."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    model, found = AutoModel.from_pretrained(folder, dtype=torch.float32).requires_grad_(False), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in name:
            module.register_forward_pre_hook(lambda m, x, name=name: found.update({name: (m.weight, x[0])}))
    photograph = np.array(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((256, 256)))
    pixels = torch.tensor(photograph).permute(2, 0, 1)[None] / 127.5 - 1
    image = model.connector(model.vision_model(pixels).last_hidden_state)
    text = model.text_model.embed_tokens(torch.tensor([AutoTokenizer.from_pretrained(folder).encode(PROMPT)]))
    model.text_model(inputs_embeds=torch.cat([text[:, :3], image, text[:, 3:]], 1))
    return {name: (weight, x, x @ weight.T) for name, (weight, x) in found.items()}


def errors(products, multiply):
    """For each projection. Every token counts alike, so that a huge one cannot hide the others."""
    shares = ((multiply(x, weight) - y).norm(dim=-1) / y.norm(dim=-1) for weight, x, y in products.values())
    return np.array([share.square().mean().sqrt() for share in shares])


def narrowed(code, codes_inputs):
    ops = Ops(torch.device("cpu"), torch.float32, code)
    return lambda x, weight: ops.linear(x, ops.narrow(ops.pack(weight), codes_inputs))


def test_one_scale_for_all_inputs_loses_whole_layers(products):
    def multiply(x, weight):
        step = x.abs().max() / 127
        return ((x / step).round() * step) @ weight.T

    assert errors(products, multiply).max() > 0.9


@pytest.mark.parametrize(
    ("code", "codes_inputs"), [(torch.float8_e4m3fn, True), (torch.int8, True), (torch.int8, False)]
)
def test_no_layer_loses_much_more_than_fp8_does_on_random_numbers(products, code, codes_inputs):
    found = errors(products, narrowed(code, codes_inputs))
    weight, x = torch.randn(2, 256, 1024, generator=torch.Generator().manual_seed(0))
    (usual,) = errors({"random": (weight, x, x @ weight.T)}, narrowed(torch.float8_e4m3fn, True))
    assert found.min() > 0 and found.max() < 1.5 * usual
