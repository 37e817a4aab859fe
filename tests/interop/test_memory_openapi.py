"""Every operation in docs/openapi.json, called on the real gateway and checked by jsonschema."""

import http.client
import json
from contextlib import closing
from pathlib import Path
from urllib.parse import urlencode

from conftest import PERMIT, TOKEN
from jsonschema import Draft202012Validator

SPEC = json.loads((Path(__file__).parents[2] / "docs/openapi.json").read_text())
OPERATIONS = {
    operation["operationId"]: (method.upper(), path, route.get("parameters", []), operation)
    for path, route in SPEC["paths"].items()
    for method, operation in route.items()
    if method != "parameters"
}
SETTINGS = """
approvals.hold = 0
sessions.labels = ["phishing"]
memory.pad.tier = "scratch"
memory.events.tier = "log"
memory.files.tier = "blob"
memory.notes = { tier = "vector", dimensions = 2, owner = "agent" }
memory.held.quarantine = true
memory.rules = {}
views.brief = { tokens = 99, items = [{ key = "profile/{who}" }, { key = "profile/absent" }] }
"""
ASK = '@approval forbid (principal, action == Action::"write", resource == Memory::"rules");'


def resolved(node):
    if "$ref" not in node:
        return node
    _, _, section, name = node["$ref"].split("/")
    return SPEC["components"][section][name]


def validate(instance, schema):
    Draft202012Validator.check_schema(schema)
    Draft202012Validator({**schema, "components": SPEC["components"]}).validate(instance)


class Client:
    """Makes only the requests that the file describes, and takes only the replies that it does."""

    def __init__(self, gateway):
        self.gateway, self.succeeded = gateway, set()

    def __call__(self, name, *segments, body=None, status=200, headers=None, **query):
        method, path, shared, operation = OPERATIONS[name]
        parameters = [resolved(it) for it in shared + operation.get("parameters", [])]
        schemas = {it["name"]: it["schema"] for it in parameters}
        in_path = [it["name"] for it in parameters if it["in"] == "path"]
        named = dict(zip(in_path, segments, strict=True))
        for parameter, value in (named | query | (headers or {})).items():
            validate(value, schemas[parameter])
        query |= query.pop("arguments", {})
        media = "application/octet-stream"
        if isinstance(body, dict):
            media = "application/json"
            validate(body, operation["requestBody"]["content"][media]["schema"])
            body = json.dumps(body)
        target = path.format(**named) + (f"?{urlencode(query)}" if query else "")
        sent = {"x-api-key": TOKEN, "content-type": media, **(headers or {})}
        with closing(http.client.HTTPConnection(self.gateway.address, timeout=60)) as connection:
            connection.request(method, target, body, sent)
            reply = connection.getresponse()
            content = reply.read()
        assert reply.status == status, content
        if status == 200:
            self.succeeded.add(name)
        responses = operation["responses"]
        described = resolved(responses.get(str(status), responses["default"])).get("content", {})
        if media := described.get(reply.headers["content-type"]):
            validate(json.loads(content), media["schema"])
        else:
            assert "*/*" in described or not (described or content), reply.headers
        return json.loads(content) if "json" in reply.headers.get("content-type", "") else content


def test_every_operation_answers_as_the_file_says(gateway):
    for schema in SPEC["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    gateway.start(SETTINGS, PERMIT + ASK)
    call = Client(gateway)
    for part in (items, tiers, sessions, approvals):
        part(call)
    assert call("openapi") == SPEC
    assert call.succeeded == set(OPERATIONS)


def items(call):
    body = {"value": {"plan": "pro"}, "ttl": "1h", "stale_after": "1ms"}
    first = call("put", "profile", "a/b", body=body, headers={"If-None-Match": "*"})
    call("put", "profile", "a/b", body=body, headers={"If-Match": '"7"'}, status=412)
    call("put", "profile", "a/c", body={"value": None})
    call("get", "profile", "a/b", version=1)
    call("get", "profile", "a/c", headers={"If-None-Match": '"1"'}, status=304)
    call("list", "profile", prefix="a/", after=call("list", "profile", limit=1)["next"])
    assert call("view", "brief", tokens=50, arguments={"who": "absent"})["omitted"]
    call("getRef", first["ref"])
    call("invalidate", "profile", "a/b")
    call("get", "profile", "a/b", status=404)
    call("history", "profile", "a/b", before=call("history", "profile", "a/b", limit=1)["next"])
    call("revoke", first["ref"])
    call("delete", "profile", "a/c")


def tiers(call):
    operations = [
        {"op": "check", "namespace": "profile", "key": "ana", "if_match": 0},
        {"op": "put", "namespace": "profile", "key": "bo", "value": 1},
        {"op": "put", "namespace": "notes", "key": "k", "value": {"a": 1}, "vector": [1, 0]},
        {"op": "append", "namespace": "events", "key": "k", "value": "paid"},
        {"op": "put", "namespace": "files", "base64": "/w==", "content_type": "image/png"},
    ]
    call("transaction", body={"operations": operations})
    assert call("view", "brief", arguments={"who": "bo"})["items"]
    assert call("search", "notes", body={"vector": [1, 1], "k": 1, "filter": {"a": 1}})["items"]
    call("append", "events", "k", body={"value": "sent"})
    call("get", "events", "k", after=call("get", "events", "k", limit=1)["next"])
    call("get", "events", "k", tokens=9)
    call("delete", "events", "k")
    blob = call("putBlob", "files", body=b"\xff\x00")
    assert call("get", "files", blob["key"]) == b"\xff\x00"
    assert call("getRef", blob["ref"])["value"]["size"] == 2
    call("list", "files")
    call("delete", "files", blob["key"])


def sessions(call):
    call("session")
    call("inbound", body={"labels": ["phishing"], "message": "hello"})
    assert call("put", "held", "k", body={"value": 1})["quarantined"]
    call("put", "pad", "k", body={"value": 1})
    checkpoint = call("checkpoint")["checkpoint"]
    call("session")
    call("end")
    call("hydrate", body={"checkpoint": checkpoint})
    call("get", "pad", "k")
    call("reveal", body={"text": "hello"})


def approvals(call):
    approval = call("put", "rules", "k", body={"value": 1}, status=403)["approval_id"]
    call.gateway.cli("approvals", "approve", approval)
    call("approval", approval)
    validate(call("resume", approval), {"$ref": "#/components/schemas/Version"})
