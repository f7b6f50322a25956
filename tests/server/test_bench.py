import json

import pytest
import torch
from typer.testing import CliRunner

from qi_kernels.ops import Ops
from qi_models.interface import Options
from qi_models.pi.network import Variant
from qi_models.registry import open_model
from qi_server.bench.floors import Rates, Work, count_work
from qi_server.bench.run import make_observations
from qi_server.bench.timing import median_interval
from qi_server.cli import app
from qi_server.policy import Policy

TINY = ["bench", "random:pi05-tiny", "--device", "cpu", "--calls", "5", "--steps", "2"]


def test_json_has_every_figure():
    result = CliRunner().invoke(app, [*TINY, "--frame", "64x48", "--batch", "3", "--ladder", "--json"])
    figures = json.loads(result.stdout)
    assert 0 < figures["p50_ms"] <= figures["p99_ms"]
    assert all(figures[key] > 0 for key in ("wire_p50_ms", "samples_per_s", "peak_gb", "ready_s"))
    assert figures["rel_error"] < 1e-5
    assert list(figures["stages"]) == ["vision", "language", "action", "total"]
    assert list(figures["ladder_ms"]) == ["eager"]
    assert list(figures["batch_ms"]) == ["1", "2", "3"]


def test_report_calls_the_boards_floors_estimates():
    report = CliRunner().invoke(app, TINY).stdout
    assert all(word in report for word in ("p50_ms", "language", "thor_floor_ms", "estimates"))


@pytest.mark.parametrize(
    ("flags", "cause"), [(["--shape", "moon"], "libero"), (["--frame", "0x9"], "WIDTHxHEIGHT")]
)
def test_bad_flags_name_the_cause(flags, cause):
    result = CliRunner().invoke(app, [*TINY, *flags])
    assert result.exit_code and cause in result.output


def test_prompts_have_the_shapes_token_count():
    policy = Policy.load("random:pi05-tiny", preset="aloha", device="cpu", steps=1)
    for observation in make_observations(policy, 128):
        read = policy.reader.read(observation)
        assert policy.model.processor.count_tokens(read.prompt, read.state) == 128


def test_work_of_a_full_model_follows_from_its_sizes():
    model = open_model("random:pi05", Options(preset="libero", steps=1))
    work = count_work(model, Variant(2, 16), Ops(torch.device("meta"), torch.bfloat16))
    layer = 2048 * (2560 + 2048 + 3 * 16384)
    attention = 4 * 528 * 528 * 2048
    expected = 17 * (2 * 528 * layer + attention) + 2 * 528 * 2048 * 512
    assert sum(part.operations for part in work["language"]) == expected


def test_each_operation_meets_its_own_limit():
    assert Rates(tflops=1, gb_per_s=1).floor_ms([Work(3e9, 1e6), Work(1e9, 2e6)]) == 3 + 2


def test_median_interval():
    assert median_interval(range(1, 101)) == (40, 61)
