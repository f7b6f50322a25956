"""Records NVIDIA's DROID server on a tiny Cosmos3: python scripts/record_cosmos3.py CHECKOUT OUTDIR COMMIT

CHECKOUT is NVIDIA/cosmos-framework at COMMIT, with the packages that its imports need. Its code makes the
picture and the prompt, packs the sequence, guides and samples. Its network and VAE need a GPU, so those of
diffusers 0.39, for which NVIDIA converts its checkpoints, stand in. Nothing of Qi is imported.
"""

import json
import os
import sys
import threading
import zlib
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from diffusers import AutoencoderKLWan, Cosmos3OmniTransformer
from fastwam_recordings import VIDEO, thin_out
from recordings import Case, array, draw_observation, image, redraw, seeded, write_recording
from safetensors.numpy import save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

NAME, VOCABULARY, ACTION_WIDTH = "nvidia-cosmos3", 600, 12
POLICY = {"action_chunk_size": 4, "conditioning_fps": 3.0, "domain_name": "droid_lerobot"}
"""A short clip, which is quick to check. One more call is recorded with the released one."""
MARGIN, BASE_FPS = 14000, 20
SPECIAL = ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
"""What Qwen3-VL's template makes of plain turns."""
CAMERAS = [f"observation/{name}_left" for name in ("wrist_image", "exterior_image_1", "exterior_image_2")]
DROID_FRAMES = [(360, 640)] * 3
OTHERWISE = {"prompt_format": "json", "steps": 5, "shift": 2.5, "guidance": 1.5}
CASES: dict[str, tuple[list[tuple[int, int]], str, dict[str, Any]]] = {
    "droid": (DROID_FRAMES, "put the red cup on the plate", {}),
    "other-sizes": ([(225, 224), (480, 640), (33, 47)], " Stack {the} blocks,\nthen wait. é ", {}),
    "json": ([(720, 1280)] * 3, ' Tasse "é" 杯 42\n', OTHERWISE),
    "unguided": (DROID_FRAMES, "", {"guidance": 1.0, "steps": 2}),
}


def framework(module: str) -> Any:
    return import_module(f"cosmos_framework.{module}")


def make_tokenizer() -> Any:
    """Of Qwen's kind. It learns NVIDIA's sentences, so that a prompt fits in as many tokens as a real one."""
    sentences = [
        framework("scripts.action_policy_server_robolab")._CONCAT_VIEW_DESCRIPTION,
        framework("data.generator.action.utils.viewpoint_utils").DEFAULT_VIEWPOINT_TEMPLATES["concat_view"],
        "user assistant The video is seconds long and is of FPS. This video is of resolution.",
        json.dumps({"cinematography": {"framing": ""}, "actions": [{"time": "", "description": ""}]}),
        json.dumps(dict.fromkeys(("duration", "fps", "resolution", "aspect_ratio"), "")),
    ]
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(sentences, VOCABULARY, 1, special_tokens=SPECIAL, show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, eos_token=SPECIAL[1], chat_template=CHAT)


def save_checkpoint(folder: Path) -> tuple[Any, Any, Any]:
    tokenizer, random = make_tokenizer(), seeded("latents")
    transformer = Cosmos3OmniTransformer(
        **{"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "vocab_size": len(tokenizer)},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
        **{"rope_theta": 3e4, "rope_scaling": {"mrope_section": [5, 2, 1]}, "timestep_scale": 0.002},
        **{"action_gen": True, "action_dim": ACTION_WIDTH, "num_embodiment_domains": 10},
        **{"base_fps": BASE_FPS, "unified_3d_mrope_temporal_modality_margin": MARGIN},
    )
    vae = AutoencoderKLWan(
        **{"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1, "z_dim": 48, "is_residual": True},
        **{"patch_size": 2, "in_channels": 12, "out_channels": 12},
        latents_mean=random.uniform(-0.5, 0.5, 48).round(2).tolist(),
        latents_std=random.uniform(0.3, 1, 48).round(2).tolist(),
    )
    for name, part in (("transformer", transformer), ("vae", vae)):
        redraw(part)
        part.save_pretrained(folder / name)
    (folder / "text_tokenizer").mkdir()
    tokenizer.backend_tokenizer.save(str(folder / "text_tokenizer/tokenizer.json"), pretty=False)
    for name, content in (("config", {"model_type": "cosmos3_omni"}), ("checkpoint", {"policy": POLICY})):
        (folder / f"{name}.json").write_text(json.dumps(content) + "\n")
    return transformer.eval(), vae.eval(), tokenizer


def make_model(transformer: Any, vae: Any, tokenizer: Any) -> Any:
    """NVIDIA's, but for its constructor, `denoise` and its VAE."""
    omni, configs = (
        framework("model.generator.omni_mot_model"),
        framework("configs.base.defaults.model_config"),
    )
    mean, std = (torch.tensor(vae.config[f"latents_{name}"]).view(-1, 1, 1, 1) for name in ("mean", "std"))
    model = omni.OmniMoTModel.__new__(omni.OmniMoTModel)
    torch.nn.Module.__init__(model)
    positions = configs.DiffusionExpertConfig(
        enable_fps_modulation=True, base_fps=BASE_FPS, unified_3d_mrope_temporal_modality_margin=MARGIN
    )
    model.config = configs.OmniMoTModelConfig(
        precision="float32", action_gen=True, max_action_dim=ACTION_WIDTH, diffusion_expert_config=positions
    )
    model.set_precision()
    model.set_up_data_key()
    model.vlm_config = model.config.vlm_config
    model.parallel_dims = model.tokenizer_lidar_gen = model.tokenizer_sound_gen = None
    model.vlm_tokenizer, special = omni.add_special_tokens(tokenizer)
    model.llm_special_tokens = special | {"eos_token_id": tokenizer.eos_token_id}
    model.sampler = omni.UniPCSampler(tensor_kwargs=model.tensor_kwargs)
    model.tokenizer_vision_gen = SimpleNamespace(
        **{"is_causal": True, "spatial_compression_factor": 16, "temporal_compression_factor": 4},
        get_latent_num_frames=lambda frames: 1 + (frames - 1) // 4,
        get_pixel_num_frames=lambda latents: 1 + (latents - 1) * 4,
        encode=lambda video: (vae.encode(video).latent_dist.mode() - mean) / std,
        decode=lambda latents: vae.decode(latents * std + mean).sample,
    )

    def denoise(data_batch_packed: Any, **_: Any) -> dict[str, Any]:
        packed, parts = data_batch_packed, {}
        for kind in ("vision", "action"):
            names = ("tokens", "token_shapes", "sequence_indexes", "mse_loss_indexes", "noisy_frame_indexes")
            parts |= {f"{kind}_{n}": getattr(getattr(packed, kind), n) for n in (*names, "timesteps")}
        model.texts.append(packed.text_ids.tolist())
        vision, _sound, action = transformer(
            *(packed.text_ids, packed.text_indexes, packed.position_ids),
            *(packed.split_lens[0], packed.sequence_length),
            action_domain_ids=packed.action.domain_id,
            **parts,
        )
        return {"preds_vision": vision, "preds_action": action}

    model.denoise, model._can_reuse_inference_text_kv = denoise, lambda *_, **__: False
    return model


def noise_as_in_qi(noise: Any) -> Any:
    """Stands in for the server's draws, which come from a seed."""

    def draw(shape: tuple[int, ...], *_: Any) -> torch.Tensor:
        drawn = torch.ones(shape)  # What is left so must be masked.
        if len(shape) == 2:
            drawn[1:, : noise.shape[1]] = torch.from_numpy(noise)
        else:
            future = drawn[0, :, 1:].movedim(0, -1)
            normals = np.random.RandomState(0).standard_normal(2 * future.numel())
            run = normals[zlib.crc32(noise.tobytes()) % future.numel() :][: future.numel()]
            future.copy_(torch.from_numpy(run).view(future.shape))
        return drawn

    return draw


def run_case(model: Any, name: str, policy: dict[str, Any], video: bool = False) -> tuple[Case, Any]:
    server, (frames, task, settings) = framework("scripts.action_policy_server_robolab"), CASES[name]
    names = {"steps": "num_steps", "shift": "shift", "guidance": "guidance"}
    flags = {flag: settings[setting] for setting, flag in names.items() if setting in settings}
    args = server.RobolabServerArgs(
        **policy, **flags, format_prompt_as_json="prompt_format" in settings, decode_video=video
    )
    service = server.RobolabPolicyService.__new__(server.RobolabPolicyService)
    service.model, service._lock, service._rng = model, threading.Lock(), np.random.default_rng()
    service._transform, _ = service._build_transform(None, args)
    service.cfg = server.RobolabPolicyConfig(
        **{field: getattr(args, field) for field in server.RobolabPolicyConfig.__dataclass_fields__}
    )
    outline = {key: image(*size, 3) for key, size in zip(CAMERAS, frames, strict=True)} | {
        "observation/joint_position": array("normal", 7),
        "observation/gripper_position": array("normal", 1),
        "prompt": task,
        "noise": array("normal", args.action_chunk_size, args.action_dim),
    }
    observation, model.texts = draw_observation(outline, name), []
    with (
        patch.object(framework("utils.misc"), "arch_invariant_rand", noise_as_in_qi(observation["noise"])),
        patch.object(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
    ):
        reply = service.infer(observation)
    return Case(name, settings, outline, model.texts[0], reply["action"].astype(float)), reply.get("video")


def main(checkout: str, out: str, commit: str) -> None:
    sys.path.insert(0, checkout)
    os.environ.update(COSMOS_DEVICE="cpu", COSMOS_TRAINING="0")
    folder = Path(out, NAME)
    (folder / "checkpoint").mkdir(parents=True)
    model = make_model(*save_checkpoint(folder / "checkpoint"))
    cases, videos = zip(*(run_case(model, name, POLICY, name == "droid") for name in CASES), strict=True)
    write_recording(folder, f"NVIDIA/cosmos-framework {commit}, diffusers {version('diffusers')}", cases)
    np.save(folder / VIDEO, thin_out(videos[0]))
    save_file({"droid": run_case(model, "droid", {})[0].actions}, folder / "released.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
