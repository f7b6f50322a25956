"""Exports of checkpoints that the training stacks saved, in ONNX Runtime, against those checkpoints."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from qi_models.errors import LoadError
from qi_models.exports import writer
from qi_models.interface import Options
from qi_server import Policy
from qi_server.cli import app
from qi_server.samples import sample_observation
from scripts import fastwam_recordings
from scripts.recordings import COMMITTED, TOLERANCE, draw_observation, read_cases, restore_checkpoint
from tests.server.live import serve, stock_client

STEPS = 2
"""Tracing takes as long again for each."""
CASES = read_cases(COMMITTED / "lerobot-pi05-relative")[:3]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The checkpoint lies inside the export, so that a copy of it can be altered."""
    folder = tmp_path_factory.mktemp("pi05")
    source, export = (
        restore_checkpoint(COMMITTED / "lerobot-pi05-relative", folder / "source"),
        folder / "export",
    )
    command = f"-m qi_server export source --onnx --out export --steps {STEPS}".split()
    assert "Wrote export" in subprocess.check_output([sys.executable, *command], cwd=folder, text=True)
    assert json.loads((export / "qi_export.json").read_text())["source"] == str(source)
    source.rename(export / "checkpoint")
    edit(export / "qi_export.json", source="checkpoint")
    return export


@pytest.fixture
def export(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "moved")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_actions(ask, plain, observations):
    """Each is also asked to continue the chunk before."""
    motion = {}
    for observation in observations:
        for message in (observation, observation | motion):
            actions = plain.infer(message)["actions"]
            np.testing.assert_allclose(ask(message)["actions"], actions, rtol=0, atol=TOLERANCE)
        motion = {"committed_actions": actions[1:], "inference_delay": 2}


def test_pi05_is_served_through_onnx_runtime(exported):
    policy = Policy.load(exported)
    plain = Policy.load(exported / "checkpoint", device="cpu", steps=STEPS)
    assert policy.metadata == plain.metadata | {"onnx_providers": ["CPUExecutionProvider"]}
    assert type(policy.engine.network).__name__ == "OnnxNetwork"
    with serve(policy) as url, stock_client(url) as client:
        assert_same_actions(
            client.infer, plain, [draw_observation(case.outline, case.name) for case in CASES]
        )


def test_each_number_of_cameras_has_a_graph_and_they_share_the_weights(tmp_path):
    settings = {"steps": STEPS, "optional_cameras": ["observation.images.wrist"]}
    writer.write_export("random:pi0-tiny", Options(**settings), tmp_path)
    policy, plain = Policy.load(tmp_path), Policy.load("random:pi0-tiny", device="cpu", **settings)
    assert sorted(path.name for path in tmp_path.glob("*.onnx")) == ["cameras-1.onnx", "cameras-2.onnx"]
    assert (tmp_path / "weights.bin").stat().st_size < 1.5 * 4 * plain.model.parameters
    both = sample_observation(plain.metadata["inputs"], 0, "go " * 40, (90, 30)) | {"seed": 0}
    assert_same_actions(
        policy.infer, plain, [both, both | {"observation.images.wrist": None, "prompt": "go"}]
    )


def test_fastwam_is_served_through_onnx_runtime(tmp_path):
    recordings, restore = fastwam_recordings.COMMITTED, fastwam_recordings.restore
    parts = restore(recordings / fastwam_recordings.PARTS, tmp_path / "parts")
    source, cases = (
        restore(recordings / "lerobot", tmp_path / "source", parts),
        read_cases(recordings / "lerobot"),
    )
    settings = {"steps": STEPS, "cache_dir": tmp_path, "tasks": [case.outline["task"] for case in cases]}
    plain = Policy.load(source, device="cpu", **settings)
    writer.write_export(str(source), Options(**settings), tmp_path / "export")
    policy = Policy.load(tmp_path / "export", **settings)
    assert_same_actions(policy.infer, plain, [draw_observation(case.outline, case.name) for case in cases])


def test_the_docs_program_runs_a_graph_without_qi(exported):
    page = (COMMITTED.parents[2] / "docs/onnx.md").read_text()
    program = page.partition("```python\n")[2].partition("```")[0]
    program += "import onnx; onnx.checker.check_model('cameras-3.onnx', full_check=True)"
    subprocess.run([sys.executable, "-c", program], cwd=exported, check=True)


def scramble_weights(export):
    weights = np.memmap(export / "weights.bin", np.float32)
    weights[len(weights) // 4 : len(weights) // 2] *= -1


def change_statistics(pattern):
    def change(export):
        (path,) = export.glob(f"checkpoint/{pattern}*.safetensors")
        save_file({name: values + 0.5 for name, values in load_file(path).items()}, path)

    return change


@pytest.mark.parametrize(
    "damage, reason",
    [
        (scramble_weights, "from the plain network's"),
        (change_statistics("policy_pre"), "now give other tokens"),
        (change_statistics("policy_post"), "now give other robot_actions"),
        (lambda export: (export / "weights.bin").write_bytes(b"short"), "ONNX Runtime cannot load"),
        (lambda export: (export / "cameras-3.onnx").write_text("version https://git-lfs"), "cannot load"),
        (lambda export: (export / "cameras-3.safetensors").unlink(), "its probes cannot be run"),
        (lambda export: shutil.rmtree(export / "checkpoint"), "the source that .* names cannot be opened"),
        (lambda export: edit(export / "qi_export.json", source="."), "its source is an export"),
        (lambda export: edit(export / "qi_export.json", version=2), "version: Input should be 1"),
        (lambda export: edit(export / "qi_export.json", options={"x": 1}), "'x' is not an option"),
        (lambda export: edit(export / "qi_export.json", buffers={}), "its probes cannot be run"),
    ],
)
def test_an_export_that_is_damaged_or_out_of_date_is_not_served(export, damage, reason):
    damage(export)
    with pytest.raises(LoadError, match=reason):
        Policy.load(export)


@pytest.mark.parametrize(
    "settings, reason",
    [
        ({"steps": 3}, "was exported with steps 2, not 3"),
        ({"dit_cache": [1]}, "was exported with reused_steps"),
        ({"precision": "bf16"}, "in fp32"),
        ({"precision": "int8"}, "in fp32"),
        ({"predict_frames": True}, "holds only what the actions need"),
        ({"max_batch": 2}, "max_batch: got 2, and an ONNX export"),
        ({"weight_updates": True}, "weight_updates"),
        ({"warm_start": 1}, "warm_start"),
        ({"onnx_providers": ["Other"]}, "--onnx-provider Other: this ONNX Runtime has"),
    ],
)
def test_a_setting_that_the_graphs_cannot_follow_is_refused(exported, settings, reason):
    with pytest.raises(LoadError, match=reason):
        Policy.load(exported, **settings)


def test_an_export_that_cannot_be_made_leaves_nothing(exported, tmp_path):
    (tmp_path / "mine").write_text("kept")
    for arguments, reason in (
        (["random:pi05-tiny"], "name the format"),
        (["random:pi05-tiny", "--onnx", "--out", tmp_path], "is not empty"),
        (["random:pi05-tiny", "--onnx", "--out", tmp_path / "mine/below"], "cannot be written"),
        (["random:smolvla-tiny", "--onnx", "--out", tmp_path / "new"], "cannot be exported"),
        ([exported, "--onnx", "--out", tmp_path / "new"], "cannot be exported"),
    ):
        result = CliRunner().invoke(app, ["export", *map(str, arguments)])
        assert result.exit_code == 1 and reason in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
