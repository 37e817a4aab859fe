"""A gateway that may be killed or fail to start, with its stand-in upstream."""

import copy
import http.client
import json
import os
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from workload import BUDGET, History, Refused

TOKEN = "billing-token-0123456789"
CONFIG = """
listen = "127.0.0.1:0"
admin_listen = "127.0.0.1:0"
data_dir = "{data}"
agents.billing.token_env = "TOKEN"
memory.profile.tier = "persistent"
memory.files.tier = "blob"
approvals.hold = "0s"
http.client_timeout = "10m"
trace.timeout = "60s"
trace.segment_size = "{segment_size}"
{settings}
limits = [{{ id = "budget", actions = ["pay.spend"], by = ["session"], cost = {budget}, per = "1d" }}]

[upstreams.pay]
url = "http://127.0.0.1:{port}"
tools.spend = {{ route = "POST /spend", cost = 1 }}
tools.large = {{ route = "POST /large" }}
tools.once = {{ route = "POST /once", once = {{ arguments = ["/id"] }} }}
tools.lookup = {{ route = "POST /lookup" }}
"""
POLICIES = """
permit (principal, action, resource);
@approval forbid (principal, action == Action::"pay.large", resource);
@sanitize forbid (principal, action == Action::"receive", resource == Upstream::"pay");
"""


def eventually(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.003)
    return found


class NotStarted(Exception):
    pass


class Echo(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        size = int(self.headers["content-length"] or 0)
        if size and len(body := self.rfile.read(size)) == size:
            self.server.forwarded.append(json.loads(body) | {"path": self.path})
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", size)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """A gateway that is killed resets its connections."""


class Node:
    """With `like`, it starts as a copy of that stopped node."""

    def __init__(self, folder, like=None, segment_size="8KiB"):
        self.folder, self.segment_size = folder.resolve(), segment_size
        self.root = self.folder / "disk"
        self.data, self.log = self.root / "data", self.folder / "log"
        self.history = copy.deepcopy(like.history) if like else History()
        self.admin_token = like and like.admin_token
        self.process, self.env, self.connections = None, {}, {}
        self.root.mkdir(parents=True)
        (self.folder / "policies").mkdir()
        (self.folder / "policies/main.cedar").write_text(POLICIES)
        if like:
            shutil.copytree(like.data, self.data, ignore=shutil.ignore_patterns("reserve"))

    def __enter__(self):
        self.upstream = Upstream(("127.0.0.1", 0), Echo)
        self.upstream.forwarded = self.history.forwarded
        threading.Thread(target=self.upstream.serve_forever, args=[0.02], daemon=True).start()
        self.configure()
        return self

    def __exit__(self, *_):
        self.kill()
        self.hang_up()
        self.upstream.shutdown()
        self.upstream.server_close()

    def configure(self, settings=""):
        port = self.upstream.server_port
        text = CONFIG.format(**vars(self), settings=settings, budget=BUDGET, port=port)
        (self.folder / "aegis.toml").write_text(text)

    def spawn(self):
        self.hang_up()
        with self.log.open("w") as log:
            command, env = [os.environ["AEGIS"], "serve"], {"TOKEN": TOKEN, **self.env}
            self.process = subprocess.Popen(command, cwd=self.folder, env=env, stderr=log)

    def start(self):
        def listening():
            if not self.is_running():
                raise NotStarted(f"exit {self.process.returncode}: {self.complaint()}")
            lines = self.log.read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines if '"listening"' in line]

        self.spawn()
        [self.addresses] = eventually(listening)
        self.admin_token = self.admin_token or (self.data / "admin.token").read_text().strip()

    def complaint(self):
        """What it printed beside its log."""
        lines = self.log.read_text().splitlines()
        return " ".join(line.strip() for line in lines if not line.startswith("{"))

    def is_running(self):
        return self.process is not None and self.process.poll() is None

    def stop(self):
        self.hang_up()
        self.process.terminate()
        return self.process.wait(timeout=120)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def hang_up(self):
        while self.connections:
            self.connections.popitem()[1].close()

    def send(self, method, path, body=None, headers=None, admin=False, expect=(200,)):
        """Gives the status and the reply, parsed if it is JSON. A request is never sent twice."""
        key = threading.get_ident(), admin
        address = self.addresses["admin_listen" if admin else "listen"]
        connection = self.connections.pop(key, None) or http.client.HTTPConnection(
            address, None, 120
        )
        headers = {
            "authorization": f"Bearer {self.admin_token if admin else TOKEN}",
            "content-type": "application/json",
            **(headers or {}),
        }
        try:
            connection.request(method, path, body if body is None else json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        except (ConnectionError, http.client.HTTPException) as error:
            connection.close()
            raise Refused(f"{method} {path}", None, repr(error)) from error
        self.connections[key] = connection
        if reply.status not in expect:
            raise Refused(f"{method} {path}", reply.status, text)
        return reply.status, json.loads(text) if text.startswith(("{", "[")) else text

    def cli(self, *arguments):
        command = [os.environ["AEGIS"], *arguments]
        done = subprocess.run(
            command, check=False, cwd=self.folder, capture_output=True, text=True, timeout=120
        )
        if done.returncode:
            raise Refused(" ".join(map(str, arguments)), done.returncode, done.stderr)
        return done.stdout
