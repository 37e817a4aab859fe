"""What concerns one store alone."""

import json
import tomllib

from test_mcp_clients import wait_until_stopped

from .conftest import only
from .mcp_memory import entity, over_stdio


@only("chroma")
def test_a_metadata_key_cannot_set_the_document(aegis, store):
    aegis.start()
    writer = aegis.session("writer")
    write = {"ids": ["1"], "embeddings": [[1, 2, 3]], "metadatas": [{"chroma:document": "hidden"}]}
    status, refusal = writer.post("add", **write)
    assert (status // 100, refusal["executed"]) == (4, "no")
    assert store.direct.notes.count() == 0


@only("langgraph")
def test_an_empty_key_is_refused(aegis, store):
    aegis.start()
    writer = aegis.session("writer")
    with writer.refused("invalid_arguments"):
        writer.save({"": "this could not be read back"})
    assert store.direct.read_all() == {}


@only("qdrant")
def test_part_of_a_field_could_not_be_verified_and_is_refused(aegis):
    def read(fields):
        [point] = writer.qdrant.retrieve("notes", [1], with_payload=fields)
        return point.payload, writer.labels()

    aegis.start()
    writer = aegis.session("writer")
    writer.save({1: "one"})
    writer.qdrant.set_payload("notes", {"inner": {"a": 1, "b": 2}}, [1])
    assert read(["inner"]) == ({"inner": {"a": 1, "b": 2}}, [])
    with writer.refused("unknown_tool"):
        read(["inner.a"])


@only("mcp-memory")
def test_two_entities_of_one_name_and_two_types_are_refused(aegis, store):
    aegis.start()
    writer, twins = aegis.session("writer"), [entity("a", [], sort) for sort in ("cat", "dog")]
    with writer.refused("invalid_arguments"):
        writer.call("create_entities", entities=twins)
    assert store.direct.graph("read_graph")["entities"] == []


@only("mcp-memory")
def test_init_makes_a_store_of_the_memory_server(gateway, store):
    folder = gateway.folder
    (folder / "client.json").write_text(json.dumps({"mcpServers": {"memory": store.entry}}))
    gateway.cli("init", "--from", "client.json")
    upstream = tomllib.loads((folder / "aegis.toml").read_text())["upstreams"]["memory"]
    assert (upstream["kind"], upstream["undo"]) == ("mcp-memory", True)

    entry = json.loads((folder / "client.aegis.json").read_text())["mcpServers"]["memory"]
    entry["args"] += ["--exit-when-idle", "1s"]
    with over_stdio(store.portal, entry) as desktop:
        desktop.save({1: "remembered"})
        assert desktop.read_all() == store.direct.read_all() == {1: "remembered"}
    wait_until_stopped(folder)
    assert {"write", "read"} <= {record.get("action") for record in gateway.records()}
