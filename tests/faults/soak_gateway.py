"""The real gateway, in a folder of its own."""

import http.client
import json
import os
import subprocess
import time
from contextlib import closing
from pathlib import Path

TOKEN = "billing-token-0123456789"
PERMIT = "permit (principal, action, resource);\n"
CONFIG = """
listen = "127.0.0.1:0"
admin_listen = "127.0.0.1:0"
agents.billing.token_env = "TOKEN"
"""


def eventually(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return found


def replace(file, text):
    """No reader sees the file half written."""
    draft = file.with_name(".draft")
    draft.write_text(text)
    draft.replace(file)


def exchange(address, method, path, body=None, headers=None, timeout=60):
    with closing(http.client.HTTPConnection(*address, timeout=timeout)) as connection:
        connection.request(method, path, body, headers or {})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def parse_address(text):
    host, port = text.split(":")
    return host, int(port)


class Gateway:
    def __init__(self, folder, settings, policies=PERMIT, wrapper=(), **env):
        self.folder, self.wrapper, self.env = folder, wrapper, env
        (folder / "aegis.toml").write_text(CONFIG + settings)
        (folder / "policies").mkdir()
        self.set_policies(policies)

    def __enter__(self):
        try:
            self.start()
        except AssertionError:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()

    def set_policies(self, text):
        replace(self.folder / "policies/main.cedar", text)

    def start(self):
        log = self.folder / "log"
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                [*self.wrapper, os.environ["AEGIS"], "serve"],
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "TOKEN": TOKEN, **self.env},
                stderr=stderr,
            )

        def listening():
            assert self.process.poll() is None, log.read_text()
            lines = log.read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines if '"listening"' in line]

        [line] = eventually(listening)
        self.address, self.admin = map(parse_address, (line["listen"], line["admin_listen"]))

    def stop(self):
        assert self.process.poll() is None, "the gateway has died"
        self.process.terminate()
        assert self.process.wait(timeout=120) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def send(self, method, path, body=None, headers=None, timeout=60):
        own = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"}
        body = None if body is None else json.dumps(body)
        return exchange(self.address, method, path, body, own | (headers or {}), timeout)

    def cli(self, *arguments, check=True):
        command = [os.environ["AEGIS"], *arguments]
        done = subprocess.run(command, cwd=self.folder, text=True, capture_output=True, check=False)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout

    def metric(self, start):
        """The sum of the samples whose lines start so."""
        lines = exchange(self.admin, "GET", "/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(start))

    def segments(self):
        """Those of the trace, oldest first."""
        return sorted(self.folder.glob("data/trace/*.seg"))

    def resident_mb(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGESIZE") / 1e6

    def open_files(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))
