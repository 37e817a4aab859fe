"""The tiers and transactions, through both clients."""

import asyncio
import contextvars
import hashlib
import itertools
from datetime import timedelta
from decimal import Decimal

import aegis
import pytest
from conftest import PERMIT, TOKEN

from .conftest import USERS

TIERS = """
sessions.labels = ["untrusted"]
memory.pad.tier = "scratch"
memory.events = { tier = "log", max_results = 2 }
memory.notes = { tier = "vector", dimensions = 2 }
memory.files.tier = "blob"
memory.paged.max_results = 2
memory.held.quarantine = true
views.briefing = { tokens = 100, items = [{ key = "profile/c/{id}" }, { key = "profile/rules" }] }
"""
TEXTS = [
    *["a/b", "a//b", "/a/b", "a/b/", "a/../b", "b", "../../session", "a\\..\\b", "..;x", "a/./b"],
    *["a?x=1#y", "a%2Fb", "50%", "a+b c", " a", "a ", "a", "\xa0a", "ünï/日本/🙂", "a\nb", "a\r\n"],
    *["a\0", "\x85", "␛", "␛0A", "a␛0Ab", "a,b;c=d"],
]


def test_items_have_versions_conditions_and_provenance(start_either):
    client = start_either(TIERS)
    first = client.safe_write("profile", "k", {"plan": "pro"}, ttl=timedelta(days=2), if_match=0)
    item = client.safe_read("profile", "k")
    assert (item.key, item.value, item.version, item.ref) == ("k", {"plan": "pro"}, 1, first.ref)
    assert (item.provenance.writer, item.provenance.author) == ("billing", "model")
    assert round((item.expires_at - item.provenance.written_at) / timedelta(hours=1)) == 48
    for version in (0, 7):
        with pytest.raises(aegis.Conflict):
            client.safe_write("profile", "k", 2, if_match=version)
    assert client.safe_write("profile", "k", None, if_match=1, stale_after="1us").version == 2
    assert (client.safe_read("profile", "k").value, client.safe_read("profile", "k").stale) == (
        None,
        True,
    )
    assert client.safe_read("profile", "k", version=1) == client.read_ref(first.ref) == item
    client.revoke(first.ref)
    client.invalidate("profile", "k")
    with pytest.raises(aegis.NotFound, match="invalidated"):
        client.safe_read("profile", "k")
    with pytest.raises(aegis.NotFound, match="revoked"):
        client.read_ref(first.ref)
    assert [it.version for it in client.history("profile", "k")] == [3, 2, 1]
    with pytest.raises(aegis.AegisError) as unknown:
        client.safe_read("no-such-namespace", "k")
    assert not isinstance(unknown.value, aegis.NotFound)


def test_logs_vectors_blobs_views_and_pages(start_either):
    client = start_either(TIERS)
    for number in range(5):
        client.append("events", "chat", number)
        client.safe_write("paged", f"k/{number}", number)
        client.safe_write("paged", "one", number)
    assert [it.value for it in client.entries("events", "chat", after=1)] == [1, 2, 3, 4]
    assert [it.value for it in client.entries("events", "chat", tokens=1)] == [4]
    assert [it.value for it in client.items("paged", "k/")] == [0, 1, 2, 3, 4]
    assert [it.value for it in client.history("paged", "one")] == [4, 3, 2, 1, 0]

    client.safe_write("notes", "east", {"topic": "a"}, vector=(1, 0))
    client.safe_write("notes", "north", {"topic": "b"}, vector=(0, 1))
    assert [(it.key, it.score) for it in client.search("notes", [0, 3], k=1)] == [("north", 1)]
    assert [it.key for it in client.search("notes", [0, 3], filter={"topic": "a"})] == ["east"]

    key = client.put_blob("files", b"\xff\0", "image/png").key
    assert (key, client.get_blob("files", key)) == (
        hashlib.sha256(b"\xff\0").hexdigest(),
        b"\xff\0",
    )
    for namespace, name in [("files", key), ("events", "chat")]:
        with pytest.raises(ValueError, match="use `entries` or `get_blob`"):
            client.safe_read(namespace, name)
    with pytest.raises(ValueError, match="holds no blobs"):
        client.get_blob("paged", "one")
    client.delete("files", key)
    with pytest.raises(aegis.NotFound):
        client.get_blob("files", key)

    client.safe_write("profile", "c/..", "dots")
    view = client.view("briefing", id="..")
    assert ([it.value for it in view.items], view.omitted) == (["dots"], ["profile/rules"])


def test_a_session_has_scratch_items_and_labels(start_either):
    client = start_either(TIERS)
    with aegis.context(session="first"):
        client.safe_write("pad", "plan", "step 1")
        client.report_inbound("untrusted", message="a mail")
        assert client.safe_write("held", "k", 1).quarantined
        checkpoint = client.checkpoint()
        client.end_session()
        assert client.items("pad") == []
    with aegis.context(session="second"):
        assert client.labels() == set()
        client.hydrate(checkpoint)
        assert (client.safe_read("pad", "plan").value, client.labels()) == ("step 1", {"untrusted"})


def test_personal_data_is_stored_as_a_handle_that_reveal_opens(start_either):
    rule = '@sanitize forbid (principal, action == Action::"write", resource);'
    reveal = 'permit (principal, action == Action::"reveal", resource == Upstream::"v1");'
    client = start_either("", PERMIT + rule + reveal)
    client.safe_write("profile", "k", "write to ana.silva@gmail.com")
    stored = client.safe_read("profile", "k").value
    assert stored.startswith("write to email_h1_")
    assert client.reveal(stored) == "write to ana.silva@gmail.com"


def test_any_text_is_a_key_of_its_own(start):
    client = start()
    short = ["".join(it) for size in range(4) for it in itertools.product("./\\␛", repeat=size)]
    keys = sorted({*TEXTS, *short})
    for key in keys:
        assert client.safe_write("profile", key, [key]).key == key
    assert [client.safe_read("profile", key).value for key in keys] == [[key] for key in keys]
    for prefix in ["", "a", "a/", "a//", "a/.", "a/..", "/", ".", "..", "./", "␛", "a\n", "a%"]:
        listed = [it.key for it in client.items("profile", prefix)]
        assert listed == [key for key in keys if key.startswith(prefix)]


def test_ordinary_keys_are_those_of_other_clients(gateway, start):
    client = start()
    gateway.send("PUT", "/v1/memory/profile/a/%C3%BC%2050%25%3F", {"value": 1})
    assert client.safe_read("profile", "a/ü 50%?").value == 1


@pytest.mark.parametrize("owner", ["session", "user"])
def test_any_text_is_a_session_or_a_user_of_its_own(start, owner):
    client = start(f'{USERS}memory.own.owner = "{owner}"')
    for name in [*TEXTS, " ", "\n"]:
        with aegis.context(**{owner: name}):
            assert client.safe_write("own", "k", 1, if_match=0).version == 1
    with pytest.raises(ValueError, match="empty"), aegis.context(**{owner: ""}):
        client.safe_write("own", "k", 1)


def test_a_transaction_commits_all_or_nothing(gateway, start):
    client = start(TIERS)
    client.safe_write("profile", "cart", 1)
    with client.tx():
        order = {"total": Decimal("0.10000000000000000001")}
        written = client.safe_write("profile", "a//order", order)
        order["total"] = "changed later"
        client.append("events", "log", "paid")
        blob = client.put_blob("files", b"receipt")
        client.delete("profile", "cart")
        assert client.safe_read("profile", "cart").value == 1
        with pytest.raises(RuntimeError, match="not committed"):
            _ = written.version
    assert [it.key for it in client.items("profile")] == [written.key] == ["a//order"]
    assert '"total":0.10000000000000000001' in gateway.send("GET", "/v1/memory/profile")[1]
    assert client.get_blob("files", blob.key) == b"receipt"

    with pytest.raises(aegis.Conflict), client.tx() as tx:
        client.append("events", "log", "twice")
        tx.check("profile", "a//order", if_match=0)
    with pytest.raises(ZeroDivisionError), client.tx():
        client.append("events", "log", "twice")
        raise ZeroDivisionError
    assert [it.value for it in client.entries("events", "log")] == ["paid"]


def test_a_write_that_cannot_join_its_transaction_is_refused(start):
    client = start(USERS)
    with client.tx():
        later = contextvars.copy_context()
        with pytest.raises(RuntimeError, match="nest"), client.tx():
            pass
        with pytest.raises(RuntimeError, match="one user"), aegis.context(user="other"):
            client.safe_write("profile", "k", 1)
    with pytest.raises(RuntimeError, match="ended"):
        later.run(client.safe_write, "profile", "k", 1)
    assert client.items("profile") == []


def test_tasks_keep_their_transactions_and_sessions_apart(gateway, start):
    reader = start()

    async def work(client, name, both):
        with aegis.context(session=name):
            async with client.tx():
                await client.safe_write("profile", f"{name}/1", 1)
                await both.wait()
                await client.safe_write("profile", f"{name}/2", 2, if_match=9 * (name == "bad"))

    async def main():
        async with aegis.AsyncAegis(gateway.url, TOKEN) as client:
            both = asyncio.Barrier(2)
            tasks = [work(client, name, both) for name in ("good", "bad")]
            return await asyncio.gather(*tasks, return_exceptions=True)

    assert [type(it) for it in asyncio.run(main())] == [type(None), aegis.Conflict]
    assert [it.key for it in reader.items("profile")] == ["good/1", "good/2"]
