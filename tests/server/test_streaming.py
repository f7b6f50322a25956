"""Observations pushed at the client's pace, against a live server."""

import gc
import socket
import time
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed

from qi_server import sending, streaming
from qi_server.jobs import Job, Session
from qi_server.staging import Slot
from tests.server.live import (
    TOP,
    Gate,
    load,
    observe,
    poll_as_a_gpu,
    raw_stream,
    scrape,
    serve,
    stock_client,
    until,
)
from tests.server.test_wire import messages


@pytest.fixture(scope="module")
def url():
    with serve() as url:
        yield url


@pytest.fixture(params=["on a thread", "polled"])
def gate(request, monkeypatch):
    gate = Gate(load(), monkeypatch)
    if request.param == "polled":
        poll_as_a_gpu(load(), monkeypatch)
    yield gate
    gate.open()
    until(lambda: load().is_idle())


def actions(observation):
    return load().infer(observation)["actions"]


def dropped(id, reason):
    return {"type": "dropped", "id": id, "reason": reason}


def without(observation, *keys):
    return {key: value for key, value in observation.items() if key not in keys}


def test_each_chunk_names_its_observation():
    with serve() as url, raw_stream(url) as stream, stock_client(url) as stock:
        assert stream.metadata == stock.get_server_metadata()
        for id in (3, 8):
            chunk = stream.ask(id, age_ms=500)
            assert (chunk["type"], chunk["id"]) == ("chunk", id)
            np.testing.assert_array_equal(chunk["actions"], stock.infer(observe(id))["actions"])
        *stages, total = chunk["timing"].values()
        assert list(chunk["timing"]) == [
            f"{name}_ms" for name in ("decode", "queue", "preprocess", "infer", "postprocess", "total")
        ]
        assert min(stages) > 0
        assert sum(stages) < total
        samples = scrape(url)
        waited = samples["qi_observation_age_seconds_sum",] - samples["qi_latency_seconds_sum", "total"]
        assert waited == pytest.approx(1)


def test_the_newest_observation_wins(url, gate):
    before = scrape(url)["qi_dropped_total", "superseded"]
    with raw_stream(url) as stream:
        stream.observe(0)
        gate.await_run()
        for id in range(1, 6):
            stream.observe(id)
        answers = sorted((stream.receive() for _ in range(4)), key=lambda answer: answer["id"])
        assert answers == [dropped(id, "superseded") for id in range(1, 5)]
        gate.open()
        for id in (0, 5):
            chunk = stream.receive()
            assert chunk["id"] == id
            np.testing.assert_array_equal(chunk["actions"], actions(observe(id)))
    assert scrape(url)["qi_dropped_total", "superseded"] == before + 4


def test_the_next_observation_is_decoded_and_sent_ahead_while_a_call_runs(url, gate, monkeypatch):
    sent = []
    monkeypatch.setattr(Slot, "send_ahead", lambda slot: sent.append(slot))
    with raw_stream(url) as first, raw_stream(url) as second:
        first.observe(1)
        gate.await_run()
        assert second.ask(1, observe() | {TOP: b"\xff\xd8\xff"})["cause"] == "invalid_input"
        second.observe(2)
        until(lambda: sent)
        gate.open()
        for stream, id in ((first, 1), (second, 2)):
            np.testing.assert_array_equal(stream.receive()["actions"], actions(observe(id)))


@pytest.mark.parametrize("by_default", [False, True])
def test_work_past_its_deadline_is_dropped_and_counted(gate, by_default):
    given = {} if by_default else {"deadline_ms": 500}
    with serve(deadline_ms=500 if by_default else None) as url, raw_stream(url) as stream:
        stream.observe(0, **given)
        gate.await_run()
        stream.observe(1, **given)
        stream.sync()
        time.sleep(0.5)
        gate.open(1)  # The second does not run at all.
        answers = sorted((stream.receive() for _ in range(2)), key=lambda answer: answer["id"])
        assert answers == [dropped(0, "deadline"), dropped(1, "deadline")]
        gate.open()
        assert stream.ask(2, deadline_ms=60_000)["type"] == "chunk"
        assert scrape(url)["qi_dropped_total", "deadline"] == 2


def test_a_reset_drops_what_runs_and_what_waits(url, gate):
    with raw_stream(url) as stream:
        stream.observe(0, observe() | {"inference_delay": 2}, tick=0)
        gate.await_run()
        stream.observe(1)
        stream.send("reset")
        expected = [dropped(0, "reset"), dropped(1, "reset"), {"type": "reset"}]
        assert [stream.receive() for _ in expected] == expected
        gate.open()
        # Neither the old episode's chunk nor its prompt lives on.
        chunk = stream.ask(2, observe(2) | {"inference_delay": 2}, tick=0)
        np.testing.assert_array_equal(chunk["actions"], actions(observe(2)))
        stream.send("reset")
        stream.receive()
        assert stream.ask(3, without(observe(), "prompt"))["cause"] == "missing_input"


def test_a_prompt_holds_until_the_next_even_if_its_observation_is_dropped(url, gate):
    with raw_stream(url) as stream:
        stream.observe(0)
        gate.await_run()
        stream.observe(1, without(observe(), "prompt") | {"task": "stop pouring"})
        stream.observe(2, without(observe(), "prompt"))
        assert stream.receive() == dropped(1, "superseded")
        gate.open()
        stream.receive()
        expected = actions(observe() | {"prompt": "stop pouring"})
        np.testing.assert_array_equal(stream.receive()["actions"], expected)
        assert stream.ask(3, observe() | {"prompt": "pour"}, misspelt=1)["cause"] == "malformed"
        assert stream.ask(4, without(observe(), "prompt"))["cause"] == "missing_input"


def test_prompt_noise_and_history_belong_to_one_connection(url):
    def episode(stream, between):
        stream.send("reset", seed=7)
        stream.receive()
        chunks = []
        for step in range(3):
            observation = without(observe(), "seed", "prompt" if step else "") | {"inference_delay": 1}
            chunks.append(stream.ask(next(ids), observation, tick=2 * step)["actions"])
            between()
        return np.array(chunks)

    ids = iter(range(100))
    other = without(observe(5), "seed") | {"prompt": "wave", "inference_delay": 3}
    with raw_stream(url) as a, raw_stream(url) as b:
        alone = episode(a, lambda: None)
        np.testing.assert_array_equal(episode(a, lambda: b.ask(next(ids), other, tick=0)["actions"]), alone)
    assert np.abs(alone[1] - alone[2]).max() > 0.1


def test_a_tick_continues_the_chunk_that_was_still_running_when_it_came(url, gate):
    with raw_stream(url) as stream:
        stream.observe(0, observe(0) | {"inference_delay": 2}, tick=10)
        gate.await_run()
        stream.observe(1, observe(1) | {"inference_delay": 2}, tick=13)
        stream.sync()
        gate.open()
        first, second = (stream.receive()["actions"] for _ in range(2))
        expected = actions(observe(1) | {"inference_delay": 2, "committed_actions": first[3:]})
        np.testing.assert_array_equal(second, expected)
        assert "send a reset" in stream.ask(2, observe() | {"inference_delay": 2}, tick=12)["message"]
        played_out = stream.ask(3, observe(3) | {"inference_delay": 2}, tick=23)
        np.testing.assert_array_equal(played_out["actions"], actions(observe(3)))


def test_clients_that_flood_cannot_starve_another(url, gate):
    with ExitStack() as stack:
        *floods, quiet = (stack.enter_context(raw_stream(url)) for _ in range(4))
        ids = iter(range(10**4))
        floods[0].observe(next(ids))
        gate.await_run()
        for turn in range(5):
            received = scrape(url)["qi_requests_total",]
            for flood in floods * 4:
                flood.observe(next(ids))
            until(lambda total=received + 12: scrape(url)["qi_requests_total",] == total)
            if turn == 0:
                quiet.observe(0)
                quiet.sync()
            gate.open(1)
            gate.await_run()
        # That was the running call, one for each of the three, and its own.
        assert quiet.receive()["type"] == "chunk"


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from(["good", "good", "bad", "late", "reset"])), max_size=20
    )
)
def test_every_observation_gets_one_answer_and_chunks_keep_their_order(url, script):
    changes = {"bad": {TOP: None}}
    with ExitStack() as stack:
        streams, sent = [stack.enter_context(raw_stream(url)) for _ in range(3)], [[], [], []]
        for id, (client, kind) in enumerate([*script, (0, "good"), (1, "good"), (2, "good")]):
            sent[client].append(None if kind == "reset" else id)
            if kind == "reset":
                streams[client].send("reset")
            else:
                observation = observe(id) | changes.get(kind, {})
                streams[client].observe(id, observation, deadline_ms=0 if kind == "late" else None)
        for stream, ids in zip(streams, sent, strict=True):
            answers = [stream.receive() for _ in ids]
            answered = [answer.get("id") for answer in answers]
            assert sorted(answered, key=str) == sorted(ids, key=str)
            assert [id is None for id in answered] == [id is None for id in ids]
            chunks = {answer["id"]: answer["actions"] for answer in answers if answer["type"] == "chunk"}
            assert list(chunks) == sorted(chunks)
            assert ids[-1] in chunks
            for id, chunk in chunks.items():
                np.testing.assert_array_equal(chunk, actions(observe(id)))


@pytest.mark.parametrize(
    ("fields", "id", "reason"),
    [
        ({"type": "infer"}, None, "type: expected observe or reset"),
        ({"id": -1}, None, "id: got -1"),
        ({"id": 1}, 1, "id: got 1 after 1"),
        ({"observation": [1]}, 2, "observation: got list, expected a map"),
        ({"dedline_ms": 1}, 2, "'dedline_ms': observe has no such field"),
        ({"deadline_ms": np.nan}, 2, "deadline_ms: got nan"),
        ({"age_ms": -1}, 2, "age_ms: got -1"),
        ({"tick": 0}, 2, "inference_delay: got nothing"),
        ({"tick": 0, "observation": {"inference_delay": 1, "committed_actions": []}}, 2, "both came"),
    ],
)
def test_a_bad_message_gets_a_reason(url, fields, id, reason):
    with raw_stream(url) as stream:
        stream.ask(1)
        stream.send(**{"type": "observe", "id": 2, "observation": observe()} | fields)
        answer = stream.receive()
        assert (answer["type"], answer["id"]) == ("error", id)
        assert reason in answer["message"]
        assert stream.ask(3)["type"] == "chunk"


@given(st.sampled_from(["type", "id", "observation", "deadline_ms", "age_ms", "tick", "seed"]), messages)
def test_any_field_is_read_or_refused(url, key, value):
    with raw_stream(url) as stream:
        stream.send(**{"type": "observe", "id": 0, "observation": {"inference_delay": 0}} | {key: value})
        assert stream.receive().get("cause") != "internal"


def test_a_client_that_does_not_read_is_cut_off(monkeypatch):
    monkeypatch.setattr(sending, "MAX_UNREAD_BYTES", 1000)
    with serve() as url, socket.socket() as plain:
        plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        plain.connect(("127.0.0.1", int(url.rpartition(":")[2])))
        with (
            raw_stream(url, sock=plain, max_queue=1, close_timeout=0) as stream,
            pytest.raises(ConnectionClosed),
        ):
            for id in range(10**6):
                stream.send("observe", id=id, **{"x" * 80: 0})
        assert scrape(url)["qi_errors_total", "slow_reader"] == 1
        with stock_client(url) as other:
            assert "actions" in other.infer(observe())


def test_a_thousand_clients_that_vanish_leave_nothing_behind():
    def remains():
        gc.collect()  # What is older than the server is frozen, and not listed.
        kinds = (Session, Job, streaming.Stream, sending.ServerConnection)
        return sum(isinstance(thing, kinds) for thing in gc.get_objects())

    def visit(url, number):
        with suppress(ConnectionClosed), raw_stream(url) as stream:
            stream.observe(0, observation | {"inference_delay": 1}, tick=0)
            if number % 20 == 0:
                stream.receive()
            stream.socket.close_socket()

    observation, process = observe(), psutil.Process()
    with serve(load(steps=1)) as url:
        visit(url, 0)
        until(lambda: scrape(url)["qi_clients",] == 0 and not remains())
        files = process.num_fds()
        for number in range(1000):
            visit(url, number)
        until(lambda: scrape(url)["qi_clients",] == 0 and not remains())
        assert process.num_fds() <= files
