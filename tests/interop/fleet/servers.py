"""The real servers of a fleet, on loopback, from the folder that FLEET names.

`with Postgres() as server:` starts one in a folder of its own and removes both afterwards. It keeps
its port and its data from one `start` to the next.
"""

import hashlib
import hmac
import http.client
import json
import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, Self
from urllib.parse import quote
from xml.etree import ElementTree

PATIENCE = 120
TAKEN: set[int] = set()


def program(name: str) -> Path:
    return Path(os.environ["FLEET"]).absolute() / name


def lasting_port() -> int:
    """Below the ports that the system gives out, so nothing takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(10000, 32000)
        if port not in TAKEN:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                TAKEN.add(port)
                return port


class Server:
    STOP = signal.SIGTERM

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=f"aegis-{type(self).__name__.lower()}-"))
        self.port = lasting_port()
        self.env = {"PATH": os.defpath, "HOME": str(self.folder)}
        self.user: dict[str, Any] = {}
        self.process: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str | Path]:
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.folder)

    def start(self) -> None:
        if self.process:
            return
        log = self.folder / "log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self.command(),
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **self.user,
            )
        deadline = time.monotonic() + PATIENCE
        while True:
            assert self.process.poll() is None and time.monotonic() < deadline, log.read_text()
            with suppress(OSError, http.client.HTTPException):
                if self.is_ready():
                    return
            time.sleep(0.03)

    def stop(self) -> None:
        """In good order."""
        self.end(self.STOP)

    def kill(self) -> None:
        """As a crash would."""
        self.end(signal.SIGKILL)

    def end(self, how: signal.Signals) -> None:
        if self.process:
            self.resume()
            self.process.send_signal(how)
            self.process.wait(PATIENCE)
            self.process = None

    def signal_all(self, how: signal.Signals) -> None:
        assert self.process
        self.process.send_signal(how)

    def pause(self) -> None:
        """It keeps its connections and answers nothing."""
        self.signal_all(signal.SIGSTOP)

    def resume(self) -> None:
        self.signal_all(signal.SIGCONT)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @contextmanager
    def down(self) -> Iterator[None]:
        self.kill()
        try:
            yield
        finally:
            self.start()

    def http(
        self, method: str, path: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with closing(connection):
            connection.request(method, path, body, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read()


class Postgres(Server):
    """Its superuser is `aegis`. Further settings are as in postgresql.conf."""

    STOP = signal.SIGINT
    PASSWORD = "postgres-password"

    def __init__(self, **settings: object) -> None:
        super().__init__()
        self.settings = {"max_connections": 300, "timezone": "GMT", **settings}
        self.programs = program("postgres").parent
        self.numbers = count(1)
        self.env["PGPASSWORD"] = self.PASSWORD
        if os.geteuid() == 0:
            self.leave_root()
        password = self.give("password", self.PASSWORD.encode())
        flags = ["-Ddata", "-Uaegis", "-Ascram-sha-256", "-EUTF8", "--no-locale", "--no-sync"]
        subprocess.run(
            [self.programs / "initdb", *flags, "--pwfile", password],
            cwd=self.folder,
            env=self.env,
            stdout=subprocess.DEVNULL,
            check=True,
            **self.user,
        )

    def leave_root(self) -> None:
        """PostgreSQL refuses to run as root. Where `nobody` cannot reach it, a copy is run."""
        nobody = pwd.getpwnam("nobody")
        self.user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
        if subprocess.call(["test", "-x", self.programs / "postgres"], **self.user):
            copy = self.folder / "installed"
            others = shutil.ignore_patterns("vault", "minio", "include", "*.a")
            shutil.copytree(self.programs.parent, copy, symlinks=True, ignore=others)
            subprocess.run(["chmod", "-R", "a+rX", copy], check=True)
            self.programs = copy / "bin"

    def give(self, name: str, content: bytes) -> Path:
        """A file that only the server can read, as a TLS key has to be."""
        file = self.folder / name
        file.write_bytes(content)
        file.chmod(0o600)
        os.chown(file, self.user.get("user", -1), self.user.get("group", -1))
        return file

    def command(self) -> list[str | Path]:
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        listen = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self.programs / "postgres", "-D", "data", *listen, *settings]

    def is_ready(self) -> bool:
        return subprocess.call([program("pg_isready"), "-q", "-d", self.url()]) == 0

    def kill(self) -> None:
        """An immediate shutdown: no checkpoint, and recovery at the next start. Unlike SIGKILL,
        it leaves no backend and no shared memory behind."""
        self.end(signal.SIGQUIT)

    def signal_all(self, how: signal.Signals) -> None:
        """Each backend is a child with a process group of its own."""
        assert self.process
        super().signal_all(how)
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if int(stat.read_text().rpartition(")")[2].split()[1]) == self.process.pid:
                    os.kill(int(stat.parent.name), how)

    def url(self, database: str = "postgres") -> str:
        return f"postgres://aegis:{self.PASSWORD}@127.0.0.1:{self.port}/{database}"

    def fresh(self) -> str:
        """The URL of a new, empty database."""
        name = f"fleet{next(self.numbers)}"
        self.sql(f"create database {name}")
        return self.url(name)

    def sql(self, statement: str, url: str | None = None) -> str:
        """A line for each row, with `|` between its columns."""
        command: list[str | Path] = [program("psql"), "-XqAt", "-c", statement, url or self.url()]
        return subprocess.check_output(command, env=self.env, text=True).strip()


class Redis(Server):
    """`stop` saves its data, and `kill` loses what came since."""

    def __init__(self) -> None:
        super().__init__()
        self.url = f"redis://127.0.0.1:{self.port}"

    def command(self) -> list[str | Path]:
        listen = ["--bind", "127.0.0.1", "--port", str(self.port)]
        return [program("redis-server"), *listen, "--save", "86400 1", "--rdbcompression", "no"]

    def is_ready(self) -> bool:
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith(b"+PONG")

    def cli(self, *arguments: str) -> str:
        command: list[str | Path] = [program("redis-cli"), "-u", self.url, *arguments]
        return subprocess.check_output(command, text=True).strip()


class Minio(Server):
    """A gateway needs `url` as its `endpoint`, and `CREDENTIALS` in its environment."""

    USER, PASSWORD = "aegis", "minio-password"
    CREDENTIALS: ClassVar = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}

    def __init__(self) -> None:
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.numbers = count(1)
        self.env |= {
            "MINIO_ROOT_USER": self.USER,
            "MINIO_ROOT_PASSWORD": self.PASSWORD,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            # Otherwise it refuses a folder on the root's disk.
            "MINIO_CI_CD": "on",
        }

    def command(self) -> list[str | Path]:
        return [program("minio"), "server", "--quiet", f"--address=127.0.0.1:{self.port}", "data"]

    def is_ready(self) -> bool:
        return self.http("GET", "/minio/health/cluster")[0] == 200 and self.s3("GET", "")[0] == 200

    def s3(self, method: str, path: str, body: bytes = b"", **query: str) -> tuple[int, bytes]:
        """A request for `BUCKET/KEY`, with a version 4 signature."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope, digest = f"{now[:8]}/us-east-1/s3/aws4_request", hashlib.sha256(body).hexdigest()
        path = quote(f"/{path}")
        asked = "&".join(f"{name}={quote(query[name], safe='')}" for name in sorted(query))
        headers = {"host": f"127.0.0.1:{self.port}", "x-amz-content-sha256": digest}
        headers["x-amz-date"] = now
        names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
        request = "\n".join([method, path, asked, *lines, "", names, digest]).encode()
        text = "\n".join(["AWS4-HMAC-SHA256", now, scope, hashlib.sha256(request).hexdigest()])
        key = f"AWS4{self.PASSWORD}".encode()
        for part in [*scope.split("/"), text]:
            key = hmac.digest(key, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.USER}/{scope}, "
            f"SignedHeaders={names}, Signature={key.hex()}"
        )
        return self.http(method, f"{path}?{asked}" if asked else path, body, headers)

    def must(self, method: str, path: str, body: bytes = b"", **query: str) -> bytes:
        status, reply = self.s3(method, path, body, **query)
        assert status < 300, reply
        return reply

    def fresh(self) -> str:
        """The name of a new, empty bucket."""
        name = f"fleet{next(self.numbers)}"
        self.must("PUT", name)
        return name

    def get(self, path: str) -> bytes:
        return self.must("GET", path)

    def put(self, path: str, body: bytes) -> None:
        self.must("PUT", path, body)

    def below(self, folder: str) -> list[str]:
        """Each `BUCKET/KEY` that starts so."""
        bucket, _, prefix = folder.partition("/")
        keys = [""]
        while True:
            page = ElementTree.fromstring(self.must("GET", bucket, prefix=prefix, marker=keys[-1]))
            keys += [key.text or "" for key in page.iterfind("{*}Contents/{*}Key")]
            if page.findtext("{*}IsTruncated") != "true":
                return [f"{bucket}/{key}" for key in keys[1:]]


class Vault(Server):
    """It is unsealed at each start, and has the transit engine. `token` is the root's."""

    def __init__(self) -> None:
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        self.token = self.unseal_key = ""
        config = {
            "storage": {"file": {"path": "data"}},
            "listener": {"tcp": {"address": f"127.0.0.1:{self.port}", "tls_disable": True}},
            "api_addr": self.url,
            "disable_clustering": True,
            "disable_mlock": True,
        }
        (self.folder / "config.json").write_text(json.dumps(config))
        self.env |= {"CHECKPOINT_DISABLE": "1", "OPTOUT_LICENSE_REPORTING": "true"}

    def command(self) -> list[str | Path]:
        return [program("vault"), "server", "-config=config.json"]

    def is_ready(self) -> bool:
        return self.http("GET", "/v1/sys/seal-status")[0] == 200

    def start(self) -> None:
        super().start()
        if is_new := not self.token:
            made = self.api("sys/init", secret_shares=1, secret_threshold=1)
            self.token, [self.unseal_key] = made["root_token"], made["keys"]
        self.api("sys/unseal", key=self.unseal_key)
        if is_new:
            self.api("sys/mounts/transit", type="transit")

    def api(self, path: str, /, **body: object) -> Any:
        headers = {"x-vault-token": self.token}
        status, reply = self.http("POST", f"/v1/{path}", json.dumps(body).encode(), headers)
        assert status < 300, reply
        return json.loads(reply or "null")
