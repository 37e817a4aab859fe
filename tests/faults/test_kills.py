"""`kill -9` at random moments under mixed load."""

import signal
import time
from collections import Counter

from audit import audit
from node import Node
from rounds import run_rounds
from workload import Client, mixed_load


def kill_again_and_again(kills, folder, rng):
    figures = Counter()
    with Node(folder, segment_size="64KiB") as node:
        node.start()
        Client(node, rng).do_everything()
        for left in reversed(range(kills)):
            with mixed_load(node, rng) as wait:
                wait(steps=rng.randint(5, 60))
                time.sleep(rng.random() * 0.003)
                assert node.is_running(), node.complaint()
            assert node.process.returncode == -signal.SIGKILL
            figures["kills under load"] += 1
            if rng.random() < 0.25:
                node.spawn()
                time.sleep(rng.random() * 0.03)
                node.kill()
                figures["more around a start"] += 1
            node.start()
            audit(node, recent=10 if left else None)
        figures["calls cut off"] = node.cli("trace", "list", "--json").count('"outcome":"unknown"')
    return {**figures, **node.history.figures()}


def test_nothing_is_lost_or_used_twice_after_a_kill(quick, rng, tmp_path):
    figures = run_rounds(kill_again_and_again, [5] if quick else [10] * 20, tmp_path, rng)
    assert figures["kills under load"] == (5 if quick else 200)
    assert figures["writes acknowledged"] > figures["kills under load"]
    assert figures["approvals used"] and figures["budget spent"] and figures["handles"]
    assert quick or figures["calls cut off"]
