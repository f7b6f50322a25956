"""FastWAM, a world-action model on Wan2.2."""

from dataclasses import replace
from pathlib import Path

from qi_models.errors import LoadError
from qi_models.fastwam import lerobot, random, upstream
from qi_models.fastwam.network import FastWamNetwork
from qi_models.fastwam.parts import Parts
from qi_models.fastwam.processor import FastWamProcessor
from qi_models.fastwam.tensors import ACTION, Sizes
from qi_models.interface import WARM_UP_PROMPT, Model, Options
from qi_models.layers.wan_files import WithVae
from qi_models.layers.wan_vae import vae_parameters
from qi_models.sampler import reused_steps
from qi_models.weights import RandomTensors, Tensors, builder


def open_checkpoint(path: Path, options: Options) -> Model:
    if not path.is_dir():
        return _model(*upstream.read(path, options), options, "FastWAM's own .pt")
    return _model(*lerobot.read(path, options), options, "LeRobot")


def open_random(family: str, tiny: bool, options: Options) -> Model:
    return _model(*random.read(tiny, options), options, "random weights")


def _model(
    tensors: Tensors, sizes: Sizes, parts: Parts, processor: FastWamProcessor, options: Options, format: str
) -> Model:
    options.refuse_others("fastwam", "steps", "dit_cache", "statistics", "variant", "shift", "predict_frames")
    if options.optional_cameras:
        raise LoadError("--optional-camera: FastWAM sees one picture of all its cameras, so it needs each")
    state, actions, sampler = processor.state_normalizer, processor.action_normalizer, processor.sampler
    if (len(state.origin), len(actions.origin)) != (sizes.state_dim, sizes.action_dim):
        raise LoadError(
            f"the statistics are for {len(state.origin)} state values and {len(actions.origin)} actions; "
            f"the tensors have {sizes.state_dim} and {sizes.action_dim}"
        )
    switches = processor.signature.switches
    ranges = tuple((-1.0, 1.0) if index in switches else ends for index, ends in enumerate(actions.usual))
    steps = options.steps or sampler.steps
    reused = reused_steps(options.dit_cache, steps)
    processor = replace(
        processor,
        signature=replace(processor.signature, state_range=state.usual, action_range=ranges),
        sampler=replace(sampler, steps=steps, shift=options.shift or sampler.shift, reused=reused),
        tasks=(*options.tasks, WARM_UP_PROMPT),
    )
    whole, vae = WithVae(tensors, parts.vae.tensors), parts.vae.config
    build = builder(
        whole, (ACTION,), FastWamNetwork, sizes, vae, processor.workload(), options.predict_frames
    )
    parameters = sizes.resident_parameters(options.predict_frames or processor.kind != "base")
    parameters += vae_parameters(parts.vae.tensors.shapes)
    return Model(
        "fastwam",
        processor,
        build,
        parameters,
        steps,
        isinstance(tensors, RandomTensors),
        format,
        whole.files,
        reused,
        {"variant": processor.kind, "shift": processor.sampler.shift},
        processor.learn_prompts,
    )
