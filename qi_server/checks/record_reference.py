"""Records what LeRobot or openpi itself does with a checkpoint, for `qi verify --against`.

Run it in the environment that trained the checkpoint, after `pip install mcap msgpack`. It needs no Qi.

    python record_reference.py lerobot CHECKPOINT OUT.mcap
    python record_reference.py openpi CHECKPOINT OUT.mcap --config pi05_libero

With `--observations DIR`, it answers what `qi serve --record DIR` saw. Without, it makes observations up.
"""

import argparse
import copy
import io
import struct
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import msgpack
import numpy as np
from mcap.exceptions import McapError
from mcap.records import Message
from mcap.stream_reader import StreamReader
from mcap.writer import Writer

Observation = dict[str, Any]
NOT_INPUTS = ("noise", "seed", "committed_actions", "inference_delay", "execution_horizon", "last_action")
STATE = "observation.state"


class Stack(NamedTuple):
    name: str
    precision: str
    noise_shape: tuple[int, int]
    act: Callable[[Observation, Any], dict[str, Any]]
    """From an observation and noise to the actions, and the inputs that the network got."""
    make_up: Callable[[np.random.Generator], Observation]
    module: Any = None
    """The torch model, if there is one."""


def picture(random: np.random.Generator) -> Any:
    return random.integers(256, size=(3, 4, 3), dtype=np.uint8).repeat(80, 0).repeat(80, 1)


def open_lerobot(checkpoint: str, device: str) -> Stack:
    factory = import_module("lerobot.policies.factory")
    if not hasattr(factory, "make_pre_post_processors"):
        sys.exit("This script needs LeRobot 0.4 or later")
    config = import_module("lerobot.configs.policies").PreTrainedConfig.from_pretrained(checkpoint)
    config.device, config.compile_model = device, False
    weights = checkpoint
    if getattr(config, "use_peft", False):
        weights = import_module("peft").PeftConfig.from_pretrained(checkpoint).base_model_name_or_path
    policy = factory.get_policy_class(config.type).from_pretrained(weights, config=config)
    require_loaded(policy, weights)
    if weights != checkpoint:
        policy = import_module("peft").PeftModel.from_pretrained(policy, checkpoint)
    before, after = factory.make_pre_post_processors(
        config, pretrained_path=checkpoint, preprocessor_overrides={"device_processor": {"device": device}}
    )
    return lerobot_stack(policy, before, after)


def lerobot_stack(policy: Any, before: Any, after: Any) -> Stack:
    torch, config = import_module("torch"), policy.config
    noise_shape = (config.chunk_size, config.max_action_dim)
    if config.type == "groot":
        noise_shape = (policy._groot_model.config.action_horizon, policy._groot_model.config.max_action_dim)
    elif config.type == "pi0_fast":
        noise_shape = (config.chunk_size, config.action_feature.shape[0])
    renames: dict[str, str] = next(
        (step.rename_map for step in before.steps if hasattr(step, "rename_map")), {}
    )
    robots_key = {target: source for source, target in renames.items()}
    statistics = next(step.stats for step in before.steps if hasattr(step, "stats"))[STATE]

    def act(observation: Observation, noise: Any) -> dict[str, Any]:
        batch = {"task": observation.get("task") or observation["prompt"]}
        for key, value in observation.items():
            if key.startswith("observation."):
                tensor = torch.tensor(np.array(value))
                if tensor.ndim == 3:
                    tensor = tensor if len(tensor) == 3 else tensor.permute(2, 0, 1)
                    tensor = tensor / 255 if tensor.dtype == torch.uint8 else tensor
                batch[key] = tensor.float()[None]
        batch, noise = before(batch), torch.tensor(noise, device=config.device)[None]
        if config.type == "groot":  # It takes no noise, and has its images among its tokens.
            tokens, state = batch["input_ids"], batch["state"][0]
            tokens = tokens[tokens != policy._groot_model.backbone.model.config.image_token_id]
            with patch.object(torch, "randn", lambda size, dtype, device: noise.to(dtype)):
                chunk = policy.predict_action_chunk(batch)
        else:
            tokens = batch["observation.language.tokens"][batch["observation.language.attention_mask"]]
            state, chunk = batch[STATE], policy.predict_action_chunk(batch, noise=noise)
        if config.type == "pi0_fast":  # Its model adds a second <bos>.
            tokens = torch.cat([tokens, tokens[:1]])
        inputs = {"tokens": tokens.cpu().numpy(), "state": state[0].cpu().numpy()}
        return {"actions": after(chunk)[0].float().cpu().numpy(), "inputs": inputs}

    def make_up(random: np.random.Generator) -> Observation:
        mean, std = (np.asarray(statistics[name], np.float32) for name in ("mean", "std"))
        inputs = {
            key: picture(random)
            for key in config.image_features
            if "empty_camera" not in key or key in robots_key
        }
        inputs[STATE] = random.uniform(mean - std, mean + std).astype(np.float32)
        return {robots_key.get(key, key): value for key, value in inputs.items()}

    is_exact = {tensor.dtype for tensor in policy.parameters()} == {torch.float32}
    precision = "fp32" if is_exact and not getattr(config, "use_bf16", False) else "bf16"
    return Stack(f"LeRobot {version('lerobot')}", precision, noise_shape, act, make_up, policy)


def require_loaded(policy: Any, checkpoint: str) -> None:
    """LeRobot's loader catches its errors, and then returns fresh weights."""
    path = Path(checkpoint, "model.safetensors")
    file = path if path.exists() else import_module("huggingface_hub").hf_hub_download(checkpoint, path.name)
    with import_module("safetensors").safe_open(file, "pt") as stored:
        ours, keys = policy.state_dict(), stored.keys()
        key, name = max((k, n) for k in keys for n in (k, f"model.{k}") if n in ours and ours[n].ndim == 2)
        saved, loaded = stored.get_tensor(key), ours[name].cpu()
    if not saved.to(loaded.dtype).equal(loaded):
        sys.exit(f"LeRobot did not load the weights of {checkpoint}; see its messages above")


def open_openpi(checkpoint: str, name: str) -> Stack:
    config = import_module("openpi.training.config").get_config(name)
    policy = import_module("openpi.policies.policy_config").create_trained_policy(config, checkpoint)

    def make_up(random: np.random.Generator) -> Observation:
        robot = next(
            (r for r in ("libero", "droid", "aloha") if r in type(config.data).__name__.lower() + name), None
        )
        if not robot:
            sys.exit(f"openpi has no example observation for {name}; pass --observations")
        np.random.seed(random.integers(2**31))
        return repaint(
            getattr(import_module(f"openpi.policies.{robot}_policy"), f"make_{robot}_example")(), random
        )

    def act(observation: Observation, noise: Any) -> dict[str, Any]:
        seen = policy._input_transform(copy.deepcopy(observation))
        inputs = {"tokens": seen["tokenized_prompt"][seen["tokenized_prompt_mask"]], "state": seen["state"]}
        reply = policy.infer(observation, noise=None if "fast" in config.model.model_type.value else noise)
        return {"actions": reply["actions"], "inputs": inputs}

    return Stack("openpi", "bf16", (config.model.action_horizon, config.model.action_dim), act, make_up)


def repaint(value: Any, random: np.random.Generator) -> Any:
    """The examples' frames are grain, which a resize turns into the same grey for every camera."""
    if isinstance(value, dict):
        return {key: repaint(inner, random) for key, inner in value.items()}
    if np.ndim(value) != 3:
        return value
    return picture(random).transpose(2, 0, 1) if len(value) == 3 else picture(random)


def encode(array: Any) -> dict[bytes, Any]:
    array = np.asarray(array)
    return {b"__ndarray__": True, b"data": array.tobytes(), b"dtype": array.dtype.str, b"shape": array.shape}


def decode(fields: dict[Any, Any]) -> Any:
    if b"__ndarray__" in fields:
        return np.frombuffer(fields[b"data"], fields[b"dtype"]).reshape(fields[b"shape"])
    for key, value in fields.items():
        if isinstance(value, bytes) and value.startswith((b"\xff\xd8\xff", b"\x89PNG")):
            fields[key] = np.asarray(import_module("PIL.Image").open(io.BytesIO(value)).convert("RGB"))
    return fields


def read_observations(path: Path) -> Iterator[Observation]:
    for file in sorted(path.glob("*.mcap")) if path.is_dir() else [path]:
        # The recorder's last file has no end if it still runs, or lost its power.
        with file.open("rb") as stream, suppress(McapError, ValueError, OverflowError, struct.error):
            for record in StreamReader(stream, validate_crcs=True).records:
                if isinstance(record, Message):
                    observation = msgpack.unpackb(record.data, object_hook=decode)["observation"]
                    yield {
                        key: value
                        for key, value in observation.items()
                        if key not in NOT_INPUTS and value is not None
                    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stack", choices=("lerobot", "openpi"))
    parser.add_argument("checkpoint")
    parser.add_argument("out", type=Path)
    parser.add_argument("--config", help="openpi: the name of the training config")
    parser.add_argument("--device", help="LeRobot: cpu or cuda; the default is cuda if there is one")
    parser.add_argument("--observations", type=Path, help="a recording of qi serve --record")
    parser.add_argument("--prompt", default="pick up the cup", help="the task of made-up observations")
    parser.add_argument("--calls", type=int, default=8)
    given = parser.parse_args(argv)
    if (given.stack == "openpi") != bool(given.config) or given.calls < 1:
        parser.error("openpi, and only openpi, needs --config; --calls must be at least 1")
    observations = (
        list(deque(read_observations(given.observations), given.calls)) if given.observations else []
    )
    if given.observations and not observations:
        parser.error(f"{given.observations} holds no observation")

    if given.config:
        stack = open_openpi(given.checkpoint, given.config)
    else:
        device = given.device or ("cuda" if import_module("torch").cuda.is_available() else "cpu")
        stack = open_lerobot(given.checkpoint, device)
    random = np.random.default_rng(0)
    observations = observations or [
        stack.make_up(random) | {"prompt": given.prompt} for _ in range(given.calls)
    ]
    with given.out.open("wb") as file:
        writer = Writer(file)
        writer.start()
        writer.add_metadata("qi", {"version": "1", "source": stack.name, "precision": stack.precision})
        channel = writer.register_channel("/calls", "msgpack", schema_id=0)
        for observation in observations:
            noise = random.standard_normal(stack.noise_shape, np.float32)
            call = {"observation": observation, "noise": noise, **stack.act(observation, noise)}
            writer.add_message(channel, time.time_ns(), msgpack.packb(call, default=encode), time.time_ns())
        writer.finish()
    print(f"Recorded {len(observations)} calls. Now run: qi verify CHECKPOINT --against {given.out}")


if __name__ == "__main__":
    main(sys.argv[1:])
