"""Runs LeRobot's SmolVLA, GR00T and pi0-FAST. These tests need Python 3.12 and the `reference` group."""

from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from lerobot.policies.factory import get_policy_class, make_policy_config
from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config
from lerobot.policies.pi0_fast.modeling_pi0_fast import PI0FastPytorch
from lerobot.policies.smolvla import smolvlm_with_expert
from transformers import SmolVLMConfig

from qi_models import groot, pi0_fast, smolvla
from qi_models.groot.config import Architecture, Backbone
from qi_models.interface import Options
from qi_models.layers.embodiments import OneEmbodiment
from qi_models.paligemma.tensors import FULL
from qi_models.weights import renamed
from qi_server import Policy
from qi_server.checks.record_reference import open_lerobot
from qi_server.checks.report import Plan, run_checks
from scripts import recordings
from scripts.first_difference import compare
from scripts.recordings import COMMITTED, FAST_PARTS, TOLERANCE, draw_observation, read_cases

FAMILIES = ["smolvla", "groot", "pi0_fast"]
SIDE_PARTS = {"pi0_fast": {name: FAST_PARTS / name for name in ("tokenizer", "action_tokenizer")}}


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patches:
        patches.syspath_prepend(Path(recordings.__file__).parent)
        yield {family: import_module(f"record_{family}") for family in FAMILIES}


@pytest.fixture(scope="module")
def fresh(scripts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for script in scripts.values():
        script.main(folder)
    return folder


@pytest.fixture
def reference(scripts, fresh, monkeypatch):
    """LeRobot on a fresh checkpoint, which is the working directory."""
    with ExitStack() as stack:

        def enter(family):
            monkeypatch.chdir(fresh / f"lerobot-{family}/checkpoint")
            stack.enter_context(scripts[family].stand_ins())
            case = read_cases(fresh / f"lerobot-{family}")[0]
            return open_lerobot(".", "cpu"), draw_observation(case.outline, case.name)

        yield enter


@pytest.mark.parametrize("family", FAMILIES)
def test_qi_and_the_committed_recordings_equal_lerobot_on_what_it_just_saved(fresh, family):
    folders = sorted(fresh.glob(f"*-{family}*"))
    assert [folder.name for folder in folders] == sorted(
        folder.name for folder in COMMITTED.glob(f"*-{family}*") if "openpi" not in folder.name
    )
    for folder in folders:
        for new, old in zip(read_cases(folder), read_cases(COMMITTED / folder.name), strict=True):
            assert new._replace(actions=None) == old._replace(actions=None)
            np.testing.assert_allclose(new.actions, old.actions, rtol=0, atol=TOLERANCE, err_msg=new.name)
            policy = Policy.load(
                folder / "checkpoint", device="cpu", **new.settings, **SIDE_PARTS.get(family, {})
            )
            actions = policy.infer(draw_observation(new.outline, new.name))["actions"]
            np.testing.assert_allclose(actions, new.actions, rtol=0, atol=TOLERANCE, err_msg=new.name)


@pytest.mark.parametrize("family", ["smolvla", "groot"])
def test_verify_passes_against_the_users_script(reference, family):
    reference(family)
    recordings.record_reference("lerobot", Path.cwd().parent, "--device", "cpu")
    _, result = run_checks(Policy.load(".", device="cpu"), Plan("../reference.mcap"))
    assert result.passed and result.largest.max() < TOLERANCE


@pytest.mark.parametrize(
    ("family", "broken", "named"),
    [
        ("smolvla", "lm_expert.layers.1.self_attn.k_proj", "lm_expert.layers.1.self_attn.o_proj"),
        (
            "groot",
            "language_model.layers.1.post_attention_layernorm",
            "language_model.layers.1.mlp.down_proj",
        ),
        ("pi0_fast", "encoder.layers.1.mlp.fc1", "encoder.layers.1.mlp.fc2"),
    ],
)
def test_the_first_differing_layer_is_named(reference, family, broken, named):
    (stack, observation), options = reference(family), Options(**SIDE_PARTS.get(family, {}))
    assert compare(stack, ".", observation, options) is None
    (module,) = (module for name, module in stack.module.named_modules() if name.endswith(broken))
    module.register_forward_hook(lambda _, inputs, output: 1.05 * output)
    # With a fault, pi0-FAST writes no chunk, which LeRobot would raise.
    stack.module.config.validate_action_token_prefix = False
    difference = compare(stack, ".", observation, options)
    assert difference.module.endswith(named) and difference.run == 0, difference


def shapes_of(module, rename):
    tensors = module.state_dict()
    return {name: tuple(tensors[key].shape) for name, key in rename(list(tensors)).items()}


def test_full_size_smolvla(scripts):
    """The backbone's sizes are those of SmolVLM2-500M-Video-Instruct's config.json."""
    text = {
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
    }
    vision = {"hidden_size": 768, "image_size": 512, "patch_size": 16, "num_attention_heads": 12}
    backbone = SmolVLMConfig(text_config=text | {"vocab_size": 49280}, vision_config=vision, scale_factor=4)
    config = make_policy_config("smolvla", device="cpu")
    with (
        scripts["smolvla"].stand_ins(),
        patch.object(smolvlm_with_expert.AutoConfig, "from_pretrained", return_value=backbone),
        torch.device("meta"),
    ):
        policy = get_policy_class("smolvla")(config)
    assert shapes_of(policy, partial(renamed, smolvla.tensors.canonical_name)) == smolvla.random.FULL.shapes()


def test_full_size_groot():
    with torch.device("meta"):
        model = GR00TN17(GR00TN17Config(), load_backbone_weights=False)
    file = SimpleNamespace(shapes=shapes_of(model, groot.tensors.canonical_names), files=())
    full = groot.random.FULL
    assert OneEmbodiment(file, 31).shapes == full.shapes()
    # No shape records these.
    assert Architecture.model_validate(model.config.to_dict()) == full.architecture
    assert Backbone.model_validate(model.backbone.model.config.to_dict()) == full.backbone


def test_full_size_pi0_fast():
    config = make_policy_config("pi0_fast", device="cpu")
    with torch.device("meta"):
        model = PI0FastPytorch(config)
    assert shapes_of(model, pi0_fast.canonical_names) == pi0_fast.Sizes(FULL, is_tied=False).shapes()
