"""One call over several processes, which stand in for GPUs and meet through gloo."""

import gc
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from qi_kernels.graphs import capture
from qi_kernels.ops import Ops
from qi_models.errors import LoadError, RequestError
from qi_models.interface import Options
from qi_models.registry import open_model
from qi_models.shares import Share
from qi_server import Policy
from qi_server.ranks import sums as rank_sums
from qi_server.ranks.team import Team
from qi_server.samples import sample_observation
from qi_server.settings import PolicySettings
from qi_server.verify import encode, run_calls
from tests.server.live import load, stock_client, until

TINY = "random:cosmos3-tiny"


def alone():
    return load("cosmos3", steps=2)


def observations():
    """The last has the first's prompt, and continues a chunk."""
    inputs = alone().metadata["inputs"]
    made = [sample_observation(inputs, seed, "lift " * (1 + seed % 2)) | {"seed": seed} for seed in range(3)]
    return [*made[:2], made[2] | {"committed_actions": np.ones((8, 8)), "inference_delay": 3}]


def assert_as_one_process(policy):
    for observation in observations():
        expected = alone().infer(observation)["actions"]
        np.testing.assert_allclose(policy.infer(observation)["actions"], expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_two_branches_apart_equal_one_process_until_a_rank_stalls():
    policy = Policy.load(TINY, device="cpu", steps=2, guidance_parallel=True)
    assert_as_one_process(policy)

    (follower,) = policy.engine.team.processes
    policy.engine.seconds = 0.5
    follower.send_signal(signal.SIGSTOP)
    for _ in range(2):
        with pytest.raises(
            RequestError, match=r"2 ranks have stopped, because one did not answer within 0\.5 s"
        ):
            policy.infer(observations()[0])
    until(lambda: follower.poll() is not None)


@pytest.mark.slow
def test_four_ranks_equal_one_process_until_one_dies_in_a_call():
    policy = Policy.load(TINY, device="cpu", steps=2, guidance_parallel=True, tensor_parallel=2, max_batch=2)
    assert_as_one_process(policy)
    calls = encode(policy, observations()[:2])
    policy.engine.upload(*calls)
    together = policy.engine.run_batch(calls[0].variant)
    np.testing.assert_allclose(together, run_calls(alone().engine, calls), rtol=0, atol=1e-4)

    followers = policy.engine.team.processes
    sockets = [each for process in followers for each in psutil.Process(process.pid).net_connections()]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    followers[2].send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(1) as caller:
        call = caller.submit(policy.infer, observations()[0])
        until(policy.engine_lock.locked)
        followers[2].kill()
        with pytest.raises(RequestError, match="4 ranks have stopped, because rank 3 ended on signal 9"):
            call.result(60)
    until(lambda: all(process.poll() is not None for process in followers))


@pytest.mark.slow
def test_a_server_of_split_layers_equals_one_process_and_exits_when_a_rank_is_lost():
    command = [
        sys.executable,
        "-m",
        "qi_server",
        "serve",
        TINY,
        "--device=cpu",
        "--port=0",
        "--steps=2",
        "--tensor-parallel=2",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = next(line for line in server.stderr if "Ready at" in line)
            with stock_client(ready.split("Ready at ")[1].split(": ")[0]) as client:
                assert client.get_server_metadata()["tensor_parallel"] == 2
                assert_as_one_process(client)
            (follower,) = psutil.Process(server.pid).children()
            follower.kill()
            assert server.wait(60) == 1
            assert server.stderr.read().endswith("2 ranks have stopped, because rank 1 ended on signal 9\n")
        finally:
            server.kill()


@pytest.mark.slow
def test_a_rank_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setattr("qi_server.policy.open_model", lambda _, options: open_model(TINY, options))
    with pytest.raises(LoadError, match="rank 1 failed: the model family 'wombat' is not supported"):
        Policy.load("random:wombat", device="cpu", guidance_parallel=True)


@pytest.mark.slow
def test_a_follower_ends_with_the_first_rank():
    team = Team(2)
    team._is_closed = True  # As if this process had died: nothing watches, and its end of the pipe closes.
    until(lambda: not team.watcher.is_alive())
    team._pipes.clear()
    gc.collect()
    assert team.processes[0].wait(60) == 0


def test_a_first_rank_that_stays_stuck_after_a_loss_exits():
    program = """
import time
from qi_server.ranks import team
team.RELEASE_SECONDS, ranks = 0.1, team.Team(2)
with ranks.working(60):
    ranks.processes[0].kill()
    time.sleep(60)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=50)
    assert result.returncode == 1 and "rank 1 ended on signal 9" in result.stderr
    assert result.stderr.endswith("can only exit\n")


@pytest.mark.parametrize("code", [None, torch.int8])
def test_a_part_holds_its_share_of_each_layer_in_the_same_precision(code, monkeypatch):
    monkeypatch.setattr("qi_kernels.ops.SMALLEST_NARROWED", 32)
    model, ops, sums = open_model(TINY, Options()), Ops(torch.device("cpu"), torch.float32, code), []
    whole, part = model.build(ops), Share(1, 4, rank=3).build(model, ops, sums.append, sums.append)
    for name in ("qkv", "out", "gate_up", "down"):
        theirs, ours = (getattr(network.video.layers[1](), name).matrix for network in (whole, part))
        assert ours.untyped_storage().nbytes() == theirs.nbytes // 4 and type(ours) is torch.Tensor
    part.text(torch.ones(9, dtype=torch.int32))
    assert len(sums) == 4


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("random:pi05-tiny", {"tensor_parallel": 2}, "are not for pi05"),
        (TINY, {"tensor_parallel": 3}, "must divide the model's 4 key heads"),
        (TINY, {"guidance_parallel": True, "guidance": 1}, "only one branch"),
        (TINY, {"guidance_parallel": True, "predict_frames": True}, "predict_frames is only for"),
        (TINY, {"guidance_parallel": True, "weight_updates": True}, "weight_updates is only for"),
        (open_model(TINY, Options()), {"guidance_parallel": True}, "give its name"),
    ],
)
def test_what_cannot_be_shared_is_refused(model, settings, cause):
    with pytest.raises(LoadError, match=cause):
        Policy(model, PolicySettings(device="cpu", **settings))


@pytest.mark.gpu
def test_nccl_sums_inside_a_graph_and_can_be_aborted(tmp_path):
    """All that one GPU can show: a group of one rank, whose sum is its own term."""
    store, values = torch.distributed.FileStore(str(tmp_path / "store")), torch.ones(8, device="cuda")
    group = rank_sums._connect(store, 0, 1, values.device, None)
    with torch.cuda.stream(torch.cuda.Stream()):
        group.allreduce([values]).wait()
        graph = capture(lambda: group.allreduce([values.mul_(3)]).wait())
        graph.replay()
        assert values.tolist() == [3] * 8
    del graph
    group.abort()
