"""Writes that race, and stores that fail or refuse."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from conftest import Payments, eventually, stand_in
from qdrant_client import models

from .conftest import only

FOUR = {1: "one", 2: "two", 3: "three", 4: "four"}


class Failing(Payments):
    """Stands before a store. It passes on the first `applies` items of a write, and then fails."""

    def relay(self):
        server, body = self.server, self.body()
        writing = self.command == "PUT" or self.path.endswith("/upsert")
        if writing and server.applies:
            self.forward(json.dumps(first(server.applies, json.loads(body))))
        if writing or server.down:
            server.down = server.stays_down
            return self.answer(500, '{"error": "InternalError", "message": "the disk is full"}')
        reply = self.forward(body)
        self.answer(reply.status_code, reply.text)

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def forward(self, body):
        headers = {"content-type": "application/json"}
        return self.server.store.request(self.command, self.path, content=body, headers=headers)


def first(count, write):
    columns = ["ids", "embeddings", "documents", "metadatas", "points"]
    return write | {name: write[name][:count] for name in columns if write.get(name)}


@pytest.fixture
def failing(aegis, store):
    with stand_in(Failing) as server, httpx.Client(base_url=store.url) as server.store:
        server.applies, server.down, server.stays_down = 0, False, False
        aegis.start(endpoint=f'url = "{server.url}"')
        yield server


def outcome_of_the_write(aegis):
    def look():
        records = aegis.gateway.records()
        [write] = [r["seq"] for r in records if r.get("action") == "write"]
        return [r for r in records if r["kind"] == "outcome" and r["call"] == write]

    [outcome] = eventually(look)
    counts = [len(outcome.get(name, [])) for name in ("versions_written", "versions_unknown")]
    return outcome["outcome"], *counts


def failed_write(aegis, notes):
    writer = aegis.session("writer")
    writer.browse()
    with writer.refused("upstream_failed") as raised:
        writer.save(notes)
    problem = writer.problem(raised.value)
    assert problem["status"] == 502 and problem["reason"] in str(raised.value)
    return problem


@only("chroma", "qdrant")
def test_the_outcome_of_half_a_write_has_the_half_that_was_applied(aegis, failing):
    failing.applies = 2
    problem = failed_write(aegis, FOUR)
    assert "2" in problem["reason"] and problem["executed"] != "no"
    assert outcome_of_the_write(aegis) == ("failed", 2, 0)

    reader = aegis.session("reader")
    assert (reader.read_all(), reader.labels()) == ({1: "one", 2: "two"}, ["untrusted"])


@only("chroma", "langgraph", "qdrant")
@pytest.mark.parametrize("applies", [0, 1])
def test_a_failed_write_is_read_back(aegis, failing, applies):
    failing.applies = applies
    failed_write(aegis, {1: "one"})
    assert outcome_of_the_write(aegis) == ("failed", applies, 0)

    reader = aegis.session("reader")
    expected = ("one", ["untrusted"]) if applies else (None, [])
    assert (reader.read(1), reader.labels()) == expected


@only("chroma", "qdrant")
def test_what_cannot_be_read_back_is_unknown_and_keeps_its_labels(aegis, failing):
    failing.applies, failing.stays_down = 2, True
    assert failed_write(aegis, FOUR)["executed"] == "unknown"
    assert outcome_of_the_write(aegis) == ("failed", 0, 4)

    failing.down = False
    reader = aegis.session("reader")
    assert reader.read_all() == {1: "one", 2: "two"}
    assert "untrusted" in reader.labels()


@only("qdrant")
def test_a_stores_4xx_is_not_passed_on_if_part_of_the_write_was_applied(aegis):
    aegis.start()
    point = models.PointStruct(id=1, vector=[1, 2, 3], payload={"text": "one"})
    operations = [
        models.UpsertOperation(upsert=models.PointsList(points=[point])),
        models.SetPayloadOperation(set_payload=models.SetPayload(payload={"a": 1}, points=[2])),
    ]
    writer = aegis.session("writer")
    with writer.refused("upstream_failed"):
        writer.qdrant.batch_update_points("notes", operations)
    assert outcome_of_the_write(aegis) == ("failed", 1, 0)
    assert (writer.read_all(), writer.labels()) == ({1: "one"}, [])


@only("qdrant")
def test_a_point_that_a_batch_left_half_changed_keeps_its_labels(aegis):
    aegis.start()
    point = models.PointStruct(id=1, vector=[1, 2, 3], payload={"text": "one"})
    changes = [models.SetPayload(payload={"text": "two"}, points=[number]) for number in (2, 1)]
    operations = [
        models.UpsertOperation(upsert=models.PointsList(points=[point])),
        *[models.SetPayloadOperation(set_payload=change) for change in changes],
    ]
    writer, reader = aegis.session("writer"), aegis.session("reader")
    writer.browse()
    with writer.refused("upstream_failed"):
        writer.qdrant.batch_update_points("notes", operations)
    assert (reader.read_all(), reader.labels()) == ({1: "one"}, ["untrusted", "unverified"])


@only("chroma", "qdrant")
def test_a_vector_of_the_wrong_size_gets_the_stores_own_error(aegis, store):
    def error(client):
        with pytest.raises(client.Error, match="dimension") as raised:
            client.save({1: "changed", 2: "new"}, vector=[1.0, 2.0])
        return client.describe(raised.value)

    aegis.start()
    aegis.session("writer").save({1: "kept"})
    writer, reader = aegis.session("writer", "poisoned"), aegis.session("reader")
    writer.browse()
    assert error(writer) == error(store.direct)
    assert (reader.read_all(), reader.labels()) == ({1: "kept"}, [])


@only("mcp-memory")
@pytest.mark.parametrize("shared", ["false", "true"])
def test_twenty_writes_at_once_all_survive(aegis, store, shared):
    aegis.start(upstream=f"shared = {shared}")
    sessions = [aegis.session("writer", f"run-{number}", mode="auto") for number in range(4)]
    notes = {number: f"fact {number}" for number in range(20)}
    with ThreadPoolExecutor(len(notes)) as pool:
        list(pool.map(lambda number: sessions[number % 4].save({number: notes[number]}), notes))

    assert store.direct.read_all() == notes
    assert (sessions[0].read_all(), sessions[0].labels()) == (notes, [])
