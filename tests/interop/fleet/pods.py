"""Gateways and hubs that share a database and a bucket, and the tool behind them."""

import http.client
import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

from conftest import Gateway, Payments, eventually

from .servers import Minio

AGENTS = ("billing", "support", "scout")
MASTER = "a-master-key-of-more-than-32-characters"
# For every timeout that a test is not about.
LONG = "40s"
POLICIES = """
permit (principal, action in Action::"call", resource);
permit (principal, action in [Action::"read", Action::"write", Action::"delete"], resource);
permit (principal, action == Action::"reveal", resource == Upstream::"mail");
@sanitize forbid (principal, action == Action::"receive", resource == Upstream::"crm");
@id("large") @approval forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount > 500 };
@id("tainted") forbid (principal, action == Action::"pay.payout", resource)
when { context.labels.contains("untrusted") };
"""


def config(tool):
    """All that is not about a fleet."""
    upstream = {"url": tool.url, "connect_timeout": LONG}
    names = ("refund", "payout", "search", "charge", "order", "slow")
    tools = {name: {"route": f"POST /{name}"} for name in names}
    tools["refund"]["input"] = {"amount": "integer"}
    tools["charge"]["cost"] = {"arguments": {"/amount": 1}}
    tools["order"]["once"] = {"header": "Idempotency-Key"}
    agents = {name: {"token_env": name.upper()} for name in AGENTS}
    agents["scout"]["mode"] = "shadow"
    return {
        "listen": "127.0.0.1:0",
        "admin_listen": "127.0.0.1:0",
        "agents": agents,
        "upstreams": {
            "pay": upstream | {"tools": tools},
            "web": upstream | {"labels": ["untrusted"]},
            "crm": upstream,
            "mail": upstream,
        },
        "memory": {
            "profile": {},
            "events": {"tier": "log"},
            "notes": {"tier": "vector", "dimensions": 3},
            "files": {"tier": "blob"},
            "pad": {"tier": "scratch"},
        },
        "limits": [
            {"id": "searches", "actions": ["pay.search"], "calls": 50, "per": "1d"},
            {"id": "charges", "actions": ["pay.charge"], "cost": 100, "per": "1d"},
            {"id": "slow", "actions": ["pay.slow"], "concurrent": 2},
        ],
        "approvals": {"hold": "0s"},
        "incidents": {"capture": True},
        "trace": {"timeout": LONG},
    }


def merged(base, changes):
    """`None` takes a key out."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    both = base | {key: merged(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in both.items() if value is not None}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {toml(each)}' for key, each in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


def together(work, items, at_once=None):
    items = list(items)
    with ThreadPoolExecutor(at_once or len(items)) as pool:
        return list(pool.map(work, items))


class Tool(Payments):
    """Answers with what it was sent, and on /slow only once its server's gate is open."""

    def do_POST(self):
        body = self.body().decode()
        self.server.seen.append((self.path, body))
        if self.path == "/slow":
            self.server.gate.wait()
        self.answer(200, body)


@dataclass
class Reply:
    status: int
    body: bytes
    headers: http.client.HTTPMessage

    def __getitem__(self, field):
        return json.loads(self.body)[field]

    def __repr__(self):
        return f"{self.status} {self.body[:1000]}"

    def ok(self):
        assert self.status == 200, self
        return self


class Pod(Gateway):
    def __init__(self, folder, settings, env, role):
        super().__init__(folder)
        self.settings, self.env, self.role = settings, env, role
        self.data = folder / "data"
        (folder / "policies").mkdir(parents=True)
        (folder / "policies/main.cedar").write_text(POLICIES)
        self.change()

    def change(self, **changes):
        self.settings = merged(self.settings, changes)
        lines = [f"{key} = {toml(value)}\n" for key, value in self.settings.items()]
        (self.folder / "aegis.toml").write_text("".join(lines))
        return self

    def launch(self):
        """Gives whether it has come to listen."""
        with (self.folder / "log").open("w") as log:
            command = [os.environ["AEGIS"], self.role]
            self.process = subprocess.Popen(command, cwd=self.folder, env=self.env, stderr=log)
        eventually(lambda: self.process.poll() is not None or self.logged("listening"))
        for line in self.logged("listening"):
            self.address, self.admin = line.get("listen"), line["admin_listen"]
            return True
        return False

    def start(self):
        assert self.launch(), self.log()
        self.key = self.cli("trace", "key").strip()
        self.origin = self.key.partition("+")[0]
        return self

    def refusal(self):
        """Why it does not start."""
        assert not self.launch() and self.process.returncode == 1, self.log()
        self.process = None
        return self.log()

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def lose_disk(self):
        self.kill()
        shutil.rmtree(self.data)
        return self

    def log(self):
        return (self.folder / "log").read_text()

    def logged(self, message):
        lines = [json.loads(line) for line in self.log().split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line.get("message") == message]

    def run(self, *arguments):
        command = [os.environ["AEGIS"], *map(str, arguments)]
        where = {"cwd": self.folder, "env": self.env}
        return subprocess.run(command, **where, capture_output=True, text=True, check=False)

    def cli(self, *arguments):
        done = self.run(*arguments)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def ask(self, *arguments):
        [answer] = self.rows(*arguments)
        return answer

    def request(self, method, path, body=None, agent="billing", session=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers.setdefault("authorization", f"Bearer {self.env[agent.upper()]}")
        if session:
            headers["aegis-session"] = session
        if isinstance(body, dict):
            body, headers["content-type"] = json.dumps(body), "application/json"
        with closing(http.client.HTTPConnection(self.address, timeout=120)) as connection:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return Reply(reply.status, reply.read(), reply.headers)

    def call(self, path, body=None, **who):
        return self.request("POST", f"/{path}", {} if body is None else body, **who)

    def put(self, item, value, **who):
        return self.request("PUT", f"/v1/memory/{item}", {"value": value}, **who)

    def get(self, item, **who):
        return self.request("GET", f"/v1/memory/{item}", **who)

    def is_up(self, service):
        return self.metric("aegis_service_up", service=service) == 1

    def size(self):
        return int(self.cli("trace", "checkpoint").splitlines()[1])

    def member(self, pod):
        """That gateway's log, as this hub sees it."""
        headers = {"authorization": f"Bearer {(self.data / 'admin.token').read_text().strip()}"}
        status, reply = self.send("GET", "/v1/fleet?all=true", None, self.admin, headers)
        assert status == 200, reply
        [member] = [each for each in json.loads(reply) if each["origin"] == pod.origin]
        return member

    def has_verified(self, pod):
        """Waits until this hub has all that the gateway has now, and gives how much that is."""
        size = pod.size()
        eventually(lambda: self.member(pod)["verified"] >= size)
        return size


class Fleet:
    """A new database and a new bucket, and the pods on them."""

    def __init__(self, folder, postgres, minio, tool):
        self.folder, self.postgres, self.minio, self.pods = folder, postgres, minio, []
        self.database, self.bucket = postgres.fresh(), minio.fresh()
        self.env = {"DATABASE": self.database, "MASTER": MASTER, **Minio.CREDENTIALS}
        self.env |= {name.upper(): f"{name}-token-0123456789" for name in AGENTS}
        self.settings = config(tool) | {
            "keys": {"master_key_env": "MASTER"},
            "postgres": {"url_env": "DATABASE", "timeout": LONG},
            "object_store": {
                "trace": f"s3://{self.bucket}/trace",
                "blobs": f"s3://{self.bucket}/blobs",
                "endpoint": minio.url,
                "ship_every": "200ms",
                "timeout": LONG,
            },
        }
        self.numbering = threading.Lock()

    def change(self, **changes):
        self.settings = merged(self.settings, changes)

    def use_redis(self, redis, timeout=LONG):
        self.env["REDIS"] = redis.url
        self.change(redis={"url_env": "REDIS", "timeout": timeout, "cache_ttl": "10m"})

    def use_vault(self, vault):
        """With a key of its own, and a token that may only encrypt and decrypt with it."""
        name = self.bucket
        vault.api(f"transit/keys/{name}")
        rules = {f"transit/{it}crypt/{name}": {"capabilities": ["update"]} for it in ("en", "de")}
        vault.api(f"sys/policies/acl/{name}", policy=json.dumps({"path": rules}))
        self.env["VAULT"] = vault.api("auth/token/create", policies=[name])["auth"]["client_token"]
        login = {"url": vault.url, "key": name, "token_env": "VAULT"}
        self.change(keys={"master_key_env": None, "vault": login})

    def pod(self, role="serve", env=None, **changes):
        """It is not started."""
        with self.numbering:
            folder = self.folder / f"{role}{len(self.pods)}"
            pod = Pod(folder, merged(self.settings, changes), self.env | (env or {}), role)
            self.pods.append(pod)
        return pod

    def start(self, *roles):
        """All at once, as a deployment does."""
        return together(Pod.start, [self.pod(role) for role in roles])

    def sql(self, statement):
        return self.postgres.sql(statement, self.database)

    def shipped(self, pod):
        return f"{self.bucket}/trace/{pod.origin}"

    def verify_offline(self, pod):
        """Checks a copy of its shipped log with only a public key, and gives its size."""
        folder, prefix = self.folder / "audit", f"{self.shipped(pod)}/"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        # The checkpoint first, so that all which it covers is there.
        (folder / "checkpoint").write_bytes(self.minio.get(f"{prefix}checkpoint"))
        for name in self.minio.below(f"{prefix}tile/"):
            file = folder / name.removeprefix(prefix)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.minio.get(name))
        assert "ok:" in self.auditor(pod.key, folder)
        return int((folder / "checkpoint").read_text().splitlines()[1])

    def auditor(self, key, *arguments):
        """`trace verify`, with no config, no secret and no server."""
        (self.folder / "public.key").write_text(key)
        command = [os.environ["AEGIS"], "trace", "verify", *arguments, "--key", "public.key"]
        return subprocess.check_output(command, cwd=self.folder, env={}, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self.pods:
            pod.kill()
        for log in sorted(self.folder.glob("*/log")):
            print(f"--- {log}\n{log.read_text()[-3000:]}")
            assert "panicked" not in log.read_text()
