"""Runs a node under shim.c, and reads its log."""

import subprocess
from collections import namedtuple
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path

from disk import Disk

Call = namedtuple("Call", "name path armed struck result inode at data")
Fault = namedtuple("Fault", "kind match nth")


@cache
def library(base):
    source, built = Path(__file__).with_name("shim.c"), base / "shim.so"
    subprocess.check_call(["cc", "-shared", "-fPIC", "-o", built, source, "-ldl", "-lpthread"])
    return built


class Shim:
    """What the node's folder has when this is made counts as synced."""

    def __init__(self, node, library, fault=None):
        self.node, self.disk = node, Disk(node.root)
        self.log, self.flag = node.folder / "calls", node.folder / "armed"
        self.log.write_bytes(b"")
        node.env = {
            "LD_PRELOAD": library,
            "SHIM_ROOT": node.root,
            "SHIM_LOG": self.log,
            "SHIM_ARMED": self.flag,
        }
        if fault:
            node.env |= {"SHIM_FAULT": fault.kind, "SHIM_MATCH": fault.match}
            node.env |= {"SHIM_NTH": str(fault.nth)}

    @contextmanager
    def armed(self):
        self.flag.touch()
        try:
            yield
        finally:
            self.flag.unlink()

    def calls(self):
        """A last one that a kill cut short is left out."""
        log = BytesIO(self.log.read_bytes())
        while (head := log.readline()).endswith(b"\n"):
            name, path, *numbers, size = head.decode().split("\t")
            if len(data := log.read(int(size))) == int(size):
                yield Call(name, path, *map(int, numbers), data)

    def has_struck(self):
        return any(call.struck for call in self.calls())

    def cut_power(self, rng=None, calls=None):
        """Drops all that was not synced, or with `rng` a part of it. Ends the use of the shim."""
        self.node.kill()
        self.node.env = {}
        for call in self.calls() if calls is None else calls:
            self.disk.apply(call)
        return self.disk.cut_power(rng)
