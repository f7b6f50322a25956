"""Cosmos3's policy for DROID, a world-action model, as NVIDIA's server runs it."""

from pathlib import Path

from qi_models.cosmos3 import nvidia, random
from qi_models.cosmos3.clip import JOINTS, Clip
from qi_models.cosmos3.network import Cosmos3Network, Workload
from qi_models.cosmos3.picture import VIEWS, WHOLE
from qi_models.cosmos3.processor import Cosmos3Processor
from qi_models.errors import LoadError
from qi_models.guidance import Guidance
from qi_models.interface import Camera, Model, Options, Signature
from qi_models.layers.wan_files import WithVae
from qi_models.layers.wan_vae import vae_parameters
from qi_models.robot import read_robot
from qi_models.unipc import UniPC
from qi_models.weights import RandomTensors, builder

PRESET, STEPS, SHIFT, GUIDANCE = "droid_cosmos3", 4, 5.0, 3.0


def open_checkpoint(folder: Path, options: Options) -> Model:
    return _model(nvidia.read(folder, options), options, "NVIDIA's diffusers folders")


def open_random(family: str, tiny: bool, options: Options) -> Model:
    return _model(random.read(tiny, options), options, "random weights")


def _model(parts: nvidia.Parts, options: Options, format: str) -> Model:
    options.refuse_others("cosmos3", "steps", "shift", "guidance", "prompt_format", "predict_frames")
    tensors, sizes, vae, tokenize, clip, rope, time_scale = parts
    signature, prompt_format = _signature(clip, options), options.prompt_format or "text"
    sampler = UniPC(options.steps or STEPS, signature.noise_shape, options.shift or SHIFT)
    guidance, whole = Guidance(options.guidance or GUIDANCE), WithVae(tensors, vae.tensors)
    workload = Workload(clip, rope, sampler, time_scale, vae.config, options.predict_frames)
    return Model(
        "cosmos3",
        Cosmos3Processor(signature, clip, sampler, guidance, tokenize, sizes.vocabulary, prompt_format),
        # Even what runs at every step is bound by arithmetic, so nothing counts as looped.
        builder(whole, (), Cosmos3Network, sizes.tower, guidance, workload),
        sizes.resident_parameters + vae_parameters(vae.tensors.shapes),
        sampler.steps,
        isinstance(tensors, RandomTensors),
        format,
        whole.files,
        metadata={"shift": sampler.shift, "guidance": guidance.scale, "prompt_format": prompt_format},
    )


def _signature(clip: Clip, options: Options) -> Signature:
    if options.optional_cameras:
        raise LoadError("--optional-camera: Cosmos3 sees one picture of all its cameras, so it needs each")
    robot, (height, width) = read_robot(options.preset or PRESET), clip.picture
    if robot.key_of(WHOLE):
        cameras: tuple[Camera, ...] = (Camera((WHOLE,), clip.picture),)
    elif all(map(robot.key_of, VIEWS)):
        cameras = tuple(Camera((name,), (2 * height // 3, width)) for name in VIEWS)
    else:
        raise LoadError(
            f"--preset {robot.name}: Cosmos3 needs the cameras {', '.join(VIEWS)}, as in {PRESET}, or {WHOLE}"
        )
    if robot.actions.space not in (None, "joint_position"):
        raise LoadError(f"--preset {robot.name}: Cosmos3 gives joint_position, not {robot.actions.space}")
    return Signature(cameras, ("state",), JOINTS, JOINTS, (clip.horizon, JOINTS), robot)
