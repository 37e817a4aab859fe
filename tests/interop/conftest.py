"""The real gateway and a stand-in payment API, both on loopback."""

import http.client
import json
import os
import secrets
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from prometheus_client.openmetrics.parser import text_string_to_metric_families

TOKEN = "billing-token-0123456789"
PERMIT = "permit (principal, action, resource);"
ISSUER = "https://kubernetes.default.svc.cluster.local"
CONFIG = """
listen = "127.0.0.1:0"
admin_listen = "127.0.0.1:0"
agents.billing.token_env = "TOKEN"
memory.profile.tier = "persistent"
"""


def eventually(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return found


class Gateway:
    def __init__(self, folder):
        self.folder = folder
        self.process = None

    def configure(self, settings, policies):
        (self.folder / "aegis.toml").write_text(CONFIG + settings)
        (self.folder / "policies").mkdir(exist_ok=True)
        (self.folder / "policies/main.cedar").write_text(policies)

    def start(self, settings, policies, wrapper=(), **env):
        self.configure(settings, policies)
        log = self.folder / "log"
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                [*wrapper, os.environ["AEGIS"], "serve"],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "TOKEN": TOKEN, **env},
                stderr=stderr,
            )

        def listening():
            assert self.process.poll() is None, log.read_text()
            lines = log.read_text().splitlines()
            return [json.loads(line) for line in lines if '"listening"' in line]

        line = eventually(listening)[0]
        self.address, self.admin = line["listen"], line["admin_listen"]

    def stop(self):
        if self.process:
            self.process.terminate()
            assert self.process.wait(timeout=60) == 0
            self.process = None

    def send(self, method, path, body=None, address=None, headers=None):
        connection = http.client.HTTPConnection(address or self.address, timeout=60)
        body = body if body is None or isinstance(body, str) else json.dumps(body)
        connection.request(method, path, body, headers or {"x-api-key": TOKEN})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()

    def write_as(self, token):
        headers = {"authorization": f"Bearer {token}"}
        return self.send("PUT", "/v1/memory/profile/k", {"value": 1}, headers=headers)

    def probe(self, path):
        return self.send("GET", path, address=self.admin)

    def cli(self, *arguments):
        command = [os.environ["AEGIS"], *map(str, arguments)]
        return subprocess.check_output(command, cwd=self.folder, text=True)

    def rows(self, *arguments):
        return [json.loads(line) for line in self.cli(*arguments, "--json").splitlines()]

    def records(self):
        return self.rows("trace", "list")

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, as Prometheus's parser reads them."""
        families = text_string_to_metric_families(self.probe("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


class Payments(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_POST(self):
        self.server.seen.append((self.path, self.headers, self.body().decode()))
        events = "".join(
            f"event: {event.get('type', 'message')}\ndata: {json.dumps(event)}\n\n"
            for event in self.server.events
        )
        if events:
            self.answer(200, events, "text/event-stream")
        else:
            self.answer(200, json.dumps(self.server.reply))

    def body(self):
        return self.rfile.read(int(self.headers.get("content-length", 0)))

    def answer(self, status, text, media="application/json"):
        reply = text.encode()
        self.send_response(status)
        self.send_header("content-type", media)
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(tmp_path):
    gateway = Gateway(tmp_path)
    yield gateway
    gateway.stop()


@contextmanager
def stand_in(handler=Payments, reply=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.seen, server.events, server.reply = [], [], reply
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def payments():
    with stand_in(reply={"id": "re_1", "object": "refund", "status": "succeeded"}) as server:
        yield server


@pytest.fixture(scope="session")
def peers():
    return Path(os.environ["PEERS"])


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


@contextmanager
def python_server(*command):
    """Run a Python server that takes its port last, and give its MCP endpoint."""
    [port] = free_ports(1)

    def listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *command, str(port)], **quiet) as process:
        try:
            eventually(listening)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()


class Cluster:
    def __init__(self, folder, port):
        self.port, self.ca_file = port, folder / "apiserver.crt"
        self.admin_token = secrets.token_hex()

    def send(self, method, path, body=None):
        trust = ssl.create_default_context(cafile=self.ca_file)
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=trust)
        headers = {
            "authorization": f"Bearer {self.admin_token}",
            "content-type": "application/json",
        }
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def create(self, path, body):
        status, reply = self.send("POST", f"/api/v1/{path}", body)
        assert status == 201, reply
        return json.loads(reply)

    def token(self, account, *audiences):
        path = f"namespaces/shop/serviceaccounts/{account}/token"
        return self.create(path, {"spec": {"audiences": audiences}})["status"]["token"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A real kube-apiserver with etcd, and no nodes."""
    folder = tmp_path_factory.mktemp("cluster")
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    cluster = Cluster(folder, port)
    (folder / "users.csv").write_text(f"{cluster.admin_token},admin,1,system:masters\n")
    (folder / "accounts.key").write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    flags = {
        "etcd": [
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            "--cert-dir=.",
            "--token-auth-file=users.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={ISSUER}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        ],
    }
    log, processes = folder / "log", []

    def ready():
        assert all(process.poll() is None for process in processes), log.read_text()
        try:
            return cluster.send("GET", "/readyz")[0] == 200
        except OSError:
            return False

    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        for program, arguments in flags.items():
            command = [Path(os.environ["KUBERNETES"]) / program, *arguments]
            process = subprocess.Popen(command, cwd=folder, env={}, stdout=output, stderr=output)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        eventually(ready)
        cluster.create("namespaces", {"metadata": {"name": "shop"}})
        for account in ("billing", "reports"):
            cluster.create("namespaces/shop/serviceaccounts", {"metadata": {"name": account}})
        yield cluster
