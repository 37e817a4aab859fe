"""Each server goes away under load, and comes back. No gateway is restarted."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
from conftest import Payments, eventually, stand_in

from .pods import together
from .servers import Postgres


class Load:
    """Two writers at each gateway, each writing new keys."""

    def __init__(self, fleet, name):
        self.gateways, self.name = fleet.gateways, name
        self.numbers, self.is_over = count(), threading.Event()
        self.replies = {pod: [] for pod in self.gateways}

    def __enter__(self):
        self.pool = ThreadPoolExecutor(6)
        self.writers = [self.pool.submit(self.write, pod) for pod in self.gateways * 2]
        self.goes_on()
        return self

    def __exit__(self, *_):
        self.is_over.set()
        self.pool.shutdown()
        for writer in self.writers:
            writer.result()

    def write(self, pod):
        while not self.is_over.wait(0.05):
            number = next(self.numbers)
            self.replies[pod].append((number, pod.put(f"profile/{self.name}/{number}", number)))

    def goes_on(self):
        """Waits until each gateway has acknowledged some more."""
        for pod, due in [(pod, len(self.acknowledged(pod)) + 5) for pod in self.gateways]:
            eventually(lambda pod=pod, due=due: len(self.acknowledged(pod)) >= due)

    def acknowledged(self, pod):
        return [number for number, reply in self.replies[pod] if reply.status == 200]

    def check(self):
        """Gives the statuses that there were."""
        stored, after = {}, ""
        while after is not None:
            page = self.gateways[0].get(f"profile?prefix={self.name}/&limit=1000{after}").ok()
            stored |= {item["key"]: (item["value"], item["version"]) for item in page["items"]}
            after = page["next"] and f"&after={page['next']}"
        replies = [each for pod in self.gateways for each in self.replies[pod]]
        for number, reply in replies:
            found = stored.get(f"{self.name}/{number}")
            if reply.status == 200:
                assert found == (number, 1)
            elif reply["executed"] != "unknown":
                assert found is None, reply
        return {reply.status for _, reply in replies}


@contextmanager
def away(server, how):
    getattr(server, how)()
    try:
        yield
    finally:
        server.start()


def all_see(fleet, service, is_up):
    for pod in [*fleet.gateways, fleet.hub]:
        eventually(lambda pod=pod: pod.is_up(service) == is_up)
        assert pod.probe("/readyz")[0] == 200


def all_is_shipped(fleet):
    for pod in fleet.gateways:
        fleet.hub.has_verified(pod)
    assert {row["error"] for row in fleet.hub.rows("fleet", "verify")} == {None}


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_without_postgres_enforced_calls_get_503_and_shadow_calls_go_on(fleet, postgres, tool, how):
    with Load(fleet, f"postgres-{how}") as load:
        with away(postgres, how):
            all_see(fleet, "postgres", False)
            for pod in fleet.gateways:
                refused = pod.call("pay/payout")
                assert (refused.status, refused["executed"]) == (503, "no")
                assert pod.put("profile/shadow", 1, agent="scout").status == 503
            assert tool.seen == []
            first = fleet.gateways[0]
            record = first.call("pay/search", agent="scout").ok().headers["aegis-record"]
            assert "cannot use PostgreSQL" in fleet.pod().refusal()
        load.goes_on()
        all_see(fleet, "postgres", True)
    assert load.check() <= {200, 503}
    calls = first.rows("trace", "list", "--agent", "scout")
    assert [it["degraded"] for it in calls if f"{first.origin}:{it['seq']}" == record] == [True]
    assert first.metric("aegis_degraded_total") > 0
    all_is_shipped(fleet)


def test_without_redis_calls_go_on(fleet, redis):
    first, second, _ = fleet.gateways
    who = {"session": "without-redis"}
    with Load(fleet, "redis") as load:
        with away(redis, "kill"):
            all_see(fleet, "redis", False)
            load.goes_on()
            first.put("pad/plan", "a", **who).ok()
            assert first.get("pad/plan", **who)["value"] == "a"
            assert second.get("pad/plan", **who).status == 404
        all_see(fleet, "redis", True)
        load.goes_on()
    assert load.check() == {200}
    assert first.get("pad/plan", **who)["value"] == "a"
    assert second.get("pad/plan", **who)["value"] == "a"


def test_without_the_object_store_calls_go_on_and_shipping_catches_up(fleet, minio):
    first, second, _ = fleet.gateways
    with Load(fleet, "minio") as load:
        with away(minio, "kill"):
            load.goes_on()
            assert first.call("v1/memory/files", b"\xff a blob").status == 503
            for pod in fleet.gateways:
                eventually(lambda pod=pod: not pod.is_up("object_store.trace"))
                assert pod.metric("aegis_unshipped_records") > 0
            load.goes_on()
        load.goes_on()
    assert load.check() == {200}
    key = first.call("v1/memory/files", b"\xff a blob").ok()["key"]
    assert second.get(f"files/{key}").body == b"\xff a blob"
    all_is_shipped(fleet)


def test_without_vault_calls_go_on_and_no_gateway_starts(fleet, vault):
    late = fleet.pod()
    with Load(fleet, "vault") as load:
        with away(vault, "stop"):
            load.goes_on()
            assert "cannot use Vault" in late.refusal()
        load.goes_on()
    assert load.check() == {200}
    assert late.start().get("profile/vault/0")["value"] == 0
    late.stop()


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_without_the_hub_calls_go_on_and_approvals_are_decided(fleet, how):
    first, second, third = fleet.gateways
    refund = {"amount": 700, "while": how}
    with Load(fleet, f"hub-{how}") as load:
        with away(fleet.hub, how):
            load.goes_on()
            second.cli("approvals", "approve", first.call("pay/refund", refund)["approval_id"])
            third.call("pay/refund", refund).ok()
        load.goes_on()
    assert load.check() == {200}
    all_is_shipped(fleet)


def test_a_hung_postgres_counts_as_down(own, postgres):
    pod = own.pod(postgres={"timeout": "1s"})
    eventually(pod.launch)
    eventually(lambda: pod.put("profile/before", 1).status == 200)
    with postgres.paused():
        replies = together(lambda agent: pod.call("pay/search", agent=agent), ["billing", "scout"])
        assert [reply.status for reply in replies] == [503, 200]
        eventually(lambda: not pod.is_up("postgres"))
        assert pod.put("profile/during", 1).status == 503
        assert pod.probe("/readyz")[0] == 200
    eventually(lambda: pod.put("profile/before", 2).status == 200)
    assert [it["degraded"] for it in pod.rows("trace", "list", "--agent", "scout")] == [True]


def test_without_its_synchronous_standby_postgres_counts_as_down(own):
    def standby(name):
        server.sql(f"alter system set synchronous_standby_names = '{name}'")
        server.sql("select pg_reload_conf()")

    with Postgres() as server:
        pod = own.pod(env={"DATABASE": server.fresh()}, postgres={"timeout": "1s"})
        eventually(pod.launch)
        standby("gone")
        eventually(lambda: pod.put("profile/a", 1).status == 503 and not pod.is_up("postgres"))
        pod.call("pay/search", agent="scout").ok()
        assert pod.call("pay/search").status == 503
        waiting = "select pid from pg_stat_activity where wait_event = 'SyncRep'"
        first = set(eventually(lambda: server.sql(waiting).split()))
        eventually(lambda: first.isdisjoint(server.sql(waiting).split()))
        standby("")
        eventually(lambda: pod.call("pay/search").status == 200)


class Greeter(Payments):
    def do_POST(self):
        self.body()
        reply = b'{"jsonrpc":"2.0","id":1,"result":{"content":[]}}'
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.send_header("mcp-session-id", "one")
        self.end_headers()
        self.wfile.write(reply)


def test_what_happens_without_postgres_is_not_forgotten(own, postgres):
    def mcp(path, method, params, **headers):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return pod.call(path, message, agent="scout", **headers).ok()

    with stand_in(Greeter) as server:
        chat = {"kind": "mcp", "url": server.url}
        graph = chat | {"kind": "mcp-memory"}
        own.change(upstreams={"web": {"mode": "shadow"}, "chat": chat, "graph": graph})
        pod, other = own.start("serve", "serve")
        with away(postgres, "stop"):
            eventually(lambda: not pod.is_up("postgres"))
            mcp("chat", "initialize", {"protocolVersion": "2025-06-18"})
            mcp("chat", "tools/call", {"name": "say"}, mcp_session_id="one")
            mcp("graph", "tools/call", {"name": "read_graph", "arguments": {}})
            pod.call("web/page", session="read").ok()
            assert "only at this gateway" in pod.run("suspend", "--agent", "support").stderr
    for gateway in pod, other:
        eventually(lambda gateway=gateway: gateway.call("pay/payout").status == 200)
    assert pod.call("pay/payout", session="read").status == 403
    pod.call("pay/search", session="read").ok()
    assert other.call("pay/payout", session="read").status == 403
    other.cli("suspend", "--agent", "scout")
    eventually(lambda: pod.call("pay/payout", agent="scout").status == 403)
    assert pod.call("pay/payout", agent="support").status == 403


def test_a_hung_redis_counts_as_down_and_an_erasure_says_so(own, redis):
    own.use_redis(redis, timeout="500ms")
    pod, hub = own.start("serve", "hub")
    pod.put("profile/a", "for dana@example.com").ok()
    with redis.paused():
        pod.put("profile/b", 2).ok()
        assert pod.get("profile/b")["value"] == 2
        pod.put("pad/c", 3).ok()
        assert not pod.is_up("redis")
        erased = hub.run("erase", "--value", "dana@example.com", "--apply")
        assert "Redis could not be told" in erased.stdout, erased
        assert pod.get("profile/a").status == 404
    eventually(lambda: pod.is_up("redis"))


def test_a_hung_object_store_counts_as_down(own, minio):
    pod = own.pod(object_store={"timeout": "500ms"}).start()
    with minio.paused():
        pod.call("pay/payout").ok()
        assert pod.call("v1/memory/files", b"\xff a blob").status == 503
        eventually(lambda: not pod.is_up("object_store.trace"))
        pod.call("pay/payout").ok()
    eventually(lambda: pod.call("v1/memory/files", b"\xff a blob").status == 200)
    eventually(lambda: pod.is_up("object_store.trace"))
    eventually(lambda: pod.metric("aegis_unshipped_records") == 0)
