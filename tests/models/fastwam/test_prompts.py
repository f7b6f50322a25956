"""The text encoder's caches, and that no robot waits for another's prompt."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qi_models.errors import LoadError, RequestError
from qi_models.fastwam import prompts
from qi_models.fastwam.prompts import MAX_WAITING, MEMORY_ENTRIES, DiskCache, PromptCache, encode_apart
from qi_server import Policy
from qi_server.client import connect
from qi_server.samples import sample_observation
from tests.server.live import get, raw_stream, serve, until


class Encoder:
    """Notes its batches, and can be held or broken."""

    def __init__(self, encode=lambda batch: [np.full((len(ids), 4), ids[0], np.float32) for ids in batch]):
        self.encode, self.batches, self.gate, self.is_broken = encode, [], threading.Event(), False
        self.gate.set()

    def __call__(self, batch):
        self.batches.append(list(batch))
        assert self.gate.wait(60)
        if self.is_broken:
            raise RuntimeError("out of memory")
        return self.encode(batch)


def test_memory_keeps_the_tasks_and_the_latest_prompts():
    encoder, task, used = Encoder(), (-1,), (-2,)
    cache = PromptCache(encoder, [task])
    cache.learn([task, used]).result()
    for index in range(2 * MEMORY_ENTRIES):
        assert cache.rows((index,))[0, 0] == index
        assert cache.learn([used]) is None
    assert len(encoder.batches) == 1 + 2 * MEMORY_ENTRIES
    assert cache.learn([task, *((index,) for index in range(MEMORY_ENTRIES + 1, 2 * MEMORY_ENTRIES))]) is None
    assert cache.learn([(MEMORY_ENTRIES,)]) is not None


def test_prompts_that_come_meanwhile_share_one_run_and_too_many_are_refused():
    encoder = Encoder()
    encoder.gate.clear()
    cache = PromptCache(encoder)
    first = cache.learn([(0,)])
    until(lambda: encoder.batches)
    later = [cache.learn([(index,)]) for index in range(1, MAX_WAITING)]
    assert cache.learn([(0,)]) is first
    with pytest.raises(RequestError, match="16 new prompts are being encoded"):
        cache.learn([(99,)])
    encoder.gate.set()
    later[0].result()
    assert list(map(len, encoder.batches)) == [1, MAX_WAITING - 1]


def test_the_disk_keeps_the_latest_of_each_encoder_and_forgets_what_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(prompts, "DISK_ENTRIES", 3)
    encoder = Encoder()
    DiskCache(encoder, "a", tmp_path)([(1,), (2, 3)])
    assert [rows[0, 0] for rows in DiskCache(encoder, "a", tmp_path)([(2, 3), (4,), (1,)])] == [2, 4, 1]
    assert encoder.batches == [[(1,), (2, 3)], [(4,)]]

    for path, end in zip(tmp_path.iterdir(), (b"", b"\1\1\1\1", b"\1" * 9), strict=True):
        path.write_bytes(path.read_bytes()[:-4] + end)
    restored = DiskCache(encoder, "a", tmp_path)([(1,), (2, 3), (4,)])
    assert [rows[-1, -1] for rows in restored] == [1, 2, 4] and len(encoder.batches[-1]) == 3
    DiskCache(encoder, "b", tmp_path)([(1,)])
    assert encoder.batches[-1] == [(1,)] and len([*tmp_path.iterdir()]) == 3


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert DiskCache(Encoder(), "a", tmp_path / "file/prompts")([(7,)])[0][0, 0] == 7
    assert "cannot be kept" in caplog.text


def test_a_second_start_runs_no_text_encoder(recorded, monkeypatch):
    saved = recorded("lerobot")
    saved.load()
    monkeypatch.delattr(prompts.subprocess, "run")
    np.testing.assert_allclose(saved.actions(), saved.case.actions, atol=1e-4)
    with pytest.raises(LoadError, match=r"tasks cannot be encoded.*text encoder failed"):
        saved.load(tasks=["a video of a cup"])


def test_the_encoders_process_reports_its_cause(parts, tmp_path):
    folder = shutil.copytree(parts / "text_encoder", tmp_path / "moved")
    (folder / "model.safetensors").unlink()
    with pytest.raises(RuntimeError, match=r"status 1: .*model\.safetensors is missing"):
        encode_apart(folder, [(5, 1)])


@pytest.fixture
def held():
    """A policy that knows one task, its observation, and its encoder, which waits."""
    policy = Policy.load("random:fastwam-tiny", device="cpu", steps=1, tasks=["known"])
    cache = policy.model.processor.prompts
    encoder = cache._encoder = Encoder(cache._encoder)
    encoder.gate.clear()
    yield policy, sample_observation(policy.metadata["inputs"], 0, "known"), encoder
    encoder.gate.set()


def test_robots_with_new_prompts_hold_up_no_other(held):
    policy, known, encoder = held

    def ask(url, prompt):
        with connect(url, timeout=60) as client:
            return client.infer(known | {"prompt": prompt})["actions"]

    with serve(policy) as url, ThreadPoolExecutor(4) as robots:
        # More than there are workers and slots, and one of them a thread of the server's own program.
        waiting = [robots.submit(ask, url, f"new {word}") for word in ("cup", "pen", "towel")]
        waiting.append(robots.submit(lambda: policy.infer(known | {"prompt": "new box"})["actions"]))
        until(lambda: len(policy.model.processor.prompts._waiting) == 4)
        chunks = [ask(url, "known")]
        assert not any(robot.done() for robot in waiting) and get(url, "/readyz")[0] == 200
        encoder.gate.set()
        chunks += [robot.result(60) for robot in waiting]
    assert len({chunk.tobytes() for chunk in chunks}) == 5
    np.testing.assert_array_equal(chunks[1], policy.infer(known | {"prompt": "new cup"})["actions"])


def test_an_observation_that_waits_for_its_prompt_gets_exactly_one_answer(held):
    policy, known, encoder = held
    new = known | {"prompt": "new"}

    def summary(message):
        return message.get("id"), message.get("reason") or message.get("cause") or message["type"]

    with serve(policy) as url, raw_stream(url) as stream, raw_stream(url) as other:

        def park(id, observation=new, **fields):
            stream.observe(id, observation, **fields)
            stream.sync()
            assert other.ask(id, known)["type"] == "chunk"

        park(0)
        assert summary(stream.ask(1, known)) == (0, "superseded")
        assert summary(stream.receive()) == (1, "chunk")
        park(2)
        stream.send("reset")
        assert [summary(stream.receive()) for _ in range(2)] == [(2, "reset"), (None, "reset")]
        park(3)
        encoder.is_broken = True
        encoder.gate.set()
        assert summary(stream.receive()) == (3, "unavailable")
        encoder.is_broken = False
        assert summary(stream.ask(4, new)) == (4, "chunk")
        encoder.gate.clear()
        park(5, known | {"prompt": "never encoded before the server stops"})
