"""Orbax, LoRA, shards and LeRobot's oldest files. test_recordings.py compares each with its own stack."""

import json
import os
import shutil
import subprocess
import sys
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tensorstore
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

from qi_models import orbax, paligemma, pi, weights
from qi_models.errors import LoadError
from qi_models.interface import Options
from qi_models.orbax import OrbaxArrays
from qi_models.paligemma.jax import LAYERS, JaxTensors
from qi_models.paligemma.tensors import EXPERT
from qi_models.pi.random import FULL
from qi_models.registry import open_model
from qi_models.robot import BUILT_IN
from qi_server.checks.kernels import act
from scripts.recordings import COMMITTED, TOLERANCE, WEIGHTS
from tests.models.checks import assert_as_recorded, assert_refused

PLAIN, LORA = "openpi-jax-pi05", "openpi-jax-pi0-lora"
ADAPTER, CPU = "adapter_model.safetensors", torch.device("cpu")


def outline(name):
    """The arrays of openpi's full-size model, by name and shape alone."""
    shapes = json.loads((COMMITTED / name / "full_size.json").read_text())
    return SimpleNamespace(shapes={key: tuple(shape) for key, shape in shapes.items()}, files=[], folder=name)


@pytest.mark.parametrize(("name", "family"), [(PLAIN, "pi05"), (LORA, "pi0")])
def test_full_size_jax_arrays_map_onto_the_full_size_tensors(name, family):
    assert JaxTensors(outline(name)).shapes == replace(FULL, family=family).shapes()


def test_jax_tensors_equal_those_of_openpis_converter_bit_for_bit(tmp_path):
    tensors = JaxTensors(OrbaxArrays(COMMITTED / PLAIN / "checkpoint/params", tmp_path))
    expected = json.loads((COMMITTED / PLAIN / "converted.json").read_text())
    towers = [name for name in tensors.shapes if name.startswith("paligemma_with_expert")]
    assert {name: zlib.crc32(tensors.read(name, CPU, torch.float32).numpy()) for name in towers} == expected


@pytest.mark.parametrize(
    "name", [PLAIN, LORA, "openpi-pi05", "lerobot-pi05-lora", "lerobot-0.4-pi05", "lerobot-0.3-pi0-aloha"]
)
def test_the_same_weights_in_lerobots_current_format_give_the_same_actions(checkpoint, monkeypatch, name):
    """The network is the LeRobot checkpoint's, and the processing before and after it the other format's."""
    saved, opened, build = checkpoint(name), [], pi._model
    monkeypatch.setattr(pi, "_model", lambda tensors, *rest: opened.append(tensors) or build(tensors, *rest))
    policy = saved.load()
    current = checkpoint(f"lerobot-{policy.model.family}")
    with current.tensors() as tensors:
        tensors.clear()
        tensors |= {f"model.{key}": opened[0].read(key, CPU, torch.float32) for key in opened[0].shapes}
    with current.json("config.json") as config:
        config |= {"chunk_size": policy.metadata["horizon"], "num_inference_steps": policy.model.steps}
    # The resize runs inside the network, and belongs to the processing.
    monkeypatch.setattr(paligemma.lerobot, "Canvas", lambda *_, **__: policy.model.processor.canvas)
    observation = policy.reader.read(saved.observation)
    actions = act(
        policy.model, current.load().engine, [(observation, policy.model.processor.encode(observation))]
    )
    np.testing.assert_allclose(actions[0], saved.case.actions, rtol=0, atol=TOLERANCE)


def test_orbax_is_read_without_jax(restored):
    script = f"""
import sys
from qi_server import Policy
Policy.load({str(restored(PLAIN))!r}, preset="droid", device="cpu")
assert not {{"jax", "orbax", "flax"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_extra_is_named_when_tensorstore_is_absent(checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    assert_refused(checkpoint(PLAIN), "qi-server[jax]")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra/kernel": (3, 3)}, r"1 unexpected .*extra/kernel"),
        ({f"{LAYERS}/mlp/linear_lora_b": None}, "unpaired arrays .*linear_lora_a"),
        ({f"{LAYERS}/mlp/linear_lora_b": (18, 3, 2048)}, "misshapen.*linear_lora_b"),
    ],
)
def test_no_jax_array_is_ignored(change, cause):
    arrays = outline(LORA)
    arrays.shapes = {name: shape for name, shape in (arrays.shapes | change).items() if shape}
    with pytest.raises(LoadError, match=cause):
        JaxTensors(arrays)


def test_a_lora_of_another_rank_needs_its_scale():
    arrays, query = outline(LORA), f"{LAYERS}/attn/q_einsum"
    arrays.shapes |= {f"{query}/lora_a": (18, 8, 2048, 4), f"{query}/lora_b": (18, 8, 4, 256)}
    with pytest.raises(LoadError, match=r"rank 4.*lora_scale"):
        JaxTensors(arrays)
    assert JaxTensors(arrays, lora_scale=2).has_lora


def test_lora_scale_acts_on_attention_alone(checkpoint, tmp_path):
    saved = checkpoint(LORA)
    arrays = OrbaxArrays(saved.folder / "params", tmp_path)

    def read(module, scale):
        return JaxTensors(arrays, scale).read(f"{EXPERT}.layers.1.{module}.weight", CPU, torch.float32)

    one, two, three = (read("self_attn.o_proj", scale) for scale in (1, 2, 3))
    assert (two - one).abs().max() > 0.01
    torch.testing.assert_close(three - two, two - one)
    assert torch.equal(read("mlp.up_proj", 1), read("mlp.up_proj", 2))

    robot, actions = tmp_path / "robot.toml", []
    for scale in (1, 2):
        robot.write_text(f"{BUILT_IN['libero'].read_text()}lora_scale = {scale}\n".replace("= 10", "= 50"))
        actions.append(saved.actions(preset=str(robot)))
    assert np.abs(actions[0] - actions[1]).max() > 0.01


@pytest.mark.parametrize("name", [PLAIN, LORA])
def test_large_stacked_arrays_are_split_into_the_cache_once(checkpoint, monkeypatch, name):
    monkeypatch.setattr(orbax, "LARGEST_SHARED_CHUNK", 20_000)
    saved = checkpoint(name)
    open_model(str(saved.folder), Options(cache_dir=saved.cache, **saved.case.settings))
    assert not saved.cache.exists()
    assert_as_recorded(saved)
    written = {path: path.stat().st_mtime_ns for path in saved.cache.glob("orbax/*/*/*")}
    assert_as_recorded(saved)
    assert len(written) > 10
    assert written == {path: path.stat().st_mtime_ns for path in saved.cache.glob("orbax/*/*/*")}

    chunk = next(path for path in sorted(written) if "gating_einsum" in str(path) and path.name[0] == "0")
    chunk.write_bytes(bytes(chunk.stat().st_size))
    assert_refused(saved, f"damaged...{saved.cache}")
    chunk.unlink()
    assert_refused(saved, f"damaged...{saved.cache}")


def test_a_damaged_orbax_file_is_refused_by_name(checkpoint):
    saved = checkpoint(LORA)
    params = saved.folder / "params"
    data = max(params.glob("ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    for path in (params / "_METADATA", params / "manifest.ocdbt", *params.glob("d/*"), data):
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        assert_refused(saved, f"{params}...{'at PaliGemma/' if path == data else path.name}")
        path.unlink()
        assert_refused(saved, str(params))
        path.write_bytes(whole)
    assert_as_recorded(saved)


def test_a_lost_chunk_is_not_read_as_zeros(checkpoint):
    saved = checkpoint(PLAIN)
    store = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"{(saved.folder / 'params').as_uri()}/"})
    del store.result()["params.action_out_proj.bias/0"]
    assert_refused(saved, "damaged or incomplete, at action_out_proj/bias")


def test_the_params_folder_itself_is_no_checkpoint(restored):
    with pytest.raises(LoadError, match="the folder with params and assets"):
        open_model(str(restored(PLAIN) / "params"), Options())


@pytest.mark.parametrize("name", ["lerobot-pi05", "lerobot-pi0"])
def test_an_adapter_moves_the_actions(checkpoint, name):
    assert np.abs(checkpoint(f"{name}-lora").case.actions - checkpoint(name).case.actions).max() > 0.05


def test_an_adapters_base_may_have_moved(checkpoint, restored):
    saved = checkpoint("lerobot-pi05-lora")
    with saved.json("adapter_config.json") as config:
        config["base_model_name_or_path"] = "/training/machine/base"
    assert_refused(saved, "/training/machine/base...--base-model")
    assert_as_recorded(saved, base_model=str(restored("lerobot-pi05")))
    assert_refused(saved, "says pi05, but", base_model=str(restored("lerobot-pi0")))
    assert_refused(checkpoint("lerobot-pi05"), "--base-model is for a PEFT adapter", base_model="a/b")


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"init_lora_weights": "pissa"},
        {"lora_alpha": None},
        {"alpha_pattern": {"(": 2}},
    ],
)
def test_an_adapter_that_is_no_plain_lora_is_refused(checkpoint, change):
    saved = checkpoint("lerobot-pi05-lora")
    with saved.json("adapter_config.json") as config:
        config |= change
    assert_refused(saved, f"adapter_config.json...{next(iter(change))}")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("action_in_proj.lora_B.weight", None),
        ("action_in_proj.lora_B.weight", torch.ones(32, 5)),
        ("action_in_proj.lora_B.bias", torch.ones(32)),
        ("action_in_proj.lora_magnitude_vector", torch.ones(32)),
        ("state_proj.lora_A.weight", torch.ones(4, 32)),
        ("action_out_proj.bias", torch.ones(7)),
    ],
)
def test_no_adapter_tensor_is_ignored(checkpoint, name, tensor):
    saved = checkpoint("lerobot-pi05-lora")
    with saved.tensors(ADAPTER) as tensors:
        tensors[f"base_model.model.model.{name}"] = tensor
        if tensor is None:
            del tensors[f"base_model.model.model.{name}"]
    assert_refused(saved, f"{ADAPTER}: {name.partition('.')[0]}...fits nothing")


def test_an_adapter_cut_short_absent_or_beside_whole_weights(checkpoint, restored):
    saved = checkpoint("lerobot-pi05-lora")
    os.truncate(saved.folder / ADAPTER, 5000)
    assert_refused(saved, f"{ADAPTER} is unreadable, cut short")
    (saved.folder / ADAPTER).unlink()
    assert_refused(saved, f"{ADAPTER} is missing")
    shutil.copy(restored("lerobot-pi05") / WEIGHTS, saved.folder)
    assert_refused(saved, "both model.safetensors and an adapter")


@pytest.mark.parametrize("name", ["lerobot-pi05", "lerobot-0.3-pi0", "openpi-pi0"])
def test_shards_as_the_hubs_library_writes_them(checkpoint, name):
    saved = checkpoint(name)
    tensors = {key: tensor.clone() for key, tensor in load_file(saved.folder / WEIGHTS).items()}
    save_torch_state_dict(tensors, saved.folder, max_shard_size="800KB")
    shards = sorted(saved.folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert not (saved.folder / WEIGHTS).exists()
    assert_as_recorded(saved)
    shutil.copy(shards[0], shards[1])
    assert_refused(saved, f"is in both {shards[0]} and {shards[1]}")
    shards[1].unlink()
    assert_refused(saved, f"{shards[1]} is missing")


def test_each_tensor_is_read_once_and_the_file_does_not_stay_mapped(checkpoint, monkeypatch):
    saved, reads, read = checkpoint("lerobot-pi05"), Counter(), weights.TensorFile.read

    def counted(file, name, *rest):
        assert str(saved.folder / WEIGHTS) not in Path("/proc/self/maps").read_text()
        reads[name] += 1
        return read(file, name, *rest)

    monkeypatch.setattr(weights.TensorFile, "read", counted)
    assert_as_recorded(saved)
    assert len(reads) > 100
    assert set(reads.values()) == {1}


def test_a_file_replaced_while_it_loads_is_refused(checkpoint):
    saved = checkpoint("lerobot-pi0")
    file = weights.TensorFile(saved.folder / WEIGHTS)
    with saved.tensors() as tensors:
        tensors["added"] = torch.ones(1)
    with pytest.raises(LoadError, match="has changed"):
        file.read("model.state_proj.bias", CPU, torch.float32)


@pytest.mark.parametrize("name", ["lerobot-pi0", PLAIN])
def test_where_the_gpu_shares_memory_the_page_cache_is_released(checkpoint, monkeypatch, name):
    saved, released = checkpoint(name), set()
    monkeypatch.setattr(weights, "shares_memory", lambda device: True)
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *_: released.add(os.fstat(file).st_ino))
    assert {path.stat().st_ino for path in saved.load().model.files} <= released != set()


def test_lerobot_03s_unset_statistics_and_needless_settings(checkpoint):
    saved = checkpoint("lerobot-0.3-pi0")
    assert_refused(saved, "LeRobot 0.3's", lerobot_version="0.4")
    with saved.tensors() as tensors:
        tensors["unnormalize_outputs.buffer_action.std"].fill_(torch.inf)
    assert_refused(saved, "buffer_action...NaN or infinity")
    with saved.tensors() as tensors:
        del tensors["normalize_inputs.buffer_observation_state.mean"]
    assert_refused(saved, "lacks the statistics normalize_inputs.buffer_observation_state.mean")


@pytest.mark.parametrize("family", ["pi05", "pi0"])
def test_the_wrong_lerobot_generation_gives_other_actions(checkpoint, family):
    saved = checkpoint(f"lerobot-0.4-{family}")
    assert_refused(saved, "--lerobot-version 0.4 or 0.5", lerobot_version=None)
    saved.observation["observation.images.top"] = saved.observation["observation.images.top"][:100]
    assert np.abs(saved.actions() - saved.actions(lerobot_version="0.5")).max() > 0.01
