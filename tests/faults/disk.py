"""A disk that keeps only what POSIX promises, built from the shim's log."""

import os
import shutil
from collections import Counter

SECTOR, PAGE = 512, 4096


def resize(content, size):
    content[size:] = bytes(max(0, size - len(content)))


class File:
    def __init__(self, content=b""):
        self.synced, self.cached = bytearray(content), bytearray(content)
        self.dirty = set()
        self.shortest = len(content)

    def write(self, at, data):
        resize(self.cached, max(at, len(self.cached)))
        self.cached[at : at + len(data)] = data
        self.dirty.update(range(at // PAGE, (at + len(data) - 1) // PAGE + 1))

    def truncate(self, size):
        resize(self.cached, size)
        self.shortest = min(self.shortest, size)

    def sync(self, call):
        # Linux marks the pages clean even if the sync fails, so the next one passes them over.
        pages, self.dirty = self.dirty, set()
        if call.result == 0:
            resize(self.synced, self.shortest)
            resize(self.synced, len(self.cached))
            self.shortest = len(self.cached)
            for at in (page * PAGE for page in pages):
                self.synced[at : at + PAGE] = self.cached[at : at + PAGE]

    def leave(self, path, rng, losses):
        content = bytearray(self.synced)
        if rng:
            resize(content, len(rng.choice([self.synced, self.cached])))
            share, end = rng.choice([0, 0.5, 0.5, 0.9, 1]), min(len(content), len(self.cached))
            for page in sorted(self.dirty):
                for at in range(page * PAGE, min(end, (page + 1) * PAGE), SECTOR):
                    if rng.random() < share:
                        sector = slice(at, min(end, at + SECTOR))
                        content[sector] = self.cached[sector]
        if content != self.cached and "index" not in path.parts[-3:]:
            losses["files dropped" if content == self.synced else "files torn"] += 1
        path.touch(0o600)
        path.write_bytes(content)


class Folder:
    def __init__(self, entries=()):
        self.synced, self.cached = dict(entries), dict(entries)
        self.changes = []

    def change(self, entries):
        """These reach the disk together or not at all. `None` removes a name."""
        self.changes.append(entries)
        self.cached |= entries

    def leave(self, path, rng, losses):
        entries = dict(self.synced)
        for change in self.changes:
            if rng and rng.random() < 0.5:
                entries |= change
            elif "index" not in path.parts[-2:]:
                losses["entries dropped"] += 1
        path.mkdir(0o700)
        for name, entry in sorted(entries.items()):
            if entry:
                entry.leave(path / name, rng, losses)


class Disk:
    def __init__(self, root):
        self.root, self.inodes = root, {}
        self.top = self.load(root)

    def load(self, path):
        if path.is_dir():
            entry = Folder({it.name: self.load(it) for it in path.iterdir()})
        else:
            entry = File(b"" if path.name == "reserve" else path.read_bytes())
        self.inodes[path.stat().st_ino] = entry
        return entry

    def change(self, path, entry, removed=None):
        *parents, name = path.split("/")[1:]
        folder = self.top
        for parent in parents:
            folder = folder.cached[parent]
        folder.change({name: entry} | ({removed: None} if removed else {}))

    def apply(self, call):
        entry = self.inodes.get(call.inode)
        match call.name:
            case "sync" if isinstance(entry, File):
                entry.sync(call)
            case _ if call.result < 0:
                pass
            case "sync":
                listed = map(str.split, call.data.decode().splitlines())
                entry.cached = {name: self.inodes[int(inode)] for name, inode in listed}
                entry.synced, entry.changes = dict(entry.cached), []
            case "create" | "mkdir":
                self.inodes[call.inode] = File() if call.name == "create" else Folder()
                self.change(call.path, self.inodes[call.inode])
            case "rename":
                self.change(call.path, entry, removed=os.path.basename(call.data.decode()))
            case "remove":
                self.change(call.path, None)
            case "write" | "fill":
                entry.write(call.at, call.data or bytes(call.result))
            case "truncate":
                entry.truncate(call.at)

    def cut_power(self, rng):
        """Replaces the real folder with what is left, and counts the losses outside the index."""
        losses = Counter()
        shutil.rmtree(self.root)
        self.top.leave(self.root, rng, losses)
        return losses
