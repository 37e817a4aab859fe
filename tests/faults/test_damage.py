"""One changed byte in any file of the data folder is detected, or harmless."""

import re
import shutil
from collections import namedtuple
from functools import partial

import pytest
from audit import READS
from node import Node, NotStarted
from rounds import run_rounds
from stages import PRUNING
from workload import Client, Refused

Flip = namedtuple("Flip", "file at mask")
# A start fills this copy from the folder's own ledger, which shows what a restore would read.
LEDGER = 'incidents.ledger_file = "ledger"'


def build(folder, rng, ending):
    """A node with every sort of file. Some of what it has spent is in pruned records."""
    with Node(folder) as node:
        client = Client(node, rng)
        node.configure(PRUNING)
        node.start()
        client.do_everything()
        node.send("PUT", "/v1/memory/profile/erased", {"value": "gone"})
        node.cli("erase", "--key", "erased", "--apply")
        node.history.values["erased"] = {None}
        client.compact()
        client.rotate()
        assert node.stop() == 0
        node.configure()
        node.start()
        client = Client(node, rng, "b")
        client.do_everything()
        client.get_approval()
        client.transact()
        if ending == "stopped":
            assert node.stop() == 0
    if ending == "killed":
        # Nothing in it may cover for the files that are the truth.
        shutil.rmtree(node.data / "index")
    return node


def export(node):
    node.cli("trace", "export", "export")
    files = (it for it in (node.folder / "export").rglob("*") if it.is_file())
    return {it.relative_to(node.folder): it.read_bytes() for it in files}


def history(key, node):
    return node.send("GET", f"/v1/history/profile/{key}", expect=(200, 404))[1].get("items")


# A byte in the padding passes for an unfinished write, which `trace verify` adds a note about.
UNFINISHED = re.compile(r"; \d+ bytes? of an unfinished write.*")
STOPPED_VIEWS = {
    "trace verify": lambda node: UNFINISHED.sub("", node.cli("trace", "verify")),
    "trace export": export,
}


def running_views(node):
    return {
        "the listing": lambda node: node.send("GET", "/v1/memory/profile")[1],
        "the approvals": lambda node: node.send("GET", "/v1/approvals", admin=True)[1],
        "the ledger of erasures": lambda node: (node.folder / "ledger").read_text(),
    } | {f"the history of {key}": partial(history, key) for key in node.history.values}


def observe(node, with_trace=True):
    """What each view shows, and what was refused. A wrong answer to the audit's reads raises."""
    shown, refused = {}, []

    def look(name, view):
        try:
            shown[name] = view(node)
        except Refused as refusal:
            # A command's failed check, a changed admin token, a store that cannot be read, or a
            # blob that is cut off.
            assert refusal.status in (1, 401, 500, 503, None), refusal
            refused.append("trace refused" if refusal.status == 1 else "read refused")

    node.configure(LEDGER)
    for name, view in STOPPED_VIEWS.items() if with_trace else []:
        look(name, view)
    try:
        node.start()
    except NotStarted as error:
        assert node.process.returncode == 1 and "panicked" not in str(error), error
        assert node.complaint(), "the start was refused without a word"
        return shown, ["start refused"]
    for name, view in running_views(node).items():
        look(name, view)
    for check in READS:
        look(check.__name__, check)
    assert node.is_running(), node.complaint()
    return shown, refused


def flips(data, rng, quick):
    """Each file's first and last byte, some between, and two in any padding."""
    chosen = []
    for path in sorted(it for it in data.rglob("*") if it.is_file()):
        content = path.read_bytes()
        used = len(content.rstrip(b"\0"))
        places = (
            {0, used - 1, *rng.choices(range(used), k=min(4 + used // 400, 40))} if used else set()
        )
        if used < len(content):
            places |= {used, rng.randrange(used, len(content))}
        for at in sorted(places):
            mask = rng.choice([1 << rng.randrange(8), rng.randrange(1, 256), content[at] or 1])
            chosen.append(Flip(str(path.relative_to(data)), at, mask))
    if not quick:
        return chosen
    parts = ["trace/0", "journal/0", "keys/", "blobs/", "index/store/db"]
    groups = [[it for it in chosen if it.file.startswith(part)] for part in parts]
    return [rng.choice(group) for group in groups if group]


def damage(original, right, flip, folder, _):
    with Node(folder, original) as node:
        content = bytearray((original.data / flip.file).read_bytes())
        content[flip.at] ^= flip.mask
        (node.data / flip.file).write_bytes(content)
        shown, refused = observe(node, with_trace=flip.file.startswith(("trace", "keys", "node")))
    wrong = [name for name in shown if shown[name] != right[name]]
    assert not wrong, f"silently wrong: {', '.join(wrong)}"
    return {"flips": 1, refused[0] if refused else "harmless": 1}


@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_a_changed_byte_is_detected_or_harmless(ending, quick, rng, tmp_path):
    original = build(tmp_path / "original", rng, ending)
    for name in ["trace/edge", "trace/counters", "journal/first", "erasures", "keys/data-2.key"]:
        assert (original.data / name).exists()
    with Node(tmp_path / "undamaged", original) as node:
        right, refused = observe(node)
    assert not refused
    cases = flips(original.data, rng, quick)
    figures = run_rounds(partial(damage, original, right), cases, tmp_path, rng)
    assert figures["flips"] > figures["harmless"]
