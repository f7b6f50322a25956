import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import tomlkit
import torch
from packaging.requirements import Requirement

from qi_models.errors import LoadError
from qi_server import Policy
from qi_server.progress import show_progress
from tests.server.live import observe


def test_on_a_cpu_one_thread_does_all_of_torchs_work(monkeypatch):
    threads, linear, observation = set(), torch.nn.functional.linear, observe()

    def watched(*arguments):
        threads.add(threading.get_ident())
        return linear(*arguments)

    monkeypatch.setattr(torch.nn.functional, "linear", watched)
    policy = Policy.load("random:pi05-tiny", device="cpu")
    policy.infer(observation)
    with ThreadPoolExecutor() as other:
        other.submit(policy.infer, observation).result()
    assert len(threads) == 1


def test_unknown_keyword():
    with pytest.raises(LoadError, match="precison"):
        Policy.load("random:pi05-tiny", precison="bf16")


def test_a_jetsons_old_torch_is_kept_by_pip_and_refused_at_load(monkeypatch, pytestconfig):
    listed = tomlkit.parse(pytestconfig.inipath.read_text())["project"]["dependencies"].unwrap()
    needs = [need for need in map(Requirement, listed) if need.name in ("torch", "triton")]
    on_arm = [
        need for need in needs if not need.marker or need.marker.evaluate({"platform_machine": "aarch64"})
    ]
    assert [(need.name, str(need.specifier)) for need in on_arm] == [("torch", "")]
    monkeypatch.setattr(torch, "__version__", "2.5.0a0+872d972e41.nv24.08")
    with pytest.raises(LoadError, match=r"needs 2\.10"):
        Policy.load("random:pi05-tiny", device="cpu")


def test_terminal_gets_a_bar_and_abandoned_work_stops(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with show_progress() as report:
        report("Loading weights", 1, 2)
    assert "Loading weights" in capsys.readouterr().err
    with pytest.raises(CancelledError):
        report("Loading weights", 2, 2)
