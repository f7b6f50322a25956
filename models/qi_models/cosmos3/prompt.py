"""The text around a task. The model was trained on these very words."""

import json
from typing import Literal

from qi_models.cosmos3.clip import Clip

Format = Literal["text", "json"]
SPECIAL_TOKENS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>")
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<|im_end|><|vision_start|>"
"""Qwen's template for one turn, then the tokens that end a text and begin a clip."""
VIEWS = (
    "This video contains concatenated views from multiple camera perspectives. "
    "The top row is from the wrist-mounted camera. The bottom row contains two horizontally concatenated "
    "third-person perspective views of the scene from opposite sides, with the robot visible."
)


def write_prompt(task: str, clip: Clip, format: Format) -> str:
    """An empty task gets no description, and is the other branch of guidance."""
    return CHAT.format(task and (_as_json if format == "json" else _as_text)(task, clip))


def _as_text(task: str, clip: Clip) -> str:
    seconds, (height, width) = (1 + clip.horizon) // clip.fps, clip.padded
    return (
        f"{task.rstrip().removesuffix('.')}. {VIEWS} The video is {seconds:.1f} seconds long and is of "
        f"{clip.fps} FPS. This video is of {height}x{width} resolution."
    )


def _as_json(task: str, clip: Clip) -> str:
    seconds, task = (1 + clip.horizon) / clip.fps, task.strip()
    action = {
        "time": "0:00-{}:{:02}".format(*divmod(round(seconds), 60)),
        "description": task if task.endswith((".", "!", "?")) else f"{task}.",
    }
    return json.dumps(
        {
            "cinematography": {"framing": VIEWS},
            "actions": [action],
            "duration": f"{int(seconds)}s",
            "fps": float(clip.fps),
            "resolution": dict(zip("HW", clip.padded, strict=True)),
            "aspect_ratio": "4,3",
        }
    )
