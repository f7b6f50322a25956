"""What the event loop does itself when the model is on a GPU, and what it leaves to threads."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest

from qi_server import Policy, polling
from qi_server.client import connect
from qi_server.samples import sample_observation
from tests.server.live import TOP, get, load, observe, poll_as_a_gpu, scrape, serve, until


def png(image):
    file = io.BytesIO()
    PIL.Image.fromarray(image).save(file, "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("frame", "preparer"),
    [
        (np.zeros((224, 224, 3), np.uint8), "qi-loop"),
        (np.zeros((1080, 1920, 3), np.uint8), "qi-worker"),
        (png(np.zeros((48, 64, 3), np.uint8)), "qi-worker"),
    ],
    ids=["small", "large", "compressed"],
)
def test_only_slow_preparation_leaves_the_loop(monkeypatch, frame, preparer):
    policy, observation, threads = load(), observe() | {TOP: frame}, []
    expected = policy.infer(observation)["actions"]

    def watch(owner, name):
        method = getattr(owner, name)
        note = lambda: threads.append(threading.current_thread().name.partition("_")[0])  # noqa: E731
        monkeypatch.setattr(owner, name, lambda *arguments: note() or method(*arguments))

    poll_as_a_gpu(policy, monkeypatch)
    watch(policy.reader, "read")
    watch(policy.engine, "launch")
    with serve() as url, connect(url) as client:
        np.testing.assert_array_equal(client.infer(observation)["actions"], expected)
    assert threads == [preparer, "qi-loop"]


def test_the_loop_never_waits_for_a_program_that_also_calls_the_policy(monkeypatch):
    policy = load()
    poll_as_a_gpu(policy, monkeypatch)
    with serve() as url, connect(url) as client, ThreadPoolExecutor() as robot:
        with policy.engine_lock:
            with policy.prepare(observe()), policy.prepare(observe()):
                reply = robot.submit(client.infer, observe(1))
                until(lambda: scrape(url)["qi_requests_total",])
            until(lambda: not policy.is_idle())
            assert get(url, "/healthz")[0] == 200
            assert not reply.done()
        np.testing.assert_array_equal(reply.result()["actions"], policy.infer(observe(1))["actions"])


def test_a_fault_that_the_poll_finds_frees_the_engine(monkeypatch):
    def faulted():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with serve() as url, connect(url) as client:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="server failed"):
            patch.setattr(load().engine, "is_polled", True)
            patch.setattr(load().engine, "is_done", faulted)
            client.infer(observe())
        assert "actions" in client.infer(observe())


def test_at_real_time_priority_the_loop_naps_and_after_a_while_it_sleeps(monkeypatch):
    naps = []
    poll_as_a_gpu(load(), monkeypatch)
    monkeypatch.setattr("os.sched_setscheduler", lambda *_: None)
    monkeypatch.setattr(polling, "sleep", naps.append)
    with serve(realtime_priority=1, poll_ms=20) as url, connect(url) as client:
        client.infer(observe())
        until(lambda: len(naps) == (get(url, "/healthz"), len(naps))[1])
    assert naps


@pytest.mark.gpu
@pytest.mark.parametrize("max_batch", [1, 4])
def test_clients_that_overlap_on_a_gpu_each_get_their_own_actions(tmp_path, max_batch):
    policy = Policy.load("random:pi05-tiny", tuning_seconds=0, cache_dir=tmp_path, max_batch=max_batch)
    frames = [(48, 64), (224, 224), (1080, 1920)] * 10
    observations = [
        sample_observation(policy.metadata["inputs"], seed, frame=frame) | {"seed": seed}
        for seed, frame in enumerate(frames)
    ]
    expected = [policy.infer(observation)["actions"] for observation in observations]

    def ask(observation):
        with connect(url) as client:
            return client.infer(observation)["actions"]

    assert policy.engine.is_polled
    with serve(policy) as url, ThreadPoolExecutor(8) as robots:
        errors = np.abs(np.subtract(list(robots.map(ask, observations)), expected)).mean((1, 2))
    # A batch may take other kernels, which round otherwise. Another's actions would be far off.
    apart = np.abs(np.diff(expected, axis=0)).mean()
    assert errors.max() <= (0.05 * apart if max_batch > 1 else 0)
