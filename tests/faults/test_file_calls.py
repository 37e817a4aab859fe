"""A fault at each file system call in turn.

The node must then serve again, by itself unless it was killed or was starting. Last the power is
cut, which loses whatever a failed sync dropped and nobody wrote afresh.
"""

import re
from functools import partial

import pytest
from audit import audit, values
from node import eventually
from rounds import run_rounds
from stages import LOOKS, after, choose, fault_at
from workload import Client, Refused

NEED_ROOM = {"create", "mkdir", "write", "fill", "sync", "rename"}
CHANGES = NEED_ROOM | {"truncate", "remove", "flush"}
# A kill before a call that changes nothing leaves the same files as one before the next change.
CALLS = {
    "error": CHANGES | LOOKS,
    "full": NEED_ROOM,
    "kill": CHANGES - {"flush"},
    "error_then_kill": {"sync"},
}


def recover(node, rng, may_die):
    def serves():
        if not node.is_running():
            assert may_die, f"it exited with {node.process.returncode}: {node.complaint()}"
            node.start()
        try:
            for step in [client.transact, client.upload, client.spend, client.call_once]:
                step()
            node.send("GET", "/readyz", admin=True)
        except Refused as refused:
            if refused.status not in (None, 503):
                raise
            return False
        return True

    client = Client(node, rng, "b")
    eventually(serves)


def survive(kind, base, point, folder, rng):
    with after(point.stage, base, folder, fault_at(point, kind)) as shim:
        node = shim.node
        may_die = "kill" in kind or "start" in point.stage or point.stage == "stop"
        # sled panics when its last sync fails, and the index is then rebuilt.
        assert not re.search(r"panicked at (?!\S*/sled-)", node.complaint()), node.complaint()
        recover(node, rng, may_die)
        values(node)
        shim.cut_power()
        node.start()
        audit(node)
        return {"points": 1, "struck": shim.has_struck(), **node.history.figures()}


@pytest.mark.parametrize("kind", CALLS)
def test_a_fault_at_any_call_loses_nothing(kind, quick, rng, tmp_path, tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    points = choose(CALLS[kind], base, rng, quick)
    figures = run_rounds(partial(survive, kind, base), points, tmp_path, rng)
    # A run may need fewer batches than the one that was counted.
    assert figures["struck"] >= (1 if quick else 0.8 * len(points))
