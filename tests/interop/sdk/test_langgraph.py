"""The store beside LangGraph's own, threads as sessions, and approvals as interrupts."""

import asyncio
import json
from typing import Any, TypedDict

import aegis
import pytest
from aegis.langgraph import AegisStore, attach
from conftest import PERMIT, TOKEN, Payments, stand_in
from langchain_core.runnables import RunnableLambda
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.store.base import GetOp, Item, PutOp
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from .conftest import NO_HOLD, WORK, decisions, pending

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
        client = start(f"""upstreams.model.url = "{model.url}"
            [memory.notes]
            tier = "vector"
            dimensions = 2
            embeddings = {{ upstream = "model", model = "any" }}""")
        store = AegisStore(client, "notes", semantic=True)
        for user, note in [("bo", "x"), ("bo", "xxxy"), ("ana", "y"), ("ana", "xy")]:
            store.put((user,), note, {"note": note})
        [found] = store.search(("ana",), query="x", limit=1)
        assert (found.key, found.score) == ("xy", pytest.approx(0.7071, abs=1e-3))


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


def test_a_tools_own_interrupt_passes_unjudged(gateway, start):
    hide = '@sanitize forbid (principal, action == Action::"receive", resource);'
    client = attach(start(TOOLS, WORK + hide))
    ask = client.tool("tools", "ask")(lambda: interrupt("mail ana.silva@gmail.com?"))
    graph = graph_of(lambda _: {"result": ask()})
    assert graph.invoke({}, THREAD)["__interrupt__"][0].value == "mail ana.silva@gmail.com?"
    assert graph.invoke(Command(resume="yes"), THREAD) == {"result": "yes"}
    assert len(decisions(gateway, "tools.*")) == 2
