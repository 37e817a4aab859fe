#!/usr/bin/env python3
"""Measure memory: native writes, Chroma through Aegis, vector search, and a growing store.

Needs Linux, two cores, nginx and wrk, and installs Chroma and numpy below target/. Aegis has one
core. All traffic stays on loopback, and the run ends by itself.
"""

import argparse
import http.client
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import proxy
from proxy import PROJECT, TOKEN, free_port, resident_mb, serving

PEERS = PROJECT / "target/tools/peers/stores"
CHROMA = "chromadb==1.5.9"
COLLECTIONS = "/api/v2/tenants/default_tenant/databases/default_database/collections"
DIMENSIONS = 384

CONFIG = """
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:0"
log.level = "error"
agents.billing.token_env = "BILLING_TOKEN"
"""
POLICIES = """
permit (principal, action in [Action::"read", Action::"write"], resource);
@sanitize forbid (principal, action == Action::"write", resource) unless { context.dlp.isEmpty() };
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

Figures = dict[str, float]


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

    @contextmanager
    def gateway(self, name: str, port: int, config: str, policies: str = POLICIES) -> Iterator[int]:
        """Serve from a folder of this name until the block ends, and give the process id."""
        folder = self.folder / name
        (folder / "policies").mkdir(parents=True, exist_ok=True)
        (folder / "policies/main.cedar").write_text(policies)
        (folder / "aegis.toml").write_text(config)
        command = [self.binary, "serve", "-c", str(folder / "aegis.toml")]
        with serving(self.gateway_core, port, command) as pid:
            yield pid

    def rate(self, url: str, script: str, seconds: int) -> float:
        """Requests a second on 64 connections."""
        (self.folder / "load.lua").write_text(script)
        return proxy.load(self.load_core, self.folder / "load.lua", url, 64, seconds).rate


def writes(bench: Bench) -> list[Figures]:
    """Writes of 1 KiB to new keys, against calls of 1 KiB through the same gateway."""
    upstream, port, value = free_port(), free_port(), proxy.request_body()
    config = proxy.CONFIG.format(port=port, upstream=upstream)
    url = f"http://127.0.0.1:{port}/pay/refunds"

    def rates(turn: int, seconds: int) -> dict[str, float]:
        scripts = {
            "call": proxy.LOAD.format(token=TOKEN, body=value),
            "write": keyed("PUT", f'"{turn}-" .. n', value, turn),
        }
        return {name: bench.rate(url, scripts[name], seconds) for name in in_turn(scripts, turn)}

    with (
        serving(
            bench.load_core, upstream, proxy.nginx(bench.folder, upstream, upstream, proxy.ANSWER)
        ),
        bench.gateway("writes", port, config, proxy.POLICIES + POLICIES),
    ):
        rates(0, 1)
        rounds = [rates(turn + 1, bench.seconds) for turn in range(bench.rounds)]
    return [
        {
            "proxied calls/s": rate["call"],
            "native writes/s": rate["write"],
            "ratio to the proxy": rate["write"] / rate["call"],
        }
        for rate in rounds
    ]


def chroma(bench: Bench) -> list[Figures]:
    """Two collections get the same calls: from Chroma's client one at a time, then from wrk."""
    chromadb, store, port = importlib.import_module("chromadb"), free_port(), free_port()
    config = CONFIG.format(port=port)
    config += f'upstreams.vectors = {{ kind = "chroma", url = "http://127.0.0.1:{store}" }}'
    quiet = ["env", "ANONYMIZED_TELEMETRY=False", "sh", "-c", 'exec "$@" >/dev/null', "sh"]
    server = [str(PEERS / "bin/chroma"), "run", "--path", str(bench.folder / "chroma")]
    urls = {
        "direct": f"http://127.0.0.1:{store}",
        "through": f"http://billing:{TOKEN}@127.0.0.1:{port}/vectors",
    }
    rounds = []
    with (
        serving(bench.load_core, store, [*quiet, *server, "--host=127.0.0.1", f"--port={store}"]),
        bench.gateway("stores", port, config),
    ):
        collections = {
            way: chromadb.HttpClient(
                url, settings=chromadb.Settings(anonymized_telemetry=False)
            ).create_collection(way, embedding_function=None)
            for way, url in urls.items()
        }
        for turn in range(bench.rounds + 1):
            figures = {}
            for name, (method, calls) in chroma_calls(bench.scaled(100, 2), turn).items():
                rate = {
                    way: calls_a_second(getattr(collections[way], method), calls)
                    for way in in_turn(collections, turn)
                }
                figures[f"{name}, direct, calls/s"] = rate["direct"]
                figures[f"{name}, ratio through Aegis"] = rate["through"] / rate["direct"]
            for name, (route, body) in chroma_load(turn).items():
                script, rate = proxy.LOAD.format(token=TOKEN, body=json.dumps(body)), {}
                for way in in_turn(collections, turn):
                    base = urls[way].replace(f"billing:{TOKEN}@", "")
                    url = f"{base}{COLLECTIONS}/{collections[way].id}/{route}"
                    rate[way] = bench.rate(url, script, bench.seconds)
                figures[f"{name}, direct, calls/s"] = rate["direct"]
                figures[f"{name}, ratio through Aegis"] = rate["through"] / rate["direct"]
            rounds.append(figures)
        for way, collection in collections.items():
            if len(collection.query(query_embeddings=embeddings(1, 0))["ids"][0]) != 10:
                sys.exit(f"a query ({way}) did not give ten items")
    return rounds[1:]


def chroma_calls(times: int, turn: int) -> dict[str, tuple[str, list[dict[str, Any]]]]:
    """For each measure, the client's method and the arguments of each call."""
    batches = max(times // 10, 1)
    ids = [f"{turn}-{n}" for n in range(times + batches * 100)]
    vectors = embeddings(len(ids), turn)

    def upsert(first: int, count: int) -> dict[str, Any]:
        return {
            "ids": ids[first : first + count],
            "embeddings": vectors[first : first + count],
            "documents": [proxy.NOTE] * count,
            "metadatas": [{"topic": "refunds", "year": 2026}] * count,
        }

    return {
        "upsert of 1": ("upsert", [upsert(n, 1) for n in range(times)]),
        "upsert of 100": ("upsert", [upsert(times + n * 100, 100) for n in range(batches)]),
        "get of 10": ("get", [{"ids": ids[n : n + 10]} for n in range(times)] * 2),
        "query for 10": ("query", [{"query_embeddings": vectors[[n]]} for n in range(times)] * 2),
    }


def chroma_load(turn: int) -> dict[str, tuple[str, dict[str, Any]]]:
    """For each measure on 64 connections, its route and its body."""
    nearest = {"query_embeddings": embeddings(1, turn).tolist(), "n_results": 10}
    return {
        "64 x get": ("get", {"ids": [f"{turn}-{n}" for n in range(10)]}),
        "64 x query": ("query", nearest),
    }


def search(bench: Bench) -> list[Figures]:
    """Searches on one connection. Each round starts the gateway anew."""
    size, asked, port = bench.scaled(100_000, 100), bench.scaled(300, 10), free_port()
    config = CONFIG.format(port=port)
    config += f'memory.notes = {{ tier = "vector", dimensions = {DIMENSIONS} }}'
    vectors = embeddings(size, 0)
    with bench.gateway("search", port, config):
        fill(port, "notes", size, lambda n: {"value": proxy.NOTE, "vector": vectors[n].tolist()})
    directions = vectors / (vectors**2).sum(axis=1, keepdims=True) ** 0.5
    rounds = []
    for turn in range(bench.rounds):
        queries = embeddings(asked + 1, turn + 1)
        exact = (queries @ directions.T).argpartition(-10, axis=1)[:, -10:].tolist()
        bodies = [json.dumps({"vector": query, "k": 10}) for query in queries.tolist()]
        millis, hits = [], 0
        with bench.gateway("search", port, config) as pid, connect(port) as connection:
            for body, nearest in zip(bodies, exact, strict=True):
                start = time.perf_counter()
                reply = post(connection, "/v1/search/notes", body)
                millis.append((time.perf_counter() - start) * 1000)
                hits += len({int(item["key"]) for item in json.loads(reply)["items"]} & {*nearest})
            resident = resident_mb(pid, "VmRSS")
        rounds.append(
            {
                f"search of {size:,} vectors, median, ms": statistics.median(millis[1:]),
                "p99, ms": statistics.quantiles(millis[1:], n=100, method="inclusive")[98],
                "recall@10": hits / (10 * len(bodies)),
                "first search after a restart, ms": millis[0],
                "RSS, MB": resident,
            }
        )
    return rounds


def growth(bench: Bench) -> list[Figures]:
    """Reads and writes of random keys, in a store and in one of ten times its size."""
    small, large = bench.scaled(100_000, 100), bench.scaled(1_000_000, 1000)
    ports, pids, rounds = {}, {}, []
    with ExitStack() as stack:
        for size in (small, large):
            port = ports[size] = free_port()
            config = CONFIG.format(port=port) + "memory.profile = {}"
            pids[size] = stack.enter_context(bench.gateway(str(size), port, config))
            fill(port, "profile", size, lambda _: {"value": proxy.NOTE})
        for turn in range(bench.rounds):
            figures: Figures = {}
            for name, method in [("reads", "GET"), ("writes", "PUT")]:
                rate = {}
                for size in in_turn(ports, turn):
                    key, seed = f"math.random(0, {size - 1})", len(figures) + 10 * turn
                    script = keyed(method, key, json.dumps(proxy.NOTE), seed)
                    url = f"http://127.0.0.1:{ports[size]}"
                    rate[size] = bench.rate(url, script, bench.seconds)
                figures |= {f"{name}/s at {size:,} items": rate[size] for size in ports}
                figures[f"{name}, ratio of large to small"] = rate[large] / rate[small]
            for size, pid in pids.items():
                figures[f"RSS at {size:,} items, MB"] = resident_mb(pid, "VmRSS")
            rounds.append(figures)
    return rounds


def in_turn(names: dict[Any, Any], turn: int) -> list[Any]:
    """Every other round goes backwards, so that neither side always has the warmer machine."""
    return list(reversed(names) if turn % 2 else names)


def keyed(method: str, key: str, value: str, seed: int) -> str:
    script = proxy.LOAD.format(token=TOKEN, body=f'{{"value": {value}}}')
    return script + KEYED.format(method=method, key=key, seed=seed)


def calls_a_second(method: Callable[..., object], calls: list[dict[str, Any]]) -> float:
    start = time.perf_counter()
    for arguments in calls:
        method(**arguments)
    return len(calls) / (time.perf_counter() - start)


def embeddings(count: int, seed: int) -> Any:
    """Random vectors around 100 fixed topics, so that many neighbours are nearly as close."""
    generator = importlib.import_module("numpy").random.default_rng
    topics, random = generator(0).normal(size=(100, DIMENSIONS)), generator(seed + 1)
    vectors = topics[random.integers(100, size=count)] + random.normal(size=(count, DIMENSIONS))
    return (vectors / (2 * DIMENSIONS) ** 0.5).round(6)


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


def connect(port: int) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120))


def post(connection: http.client.HTTPConnection, path: str, body: str) -> bytes:
    connection.request("POST", path, body.encode(), {"Authorization": f"Bearer {TOKEN}"})
    reply = connection.getresponse()
    content = reply.read()
    if reply.status != 200:
        sys.exit(f"{path} got {reply.status}: {content.decode()}")
    return content


def enter_peers() -> None:
    """Start again under the Python that has Chroma and numpy."""
    if Path(sys.prefix).resolve() == PEERS.resolve():
        return
    if not (PEERS / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
    subprocess.run([PEERS / "bin/pip", "install", "-q", CHROMA], check=True)
    # numpy's idle threads would spin on the gateway's core.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    python = str(PEERS / "bin/python")
    os.execve(python, [python, "-B", *sys.argv], environment)


def report(part: str, rounds: list[Figures]) -> None:
    print(f"{part:42}{'median':>10}{'least':>10}{'most':>10}")
    for name in rounds[0]:
        values = [figures[name] for figures in rounds]
        places = 3 if max(values) < 10 else 1 if max(values) < 100 else 0
        spread = (statistics.median(values), min(values), max(values))
        print(f"  {name:40}" + "".join(f"{value:10,.{places}f}" for value in spread), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (writes, chroma, search, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="left out, all of them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="length of each run of wrk")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--binary", help="an aegis binary; left out, a release build is made")
    arguments = parser.parse_args()
    chosen, cores = arguments.part or parts, sorted(os.sched_getaffinity(0))
    if min(arguments.rounds, arguments.seconds, arguments.scale) <= 0:
        parser.error("--rounds, --seconds and --scale must be positive")
    if len(cores) < 2 or not all(map(shutil.which, ("nginx", "wrk", "taskset"))):
        sys.exit("this needs two cores, and nginx, wrk and taskset on PATH")
    if "chroma" in chosen or "search" in chosen:
        enter_peers()
    binary = proxy.built(arguments.binary)

    # Below the project, because /tmp is often in memory, where a sync costs nothing.
    (PROJECT / "target").mkdir(exist_ok=True)
    for part in chosen:
        with tempfile.TemporaryDirectory(dir=PROJECT / "target") as name:
            sizes = (arguments.rounds, arguments.seconds, arguments.scale)
            report(part, parts[part](Bench(binary, Path(name), *sizes, cores[0], cores[1])))


if __name__ == "__main__":
    main()
