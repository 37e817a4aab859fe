"""The `restart` group of proxy.py: how soon a big data folder is served, and in how much memory."""

import json
import os
import signal
import threading

import workload
from figures import Figures, Target
from rig import fill, resident_mb, wait_until_idle
from subjects import CALL, REFUNDS, Gateway, Node, Stage

RECORDS, ITEMS = 1_000_000, 100_000
TARGETS = {
    "peak RSS while it is built, MB": Target("<=", 150),
    "kill -9, one item: first call served, s": Target("<", 1),
    "clean stop: first call served, s": Target("<", 1),
    "peak RSS with point reads and writes, MB": Target("<=", 150),
    "kill -9: first call served, s": Target("<", 1),
    "kill -9: peak RSS of the start, MB": Target("<=", 150),
}
# After a script that writes items: every other request becomes a call.
MIXED = """
local write, calls, call = request, false, nil
function request()
  call = call or wrk.format("POST", "{path}", nil, [==[{body}]==])
  calls = not calls
  return calls and call or write()
end
"""


class BigFolder:
    """It is built once. Each round adds its own records, and new versions of some items."""

    def __init__(self, stage: Stage) -> None:
        self.bench, self.node = stage.bench, Node(stage, policies=workload.MEMORY_POLICIES)
        self.items = self.bench.scaled(ITEMS, 100)
        value = json.loads(workload.request_body())
        with self.node.serving() as gateway:
            fill(gateway.port, "profile", 1, lambda _: {"value": value})
            while gateway.metric("trace_records_total") < self.bench.scaled(RECORDS, 1000):
                gateway.load(CALL, 1)
        self.without_items = [self.after_a_kill() for _ in range(self.bench.rounds)]
        with self.node.serving() as gateway:
            fill(gateway.port, "profile", self.items, lambda _: {"value": value})
            self.records = gateway.metric("trace_records_total")
            self.peak = resident_mb(gateway.pid, "VmHWM")

    def after_a_kill(self) -> float:
        with self.node.serving() as gateway:
            self.kill_under_load(gateway, CALL)
        with self.node.serving() as gateway:
            gateway.send("POST", REFUNDS, workload.request_body().encode())
            return gateway.age()

    def measure(self, turn: int) -> Figures:
        figures = {"records, as built": self.records, "items": self.items}
        figures["peak RSS while it is built, MB"] = self.peak
        figures["kill -9, one item: first call served, s"] = self.without_items[turn]
        key, value = f"math.random(0, {self.items - 1})", workload.request_body()
        reads, writes, mixed = (
            workload.keyed(method, key, value, 3 * turn + n)
            for n, method in enumerate(("GET", "PUT", "PUT"))
        )
        with self.node.serving() as gateway:
            figures |= started(gateway, "clean stop")
            with gateway.profiled():
                figures["point reads/s"] = gateway.load(reads, self.bench.seconds / 2).rate
                figures["point writes/s"] = gateway.load(writes, self.bench.seconds / 2).rate
            figures["RSS after them, MB"] = resident_mb(gateway.pid, "VmRSS")
            figures["peak RSS with point reads and writes, MB"] = resident_mb(gateway.pid, "VmHWM")
            self.kill_under_load(gateway, mixed + MIXED.format(path=REFUNDS, body=value))
        with self.node.serving() as gateway:
            return figures | started(gateway, "kill -9")

    def kill_under_load(self, gateway: Gateway, script: str) -> None:
        killer = threading.Timer(0.8, os.kill, (gateway.pid, signal.SIGKILL))
        killer.start()
        try:
            url = f"http://127.0.0.1:{gateway.port}{REFUNDS}"
            gateway.replies += self.bench.load(url, script, 1, may_disconnect=True).replies
        finally:
            killer.join()


def started(gateway: Gateway, after: str) -> Figures:
    """All times run from the spawn."""
    figures = {"ready, s": gateway.age()}
    gateway.send("POST", REFUNDS, workload.request_body().encode())
    figures["first call served, s"] = gateway.age()
    gateway.send("GET", "/v1/memory/profile/0")
    figures["first item read, s"] = gateway.age()
    wait_until_idle(gateway.pid)
    figures["at rest, s"] = gateway.age()
    figures["peak RSS of the start, MB"] = resident_mb(gateway.pid, "VmHWM")
    return {f"{after}: {name}": value for name, value in figures.items()}


def rounds(stage: Stage) -> list[Figures]:
    folder = BigFolder(stage)
    measured = [folder.measure(turn) for turn in range(stage.bench.rounds)]
    folder.node.check_and_remove()
    return measured
