"""`qi inspect`."""

import numpy as np
import pytest

from qi_models.paligemma.jax import JaxTensors
from qi_models.weights import Loader
from tests.server.live import serve


@pytest.mark.parametrize(
    ("name", "format", "shape"),
    [
        ("lerobot-pi05-relative", "LeRobot 0.5 or later", (12, 6)),
        ("lerobot-pi0-lora", "LeRobot 0.5 or later with LoRA", (50, 6)),
        ("lerobot-0.3-pi0-aloha", "LeRobot 0.3", (12, 14)),
        ("openpi-pi0", "openpi PyTorch", (50, 14)),
        ("openpi-jax-pi05", "openpi JAX", (15, 8)),
    ],
)
def test_it_reads_no_weight_and_its_snippet_works_as_printed(
    qi, checkpoint, monkeypatch, capsys, name, format, shape
):
    saved = checkpoint(name)
    policy, preset = saved.load(), saved.case.settings.get("preset")
    monkeypatch.delattr(Loader, "_read")
    monkeypatch.delattr(JaxTensors, "read")
    command = ("inspect", saved.folder, *(("--preset", preset) if preset else ()))
    with serve(policy, api_key="key") as url:
        monkeypatch.setenv("QI_PORT", url.rpartition(":")[2])
        monkeypatch.setenv("QI_API_KEY", "key")
        text, facts = qi(*command).stdout, qi(*command, "--json").facts
        exec(text[text.index("import os") :], {})
    assert capsys.readouterr().out == f"{shape}\n"
    assert text.endswith(facts["snippet"])
    assert (facts["format"], facts["inputs"]) == (format, policy.metadata["inputs"])


def test_ranges_relative_actions_and_joints_that_never_moved(qi, checkpoint):
    saved = checkpoint("lerobot-pi05-relative")
    with saved.tensors("*_normalizer*") as statistics:
        low, high = statistics["observation.state.min"], statistics["observation.state.max"]
        high[3] = low[3]
    facts = qi("inspect", saved.folder, "--json").facts
    np.testing.assert_allclose(
        [[joint["low"], joint["high"]] for joint in facts["state"]], np.stack([low, high], 1), rtol=1e-6
    )
    assert [joint["name"] for joint in facts["actions"] if not joint["relative"]] == [
        "Left_Gripper.pos",
        "lift.pos",
        "right_gripper.pos",
    ]
    assert qi("inspect", saved.folder).stdout.count("never moved") == 1


def test_the_memory_of_a_full_size_model(qi):
    memory = qi("inspect", "random:pi05", "--json").facts["memory_bytes"]
    assert 6.2e9 < memory["bf16"] < 7.5e9 < 12.4e9 < memory["fp32"]


def test_a_checkpoints_names_stay_text(qi, checkpoint):
    saved, key = checkpoint("lerobot-pi0"), "top'\"\n\x1b[2J{0}"
    with saved.step("rename_observations_processor") as step:
        step["config"]["rename_map"] = {key: "observation.images.top"}
    text, scope = qi("inspect", saved.folder).stdout, {}
    exec(text[text.index("import os") : text.index("with connect")], scope)
    assert (key in scope["observation"], "\x1b" in text) == (True, False)


def test_what_cannot_be_served_is_refused_alike(qi, checkpoint):
    result = qi("inspect", checkpoint("openpi-jax-pi05").folder)
    assert (result.exit_code, "--preset is needed" in result.stderr) == (1, True)
