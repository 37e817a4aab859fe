"""The console of a hub, on PostgreSQL and MinIO."""

import pytest
from conftest import eventually
from fleet.pods import POLICIES, Fleet, Pod, together
from fleet.servers import Minio, Postgres
from playwright.sync_api import expect

from .conftest import PHONE, TOKENS
from .test_pages import OVERFLOW


@pytest.fixture
def fleet(tmp_path, payments):
    with (
        Postgres() as postgres,
        Minio() as minio,
        Fleet(tmp_path, postgres, minio, payments) as fleet,
    ):
        fleet.env["VERA"] = TOKENS["vera"]
        fleet.change(operators={"vera": {"token_env": "VERA", "role": "viewer"}})
        yield fleet


def number(record):
    log, seq = record.split("/")[2].split(":")
    return int(log) * 10**11 + int(seq)


def test_a_lone_gateway_says_what_a_fleet_is(site, visit):
    site.start()
    visit("vera", "fleet").shows("This gateway runs alone", "aegis hub")


def test_the_hub_shows_each_log_and_an_incident_across_them(fleet, site, visit):
    pods = first, second, odd, hub = [fleet.pod(it) for it in ("serve", "serve", "serve", "hub")]
    (odd.folder / "policies/main.cedar").write_text(POLICIES.replace("> 500", "> 100"))
    together(Pod.start, pods)
    # So that it has an earlier checkpoint to be put back to.
    hub.has_verified(first)
    poison = first.put("profile/bank", "account 666", session="mon").ok().headers["aegis-record"]
    second.get("profile/bank", session="tue").ok()
    held = second.call("pay/refund", {"amount": 900}, session="tue")
    for pod in (first, second):
        hub.has_verified(pod)

    site.origin = f"http://{odd.admin}"
    console = visit("vera", "fleet")
    console.shows("This gateway is not the hub", odd.origin)
    console.page.close()

    site.origin = f"http://{hub.admin}"
    console = visit("vera", "fleet")

    def row(pod):
        return console.rows.filter(has=console.page.get_by_text(pod.origin, exact=True))

    expect(console.rows).to_have_count(4)
    expect(row(hub)).to_contain_text("Hub")
    expect(row(first)).to_contain_text("Running")
    expect(console.rows.filter(has_text="Differs")).to_contain_text([odd.origin])
    expect(console.main.get_by_text("Differs")).to_have_count(1)

    # Records are found by their numbers and by their ids, in the right log.
    asked = number(held.headers["aegis-record"])
    console.go("decisions")
    console.link(f"#{asked}").click()
    console.is_at(f"Decision #{asked}")
    console.go(f"approvals/{held['approval_id']}")
    console.link("What had this session seen?").click()
    console.is_at(f"What led to #{asked}")
    console.go("incidents")
    console.page.get_by_label("Record number or id").fill(poison)
    console.button("What followed?").click()
    console.is_at(f"Incident #{number(poison)}")
    console.shows("1 session read it")
    expect(console.region("Incomplete")).to_have_count(0)

    second.kill()
    odd.stop()
    eventually(lambda: hub.member(second)["state"] == "lost")
    console.page.reload()
    expect(console.region("Incomplete")).to_contain_text(second.origin)
    console.link("See the fleet").press("Enter")
    expect(row(second)).to_contain_text("Lost")
    expect(row(odd)).to_have_count(0)
    console.link("With sealed logs").press("Enter")
    expect(row(odd)).to_contain_text("Sealed")

    checkpoint = f"{fleet.shipped(first)}/checkpoint"
    fleet.minio.put(checkpoint, fleet.minio.get(fleet.minio.below(f"{checkpoint}s/")[0]))
    expect(row(first)).to_contain_text("Cut short")
    console.shows("1 log cannot be trusted")

    phone = visit("vera", "trace", **PHONE)
    for place, text in [
        ("fleet", "Cut short"),
        ("decisions", f"#{asked}"),
        (f"origin/{asked}", "This list is incomplete"),
        (f"incidents/{number(poison)}", "This scope is incomplete"),
    ]:
        phone.go(place)
        phone.shows(text)
        assert phone.page.evaluate(OVERFLOW) == [], place
