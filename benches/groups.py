"""The groups of proxy.py, but for `restart`. Given a turn, a group measures that one round."""

import json
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import open_loop
import peers
import workload
from figures import Figures
from rig import cpu_seconds, in_turn, resident_mb, wait_until, wait_until_idle
from subjects import CALL, REFUNDS, WARM_UP, Measured, Stage, aegis, plain

SIZES = {"100 KB": 100_000, "1 MB": 1_000_000, "8 MB": 8_000_000}


def take_turns(turn: int, *sides: Callable[[], Figures]) -> Figures:
    results = {side: side() for side in in_turn(sides, turn)}
    return {name: value for side in sides for name, value in results[side].items()}


def speed(name: str, run: Measured) -> Figures:
    """The product of the two is the share of its core that the proxy used."""
    return {
        f"{name}, calls/s": run.rate,
        f"{name}, CPU a call, us": run.cpu_seconds / run.replies * 1e6,
    }


def with_ratio(figures: Figures, name: str, other: str) -> Figures:
    ratio = figures[f"{name}, calls/s"] / figures[f"{other}, calls/s"]
    return figures | {f"{name}, ratio to {other}": ratio}


def nginx(stage: Stage) -> Figures:
    with plain(stage, peers.plain_nginx) as peer:
        return speed("nginx", peer.measure())


def against_base(stage: Stage, turn: int, name: str, side: Callable[[], Figures]) -> Figures:
    """Compare with our own rate on the usual load."""

    def base() -> Figures:
        with aegis(stage, profile=False) as gateway:
            return speed("base", gateway.measure())

    return with_ratio(take_turns(turn, base, side), name, "base")


def rate(stage: Stage, turn: int) -> Figures:
    def envoy() -> Figures:
        with plain(stage, peers.plain_envoy) as peer:
            return speed("Envoy", peer.measure())

    def ours() -> Figures:
        with aegis(stage) as gateway:
            wait_until_idle(gateway.pid)
            figures = {"RSS idle, MB": resident_mb(gateway.pid, "VmRSS")}
            figures["of that, not mapped from a file, MB"] = resident_mb(gateway.pid, "RssAnon")
            figures = speed("Aegis", gateway.measure()) | figures
            return figures | {"peak RSS under load, MB": resident_mb(gateway.pid, "VmHWM")}

    figures = take_turns(turn, partial(nginx, stage), ours, envoy)
    return with_ratio(with_ratio(figures, "Aegis", "nginx"), "Aegis", "Envoy")


def spans(stage: Stage, turn: int) -> Figures:
    """A collector also gets log records unless they are switched off, so both are measured."""

    def exporting(name: str, logs: bool) -> Figures:
        environment = None if logs else "OTEL_LOGS_EXPORTER=none"
        with peers.sink(stage.bench, stage.upstream) as collector:
            settings = f'[telemetry]\notlp_endpoint = "http://127.0.0.1:{collector}"\n'
            with aegis(stage, settings, environment=environment, profile=not logs) as gateway:
                figures, metric = speed(name, gateway.measure()), gateway.metric
                if logs:
                    figures[f"{name}, records behind at the end"] = metric("logs_behind")

                def settled() -> bool:
                    left = metric("spans_exported_total") + metric("spans_dropped_total")
                    return left >= metric("decisions_total")

                wait_until(settled, "every span to be exported or dropped", pause=0.1)
                share = metric("spans_exported_total") / metric("decisions_total")
                return figures | {f"{name}, share of spans exported": share}

    alone, both = partial(exporting, "spans", False), partial(exporting, "with logs", True)
    figures = take_turns(turn, alone, partial(nginx, stage), both)
    return with_ratio(with_ratio(figures, "spans", "nginx"), "with logs", "nginx")


def latency(stage: Stage, turn: int) -> Figures:
    def peer() -> Figures:
        with plain(stage, peers.plain_nginx) as proxy:
            return {"nginx, median, us": proxy.measure(connections=1).median_us}

    def ours() -> Figures:
        with aegis(stage) as gateway:
            return {"Aegis, median, us": gateway.measure(connections=1).median_us}

    def disk() -> Figures:
        return {"one disk sync, us": sync_seconds(stage.bench.folder) * 1e6}

    figures = take_turns(turn, peer, ours, disk)
    floor = figures["nginx, median, us"] + figures["one disk sync, us"]
    return figures | {"Aegis beyond nginx and a sync, us": figures["Aegis, median, us"] - floor}


def sync_seconds(folder: Path, times: int = 500) -> float:
    """The median time to write and sync 1 KiB in space that is written ahead, like the trace's."""
    record, took = os.urandom(1024), []
    with open(folder / "sync", "wb", buffering=0) as file:
        # A page at a time: one large write may be cached, and so synced, in larger units.
        file.writelines(bytes(4096) for _ in range(0, times * len(record), 4096))
        os.fsync(file)
        for n in range(times):
            start = time.perf_counter()
            os.pwrite(file.fileno(), record, n * len(record))
            os.fdatasync(file)
            took.append(time.perf_counter() - start)
    return statistics.median(took)


def tail(stage: Stage, _: int) -> Figures:
    """nginx gets the same load, to show what the machine and the generator add by themselves."""

    def offer(port: int, seconds: float) -> list[float]:
        return open_loop.offer(port, REFUNDS, workload.request_body(), half, seconds)

    def percentiles(name: str, latencies: list[float]) -> Figures:
        cuts = statistics.quantiles(latencies, n=100, method="inclusive")
        return {f"{name}, median, ms": cuts[49] * 1000, f"{name}, p99, ms": cuts[98] * 1000}

    with aegis(stage) as gateway:
        gateway.load(CALL, WARM_UP)
        half = gateway.load(CALL, stage.bench.seconds).rate / 2
        wait_until_idle(gateway.pid)
        with gateway.profiled():
            ours = offer(gateway.port, stage.bench.seconds)
        gateway.replies += len(ours)
    with plain(stage, peers.plain_nginx) as peer:
        peer.load(CALL, WARM_UP)
        theirs = offer(peer.port, stage.bench.seconds)
    figures = {"offered, calls/s": half, "a busy loop's worst share of its speed": dip(stage)}
    return figures | percentiles("nginx", theirs) | percentiles("Aegis", ours)


def dip(stage: Stage, window: float = 0.03) -> float:
    """Whenever the gateway's core falls below half its speed, half the top rate is an overload."""
    os.sched_setaffinity(0, {stage.bench.gateway_core})
    text, counts = workload.request_body(), []
    for _ in range(round(stage.bench.seconds / window)):
        end, count = time.perf_counter() + window, 0
        while time.perf_counter() < end:
            json.loads(text)
            count += 1
        counts.append(count)
    os.sched_setaffinity(0, {stage.bench.load_core})
    return min(counts) / statistics.median(counts)


def jwt(stage: Stage, turn: int) -> Figures:
    token = workload.service_account_token(stage.bench.folder)

    def side() -> Figures:
        with aegis(stage, workload.JWT_AND_LIMIT) as gateway:
            script = workload.posting(workload.request_body(), token)
            return speed("a JWT and a limit", gateway.measure(script))

    return against_base(stage, turn, "a JWT and a limit", side)


def mcp(stage: Stage, turn: int) -> Figures:
    def side() -> Figures:
        with aegis(stage) as gateway:
            script = workload.posting(workload.mcp_body())
            return speed("tools/call", gateway.measure(script, "/mcp"))

    return against_base(stage, turn, "tools/call", side)


def write(stage: Stage, turn: int) -> Figures:
    """Writes of 1 KiB, each to a new key."""
    script = workload.keyed("PUT", 'run .. "-" .. n', workload.request_body(), turn)
    # The warm-up and the measured run must not share keys.
    script = 'local run = io.open("/proc/sys/kernel/random/uuid"):read(8)\n' + script

    def side() -> Figures:
        with aegis(stage, policies=workload.MEMORY_POLICIES) as gateway:
            return speed("native write", gateway.measure(script))

    return against_base(stage, turn, "native write", side)


def policies(stage: Stage) -> list[Figures]:
    """All rounds, on one gateway, so that the policies are loaded only once."""
    tools, count = stage.bench.scaled(1000, 4), stage.bench.scaled(10_000, 30)
    settings, rules = workload.estate(tools, count, stage.upstream, stage.bench.folder)
    with aegis(stage, settings, rules) as gateway:
        loaded = {"policies": count, "tools": tools, "ready, s": gateway.age()}
        wait_until_idle(gateway.pid)
        loaded["RSS idle, MB"] = resident_mb(gateway.pid, "VmRSS")

        def side() -> Figures:
            figures = speed("many policies", gateway.measure())
            wait_until_idle(gateway.pid)
            return figures | {"peak RSS, MB": resident_mb(gateway.pid, "VmHWM")}

        turns = range(stage.bench.rounds)
        return [loaded | against_base(stage, turn, "many policies", side) for turn in turns]


def bodies(stage: Stage, turn: int) -> Figures:
    """Each size sends the same number of bytes, one call at a time."""
    total = 16_000_000 * stage.bench.seconds
    with (
        peers.sink(stage.bench, stage.upstream) as sink,
        aegis(replace(stage, upstream=sink)) as gateway,
    ):

        def cost(name: str) -> Figures:
            body, times = workload.large_body(SIZES[name]).encode(), total // SIZES[name]
            gateway.send("POST", REFUNDS, body)
            before = cpu_seconds(gateway.pid)
            gateway.send("POST", REFUNDS, body, times)
            used = cpu_seconds(gateway.pid) - before
            return {f"{name}, CPU a byte, ns": used / (times * len(body)) * 1e9}

        with gateway.profiled():
            figures = take_turns(turn, *(partial(cost, name) for name in SIZES))
        peak = resident_mb(gateway.pid, "VmHWM")
    ratio = figures["8 MB, CPU a byte, ns"] / figures["100 KB, CPU a byte, ns"]
    return figures | {"8 MB, ratio to 100 KB": ratio, "peak RSS, MB": peak}
