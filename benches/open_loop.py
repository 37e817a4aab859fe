"""An open-loop load: requests fall due at a fixed rate, whether or not earlier ones are answered.

Each latency runs from when the request was due, so a stall counts against every request that it
delays. wrk instead waits for the server, and leaves those out.
"""

import re
import select
import socket
import sys
import time
from collections import deque
from contextlib import ExitStack

from rig import CONNECTIONS, PATIENCE, TOKEN

LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


def offer(port: int, path: str, body: str, rate: float, seconds: float) -> list[float]:
    """Post at this rate, and give each latency in seconds. A reply other than 2xx is fatal."""
    request = (
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {TOKEN}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body.encode())}\r\n\r\n{body}"
    ).encode()
    with ExitStack() as stack:
        free = deque(
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            for _ in range(CONNECTIONS)
        )
        # For each connection in use: when its request was due, and the reply so far.
        busy: dict[socket.socket, tuple[float, bytes]] = {}
        latencies: list[float] = []
        total, sent = round(rate * seconds), 0
        start = time.perf_counter() + 0.05
        while len(latencies) < total:
            wait: float = PATIENCE
            if free and sent < total:
                due = start + sent / rate
                wait = due - time.perf_counter()
                if wait <= 0:
                    connection = free.popleft()
                    connection.sendall(request)
                    busy[connection] = (due, b"")
                    sent += 1
                    continue
            # Python rounds the timeouts of poll and epoll up to a millisecond, but not select's.
            readable = select.select(busy, (), (), wait)[0]
            if not readable and wait == PATIENCE:
                sys.exit(f"{len(busy)} requests got no reply")
            for connection in readable:
                due, reply = busy.pop(connection)
                reply += connection.recv(65536) or sys.exit("the server closed a connection")
                if complete(reply):
                    latencies.append(time.perf_counter() - due)
                    free.append(connection)
                else:
                    busy[connection] = (due, reply)
    return latencies


def complete(reply: bytes) -> bool:
    head, separator, body = reply.partition(b"\r\n\r\n")
    if not separator:
        return False
    if not head.startswith(b"HTTP/1.1 2"):
        sys.exit(f"a request failed:\n{reply.decode()}")
    length = LENGTH.search(head)
    return len(body) >= int(length[1]) if length else body.endswith(b"0\r\n\r\n")
