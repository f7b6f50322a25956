"""OpenBMB's checkpoint folder, which says nothing of any robot: the preset does."""

from pathlib import Path

from qi_models.errors import LoadError
from qi_models.files import read_json
from qi_models.interface import Camera, Options, Signature
from qi_models.layers.embodiments import OneEmbodiment
from qi_models.minicpm_robot.chat import Chat, check_marks, check_template
from qi_models.minicpm_robot.config import SIDE, Config, Images
from qi_models.minicpm_robot.processor import MiniCpmProcessor
from qi_models.minicpm_robot.sampler import Renoising
from qi_models.minicpm_robot.tensors import canonical_names, check_sizes
from qi_models.robot import BUILT_IN, MiniCpm, Robot, read_robot
from qi_models.ruler import Ruler
from qi_models.tokenizer import check_size, locate_tokenizer, read_tokenizer
from qi_models.weights import WEIGHTS, TensorFile

RELEASED, TOKENIZER = "openbmb/MiniCPM-RobotManip", "tokenizer.json"


def read(folder: Path, options: Options) -> tuple[OneEmbodiment, MiniCpmProcessor]:
    config, (robot, training) = read_json(folder / "config.json", Config), _read_preset(options.preset)
    if (last := max(training.channels)) >= (width := min(config.state_dim, config.action_dim)):
        raise LoadError(f"--preset {robot.name} has channel {last}, and the model has 0 to {width - 1}")
    file = TensorFile(folder / WEIGHTS, canonical_names)
    file.require_floats()
    tensors = OneEmbodiment(file, _embodiment(options.embodiment, training))
    sizes = check_sizes(Ruler(tensors.shapes, file.path), config)
    images = read_json(folder / "preprocessor_config.json", Images)
    if images.patch_size != sizes.vision.patch:
        raise LoadError(f"{folder}: patch_size is {images.patch_size}, and the tensors' {sizes.vision.patch}")

    given = options.tokenizer or next(folder.glob(TOKENIZER), None)
    path = locate_tokenizer(given, folder, RELEASED, (TOKENIZER,))
    tokenizer, backbone = read_tokenizer(path, needs_bos=False), config.vlm_config
    check_size(tokenizer, backbone.text_config.vocab_size)
    check_marks(tokenizer, backbone.image_token_id, path)
    check_template(folder / "chat_template.jinja")
    cameras = tuple(Camera(names[:1], (SIDE, SIDE)) for names in robot.cameras.values() if names)
    count, chunk = len(training.channels), (config.action_horizon, config.action_dim)
    chat = Chat(
        tokenizer,
        backbone.text_config.vocab_size,
        backbone.image_token_id,
        len(cameras),
        sizes.image_tokens,
        images.use_image_id,
        training.introduction,
    )
    signature = Signature(cameras, ("state",), count, count, chunk, robot)
    sampler = Renoising(options.steps or config.num_inference_timesteps, chunk)
    return tensors, MiniCpmProcessor(signature, sizes, chat, list(training.channels), sampler)


def _read_preset(preset: str | None) -> tuple[Robot, MiniCpm]:
    if preset and (robot := read_robot(preset)).minicpm_robot:
        return robot, robot.minicpm_robot
    fitting = ", ".join(name for name in BUILT_IN if read_robot(name).minicpm_robot)
    raise LoadError(
        f"this checkpoint serves many robots, so it needs --preset: {fitting}, "
        "or a FILE.toml with a table minicpm_robot"
    )


def _embodiment(given: str | None, training: MiniCpm) -> int:
    if given and not (given.isascii() and given.isdecimal() and len(given) < 5):
        raise LoadError(f"--embodiment {given:.80}: MiniCPM knows an embodiment by its number")
    return int(given) if given else training.embodiment
