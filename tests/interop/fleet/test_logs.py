"""Each gateway's shipped trace: sealed, lost, late, cut or forked."""

import shutil

from conftest import eventually

from .relay import Relay


def work(pod, calls):
    return [pod.call("pay/payout").ok().headers["aegis-record"] for _ in range(calls)]


def settled(pod):
    """Its size, once each call has its outcome."""

    def look():
        kinds = [record["kind"] for record in pod.records()]
        admitted = sum(record.get("admitted", False) for record in pod.records())
        return kinds.count("outcome") == admitted and len(kinds)

    return eventually(look)


def faults(hub):
    return [(it["origin"], it["fault"]) for it in hub.records() if it.get("event") == "log_fault"]


def test_a_killed_gateway_without_its_disk_leaves_a_log_that_verifies(own, minio):
    with Relay(minio) as network:
        pod = own.pod(object_store={"endpoint": network.via(minio.url)}).start()
        hub = own.pod("hub").start()
        record = pod.put("profile/shipped", 1).ok().headers["aegis-record"]
        shipped = settled(pod)
        hub.has_verified(pod)
        network.cut()
        work(pod, 4)
        pod.put("profile/unshipped", 2).ok()
        size = settled(pod)
        eventually(lambda: hub.member(pod)["records"] == size)
        pod.lose_disk()

    eventually(lambda: hub.member(pod)["state"] == "lost")
    assert own.verify_offline(pod) == shipped
    result = hub.ask("fleet", "verify", pod.origin)
    assert (result["records"], result["unshipped"], result["error"]) == (shipped, 10, None)
    assert "ended unsealed" in hub.cli("fleet", "verify", pod.origin)
    eventually(lambda: hub.metric("aegis_fleet_logs", state="lost") == 1)
    scope = hub.ask("incident", "scope", record)
    assert scope["is_complete"] is False and "10 records unshipped" in str(scope)

    lost = pod.origin
    pod.change(object_store={"endpoint": minio.url}).start()
    assert pod.origin != lost
    assert pod.get("profile/unshipped")["value"] == 2


def test_a_stop_ships_the_rest_and_seals_the_log(own):
    pod, hub = own.pod(object_store={"ship_every": "5m"}).start(), own.pod("hub").start()
    [record, *_] = work(pod, 3)
    assert hub.member(pod)["verified"] < pod.size()
    pod.stop()
    assert pod.records()[-1]["event"] == "sealed"
    member = hub.member(pod)
    assert (member["state"], member["unshipped"]) == ("sealed", 0)
    assert member["verified"] == own.verify_offline(pod) == pod.size()
    assert hub.ask("incident", "scope", record)["is_complete"]

    origin = pod.origin
    [record] = work(pod.start(), 1)
    assert (pod.origin, hub.member(pod)["state"]) == (origin, "running")
    # Long before its next shipment is due, since the hub asks for it.
    eventually(lambda: hub.run("incident", "scope", record).returncode == 0)
    assert hub.member(pod)["fault"] is None


def test_past_max_lag_calls_are_refused_until_the_trace_is_shipped(own, minio, tool):
    with Relay(minio) as network:
        store = {"endpoint": network.via(minio.url), "max_lag": "1s", "timeout": "2s"}
        pod = own.pod(object_store=store).start()
        eventually(lambda: pod.call("pay/payout").status == 200)
        network.cut()
        eventually(lambda: pod.call("pay/payout").status == 503)
        sent = len(tool.seen)
        eventually(lambda: pod.metric("aegis_ship_lag_seconds") > 1)
        assert pod.metric("aegis_unshipped_records") > 0
        assert pod.call("pay/payout").status == 503 and len(tool.seen) == sent
        pod.call("pay/payout", agent="scout").ok()
        assert pod.probe("/readyz")[0] == 200
        network.mend()
        eventually(lambda: pod.call("pay/payout").status == 200)
        pod.stop()
    assert own.verify_offline(pod) == pod.size()


def test_nothing_is_pruned_before_it_is_shipped(own, minio):
    def first():
        pod.cli("compact")
        return pod.records()[0]["seq"]

    with Relay(minio) as network:
        network.cut()
        store = {"endpoint": network.via(minio.url), "timeout": "2s"}
        small = {"segment_size": "64KiB", "max_bytes": "128KiB"}
        pod = own.pod(object_store=store, trace=small).start()
        work(pod, 300)
        assert first() == 0
        network.mend()
        eventually(first)
        pod.stop()
    assert own.verify_offline(pod) == pod.size()
    assert f"{own.shipped(pod)}/tile/entries/000" in minio.below(own.shipped(pod))


def test_the_hub_notices_a_cut_even_with_a_new_disk(own, minio):
    pod, hub = own.start("serve", "hub")
    hub.has_verified(pod)
    [record, *_] = work(pod, 3)
    settled(pod)
    hub.has_verified(pod)
    checkpoint = f"{own.shipped(pod)}/checkpoint"
    newest = minio.get(checkpoint)
    minio.put(checkpoint, minio.get(minio.below(f"{checkpoint}s/")[0]))

    eventually(lambda: hub.metric("aegis_fleet_faults", fault="cut") == 1)
    assert eventually(lambda: faults(hub)) == [(pod.origin, "cut")]
    assert hub.run("fleet", "verify", pod.origin).returncode == 1
    assert hub.ask("incident", "scope", record)["is_complete"] is False
    assert hub.lose_disk().start().member(pod)["fault"] == "cut"
    minio.put(checkpoint, newest)
    assert hub.member(pod)["fault"] is None


def test_the_hub_notices_a_fork_even_with_a_new_disk(own, minio):
    pod, hub = own.start("serve", "hub")
    pod.stop()
    twin = own.pod(object_store={"trace": f"s3://{own.bucket}/twin"})
    shutil.copytree(pod.data, twin.data, ignore=shutil.ignore_patterns("shipped"))
    work(pod.start(), 2)
    pod.stop()
    hub.has_verified(pod)
    hub.stop()

    work(twin.start(), 5)
    twin.stop()
    for name in minio.below(f"{own.bucket}/twin/"):
        minio.put(name.replace("/twin/", "/trace/"), minio.get(name))
    assert own.verify_offline(pod) == twin.size() > pod.size()

    assert hub.start().member(pod)["fault"] == "fork"
    assert eventually(lambda: faults(hub)) == [(pod.origin, "fork")]
    assert hub.lose_disk().start().member(pod)["fault"] == "fork"
    assert hub.run("fleet", "verify", pod.origin).returncode == 1


def test_a_log_that_has_shipped_nothing_yet_verifies(own):
    hub = own.pod("hub", object_store={"ship_every": "5m"}).start()
    result = hub.ask("fleet", "verify", hub.origin)
    assert result["error"] is None


def test_verifying_finds_a_changed_record_in_the_bucket(own, minio):
    pod, hub = own.start("serve", "hub")
    work(pod, 2)
    pod.stop()
    name = f"{own.shipped(pod)}/tile/entries/000.p/{hub.has_verified(pod)}"
    assert hub.ask("fleet", "verify", pod.origin)["error"] is None
    minio.put(name, minio.get(name).replace(b'"billing"', b'"support"'))
    done = hub.run("fleet", "verify", pod.origin)
    assert done.returncode == 1 and "FAILED" in done.stdout
