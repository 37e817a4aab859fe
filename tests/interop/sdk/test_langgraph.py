"""The store beside LangGraph's own, threads as sessions, and approvals as interrupts."""

import asyncio
import json
from functools import partial
from typing import Any, TypedDict

import aegis
import httpx
import pytest
from aegis.langgraph import AegisStore, attach
from conftest import PERMIT, TOKEN, Payments, stand_in
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.func import task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.base import GetOp, Item, PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt

from .conftest import NO_HOLD, USERS, WORK, decisions, pending

THREAD = {"configurable": {"thread_id": "thread/1\n"}}
TOOLS = f'{NO_HOLD}upstreams.tools.kind = "local"'
ASK = PERMIT + '@approval @reason("ask") forbid (principal, action in Action::"call", resource);'
ITEMS = [
    (("users", "ana"), "b", {"n": 1, "tags": ["x", "y"], "at": {"city": "Porto", "zip": 4}}),
    (("users", "ana"), "a", {"n": 2.5, "tags": ["x"]}),
    (("users", "anabel"), "a", {"n": 3}),
    (("users",), "ana", {"n": 4}),
    (("users",), "ana/a", {"n": 5, "flag": None}),
    (("users/ana",), "a", {"n": 6}),
    (("users", "ana", "deep", "er", "still"), "", {"n": 7}),
    (("%2F", "ü?\n"), "..", {"n": 8}),
    (("users", "ana"), "late", {"n": 9}),
]
FILTERS = [
    *[None, {"n": 3}, {"n": {"$gt": 2, "$lte": 5}}, {"n": {"$gte": 8}}, {"n": {"$lt": 2}}],
    *[{"n": {"$ne": 1}}, {"n": {"$eq": 4}}, {"tags": ["x"]}, {"at": {"zip": 4}}, {"flag": None}],
]


class State(TypedDict):
    result: Any


def graph_of(node, **parts):
    graph = StateGraph(State).add_node("node", node).add_edge(START, "node")
    return graph.compile(checkpointer=InMemorySaver(), **parts)


def plain(result):
    if isinstance(result, Item):
        return result.namespace, result.key, result.value, getattr(result, "score", None)
    return list(map(plain, result)) if isinstance(result, list) else result


def test_the_store_answers_as_in_memory_store_does(start):
    stores = AegisStore(start("memory.notes.max_results = 4"), "notes"), InMemoryStore()

    def same(method, *args, **kwargs):
        ours, theirs = (plain(getattr(store, method)(*args, **kwargs)) for store in stores)
        assert ours == theirs, (method, args, kwargs)
        return ours

    for item in ITEMS:
        same("put", *item)
    assert [same("get", namespace, key)[2] for namespace, key, _ in ITEMS] == [
        value for *_, value in ITEMS
    ]
    for prefix in [(), ("users",), ("users", "ana"), ("user",), ("%2F",), ITEMS[6][0]]:
        same("search", prefix, limit=3, offset=1)
        for wanted in FILTERS:
            same("search", prefix, filter=wanted)
    for prefix in [None, ("users",), ("*", "ana"), ("users", "*", "deep")]:
        for more in [{}, {"suffix": ("ana",)}, {"max_depth": 2}, {"limit": 2, "offset": 1}]:
            same("list_namespaces", prefix=prefix, **more)
    new = ("users",), "new"
    same("batch", [PutOp(*new, {"n": 1}), GetOp(*new), PutOp(*new, {"n": 2})])
    assert same("get", *new)[2] == {"n": 2}
    for method in ("delete", "delete", "get"):
        assert same(method, *new) is None


def test_the_store_refuses_what_it_cannot_do(start):
    client = start()
    store = AegisStore(client, "profile")
    store.put(("a",), "k", {"n": 1}, ttl=90)
    item = client.safe_read("profile", "a/k")
    assert round((item.expires_at - item.provenance.written_at).total_seconds() / 60) == 90
    assert store.get(("a",), "k").updated_at == item.provenance.written_at
    with pytest.raises(NotImplementedError, match="TTL"):
        store.get(("a",), "k", refresh_ttl=True)
    with pytest.raises(NotImplementedError, match="semantic"):
        store.search(("a",), query="anything")
    with pytest.raises(NotImplementedError, match="index"):
        store.put(("a",), "k", {}, index=["n"])
    with pytest.raises(aegis.AegisError, match="unknown_route"):
        AegisStore(client, "typo").get(("a",), "k")


def test_a_semantic_search_keeps_to_its_prefix(start):
    class Embeddings(Payments):
        def do_POST(self):
            texts = enumerate(json.loads(self.body())["input"])
            data = [{"index": i, "embedding": [it.count("x"), it.count("y")]} for i, it in texts]
            self.answer(200, json.dumps({"data": data}))

    with stand_in(Embeddings) as model:
        client = start(f"""{USERS}upstreams.model.url = "{model.url}"
            [memory.notes]
            tier = "vector"
            dimensions = 2
            max_results = 4
            embeddings = {{ upstream = "model", model = "any" }}
            [memory.own]
            tier = "vector"
            dimensions = 2
            owner = "user"
            embeddings = {{ upstream = "model", model = "any" }}""")
        store = AegisStore(client, "notes", semantic=True)
        for user, note in [("bo", "x"), ("bo", "xxxy"), ("ana", "y"), ("ana", "xy")]:
            store.put((user,), note, {"note": note})
        [found] = store.search(("ana",), query="x", limit=1)
        assert (found.key, found.score) == ("xy", pytest.approx(0.7071, abs=1e-3))
        with pytest.raises(aegis.AegisError, match="too_many_results"):
            store.search(("nobody",), query="x", limit=1)

        store = AegisStore(client, "own", semantic=True)
        for user in ("bo", "ana"):
            with aegis.context(user=user):
                store.put(("notes",), user, {"note": "x"})
                assert [it.key for it in store.search(("notes",), query="x")] == [user]


def test_the_store_gives_only_what_the_rules_leave(start):
    rules = """
    @sanitize("email") forbid (principal, action == Action::"write", resource);
    forbid (principal, action == Action::"receive", resource) when { context.dlp.contains("iban") };
    """
    settings = 'sessions.labels = ["untrusted"]\nmemory.notes.quarantine = true'
    client = start(settings, WORK + rules)
    store = AegisStore(client, "notes")
    store.put(("a",), "mail", {"to": "ana.silva@gmail.com"})
    store.put(("a",), "bank", {"iban": "DE89370400440532013000"})
    with aegis.context(session="tainted"):
        client.report_inbound("untrusted")
        store.put(("a",), "held", {})
    assert store.get(("a",), "mail").value["to"].startswith("email_h1_")
    assert store.get(("a",), "held") is None
    with pytest.raises(aegis.Denied):
        store.get(("a",), "bank")
    assert [it.key for it in store.search(("a",))] == ["mail"]


def test_a_rollback_does_not_reach_a_checkpointer(gateway, start):
    client = start('sessions.labels = ["untrusted"]')
    store = AegisStore(client, "profile")
    with aegis.context(session="tainted"):
        client.report_inbound("untrusted")
        store.put(("a",), "k", {"note": "poison"})
    graph = graph_of(lambda _: {"result": get_store().get(("a",), "k").value}, store=store)
    graph.invoke({}, THREAD)
    gateway.cli("incident", "rollback", decisions(gateway, "write")[0]["seq"], "--apply")
    assert store.get(("a",), "k") is None
    assert graph.get_state(THREAD).values == {"result": {"note": "poison"}}
    with aegis.context(session=THREAD["configurable"]["thread_id"]):
        assert client.labels() == {"untrusted"}


def test_the_thread_is_the_session_unless_one_is_named(gateway, start):
    client = start()

    def node(_):
        get_store().put(("a",), "k", {})
        return {"result": client.safe_read("profile", "a/k").provenance.session}

    async def async_node(_):
        await get_store().aput(("a",), "k", {})
        return {"result": client.safe_read("profile", "a/k").provenance.session}

    async def run_async():
        async with aegis.AsyncAegis(gateway.url, TOKEN) as other:
            graphs = [
                graph_of(async_node, store=AegisStore(it, "profile")) for it in (client, other)
            ]
            return [await graph.ainvoke({}, THREAD) for graph in graphs]

    def session(name):
        with aegis.context(session=name):
            return {"result": client.safe_write("profile", "own", 1).provenance.session}

    graph = graph_of(node, store=AegisStore(client, "profile"))
    assert [graph.invoke({}, THREAD), *asyncio.run(run_async())] == [session("thread/1\n")] * 3
    with aegis.context(session="named"):
        assert graph.invoke({}, THREAD) == session("named")
    with client.instrument(httpx.Client(base_url=gateway.url, timeout=60)) as http:
        write = partial(http.put, "/v1/memory/profile/k", json={"value": 1})
        graph = graph_of(lambda _: {"result": write().json()["provenance"]["session"]})
        assert graph.invoke({}, THREAD) == session("thread/1\n")


@pytest.mark.parametrize("resume", [None, Command(resume="approved")])
def test_only_the_gateways_approval_ends_an_interrupt(gateway, start, resume):
    client, ran = attach(start(TOOLS, ASK)), []
    pay = client.tool("tools", "pay")(lambda amount: ran.append(amount) or "paid")
    graph = graph_of(lambda _: {"result": pay(900)})
    [asked] = graph.invoke({}, THREAD)["__interrupt__"]
    assert [asked.value["approval_id"]] == pending(gateway) and asked.value["reason"] == "ask"
    assert [it.value for it in graph.invoke(resume, THREAD)["__interrupt__"]] == [asked.value]
    gateway.cli("approvals", "approve", asked.value["approval_id"])
    assert (graph.invoke(resume, THREAD), ran) == ({"result": "paid"}, [900])

    [again] = graph.invoke({}, THREAD)["__interrupt__"]
    assert again.value["first_record"]
    gateway.cli("approvals", "deny", again.value["approval_id"])
    with pytest.raises(aegis.Denied):
        graph.invoke(resume, THREAD)
    with pytest.raises(aegis.ApprovalPending):
        RunnableLambda(pay).invoke(901, THREAD)
    assert ran == [900]


def test_two_approved_calls_in_one_node_run_once_each_as_tasks(gateway, start):
    client, ran = attach(start(TOOLS, ASK)), []

    @task
    @client.tool("tools")
    def pay(amount):
        ran.append(amount)
        return amount

    graph = graph_of(lambda _: {"result": pay(1).result() + pay(2).result()})
    state = graph.invoke({}, THREAD)
    for _ in range(2):
        gateway.cli("approvals", "approve", state["__interrupt__"][0].value["approval_id"])
        state = graph.invoke(None, THREAD)
    assert (state, ran) == ({"result": 3}, [1, 2])


def test_parallel_tool_calls_run_once_each_when_sent_apart(gateway, start):
    start(TOOLS, ASK)
    client, ran = attach(aegis.AsyncAegis(gateway.url, TOKEN)), []

    @client.tool("tools")
    async def pay(amount: int) -> int:
        """Pay."""
        ran.append(amount)
        return amount

    def each_call(state):
        return [Send("tools", [call]) for call in state["messages"][-1].tool_calls]

    builder = StateGraph(MessagesState).add_node("tools", ToolNode([pay]))
    graph = builder.add_conditional_edges(START, each_call).compile(checkpointer=InMemorySaver())
    calls = [{"name": "pay", "args": {"amount": it}, "id": str(it)} for it in (1, 2)]

    async def main():
        async with client:
            state = await graph.ainvoke({"messages": [AIMessage("", tool_calls=calls)]}, THREAD)
            for left in (2, 1):
                asked = state["__interrupt__"]
                assert len(asked) == left
                gateway.cli("approvals", "approve", asked[0].value["approval_id"])
                state = await graph.ainvoke(None, THREAD)
        return [it.text for it in state["messages"][1:]]

    assert (asyncio.run(main()), sorted(ran), pending(gateway)) == (["1", "2"], [1, 2], [])


def test_a_write_to_the_store_can_interrupt(gateway, start):
    client = start(NO_HOLD, ASK.replace('in Action::"call"', '== Action::"write"'))
    store = AegisStore(client, "profile")
    graph = graph_of(lambda _: get_store().put(("a",), "k", {"n": 1}), store=store)
    [asked] = graph.invoke({}, THREAD)["__interrupt__"]
    assert store.get(("a",), "k") is None
    gateway.cli("approvals", "approve", asked.value["approval_id"])
    assert (graph.invoke(None, THREAD), store.get(("a",), "k").value) == ({}, {"n": 1})


def test_a_tools_own_interrupt_passes_unjudged(gateway, start):
    hide = '@sanitize forbid (principal, action == Action::"receive", resource);'
    client = attach(start(TOOLS, WORK + hide))
    ask = client.tool("tools", "ask")(lambda: interrupt("mail ana.silva@gmail.com?"))
    graph = graph_of(lambda _: {"result": ask()})
    assert graph.invoke({}, THREAD)["__interrupt__"][0].value == "mail ana.silva@gmail.com?"
    assert graph.invoke(Command(resume="yes"), THREAD) == {"result": "yes"}
    assert len(decisions(gateway, "tools.*")) == 2
