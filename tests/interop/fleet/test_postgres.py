"""The database itself: its contract, lost answers, TLS, the schema, and moving in."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from conftest import eventually

from .relay import Relay
from .servers import Postgres


class LossyRelay(Relay):
    """Ends the connection of the next commit of a memory version, at the point that `loses` names."""

    def __init__(self, server):
        super().__init__(server)
        self.commits, self.loses, self.doomed = set(), None, {}

    def request(self, data, _near, far):
        self.commits.update(re.findall(rb"(s\d+)\0select aegis_commit", data))
        bound = set(re.findall(rb"B.{4}\0(s\d+)\0", data, re.DOTALL))
        if self.loses and bound & self.commits and b"version/" in data:
            self.doomed[far], self.loses = self.loses, None
        return self.doomed.get(far) != "request"

    def answer(self, _data, far, _near):
        if self.doomed.get(far) == "everything":
            self.cut()
        return far not in self.doomed


def append(pod, value):
    return pod.call("v1/memory/events/chat", {"value": value})


def entries(pod):
    reply = eventually(lambda: (it := pod.get("events/chat")).status == 200 and it)
    return [item["value"] for item in reply["items"]]


def findings(pod):
    return pod.run("doctor").stdout


def test_the_store_keeps_the_contract(postgres):
    done = subprocess.run(
        ["cargo", "test", "--locked", "--lib", "postgres", "--", "--ignored"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"AEGIS_TEST_POSTGRES": postgres.fresh()},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "test result: ok. 1 passed" in done.stdout, done.stdout + done.stderr


def test_a_commit_whose_answer_is_lost_is_settled(own, postgres):
    with LossyRelay(postgres) as network:
        pod = own.pod(env={"DATABASE": network.via(own.database)}).start()
        network.loses = "answer"
        assert append(pod, "applied").ok()["version"] == 1
        network.loses = "request"
        refused = append(pod, "never sent")
        assert (refused.status, refused["executed"]) == (503, "no")
        assert len(network.doomed) == 2
        assert own.sql("select count(*) from aegis_operations where not applied") == "1"
        append(pod, "next").ok()
        assert entries(pod) == ["applied", "next"]


def test_a_commit_that_cannot_be_settled_is_unknown(own, postgres):
    with LossyRelay(postgres) as network:
        pod = own.pod(env={"DATABASE": network.via(own.database)}, postgres={"timeout": "3s"})
        eventually(pod.launch)
        network.loses = "everything"
        reply = eventually(lambda: (it := append(pod, "applied")) and network.doomed and it)
        assert (reply.status, reply["executed"]) == (503, "unknown")
        network.mend()
        assert entries(pod) == ["applied"]


def certificate(folder, name):
    """For the address 127.0.0.1 alone."""
    files = ["-keyout", folder / f"{name}.key", "-out", folder / f"{name}.pem"]
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=db"
    more = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    subprocess.run([*command.split(), *more.split(), *files], check=True, capture_output=True)
    return folder / f"{name}.pem"


@pytest.fixture
def guarded(tmp_path):
    """A server that takes only TLS, and its certificate."""
    server, own = Postgres(ssl="on"), certificate(tmp_path, "own")
    server.give("data/server.crt", own.read_bytes())
    server.give("data/server.key", own.with_suffix(".key").read_bytes())
    server.give("data/pg_hba.conf", b"hostssl all all 127.0.0.1/32 scram-sha-256\n")
    with server:
        yield server, str(own)


def test_tls_checks_the_certificate_and_its_name(own, guarded, tmp_path):
    server, trusted = guarded

    def pod(url, ca_file):
        return own.pod(env={"DATABASE": url}, postgres={"ca_file": ca_file})

    url = server.url()
    pod(f"{url}?sslmode=verify-full", trusted).start().put("profile/plan", "pro").ok()
    assert pod(url, trusted).start().get("profile/plan")["value"] == "pro"
    assert "certificate" in pod(url, str(certificate(tmp_path, "other"))).refusal()
    assert "not valid for name" in pod(url.replace("127.0.0.1", "localhost"), trusted).refusal()
    assert "no encryption" in pod(url, None).refusal()
    assert "does not support TLS" in pod(own.database, trusted).refusal()


def test_a_later_schema_is_used_only_if_it_says_that_this_version_works(own):
    running = own.pod().start()
    running.put("profile/plan", "pro").ok()
    own.sql("alter table aegis_entries add column later text")
    own.sql("insert into aegis_schema select max(version) + 1, max(version) from aegis_schema")
    assert running.put("profile/plan", "max").ok()["version"] == 2
    assert own.pod().start().get("profile/plan")["value"] == "max"

    own.sql("insert into aegis_schema select max(version) + 1, max(version) from aegis_schema")
    late = own.pod()
    assert "run a later version" in late.refusal()
    assert re.search(r"^fail +postgres .*the schema", findings(late), re.MULTILINE)


def test_doctor_checks_each_server_and_warns_without_a_synchronous_standby(fleet):
    said = findings(fleet.pod())
    for area in ("keys", "postgres", "redis", "objects"):
        assert re.search(rf"^ok +{area} ", said, re.MULTILINE), said
    assert re.search(r"^warn +postgres +no standby", said, re.MULTILINE), said
    assert not re.search("^fail", said, re.MULTILINE), said


def test_doctor_reads_the_servers_settings(own):
    with Postgres(synchronous_standby_names="standby", fsync="off") as server:
        said = findings(own.pod(env={"DATABASE": server.url()}))
    assert "no standby has each commit" not in said and "not synchronous" not in said
    assert re.search(r"^fail +postgres +`fsync` is off", said, re.MULTILINE), said


def test_a_lone_gateway_moves_in_with_all_that_it_has(own, fleet, tool):
    pod = own.pod(keys=None, postgres=None, object_store=None).start()
    pod.put("profile/plan", "free").ok()
    record = pod.put("profile/plan", "pro").ok().headers["aegis-record"]
    pod.request("PUT", "/v1/memory/notes/tax", {"value": "tax", "vector": [1, 0, 0]}).ok()
    blob = pod.call("v1/memory/files", b"\xff a blob").ok()["key"]
    handle = pod.call("crm/customers", {"email": "ana@example.com"})["email"]
    pod.call("web/page", session="browsing").ok()
    pod.call("pay/charge", {"amount": 99}).ok()
    pod.call("pay/order", idempotency_key="order-1").ok()
    used, pending = (pod.call("pay/refund", {"amount": it})["approval_id"] for it in (800, 900))
    pod.cli("approvals", "approve", used)
    pod.call(f"v1/approvals/{used}/resume", b"").ok()
    pod.cli("suspend", "--agent", "support")

    pod.change(**own.settings)
    assert "in use" in pod.run("fleet", "move").stderr
    pod.stop()
    assert "aegis fleet move" in pod.refusal()
    pod.env["DATABASE"] = fleet.database
    assert "already a fleet's" in pod.run("fleet", "move").stderr
    pod.env["DATABASE"] = own.database
    assert "1 blob" in pod.cli("fleet", "move")

    other, hub = own.start("serve", "hub")
    assert (other.get("profile/plan")["value"], other.get("profile/plan")["version"]) == ("pro", 2)
    [found] = other.call("v1/search/notes", {"vector": [1, 1, 0]})["items"]
    assert found["key"] == "tax"
    assert other.get(f"files/{blob}").body == b"\xff a blob"
    other.call("mail/send", {"to": handle}).ok()
    assert "ana@example.com" in tool.seen[-1][1]
    assert other.call("pay/payout", session="browsing").status == 403
    assert [other.call("pay/charge", {"amount": it}).status for it in (2, 1)] == [429, 200]
    assert other.call("pay/order", idempotency_key="order-1").headers["idempotent-replayed"]
    assert other.call(f"v1/approvals/{used}/resume", b"")["code"] == "approval_used"
    assert [row["id"] for row in hub.rows("approvals", "list")] == [pending]
    assert other.call("pay/payout", agent="support")["code"] == "suspended"

    hub.has_verified(pod.start())
    hub.cli("incident", "rollback", record, "--apply")
    assert other.get("profile/plan")["value"] == "free"
    pod.stop()
    pod.change(postgres=None, object_store=None)
    assert "is in a fleet's database" in pod.refusal()


@pytest.mark.parametrize("form", ["postgresql+asyncpg://{}?sslmode=disable", '"postgres://{}?a=b"'])
def test_a_url_that_is_not_valid_is_not_quoted(own, form):
    pod = own.pod(env={"DATABASE": form.format("aegis:S3CRET@127.0.0.1:1/aegis")})
    for said in findings(pod), pod.refusal():
        assert "is not valid" in said and "S3CRET" not in said
