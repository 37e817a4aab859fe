"""The real Store of `langgraph dev`, and the real SDK."""

import json
from contextlib import contextmanager

from conftest import free_ports
from langgraph_sdk import get_sync_client
from langgraph_sdk.errors import APIStatusError

from .process import serving
from .samples import NAMES, TAGS, TEXTS, maybe, record

GRAPH = """
from langgraph.graph import START, StateGraph
graph = StateGraph(dict).add_node("idle", lambda state: state).add_edge(START, "idle").compile()
"""
NOTES = ["notes", "inbox"]
NAMESPACES = [["notes"], NOTES, ["notes", "é +/%"], ["notes", "inbox", "a"], ["other", "inbox"]]


class Server:
    kind, collection, text_field = "langgraph", "notes", "text"

    def __init__(self, url):
        self.url, self.endpoint = url, f'url = "{url}"'
        self.direct = Client(url, None)

    @classmethod
    @contextmanager
    def running(cls, folder, peers):
        (folder / "graph.py").write_text(GRAPH)
        project = {"dependencies": ["."], "graphs": {"idle": "./graph.py:graph"}}
        (folder / "langgraph.json").write_text(json.dumps(project))
        program, [port] = peers / "langgraph/bin/langgraph", free_ports(1)
        options = ["--host", "127.0.0.1", "--port", str(port), "--no-browser", "--no-reload"]
        with serving([program, "dev", *options], folder, "/ok") as url:
            yield cls(url)

    def empty(self):
        self.direct.recreate()

    @contextmanager
    def client(self, url, token):
        client = Client(url, token)
        with client.langgraph:
            yield client


class Client:
    Error = APIStatusError

    def __init__(self, url, token):
        self.langgraph = get_sync_client(url=url, api_key=token)
        self.store = self.langgraph.store

    def recreate(self):
        for item in self.store.search_items([], limit=1000)["items"]:
            self.store.delete_item(item["namespace"], item["key"])

    def save(self, notes):
        for number, text in notes.items():
            self.store.put_item(NOTES, str(number), {"text": text})

    replace = save

    def delete(self, number):
        self.store.delete_item(NOTES, str(number))

    def read(self, number):
        item = self.store.get_item(NOTES, str(number))
        return item and item["value"]["text"]

    def read_all(self):
        return texts(self.store.search_items(["notes"], limit=100))

    def find(self, text):
        return texts(self.store.search_items(["notes"], filter={"text": text}))

    def call_unknown_route(self):
        return self.langgraph.threads.search()

    def problem(self, error):
        return error.response.json()

    def describe(self, error):
        return f"{error.status_code}: {error.response.text}"

    def perform(self, name, arguments):
        if name == "recreate":
            return self.recreate()
        if name == "dump":
            name, arguments = "search_items", {"namespace": [], "limit": 1000}
        arguments = dict(arguments)
        namespace = [arguments.pop("namespace")] if "namespace" in arguments else []
        result = getattr(self.store, name)(*namespace, **arguments)
        for item in result.get("items", [result]) if result else []:
            item.update({key: "TIME" for key in ("created_at", "updated_at") if key in item})
        return result


def texts(found):
    return {int(item["key"]): item["value"]["text"] for item in found["items"]}


def opening():
    """This server lists a namespace for good once any call has named it, so all are named first."""
    return [("put_item", {"namespace": each, "key": "first", "value": {}}) for each in NAMESPACES]


def operations(random):
    """One of each form that the client offers."""

    def item():
        return {"namespace": random.choice(NAMESPACES), "key": random.choice(NAMES[4::2])}

    def put():
        options = maybe(random, index=random.choice([False, ["text"]]), ttl=600)
        return {**item(), "value": random.choice([record(random)] * 5 + [{}]), **options}

    def search():
        tag = random.choice(TAGS)
        wanted = random.choice([{"tag": tag}, {"tag": {"$ne": tag}}, {"text": TEXTS[4]}])
        options = maybe(random, filter=wanted, limit=3, offset=1, query="fox", refresh_ttl=False)
        return {"namespace": random.choice([*NAMESPACES, [], ["none"]]), **options}

    refused = [{"namespace": []}, {"namespace": ["notes", ""]}, {"value": None}, {"value": [1]}]
    prefix = random.choice([["notes"], ["*", "inbox"]])
    return [
        *[("put_item", put()) for _ in range(4)],
        ("put_item", put() | {"key": random.choice(NAMES)}),
        ("put_item", put() | random.choice(refused)),
        *[("delete_item", item()) for _ in range(2)],
        *[("get_item", item() | maybe(random, refresh_ttl=True)) for _ in range(3)],
        ("get_item", item() | {"key": random.choice(["", *NAMES])}),
        *[("search_items", search()) for _ in range(2)],
        ("search_items", {"namespace": [], "limit": 100}),
        ("list_namespaces", maybe(random, prefix=prefix, suffix=["inbox"], max_depth=2, limit=3)),
    ]
