"""Twice the load that the gateway can serve, while much else goes wrong.

SOAK_SECONDS sets another length than ten minutes.
"""

import os
import random
import re
import resource
import select
import shutil
import socket
import subprocess
import time
from collections import Counter, namedtuple
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from statistics import median

import pytest
from soak_clients import REFUND, Crowd, Flood, head, post, top_rate, traced
from soak_gateway import PERMIT, Gateway, eventually
from soak_servers import Silent, nginx, repeating

SETTINGS = """
upstreams.pay.url = "{pay}"
upstreams.pay.tools.refund = {{ route = "POST /refunds", input.amount = "integer", cost = 1 }}
upstreams.pay.tools.statement.route = "GET /statement"
upstreams.hung = {{ url = "{hung}", timeout = "10s" }}
limits = [{{ id = "refunds", actions = ["pay.refund"], calls = 1000000000, per = "1h" }}]
telemetry.otlp_endpoint = "{collector}"
http.client_timeout = "{patience}"
trace = {{ max_bytes = "256MiB", timeout = "{patience}" }}
"""
RULE = """
forbid (principal, action == Action::"pay.refund", resource) when {{ context.input.amount > {} }};
"""
ADMITTED = re.compile(rb'"trace_id":"(\w+)".*"admitted":true')

Sample = namedtuple("Sample", "time served resident_mb open_files")


class Soak:
    """The load on a gateway, and what is seen of it."""

    def __init__(self, gateway, connections, top, rng):
        self.gateway, address = gateway, gateway.address
        # Each thread has its own.
        flooding, leaving, self.probing, self.editing = (
            random.Random(rng.random()) for _ in range(4)
        )
        self.flood = Flood(address, connections, 2 * top, flooding)
        self.slow = {
            "heads": Crowd(address, 5, b"POST /pay/refunds HTTP/1.1\r\nX-Slow: ", b"a"),
            "bodies": Crowd(address, 5, head("POST /pay/refunds", 100_000), b" "),
            "replies": Crowd(address, 2, head("GET /pay/statement"), b"G"),
        }
        self.hung = Crowd(
            address, 100, post("/hung/refunds", REFUND), patience=lambda: leaving.uniform(0, 12)
        )
        self.samples, self.probes, self.edits = [], [], 0
        self.probed, self.recorded, self.read = Counter(), Counter(), set()

    def run(self, seconds):
        with ExitStack() as stack:
            for clients in [self.flood, self.hung, *self.slow.values()]:
                stack.enter_context(closing(clients))
                stack.enter_context(repeating(0.01 if clients is self.flood else 0.1, clients.step))
            stack.enter_context(repeating(0.2, self.probe))
            stack.enter_context(repeating(3, self.edit))
            stack.enter_context(repeating(1, lambda: self.tally(self.gateway.segments()[:-1])))
            began = time.monotonic()
            while time.monotonic() - began < seconds:
                time.sleep(0.5)
                self.sample()
            eventually(lambda: self.flood.served and len(self.probes) >= 3)
            self.seconds = time.monotonic() - began

    def sample(self):
        gateway, flood = self.gateway, self.flood
        assert gateway.process.poll() is None, "the gateway has died"
        now = Sample(time.monotonic(), flood.served, gateway.resident_mb(), gateway.open_files())
        self.samples.append(now)
        # The top rate may have been measured while the machine was busy with something else.
        if len(self.samples) > 10:
            then = self.samples[-11]
            flood.rate = max(flood.rate, 2 * (now.served - then.served) / (now.time - then.time))

    def probe(self):
        """One call to the healthy upstream, on a new connection."""
        (trace_id, parent), began = traced(self.probing), time.monotonic()
        try:
            status, _ = self.gateway.send("POST", "/pay/refunds", REFUND, {"traceparent": parent})
        except OSError as error:
            status = repr(error)
        self.probes.append((status, time.monotonic() - began))
        self.probed[trace_id] += status == 200

    def edit(self):
        self.gateway.set_policies(PERMIT + RULE.format(self.editing.randrange(100, 10**9)))
        self.edits += 1

    def tally(self, segments):
        """Counts the admitted calls by trace id, before their segments are pruned."""
        for segment in set(segments) - self.read:
            self.recorded.update(map(bytes.decode, ADMITTED.findall(segment.read_bytes())))
            self.read.add(segment)

    def early_and_late(self, measure):
        """The medians of the second quarter and of the last. The first is the warm-up."""
        values = [getattr(sample, measure) for sample in self.samples]
        quarter = max(len(values) // 4, 1)
        return median(values[quarter : 2 * quarter] or values), median(values[-quarter:])


@pytest.fixture
def pay(tmp_path):
    with nginx(tmp_path) as url:
        yield url


@pytest.fixture
def many_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def slow_sync(folder):
    source, library = Path(__file__).with_name("soak_slow_sync.c"), folder / "slow_sync.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library)}


@pytest.mark.parametrize("disk", ["normal_disk", "slow_disk"])
def test_twice_the_top_rate(disk, pay, many_files, tmp_path, quick, rng):
    is_slow = disk == "slow_disk"
    seconds = 2 if quick else int(os.environ.get("SOAK_SECONDS", "600"))
    trials = [(64, 1)] if quick else [(64, 3), (512, 3)]
    # Each soak's gateway has a core of its own, so the two can run at once.
    core = (max if is_slow else min)(os.sched_getaffinity(0))
    wrapper = ["taskset", "-c", str(core)]
    hung, collector = Silent(), Silent()
    settings = SETTINGS.format(
        pay=pay, hung=hung.url, collector=collector.url, patience="60s" if quick else "10s"
    )
    env = slow_sync(tmp_path) if is_slow else {}

    with Gateway(tmp_path, settings, wrapper=wrapper, **env) as gateway:
        with hung.serving(), collector.serving():
            top = eventually(lambda: max(top_rate(gateway, *trial) for trial in trials))
            soak = Soak(gateway, trials[-1][0], top, rng)
            soak.run(seconds)
            loaded = 'aegis_policy_reloads_total{result="loaded"}'
            eventually(lambda: hung.accepted and collector.accepted and gateway.metric(loaded))
        reloads, lost = map(gateway.metric, [loaded, "aegis_trace_dropped_records_total"])
        commits = gateway.metric("aegis_trace_commits_total")
        commit_ms = 1000 * gateway.metric("aegis_trace_commit_seconds_total") / commits
        gateway.stop()
    gateway.cli("trace", "verify")
    soak.tally(gateway.segments())
    shutil.rmtree(tmp_path / "data")

    flood, slowest = soak.flood, max(seconds for _, seconds in soak.probes)
    offered, served = flood.offered / soak.seconds, flood.served / soak.seconds
    memory, files = soak.early_and_late("resident_mb"), soak.early_and_late("open_files")
    cut_off = {kind: crowd.cut_off for kind, crowd in soak.slow.items()}
    print(
        f"{disk}, {soak.seconds:.0f} s: top {top:,.0f}/s, offered {offered:,.0f}/s,"
        f" served {served:,.0f}/s, {commit_ms:.1f} ms a commit; RSS {memory[0]:.0f} ->"
        f" {memory[1]:.0f} MB, open files {files[0]:.0f} -> {files[1]:.0f}\n"
        f"{len(soak.probes):,} probes, the slowest {slowest:.2f} s; {flood.resets:,} resets,"
        f" {hung.accepted:,} hung calls, {sum(cut_off.values()):,} slow clients cut off,"
        f" {reloads:.0f} reloads"
    )
    assert {status for status, _ in soak.probes} == {200}
    assert set(flood.statuses) <= {b"200", b"503"}, flood.statuses
    unrecorded = flood.served_by_trace_id + soak.probed - soak.recorded
    assert (unrecorded.total(), lost) == (0, 0)
    assert commit_ms >= 5 or not is_slow, "the syncs were not slowed"
    if quick:
        return
    assert offered >= 1.9 * max(top, served), "the load fell short"
    assert all(cut_off.values()), cut_off
    assert reloads >= 0.9 * soak.edits
    assert slowest < 5
    assert memory[1] <= 1.1 * memory[0]
    assert files[1] <= 1.05 * files[0]


@pytest.mark.parametrize(
    ("room", "size", "leaves"),
    [
        pytest.param("max_connections = 32", 100, False, id="callers_wait"),
        pytest.param("max_connections = 32", 100, True, id="callers_leave"),
        pytest.param('max_body = "64KiB", max_in_flight = "1MiB"', 32_000, True, id="large_bodies"),
    ],
)
def test_a_hanging_upstream_leaves_room_for_the_others(room, size, leaves, pay, tmp_path):
    hung, value, refused = Silent(), {"note": "x" * size}, 0
    settings = f"""
        upstreams.pay.url = "{pay}"
        upstreams.hung = {{ url = "{hung.url}", timeout = "1h" }}
        http = {{ {room} }}
    """

    def is_refused(caller, accepted):
        """Waits until the call has reached the upstream or is answered, if either happens."""
        deadline = time.monotonic() + 0.25
        while hung.accepted == accepted and time.monotonic() < deadline:
            if select.select([caller], [], [], 0.002)[0]:
                return True
        return False

    def others_are_served():
        # A caller that has had its answer needs its connection no longer.
        for caller in select.select([it for it in callers if it.fileno() >= 0], [], [], 0)[0]:
            caller.close()
        with suppress(TimeoutError):
            return gateway.send("POST", "/pay/refunds", value, timeout=5)[0] == 200

    with Gateway(tmp_path, settings) as gateway, hung.serving(), ExitStack() as stack:
        callers = []
        for _ in range(48):
            accepted = hung.accepted
            caller = stack.enter_context(socket.create_connection(gateway.address))
            callers.append(caller)
            caller.sendall(post("/hung/refunds", value))
            answered = is_refused(caller, accepted)
            refused += answered
            if answered or leaves:
                caller.close()
        eventually(lambda: hung.accepted)
        print(f"of 48 calls to the hanging upstream, {hung.accepted} hang, {refused} were refused")
        is_served = any(others_are_served() for _ in range(4))
        assert is_served, "the healthy upstream is starved"
