"""The power is cut, and what was not synced is dropped or torn."""

import shutil
from collections import Counter
from functools import partial

import pytest
from audit import CHECKS, audit, signatures
from node import Node
from rounds import run_rounds
from shim import Fault, Shim, library
from stages import after, choose, fault_at, used_node
from workload import Client, mixed_load


def spoil_index(node, older, rng):
    """The index has already lost what sled did not sync. It may also be gone, old or scrambled."""
    index, fate = (
        node.data / "index",
        rng.choice(["as left", "as left", "gone", "old", "scrambled"]),
    )
    if fate in ("gone", "old"):
        shutil.rmtree(index, ignore_errors=True)
    if fate == "old":
        shutil.copytree(older, index)
    if fate == "scrambled":
        for file in sorted(it for it in index.rglob("*") if it.is_file()):
            with file.open("r+b") as content:
                content.seek(rng.randrange(len(content.read().rstrip(b"\0")) // 512 + 1) * 512)
                content.write(rng.choice([bytes(512), rng.randbytes(512)]))


def cut_again_and_again(base, cuts, folder, rng):
    figures = Counter()
    with Node(folder, used_node(base), segment_size="32KiB") as node:
        for left in reversed(range(cuts + 1)):
            fault = Fault("kill", "@(write|sync|rename|remove) *", rng.randint(1, 250))
            shim = Shim(node, library(base), fault)
            node.start()
            audit(node, recent=10 if left else None)
            if not left:
                break
            # Only after a clean stop is the index trusted.
            if left % 4 == 3:
                Client(node, rng).do_everything()
                assert node.stop() == 0
                figures["cuts after a stop"] += 1
            else:
                with shim.armed(), mixed_load(node, rng) as wait:
                    wait(steps=2000)
                assert shim.has_struck(), node.complaint()
                figures["cuts under load"] += 1
            figures += shim.cut_power(rng)
            spoil_index(node, used_node(base).data / "index", rng)
    return {**figures, **node.history.figures()}


def test_a_cut_under_load_loses_nothing(quick, rng, tmp_path, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    library(base), used_node(base)
    cuts = [4] if quick else [8] * 15
    figures = run_rounds(partial(cut_again_and_again, base), cuts, tmp_path, rng)
    assert figures["cuts under load"] and figures["writes acknowledged"] > sum(cuts)
    assert (
        quick or figures["files torn"] and figures["files dropped"] and figures["entries dropped"]
    )


def cut_at(base, point, folder, rng):
    with after(point.stage, base, folder, fault_at(point, "kill")) as shim:
        losses = shim.cut_power(rng)
        shim.node.start()
        Client(shim.node, rng, "b").transact()
        audit(shim.node)
        return {"points": 1, "struck": shim.has_struck(), **losses}


def test_a_cut_before_any_sync_loses_nothing(quick, rng, tmp_path, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    points = choose({"sync"}, base, rng, quick)
    figures = run_rounds(partial(cut_at, base), points, tmp_path, rng)
    assert figures["struck"] >= (1 if quick else 0.8 * len(points))


def test_the_audit_notices_a_disk_that_ignores_syncs(tmp_path, tmp_path_factory):
    with after("commit_and_roll", tmp_path_factory.getbasetemp(), tmp_path) as shim:
        shim.cut_power(calls=(call for call in shim.calls() if call.name != "sync"))
        shim.node.start()
        # An older trace is still a whole one.
        checks = [check for check in CHECKS if check is not signatures]
        for check in checks:
            with pytest.raises(AssertionError):
                check(shim.node)
    print(f"{len(checks)} checks failed, as they must")
