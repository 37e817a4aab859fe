"""The SDK as its users get it: built into a wheel, and installed outside the checkout."""

import asyncio
import inspect
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import PERMIT, TOKEN

SOURCE = Path(__file__).parents[3] / "sdk/python"
SITE = pytest.StashKey[Path]()
USERS = "agents.billing.asserts_user = true\n"
NO_HOLD = 'approvals.hold = "0s"\n'
WORK = """
permit (principal, action in [Action::"call", Action::"read", Action::"write", Action::"delete"], resource);
"""


def pytest_configure(config):
    folder = Path(tempfile.mkdtemp(prefix="aegis-sdk-"))
    config.add_cleanup(lambda: shutil.rmtree(folder))
    pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "-w", folder, SOURCE], check=True)
    [wheel] = folder.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", folder / "site", wheel], check=True)
    config.stash[SITE] = folder / "site"
    sys.path.insert(0, str(folder / "site"))
    for prefix in ("LANGSMITH", "LANGCHAIN"):
        os.environ[f"{prefix}_TRACING"] = os.environ[f"{prefix}_TRACING_V2"] = "false"


class Awaited:
    """An `AsyncAegis` behind blocking methods, so that one test serves both clients."""

    def __init__(self, client, loop):
        self.client, self.loop = client, loop

    def __getattr__(self, name):
        method = getattr(self.client, name)
        if name in ("tool", "instrument"):
            return method
        assert inspect.iscoroutinefunction(method)
        return lambda *args, **kwargs: self.loop.run_until_complete(method(*args, **kwargs))


@pytest.fixture
def start(gateway):
    """Start the gateway, and give a sync client."""
    import aegis

    with ExitStack() as stack:

        def start(settings="", policies=PERMIT, **options):
            gateway.start(settings, policies)
            gateway.url = f"http://{gateway.address}"
            return stack.enter_context(aegis.Aegis(gateway.url, TOKEN, **options))

        yield start


@pytest.fixture(params=["sync", "async"])
def start_either(request, gateway, start):
    import aegis

    with ExitStack() as stack:

        def start_async(settings="", policies=PERMIT, **options):
            start(settings, policies)
            loop = asyncio.new_event_loop()
            stack.callback(loop.close)
            client = Awaited(aegis.AsyncAegis(gateway.url, TOKEN, **options), loop)
            stack.callback(client.aclose)
            return client

        yield start if request.param == "sync" else start_async


def decisions(gateway, action):
    records = gateway.records()
    return [it for it in records if it["kind"] == "decision" and it["action"] == action]


def pending(gateway):
    return [it["id"] for it in gateway.rows("approvals", "list") if it["status"] == "pending"]
