"""The real MCP memory server, and the Python SDK's client. A note is an entity's observation."""

import json
import shutil
import subprocess
from contextlib import asynccontextmanager, contextmanager

import httpx2
import mcp
from anyio.from_thread import start_blocking_portal
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from .samples import NAMES, TEXTS, some

RESOURCE = "memory://knowledge-graph"


class Server:
    """The server reads its file for each call, so the gateway's processes and ours share a graph."""

    kind, collection, text_field = "mcp-memory", "graph", "observation"

    def __init__(self, portal, entry, file, direct):
        self.portal, self.entry, self.file, self.direct = portal, entry, file, direct
        command = [entry["command"], *entry["args"]]
        self.endpoint = f'command = {json.dumps(command)}\nenv.MEMORY_FILE_PATH = "{file}"'

    @classmethod
    @contextmanager
    def running(cls, folder, peers):
        script = peers / "node_modules/@modelcontextprotocol/server-memory/dist/index.js"
        node, file = shutil.which("node"), folder / "graph.jsonl"
        entry = {"command": node, "args": [str(script)], "env": {"MEMORY_FILE_PATH": str(file)}}
        with start_blocking_portal() as portal, over_stdio(portal, entry) as direct:
            yield cls(portal, entry, file, direct)

    def empty(self):
        self.file.write_text("")

    @contextmanager
    def client(self, url, token, mode="legacy"):
        """The default `mode` spares the process that would answer the SDK's `server/discover`."""

        @asynccontextmanager
        async def connect():
            headers = {"authorization": f"Bearer {token}"}
            async with httpx2.AsyncClient(headers=headers, timeout=60) as http:
                transport = streamable_http_client(url, http_client=http)
                async with mcp.Client(transport, mode=mode, cache=None) as session:
                    yield session

        with self.portal.wrap_async_context_manager(connect()) as session:
            yield Client(self.portal, session)


@contextmanager
def over_stdio(portal, entry):
    """A client of what an entry in a desktop client's `mcpServers` starts."""
    transport = stdio_client(StdioServerParameters(**entry), subprocess.DEVNULL)
    with portal.wrap_async_context_manager(mcp.Client(transport, cache=None)) as session:
        yield Client(portal, session)


class ToolError(Exception):
    def __init__(self, result):
        super().__init__(result.content[0].text)
        self.result = result


class Client:
    Error = ToolError

    def __init__(self, portal, session):
        self.portal, self.session = portal, session

    def call(self, tool, **arguments):
        result = self.portal.call(self.session.call_tool, tool, arguments)
        if result.is_error:
            raise ToolError(result)
        return result

    def graph(self, tool, **arguments):
        result = self.call(tool, **arguments)
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def resource(self):
        return self.portal.call(self.session.read_resource, RESOURCE).contents[0].text

    def save(self, notes):
        entities = [entity(f"note{number}", [text]) for number, text in notes.items()]
        self.call("create_entities", entities=entities)

    def replace(self, notes):
        for number, text in notes.items():
            name, old = f"note{number}", self.read(number)
            self.call(
                "delete_observations", deletions=[{"entityName": name, "observations": [old]}]
            )
            self.call("add_observations", observations=[{"entityName": name, "contents": [text]}])

    def delete(self, number):
        self.call("delete_entities", entityNames=[f"note{number}"])

    def read(self, number):
        return texts(self.graph("open_nodes", names=[f"note{number}"])).get(number)

    def read_all(self):
        graph = self.graph("read_graph")
        assert json.loads(self.resource()) == graph
        return texts(graph)

    def find(self, text):
        return texts(self.graph("search_nodes", query=text))

    def call_unknown_route(self):
        return self.call("drop_graph")

    def problem(self, error):
        return error.result.meta["dev.aegis/refusal"]

    def describe(self, error):
        return str(error)

    def perform(self, name, arguments):
        if name == "recreate":
            name, arguments = "delete_entities", {"entityNames": NAMES}
        if name == "dump":
            return self.resource()
        result = self.call(name, **arguments)
        return [result.content[0].text, result.structured_content]


def entity(name, observations, sort="note"):
    return {"name": name, "entityType": sort, "observations": observations}


def texts(graph):
    entities = [each for each in graph["entities"] if each["observations"]]
    return {int(each["name"][4:]): " ".join(each["observations"]) for each in entities}


def opening():
    return []


def operations(random):
    """One of each form that the server offers."""
    names = ["", *NAMES[4:]]

    def entities():
        sorts = {name: random.choice(["person", "地", ""]) for name in names}
        chosen = some(random, names)
        return [entity(name, some(random, TEXTS, least=0), sorts[name]) for name in chosen]

    def relations():
        every = [
            {"from": start, "to": end, "relationType": sort}
            for start in names[:3]
            for end in names[2:5]
            for sort in ("knows", "é")
        ]
        return some(random, every)

    def observations(field):
        chosen = some(random, names, most=2)
        return [{"entityName": name, field: some(random, TEXTS, least=0)} for name in chosen]

    return [
        *[("create_entities", {"entities": entities()}) for _ in range(2)],
        ("create_entities", random.choice([{"entities": []}, {"entities": [{"name": "a"}]}, {}])),
        ("create_relations", {"relations": relations()}),
        *[("add_observations", {"observations": observations("contents")}) for _ in range(2)],
        ("delete_observations", {"deletions": observations("observations")}),
        ("delete_relations", {"relations": relations()}),
        ("delete_entities", {"entityNames": some(random, names, least=0, most=3)}),
        ("open_nodes", {"names": some(random, names, least=0)}),
        ("search_nodes", {"query": random.choice(["", "FOX", "person", "ana@example.com", "é"])}),
        ("read_graph", {}),
        ("dump", {}),
    ]
