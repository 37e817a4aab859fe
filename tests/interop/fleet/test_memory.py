"""Each tier of memory across gateways, and what the servers get to see of it."""

import base64
import hashlib
import random
import subprocess

from conftest import eventually

from .pods import MASTER, together
from .servers import program


def remember(pod, key, value, vector):
    pod.request("PUT", f"/v1/memory/notes/{key}", {"value": value, "vector": vector}).ok()


def test_writes_to_one_key_from_three_gateways_lose_no_version(fleet):
    def write(number):
        return fleet.gateways[number % 3].put("profile/busy", number).ok()["version"], number

    written = sorted(together(write, range(60), at_once=12))
    assert [version for version, _ in written] == list(range(1, 61))
    history = fleet.gateways[0].request("GET", "/v1/history/profile/busy").ok()["items"]
    assert [(item["version"], item["value"]) for item in reversed(history)] == written
    assert {pod.get("profile/busy")["value"] for pod in fleet.gateways} == {written[-1][1]}


def test_one_of_the_writes_with_the_same_condition_wins(fleet):
    fleet.gateways[0].put("profile/seat", "free").ok()
    replies = together(lambda pod: pod.put("profile/seat", 1, if_match='"1"'), fleet.gateways * 3)
    assert sorted(reply.status for reply in replies) == [200] + [412] * 8


def test_a_log_has_one_order(fleet):
    def append(number):
        reply = fleet.gateways[number % 3].call("v1/memory/events/chat", {"value": number})
        return reply.ok()["version"], number

    written = sorted(together(append, range(30), at_once=9))
    for pod in fleet.gateways:
        assert [(it["version"], it["value"]) for it in pod.get("events/chat")["items"]] == written


def test_vectors_are_searched_in_pgvector(fleet):
    first, second, third = fleet.gateways

    def search(**more):
        found = third.call("v1/search/notes", {"vector": [1, 0, 0], "k": 2, **more}).ok()
        return [item["key"] for item in found["items"]]

    remember(first, "same", {"topic": "tax", "year": 2025}, [2, 0, 0])
    remember(second, "near", {"topic": "food", "year": 2026}, [1, 0.2, 0])
    remember(first, "far", {"topic": ["tax", "law"], "year": 2026}, [1, 3, 0])
    assert "[1,0,0]" in fleet.sql("select embedding from aegis_vectors")
    assert search() == ["same", "near"]
    assert search(filter={"topic": "tax"}) == ["same", "far"]
    assert search(filter={"topic": ["tax", "sport"], "year": 2026}) == ["far"]
    assert search(filter={"topic": "sport"}) == []
    remember(second, "same", {"topic": "tax"}, [1, 9, 0])
    assert search() == ["near", "far"]
    first.request("DELETE", "/v1/memory/notes/near").ok()
    assert search() == ["far", "same"]


def test_blobs_are_kept_in_the_bucket(fleet):
    first, second, _ = fleet.gateways
    for size in (100, 9 << 20):
        before = set(fleet.minio.below(f"{fleet.bucket}/blobs/"))
        content = random.Random(size).randbytes(size)
        key = first.call("v1/memory/files", content, content_type="image/png").ok()["key"]
        reply = second.get(f"files/{key}").ok()
        assert hashlib.sha256(reply.body).digest() == hashlib.sha256(content).digest()
        assert reply.headers["content-type"] == "image/png"
        [name] = set(fleet.minio.below(f"{fleet.bucket}/blobs/")) - before
        stored = fleet.minio.get(name)
        assert len(stored) > size and stored.find(content[:32]) == -1
    assert list(first.data.glob("blobs/h1-*")) == []


def test_scratch_follows_its_session(fleet):
    first, second, third = fleet.gateways
    who = {"session": "roaming"}
    first.put("pad/plan", "a", **who).ok()
    assert second.get("pad/plan", **who)["value"] == "a"
    assert second.get("pad/plan", session="another").status == 404
    second.put("pad/plan", "b", **who).ok()
    third.put("pad/step", 1, **who).ok()
    items = first.get("pad", **who)["items"]
    assert {item["key"]: item["value"] for item in items} == {"plan": "b", "step": 1}
    second.request("DELETE", "/v1/memory/pad/step", **who).ok()
    assert third.get("pad/step", **who).status == 404
    third.call("v1/session/end", b"", **who).ok()
    assert [pod.get("pad/plan", **who).status for pod in fleet.gateways] == [404] * 3


def test_a_revoked_version_leaves_the_cache(fleet):
    first, second, third = fleet.gateways
    ref = f"/v1/refs/{first.put('profile/cached', 1).ok()['ref']}"
    second.request("GET", ref).ok()
    third.request("DELETE", ref).ok()
    assert second.request("GET", ref)["code"] == first.get("profile/cached")["code"] == "revoked"


def test_no_server_is_given_content_in_plain_form(own, redis, minio):
    own.use_redis(redis)
    pod, hub = own.start("serve", "hub")
    word = "zanzibarquokka"
    value, who = {word: f"{word}@example.com"}, {"session": word}
    for namespace in ("profile", "pad"):
        pod.put(f"{namespace}/{word}", value, **who).ok()
        pod.get(f"{namespace}/{word}", **who).ok()
    remember(pod, word, {"topic": word}, [1, 0, 0])
    for path in (f"v1/memory/events/{word}", f"crm/{word}"):
        pod.call(path, {"value": value}, **who).ok()
    pod.call("v1/memory/files", word.encode(), content_type="text/plain", **who).ok()
    pod.call("v1/session/checkpoint", b"", **who).ok()
    pod.call("pay/order", value, idempotency_key=word, **who).ok()
    assert pod.call("pay/refund", {"amount": 900, **value}, **who)["approval_id"]
    token = pod.cli("token", "issue", "--agent", "billing", "--user", word).strip()
    pod.cli("suspend", "--agent", "billing", "--session", word)
    eventually(lambda: hub.rows("trace", "find", "--value", value[word]))
    pod.stop()
    hub.stop()

    redis.cli("save")
    held = {name: minio.get(name) for name in minio.below(own.bucket)}
    held["redis"] = (redis.folder / "dump.rdb").read_bytes()
    held["postgres"] = subprocess.check_output([program("pg_dump"), own.database])
    assert b"scratch:pad:" in held["redis"] and b"version/" in held["redis"]
    assert b"version/" in held["postgres"] and any("/blobs/" in name for name in held)
    for secret in map(str.encode, (word, token, MASTER, pod.env["BILLING"])):
        encoded = [base64.b64encode(secret[skip:])[:12] for skip in range(3)]
        for form in [secret, secret.hex().encode(), *encoded]:
            assert [name for name, content in held.items() if form in content] == [], form
