"""docs/admin-openapi.json against the router, and against the replies of the real gateway."""

import http.client
import json
import re
import time
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

import openapi_spec_validator
from conftest import PERMIT, eventually
from fleet.pods import Fleet
from fleet.servers import Minio, Postgres
from jsonschema import Draft202012Validator
from slack_sdk.signature import SignatureVerifier

ROOT = Path(__file__).parents[2]
SPEC = json.loads((ROOT / "docs/admin-openapi.json").read_text())
OPERATIONS = {
    operation["operationId"]: (method.upper(), path, operation)
    for path, route in SPEC["paths"].items()
    for method, operation in route.items()
}
ROLES = ["none", "viewer", "approver", "admin"]
TOKENS = {role: f"{role}-token-0123456789" for role in ROLES[1:]}
SETTINGS = """
approvals.hold = 0
candidate_policies = "next"
checks.to_customer = {{ any = "/to", matches = "^cus_" }}
incidents.capture = true
incidents.slack = {{ api_url = "{url}", channel = "C0123456789", token_env = "SLACK" }}
operators.vi = {{ token_env = "viewer", role = "viewer" }}
operators.ap = {{ token_env = "approver", role = "approver" }}
operators.ad = {{ token_env = "admin", role = "admin" }}
upstreams.pay.url = "{url}"
upstreams.pay.tools.refund = {{ route = "POST /refunds", cost = 0.5, input = {{ to = "string" }} }}
upstreams.web = {{ url = "{url}", labels = ["untrusted"] }}
upstreams.trial = {{ url = "{url}", mode = "shadow" }}
upstreams.notes = {{ url = "{url}", kind = "langgraph" }}
memory.held.quarantine = true
memory.rules = {{}}
limits = [{{ id = "refunds", actions = ["pay.refund"], calls = 9, cost = 9.0, per = "1h" }}]

[approvals.slack]
api_url = "{url}"
channel = "C0123456789"
token_env = "SLACK"
signing_secret_env = "SLACK"
approvers = {{ U024BE7LH = "ap" }}
"""
SLACK = "slack-secret-0123456789"
# One stand-in is the tools, Slack and the outside store.
REPLY = {"ok": True, "ts": "1.2", "items": [{"namespace": ["notes"], "key": "k", "value": {}}]}
RULES = """
@approval forbid (principal, action == Action::"write", resource == Memory::"rules");
@shadow forbid (principal, action == Action::"pay.refund", resource)
unless { context.checks.to_customer && context.input.to == "cus_1" };
forbid (principal, action == Action::"trial.*", resource);
"""
OF_A_HUB = {"listLogs", "verifyLogs"}
NOTHING = "forbid (principal, action, resource);"


def closed(node):
    """The file lets replies gain fields. Here, one that it does not name is a failure."""
    if isinstance(node, list):
        return [closed(it) for it in node]
    if not isinstance(node, dict):
        return node
    rest = {"additionalProperties": False} if "properties" in node else {}
    return rest | {name: closed(it) for name, it in node.items()}


COMPONENTS = closed(SPEC["components"])


def resolved(node):
    if "$ref" not in node:
        return node
    _, _, section, name = node["$ref"].split("/")
    return SPEC["components"][section][name]


def validate(instance, schema):
    validator = Draft202012Validator({**closed(schema), "components": COMPONENTS})
    faults = [fault for error in validator.iter_errors(instance) for fault in causes(error)]
    assert not faults, "\n".join(faults)


def causes(error):
    inner = [fault for it in error.context for fault in causes(it)]
    return inner or [f"{error.json_path}: {error.message}"]


def least_role(operation, body):
    for field, role in operation.get("x-role-with", {}).items():
        value = body
        for name in field.split("."):
            value = value.get(name, {})
        if value:
            return role
    return operation["x-least-role"]


class Client:
    """Makes each request with the role below its least, which must fail, and then with that."""

    def __init__(self, gateway):
        self.gateway, self.succeeded = gateway, set()

    def __call__(self, name, *segments, body=None, status=200, **query):
        role = least_role(OPERATIONS[name][2], body or {})
        if role != "none":
            below = ROLES[ROLES.index(role) - 1]
            self.send(name, segments, query, body, bearer(below), 401 if below == "none" else 403)
        return self.send(name, segments, query, body, bearer(role), status)

    def send(self, name, segments, query, body, headers, status):
        method, path, operation = OPERATIONS[name]
        parameters = {it["name"]: it for it in map(resolved, operation.get("parameters", []))}
        named = dict(zip(re.findall(r"{(\w+)}", path), segments, strict=True))
        for parameter, value in (named | query).items():
            validate(value, parameters[parameter]["schema"])
        if body is None:
            assert not operation.get("requestBody", {}).get("required"), name
        else:
            [(media, content)] = operation["requestBody"]["content"].items()
            validate(body, content["schema"])
            body = json.dumps(body) if media == "application/json" else urlencode(body)
        words = {key: "true" if it is True else it for key, it in query.items()}
        target = path.format(**named) + (f"?{urlencode(words)}" if query else "")
        with closing(http.client.HTTPConnection(self.gateway.admin, timeout=60)) as connection:
            connection.request(method, target, body, headers)
            reply = connection.getresponse()
            content, self.headers = reply.read(), reply.headers
        assert reply.status == status, (name, content)
        if status < 400:
            self.succeeded.add(name)
        responses = operation["responses"]
        return self.read(content, resolved(responses.get(str(status)) or responses["default"]))

    def read(self, content, response):
        assert all(name in self.headers for name in response.get("headers", {}))
        if "content" not in response:
            assert not content
            return None
        media = self.headers.get_content_type()
        schema = response["content"][media].get("schema")
        if schema is None:
            assert content
            return content
        lines = content.splitlines() if media == "application/x-ndjson" else [content]
        values = [json.loads(line) for line in lines]
        for value in values:
            validate(value, schema)
        assert values[-1] != [], "an empty list says nothing of its schema"
        return values[-1]


def bearer(role):
    return {"authorization": f"Bearer {TOKENS[role]}"} if role in TOKENS else {}


def test_the_file_is_valid_openapi():
    openapi_spec_validator.validate(SPEC, cls=openapi_spec_validator.OpenAPIV31SpecValidator)


def test_its_routes_are_exactly_the_routers():
    source = (ROOT / "src/server/admin/mod.rs").read_text()
    routed = set()
    for route in source.split(".route(")[1:]:
        path, handlers = re.match(r'\s*"([^"]+)",([^;]*)', route).groups()
        methods = re.findall(r"\b(get|post|put|patch|delete)\(", handlers)
        assert methods, path
        routed |= {(method.upper(), path) for method in methods}
    assert sorted(routed) == sorted((method, path) for method, path, _ in OPERATIONS.values())


def test_the_gateway_serves_the_file(gateway):
    gateway.start("", PERMIT)
    status, text = gateway.probe("/v1/openapi.json")
    assert (status, json.loads(text)) == (200, SPEC)


def test_operations_need_the_role_and_answer_as_the_file_says(gateway, payments):
    payments.reply = REPLY
    (gateway.folder / "next").mkdir()
    (gateway.folder / "next/main.cedar").write_text(NOTHING)
    gateway.start(SETTINGS.format(url=payments.url), PERMIT + RULES, SLACK=SLACK, **TOKENS)
    call = Client(gateway)
    for part in (pages, approvals, control, memory, incident, snapshots, policy, trace, data):
        part(call)
    for name in OF_A_HUB:
        call(name, status=404)
    assert call.succeeded == set(OPERATIONS) - OF_A_HUB


def test_a_hub_answers_as_the_file_says(tmp_path, payments):
    with (
        Postgres() as postgres,
        Minio() as minio,
        Fleet(tmp_path, postgres, minio, payments) as fleet,
    ):
        fleet.env |= TOKENS
        fleet.change(operators={f"the-{it}": {"token_env": it, "role": it} for it in TOKENS})
        pod, hub = fleet.start("serve", "hub")
        poison = {"record": pod.put("profile/bank", 1).ok().headers["aegis-record"]}
        hub.has_verified(pod)
        call = Client(hub)
        [first] = call("listLogs", limit=1)
        call("listLogs", all=True, after=first["origin"])
        assert len(call("verifyLogs")["result"]) == 2
        call("verifyLogs", body={"origin": pod.origin})
        call("verifyLogs", body={"origin": "absent"}, status=404)
        assert call.succeeded == OF_A_HUB
        assert call("traceHealth")["is_hub"]
        assert call("listDecisions")["records"]
        Client(pod)("scopeIncident", body=poison, status=400)
        pod.kill()
        eventually(lambda: "lost" in [it["state"] for it in call("listLogs")])
        assert not call("scopeIncident", body=poison)["is_complete"]


def act(call, session, method, path, body=None, status=200):
    """What the agent does in one of its sessions."""
    got, text = call.gateway.send(method, f"/v1/sessions/{session}{path}", body)
    assert got == status, text
    return json.loads(text)


def write(call, session, item, value, status=200):
    return act(call, session, "PUT", f"/v1/memory/{item}", {"value": value}, status)


def pages(call):
    for name in ("live", "ready", "metrics", "openapi", "consolePage", "whoAmI"):
        call(name)
    for name in ("index.html", "app.js", "style.css", "icon.svg"):
        call("consoleFile", name)
    call("consoleFile", "absent.js", status=404)
    call("home", status=303)
    call("consoleHome", status=303)
    visit = call.send("signIn", (), {}, {"token": TOKENS["viewer"]}, {"aegis-proof": "new"}, 200)
    console = {"aegis-proof": visit["proof"], "cookie": call.headers["set-cookie"].split(";")[0]}
    call.send("signOut", (), {}, None, console, 200)
    call.send("whoAmI", (), {}, None, console, 401)


def approvals(call):
    def ask(value):
        return write(call, "asks", "rules/k", value, status=403)["approval_id"]

    first, second = ask("ana@example.com"), ask("long " * 2000)
    call("listApprovals", agent="billing", action="write", all=True, limit=5)
    call("approvalLink", first, status=303)
    call("showApproval", second)
    call("reveal", first)
    call("approve", first, body={"comment": "checked"})
    call("deny", second)
    call("deny", second, status=409)
    ask(3)
    call("approveMany", body={"agent": "billing"})
    ask(4)
    call("denyMany", body={"all": True})
    assert "error" in call.send("denyMany", (), {}, {"ids": [first]}, bearer("viewer"), 200)[0]
    click(call, ask(5))


def click(call, approval):
    payload = {"user": {"id": "U024BE7LH"}, "actions": [{"action_id": "deny", "value": approval}]}
    body, stamp = {"payload": json.dumps(payload)}, str(int(time.time()))
    for secret, status in (("another", 401), (SLACK, 200)):
        signed = SignatureVerifier(secret).generate_signature(timestamp=stamp, body=urlencode(body))
        headers = {"x-slack-request-timestamp": stamp, "x-slack-signature": signed}
        call.send("slackAction", (), {}, body, headers, status)
    assert call("showApproval", approval)["status"] == "denied"


def control(call):
    act(call, "pays", "POST", "/pay/refunds", {"to": "cus_7"})
    call("budget")
    for target in ({"agent": "billing"}, {"agent": "billing", "session": "s"}, {"tool": "pay.*"}):
        call("suspend", body=target)
        call("listSuspensions")
        call("resume", body=target)
    call("showSession", agent="billing", session="pays")
    call("showSession", agent="nobody", status=400)
    call("resetSession", body={"agent": "billing", "session": "pays"})
    order = {"agent": "billing", "namespaces": ["profile"], "user": "ana", "ttl": "1h"}
    issued = call("issueToken", body=order)
    call("listTokens")
    call("revokeToken", issued["token_id"])


def memory(call):
    act(call, "marked", "POST", "/web/page", {})
    first, second = (write(call, "marked", f"held/{key}", 1)["ref"] for key in "ab")
    call("listNamespaces")
    call("listQuarantine")
    call("listQuarantine", namespace="held", limit=1)
    call("confirmItem", body={"item": first})
    call("discardItem", body={"item": second, "comment": "wrong"})
    call("showItem", body={"item": second})
    call("showItem", body={"item": "held", "key": "a", "value": True})
    call("clearLabel", body={"item": first, "label": "untrusted"})
    assert call("listItems", namespace="held", limit=1)["items"]
    call("adopt", body={"upstream": "notes", "apply": True})
    assert call("listItems", namespace="notes")["items"]


def incident(call):
    write(call, "clean", "profile/bank", "account 1")
    poison = {"record": write(call, "marked", "profile/bank", "account 2")["provenance"]["record"]}
    act(call, "reader", "GET", "/v1/memory/profile/bank")
    act(call, "reader", "POST", "/pay/refunds", {"to": "eve@example.com"})
    [refund] = call("find", body={"value": "eve@example.com"})["records"]
    assert call("origin", body={"record": str(json.loads(refund)["seq"])})["suspects"]
    assert call("scopeIncident", body=poison)["groups"]
    call("recipients", body=poison)
    for apply in (False, True):
        call("contain", body=poison | {"apply": apply})
    call("listContained")
    call("listSuspensions")
    for apply in (False, True):
        assert call("rollBack", body=poison | {"apply": apply})["result"]["items"]
        call("release", body=poison | {"apply": apply})
    assert call("scopeIncident", body=poison | {"all": True})["operations"]
    assert call("incidentReport", body=poison | {"send": True})["sent"]


def snapshots(call):
    call("takeSnapshot", body={"namespace": "profile", "name": "before"})
    write(call, "clean", "profile/new", 1)
    call("listSnapshots")
    call("diffSnapshots", body={"from": "before"})
    assert "error" in call("replaySnapshot", body={"snapshot": "before"})
    for name in ("restoreSnapshot", "replaySnapshot"):
        for apply in (False, True):
            assert "result" in call(name, body={"snapshot": "before", "apply": apply})
    call("deleteSnapshot", body={"snapshot": "before"})


def policy(call):
    [record] = call("listDecisions", would_block=True, since="1h", limit=1)["records"]
    act(call, "tries", "POST", "/trial/page", {})
    report = call("policyReport", since="1h")
    assert report["by_rule"] and report["candidates"]
    assert call("explain", body={"record": str(record["seq"])})["shadow"]
    typed = {"agent": "billing", "action": "pay.refund", "input": {"to": "cus_7"}}
    assert call("explain", body={"call": typed})["checks"]
    broken = call("explain", body={"call": typed | {"input": {"to": 7}}})
    assert any("error" in rule for rule in broken["rules"])
    assert call("backtest", body={"policy": {"version": "current"}})["result"]["still_blocked"]
    files = [["none.cedar", ["none.cedar", NOTHING]]]
    written = {"policies": files, "lock": {"version": 1, "upstreams": {}}}
    assert call("backtest", body={"policy": {"written": written}})["result"]["changes"]
    assert call("draft", body={"since": "1h"})["result"]["calls"]
    assert call("fuzz", body={"count": 50, "action": "pay.refund"})["result"]["findings"]


def trace(call):
    for name in ("listRecords", "traceHealth", "checkpoint", "traceKey", "chainKey"):
        call(name)
    call("proof", "1")


def data(call):
    for apply in (False, True):
        assert call("erase", body={"value": "account 1", "apply": apply})["result"]["erased"]
    call("backup", body={"without_keys": True})
    call("compact")
    call("rotateKeys", body={"keys": []})
