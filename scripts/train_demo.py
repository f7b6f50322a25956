"""Trains the built-in policy, a small pi0.5: python scripts/train_demo.py DEMONSTRATIONS CHECKPOINT

The demonstrations come from collect_demo.py. It needs `lerobot[pi]`, and in practice a GPU. The network, its
loss and the saved files are LeRobot's. Nothing of Qi is imported.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.pi05.configuration_pi05 import PI05Config
from lerobot.policies.pi05.processor_pi05 import make_pi05_pre_post_processors
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerFast

CAMERA, STATE, ACTION = "observation.images.plain", "observation.state", "action"
GEMMA = {"width": 128, "depth": 3, "mlp_dim": 512, "num_heads": 8, "num_kv_heads": 1, "head_dim": 32}
SIGLIP = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512, "projection_dim": 128}
VOCABULARY, BINS = 320, 256
LEARNING_RATE = 1.5e-3


class Data(NamedTuple):
    frames: Tensor
    tokens: Tensor
    present: Tensor
    chunks: Tensor


def make_tokenizer(prompts: list[str]) -> PreTrainedTokenizerFast:
    """A token for each word, and for each of the state's bins, whose id is its number."""
    split = tokenizers.pre_tokenizers.WhitespaceSplit()
    words = sorted({word for word, _ in split.pre_tokenize_str(" ".join(prompts))})
    names = [*map(str, range(BINS)), "-1", "<pad>", "<bos>", "<unk>", "Task:", "State:", "Action:", *words]
    names += [f"<unused{index}>" for index in range(len(names), VOCABULARY)]
    ids = {name: index for index, name in enumerate(names)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex("[,;]"), " ")
    tokenizer.pre_tokenizer = split
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", ids["<bos>"])]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<bos>")


@contextmanager
def small_lerobot(tokenizer: Any) -> Iterator[None]:
    """LeRobot fixes pi0.5's sizes and its tokenizer in code. Load the checkpoint inside this too."""

    def shrunk(name: str) -> Any:
        full = getattr(modeling_pi05, name)

        def build(config: Any) -> Any:
            text = getattr(config, "text_config", config)
            text.vocab_size, text.pad_token_id = VOCABULARY, tokenizer.pad_token_id
            if vision := getattr(config, "vision_config", None):
                vision.update(SIGLIP)
            return full(config)

        return patch.object(modeling_pi05, name, build)

    with (
        shrunk("PaliGemmaForConditionalGenerationWithPiGemma"),
        shrunk("PiGemmaForCausalLM"),
        patch.object(modeling_pi05, "get_gemma_config", lambda _: modeling_pi05.GemmaConfig(**GEMMA)),
        patch.object(AutoTokenizer, "from_pretrained", return_value=tokenizer),
    ):
        yield


def make_config(frames: Tensor, states: Tensor, chunks: Tensor) -> PI05Config:
    side, horizon = frames.shape[1], chunks.shape[1]
    return PI05Config(
        device="cpu",
        input_features={
            CAMERA: PolicyFeature(FeatureType.VISUAL, (3, side, side)),
            STATE: PolicyFeature(FeatureType.STATE, (states.shape[1],)),
        },
        output_features={ACTION: PolicyFeature(FeatureType.ACTION, (chunks.shape[2],))},
        normalization_mapping={
            "VISUAL": NormalizationMode.IDENTITY,
            "STATE": NormalizationMode.MIN_MAX,
            "ACTION": NormalizationMode.MIN_MAX,
        },
        image_resolution=(side, side),
        chunk_size=horizon,
        n_action_steps=5,
        tokenizer_max_length=32,
    )


@torch.no_grad()
def initialise(model: Any, action_dim: int) -> None:
    # Neighbouring bins start out alike, as they would be after pretraining.
    table = model.paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight
    width = table.shape[1]
    angles = torch.linspace(0, 1, BINS)[:, None] * torch.logspace(0, 1.7, width // 2)
    table.normal_(0, 0.7 * width**-0.5)
    table[:BINS] = torch.cat([angles.sin(), angles.cos()], 1) * width**-0.5
    model.paligemma_with_expert.paligemma.lm_head.weight = table
    # Where a patch lies must count as much as what it shows.
    vision = model.paligemma_with_expert.paligemma.model.vision_tower.vision_model
    vision.embeddings.position_embedding.weight.normal_(0, 0.2)
    # The padding of the actions is never read.
    model.action_in_proj.weight.normal_(0, 0.3)[:, action_dim:] = 0
    for name, bias in model.named_parameters():
        if name.endswith("dense.bias"):
            bias.zero_()[2 * len(bias) // 3 :] = 1  # The gates start open.


def batch_loss(model: Any, data: Data, size: int) -> Tensor:
    device, action_dim = data.chunks.device, data.chunks.shape[2]
    rows = torch.randint(len(data.chunks), (size,), device=device)
    frames, tokens, present, chunks = (column[rows] for column in data)
    # Renderers differ a little, and no frame or state should be known by heart.
    images = frames.permute(0, 3, 1, 2) / 127.5 - 1
    images = images + 0.03 * torch.randn_like(images) + 0.02 * torch.randn(size, 3, 1, 1, device=device)
    jittered = (tokens + torch.randint_like(tokens, -1, 2)).clamp(0, BINS - 1)
    tokens = torch.where(tokens < BINS, jittered, tokens)

    padding = (0, model.config.max_action_dim - action_dim)
    actions, noise = F.pad(chunks, padding), F.pad(torch.randn_like(chunks), padding)
    # Beta(1.5, 1), as LeRobot draws it, with a tenth at pure noise, where every call begins.
    times = (torch.rand(size, device=device) / 0.9).clamp(1e-4, 1) ** (1 / 1.5)
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        losses = model([images], [present[:, 0]], tokens, present, actions, noise, times)
    return losses[..., :action_dim].mean()


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """So small a model is bound by kernel launches, which a CUDA Graph saves."""
    # LeRobot makes its masks from lists at each call, and a graph cannot copy from the host.
    make = torch.tensor
    constant = cache(lambda values, **options: make(values, **options))

    def tensor(values: Any, **options: Any) -> Tensor:
        return constant(tuple(values), **options) if isinstance(values, list) else make(values, **options)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with patch.object(torch, "tensor", tensor), torch.cuda.stream(stream):
        for _ in range(3):
            step()
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
    torch.cuda.synchronize()

    def replay(keep_alive: Any = constant) -> Tensor:
        graph.replay()
        return loss

    return replay


def train(model: Any, data: Data, size: int, seconds: float, capture: bool) -> None:
    def gradients() -> Tensor:
        model.zero_grad()
        loss = batch_loss(model, data, size)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss.detach()

    hidden = {p for name, p in model.named_parameters() if ".layers." in name and p.ndim == 2}
    hidden -= {p for name, p in model.named_parameters() if ".dense." in name}
    matrices, others = ([p for p in model.parameters() if (p in hidden) == kind] for kind in (True, False))
    optimizers = (
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0, fused=True),
    )
    started = time.monotonic()
    step, losses = captured(gradients) if capture else gradients, []
    while (done := (time.monotonic() - started) / seconds) < 1:
        loss = step()
        for optimizer, share in zip(optimizers, (1, 0.4), strict=True):
            rate = min(1, (len(losses) + 1) / 50, (1 - done) / 0.7)
            optimizer.param_groups[0]["lr"] = share * LEARNING_RATE * rate
            optimizer.step()
        losses.append(loss.item())
        if len(losses) % 100 == 0:
            print(f"{done:4.0%}  step {len(losses)}  loss {np.mean(losses[-100:]):.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demonstrations", type=Path)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--seconds", type=float, default=120, help="how long to train")
    parser.add_argument("--batch", type=int, default=384)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--eager", action="store_true", help="without a CUDA Graph, as a CPU needs")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    tasks = [dict(np.load(path)) for path in sorted(arguments.demonstrations.glob("*.npz"))]
    prompts = [str(task["prompt"]) for task in tasks for _ in task["states"]]
    frames, states, chunks = (
        torch.from_numpy(np.concatenate([task[key] for task in tasks]))
        for key in ("frames", "states", "chunks")
    )
    statistics = {
        STATE: {"min": states.amin(0) - 0.01, "max": states.amax(0) + 0.01},
        ACTION: {"min": -torch.ones(chunks.shape[2]), "max": torch.ones(chunks.shape[2])},
    }
    config, tokenizer = make_config(frames, states, chunks), make_tokenizer(sorted(set(prompts)))
    with small_lerobot(tokenizer):
        policy = modeling_pi05.PI05Policy(config)
        before, after = make_pi05_pre_post_processors(config, statistics)
    batch = before({STATE: states, ACTION: chunks, "task": prompts})
    present = batch["observation.language.attention_mask"]
    longest = int(present.sum(1).max())
    columns = frames, batch["observation.language.tokens"][:, :longest], present[:, :longest], batch[ACTION]
    data = Data(*(column.to(arguments.device) for column in columns))

    initialise(policy.model, chunks.shape[2])
    train(policy.model.to(arguments.device), data, arguments.batch, arguments.seconds, not arguments.eager)
    for part in (policy.to("cpu", torch.bfloat16), before, after):
        part.save_pretrained(arguments.checkpoint)
    tokenizer.save_pretrained(arguments.checkpoint / "tokenizer")


if __name__ == "__main__":
    main()
