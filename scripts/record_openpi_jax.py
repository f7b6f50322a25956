"""Records openpi's JAX policies on tiny Orbax checkpoints.

    python scripts/record_openpi_jax.py OUTDIR OPENPI COMMIT

Run it in openpi's own environment. OPENPI is its checkout, for the converter. It needs no network, and
nothing of Qi is imported. These weights are kept whole, so they take few values and compress well.
"""

import json
import runpy
import sys
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, traverse_util
from openpi.models import gemma, model, siglip
from openpi.training import config as training
from openpi.training import sharding
from record_openpi import ASSETS, record, save_statistics, tiny_openpi
from recordings import GEMMA_SIZES, VOCABULARY, record_reference, seeded, write_recording

DEVICES = 2
VISION = {"width": 32, "depth": 2, "mlp_dim": 48, "num_heads": 16, "patch_size": (14, 14)}
HEAD_DIM = 8
"""The converter needs the language model's heads to add up to its width."""
CONFIGS = {"openpi-jax-pi05": "pi05_droid", "openpi-jax-pi0-lora": "pi0_libero_low_mem_finetune"}
STOCK_CONFIG, RESTORE = gemma.get_config, model.restore_params


def outline(config: Any) -> dict[tuple[str, ...], Any]:
    state = nnx.state(nnx.eval_shape(config.model.create, jax.random.key(0)))
    return traverse_util.flatten_dict(state.to_pure_dict())


def draw(path: tuple[str, ...], shape: tuple[int, ...]) -> Any:
    """Steps that are powers of two are exact in bf16."""
    name = "/".join(path)
    step = 1 / 32 if "lora" in name or "img/embedding" in name else 1 / 8
    if name.endswith(("q_einsum_1/w", "kv_einsum_1/w")):  # Sharp attention lets pi0's one state token count.
        step = 1 / 2
    values = seeded(name).randint(-1, 2, shape) * step + ("img" in path and path[-1] == "scale")
    # A LoRA fine-tune stores the language weights that it froze in bf16.
    return jnp.asarray(values, jnp.bfloat16 if "mlp" in path and "lora" not in name else jnp.float32)


def save_checkpoint(folder: Path, config: Any, as_trained: bool) -> None:
    """As training writes it, with `value` leaves, sharded; or else a plain tree, as the released are."""
    leaf = ("value",) if as_trained else ()
    params = traverse_util.unflatten_dict(
        {path + leaf: draw(path, array.shape) for path, array in outline(config).items()}
    )
    if as_trained:
        mesh = sharding.make_mesh(DEVICES)
        params = jax.device_put(params, sharding.fsdp_sharding(params, mesh, min_size_mbytes=0))
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.resolve() / "params", {"params": params})
    save_statistics(folder, config, [asset for asset in ASSETS if asset.rpartition("/")[2] in config.name])


def converted_checksums(folder: Path, config: Any, openpi: Path) -> dict[str, int]:
    """Of the two language networks and the image encoder, as openpi's converter lays them out."""
    converter = runpy.run_path(str(openpi / "examples/convert_jax_model_to_pytorch.py"))
    params = converter["slice_initial_orbax_checkpoint"](str(folder), "float32")["paligemma_params"]
    text = gemma.get_config("gemma_2b")
    sizes = SimpleNamespace(
        vision_config=SimpleNamespace(hidden_size=VISION["width"], num_hidden_layers=VISION["depth"]),
        text_config=SimpleNamespace(
            hidden_size=text.width, num_hidden_layers=text.depth, num_attention_heads=8, head_dim=HEAD_DIM
        ),
    )
    tensors, expert = converter["slice_paligemma_state_dict"](params, sizes)
    tensors |= converter["slice_gemma_state_dict"](
        expert, gemma.get_config("gemma_300m"), num_expert=1, checkpoint_dir=config.name, pi05=True
    )
    return {name: zlib.crc32(np.ascontiguousarray(tensors[name])) for name in sorted(tensors)}


def tiny_config(name: str) -> Any:
    return replace(STOCK_CONFIG(name), **GEMMA_SIZES[name.removesuffix("_lora")] | {"head_dim": HEAD_DIM})


def main(out: Path, openpi: Path, commit: str) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES)
    for name, config_name in CONFIGS.items():
        folder, config = out / name, training.get_config(config_name)
        folder.mkdir(parents=True)
        full_size = {"/".join(path): array.shape for path, array in outline(config).items()}
        (folder / "full_size.json").write_text(json.dumps(full_size, indent=0).replace(",\n", ", ") + "\n")
        config = replace(config, model=replace(config.model, dtype="float32"))
        with (
            tiny_openpi(),
            patch.object(gemma, "get_config", tiny_config),
            patch.object(gemma, "PALIGEMMA_VOCAB_SIZE", VOCABULARY),
            patch.object(siglip, "decode_variant", lambda _: VISION),
            # Serving would otherwise cast to bf16.
            patch.object(
                model, "restore_params", lambda path, **rest: RESTORE(path, **rest | {"dtype": "float32"})
            ),
        ):
            save_checkpoint(folder / "checkpoint", config, as_trained="lora" in name)
            write_recording(
                folder, f"openpi {commit}, Orbax {ocp.__version__}", [record(folder / "checkpoint", config)]
            )
            if "lora" not in name:  # The converter drops adapters.
                record_reference("openpi", folder, "--config", config_name)
                checksums = converted_checksums(folder / "checkpoint", config, openpi)
                (folder / "converted.json").write_text(json.dumps(checksums, indent=0) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
