"""Holds a running node to its history. What the node shows here becomes part of that history."""

import json
from collections import Counter

from workload import BUDGET, call, new_id, resume


def last(items, recent):
    return list(items)[-recent:] if recent else list(items)


def times_forwarded(node, **fields):
    return sum(fields.items() <= it.items() for it in list(node.history.forwarded))


def values(node, _recent=None):
    history, found = node.history, {}
    for key, allowed in history.values.items():
        _, reply = node.send("GET", f"/v1/memory/profile/{key}", expect=(200, 404))
        found[key] = reply.get("value")
        assert found[key] in allowed, f"the key {key} has {found[key]!r:.40}, not its last write"
        history.values[key] = {found[key]}
    for key, value in found.items():
        assert value == found[key.replace("left", "right")], "half of a transaction is there"


def blobs(node, recent=None):
    for key, content in last(node.history.blobs.items(), recent):
        _, found = node.send("GET", f"/v1/memory/files/{key}", expect=(200, 404))
        assert found == content, f"a blob is lost or changed: {found!r:.100}"


def handles(node, _recent=None):
    if issued := node.history.handles:
        _, opened = node.send("POST", "/v1/reveal", list(issued), expect=(200, 403))
        assert opened == list(issued.values()), f"a handle does not open: {opened!r:.200}"


def budgets(node, recent=None):
    for session in last(node.history.sessions, recent):
        for _ in range(BUDGET + 1):
            if call(node, "spend", new_id(), (200, 429), session=session)[0] == 429:
                break
        spent = times_forwarded(node, session=session)
        assert spent <= BUDGET, f"{spent} were spent of a budget of {BUDGET}"


def approvals(node, recent=None):
    for approval, (id, state) in last(node.history.approvals.items(), recent):
        _, shown = node.send("GET", f"/v1/approvals/{approval}", expect=(200, 404))
        allowed = {"asked": ["pending", "approved"], "granted": ["approved"]}
        status = shown["status"]
        assert status in allowed.get(state, ["approved", "used"]), f"{state}, and now {status}"
        if status != "pending":
            resume(node, approval, (200,) if status == "approved" else (200, 403))
        assert times_forwarded(node, id=id) <= 1, "an approval was used twice"


def idempotency_keys(node, recent=None):
    for id in last(node.history.once, recent):
        call(node, "once", id, (200, 409))
        assert times_forwarded(node, id=id) <= 1, "a call that runs once ran twice"


def records(node, _recent=None):
    needed = Counter(it["id"] for it in list(node.history.forwarded))
    needed.update(node.history.written)
    listed = [json.loads(line) for line in node.cli("trace", "list", "--json").splitlines()]
    missing = needed - Counter(it.get("trace_id") for it in listed if it.get("admitted"))
    is_pruned = listed and listed[0]["seq"] > 0
    assert is_pruned or not missing, f"{missing.total()} calls or writes have no record"


def signatures(node, _recent=None):
    node.cli("trace", "verify")
    if promised := node.history.verifier:
        assert node.cli("trace", "key").strip() == promised, "a rotation was undone"


# The records come before the repeats, which could stand in for one that is lost.
READS = [values, blobs, handles, budgets, approvals, idempotency_keys]
CHECKS = [records, *READS, signatures]


def audit(node, recent=None):
    """With `recent`, only so many of the blobs, budgets, approvals and keys are tried again."""
    for check in CHECKS:
        check(node, recent)
