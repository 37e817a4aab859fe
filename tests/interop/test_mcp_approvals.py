"""The real MCP clients wait for a person, and a real server counts how often its tool runs."""

import json
import select
import subprocess
from contextlib import ExitStack

import pytest
from conftest import eventually, python_server
from test_mcp_clients import CLIENTS, HERE, client_command, front, text

SETTINGS = """
default_agent = "local"
approvals.hold = "{hold}"
[agents.local]
[upstreams.till]
kind = "mcp"
url = "{url}"
"""
POLICIES = """
permit (principal, action in Action::"call", resource);
@approval @reason("refunds over 500 need approval")
forbid (principal, action == Action::"till.refund", resource) when { context.input.amount > 500 };
"""
REFUND = {"order": "A-7", "amount": 900}
PAID = {"result": 90000}
ROUTES = [(client, "http") for client in CLIENTS] + [("python 2", "stdio"), ("ts 1", "stdio")]


def over(routes):
    return pytest.mark.parametrize(("client", "transport"), routes)


class Client:
    """A client that stays connected between calls."""

    def __init__(self, process):
        self.process = process

    def ask(self, arguments, *timeout):
        self.process.stdin.write(json.dumps(["refund", arguments, *timeout]).encode() + b"\n")

    def answer(self):
        assert select.select([self.process.stdout], [], [], 60)[0], "gave up waiting"
        return json.loads(self.process.stdout.readline())

    def call(self, arguments, *timeout):
        self.ask(arguments, *timeout)
        return self.answer()


@pytest.fixture(scope="module")
def till(tmp_path_factory):
    log = tmp_path_factory.mktemp("till") / "runs"
    with python_server(HERE / "clients/till.py", log) as url:
        yield url, log


@pytest.fixture
def runs(till):
    _, log = till
    log.write_text("")
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.fixture
def connect(gateway, peers, till, client, transport):
    def start(hold):
        settings = SETTINGS.format(hold=hold, url=till[0])
        gateway.configure(settings, POLICIES)
        gateway.cli("policy", "pull")
        gateway.start(settings, POLICIES)
        targets = {
            "http": f"http://{gateway.address}/till",
            "stdio": front("till", gateway.folder / "aegis.toml"),
        }
        command = client_command(peers, client, targets[transport])
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        stack.callback(process.kill)
        stack.callback(process.communicate, timeout=60)
        agent = Client(process)
        assert agent.answer() == ["refund"]
        return agent

    with ExitStack() as stack:
        yield start


def held_calls(gateway):
    return gateway.metric("aegis_approvals_held_calls")


def refusal(result):
    assert result["isError"], result
    return result["_meta"]["dev.aegis/refusal"]


def status(gateway, approval):
    return json.loads(gateway.cli("approvals", "show", approval, "--json"))["status"]


@over(ROUTES)
def test_a_held_call_goes_on_when_it_is_approved(gateway, connect, runs):
    agent = connect(hold="5m")
    agent.ask(REFUND)
    eventually(lambda: held_calls(gateway) == 1)
    [approval] = gateway.rows("approvals", "list")
    assert runs() == []

    gateway.cli("approvals", "approve", approval["id"])
    assert agent.answer()["structuredContent"] == PAID
    assert (runs(), status(gateway, approval["id"])) == ([REFUND], "used")


@over(ROUTES)
def test_a_retry_passes_once_after_approval(gateway, connect, runs):
    agent = connect(hold="50ms")
    approval = refusal(agent.call(REFUND))["approval_id"]
    assert refusal(agent.call(REFUND))["approval_id"] == approval
    gateway.cli("approvals", "approve", approval)
    assert refusal(agent.call(REFUND | {"amount": 901}))["approval_id"] != approval
    assert runs() == []

    assert agent.call(dict(reversed(REFUND.items())))["structuredContent"] == PAID
    assert refusal(agent.call(REFUND))["approval_id"] != approval
    assert runs() == [REFUND]


@over(ROUTES)
def test_a_resume_by_id_sends_the_stored_call_once(gateway, connect, runs):
    agent = connect(hold="50ms")
    waiting = agent.call(REFUND)
    approval = refusal(waiting)["approval_id"]
    # The text is all that a model sees.
    assert approval in text(waiting) and "aegis_approval_id" in text(waiting)
    resume = {"aegis_approval_id": approval}
    assert refusal(agent.call(resume))["approval_id"] == approval
    gateway.cli("approvals", "approve", approval)
    assert runs() == []

    assert agent.call(resume)["structuredContent"] == PAID
    assert refusal(agent.call(resume))["code"] == "approval_used"
    assert runs() == [REFUND]


@over([("python 2", "http"), ("ts 1", "http")])
def test_a_resume_drops_the_arguments_that_a_model_adds(gateway, connect, runs):
    agent = connect(hold="0s")
    approval = refusal(agent.call(REFUND))["approval_id"]
    gateway.cli("approvals", "approve", approval)
    reworded = {"order": "B-8", "amount": 9000, "aegis_approval_id": approval}
    assert agent.call(reworded)["structuredContent"] == PAID
    assert runs() == [REFUND]


# The 1.x Python client tells nobody that it has timed out: it neither cancels nor hangs up.
@over([route for route in ROUTES if route[0] != "python 1"])
def test_a_call_whose_client_timed_out_is_not_sent_on_approval(gateway, connect, runs):
    agent = connect(hold="5m")
    assert "timed out" in agent.call(REFUND, 2)["raised"].lower()
    [approval] = eventually(lambda: gateway.rows("approvals", "list"))
    eventually(lambda: held_calls(gateway) == 0)

    gateway.cli("approvals", "approve", approval["id"])
    small = REFUND | {"amount": 1}
    assert agent.call(small)["structuredContent"] == {"result": 100}
    assert (runs(), status(gateway, approval["id"])) == ([small], "approved")
    assert agent.call(REFUND)["structuredContent"] == PAID
    assert runs() == [small, REFUND]


@over([("python 1", "http"), ("python 1", "stdio")])
def test_a_call_whose_client_died_is_not_sent_on_approval(gateway, connect, runs):
    agent = connect(hold="5m")
    agent.ask(REFUND)
    eventually(lambda: held_calls(gateway) == 1)
    agent.process.kill()
    eventually(lambda: held_calls(gateway) == 0)

    [approval] = gateway.rows("approvals", "list")
    gateway.cli("approvals", "approve", approval["id"])
    gateway.stop()
    assert (runs(), status(gateway, approval["id"])) == ([], "approved")
