"""The load: a flood that does not wait for replies, and clients that are slow or give up."""

import json
import re
import socket
import struct
import subprocess
import time
from collections import Counter, deque
from contextlib import suppress

from soak_gateway import TOKEN

REFUND = {"amount": 42, "to": "cus_7", "note": "The parcel arrived with a cracked lid. " * 25}
STATUS = re.compile(rb"HTTP/1\.1 (\d{3})")
WRK = """
wrk.method = "POST"
wrk.headers["Content-Type"] = "application/json"
wrk.headers["Authorization"] = "Bearer {token}"
wrk.body = [[{body}]]
function done(summary)
  io.write("served ", (summary.requests - summary.errors.status) / summary.duration * 1e6)
end
"""


def head(line, length=0, more=""):
    return (
        f"{line} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n{more}\r\n"
    ).encode()


def post(path, value, more=""):
    body = json.dumps(value).encode()
    return head(f"POST {path}", len(body), more) + body


def traced(rng):
    """An id that a call's record will have, and the `traceparent` that gives it."""
    trace_id = rng.randbytes(16).hex()
    return trace_id, f"00-{trace_id}-00f067aa0ba902b7-01"


def connect(address, narrow=False):
    """The socket does not block, and closing it resets it, so that its port is free at once."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if narrow:
        # On loopback the kernel would otherwise take megabytes of a reply off the gateway's hands.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
    connection.connect(address)
    connection.setblocking(False)
    return connection


def top_rate(gateway, connections, seconds):
    """The calls a second that are served to clients which wait for each reply."""
    script = gateway.folder / "refund.lua"
    script.write_text(WRK.format(token=TOKEN, body=json.dumps(REFUND)))
    url = "http://{}:{}/pay/refunds".format(*gateway.address)
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "-s", script, url]
    return float(subprocess.check_output(command, text=True).split("served ")[1])


class Line:
    """One connection of the flood. Its calls share a trace id."""

    BURST = 8

    def __init__(self, address, rng):
        self.socket = connect(address)
        self.trace_id, parent = traced(rng)
        self.burst = post("/pay/refunds", REFUND, f"traceparent: {parent}\r\n") * self.BURST
        self.patience = rng.randint(2, 5) * self.BURST
        self.waiting, self.tail = 0, b""

    def replies(self):
        """The statuses that have come since the last look."""
        data = self.tail
        with suppress(BlockingIOError, ConnectionError):
            data += self.socket.recv(1 << 16)
        # One byte too short to hold a match, so none is found twice.
        self.tail = data[-len("HTTP/1.1 20") :]
        statuses = STATUS.findall(data)
        self.waiting -= len(statuses)
        return statuses

    def offer(self):
        """Whether a whole burst was written."""
        self.waiting += self.BURST
        with suppress(BlockingIOError, ConnectionError):
            return self.socket.send(self.burst) == len(self.burst)
        return False


class Flood:
    """Writes `rate` calls a second, pipelined, to its connections in turn, whatever has been
    answered. One that has too many calls waiting is reset, and a new one takes its place."""

    def __init__(self, address, connections, rate, rng):
        self.address, self.rate, self.rng = address, rate, rng
        self.lines = deque(Line(address, rng) for _ in range(connections))
        self.offered, self.resets, self.owed, self.looked = 0, 0, 0, time.monotonic()
        self.statuses = Counter({b"200": 0})
        self.served_by_trace_id = Counter()

    @property
    def served(self):
        return self.statuses[b"200"]

    def step(self):
        now = time.monotonic()
        # After a stall it makes up for a second at most.
        self.owed = min(self.owed + (now - self.looked) * self.rate, self.rate + Line.BURST)
        self.looked = now
        while self.owed >= Line.BURST:
            self.owed -= Line.BURST
            self.lines.rotate()
            line = self.lines[0]
            self.collect(line)
            if line.waiting < line.patience and line.offer():
                self.offered += Line.BURST
                continue
            line.socket.close()
            self.resets += 1
            self.lines[0] = Line(self.address, self.rng)
            self.offered += Line.BURST * self.lines[0].offer()

    def collect(self, line):
        statuses = line.replies()
        self.statuses.update(statuses)
        self.served_by_trace_id[line.trace_id] += statuses.count(b"200")

    def close(self):
        for line in self.lines:
            self.collect(line)
            line.socket.close()


class Crowd:
    """Clients that arrive at a steady rate, send `opening`, and never read. They then send `drip`
    twice a second until the gateway hangs up, or else leave after `patience()` seconds."""

    def __init__(self, address, rate, opening, drip=b"", patience=lambda: float("inf")):
        self.address, self.rate, self.opening = address, rate, opening
        self.drip, self.patience = drip, patience
        self.began = self.dripped = time.monotonic()
        self.leaving, self.arrived, self.cut_off = {}, 0, 0

    def step(self):
        now = time.monotonic()
        while self.arrived <= (now - self.began) * self.rate:
            client = connect(self.address, narrow=True)
            self.arrived += 1
            self.leaving[client] = now + self.patience()
            self.send(client, self.opening)
        if now - self.dripped >= 0.5:
            self.dripped = now
            for client, leaves in list(self.leaving.items()):
                if leaves < now:
                    self.remove(client)
                elif self.drip:
                    self.send(client, self.drip)

    def send(self, client, data):
        try:
            client.sendall(data)
        except ConnectionError:
            self.cut_off += 1
            self.remove(client)

    def remove(self, client):
        del self.leaving[client]
        client.close()

    def close(self):
        for client in list(self.leaving):
            self.remove(client)
