"""A disk that is really full, and syncs that strace makes fail or hang."""

import errno
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from conftest import eventually

PERMIT = "permit (principal, action, resource);"
KEY = "/v1/memory/profile/k"


def start(gateway, payments, **options):
    settings = f'upstreams.pay.url = "{payments.url}"\ntrace.timeout = "500ms"'
    gateway.start(settings, PERMIT, **options)
    assert gateway.send("PUT", KEY, {"value": "before"})[0] == 200


def assert_refuses_calls(gateway, payments):
    sent = len(payments.seen)
    for _ in range(3):
        assert gateway.send("POST", "/pay/refunds", {"amount": 1})[0] == 503
    eventually(lambda: gateway.probe("/readyz")[0] == 503)
    assert len(payments.seen) == sent


def assert_recovers(gateway):
    eventually(lambda: gateway.probe("/readyz")[0] == 200)
    assert gateway.send("POST", "/pay/refunds", {"amount": 1})[0] == 200
    assert '"before"' in gateway.send("GET", KEY)[1]
    assert gateway.send("PUT", KEY, {"value": "after"})[0] == 200
    assert '"after"' in gateway.send("GET", KEY)[1]


@contextmanager
def syncs(gateway, thread, fault):
    """Inject a fault into every fdatasync of one of the gateway's threads."""
    tasks = Path(f"/proc/{gateway.process.pid}/task").iterdir()
    [task] = [task for task in tasks if (task / "comm").read_text().strip() == thread]
    inject = ["-e", "trace=fdatasync", "-e", f"inject=fdatasync:{fault}", "-o", "/dev/null"]
    with subprocess.Popen(["strace", "-p", task.name, *inject], stderr=subprocess.PIPE) as strace:
        try:
            assert b"attached" in strace.stderr.readline()
            yield
        finally:
            strace.terminate()


@pytest.mark.parametrize("fault", ["error=EIO", "delay_enter=4s"])
def test_nothing_is_forwarded_while_the_trace_cannot_be_synced(gateway, payments, fault):
    start(gateway, payments)
    with syncs(gateway, "trace", fault):
        assert_refuses_calls(gateway, payments)
    assert_recovers(gateway)
    gateway.stop()
    gateway.cli("trace", "verify")
    records = gateway.records()
    calls = {r["seq"] for r in records if r.get("action") == "pay.*"}
    executed = [r["executed"] for r in records if r.get("call") in calls]
    assert len(executed) == len(calls) and executed.count("yes") == len(payments.seen) == 1


def test_a_write_whose_sync_failed_never_appears(gateway, payments):
    start(gateway, payments)
    with syncs(gateway, "journal", "error=EIO"):
        assert gateway.send("PUT", KEY, {"value": "lost"})[0] == 503
    gateway.process.kill()
    gateway.process.wait()
    gateway.start(f'upstreams.pay.url = "{payments.url}"', PERMIT)
    assert_recovers(gateway)


def test_a_full_disk_gives_503_until_there_is_room(gateway, payments, tmp_path):
    (tmp_path / "data").mkdir()
    mount = 'mount -t tmpfs -o size=16m tmpfs data && exec "$@"'
    start(gateway, payments, wrapper=["unshare", "-rm", "sh", "-c", mount, "sh"])
    data = Path(f"/proc/{gateway.process.pid}/root{tmp_path}/data")
    with pytest.raises(OSError) as full:
        (data / "filler").write_bytes(b"x" * (16 << 20))
    assert full.value.errno == errno.ENOSPC

    status, reply = gateway.send("PUT", KEY, {"value": "x" * (2 << 20)})
    assert status == 503 and '"executed":"no"' in reply
    # The room that the trace had set aside lasts a little longer.
    wide = {f"field{n}": n for n in range(32)}
    assert any(gateway.send("POST", "/pay/refunds", wide)[0] == 503 for _ in range(3000))
    assert_refuses_calls(gateway, payments)
    (data / "filler").unlink()
    assert_recovers(gateway)
    assert "aegis_trace_dropped_records_total 0" in gateway.probe("/metrics")[1]
    (tmp_path / "outside.toml").write_text(f'data_dir = "{data}"')
    gateway.cli("trace", "verify", "--config", "outside.toml")


def test_a_full_disk_leaves_room_to_suspend_erase_and_prune(gateway, payments, tmp_path):
    (tmp_path / "data").mkdir()
    mount = 'mount -t tmpfs -o size=40m tmpfs data && exec "$@"'
    settings = f"""
        upstreams.pay.url = "{payments.url}"
        trace = {{ timeout = "2s", segment_size = "64KiB", max_bytes = "256KiB" }}
    """
    gateway.start(settings, PERMIT, wrapper=["unshare", "-rm", "sh", "-c", mount, "sh"])
    assert gateway.send("PUT", KEY, {"value": "ana@example.com"})[0] == 200
    data = Path(f"/proc/{gateway.process.pid}/root{tmp_path}/data")
    (tmp_path / "outside.toml").write_text(f'data_dir = "{data}"')
    wide = {f"field{n}": n for n in range(32)}
    assert all(gateway.send("POST", "/pay/refunds", wide)[0] == 200 for _ in range(200))
    with pytest.raises(OSError):
        (data / "filler").write_bytes(b"x" * (40 << 20))
    assert any(gateway.send("POST", "/pay/refunds", wide)[0] == 503 for _ in range(3000))
    eventually(lambda: gateway.metric("aegis_disk_free_bytes") < 10 << 20)

    def operate(*arguments):
        return gateway.cli(*arguments, "--config", "outside.toml")

    operate("suspend", "--tool", "pay.*")
    assert "versions: 1" in operate("erase", "--value", "ana@example.com", "--apply")
    operate("compact")
    assert sum(len(it.read_bytes().rstrip(b"\0")) for it in data.glob("trace/*.seg")) < 400 << 10

    (data / "filler").unlink()
    eventually(lambda: gateway.probe("/readyz")[0] == 200 and (data / "reserve").exists())
    assert gateway.send("POST", "/pay/refunds", wide)[0] == 403
    assert gateway.send("GET", KEY)[0] == 404
    operate("trace", "verify")
