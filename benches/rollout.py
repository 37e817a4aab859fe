#!/usr/bin/env python3
"""Measure the shadow report, a backtest and the console's requests on a long trace.

Needs Linux, two cores, nginx and wrk, and about 2 GB of disk. Aegis has one core. All traffic
stays on loopback, and the run ends by itself.
"""

import json
import subprocess
import sys
import time

import peers
import workload
from figures import Figures, report
from rig import (
    Bench,
    connect,
    free_port,
    resident_mb,
    wait_until_idle,
)

from incident import RECORDS, benches, call, timed

SETTINGS = 'mode = "shadow"\nincidents.capture = true\n'
# Every call has an amount above this, so each is a would-block, and then a change.
CAP = """
@id("cap") forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount.greaterThan(decimal("1.0")) };
"""
PAGES = {
    "overview and report": ("GET", "/v1/policy/report?since=7d", None),
    "decisions": ("GET", "/v1/decisions", None),
    "decisions, from the middle": ("GET", "/v1/decisions?would_block=true&before=MIDDLE", None),
    "decisions, none matching": ("GET", "/v1/decisions?decision=sanitize", None),
    "explain": ("POST", "/v1/policy/explain", '{"record": "MIDDLE"}'),
    "trace health": ("GET", "/v1/trace/health", None),
}


def measure(bench: Bench, upstream: int) -> list[Figures]:
    port, admin = free_port(), free_port()
    config = SETTINGS + workload.config(port, upstream, admin)
    folder = bench.folder / "rollout"

    def run(*arguments: str) -> tuple[float, str]:
        return timed(bench, folder, bench.binary, *arguments)

    def page(method: str, path: str, body: str | None) -> float:
        token = (folder / f"data-{port}/admin.token").read_text().strip()
        path, body = path.replace("MIDDLE", middle), body and body.replace("MIDDLE", middle)
        with connect(admin) as connection:
            start = time.perf_counter()
            connection.request(method, path, body, {"Authorization": f"Bearer {token}"})
            reply = connection.getresponse()
            if reply.read() and reply.status != 200:
                sys.exit(f"{path} got {reply.status}")
            return (time.perf_counter() - start) * 1000

    with bench.gateway("rollout", port, config, workload.POLICIES + CAP):
        call(bench, port, bench.scaled(RECORDS, 1000) // 2)
    records = int(run("trace", "checkpoint")[1].splitlines()[1])
    middle, rounds = str(records // 2), []
    (folder / "next").mkdir()
    (folder / "next/main.cedar").write_text(workload.POLICIES)
    segments = [str(file) for file in sorted(folder.glob("data-*/trace/*.seg"))]
    subprocess.run(["sync"], check=True)
    for _ in range(bench.rounds):
        figures = {
            "openssl sha256 of the trace, s": timed(bench, folder, "openssl", "sha256", *segments)[
                0
            ]
        }
        with bench.gateway("rollout", port, config, workload.POLICIES + CAP) as pid:
            figures["report at once after a start, s"] = run("policy", "report")[0]
            wait_until_idle(pid)
            figures["report, s"], text = run("policy", "report", "--json")
            figures |= {f"{name}, ms": page(*request) for name, request in PAGES.items()}
            seconds, result = run("policy", "backtest", "next", "--fail-on", "never", "--json")
            calls = json.loads(text)["totals"]["would_block"]
            if json.loads(result)["different"] != calls:
                sys.exit(f"the backtest did not change all {calls} decisions")
            figures |= {"backtest, s": seconds, "peak RSS, MB": resident_mb(pid, "VmHWM")}
        rounds.append(figures | {"records": records, "calls": calls})
    return rounds


if __name__ == "__main__":
    with benches(__doc__) as given, peers.tool(given) as tool:
        report("rollout", measure(given, tool))
