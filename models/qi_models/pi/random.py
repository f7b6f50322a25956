"""pi models with seeded random weights. They need no file, and their actions mean nothing."""

from dataclasses import replace

from qi_models.interface import Camera, Options
from qi_models.layers.gemma import GemmaSizes
from qi_models.layers.siglip import SiglipSizes
from qi_models.normalize import Normalizer
from qi_models.pi import openpi
from qi_models.pi.processor import PiProcessor
from qi_models.pi.tensors import QUERY_HEADS, VISION, VISION_HEADS, Sizes
from qi_models.tokenizer import hashing_tokenizer
from qi_models.weights import RandomTensors

FULL = Sizes(
    "pi05",
    SiglipSizes(27, 1152, 4304, VISION_HEADS, patch=14, patches=256),
    GemmaSizes(18, 2048, 16384, QUERY_HEADS, 256),
    GemmaSizes(18, 1024, 4096, QUERY_HEADS, 256),
    vocabulary=257152,
    action_width=32,
    state_width=32,
)
TINY = replace(
    FULL,
    vision=SiglipSizes(2, 128, 144, VISION_HEADS, patch=14, patches=16),
    language=GemmaSizes(2, 64, 128, QUERY_HEADS, 16),
    expert=GemmaSizes(2, 32, 64, QUERY_HEADS, 16),
    vocabulary=1024,
)


def random_tensors(sizes: Sizes) -> RandomTensors:
    return RandomTensors(
        sizes.shapes(), lambda name: VISION in name and "norm" in name and name.endswith("weight")
    )


def random_processor(sizes: Sizes, options: Options) -> PiProcessor:
    """With a preset, openpi's config for it. Without, two cameras under LeRobot's kind of names."""
    robot = openpi.find_robot(options.preset or "libero", sizes.family)
    if not options.preset:
        robot = robot.trained_with(state_in_prompt=True, delta=())
    state, actions = (Normalizer.identity(len(names)) for names in (robot.state_names, robot.actions.names))
    processor = openpi.make_processor(robot, sizes, hashing_tokenizer(sizes.vocabulary), state, actions)
    if options.preset:
        return processor
    cameras = tuple(Camera((f"observation.images.{name}",), (224, 224)) for name in ("top", "wrist"))
    signature = replace(processor.signature, cameras=cameras, state_names=("observation.state",), robot=None)
    return replace(processor, signature=signature)
