"""A checkpoint loads and gives the recorded actions, or it is refused with the cause."""

import json
import re
import shutil
from functools import reduce

import numpy as np
import pytest
import torch

from qi_models.errors import LoadError
from qi_models.paligemma.tensors import EMBEDDING, EXPERT, LANGUAGE, VISION
from qi_server import Policy
from scripts.recordings import WEIGHTS
from tests.models.checks import assert_as_recorded, assert_refused

BEFORE, AFTER = "policy_preprocessor.json", "policy_postprocessor.json"
TABLE, HEAD = f"model.{EMBEDDING}.weight", "model.paligemma_with_expert.paligemma.lm_head.weight"
TROSSEN = "assets/trossen/norm_stats.json"


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (f"{EXPERT}.layers.1.mlp.up_proj.weight", None, "1 missing...layers.1.mlp.up_proj.weight"),
        (f"{LANGUAGE}.layers.0.mlp.gate_proj.weight", None, "gate_proj.weight is missing"),
        ("time_mlp_in.bias", None, "1 missing (time_mlp_in.bias)"),
        ("action_in_proj.lora_A.weight", torch.ones(2), "1 unexpected (action_in_proj.lora_A.weight)"),
        ("state_proj.weight", torch.ones(32, 32), "1 unexpected (state_proj.weight)"),
        ("action_out_proj.bias", torch.ones(7), "action_out_proj.bias is [7], expected [32]"),
        ("action_in_proj.weight", torch.ones(7), "action_in_proj.weight is missing or misshapen"),
        (
            "action_out_proj.bias",
            torch.ones(32, dtype=torch.int8),
            "action_out_proj.bias is quantised or integer",
        ),
        ("action_time_mlp_in.bias", torch.ones(32), "one tensor twice"),
        ("action_out_proj.bias", torch.full((32,), torch.nan), "NaN"),
        (f"{VISION}.embeddings.position_embedding.weight", torch.ones(257, 128), "patches is 257"),
    ],
)
def test_a_wrong_tensor_is_named(checkpoint, name, tensor, cause):
    saved = checkpoint("lerobot-pi05")
    with saved.tensors() as tensors:
        if tensor is None:
            del tensors[f"model.{name}"]
        else:
            tensors[f"model.{name}"] = tensor
    assert_refused(saved, cause)


def test_a_layer_that_only_one_network_has_is_missed_in_the_other(checkpoint):
    saved = checkpoint("lerobot-pi0")
    with saved.tensors() as tensors:
        for name in [name for name in tensors if f"{EXPERT}.layers.2." in name]:
            del tensors[name]
    assert_refused(saved, f"9 missing ({EXPERT}.layers.2.")


@pytest.mark.parametrize(("config", "weights"), [("pi0", "pi05"), ("pi05", "pi0")])
def test_weights_of_the_other_family(checkpoint, restored, config, weights):
    saved = checkpoint(f"lerobot-{config}")
    shutil.copy(restored(f"lerobot-{weights}") / WEIGHTS, saved.folder)
    assert_refused(saved, f"says {config}, but the tensors are those of {weights}")


def test_the_head_stands_in_for_a_tied_embedding(checkpoint):
    saved = checkpoint("lerobot-pi05")
    with saved.tensors() as tensors:
        tensors[HEAD] = tensors.pop(TABLE)
    assert_as_recorded(saved)
    with saved.tensors() as tensors:
        del tensors[HEAD]
    assert_refused(saved, "embed_tokens.weight is missing")


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("lerobot-pi05", {r"^model\.": ""}),
        ("lerobot-pi05", {"time_mlp": "action_time_mlp"}),
        ("lerobot-pi0", {r"\.vision_model": ""}),
        (
            "lerobot-pi0",
            {
                r"paligemma\.model\.language_model": "paligemma.language_model.model",
                r"paligemma\.model\.": "paligemma.",
                r"paligemma\.lm_head": "paligemma.language_model.lm_head",
            },
        ),
    ],
)
def test_other_tensor_spellings(checkpoint, name, spellings):
    saved = checkpoint(name)
    with saved.tensors() as tensors:
        keys = set(tensors)
        for key in keys:
            tensors[reduce(lambda text, rule: re.sub(*rule, text), spellings.items(), key)] = tensors.pop(key)
        assert set(tensors) != keys
    assert_as_recorded(saved)


def test_bf16_weights_equal_the_same_values_in_fp32(checkpoint):
    saved, actions = checkpoint("openpi-pi05"), []
    for dtype in (torch.bfloat16, torch.float32):
        with saved.tensors() as tensors:
            tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items()}
        actions.append(saved.actions())
    np.testing.assert_array_equal(*actions)


@pytest.mark.parametrize(
    "pattern", [WEIGHTS, "config.json", BEFORE, AFTER, "*_normalizer*", "*_unnormalizer*"]
)
def test_a_damaged_or_absent_file_is_named(checkpoint, pattern):
    saved = checkpoint("lerobot-pi05")
    (path,) = saved.folder.glob(pattern)
    for content in (path.read_bytes()[:-20], b"version https://git-lfs.github.com/spec/v1\n", b"[]", b""):
        path.write_bytes(content)
        assert_refused(saved, str(path))
    path.unlink()
    assert_refused(saved, str(path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["lerobot-pi0-relative", "openpi-pi0"])
def test_json_as_windows_saves_it(checkpoint, name, encoding):
    saved = checkpoint(name)
    for path in [*saved.folder.glob("*.json"), *saved.folder.rglob("norm_stats.json")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert_as_recorded(saved)


@pytest.mark.parametrize("name", ["lerobot-pi05", "lerobot-0.3-pi0"])
def test_a_config_with_sorted_keys_has_lost_its_cameras_order(checkpoint, name):
    saved = checkpoint(name)
    path = saved.folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert_refused(saved, "config.json...keys reordered")


def test_a_repeated_key_is_refused(checkpoint):
    saved = checkpoint("lerobot-pi05")
    path = saved.folder / "config.json"
    path.write_text(path.read_text().replace("{", '{"chunk_size": 10,', 1))
    assert_refused(saved, "config.json...'chunk_size' is there twice")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("./no/such/folder", "no such folder"),
        (__file__, "is a file"),
        ("no-such/model", "the hub did not give it"),
        ("random:act", "'act' is not supported"),
    ],
)
def test_a_name_that_is_no_model(name, cause):
    with pytest.raises(LoadError, match=cause):
        Policy.load(name, device="cpu")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"type": "act"}, "'act' is not supported"),
        ({"image_resolution": [448, 448]}, "image_resolution (448, 448)...224"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"chunk_size": 10**9}, "chunk_size"),
        ({"empty_cameras": 10**9}, "empty_cameras"),
        ({"empty_cameras": 14}, "17 cameras; the limit is 16"),
        ({"max_period": float("inf")}, "max_period"),
        ({"use_visual_memory": True}, "use_visual_memory"),
        ({"rtc_training_max_delay": 50}, "rtc_training_max_delay...below chunk_size"),
        ({"use_peft": True}, "adapter_config.json is missing"),
        ({"Use_Visual_Memory": True}, "write 'Use_Visual_Memory' as 'use_visual_memory'"),
        ({"input_features": {}}, "no camera"),
        ({"input_features": {"top": {"type": "VISUAL", "shape": [3]}}}, "top has shape [3]"),
        ({"output_features": {}}, "no 'action'"),
        ({"output_features": {"action": {"type": "ACTION", "shape": []}}}, "action.shape"),
        (
            {"output_features": {"action": {"type": "ACTION", "shape": [7]}}},
            "7 actions...statistics are for 6",
        ),
    ],
)
def test_a_wrong_config_is_named(checkpoint, change, cause):
    saved = checkpoint("lerobot-pi05")
    with saved.json("config.json") as config:
        config |= change
    assert_refused(saved, cause)


def test_an_undated_lerobot_checkpoint_needs_its_version(checkpoint):
    saved = checkpoint("lerobot-pi05")
    with saved.json("config.json") as config:
        del config["use_relative_actions"]
    for file, step in ((BEFORE, "relative_actions_processor"), (AFTER, "absolute_actions_processor")):
        with saved.json(file) as content:
            content["steps"] = [other for other in content["steps"] if other["registry_name"] != step]
    assert_refused(saved, "--lerobot-version 0.4 or 0.5")
    assert_as_recorded(saved, lerobot_version="0.5")


@pytest.mark.parametrize(
    ("file", "alter", "cause"),
    [
        (BEFORE, lambda steps: [*steps, {"registry_name": "image_crop"}], "'image_crop' is unknown"),
        (AFTER, lambda steps: [*steps, {"class": "my.module.Step"}], "steps.3.registry_name"),
        (AFTER, lambda steps: steps[:1] + steps, "'unnormalizer_processor' is unknown or repeated"),
        (AFTER, lambda steps: steps[1:], "must have these steps...unnormalizer_processor"),
        (AFTER, lambda steps: steps[::-1], "in this order: unnormalizer_processor, absolute"),
        (AFTER, lambda steps: steps[:1], "disagree on whether actions are relative"),
        (BEFORE, lambda steps: steps[::-1], "in this order"),
    ],
)
def test_wrong_processor_steps_are_named(checkpoint, file, alter, cause):
    saved = checkpoint("lerobot-pi05-relative")
    with saved.json(file) as content:
        content["steps"] = alter(content["steps"])
    assert_refused(saved, cause)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("normalizer_processor", {"norm_map": {"VISUAL": "MEAN_STD"}}, "normalising images by MEAN_STD"),
        ("normalizer_processor", {"norm_map": {"STATE": "ROBUST"}}, "norm_map.STATE"),
        ("normalizer_processor", {"features": {}}, "observation.state, but does not list it"),
        ("normalizer_processor", {"eps": -1}, "eps"),
        ("relative_actions_processor", {"Enabled": True}, "write 'Enabled' as 'enabled'"),
        ("tokenizer_processor", {"max_length": 10**9}, "max_length"),
        (
            "rename_observations_processor",
            {"rename_map": {"observation.state": "x"}},
            "nothing to observation.state",
        ),
    ],
)
def test_a_wrong_step_setting_is_named(checkpoint, name, change, cause):
    saved = checkpoint("lerobot-pi05")
    with saved.step(name) as step:
        step["config"] |= change
    assert_refused(saved, cause)


def test_the_relative_step_under_its_051_name(checkpoint):
    saved = checkpoint("lerobot-pi05-relative")
    with saved.step("relative_actions_processor") as step:
        step["registry_name"] = "delta_actions_processor"
    assert_as_recorded(saved)


def test_a_base_model_without_statistics(checkpoint):
    saved = checkpoint("lerobot-pi05")
    with saved.step("normalizer_processor") as step:
        del step["state_file"]
    assert_refused(saved, "no statistics for observation.state")


def test_statistics_for_several_robots_are_listed(checkpoint):
    saved = checkpoint("lerobot-pi05")
    with saved.tensors("*_unnormalizer*") as statistics:
        for name in [name for name in statistics if name.startswith("action.")]:
            tensor = statistics.pop(name)
            statistics |= {f"armA.{name}": tensor + 1, f"armB.{name}": tensor.clone()}
    assert_refused(saved, "statistics of action for armA, armB: choose with --statistics")
    assert_refused(saved, "for armA, armB", statistics="armC")
    assert_as_recorded(saved, statistics="armB")
    assert np.abs(saved.actions(statistics="armA") - saved.case.actions).min() > 0.99


def test_a_choice_of_statistics_is_never_ignored(checkpoint):
    assert_refused(checkpoint("lerobot-pi05"), "--statistics armA...only one set", statistics="armA")
    saved = checkpoint("openpi-pi0")
    keep_statistics(saved, "lab/a")
    assert_refused(saved, "lab/b/norm_stats.json are missing...from lab/a", statistics="lab/b")
    shutil.copytree(saved.folder / "assets/lab/a", saved.folder / "assets/lab/b")
    assert_as_recorded(saved, statistics="lab/b")


def test_absent_statistics_never_mean_unchanged(checkpoint):
    saved = checkpoint("lerobot-pi05")
    with saved.tensors("*_unnormalizer*") as statistics:
        del statistics["action.q99"]
    assert_refused(saved, "lacks the statistics action.q01 and action.q99...action.mean")


@pytest.mark.parametrize(
    ("q99", "cause"),
    [
        (torch.full((6,), torch.inf), "NaN or infinity"),
        (torch.full((6,), -9.0), "negative"),
        (torch.ones(5), "[5]"),
    ],
)
def test_wrong_lerobot_statistics_are_named(checkpoint, q99, cause):
    saved = checkpoint("lerobot-pi05")
    with saved.tensors("*_normalizer*") as statistics:
        statistics["observation.state.q99"] = q99
    assert_refused(saved, f"statistics of observation.state...{cause}")


def test_an_unknown_optional_camera(checkpoint):
    assert_refused(checkpoint("lerobot-pi05"), "front...observation.images.top", optional_cameras=["front"])


@pytest.mark.parametrize(
    ("preset", "cause"),
    [
        (None, "--preset is needed...pi05_libero"),
        ("pi0_libero", "not fit this pi05"),
        ("ur5", "choose from...libero...FILE.toml"),
    ],
)
def test_openpi_needs_a_preset_of_its_family(checkpoint, preset, cause):
    assert_refused(checkpoint("openpi-pi05"), cause, preset=preset)


def keep_statistics(saved, *names):
    content = (saved.folder / TROSSEN).read_bytes()
    shutil.rmtree(saved.folder / "assets")
    for name in names:
        (saved.folder / "assets" / name).mkdir(parents=True)
        (saved.folder / "assets" / name / "norm_stats.json").write_bytes(content)


def test_a_fine_tunes_only_statistics_are_taken(checkpoint):
    saved = checkpoint("openpi-pi0")
    keep_statistics(saved, "lab/towels")
    assert_as_recorded(saved)
    assert_refused(saved, "are for 14 values; the preset has 8", preset="libero")


@pytest.mark.parametrize(
    "names", [(), ("lab/a", "lab/b"), ("droid",), ("lerobot/aloha_sim_transfer_cube_human",)]
)
def test_absent_ambiguous_or_another_configs_statistics(checkpoint, names):
    saved = checkpoint("openpi-pi0")
    keep_statistics(saved, *names)
    assert_refused(saved, f"trossen/norm_stats.json are missing...{', '.join(names)}", preset="aloha")


@pytest.mark.parametrize(
    ("actions", "cause"),
    [
        (None, "norm_stats.actions"),
        ({"mean": [0] * 14, "std": [1] * 14, "q01": None, "q99": None}, "no q01 and q99"),
        ({"mean": [0], "std": [1], "q01": [0] * 7, "q99": [1] * 7}, "for 7 values; the preset has 14"),
        ({"mean": [0], "std": [1], "q01": [0] * 14, "q99": [float("nan")] * 14}, "NaN"),
    ],
)
def test_wrong_openpi_statistics_are_named(checkpoint, actions, cause):
    saved = checkpoint("openpi-pi05")
    with saved.json(TROSSEN) as content:
        content["norm_stats"]["actions"] = actions
    assert_refused(saved, cause)


def test_the_converters_horizon_is_obeyed_unless_it_points_to_another_config(checkpoint):
    saved = checkpoint("openpi-pi05")
    (saved.folder / "config.json").write_text(json.dumps({"action_dim": 32, "action_horizon": 16}))
    assert saved.load(preset="aloha").metadata["horizon"] == 16
    assert_refused(saved, "use --preset pi05_droid_finetune or pi05_full_droid_finetune", preset="droid")
