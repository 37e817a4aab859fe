"""The servers run once. So does one fleet, for the tests that leave it as they found it."""

import threading

import pytest
from conftest import eventually, stand_in

from .pods import Fleet, Tool
from .servers import Minio, Postgres, Redis, Vault

SECRET = "d2hhdC1zaWducy10aGUtd2ViaG9va3Mtb2YtYS1mbGVldA=="


@pytest.fixture(scope="package")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="package")
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="package")
def minio():
    with Minio() as server:
        yield server


@pytest.fixture(scope="package")
def vault():
    with Vault() as server:
        yield server


@pytest.fixture(scope="package")
def tool():
    with stand_in(Tool) as server:
        server.socket.listen(256)
        server.gate = threading.Event()
        yield server


@pytest.fixture(scope="package")
def webhook():
    with stand_in(reply={}) as server:
        yield server


@pytest.fixture(scope="package")
def standing(tmp_path_factory, postgres, redis, minio, vault, tool, webhook):
    with Fleet(tmp_path_factory.mktemp("fleet"), postgres, minio, tool) as fleet:
        fleet.use_redis(redis)
        fleet.use_vault(vault)
        fleet.env["SECRET"] = SECRET
        fleet.change(approvals={"webhook": {"url": webhook.url, "secret_env": "SECRET"}})
        *fleet.gateways, fleet.hub = fleet.start("serve", "serve", "serve", "hub")
        yield fleet


@pytest.fixture
def fleet(standing, tool):
    """Three gateways and a hub, on all four servers."""
    for pod in [*standing.gateways, standing.hub]:
        eventually(lambda pod=pod: pod.is_up("postgres") and pod.is_up("redis"))
    tool.seen.clear()
    return standing


@pytest.fixture
def own(tmp_path, postgres, minio, tool):
    """A fleet with no pods yet."""
    tool.seen.clear()
    with Fleet(tmp_path, postgres, minio, tool) as fleet:
        yield fleet
