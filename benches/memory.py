#!/usr/bin/env python3
"""Measure memory: Chroma through Aegis, vector search, and a growing store.

Needs Linux, two cores, nginx and wrk, and installs Chroma and numpy below target/. Aegis has one
core. All traffic stays on loopback, and the run ends by itself.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import workload
from figures import Figures, report
from peers import plain_nginx
from rig import (
    PROJECT,
    TOKEN,
    Bench,
    built,
    connect,
    fill,
    free_port,
    in_turn,
    post,
    resident_mb,
    scratch,
    serving,
    two_cores,
)
from workload import MEMORY_POLICIES, keyed, posting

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


def chroma(bench: Bench) -> list[Figures]:
    """Three collections get the same calls: from Chroma's client one at a time, then from wrk."""
    chromadb, store, port = importlib.import_module("chromadb"), free_port(), free_port()
    config = CONFIG.format(port=port)
    config += f'upstreams.vectors = {{ kind = "chroma", url = "http://127.0.0.1:{store}" }}'
    quiet = ["env", "ANONYMIZED_TELEMETRY=False", "sh", "-c", 'exec "$@" >/dev/null', "sh"]
    server = [str(PEERS / "bin/chroma"), "run", "--path", str(bench.folder / "chroma")]
    rounds = []
    with (
        serving(bench.load_core, store, [*quiet, *server, "--host=127.0.0.1", f"--port={store}"]),
        bench.gateway("stores", port, config, MEMORY_POLICIES),
        plain_nginx(bench, store) as plain,
    ):
        urls = {
            "direct": f"http://127.0.0.1:{store}",
            "nginx": f"http://127.0.0.1:{plain.port}",
            "Aegis": f"http://billing:{TOKEN}@127.0.0.1:{port}/vectors",
        }
        collections = {
            way: chromadb.HttpClient(
                url, settings=chromadb.Settings(anonymized_telemetry=False)
            ).create_collection(way, embedding_function=None)
            for way, url in urls.items()
        }
        for turn in range(bench.rounds + 1):
            figures: Figures = {}
            for name, (method, calls) in chroma_calls(bench.scaled(100, 2), turn).items():
                rate = {
                    way: calls_a_second(getattr(collections[way], method), calls)
                    for way in in_turn(collections, turn)
                }
                figures |= against_direct(name, rate)
            for name, (route, body) in chroma_load(turn).items():
                script, rate = posting(json.dumps(body)), {}
                for way in in_turn(collections, turn):
                    base = urls[way].replace(f"billing:{TOKEN}@", "")
                    url = f"{base}{COLLECTIONS}/{collections[way].id}/{route}"
                    rate[way] = bench.load(url, script, bench.seconds).rate
                figures |= against_direct(name, rate)
            rounds.append(figures)
        for way, collection in collections.items():
            if len(collection.query(query_embeddings=embeddings(1, 0))["ids"][0]) != 10:
                sys.exit(f"a query ({way}) did not give ten items")
    return rounds[1:]


def against_direct(name: str, rate: dict[str, float]) -> Figures:
    ratios = {f"{name}, through {way}": rate[way] / rate["direct"] for way in ("Aegis", "nginx")}
    return {f"{name}, direct, calls/s": rate["direct"], **ratios}


def chroma_calls(times: int, turn: int) -> dict[str, tuple[str, list[dict[str, Any]]]]:
    """For each measure, the client's method and the arguments of each call."""
    batches = max(times // 10, 1)
    ids = [f"{turn}-{n}" for n in range(times + batches * 100)]
    vectors = embeddings(len(ids), turn)

    def upsert(first: int, count: int) -> dict[str, Any]:
        return {
            "ids": ids[first : first + count],
            "embeddings": vectors[first : first + count],
            "documents": [workload.NOTE] * count,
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
    with bench.gateway("search", port, config, MEMORY_POLICIES):
        fill(port, "notes", size, lambda n: {"value": workload.NOTE, "vector": vectors[n].tolist()})
    directions = vectors / (vectors**2).sum(axis=1, keepdims=True) ** 0.5
    rounds = []
    for turn in range(bench.rounds):
        queries = embeddings(asked + 1, turn + 1)
        exact = (queries @ directions.T).argpartition(-10, axis=1)[:, -10:].tolist()
        bodies = [json.dumps({"vector": query, "k": 10}) for query in queries.tolist()]
        millis, hits = [], 0
        with (
            bench.gateway("search", port, config, MEMORY_POLICIES) as pid,
            connect(port) as connection,
        ):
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
            pids[size] = stack.enter_context(
                bench.gateway(str(size), port, config, MEMORY_POLICIES)
            )
            fill(port, "profile", size, lambda _: {"value": workload.NOTE})
        for turn in range(bench.rounds):
            figures: Figures = {}
            for name, method in [("reads", "GET"), ("writes", "PUT")]:
                rate = {}
                for size in in_turn(ports, turn):
                    key, seed = f"math.random(0, {size - 1})", len(figures) + 10 * turn
                    script = keyed(method, key, json.dumps(workload.NOTE), seed)
                    url = f"http://127.0.0.1:{ports[size]}"
                    rate[size] = bench.load(url, script, bench.seconds).rate
                figures |= {f"{name}/s at {size:,} items": rate[size] for size in ports}
                figures[f"{name}, ratio of large to small"] = rate[large] / rate[small]
            for size, pid in pids.items():
                figures[f"RSS at {size:,} items, MB"] = resident_mb(pid, "VmRSS")
            rounds.append(figures)
    return rounds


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


def main() -> None:
    parts = {part.__name__: part for part in (chroma, search, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="left out, all of them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=3, help="length of each run of wrk")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--binary", help="an aegis binary; left out, a release build is made")
    arguments = parser.parse_args()
    chosen = arguments.part or parts
    if min(arguments.rounds, arguments.seconds, arguments.scale) <= 0:
        parser.error("--rounds, --seconds and --scale must be positive")
    cores = two_cores()
    if "chroma" in chosen or "search" in chosen:
        enter_peers()
    binary = built(arguments.binary)

    for part in chosen:
        with scratch() as folder:
            sizes = (arguments.rounds, arguments.seconds, arguments.scale)
            report(part, parts[part](Bench(binary, folder, *sizes, *cores)))


if __name__ == "__main__":
    main()
