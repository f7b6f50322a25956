"""A family in another package, as docs/adding-a-model.md describes it."""

import json

import pytest
from typer.testing import CliRunner

from qi_models.errors import LoadError
from qi_models.interface import Options
from qi_models.registry import open_model
from qi_server import Policy
from qi_server.cli import app

MODULE = """
from dataclasses import replace
from qi_models import smolvla
from qi_models.interface import Family, Shape

FAMILY = Family("wombat", "A model of another package", __name__, {"libero": Shape("libero", 20)})

def open_random(family, tiny, options):
    return replace(smolvla.open_random(family, tiny, options), family=family)

def open_checkpoint(folder, options):
    return replace(open_random("wombat", True, options), format=folder.name)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*entries):
        (info := tmp_path / "qi_wombat-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: qi-wombat\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("\n".join(["[qi.families]", *entries]))
        (tmp_path / "qi_wombat.py").write_text(MODULE)
        monkeypatch.syspath_prepend(tmp_path)

    return install


def test_it_is_listed_and_served(install, tmp_path):
    install("wombat = qi_wombat:FAMILY")
    assert "wombat" in [
        row["name"] for row in json.loads(CliRunner().invoke(app, ["models", "--json"]).stdout)
    ]
    (folder := tmp_path / "trained").mkdir()
    (folder / "config.json").write_text('{"type": "wombat"}')
    assert open_model(str(folder), Options()).format == "trained"
    policy = Policy.load("random:wombat-tiny", device="cpu")
    assert (policy.metadata["family"], policy.infer(policy.sample)["actions"].shape) == ("wombat", (50, 7))


@pytest.mark.parametrize(
    ("target", "cause"),
    [("qi_absent:FAMILY", "is broken: No module named 'qi_absent'"), ("qi_wombat:FAMILY", "named 'numbat'")],
)
def test_a_broken_one_is_named_and_harms_no_other(install, target, cause):
    install(f"numbat = {target}", f"pi05 = {target}")
    with pytest.raises(LoadError, match=cause):
        open_model("random:numbat", Options())
    assert open_model("random:pi05-tiny", Options()).family == "pi05"
