"""What agents do, and a history of what they were told."""

import secrets
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random

BUDGET = 3
CLIENTS = 4


class Refused(Exception):
    """A request or a command did not succeed. The status is None if no whole answer came."""

    def __init__(self, what, status, text):
        super().__init__(f"{what}: {status} {text[:300]}")
        self.status, self.text = status, text


class History:
    def __init__(self):
        self.forwarded = []  # As the upstream got them.
        self.written = []  # The ids of acknowledged writes.
        self.values = {}  # For each key, what it may hold. None is absence.
        self.blobs = {}
        self.handles = {}
        self.sessions = []  # Each has a budget.
        self.approvals = {}  # The call's id, and "asked", "granted" or "tried".
        self.once = []
        self.verifier = None  # The key that a rotation promised.

    def figures(self):
        paths = Counter(call["path"] for call in self.forwarded)
        return Counter(
            {
                "calls forwarded": len(self.forwarded),
                "writes acknowledged": len(self.written),
                "budget spent": paths["/spend"],
                "approvals used": paths["/large"],
                "idempotency keys": paths["/once"],
                "handles": len(self.handles),
            }
        )


def new_id():
    """It is also the call's trace id, by which its record is found. DLP finds nothing in it."""
    return "".join(secrets.choice("abcdef") for _ in range(32))


def traced(id):
    return {"traceparent": f"00-{id}-00000000000000aa-01"}


def call(node, tool, id, expect=(200,), **fields):
    headers = traced(id) | ({"aegis-session": fields["session"]} if "session" in fields else {})
    return node.send("POST", f"/pay/{tool}", {"id": id, **fields}, headers, expect=expect)


def resume(node, approval, expect=(200,)):
    id, _ = node.history.approvals[approval]
    node.history.approvals[approval] = id, "tried"
    return node.send("POST", f"/v1/approvals/{approval}/resume", None, traced(id), expect=expect)


class Client:
    """One agent's requests, one after another, on keys of its own."""

    def __init__(self, node, rng, name="a"):
        self.node, self.history, self.rng, self.name = node, node.history, rng, name
        self.session = None

    def change(self, keys, value, method, path, body=None, expect=(200,)):
        values, id = self.history.values, new_id()
        before = {key: values.get(key, {None}) for key in keys}
        values.update({key: before[key] | {value} for key in keys})
        try:
            status, _ = self.node.send(method, path, body, traced(id), expect=expect)
        except Refused as refused:
            if '"executed":"no"' in refused.text:
                values.update(before)
            raise
        values.update({key: {value} for key in keys})
        if status == 200:
            self.history.written.append(id)

    def value(self):
        """Most span several sectors, and some several pages."""
        return new_id() + " so" * self.rng.choice([0, 100, 400, 1500])

    def put(self):
        key, value = f"{self.name}{self.rng.randrange(3)}", self.value()
        self.change([key], value, "PUT", f"/v1/memory/profile/{key}", {"value": value})

    def delete(self):
        key = f"{self.name}{self.rng.randrange(2)}"
        self.change([key], None, "DELETE", f"/v1/memory/profile/{key}", expect=(200, 404))

    def transact(self):
        keys, value = [f"{self.name}-left", f"{self.name}-right"], self.value()
        puts = [{"op": "put", "namespace": "profile", "key": key, "value": value} for key in keys]
        self.change(keys, value, "POST", "/v1/transaction", {"operations": puts})

    def upload(self):
        id, content = new_id(), [self.value()]
        _, reply = self.node.send("POST", "/v1/memory/files", content, traced(id))
        self.history.blobs[reply["key"]] = content
        self.history.written.append(id)

    def spend(self):
        if not self.session:
            self.session = new_id()
            self.history.sessions.append(self.session)
        if call(self.node, "spend", new_id(), (200, 429), session=self.session)[0] == 429:
            self.session = None

    def get_approval(self):
        id = new_id()
        approval = call(self.node, "large", id, (403,))[1]["approval_id"]
        self.history.approvals[approval] = id, "asked"
        self.node.send("POST", f"/v1/approvals/{approval}/approve", {}, admin=True)
        self.history.approvals[approval] = id, "granted"
        return approval

    def use_approval(self):
        resume(self.node, self.get_approval())

    def call_once(self):
        self.history.once.append(id := new_id())
        call(self.node, "once", id)

    def get_handle(self):
        id = new_id()
        address = f"{id[:12]}@example.com"
        handle = call(self.node, "lookup", id, to=address)[1]["to"]
        assert handle != address
        self.history.handles[handle] = address

    def compact(self):
        self.node.send("POST", "/v1/compact", {}, admin=True)

    def rotate(self, purposes=()):
        self.history.verifier = None
        _, keys = self.node.send("POST", "/v1/keys/rotate", {"keys": purposes}, admin=True)
        self.history.verifier = keys[0]["public"]

    def steps(self):
        writes = [self.put, self.delete, self.put, self.transact, self.upload]
        return [*writes, self.spend, self.use_approval, self.call_once, self.get_handle]

    def do_everything(self):
        for step in self.steps():
            step()


@contextmanager
def mixed_load(node, rng):
    """Clients work until the gateway dies, and it is killed at the end. Counts their steps."""
    done = threading.Semaphore(0)

    def work(client):
        steps = [*client.steps(), client.spend, client.spend, client.get_approval]
        weights = [10] * len(steps) + [1]
        try:
            for step in client.rng.choices([*steps, client.compact], weights, k=2000):
                step()
                done.release()
        except Refused as refused:
            if refused.status is not None:
                raise

    clients = [Client(node, Random(rng.random()), name) for name in "abcdefgh"[:CLIENTS]]
    with ThreadPoolExecutor(CLIENTS) as pool:
        running = [pool.submit(work, client) for client in clients]

        def wait(steps):
            while steps and not any(it.done() for it in running):
                steps -= done.acquire(timeout=0.01)

        try:
            yield wait
        finally:
            node.kill()
    for client in running:
        client.result()


def despite_refusals(steps):
    for step in steps:
        with suppress(Refused):
            step()
