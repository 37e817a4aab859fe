#!/usr/bin/env python3
"""Measure a gateway on PostgreSQL: writes against plain inserts, calls, and what it costs idle.

Needs Linux, two cores, nginx and wrk, and installs PostgreSQL below target/ with micromamba. Aegis
has one core, the load has the other, and PostgreSQL uses both. All traffic stays on loopback, and
the run ends by itself.
"""

import argparse
import importlib
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peers
import workload
from figures import Figures, report
from rig import (
    PROJECT,
    Bench,
    built,
    free_port,
    in_turn,
    two_cores,
)
from workload import MEMORY_POLICIES, keyed, posting

TOOLS = PROJECT / "target/tools/postgres"
FLEET = """
keys.master_key_file = "../master.key"
postgres.url_file = "../{name}.url"
object_store.trace = "../shipped"
"""
LIMIT = """
[[limits]]
id = "refunds"
actions = ["pay.refund"]
calls = 1000000000
per = "1h"
"""
TABLE = 'create table plain (key text collate "C" primary key, value bytea)'
INSERT = f"insert into plain values (md5(random()::text), '{'x' * 1024}');\n"


@contextmanager
def gateway(
    bench: Bench, name: str, database: str, upstream: int = 1, more: str = ""
) -> Iterator[str]:
    """Give the URL of its tool. It ships its trace to a folder."""
    port = free_port()
    (bench.folder / f"{name}.url").write_text(database)
    config = FLEET.format(name=name) + workload.config(port, upstream) + more
    with bench.gateway(name, port, config, workload.POLICIES + MEMORY_POLICIES):
        yield f"http://127.0.0.1:{port}/pay/refunds"


def writes(bench: Bench, postgres: Any) -> list[Figures]:
    """Writes of 1 KiB to new keys, against inserts of 1 KiB. Both have 64 connections."""
    database, acknowledged = postgres.fresh(), list[int]()
    postgres.sql(TABLE, database)
    (bench.folder / "insert.sql").write_text(INSERT)

    def plain(_: int, seconds: int) -> float:
        command = ["taskset", "-c", str(bench.load_core), f"{os.environ['FLEET']}/pgbench"]
        options = ["-n", "-Mprepared", "-c64", f"-T{seconds}", "-finsert.sql", database]
        output = subprocess.check_output([*command, *options], cwd=bench.folder, text=True)
        return float(re.findall(r"tps = ([\d.]+)", output)[0])

    def governed(turn: int, seconds: int) -> float:
        script = keyed("PUT", f'"{turn}-" .. n', workload.request_body(), turn)
        run = bench.load(url, script, seconds)
        acknowledged.append(run.replies)
        return run.rate

    def rates(turn: int, seconds: int) -> Figures:
        ways = {"plain": plain, "governed": governed}
        rate = {way: ways[way](turn, seconds) for way in in_turn(ways, turn)}
        return {
            "governed writes a minute": rate["governed"] * 60,
            "plain inserts a minute": rate["plain"] * 60,
            "ratio to plain inserts": rate["governed"] / rate["plain"],
        }

    with gateway(bench, "writes", database) as url:
        rates(0, 1)
        rounds = [rates(turn + 1, bench.seconds) for turn in range(bench.rounds)]
    bench.check_trace("writes", sum(acknowledged))
    stored = postgres.sql("select count(*) from aegis_entries where key like 'version/%'", database)
    if int(stored) < sum(acknowledged):
        sys.exit(f"{sum(acknowledged)} writes were acknowledged and only {stored} stored")
    return rounds


def calls(bench: Bench, postgres: Any) -> list[Figures]:
    """Calls of 1 KiB on 64 connections. Under the limit, all of them change one counter."""
    database = postgres.fresh()
    script = posting(workload.request_body())

    def rates(turn: int, seconds: int) -> Figures:
        urls = {"free": free, "limited": limited}
        rate = {way: bench.load(urls[way], script, seconds).rate for way in in_turn(urls, turn)}
        return {
            "without a limit, calls/s": rate["free"],
            "under one shared limit, calls/s": rate["limited"],
            "ratio with the limit": rate["limited"] / rate["free"],
        }

    with (
        peers.tool(bench) as upstream,
        gateway(bench, "free", database, upstream) as free,
        gateway(bench, "limited", database, upstream, LIMIT) as limited,
    ):
        rates(0, 1)
        return [rates(turn + 1, bench.seconds) for turn in range(bench.rounds)]


def idle(bench: Bench, postgres: Any) -> list[Figures]:
    """What a gateway asks of the database while no agent calls it."""
    database, rounds = postgres.fresh(), []
    name = database.rpartition("/")[2]
    counts = "select xact_commit + xact_rollback, numbackends from pg_stat_database"

    def look() -> list[float]:
        row = postgres.sql(f"{counts} where datname = '{name}'")
        return [time.perf_counter(), *map(float, row.split("|"))]

    with gateway(bench, "idle", database):
        # A backend may keep the counts of the start to itself for 10 s.
        time.sleep(11)
        for _ in range(bench.rounds):
            start, before, _ = look()
            time.sleep(bench.seconds)
            end, after, connections = look()
            rate = (after - before) / (end - start)
            rounds.append({"transactions/s": rate, "connections": connections})
    return rounds


def servers() -> Any:
    """The module that starts the tests' servers, once those are installed."""
    os.environ.setdefault("FLEET", str(TOOLS / "bin"))
    if not Path(os.environ["FLEET"], "pgbench").exists():
        if os.environ["FLEET"] != str(TOOLS / "bin") or not shutil.which("micromamba"):
            sys.exit("install micromamba, or set FLEET to the folder of PostgreSQL's programs")
        install = ["micromamba", "create", "-yq", "-p", str(TOOLS), "-c", "conda-forge"]
        subprocess.run([*install, "postgresql=18"], check=True)
    sys.path.append(str(PROJECT / "tests/interop/fleet"))
    return importlib.import_module("servers")


def main() -> None:
    parts = {part.__name__: part for part in (writes, calls, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, action="append", help="left out, all of them")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=10, help="length of each measured run")
    parser.add_argument("--binary", help="an aegis binary; left out, a release build is made")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.seconds) <= 0:
        parser.error("--rounds and --seconds must be positive")
    cores = two_cores()
    start_postgres = servers().Postgres
    binary = built(arguments.binary)

    # /tmp is often in memory, where a sync costs nothing, and PostgreSQL's user may not reach target/.
    tempfile.tempdir = "/var/tmp"
    for part in arguments.part or parts:
        with tempfile.TemporaryDirectory() as name, start_postgres() as postgres:
            sizes = (arguments.rounds, arguments.seconds, 1)
            bench = Bench(binary, Path(name), *sizes, *cores)
            (bench.folder / "master.key").write_text(secrets.token_hex())
            report(part, parts[part](bench, postgres))


if __name__ == "__main__":
    main()
