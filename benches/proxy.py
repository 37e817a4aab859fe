#!/usr/bin/env python3
"""Measure Aegis against nginx as a plain proxy: in turn, one core each, on one upstream.

Needs Linux, two cores, nginx, wrk and openssl. All traffic stays on loopback, and the run ends by
itself.
"""

import argparse
import base64
import json
import os
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
TOKEN = "benchmark-token-0123456789"
NOTE = (
    "The parcel arrived on 2026-03-14 with a cracked lid, and the customer sent two photos. "
    "Support agreed to refund the item but not the shipping; see ticket 48213 for the details. "
)

NGINX = """
daemon off; master_process off; pid {folder}/{port}.pid; error_log {folder}/{port}.log;
events {{ worker_connections 1024; }}
http {{
  access_log off; keepalive_requests 100000000;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  upstream tool {{ server 127.0.0.1:{upstream}; keepalive 128; keepalive_requests 100000000; }}
  server {{ listen 127.0.0.1:{port}; default_type application/json; {location} }}
}}
"""
ANSWER = """
location / { return 200 '{"id":"re_1","status":"succeeded"}'; }
location /mcp {
  return 200 '{"jsonrpc":"2.0","id":1,"result":{"content":[{"type":"text","text":"re_1"}]}}';
}
"""
PROXY = """
location / { proxy_pass http://tool; proxy_http_version 1.1; proxy_set_header Connection ""; }
"""

CONFIG = """
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:0"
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
jwks_file = "keys.json"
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

LOAD = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer {token}"
wrk.body = [==[{body}]==]
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("result %d %d %d %d\\n", summary.requests, summary.duration,
    e.status + e.connect + e.read + e.write + e.timeout, latency:percentile(50)))
end
"""


@dataclass
class Run:
    replies: int
    rate: float
    median_us: int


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


def built(given: str | Path | None) -> str:
    """The path of the binary that was given, or else of a release build."""
    if not given:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=PROJECT, check=True)
    return os.path.abspath(given or PROJECT / "target/release/aegis")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextmanager
def serving(core: int, port: int, command: list[str]) -> Iterator[int]:
    """Run a server on one core until the block ends, and give its process id."""
    environment = {"PATH": os.environ["PATH"], "BILLING_TOKEN": TOKEN}
    process = subprocess.Popen(["taskset", "-c", str(core), *command], env=environment)
    try:
        for _ in range(500):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.02)
        else:
            sys.exit(f"{command[0]} did not start")
        yield process.pid
    finally:
        process.terminate()
        process.wait(timeout=60)


def nginx(folder: Path, port: int, upstream: int, location: str) -> list[str]:
    config = folder / f"{port}.conf"
    config.write_text(NGINX.format(folder=folder, port=port, upstream=upstream, location=location))
    return ["nginx", "-e", "stderr", "-c", str(config)]


def load(core: int, script: Path, url: str, connections: int, seconds: int) -> Run:
    options = ["-t1", f"-c{connections}", f"-d{seconds}s", "-s", str(script)]
    output = subprocess.check_output(["taskset", "-c", str(core), "wrk", *options, url], text=True)
    replies, micros, errors, median = map(int, output.split("result ")[1].split())
    if errors:
        sys.exit(f"{errors} requests failed:\n{output}")
    return Run(replies, replies / micros * 1e6, median)


def resident_mb(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1000


def check_trace(binary: str, config: Path, replies: int) -> None:
    subprocess.run([binary, "trace", "verify", "-c", config], check=True, capture_output=True)
    listing = [binary, "trace", "list", "-c", str(config), "--json", "--decision", "allow"]
    with subprocess.Popen(listing, stdout=subprocess.PIPE) as process:
        recorded = sum(1 for _ in process.stdout or [])
    if recorded < replies:
        sys.exit(f"{replies} calls were answered and only {recorded} recorded")


def measure(binary: str, folder: Path, upstream: int, seconds: int) -> dict[str, float]:
    """One round: nginx, then Aegis, then Aegis with a JWT and a limit."""
    proxy_core, load_core = sorted(os.sched_getaffinity(0))[:2]

    def runs(port: int, script: str = "http.lua") -> list[Run]:
        shapes = [(64, 1), (64, seconds), (1, max(seconds // 2, 1))]
        url = f"http://127.0.0.1:{port}/pay/refunds"
        return [load(load_core, folder / script, url, *shape) for shape in shapes]

    port = free_port()
    with serving(proxy_core, port, nginx(folder, port, upstream, PROXY)):
        _, peer, peer_alone = runs(port)
    port, config = free_port(), folder / "aegis.toml"
    config.write_text(CONFIG.format(port=port, upstream=upstream))
    with serving(proxy_core, port, [binary, "serve", "-c", str(config)]) as pid:
        idle = resident_mb(pid, "VmRSS")
        warm_up, ours, alone = runs(port)
        mcp = load(load_core, folder / "mcp.lua", f"http://127.0.0.1:{port}/mcp", 64, seconds)
        peak = resident_mb(pid, "VmHWM")
    check_trace(binary, config, sum(run.replies for run in (warm_up, ours, alone, mcp)))
    shutil.rmtree(folder / f"data-{port}")
    port = free_port()
    config.write_text(CONFIG.format(port=port, upstream=upstream) + JWT_AND_LIMIT)
    with serving(proxy_core, port, [binary, "serve", "-c", str(config)]):
        guarded = runs(port, "jwt.lua")
    check_trace(binary, config, sum(run.replies for run in guarded))
    shutil.rmtree(folder / f"data-{port}")
    return {
        "nginx, requests/s": peer.rate,
        "Aegis, requests/s": ours.rate,
        "ratio to nginx": ours.rate / peer.rate,
        "with a JWT and a limit, requests/s": guarded[1].rate,
        "ratio to our rate without": guarded[1].rate / ours.rate,
        "MCP tools/call, requests/s": mcp.rate,
        "ratio to our HTTP path": mcp.rate / ours.rate,
        "nginx, median on one connection, us": peer_alone.median_us,
        "Aegis, median on one connection, us": alone.median_us,
        "Aegis, RSS idle, MB": idle,
        "Aegis, peak RSS, MB": peak,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=6, help="length of each measured run")
    parser.add_argument("--binary", help="an aegis binary; left out, a release build is made")
    arguments = parser.parse_args()
    missing = [tool for tool in ("nginx", "wrk", "taskset", "openssl") if not shutil.which(tool)]
    if missing or len(os.sched_getaffinity(0)) < 2:
        sys.exit("this needs two cores, and nginx, wrk, taskset and openssl on PATH")
    binary = built(arguments.binary)

    # Below the project, because /tmp is often in memory, where a sync costs nothing.
    (PROJECT / "target").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PROJECT / "target") as name:
        folder, upstream = Path(name), free_port()
        (folder / "policies").mkdir()
        (folder / "policies/main.cedar").write_text(POLICIES)
        params = {"name": "refund", "arguments": json.loads(request_body())}
        call = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        for script, token, body in [
            ("http.lua", TOKEN, request_body()),
            ("jwt.lua", service_account_token(folder), request_body()),
            ("mcp.lua", TOKEN, call),
        ]:
            (folder / script).write_text(LOAD.format(token=token, body=body))
        load_core = sorted(os.sched_getaffinity(0))[1]
        with serving(load_core, upstream, nginx(folder, upstream, upstream, ANSWER)):
            rounds = [
                measure(binary, folder, upstream, arguments.seconds)
                for _ in range(arguments.rounds)
            ]
    print(f"{'':38}{'median':>10}{'least':>10}{'most':>10}")
    for measure_name in rounds[0]:
        values = [figures[measure_name] for figures in rounds]
        places = 2 if max(values) < 10 else 0
        spread = (statistics.median(values), min(values), max(values))
        print(f"{measure_name:38}" + "".join(f"{value:10,.{places}f}" for value in spread))


if __name__ == "__main__":
    main()
