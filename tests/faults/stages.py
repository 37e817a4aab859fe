"""The stages of a node's life, and the file system calls that each of them makes."""

import re
from collections import Counter, namedtuple
from contextlib import contextmanager, suppress
from functools import cache
from random import Random

from node import Node, NotStarted
from shim import Fault, Shim, library
from workload import Client, despite_refusals

Point = namedtuple("Point", "stage name path nth")
LOOKS = {"open", "stat", "list", "read"}
PRUNING = 'trace.max_bytes = "32KiB"'


def first_start(client, armed):
    with armed(), suppress(NotStarted):
        client.node.start()
        despite_refusals([client.upload])


def commit_and_roll(client, armed):
    client.node.start()
    with armed():
        despite_refusals(client.steps())


def compaction(client, armed):
    client.node.start()
    with armed():
        despite_refusals([client.compact])


def pruning(client, armed):
    client.node.configure(PRUNING)
    compaction(client, armed)


def rotation(client, armed):
    client.node.start()
    with armed():
        despite_refusals([lambda: client.rotate(["signing", "data"])])


def start_with_new_keys(client, armed):
    with armed(), suppress(NotStarted):
        client.node.start()
        despite_refusals([client.put])


def stop(client, armed):
    client.node.start()
    client.put()
    with armed():
        client.node.stop()


STAGES = {
    it.__name__: it
    for it in [
        first_start,
        commit_and_roll,
        compaction,
        pruning,
        rotation,
        start_with_new_keys,
        stop,
    ]
}


@cache
def used_node(base):
    with Node(base / "used") as node:
        node.start()
        Client(node, Random(0)).do_everything()
        assert node.stop() == 0
    return node


@cache
def rotated_node(base):
    with Node(base / "rotated", used_node(base)) as node:
        node.start()
        Client(node, Random(0)).rotate()
    return node


@contextmanager
def after(stage, base, folder, fault=None):
    """Takes a node through the stage, which is the same each time, and gives its shim."""
    like = {"first_start": None, "start_with_new_keys": rotated_node(base)}
    with Node(folder, like.get(stage, used_node(base))) as node:
        shim = Shim(node, library(base), fault)
        STAGES[stage](Client(node, Random(1)), shim.armed)
        yield shim


@cache
def points(stage, base):
    """The calls of a run without faults. Each is the nth of its name on its sort of file.

    Of those that only look, or pad a segment with zeros, it takes the first and the last.
    """
    with after(stage, base, base / stage) as shim:
        shim.node.kill()
        calls = list(shim.calls())
    varying = r"\d{20}|(?<=blobs/).+|(?<=snap\.).+"
    counts = Counter((call.name, re.sub(varying, "*", call.path)) for call in calls if call.armed)
    if stage in ("commit_and_roll", "compaction"):
        logs = ["trace", "journal"] if stage == "commit_and_roll" else ["journal"]
        assert all(counts["rename", f"./data/{log}/*.seg"] for log in logs), "nothing rolled"
    if log := {"compaction": "journal", "pruning": "trace"}.get(stage):
        assert any(it.name == "remove" and f"/{log}/" in it.path for it in calls), "none went"
    # The two stages make one request, and each takes the calls on its own log.
    other = {"compaction": "./data/trace", "pruning": "./data/journal"}.get(stage, "-")
    return [
        Point(stage, name, path, nth)
        for (name, path), count in sorted(counts.items())
        if not path.startswith(other)
        for nth in (sorted({1, count}) if name in LOOKS | {"fill"} else range(1, count + 1))
    ]


def fault_at(point, kind):
    return Fault(kind, f"{point.name} {point.path}", point.nth)


def choose(names, base, rng, quick):
    """Every point with one of these names. For a quick run, one each from two of the stages."""
    if not quick:
        return [it for stage in STAGES for it in points(stage, base) if it.name in names]

    # Timing decides how many batches there are, but these calls are always made.
    def is_sure(point):
        is_kept = re.match(r"\./data/(trace|journal|keys)/", point.path)
        return (
            point.name in names and point.name in ("write", "sync") and point.nth == 1 and is_kept
        )

    stages = rng.sample(list(STAGES), 2)
    return [rng.choice([it for it in points(stage, base) if is_sure(it)]) for stage in stages]
