"""What the benchmarks give the gateway: configs, policies, bodies and scripts for wrk."""

import base64
import json
import subprocess
import time
from itertools import cycle, islice
from pathlib import Path

import corpus
from rig import TOKEN

NOTE = (
    "The parcel arrived on 2026-03-14 with a cracked lid, and the customer sent two photos. "
    "Support agreed to refund the item but not the shipping; see ticket 48213 for the details. "
)

CONFIG = """
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:{admin}"
data_dir = "data-{port}"
log.level = "error"
agents.billing = {{ token_env = "BILLING_TOKEN", groups = ["finance"] }}
memory.profile.tier = "persistent"
upstreams.pay.url = "http://127.0.0.1:{upstream}"
upstreams.pay.tools.payout = {{ route = "POST /payouts", input = {{ amount = "integer" }} }}
[upstreams.pay.tools.refund]
route = "POST /refunds"
cost = 0.01
input = {{ amount = "decimal", to = "string", currency = "string" }}
[upstreams.mcp]
kind = "mcp"
url = "http://127.0.0.1:{upstream}/mcp"
tools.refund.input = {{ amount = "decimal", to = "string", currency = "string" }}
"""
JWT_AND_LIMIT = """
[issuers.cluster]
issuer = "https://kubernetes.default.svc.cluster.local"
audience = "aegis"
jwks_file = "../keys.json"
agents = { "system:serviceaccount:shop:billing" = "billing" }
[[limits]]
id = "refunds"
actions = ["pay.refund"]
calls = 1000000000
cost = 1000000000
per = "1h"
"""
# Twenty policies, of which these four apply.
POLICIES = """
permit (principal in Group::"finance", action in Action::"call", resource);
@approval forbid (principal, action in [Action::"pay.refund", Action::"mcp.refund"], resource)
when { context.input.amount.greaterThan(decimal("500.0")) };
forbid (principal, action in [Action::"pay.refund", Action::"mcp.refund"], resource)
unless { ["EUR", "USD"].contains(context.input.currency) };
@sanitize forbid (principal, action in Action::"call", resource) unless { context.dlp.isEmpty() };
""" + "".join(
    'forbid (principal, action == Action::"pay.payout", resource)'
    f" when {{ context.input.amount == {n} }};\n"
    for n in range(16)
)
MEMORY_POLICIES = """
permit (principal, action in [Action::"read", Action::"write"], resource);
@sanitize forbid (principal, action == Action::"write", resource) unless { context.dlp.isEmpty() };
"""

# The tools that `estate` adds, and ten kinds of rule for each. The last is scoped by its resource.
OTHER_TOOL = """
[upstreams.{upstream}.tools.{tool}]
route = "POST /{tool}"
input = {{ amount = "decimal", count = "integer", region = "string", to = "string" }}
"""
OTHER_RULES = """
permit (principal in Group::"{team}", {action}, resource);
permit (principal in Group::"support", {action}, resource) when {{ context.input.count <= {n} }};
@approval forbid (principal, {action}, resource)
  when {{ context.input.amount.greaterThan(decimal("{n}.0")) }};
@reason("over the cap") forbid (principal, {action}, resource)
  when {{ context.input.count > {n} }};
forbid (principal, {action}, resource)
  unless {{ ["eu-west", "us-east", "zone-{n}"].contains(context.input.region) }};
forbid (principal in Group::"{team}", {action}, resource)
  unless {{ context.input.to like "*@{upstream}.example.com" }};
@sanitize("email, phone") forbid (principal, {action}, resource)
  when {{ context.dlp.containsAny(["email", "phone"]) }};
@shadow forbid (principal, {action}, resource)
  when {{ context.input.region == "zone-{n}" && context.input.count > 10 }};
forbid (principal, {action}, resource)
  when {{ context.dlp.contains("card") }} unless {{ principal in Group::"{team}" }};
forbid (principal in Group::"{team}", action in Action::"call", resource == Upstream::"{upstream}")
  when {{ context.tool == "{tool}" && context.unscanned }};
"""
OTHER_AGENT = """
[agents.{team}]
token_file = "../{team}.token"
groups = ["{team}", "support"]
"""
TEAMS = [f"team{n}" for n in range(25)]

LOAD = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer {token}"
wrk.body = [==[{body}]==]
"""
# `key` is a Lua expression, in which `n` counts the requests.
KEYED = """
wrk.method = "{method}"
if wrk.method == "GET" then wrk.body = nil end
local n = 0
function request()
  n = n + 1
  return wrk.format(nil, "/v1/memory/profile/" .. {key})
end
math.randomseed({seed})
"""


def config(port: int, upstream: int, admin: int = 0) -> str:
    return CONFIG.format(port=port, upstream=upstream, admin=admin)


def estate(tools: int, policies: int, port: int, folder: Path) -> tuple[str, str]:
    """The config and policies that bring those above to these totals. None applies to a refund."""
    others = [{"upstream": f"service{n // 20}", "tool": f"tool{n % 20}"} for n in range(tools - 3)]
    upstreams = sorted({other["upstream"] for other in others})
    settings = [f'[upstreams.{name}]\nurl = "http://127.0.0.1:{port}"\n' for name in upstreams]
    settings += [OTHER_TOOL.format(**other) for other in others]
    for team in TEAMS:
        (folder / f"{team}.token").write_text(f"{TOKEN}-{team}")
        settings.append(OTHER_AGENT.format(team=team))
    kinds, rules = OTHER_RULES.split(";")[:-1], []
    for n in range(policies - 20):
        index, kind = divmod(n, len(kinds))
        other = others[index % len(others)]
        action = 'action == Action::"{upstream}.{tool}"'.format(**other)
        rule = kinds[kind].format(action=action, team=TEAMS[index % len(TEAMS)], n=n, **other)
        rules.append(f'@id("rule-{n}"){rule};\n')
    return "".join(settings), "".join(rules)


def posting(body: str, token: str = TOKEN) -> str:
    """A script for wrk that posts this body."""
    return LOAD.format(token=token, body=body)


def keyed(method: str, key: str, value: str, seed: int) -> str:
    """A script for wrk that reads or writes items."""
    return posting(f'{{"value": {value}}}') + KEYED.format(method=method, key=key, seed=seed)


def request_body() -> str:
    """A refund of exactly 1,024 bytes, with ids, numbers and prose for DLP to read."""
    refund = {
        "amount": 42.5,
        "to": "cus_Qx7Lm2Xv9Rt4Kp",
        "currency": "EUR",
        "order_id": "7c1e44aa-90b2-4d1f-a415-5550132fe0aa",
        "created": "2026-03-15T09:30:00Z",
        "items": [{"sku": f"SKU-{n}0417", "quantity": n, "price": 14.25} for n in (1, 2, 3)],
        "note": "",
    }
    room = 1024 - len(json.dumps(refund))
    return json.dumps(refund | {"note": (NOTE * 6)[:room]})


def mcp_body() -> str:
    params = {"name": "refund", "arguments": json.loads(request_body())}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})


def large_body(size: int) -> str:
    """A refund of about this size, with attachments: ids, prose, logs, tables, code and base64.

    The same 150 come again and again, so that every size has the same mix.
    """
    refund = json.loads(request_body())
    kinds = [
        {"id": f"att_{n:04}", "kind": kind, "size": len(text), "inline": n % 2 == 0, "text": text}
        for n, (kind, text) in enumerate(corpus.records(seed=1, count=150))
    ]
    fitting = round(len(kinds) * size / len(json.dumps(kinds)))
    return json.dumps(refund | {"attachments": list(islice(cycle(kinds), fitting))})


def service_account_token(folder: Path) -> str:
    """An RS256 token of the size and shape that Kubernetes issues. Its key goes in keys.json."""

    def encode(data: bytes) -> str:
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    def openssl(*arguments: str, given: bytes = b"") -> bytes:
        command = ["openssl", *arguments]
        return subprocess.check_output(command, cwd=folder, input=given, stderr=subprocess.DEVNULL)

    openssl("genrsa", "-out", "key.pem", "2048")
    modulus = openssl("rsa", "-in", "key.pem", "-noout", "-modulus").decode().split("=")[1]
    key = {"kty": "RSA", "kid": "k" * 43, "n": encode(bytes.fromhex(modulus)), "e": "AQAB"}
    (folder / "keys.json").write_text(json.dumps({"keys": [key]}))
    now, uid = int(time.time()), "7c1e44aa-90b2-4d1f-a415-5550132fe0aa"
    bound = {sort: {"name": "billing", "uid": uid} for sort in ("node", "pod", "serviceaccount")}
    claims = {
        "iss": "https://kubernetes.default.svc.cluster.local",
        "aud": ["aegis"],
        "sub": "system:serviceaccount:shop:billing",
        "iat": now,
        "nbf": now,
        "exp": now + 86400,
        "jti": uid,
        "kubernetes.io": {"namespace": "shop", **bound},
    }
    header = {"alg": "RS256", "kid": key["kid"]}
    signed = ".".join(encode(json.dumps(part).encode()) for part in (header, claims))
    signature = openssl("dgst", "-sha256", "-sign", "key.pem", given=signed.encode())
    return f"{signed}.{encode(signature)}"
