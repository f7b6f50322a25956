"""What the scripts that record LeRobot's SmolVLA, GR00T and pi0-FAST share.

They run inside the checkpoint's folder, so that it can name its side parts by relative paths.
"""

from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from make_tokenizer import CORPUS
from recordings import draw_statistics, redraw, reference_script
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

IMAGES, STATE = "observation.images.", "observation.state"
CAMERAS = ("wrist", "top", "side")
"""Not in alphabetical order, so that sorting them shows."""
BYTE_TOKENS = 288


@contextmanager
def inside(recording: Path) -> Iterator[None]:
    (recording / "checkpoint").mkdir(parents=True)
    with chdir(recording / "checkpoint"):
        yield
    for path in recording.glob("checkpoint/*/tokenizer.json"):
        path.write_text("".join(line.strip() for line in path.read_text().splitlines()) + "\n")


def byte_tokenizer(special: Sequence[str], **settings: Any) -> Any:
    """A small one of SmolVLM's and Qwen's kind."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(CORPUS, BYTE_TOKENS, special_tokens=list(special), show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=bpe._tokenizer, pad_token=special[0], **settings)


def features(cameras: Sequence[str], state_dim: int, action_dim: int) -> dict[str, Any]:
    inputs = {IMAGES + name: PolicyFeature(FeatureType.VISUAL, (3, 480, 640)) for name in cameras}
    return {
        "device": "cpu",
        "input_features": inputs | {STATE: PolicyFeature(FeatureType.STATE, (state_dim,))},
        "output_features": {"action": PolicyFeature(FeatureType.ACTION, (action_dim,))},
    }


def statistics_for(config: Any) -> dict[str, Any]:
    dims = {STATE: config.robot_state_feature.shape[0], "action": config.action_feature.shape[0]}
    return {key: draw_statistics(key, dim) for key, dim in dims.items()}


def save_policy(config: Any, renames: dict[str, str] | None = None, **given: Any) -> Any:
    policy = get_policy_class(config.type)(config).float()
    redraw(policy)
    policy.save_pretrained(".")
    before, after = make_pre_post_processors(config, **{"dataset_stats": statistics_for(config)} | given)
    before.steps[0].rename_map = renames or {}
    before.save_pretrained(".")
    after.save_pretrained(".")
    return policy


def open_saved() -> Any:
    stack = reference_script()["open_lerobot"](".", "cpu")
    assert stack.precision == "fp32"
    return stack
