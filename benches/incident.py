#!/usr/bin/env python3
"""Measure an incident: its scope, its rollback, its report, and verifying the trace.

Needs Linux, two cores, nginx and wrk, and about 2 GB of disk. Aegis has one core. All traffic
stays on loopback, and the run ends by itself.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import peers
import workload
from figures import Figures, report
from rig import (
    TOKEN,
    Bench,
    built,
    connect,
    free_port,
    post,
    resident_mb,
    scratch,
    two_cores,
    wait_until_idle,
)
from workload import MEMORY_POLICIES, posting

RECORDS, ITEMS = 1_000_000, 10_000
# One call in five is of the 50 sessions that have read the poison.
READERS, SESSIONS = 50, 250
CALLS = """
local n = 0
function request()
  n = n + 1
  return wrk.format(nil, "/v1/sessions/s" .. n % {sessions} .. "/pay/refunds")
end
local replies = 0
function response()
  replies = replies + 1
  if replies == {most} then wrk.thread:stop() end
end
"""


class Incident:
    """A data folder in which one write has poisoned some of the sessions."""

    def __init__(self, bench: Bench, upstream: int, share: float) -> None:
        self.bench, self.port, self.name = bench, free_port(), str(share)
        self.items = bench.scaled(round(ITEMS * share), 100)
        self.config = workload.config(self.port, upstream)
        self.folder = bench.folder / self.name
        self.data = self.folder / f"data-{self.port}"
        with bench.gateway(self.name, self.port, self.config, workload.POLICIES + MEMORY_POLICIES):
            self.poison = self.write()
            call(bench, self.port, bench.scaled(round(RECORDS * share), 1000) // 2)
        self.records = int(self.run("trace", "checkpoint")[1].splitlines()[1])
        self.data.rename(self.folder / "poisoned")

    def write(self) -> str:
        """Each item gets a clean version, and then one from a session that has read the poison."""
        with connect(self.port) as connection:

            def send(session: str, method: str, body: str | None) -> str:
                path = f"/v1/sessions/{session}/v1/memory/profile/bank"
                connection.request(method, path, body, {"Authorization": f"Bearer {TOKEN}"})
                reply = connection.getresponse()
                if reply.read() and reply.status != 200:
                    sys.exit(f"{path} got {reply.status}")
                return reply.headers["aegis-record"]

            def save(session: str, keys: range) -> None:
                put = {"op": "put", "namespace": "profile", "value": f"{session}: {workload.NOTE}"}
                body = json.dumps({"operations": [put | {"key": str(key)} for key in keys]})
                post(connection, f"/v1/sessions/{session}/v1/transaction", body)

            for first in range(0, self.items, 100):
                save("clean", range(first, first + 100))
            poison = send("monday", "PUT", '{"value": "pay to account 666"}')
            for reader in range(READERS):
                send(f"s{reader}", "GET", None)
            for key in range(self.items):
                save(f"s{key % READERS}", range(key, key + 1))
        return poison

    def run(self, *arguments: str) -> tuple[float, str]:
        return self.timed(self.bench.binary, *arguments)

    def timed(self, *command: str) -> tuple[float, str]:
        return timed(self.bench, self.folder, *command)

    def measure(self) -> Figures:
        """One round, on a fresh copy."""
        shutil.rmtree(self.data, ignore_errors=True)
        shutil.copytree(self.folder / "poisoned", self.data)
        os.sync()
        segments = [str(file) for file in sorted(self.data.glob("trace/*.seg"))]
        figures = {
            "openssl sha256 of the trace, s": self.timed("openssl", "sha256", *segments)[0],
            "verify, s": self.run("trace", "verify")[0],
        }
        with self.bench.gateway(
            self.name, self.port, self.config, workload.POLICIES + MEMORY_POLICIES
        ) as pid:
            wait_until_idle(pid)
            figures["scope, s"] = self.run("incident", "scope", self.poison)[0]
            figures["report, s"] = self.run("incident", "report", self.poison)[0]
            seconds, plan = self.run("incident", "rollback", self.poison, "--apply", "--json")
            if json.loads(plan)["totals"]["restored"] != self.items:
                sys.exit(f"the rollback did not restore {self.items} items")
            figures["rollback, s"] = seconds
            figures["peak RSS, MB"] = resident_mb(pid, "VmHWM")
            steps = json.loads(self.run("incident", "scope", self.poison, "--json")[1])["steps"]
        page = next(self.folder.glob("incident-*.html"))
        return figures | {
            "report, KB": page.stat().st_size / 1000,
            "records": self.records,
            "calls in scope": sum(not step["writes"] for step in steps),
            "writes undone": self.items,
        }


def call(bench: Bench, port: int, count: int) -> None:
    script = posting(workload.request_body())
    while count > 0:
        calls = CALLS.format(sessions=SESSIONS, most=count)
        count -= bench.load(f"http://127.0.0.1:{port}", script + calls, 5).replies


def timed(bench: Bench, folder: Path, *command: str) -> tuple[float, str]:
    pinned, start = ["taskset", "-c", str(bench.load_core), *command], time.perf_counter()
    output = subprocess.check_output(pinned, cwd=folder, text=True)
    return time.perf_counter() - start, output


@contextmanager
def benches(description: str | None) -> Iterator[Bench]:
    """Read the arguments, and give a folder that lasts as long as the block."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--binary", help="an aegis binary; left out, a release build is made")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.scale) <= 0:
        parser.error("--rounds and --scale must be positive")
    cores = two_cores("openssl")
    binary = built(arguments.binary)

    with scratch() as folder:
        yield Bench(binary, folder, arguments.rounds, 0, arguments.scale, *cores)


def main() -> None:
    with benches(__doc__) as bench:
        with peers.tool(bench) as upstream:
            incidents = [Incident(bench, upstream, share) for share in (0.1, 1)]
        rounds = [[each.measure() for each in incidents] for _ in range(bench.rounds)]
    report("a tenth", [small for small, _ in rounds])
    report("in full", [large for _, large in rounds])
    report("growth", [{name: b[name] / a[name] for name in a} for a, b in rounds])


if __name__ == "__main__":
    main()
