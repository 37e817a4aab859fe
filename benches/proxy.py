#!/usr/bin/env python3
"""Measure Aegis against its targets: in turn with nginx and Envoy, one core each, on one upstream.

Needs Linux, two cores, nginx, wrk, openssl and 2 GB of disk, and installs Envoy below target/. All
traffic stays on loopback, and the run ends by itself.
"""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path

import groups
import peers
import restart
from figures import Figures, Target, report
from rig import Bench, built, scratch, two_cores
from subjects import Stage

Rounds = Callable[[Stage], list[Figures]]


def repeated(one_round: Callable[[Stage, int], Figures]) -> Rounds:
    return lambda stage: [one_round(stage, turn) for turn in range(stage.bench.rounds)]


GROUPS: dict[str, tuple[Rounds, dict[str, Target]]] = {
    "rate": (
        repeated(groups.rate),
        {
            "Aegis, ratio to nginx": Target(">=", 0.4),
            "Aegis, ratio to Envoy": Target(">", 1),
            "RSS idle, MB": Target("<=", 30),
            "peak RSS under load, MB": Target("<=", 64),
        },
    ),
    "spans": (
        repeated(groups.spans),
        {
            "spans, ratio to nginx": Target(">=", 0.3),
            "spans, share of spans exported": Target(">=", 1, every_round=True),
        },
    ),
    "latency": (repeated(groups.latency), {"Aegis beyond nginx and a sync, us": Target("<=", 150)}),
    "tail": (repeated(groups.tail), {"Aegis, p99, ms": Target("<=", 5)}),
    "jwt": (repeated(groups.jwt), {}),
    "mcp": (repeated(groups.mcp), {"tools/call, ratio to base": Target(">=", 0.8)}),
    "write": (repeated(groups.write), {"native write, ratio to base": Target(">=", 0.4)}),
    "policies": (groups.policies, {"many policies, ratio to base": Target(">=", 0.9)}),
    # Flat is taken to mean at most a quarter more.
    "bodies": (repeated(groups.bodies), {"8 MB, ratio to 100 KB": Target("<=", 1.25)}),
    "restart": (restart.rounds, restart.TARGETS),
}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        type=lambda names: names.split(","),
        default=list(GROUPS),
        metavar="GROUP[,GROUP]",
        help=f"left out, all of them: {', '.join(GROUPS)}",
    )
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=int, default=3, help="length of each measured run")
    parser.add_argument(
        "--scale", type=float, default=1, help="multiplies the sizes in `policies` and `restart`"
    )
    parser.add_argument("--binary", help="an aegis binary; left out, a release build is made")
    parser.add_argument(
        "--perf", type=Path, metavar="FILE", help="profile the last measured run of one group"
    )
    given = parser.parse_args()
    if unknown := [name for name in given.only if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]!r}; there are {', '.join(GROUPS)}")
    if min(given.rounds, given.seconds, given.scale) <= 0:
        parser.error("--rounds, --seconds and --scale must be positive")
    if given.perf and len(given.only) != 1:
        parser.error("--perf needs --only with one group")
    return given


def main() -> None:
    given = arguments()
    gateway_core, load_core = two_cores("openssl", *(["perf"] if given.perf else []))
    binary, start = built(given.binary), time.monotonic()
    # This process makes some of the load itself.
    os.sched_setaffinity(0, {load_core})
    with scratch() as folder:
        sizes = (given.rounds, given.seconds, given.scale)
        bench = Bench(binary, folder, *sizes, gateway_core, load_core)
        with peers.tool(bench) as upstream:
            for name in given.only:
                rounds, targets = GROUPS[name]
                report(name, rounds(Stage(bench, upstream, given.perf)), targets)
    print(f"took {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
