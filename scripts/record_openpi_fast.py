"""Records openpi's pi0-FAST on a tiny Orbax checkpoint: python scripts/record_openpi_fast.py OUT COMMIT FAST

Run it in openpi's own environment. FAST is a Python file with FAST's `UniversalActionProcessor`, such as
LeRobot's molmoact2_hf_model/action_tokenizer.py without its relative import. It needs no network, and
nothing of Qi is imported.

Random weights write no chunk, so the model is fed the tokens that openpi's training would make of one.
"""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import ml_collections
import numpy as np
from openpi.models import gemma_fast, model, siglip, tokenizer
from openpi.policies.policy_config import create_trained_policy
from openpi.shared import download
from openpi.training import config as training
from record_openpi import OUTLINES, save_statistics
from record_openpi_jax import HEAD_DIM, RESTORE, VISION, outline, save_checkpoint
from recordings import (
    FAST_PARTS,
    FAST_VOCABULARY,
    FORCED,
    GEMMA_SIZES,
    Case,
    draw_chunk,
    draw_observation,
    write_recording,
)
from safetensors.numpy import save_file
from transformers import PreTrainedTokenizerFast

CONFIGS = ("pi0_fast_libero", "pi0_fast_droid", "pi0_fast_full_droid_finetune")
STOCK_CONFIG = gemma_fast.get_config
LOGIT_STEPS = 6


def tiny_config(name: str) -> Any:
    sizes = GEMMA_SIZES["gemma_2b"] | {"head_dim": HEAD_DIM, "vocab_size": FAST_VOCABULARY, "depth": 2}
    return ml_collections.ConfigDict(dict(STOCK_CONFIG(name)) | sizes)


def record(checkpoint: Path, config: Any, forced: dict[str, Any]) -> Case:
    robot = next(name for name in OUTLINES if name in config.name)
    observation, logits = draw_observation(OUTLINES[robot], config.name), []
    chunk = 0.6 * draw_chunk(config.name, config.model.action_horizon, config.model.action_dim)
    tokens, _, is_answer, _ = tokenizer.FASTTokenizer().tokenize("", np.zeros(1), chunk)
    answer = tokens[is_answer.astype(bool)].astype(int)

    def choose(scores: Any, axis: int) -> Any:
        logits.append(np.asarray(scores[0, 0]))
        return jnp.full((1, 1), answer[len(logits) - 1])

    policy = create_trained_policy(config, checkpoint)
    with jax.disable_jit(), patch.object(jnp, "argmax", choose):
        actions = policy.infer(observation)["actions"]
    # A failure to decode gives zeros, which would be recorded as actions.
    assert tokenizer.FASTTokenizer().extract_actions(answer, *chunk.shape).any()
    forced[f"{config.name}.tokens"] = answer[:-1]  # Without <eos>.
    forced[f"{config.name}.logits"] = np.stack(logits)[:LOGIT_STEPS, ::10].copy()
    inputs = policy._input_transform(observation)
    prompt = inputs["tokenized_prompt"][inputs["tokenized_prompt_mask"]].tolist()
    return Case(config.name, {"preset": config.name}, OUTLINES[robot], prompt, actions)


def main(out: Path, commit: str, source: str) -> None:
    folder, stock = out / "openpi-jax-pi0_fast", [training.get_config(name) for name in CONFIGS]
    folder.mkdir(parents=True)
    full_size = {"/".join(path): array.shape for path, array in outline(stock[0]).items()}
    (folder / "full_size.json").write_text(json.dumps(full_size, indent=0).replace(",\n", ", ") + "\n")
    configs, forced = [replace(config, model=replace(config.model, dtype="float32")) for config in stock], {}
    parts = FAST_PARTS / "action_tokenizer"
    bpe = PreTrainedTokenizerFast(tokenizer_file=str(parts / "tokenizer.json"))
    saved = json.loads((parts / "processor_config.json").read_text())
    fast = runpy.run_path(source)["UniversalActionProcessor"](
        bpe, saved["scale"], min_token=saved["min_token"]
    )
    text = FAST_PARTS / "tokenizer/tokenizer.model"
    with (
        patch.object(
            download, "maybe_download", lambda url, **_: text if url.endswith(".model") else Path(url)
        ),
        patch.object(tokenizer.AutoProcessor, "from_pretrained", return_value=fast),
        patch.object(gemma_fast, "get_config", tiny_config),
        patch.object(siglip, "decode_variant", lambda _: VISION),
        patch.object(
            model, "restore_params", lambda path, **rest: RESTORE(path, **rest | {"dtype": "float32"})
        ),
    ):
        save_checkpoint(folder / "checkpoint", configs[0], as_trained=False)
        save_statistics(folder / "checkpoint", configs[1], ["droid"])
        cases = [record(folder / "checkpoint", config, forced) for config in configs]
    save_file(forced, folder / FORCED)
    write_recording(folder, f"openpi {commit}", cases)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
