"""Runs a store's real server, with nothing that would call home."""

import os
import re
import subprocess
from contextlib import contextmanager

import httpx
from conftest import eventually

QUIET = {
    "ANONYMIZED_TELEMETRY": "False",
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
}


@contextmanager
def serving(command, folder, probe):
    """Gives the URL that the server prints, which may not have the port that it was asked for."""
    log = folder / "log"

    def ready():
        assert process.poll() is None, log.read_text()
        if found := re.search(r"http://(?:127\.0\.0\.1|localhost):(\d+)", log.read_text()):
            url = f"http://127.0.0.1:{found[1]}"
            try:
                return httpx.get(url + probe).is_success and url
            except httpx.TransportError:
                return None

    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **QUIET}
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output) as process,
    ):
        try:
            yield eventually(ready)
        finally:
            process.kill()
