"""Records LeRobot's pi0-FAST on a tiny checkpoint: python scripts/record_pi0_fast.py OUTDIR

It needs `lerobot[pi]` 0.6.1, and no network. Nothing of Qi is imported. FAST's own code is remote, so the
copy that LeRobot ships for MolmoAct2 stands in for it.

Random weights write no chunk. So one projection is fitted, until the model answers each case with the tokens
that LeRobot's training would make of a chunk of its own.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lerobot.policies.factory import make_policy_config
from lerobot.policies.molmoact2.molmoact2_hf_model.action_tokenizer import UniversalActionProcessor
from lerobot.policies.pi0_fast import modeling_pi0_fast as modeling
from lerobot.processor import ActionTokenizerProcessorStep
from lerobot_recordings import CAMERAS, IMAGES, STATE, features, inside, open_saved, save_policy
from recordings import (
    FAST_PARTS,
    FAST_VOCABULARY,
    FITTED,
    FORCED,
    GEMMA_SIZES,
    Case,
    array,
    draw_chunk,
    lerobot_outlines,
    run_case,
    shrink,
    write_recording,
)
from safetensors.torch import save_file
from transformers import AutoProcessor, AutoTokenizer

ROWS, JOINTS = 6, ["shoulder.pos", "gripper.pos", "wrist.pos"]
FITTED_WEIGHT = "model.paligemma_with_expert.paligemma.model.language_model.layers.2.mlp.down_proj"
KEYS = [IMAGES + name for name in CAMERAS]
OUTLINES = {
    name: lerobot_outlines(KEYS)[name] | {STATE: array("normal", 5)} for name in ("square", "missing-camera")
}
"""With more, the fit would magnify rounding."""


@contextmanager
def stand_ins() -> Iterator[None]:
    text = partial(AutoTokenizer.from_pretrained, FAST_PARTS / "tokenizer")
    fast = UniversalActionProcessor.from_pretrained(FAST_PARTS / "action_tokenizer")
    name = "PaliGemmaForConditionalGenerationWithPiGemma"
    with (
        patch.object(modeling, name, shrink(getattr(modeling, name), FAST_VOCABULARY)),
        patch.object(modeling, "get_gemma_config", lambda name: modeling.GemmaConfig(**GEMMA_SIZES[name])),
        patch.object(AutoTokenizer, "from_pretrained", lambda _, **given: text(**given)),
        patch.object(AutoProcessor, "from_pretrained", return_value=fast),
    ):
        yield


@contextmanager
def forcing(tokens: list[int]) -> Iterator[list[torch.Tensor]]:
    """Gives each step's logits."""
    logits: list[torch.Tensor] = []

    def choose(scores: torch.Tensor, **_: Any) -> torch.Tensor:
        logits.append(scores[0])
        return torch.tensor([[tokens[len(logits) - 1]]])

    with patch.object(torch, "argmax", choose):
        yield logits


def run(stack: Any, name: str) -> Case:
    return run_case(
        stack, name, OUTLINES[name], optional_cameras=[key for key in KEYS if key not in OUTLINES[name]]
    )


def fit(stack: Any, answers: dict[str, list[int]]) -> torch.Tensor:
    """Makes the last layer's output point at the next token's row of the head."""
    paligemma = stack.module.model.paligemma_with_expert.paligemma
    down = stack.module.get_submodule(FITTED_WEIGHT)
    norm, inputs, outputs = paligemma.model.language_model.norm, [], []
    with (
        down.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0, -1])),
        norm.register_forward_pre_hook(lambda _, given: outputs.append(given[0][0, -1])),
    ):
        for name, tokens in answers.items():
            with forcing(tokens):
                run(stack, name)
    rows = paligemma.lm_head.weight[[token for tokens in answers.values() for token in tokens]]
    missing = 16 * rows / (1 + norm.weight) - torch.stack(outputs)
    return (
        (down.weight + (torch.stack(inputs).double().pinverse() @ missing.double()).T.float())
        .detach()
        .contiguous()
    )


def main(out: Path) -> None:
    folder = out / "lerobot-pi0_fast"
    with inside(folder), stand_ins():
        settings = {"chunk_size": ROWS, "n_action_steps": ROWS, "max_decoding_steps": 24}
        settings |= {"use_relative_actions": True, "action_feature_names": JOINTS}
        policy = save_policy(make_policy_config("pi0_fast", **features(CAMERAS, 5, len(JOINTS)), **settings))
        encoder, answers = ActionTokenizerProcessorStep(action_tokenizer_name="fast"), {}
        for name in OUTLINES:
            tokens, mask = encoder._tokenize_action(torch.tensor(draw_chunk(name, ROWS, len(JOINTS)))[None])
            answers[name] = tokens[mask].tolist()[1:-1]  # Without <bos> and <eos>.
        weight = fit(open_saved(), answers)
        policy.get_submodule(FITTED_WEIGHT).weight.data = weight
        policy.save_pretrained(".")
        save_file({f"{FITTED_WEIGHT}.weight": weight}, folder / FITTED)

        stack, forced = open_saved(), {}
        cases = [run(stack, name) for name in OUTLINES]
        for case, tokens in zip(cases, answers.values(), strict=True):
            with forcing(tokens) as logits:
                assert (run(stack, case.name).actions == case.actions).all()
            forced |= {
                f"{case.name}.tokens": torch.tensor(tokens),
                f"{case.name}.logits": torch.stack(logits)[:, ::10].contiguous(),
            }
    save_file(forced, folder / FORCED)
    write_recording(folder, stack.name, cases)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
