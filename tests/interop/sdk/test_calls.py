"""Refusals, approvals, and the context that a call carries."""

import asyncio
import json
import pickle
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aegis
import httpx
import httpx2
import mcp
import openai
import pytest
from conftest import PERMIT, TOKEN, Payments, eventually, python_server, stand_in
from mcp.client.streamable_http import streamable_http_client
from opentelemetry.sdk.trace import TracerProvider

from .conftest import NO_HOLD, USERS, decisions, pending

TRACEPARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"
RULES = """
permit (principal, action, resource);
@id("cap") @reason("too much") forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount > 5000 };
@approval forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount > 500 };
"""


def pay(server):
    return f"""{USERS}{NO_HOLD}
    upstreams.pay.url = "{server.url}"
    upstreams.pay.tools.refund = {{ route = "POST /refunds", input = {{ amount = "integer" }} }}
    """


def refund(client, amount):
    return client.request("POST", "pay", "/refunds", json={"amount": amount})


class Scripted(Payments):
    """Answers with `server.reply`, a status, headers and a body. Without one it hangs up."""

    def do_POST(self):
        self.server.seen.append((self.path, self.headers, self.body().decode()))
        if self.server.reply is None:
            self.close_connection = True
            return
        status, headers, body = self.server.reply
        self.send_response(status)
        for name, value in {**headers, "content-length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())


def test_denials_and_limits_are_typed(start_either, payments):
    limit = 'limits = [{ id = "rate", actions = ["pay.refund"], calls = 1, per = "1h" }]'
    client = start_either(pay(payments) + limit, RULES)
    with pytest.raises(aegis.Denied) as denied:
        refund(client, 9000)
    error = pickle.loads(pickle.dumps(denied.value))
    assert (error.reason, error.policy_ids, error.executed) == ("too much", ("cap",), "no")
    assert error.record and error.status == 403
    assert refund(client, 1).json()["id"] == "re_1"
    with pytest.raises(aegis.Limited) as limited:
        refund(client, 1)
    assert limited.value.limit == "rate" and limited.value.retry_after > 0
    with pytest.raises(ValueError, match="another upstream"):
        client.request("GET", "pay", "/%2e./v1/session")
    for path in ("/refunds#1", "/refunds?a=1"):
        with pytest.raises(ValueError, match="query"):
            client.request("POST", "pay", path, params={"b": 2})
    assert len(payments.seen) == 1


def test_a_pending_call_passes_after_its_approval(gateway, start_either, payments):
    client = start_either(pay(payments), RULES)
    with pytest.raises(aegis.ApprovalPending) as asked:
        refund(client, 900)
    approval = asked.value.approval_id
    with pytest.raises(aegis.ApprovalPending):
        client.wait_for_approval(approval, timeout=0)
    gateway.cli("approvals", "approve", approval)
    client.wait_for_approval(approval)
    assert refund(client, 900).status_code == 200

    with pytest.raises(aegis.ApprovalPending) as again:
        refund(client, 900)
    assert again.value.first_record
    gateway.cli("approvals", "deny", again.value.approval_id, "--comment", "once is enough")
    with pytest.raises(aegis.Denied, match="once is enough"):
        client.wait_for_approval(again.value.approval_id)
    assert len(payments.seen) == 1


def test_a_client_can_wait_for_approvals_by_itself(gateway, start_either, payments):
    rule = '@approval forbid (principal, action == Action::"write", resource);'
    client = start_either(pay(payments), RULES + rule, approval_timeout=60)

    def decide(verb):
        gateway.cli("approvals", verb, eventually(lambda: pending(gateway))[0])

    with ThreadPoolExecutor(1) as approver, aegis.context(session="ü", user="ana"):
        approver.submit(decide, "approve")
        assert refund(client, 900).json()["id"] == "re_1"
        approver.submit(decide, "approve")
        assert client.safe_write("profile", "k", 1).provenance.author == "human"
        approver.submit(decide, "deny")
        with pytest.raises(aegis.Denied, match="approval_denied"):
            refund(client, 901)
    assert [body for *_, body in payments.seen] == ['{"amount":900}']


def test_a_call_that_may_have_run_is_not_sent_again(start_either):
    with stand_in(Scripted) as upstream:
        with pytest.raises(aegis.Unavailable) as lost:
            refund(start_either(pay(upstream), approval_timeout=60), 1)
        assert (lost.value.executed, lost.value.status, len(upstream.seen)) == ("unknown", 502, 1)


def test_a_gateway_that_does_not_answer_says_whether_the_call_left():
    with stand_in(Scripted) as mute, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, executed in [
            (mute.url, "unknown"),
            (f"http://127.0.0.1:{deaf.getsockname()[1]}", "no"),
        ]:
            with aegis.Aegis(url, TOKEN) as client, pytest.raises(aegis.Unavailable) as lost:
                refund(client, 1)
            assert lost.value.executed == executed
        assert len(mute.seen) == 1


def test_an_upstreams_own_refusal_is_a_reply_and_its_cookie_is_not_kept(start):
    problem = {"code": "approval_needed", "approval_id": "apr_0", "status": 403, "reason": ""}
    problem |= {"executed": "no", "record": "other:1", "error": {"type": "aegis_error"}}
    headers = {"content-type": "application/problem+json", "set-cookie": "who=ana; Path=/"}
    with stand_in(Scripted, (403, headers, json.dumps(problem))) as upstream:
        client = start(pay(upstream))
        assert [refund(client, 1).status_code for _ in range(2)] == [403, 403]
        assert [headers["cookie"] for _, headers, _ in upstream.seen] == [None, None]


def test_a_proxy_in_the_environment_is_not_used(start_either, payments, monkeypatch):
    monkeypatch.setenv("http_proxy", payments.url)
    monkeypatch.setenv("no_proxy", "")
    assert start_either().labels() == set()


def test_a_gateway_with_its_own_certificate_needs_tls(gateway, start):
    make = "openssl req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=aegis"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(make.split(), cwd=gateway.folder, check=True, capture_output=True)
    start('tls = { cert_file = "cert.pem", key_file = "key.pem" }')
    url = f"https://{gateway.address}"
    with aegis.Aegis(url, TOKEN) as client, pytest.raises(aegis.Unavailable, match="CERTIFICATE"):
        client.labels()
    tls = ssl.create_default_context(cafile=gateway.folder / "cert.pem")
    with aegis.Aegis(url, TOKEN, tls=tls) as client:
        assert client.labels() == set()


def test_a_served_request_has_its_own_context_and_no_other(start):
    client = start(f'{USERS}memory.own.owner = "user"')

    def session():
        return client.safe_write("profile", "k", 1).provenance.session

    standing = session()
    with aegis.context(session="a b", user="ana"):
        named = session()
        with aegis.context_from({}):
            assert session() == standing != named
            with pytest.raises(aegis.AegisError, match="user"):
                client.safe_write("own", "k", 1)
    with aegis.context_from({"Baggage": "other=1, aegis.session=a%20b;note"}):
        assert session() == named


def test_the_newest_span_is_the_parent(start):
    client, tracer = start(), TracerProvider().get_tracer("test")

    def parent():
        return client.safe_write("profile", "k", 1).provenance.parent_span

    assert parent() is None
    with tracer.start_as_current_span("outer") as outer:
        assert parent() == f"{outer.context.span_id:016x}"
        with aegis.context(traceparent=TRACEPARENT):
            assert parent() == "00f067aa0ba902b7"
            with tracer.start_as_current_span("inner") as inner:
                assert parent() == f"{inner.context.span_id:016x}"


def test_a_called_agent_goes_on_in_its_callers_chain(gateway, start):
    class Finance(Payments):
        def do_POST(self):
            self.body()
            with aegis.context_from(self.headers):
                self.answer(200, json.dumps(finance.safe_write("profile", "k", 1).version))

    with stand_in(Finance) as server:
        (gateway.folder / "finance.token").write_text("finance-token-0123456789")
        billing = start(f"""{USERS}agents.finance.token_file = "finance.token"
            upstreams.finance = {{ url = "{server.url}", agent = "finance" }}""")
        caller = aegis.context(session="run", user="ana", traceparent=TRACEPARENT)
        with aegis.Aegis(gateway.url, "finance-token-0123456789") as finance, caller:
            assert billing.request("POST", "finance", "/work").json() == 1
    [call], [write] = decisions(gateway, "finance.*"), decisions(gateway, "write")
    assert (write["agent_id"], write["chain"]) == ("finance", ["billing"])
    assert (write["user"], write["trace_id"]) == (call["user"], TRACEPARENT[3:35])


@pytest.mark.parametrize("library", [httpx, httpx2])
@pytest.mark.parametrize("is_async", [False, True])
def test_another_client_tells_only_the_gateway(gateway, start, payments, library, is_async):
    def post(url):
        if not is_async:
            with client.instrument(library.Client(follow_redirects=True)) as http:
                return http.post(url, json={"amount": 1})

        async def post():
            async with client.instrument(library.AsyncClient(follow_redirects=True)) as http:
                return await http.post(url, json={"amount": 1})

        return asyncio.run(post())

    with stand_in(Scripted, (307, {"location": payments.url}, "")) as upstream:
        client = start(pay(upstream))
        with aegis.context(session="rün", user="ana", traceparent=TRACEPARENT):
            mine = client.safe_write("profile", "k", 1).provenance.session
            assert post(payments.url).status_code == 200
            assert post(f"{gateway.url}/pay/refunds").status_code == 200
            # A server elsewhere cannot send the agent to the gateway with its token.
            upstream.reply = (307, {"location": f"{gateway.url}/pay/refunds"}, "")
            with pytest.raises(aegis.AegisError, match="unauthenticated"):
                aegis.raise_for_refusal(post(upstream.url))
    [call] = decisions(gateway, "pay.refund")
    assert (call["session"], call["parent_span"]) == (mine, "00f067aa0ba902b7") and call["user"]
    private = {"authorization", "aegis-session", "aegis-user", "traceparent"}
    assert [private & {*map(str.lower, it)} for _, it, _ in payments.seen] == [set(), set()]


def test_openais_client_carries_the_session(gateway, start, payments):
    client = start(f'upstreams.llm.url = "{payments.url}"', PERMIT)
    http = client.instrument(openai.DefaultHttpxClient())
    llm = openai.OpenAI(base_url=f"{gateway.url}/llm", api_key=TOKEN, http_client=http)
    with llm, aegis.context(session="run-7"):
        llm.chat.completions.create(model="any", messages=[])
        mine = client.safe_write("profile", "k", 1).provenance.session
    assert [it["session"] for it in decisions(gateway, "llm.*")] == [mine]


def test_an_mcp_client_carries_the_session(gateway, start):
    async def call():
        async with client.instrument(httpx2.AsyncClient(timeout=60)) as http:
            transport = streamable_http_client(f"{gateway.url}/shop", http_client=http)
            async with mcp.Client(transport) as shop:
                return await shop.call_tool("customer", {"id": 7})

    with python_server(Path(__file__).parents[1] / "clients/shop.py") as url:
        client = start(f'upstreams.shop = {{ kind = "mcp", url = "{url}" }}')
        with aegis.context(session="run-7"):
            assert not asyncio.run(call()).is_error
            mine = client.safe_write("profile", "k", 1).provenance.session
    assert [it["session"] for it in decisions(gateway, "shop.*")] == [mine]
