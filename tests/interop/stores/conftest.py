"""One server of each store for the whole run, and a gateway in front of it for each test."""

import json
from contextlib import ExitStack, contextmanager

import pytest

from . import chroma, langgraph, mcp_memory, qdrant

DRIVERS = {"chroma": chroma, "langgraph": langgraph, "qdrant": qdrant, "mcp-memory": mcp_memory}
AGENTS = ["writer", "reader", "support", "importer"]
SETTINGS = """
{top}
{tokens}
agents.importer.author = "system"
upstreams.web = {{ url = "{tools}", labels = ["untrusted"] }}
upstreams.pay.url = "{tools}"

[upstreams.store]
kind = "{kind}"
{endpoint}
{upstream}

[upstreams.store.collections.{name}]
{collection}
"""
PERMITS = """
permit (principal, action in Action::"call", resource == Upstream::"web");
permit (principal, action in Action::"call", resource == Upstream::"pay");
permit (principal, action in [Action::"read", Action::"write", Action::"delete"],
        resource in Upstream::"store");
@id("no-payments-after-untrusted-input")
forbid (principal, action in Action::"call", resource == Upstream::"pay")
when { context.labels.containsAny(["untrusted", "unverified"]) };
"""


def only(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


every_store = only(*DRIVERS)


def token(agent):
    return f"{agent}-token-0123456789"


class Governed:
    """The gateway, with a store as its upstream `store`, and the agents that use it."""

    def __init__(self, gateway, store, tools):
        self.gateway, self.store, self.tools = gateway, store, tools
        self.clients = ExitStack()

    def start(self, rules="", top="", upstream="", collection="", endpoint=None):
        """`NOTES` in the rules is the collection."""
        settings = SETTINGS.format(
            top=top,
            tokens="\n".join(f'agents.{agent}.token_env = "{agent}"' for agent in AGENTS),
            tools=self.tools.url,
            kind=self.store.kind,
            endpoint=endpoint or self.store.endpoint,
            upstream=upstream,
            name=self.store.collection,
            collection=collection,
        )
        rules = rules.replace("NOTES", f'Memory::"store/{self.store.collection}"')
        self.gateway.start(settings, PERMITS + rules, **{agent: token(agent) for agent in AGENTS})

    def stop(self):
        self.clients.close()
        self.gateway.stop()

    def session(self, agent, name="main", **options):
        return Session(self, agent, name, options)

    def memory(self, *arguments):
        return self.gateway.cli("memory", *arguments)

    def written(self):
        """The references of all items that were written, without their versions."""
        versions = [v for r in self.gateway.records() for v in r.get("versions_written", [])]
        return sorted({f"store/{version['memory_key']}" for version in versions})


class Session:
    """An agent's session. What it does not have itself is its store client's."""

    def __init__(self, governed, agent, name, options):
        self.gateway, self.agent, self.name = governed.gateway, agent, name
        url = f"http://{self.gateway.address}/v1/sessions/{name}/store"
        client = governed.store.client(url, token(agent), **options)
        self.client = governed.clients.enter_context(client)

    def __getattr__(self, name):
        return getattr(self.client, name)

    def send(self, method, path, body=None):
        headers = {"x-api-key": token(self.agent), "aegis-session": self.name}
        status, reply = self.gateway.send(method, path, body, headers=headers)
        return status, json.loads(reply)

    def browse(self):
        assert self.send("POST", "/web/page", {})[0] == 200

    def pay(self):
        return self.send("POST", "/pay/refunds", {"amount": 5})

    def labels(self):
        return self.send("GET", "/v1/session")[1]["labels"]

    @contextmanager
    def refused(self, code):
        with pytest.raises(self.client.Error) as raised:
            yield raised
        assert self.client.problem(raised.value)["code"] == code, raised.value


@pytest.fixture(scope="session")
def servers(tmp_path_factory, peers):
    running = {}

    def server(kind):
        if kind not in running:
            starting = DRIVERS[kind].Server.running(tmp_path_factory.mktemp(kind), peers)
            running[kind] = stack.enter_context(starting)
        return running[kind]

    with ExitStack() as stack:
        yield server


@pytest.fixture
def store(request, servers):
    server = servers(request.param)
    server.empty()
    return server


@pytest.fixture
def aegis(gateway, store, payments):
    governed = Governed(gateway, store, payments)
    yield governed
    governed.stop()
