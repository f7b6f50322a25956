"""Runs transformers' MiniCPM-V and LeRobot's GR00T parts. LeRobot pins an older transformers, so the one that
has MiniCPM-V lies in a folder of its own, and runs in another process."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from qi_models.layers.embodiments import OneEmbodiment
from qi_models.minicpm_robot.random import FULL
from scripts import recordings
from scripts.recordings import COMMITTED, TOLERANCE, read_cases

RECORD = """
import json, pathlib, sys, torch, record_minicpm_robot as script
script.main(out := pathlib.Path(sys.argv[1]))
with torch.device("meta"):
    model = script.Model(*json.loads(sys.argv[2]))
(out / "shapes.json").write_text(json.dumps({name: tensor.shape for name, tensor in model.saved().items()}))
"""
BACKBONE = {
    "vision_config": {
        **{"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27},
        **{"num_attention_heads": 16, "patch_size": 14, "image_size": 980},
    },
    "text_config": {
        **{"model_type": "qwen3_5_text", "vocab_size": 248094, "num_hidden_layers": 24},
        **{"hidden_size": 1024, "intermediate_size": 3584},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    },
}
HEAD = {"layers": 16, "heads": 12, "hidden": 1024, "leading": 32, "positions": 1024, "embodiments": 32}


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    paths = os.pathsep.join(
        map(str, (Path(sys.prefix, "transformers-5.7"), Path(recordings.__file__).parent))
    )
    command = [sys.executable, "-c", RECORD, folder, json.dumps([BACKBONE, HEAD])]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    return folder


def test_the_committed_recordings_and_the_full_sizes_are_the_references(fresh):
    """One test, so that parallel workers do not each record."""
    for name in ("transformers-minicpm_robot", "transformers-minicpm_robot-unnumbered"):
        for new, old in zip(read_cases(fresh / name), read_cases(COMMITTED / name), strict=True):
            assert new._replace(actions=None) == old._replace(actions=None)
            np.testing.assert_allclose(new.actions, old.actions, rtol=0, atol=TOLERANCE, err_msg=new.name)
    shapes = {name: tuple(shape) for name, shape in json.loads((fresh / "shapes.json").read_text()).items()}
    assert OneEmbodiment(SimpleNamespace(shapes=shapes, files=()), 31).shapes == FULL.shapes()
