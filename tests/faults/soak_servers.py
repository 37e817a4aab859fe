"""What stands behind the gateway: an upstream that is fast, one that counts, and one that hangs."""

import json
import selectors
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from soak_gateway import eventually

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log nginx.log;
events {{ worker_connections 8192; }}
http {{
  access_log off; keepalive_requests 100000000; default_type application/json;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
  uwsgi_temp_path .; scgi_temp_path .;
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{ return 200 '{{"id":"re_1","status":"succeeded"}}'; }}
    location /statement {{ root .; }}
  }}
}}
"""


@contextmanager
def repeating(pause, step):
    """Runs `step` on a thread until the block ends. What it raises is raised then."""
    ended = threading.Event()

    def repeat():
        step()
        while not ended.wait(pause):
            step()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            ended.set()
        running.result()


@contextmanager
def nginx(folder):
    """Gives its URL. `/statement` is a reply of 500 KB."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "statement").write_text(json.dumps("paid " * 100_000))
    (folder / "nginx.conf").write_text(NGINX.format(port=port))

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]) as process:
        try:
            eventually(listening)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


class Silent:
    """Accepts and reads, and never answers."""

    def __init__(self):
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.accepted = 0
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.listener, selectors.EVENT_READ)

    @contextmanager
    def serving(self):
        try:
            with repeating(0.005, self.step):
                yield self
        finally:
            for key in list(self.selector.get_map().values()):
                key.fileobj.close()
            self.selector.close()

    def step(self):
        while ready := self.selector.select(0):
            for key, _ in ready:
                if key.fileobj is self.listener:
                    self.selector.register(self.listener.accept()[0], selectors.EVENT_READ)
                    self.accepted += 1
                else:
                    self.read(key.fileobj)

    def read(self, connection):
        with suppress(ConnectionError):
            if connection.recv(1 << 20):
                return
        self.selector.unregister(connection)
        connection.close()


class Counting(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        path = self.path.split("?")[0]
        self.server.seen[path] += 1
        reply = json.dumps(self.server.replies.get((self.command, path))).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@contextmanager
def counting(replies):
    """`replies` are by method and path, and `seen` counts the requests for each path."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Counting) as server:
        server.seen, server.replies = Counter(), replies
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
