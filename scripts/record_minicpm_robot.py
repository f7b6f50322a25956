"""Records MiniCPM-RobotManip on tiny checkpoints: python scripts/record_minicpm_robot.py OUTDIR

It needs transformers 5.7 first on the path, `lerobot[groot]` 0.6.1, and no network. Nothing of Qi is
imported. The makers ship their model's class only with its weights, so `Model` joins those libraries' parts.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from lerobot.policies.groot.action_head.cross_attention_dit import DiT
from lerobot.policies.groot.groot_n1_7 import CategorySpecificMLP, MultiEmbodimentActionEncoder
from recordings import WEIGHTS, Case, array, draw_observation, image, redraw, write_recording
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

SOURCE = (
    "transformers 5.7.0 and LeRobot 0.6.1, joined as in OpenBMB/MiniCPM-Robot 630eefd256ff "
    "and mingti-org/phyai df261829af8b"
)
HORIZON, WIDTH, SIDE = 6, 80, 448
MARKS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    **{f"{name}_start_token": f"<{name}>" for name in ("image", "slice", "image_id")},
    **{f"{name}_end_token": f"</{name}>" for name in ("image", "slice", "image_id")},
}
SPECIAL = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", *MARKS.values()]
CHAT = r"""{%- set enable_thinking = false -%}
{%- set parts = messages[0].content | map(attribute='text', default='<|image_pad|>') -%}
{{- '<|im_start|>user\n' + parts | join('\n') | trim + '<|im_end|>\n<|im_start|>assistant\n' -}}
{{- '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' -}}
"""
"""What MiniCPM-V 4.6's template makes of one turn."""
LIBERO = (
    "The robot is LIBERO Franka, a simulated single-arm Franka manipulator. Its action control method is "
    "absolute single-arm end-effector pose in the unified 80D layout with gripper closed command, and its "
    "action FPS is 20 Hz. Task: "
)
ROBOTWIN = (
    "The robot is RoboTwin2 ALOHA-AgileX, a simulated dual-arm ALOHA-style manipulator. Its action control "
    "method is absolute dual-arm end-effector pose in the unified 80D layout with gripper closed commands, "
    "and its action FPS is 15 Hz. Task: "
)
ROBOTS: dict[str, tuple[list[str], list[int], int, str]] = {
    "libero_pose": (
        ["observation/image", "observation/wrist_image", "observation/state"],
        [*range(7, 17)],
        0,
        LIBERO,
    ),
    "robotwin_pose": (
        ["head_camera", "left_camera", "right_camera", "state"],
        [*range(7, 17), *range(24, 34)],
        4,
        ROBOTWIN,
    ),
    "unified_80d": (["image", "state"], [*range(WIDTH)], 0, ""),
}
"""The keys of the cameras and the state, the channels, the embodiment, and what comes before a task."""
CASES: dict[str, tuple[dict[str, Any], list[dict[str, Any]], str]] = {
    "libero": (
        {"preset": "libero_pose"},
        [image(256, 256, 3), image(480, 640, 3)],
        "put the cup on the plate",
    ),
    "introduced": ({"preset": "libero_pose"}, [image(448, 448, 3), image(31, 40, 3)], f"{LIBERO}wait \n"),
    "robotwin": ({"preset": "robotwin_pose"}, [image(240, 320, 3)] * 3, "Tasse é 杯 42"),
    "float": (
        {"preset": "unified_80d", "embodiment": "2", "steps": 3},
        [image(90, 1000, 3, dtype="float32")],
        " up",
    ),
    "empty": ({"preset": "unified_80d", "embodiment": "2", "steps": 3}, [image(333, 187, 3)], ""),
}
TINY_BACKBONE = {
    "vision_config": {
        **{"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 2},
        **{"patch_size": 28, "image_size": 28 * 10},
    },
    "text_config": {
        **{"model_type": "qwen3_5_text", "vocab_size": 420, "hidden_size": 48, "intermediate_size": 80},
        **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    },
    "insert_layer_id": 1,
    "image_token_id": SPECIAL.index(MARKS["image_token"]),
}
TINY_HEAD = {"layers": 3, "heads": 2, "hidden": 56, "leading": 5, "positions": 9, "embodiments": 5}


class Head(torch.nn.Module):
    def __init__(
        self,
        source: int,
        layers: int,
        heads: int,
        hidden: int,
        leading: int,
        positions: int,
        embodiments: int,
    ) -> None:
        super().__init__()
        width, plain = 64 * heads, {"positional_embeddings": None, "interleave_self_attention": True}
        self.model = DiT(heads, 64, hidden, layers, cross_attention_dim=source, **plain)
        self.action_encoder = MultiEmbodimentActionEncoder(2 * WIDTH, width, embodiments)
        self.action_decoder = CategorySpecificMLP(embodiments, hidden, hidden, WIDTH)
        self.future_tokens = torch.nn.Embedding(leading, width)
        self.position_embedding = torch.nn.Embedding(positions, width)

    def forward(self, tokens: Any, state: Any, noise: Any, embodiment: Any, steps: int) -> Any:
        clean = torch.zeros_like(noise)
        for left in range(steps, 0, -1):
            time = left / steps
            bucket = torch.tensor([min(int(time * 1000), 999)])
            rows = torch.cat([time * noise + (1 - time) * clean, state.expand_as(noise)], 2)
            rows = self.action_encoder(rows, bucket, embodiment) + self.position_embedding.weight[:HORIZON]
            rows = self.model(torch.cat([self.future_tokens.weight[None], rows], 1), tokens, bucket)
            clean = self.action_decoder(rows, embodiment)[:, -HORIZON:]
        return clean


class Model(torch.nn.Module):
    def __init__(self, backbone: dict[str, Any], head: dict[str, int]) -> None:
        super().__init__()
        config = transformers.MiniCPMV4_6Config(**backbone)
        self.vlm = transformers.MiniCPMV4_6ForConditionalGeneration(config)
        self.action_head = Head(config.text_config.hidden_size, **head)

    def saved(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.state_dict().items() if "lm_head" not in name}


def make_processor(numbers_views: bool) -> Any:
    bpe, size = ByteLevelBPETokenizer(), TINY_BACKBONE["text_config"]["vocab_size"]
    bpe.train_from_iterator([LIBERO, ROBOTWIN] * 2, size, special_tokens=SPECIAL, show_progress=False)
    return transformers.MiniCPMV4_6Processor(
        transformers.MiniCPMV4_6ImageProcessor(patch_size=28, use_image_id=numbers_views),
        transformers.MiniCPMV4_6VideoProcessor(),
        transformers.PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, extra_special_tokens=MARKS),
        CHAT,
    )


def save(folder: Path, model: Model, processor: Any) -> None:
    folder.mkdir(parents=True)
    save_file(model.saved(), folder / WEIGHTS)
    config = {"model_type": "minicpm_vla", "action_horizon": HORIZON, "num_inference_timesteps": 4}
    config["vlm_config"] = model.vlm.config.to_diff_dict()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    processor.image_processor.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(processor.tokenizer.backend_tokenizer.to_str() + "\n")
    (folder / "chat_template.jinja").write_text(CHAT)


def read_chat(processor: Any, frames: list[Any], text: str) -> Any:
    pictures = (PIL.Image.fromarray(frame).resize((SIDE, SIDE)) for frame in frames)
    parts = [{"type": "image", "image": np.array(picture)} for picture in pictures]
    return processor.apply_chat_template(
        [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}],
        tokenize=True,
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": False},
    )


def run_case(model: Model, processor: Any, name: str) -> Case:
    settings, images, prompt = CASES[name]
    keys, channels, embodiment, introduction = ROBOTS[settings["preset"]]
    outline = dict(zip(keys, [*images, array("normal", len(channels))], strict=True))
    outline |= {"prompt": prompt, "noise": array("normal", HORIZON, WIDTH)}
    observation, state = draw_observation(outline, name), torch.zeros(WIDTH)
    *frames, values = (observation[key] for key in keys)
    frames = [frame if frame.dtype == np.uint8 else (255 * frame).astype(np.uint8) for frame in frames]
    state[channels] = torch.from_numpy(values)

    chat = read_chat(processor, frames, introduction + prompt.removeprefix(introduction))
    tokens = model.vlm(**chat, output_hidden_states=True).hidden_states[-1]
    noise, number = torch.from_numpy(observation["noise"])[None], int(settings.get("embodiment", embodiment))
    actions = model.action_head(tokens, state, noise, torch.tensor([number]), settings.get("steps", 4))
    return Case(
        name, settings, outline, chat["input_ids"][0].tolist(), actions[0, :, channels].double().numpy()
    )


@torch.no_grad()
def main(out: Path) -> None:
    assert transformers.__version__ == "5.7.0"
    model = Model(TINY_BACKBONE, TINY_HEAD).eval()
    redraw(model)
    for ending, names in (("", list(CASES)), ("-unnumbered", ["libero"])):
        folder, processor = out / f"transformers-minicpm_robot{ending}", make_processor(not ending)
        save(folder / "checkpoint", model, processor)
        write_recording(folder, SOURCE, [run_case(model, processor, name) for name in names])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
