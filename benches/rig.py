"""What the benchmarks share: servers pinned to a core, wrk, and what a process uses."""

import http.client
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

PROJECT = Path(__file__).resolve().parent.parent
TOKEN = "benchmark-token-0123456789"
CONNECTIONS = 64
# The longest that a server may take to start, to stop or to come to rest, in seconds.
PATIENCE = 120

SUMMARY = """
function done(summary, latency)
  local e = summary.errors
  io.write(string.format("result %d %d %d %d %d\\n", summary.requests, summary.duration,
    e.status, e.connect + e.read + e.write + e.timeout, latency:percentile(50)))
end
"""

Name = TypeVar("Name")


@dataclass
class Server:
    port: int
    pid: int


@dataclass
class Run:
    replies: int
    seconds: float
    median_us: int

    @property
    def rate(self) -> float:
        return self.replies / self.seconds


@dataclass
class Bench:
    binary: str
    folder: Path
    rounds: int
    seconds: int
    scale: float
    gateway_core: int
    load_core: int

    def scaled(self, size: int, least: int) -> int:
        return max(round(size * self.scale), least)

    def configure(self, name: str, config: str, policies: str) -> list[str]:
        """Write a gateway's files in a folder of this name, and give the command that serves it."""
        folder = self.folder / name
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        (folder / "policies/main.cedar").write_text(policies)
        (folder / "aegis.toml").write_text(config)
        return [self.binary, "serve", "-c", str(folder / "aegis.toml")]

    @contextmanager
    def gateway(self, name: str, port: int, config: str, policies: str) -> Iterator[int]:
        """Serve from a folder of this name until the block ends, and give the process id."""
        with serving(self.gateway_core, port, self.configure(name, config, policies)) as pid:
            yield pid

    def load(
        self,
        url: str,
        script: str,
        seconds: float,
        connections: int = CONNECTIONS,
        *,
        may_disconnect: bool = False,
    ) -> Run:
        """Run wrk. A reply with an error status ends the benchmark."""
        (self.folder / "load.lua").write_text(script + SUMMARY)
        # wrk takes only whole seconds, but it reports as usual when it is interrupted.
        limit = ["timeout", "--foreground", "--preserve-status", "-sINT", str(seconds)]
        options = ["-t1", f"-c{connections}", f"-d{math.ceil(seconds)}s", "--timeout=10s"]
        command = ["taskset", "-c", str(self.load_core), "wrk", *options, "-sload.lua", url]
        command = limit + command if seconds % 1 else command
        output = subprocess.check_output(command, cwd=self.folder, text=True)
        replies, micros, refused, lost, median = map(int, output.split("result ")[1].split())
        if refused or (lost and not may_disconnect):
            sys.exit(f"{refused + lost} requests failed:\n{output}")
        return Run(replies, micros / 1e6, median)

    def check_trace(self, name: str, replies: int) -> None:
        """The trace must verify, and hold an allowed call for each reply."""
        config = self.folder / name / "aegis.toml"
        verify = [self.binary, "trace", "verify", "-c", str(config)]
        subprocess.run(verify, check=True, stdout=subprocess.DEVNULL)
        segments = config.parent.glob("data*/trace/*.seg")
        allowed = sum(file.read_bytes().count(b'"decision":"allow"') for file in segments)
        if allowed < replies:
            sys.exit(f"{replies} calls were answered and only {allowed} recorded as allowed")


def two_cores(*tools: str) -> tuple[int, int]:
    """The gateway's core and the load's. It exits unless the usual tools and these are there."""
    cores, needed = sorted(os.sched_getaffinity(0)), ("nginx", "wrk", "taskset", *tools)
    if len(cores) < 2 or not all(map(shutil.which, needed)):
        sys.exit(f"this needs two cores, and on PATH: {', '.join(needed)}")
    return cores[0], cores[1]


def built(given: str | Path | None) -> str:
    """The path of the binary that was given, or else of a release build."""
    if not given:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=PROJECT, check=True)
    return os.path.abspath(given or PROJECT / "target/release/aegis")


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder below the project, because /tmp is often in memory, where a sync costs nothing."""
    (PROJECT / "target").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=PROJECT / "target") as name:
        yield Path(name)


def in_turn(names: Iterable[Name], turn: int) -> list[Name]:
    """Every other round goes backwards, so that neither side always has the warmer machine."""
    return list(names)[:: -1 if turn % 2 else 1]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(done: Callable[[], bool], what: str, pause: float = 0.002) -> None:
    deadline = time.monotonic() + PATIENCE
    while not done():
        if time.monotonic() > deadline:
            sys.exit(f"waited {PATIENCE} s for {what}")
        time.sleep(pause)


@contextmanager
def serving(core: int, port: int, command: list[str]) -> Iterator[int]:
    """Run a server on one core until the block ends, and give its process id."""
    environment = {"PATH": os.environ["PATH"], "BILLING_TOKEN": TOKEN}
    process = subprocess.Popen(["taskset", "-c", str(core), *command], env=environment)
    try:
        wait_until(lambda: process.poll() is not None or listening(port), f"{command[0]} to start")
        if process.returncode is not None:
            sys.exit(f"{command[0]} did not start")
        yield process.pid
    finally:
        process.terminate()
        try:
            process.wait(PATIENCE)
        finally:
            process.kill()


def resident_mb(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1000


def cpu_seconds(pid: int) -> float:
    """The user and system time of all its threads, by the clock that clock_getcpuclockid names."""
    return time.clock_gettime(~pid << 3 | 2)


def wait_until_idle(pid: int) -> None:
    """A gateway that has just started verifies its trace in the background."""

    def idle() -> bool:
        before = cpu_seconds(pid)
        time.sleep(0.25)
        return cpu_seconds(pid) - before < 0.005

    wait_until(idle, "the gateway to come to rest")


def connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120))


def send(
    connection: http.client.HTTPConnection, method: str, path: str, body: bytes | None = None
) -> bytes:
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
    connection.request(method, path, body, headers)
    reply = connection.getresponse()
    content = reply.read()
    if reply.status != 200:
        sys.exit(f"{path} got {reply.status}: {content.decode()}")
    return content


def post(connection: http.client.HTTPConnection, path: str, body: str) -> bytes:
    return send(connection, "POST", path, body.encode())


def fill(port: int, namespace: str, size: int, fields: Callable[[int], dict[str, Any]]) -> None:
    """Write the keys from 0 up to `size`, in transactions of 100 on four connections."""

    def share(worker: int) -> None:
        with connect(port) as connection:
            for first in range(worker * 100, size, 400):
                operations = [
                    {"op": "put", "namespace": namespace, "key": str(n), **fields(n)}
                    for n in range(first, min(first + 100, size))
                ]
                post(connection, "/v1/transaction", json.dumps({"operations": operations}))

    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(share, range(4)))
    print(f"loaded {size:,} items in {time.perf_counter() - start:.1f} s", flush=True)
