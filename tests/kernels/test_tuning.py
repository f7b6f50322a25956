from dataclasses import replace

import pytest
import torch

from qi_kernels.device import Gpu
from qi_kernels.tactics import Site
from qi_kernels.tuned import TunedOps
from qi_kernels.tuning import TacticCache, Tuner

ORIN = Gpu("Orin", 87, 16, 163 * 1024)
SITE = Site("none", 16, 2048, 1024)


def cache_for(folder, gpu=ORIN, dtype=torch.float16):
    return TacticCache(TunedOps(torch.device("cpu"), dtype, gpu), folder)


@pytest.fixture
def saved(tmp_path):
    cache = cache_for(tmp_path)
    cache.ops.tactics[SITE] = cache.ops.candidates(SITE)[2]
    cache.save()
    return cache


def test_a_choice_is_found_again(saved, tmp_path):
    assert cache_for(tmp_path).find(SITE) == saved.ops.tactics[SITE]
    assert cache_for(tmp_path).find(SITE._replace(rows=32)) is None


@pytest.mark.parametrize("change", [{"name": "Other"}, {"sms": 8}, {"portable": True}, {"capability": 80}])
def test_another_gpu_tunes_again(saved, tmp_path, change):
    assert cache_for(tmp_path, replace(ORIN, **change)).find(SITE) is None


def test_another_precision_or_library_tunes_again(saved, tmp_path, monkeypatch):
    assert cache_for(tmp_path, dtype=torch.bfloat16).find(SITE) is None
    monkeypatch.setattr("triton.__version__", "9.9.9")
    assert cache_for(tmp_path).find(SITE) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda _: b"\xff\x00",
        lambda _: b"[1]",
        lambda text: text.replace(b"256", b"999"),
    ],
)
def test_a_damaged_cache_is_rebuilt(saved, tmp_path, damage):
    whole = saved.path.read_bytes()
    saved.path.write_bytes(damage(whole))
    cache = cache_for(tmp_path)
    assert cache.find(SITE) is None
    cache.ops.tactics = saved.ops.tactics
    cache.save()
    assert saved.path.read_bytes() == whole


def test_an_unwritable_cache_is_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = cache_for(tmp_path / "file")
    cache.ops.tactics[SITE] = cache.ops.candidates(SITE)[0]
    cache.save()
    assert "will tune again" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(("seconds", "timed"), [(0, False), (600, True)])
def test_the_search_keeps_to_its_limit(tmp_path, caplog, seconds, timed):
    caplog.set_level("DEBUG", "qi_kernels.tuning")
    ops = TunedOps(torch.device("cuda"), torch.bfloat16, Gpu.current())
    with torch.cuda.stream(torch.cuda.Stream()):
        x, weight = torch.randn(1, 16, 1024).cuda().bfloat16(), ops.pack(torch.randn(2048, 1024).cuda())
        Tuner(ops, TacticCache(ops, tmp_path), seconds).tune(lambda: ops.linear(x, weight))
    assert ops.tactics[SITE] in ops.candidates(SITE)
    assert caplog.text.count(" ms") == timed * len(ops.candidates(SITE))
