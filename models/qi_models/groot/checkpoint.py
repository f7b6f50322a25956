"""What NVIDIA's and LeRobot's checkpoints have in common, once their small files are read."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from qi_models.errors import LoadError
from qi_models.files import Stored, read_json
from qi_models.groot.config import Architecture, Backbone, Images, QwenImages
from qi_models.groot.embodiment import Embodiment, columns
from qi_models.groot.images import Resizer
from qi_models.groot.processor import GrootProcessor, Template
from qi_models.groot.tensors import Sizes, canonical_names, check_sizes
from qi_models.interface import Camera, Options, Signature
from qi_models.layers.embodiments import OneEmbodiment
from qi_models.robot import read_robot
from qi_models.ruler import Ruler
from qi_models.sampler import Euler
from qi_models.sources import find_side_file
from qi_models.tokenizer import check_size, locate_tokenizer, read_tokenizer
from qi_models.weights import WEIGHTS, TensorFile, Tensors

T = TypeVar("T", bound=Stored)


class Description(NamedTuple):
    architecture: Architecture
    embodiment: Embodiment
    cameras: Sequence[Camera]
    """Those of the present come first. Each further round of them is an earlier moment, the oldest first."""
    moments: int
    state_names: tuple[str, ...]
    images: Images
    formalizes: bool
    tokenizer_name: str


def read_side_config(folder: Path, source: str, name: str, schema: type[T]) -> T:
    """N1.7 comes in one size, so a file that is not on this machine is taken for the released model's."""
    path = find_side_file(folder, source, name)
    return read_json(path, schema) if path else schema()


def with_libero_gripper(embodiment: Embodiment) -> Embodiment:
    groups = embodiment.action_groups
    if groups and groups.get("gripper") != 1:
        raise LoadError(f"{embodiment.tag}: LIBERO's actions need a group 'gripper' of one value")
    index = columns(groups, "gripper").start if groups else embodiment.actions.low.shape[1] - 1
    if any(part.actions.start <= index < part.actions.stop for part in embodiment.relative):
        raise LoadError(f"{embodiment.tag}: LIBERO's gripper cannot be relative")
    return replace(embodiment, gripper=index)


def assemble(folder: Path, found: Description, options: Options) -> tuple[Tensors, Sizes, GrootProcessor]:
    architecture, embodiment = found.architecture, found.embodiment
    file = TensorFile(folder / WEIGHTS, canonical_names)
    file.require_floats()
    tensors = OneEmbodiment(file, embodiment.index)
    backbone = read_side_config(folder, architecture.model_name, "config.json", Backbone)
    sizes = check_sizes(Ruler(tensors.shapes, file.path), architecture, backbone)
    (rows, action_dim), state_dim = embodiment.actions.low.shape, len(embodiment.state.low)
    if state_dim > sizes.state_width or action_dim > sizes.action_width:
        raise LoadError(
            f"{state_dim} state values and {action_dim} actions do not fit "
            f"the model's widths of {sizes.state_width} and {sizes.action_width}"
        )

    path = locate_tokenizer(options.tokenizer, folder, found.tokenizer_name, ("tokenizer.json",))
    tokenizer = read_tokenizer(path, needs_bos=False)
    check_size(tokenizer, sizes.vocabulary)
    qwen = read_side_config(path.parent, ".", "preprocessor_config.json", QwenImages)
    switches = () if embodiment.gripper is None else (embodiment.gripper,)
    groups = embodiment.action_groups.items()
    signature = Signature(
        tuple(found.cameras),
        found.state_names,
        state_dim,
        action_dim,
        (architecture.action_horizon, sizes.action_width),
        read_robot(options.preset) if options.preset else None,
        action_names=tuple(
            name if size == 1 else f"{name}.{i}" for name, size in groups for i in range(size)
        ),
        state_range=embodiment.state.usual,
        action_range=tuple(
            (-1, 1) if i in switches else ends for i, ends in enumerate(embodiment.actions.usual)
        ),
        switches=switches,
        unused_rows=architecture.action_horizon - rows,
    )
    count = len(found.cameras) // found.moments
    order = [*range(count, len(found.cameras)), *range(count)]
    processor = GrootProcessor(
        signature,
        embodiment,
        tuple((index, index % count) for index in order),
        Resizer(found.images, sizes.patch, qwen.min_pixels or qwen.size.shortest_edge),
        tokenizer,
        Template.of(tokenizer),
        sizes.vocabulary,
        found.formalizes,
        Euler(architecture.num_inference_timesteps, signature.noise_shape),
    )
    return tensors, sizes, processor
