"""Records LeRobot's FastWAM on tiny checkpoints: python scripts/record_fastwam.py OUTDIR

It needs `lerobot[fastwam]` 0.6.1, and no network. Nothing of Qi is imported.
"""

import string
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from fastwam_recordings import PARTS, VIDEO, redraw, thin_out, write_shapes
from lerobot.configs.types import FeatureType, NormalizationMode, PolicyFeature
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.fastwam import configuration_fastwam, modeling_fastwam
from lerobot.policies.fastwam.wan import components
from lerobot.policies.utils import prepare_observation_for_inference
from recordings import WEIGHTS, Case, array, draw_observation, draw_statistics, image, seeded, write_recording
from safetensors.torch import load_file
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

IMAGES, STATE = "observation.images.", "observation.state"
TEXT_WIDTH = 32
WORDS = (
    "A video recorded from a robot's point of view executing the following instruction: put red cup on plate"
)
WAN_VAE = {"z_dim": 48, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
TASKS = {
    "short": "put the red cup on the plate",
    "odd": " stack_the  blocks\nthen {wait} &amp; é ",
    "long": "put the cup on a plate " * 10,
    "full": "cup " * 114,
}
"""They need different numbers of keys, and the last leaves no padding."""
FRAMES = [
    [image(64, 64, 3)] * 3,
    [image(480, 640, 3), image(333, 187, 3), image(65, 63, 3)],
    [image(*size, 3, dtype="float32") for size in ((90, 160), (40, 31), (64, 32))],
    [image(24, 32, 3)] * 3,
]
SETUPS: dict[str, dict[str, Any]] = {
    "lerobot": {"cameras": ("wrist", "top"), "image_size": (64, 128), "toggle_action_dimensions": [-1]},
    "lerobot-custom": {
        "cameras": ("wrist", "top", "side"),
        "renames": {f"{IMAGES}front": f"{IMAGES}wrist"},
        "image_size": (96, 96),
        "action_dim": 6,
        "proprio_dim": 5,
        "action_horizon": 16,
        "n_action_steps": 4,
        "num_video_frames": 17,
        "num_inference_steps": 7,
        "sigma_shift": 2.5,
        "inference_seed": 7,
        "prompt_template": "put {task} from a video",
        "tokenizer_max_len": 120,
        "normalization_mapping": {
            "VISUAL": NormalizationMode.IDENTITY,
            "STATE": NormalizationMode.MIN_MAX,
            "ACTION": NormalizationMode.QUANTILES,
        },
    },
}


def save_parts(folder: Path) -> None:
    parts, random = folder / "checkpoint", seeded("latents")
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.printable.strip(), *(f"▁{w}" for w in WORDS.split())]
    tokenizer = T5Tokenizer([(piece, -1.0) for piece in dict.fromkeys(pieces)], extra_ids=0)
    tokenizer.save_pretrained(parts / "tokenizer")
    statistics = {"latents_mean": random.uniform(-0.5, 0.5, 48), "latents_std": random.uniform(0.2, 0.6, 48)}
    vae = AutoencoderKLWan(8, 12, **WAN_VAE, **{name: x.round(3).tolist() for name, x in statistics.items()})
    sizes = {"d_model": TEXT_WIDTH, "d_ff": 48, "d_kv": 8, "num_heads": 3, "num_layers": 2}
    text_encoder = UMT5EncoderModel(UMT5Config(vocab_size=len(tokenizer), **sizes))
    for name, model in (("vae", vae), ("text_encoder", text_encoder)):
        redraw(dict(reversed(model.state_dict().items())))  # Of two tied names, the first is saved.
        model.save_pretrained(parts / name)
    files = sorted(parts.glob("*/*.safetensors"))
    write_shapes(folder, {str(file.relative_to(parts)): load_file(file) for file in files})


@contextmanager
def local_parts(parts: Path) -> Iterator[dict[str, str]]:
    """Gives the settings that point LeRobot at them. Its VAE's place is fixed in code."""
    with patch.object(components, "WAN22_DIFFUSERS_MODEL_ID", str(parts)):
        yield {"text_encoder_model_id": str(parts), "tokenizer_model_id": str(parts / "tokenizer")}


def make_config(cameras: tuple[str, ...], renames: Any = None, **settings: Any) -> Any:
    shared = {"num_layers": 3, "num_heads": 2, "attn_head_dim": 32, "text_dim": TEXT_WIDTH, "freq_dim": 16}
    actions, (height, width) = settings.get("action_dim", 7), settings["image_size"]
    frame = PolicyFeature(FeatureType.VISUAL, (3, height, width // len(cameras)))
    state = PolicyFeature(FeatureType.STATE, (settings.get("proprio_dim", 8),))
    video = configuration_fastwam.default_video_dit_config(actions) | {"hidden_dim": 64, "ffn_dim": 96}
    action = configuration_fastwam.default_action_dit_config(actions) | {"hidden_dim": 48, "ffn_dim": 80}
    return configuration_fastwam.FastWAMConfig(
        device="cpu",
        torch_dtype="float32",
        base_model_id=None,
        video_dit_config=video | shared,
        action_dit_config=action | shared,
        input_features={IMAGES + name: frame for name in cameras} | {STATE: state},
        **settings,
    )


def record(folder: Path, parts: Path, setup: dict[str, Any]) -> None:
    checkpoint, config, renames = folder / "checkpoint", make_config(**setup), setup.get("renames", {})
    with local_parts(parts) as places:
        saved = modeling_fastwam.FastWAMPolicy(make_config(**setup, **places))
        redraw(saved.state_dict())
        saved.config = config
        saved.save_pretrained(checkpoint)
        policy = type(saved).from_pretrained(checkpoint, config=make_config(**setup, **places), strict=True)
    dims = {STATE: config.proprio_dim, "action": config.action_dim}
    statistics = {key: draw_statistics(key, dim) for key, dim in dims.items()}
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = renames
    before.save_pretrained(checkpoint)
    after.save_pretrained(checkpoint)
    before, after = make_pre_post_processors(config, pretrained_path=str(checkpoint))

    sources, cases = {target: source for source, target in renames.items()}, []
    keys = [sources.get(IMAGES + name, IMAGES + name) for name in setup["cameras"]]
    for (name, task), frames in zip(TASKS.items(), FRAMES, strict=True):
        outline = dict(zip(keys, frames, strict=False)) | {STATE: array("normal", config.proprio_dim)}
        observation = draw_observation(outline, name)
        batch = before(prepare_observation_for_inference(observation, torch.device("cpu"), task))
        actions = after(policy.predict_action_chunk(batch))[0]
        ids, mask = policy.model.tokenizer(config.prompt_template.format(task=task), return_mask=True)
        cases.append(Case(name, {}, outline | {"task": task}, ids[mask.bool()].tolist(), actions.numpy()))
    arguments = modeling_fastwam._batch_to_infer_kwargs(batch, config)
    video = policy.model.infer_joint(**arguments, num_video_frames=config.model_video_frames)["video"]
    np.save(folder / VIDEO, thin_out(np.stack(video)))
    write_shapes(folder, {WEIGHTS: load_file(checkpoint / WEIGHTS)})
    (checkpoint / WEIGHTS).unlink()
    write_recording(folder, f"LeRobot {version('lerobot')}", cases)


def main(out: Path) -> None:
    save_parts(out / PARTS)
    for name, setup in SETUPS.items():
        record(out / name, out / PARTS / "checkpoint", setup)
    for weights in list((out / PARTS).rglob("*.safetensors")):
        weights.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
