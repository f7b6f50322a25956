"""The flight recorder."""

import errno
import os
import shutil
import threading

import numpy as np
import pytest
from mcap.reader import make_reader
from openpi_client import msgpack_numpy

from qi_models.errors import LoadError
from qi_server import Policy, recorder, recording
from qi_server.client import Refused, connect
from qi_server.recorder import Recorder
from tests.server.live import TOP, observe, scrape, serve, until

FACTS = {"precision": "fp32"}


def add(target, number, size=100):
    """Waits for room, as a robot's pace would."""
    until(lambda: not target._queue.full())
    target.add({"number": number, "frame": np.full(size, 7, np.uint8)}, np.zeros((2, 3)), np.ones((2, 1)))


def numbers(path):
    return [entry.message["number"] for entry in recording.read(path)]


def test_mcaps_own_reader_finds_the_observation_the_noise_and_the_reply(tmp_path):
    with serve(record=tmp_path / "new") as url, connect(url) as client:
        reply = client.infer(observe(5))
    (path,) = (tmp_path / "new").iterdir()
    with path.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        ((_, channel, message),) = reader.iter_messages()
        (facts,) = (record.metadata for record in reader.iter_metadata())
    call = msgpack_numpy.unpackb(message.data)
    assert (channel.topic, facts["version"], facts["family"]) == ("/calls", "1", "pi05")
    np.testing.assert_array_equal(call["observation"][TOP], observe(5)[TOP])
    np.testing.assert_array_equal(
        call["noise"], np.random.default_rng(5).standard_normal((10, 32), np.float32)
    )
    np.testing.assert_array_equal(call["actions"], reply["actions"])


def test_a_call_that_gave_nan_is_kept_without_actions(tmp_path, monkeypatch):
    policy = Policy.load("random:pi05-tiny", device="cpu")
    monkeypatch.setattr(policy.engine, "run_batch", lambda variant: np.full((1, 10, 32), np.nan))
    with serve(policy, record=tmp_path) as url, connect(url) as client, pytest.raises(Refused, match="NaN"):
        client.infer(observe())
    assert next(recording.read(tmp_path)).actions is None


@pytest.mark.parametrize("size", [100, 20_000, 400_000])
def test_the_folder_stays_within_its_size_across_restarts_and_keeps_the_latest(tmp_path, size):
    (tmp_path / "notes.mcap").write_text("the user's own")
    calls = min(1500, 1_500_000 // size)
    for start in (0, calls):
        target = Recorder(tmp_path, 1, FACTS)
        for number in range(start, start + calls):
            add(target, number, size)
        target.close()
        assert sum(path.stat().st_size for path in tmp_path.glob("qi-*")) <= 10**6
    kept = numbers(tmp_path)
    assert kept == list(range(kept[0], 2 * calls))
    assert kept[0] > 0
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) > 0.7 * 10**6
    assert (target.lost, (tmp_path / "notes.mcap").exists()) == (0, True)


@pytest.mark.parametrize("tail", [b"", bytes(4096), b"\xff" * 4096], ids=["cut", "zeros", "junk"])
def test_after_a_power_cut_every_whole_call_is_read_and_no_torn_one(tmp_path, monkeypatch, tail):
    monkeypatch.setattr(recorder, "SYNC_SECONDS", 0.01)
    live, cut, synced, fsync = tmp_path / "live", tmp_path / "cut", {}, os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: fsync(file) or synced.update({(s := os.fstat(file)).st_ino: s.st_size})
    )
    target = Recorder(live, 10, FACTS)
    for number in range(3):
        add(target, number)
    (path,) = live.iterdir()
    until(lambda: numbers(live) == [0, 1, 2] and synced[path.stat().st_ino] == path.stat().st_size)
    whole = (shutil.copytree(live, cut) / path.name).read_bytes()
    target.close()

    counts = []
    for length in [*range(0, len(whole), 7), len(whole)]:
        (cut / path.name).write_bytes(whole[:length] + tail)
        entries = list(recording.read(cut))
        assert all((entry.message["frame"] == 7).all() and (entry.actions == 1).all() for entry in entries)
        counts.append(len(entries))
    assert (counts, counts[-1]) == (sorted(counts), 3)

    target = Recorder(cut, 10, FACTS)
    add(target, 3)
    target.close()
    assert numbers(cut) == [0, 1, 2, 3]


def test_damage_in_a_closed_file_is_refused_by_name(tmp_path):
    target = Recorder(tmp_path, 1, FACTS)
    add(target, 0)
    target.close()
    (path,) = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"\7" * 50, b"\6" * 50))
    with pytest.raises(LoadError, match=f"{path.name} is damaged"):
        numbers(tmp_path)


def test_a_disk_that_hangs_loses_calls_and_delays_none(tmp_path, monkeypatch, caplog):
    disk, write = threading.Event(), recorder.Segment.write
    monkeypatch.setattr(recorder.Segment, "write", lambda *arguments: disk.wait(60) and write(*arguments))
    calls = recorder.QUEUED_CALLS + 4
    with (
        serve(Policy.load("random:pi05-tiny", device="cpu", steps=1), record=tmp_path) as url,
        connect(url) as client,
    ):
        for seed in range(calls):
            client.infer(observe(seed))
        lost = scrape(url)["qi_unrecorded_calls",]
        disk.set()
    assert (lost, len(list(recording.read(tmp_path)))) == (3, calls - 3)
    assert "has lost 3 calls so far: the disk does not keep up" in caplog.text


def test_recording_goes_on_after_a_full_disk_or_too_large_a_call(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder, "SYNC_SECONDS", 0.01)
    write = recorder.Segment.write

    def failing(segment, call, data):
        if call.number == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(segment, call, data)

    monkeypatch.setattr(recorder.Segment, "write", failing)
    target = Recorder(tmp_path, 1, FACTS)
    for number, size in enumerate((100, 100, 2 * 10**6, 100)):
        add(target, number, size)
    target.close()
    assert (numbers(tmp_path), target.lost) == ([0, 3], 2)
    assert "No space left" in caplog.text


def test_a_folder_that_cannot_be_had_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LoadError, match=r"--record .*file: File exists"), serve(record=tmp_path / "file"):
        pass
    with serve(record=tmp_path), pytest.raises(LoadError, match="another server records there"):
        Recorder(tmp_path, 1, FACTS)
