"""The proxies that proxy.py puts under load: a plain one, and Aegis with its checks."""

import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import workload
from rig import (
    CONNECTIONS,
    Bench,
    Run,
    Server,
    connect,
    cpu_seconds,
    free_port,
    listening,
    send,
    serving,
    wait_until,
)

REFUNDS = "/pay/refunds"
CALL = workload.posting(workload.request_body())
WARM_UP = 0.5

Peer = Callable[[Bench, int], AbstractContextManager[Server]]


@dataclass
class Stage:
    """What every group has: the bench, the tool's port, and where a profile is to go."""

    bench: Bench
    upstream: int
    perf: Path | None


@dataclass
class Measured(Run):
    cpu_seconds: float


class Subject:
    """A proxy on the gateway's core. It counts the replies that it gives."""

    def __init__(self, stage: Stage, server: Server, perf: Path | None = None) -> None:
        self.bench, self.port, self.pid, self.perf = stage.bench, server.port, server.pid, perf
        self.replies = 0

    def load(
        self, script: str, seconds: float, path: str = REFUNDS, connections: int = CONNECTIONS
    ) -> Run:
        run = self.bench.load(f"http://127.0.0.1:{self.port}{path}", script, seconds, connections)
        self.replies += run.replies
        return run

    def measure(
        self, script: str = CALL, path: str = REFUNDS, connections: int = CONNECTIONS
    ) -> Measured:
        """Warm up, and then make the run that counts."""
        self.load(script, WARM_UP, path, connections)
        with self.profiled():
            before = cpu_seconds(self.pid)
            run = self.load(script, self.bench.seconds, path, connections)
            return Measured(run.replies, run.seconds, run.median_us, cpu_seconds(self.pid) - before)

    def send(self, method: str, path: str, body: bytes | None = None, times: int = 1) -> None:
        with connect(self.port) as connection:
            for _ in range(times):
                send(connection, method, path, body)
        self.replies += times

    @contextmanager
    def profiled(self) -> Iterator[None]:
        if not self.perf:
            yield
            return
        command = ["perf", "record", "-q", "-g", "-p", str(self.pid), "-o", str(self.perf)]
        with subprocess.Popen(command) as perf:
            try:
                time.sleep(1)
                yield
            finally:
                perf.send_signal(signal.SIGINT)


class Gateway(Subject):
    def __init__(
        self, stage: Stage, server: Server, perf: Path | None, admin: int, spawned: float
    ) -> None:
        super().__init__(stage, server, perf)
        self.admin, self.spawned = admin, spawned

    def age(self) -> float:
        """The seconds since it was spawned."""
        return time.perf_counter() - self.spawned

    def ready(self) -> bool:
        if not listening(self.admin):
            return False
        with connect(self.admin) as connection:
            connection.request("GET", "/readyz")
            return connection.getresponse().status == 200

    def metric(self, name: str) -> float:
        """The sum of a metric's series."""
        with connect(self.admin) as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        starts = (f"aegis_{name} ", f"aegis_{name}{{")
        return sum(float(line.split()[-1]) for line in lines if line.startswith(starts))


class Node:
    """A gateway's folder, which can be served again and again."""

    def __init__(
        self, stage: Stage, settings: str = "", policies: str = "", environment: str | None = None
    ) -> None:
        self.stage, self.port, self.admin, self.replies = stage, free_port(), free_port(), 0
        while self.admin == self.port:
            self.admin = free_port()
        self.name = f"node-{self.port}"
        config = workload.config(self.port, stage.upstream, self.admin) + settings
        command = stage.bench.configure(self.name, config, workload.POLICIES + policies)
        self.command = ["env", environment, *command] if environment else command

    @contextmanager
    def serving(self, profile: bool = True) -> Iterator[Gateway]:
        """Give the gateway as soon as it is ready."""
        spawned, perf = time.perf_counter(), self.stage.perf if profile else None
        with serving(self.stage.bench.gateway_core, self.port, self.command) as pid:
            gateway = Gateway(self.stage, Server(self.port, pid), perf, self.admin, spawned)
            wait_until(gateway.ready, "/readyz")
            yield gateway
        self.replies += gateway.replies

    def check_and_remove(self) -> None:
        self.stage.bench.check_trace(self.name, self.replies)
        shutil.rmtree(self.stage.bench.folder / self.name)


@contextmanager
def aegis(
    stage: Stage,
    settings: str = "",
    policies: str = "",
    environment: str | None = None,
    *,
    profile: bool = True,
) -> Iterator[Gateway]:
    """A gateway on a new folder, with these additions. Its trace is checked afterwards."""
    node = Node(stage, settings, policies, environment)
    with node.serving(profile) as gateway:
        yield gateway
    node.check_and_remove()


@contextmanager
def plain(stage: Stage, peer: Peer) -> Iterator[Subject]:
    with peer(stage.bench, stage.upstream) as server:
        yield Subject(stage, server)
