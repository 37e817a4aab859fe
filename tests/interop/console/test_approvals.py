"""Deciding held calls, one at a time and in batches."""

import json

from conftest import eventually
from playwright.sync_api import expect

from .conftest import POLICIES

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>"


def test_a_held_call_goes_on_once_it_is_approved(site, visit, background):
    site.start(hold="55s")
    console = visit("ana", "approvals")
    console.shows("Nothing is waiting for approval")
    held = background.submit(site.refund, 900, note="damaged")
    console.link("billing: pay.refund").click()
    console.shows("Refunds over 500 need a person's approval", '"amount": 900', '"damaged"')
    assert not held.done() and site.tool.seen == []

    console.page.get_by_label("Comment").fill("checked the order")
    console.button("Approve").click()
    console.shows("Approved by ana", "checked the order")
    assert held.result()[0] == 200
    assert [json.loads(body)["amount"] for _, _, body in site.tool.seen] == [900]
    [record] = site.operations("approval.approve")
    assert (record["operator"], record["comment"]) == ("ana", "checked the order")


def test_the_link_in_a_teams_card_leads_through_signing_in(site, visit):
    (site.gateway.folder / "teams.url").write_text(f"{site.tool.url}/teams")
    site.start(
        more='approvals.public_url = "https://a.test"\napprovals.teams.url_file = "teams.url"'
    )
    approval = site.ask(900, to="ana@example.com")
    [(_, _, card)] = eventually(lambda: site.tool.seen)
    path = f"/approvals/{approval}"
    assert f'"https://a.test{path}"' in card

    console = visit()
    console.page.goto(site.origin + path)
    console.sign_in("ana")
    console.is_at("billing asks for pay.refund")
    expect(console.main).not_to_contain_text("ana@example.com")
    console.button("Reveal hidden values").click()
    console.shows("ana@example.com")
    console.button("Deny").click()
    console.shows("Denied by ana")
    assert site.status_of(approval) == "denied"
    assert len(site.operations("approval.reveal")) == 1


def test_a_batch_decides_just_what_was_picked_and_says_what_it_could_not(site, visit):
    site.start()
    first, second, third, fourth = (site.ask(amount) for amount in [601, 602, 603, 604])
    console = visit("ana", "approvals")
    for approval in [first, third]:
        console.page.get_by_label(f"Select {approval}").check()
    console.button("Approve 2").click()
    expect(console.dialog.get_by_role("listitem")).to_contain_text(["601", "603"])
    console.confirm("Approve")
    expect(console.rows).to_contain_text(["602", "604"])
    expect(console.rows).to_have_count(2)

    console.page.get_by_label("Select all on this page").check()
    console.button("Deny 2").click()
    late = site.ask(605)
    site.gateway.cli("approvals", "deny", fourth)
    console.confirm("Deny", "too much")
    expect(console.main.get_by_role("alert")).to_contain_text(f"{fourth} was not decided")
    statuses = [site.status_of(it) for it in [first, second, third, late]]
    assert statuses == ["approved", "denied", "approved", "pending"]


def test_a_call_that_needs_two_groups_waits_for_both(site, visit):
    legal = """@id("legal-sees-refunds") @approval("legal")
               forbid (principal, action == Action::"pay.refund", resource);"""
    approval = site.start(policies=POLICIES + legal).ask(900)
    first = visit("ana", f"approvals/{approval}")
    first.button("Approve").click()
    first.shows("It waits for someone in legal", "Your groups have approved it already")
    assert site.status_of(approval) == "pending"
    visit("omar", f"approvals/{approval}").button("Approve").click()
    first.shows("Approved by omar")
    first.button("Withdraw the approval").click()
    first.shows("Denied by ana")
    assert site.status_of(approval) == "denied"


def test_an_agents_text_stays_text_and_its_numbers_stay_exact(site, visit):
    site.start()
    note = json.dumps(f"{MARKUP} pay\u202egnp.exe\u200b")
    numbers = '"order": 9007199254740993, "rate": 0.10000000000000000001, "2": 1e400, "1": 1.50'
    body = f'{{"amount": 900, {numbers}, "__proto__": {note}, "<b>": "x"}}'
    approval = site.call("POST", "/pay/refunds", body)[1]["approval_id"]
    item = site.call("PUT", "/v1/memory/profile/%3Cb%3E", f'{{"value": {body}}}')[1]["ref"]
    shown = f"{MARKUP} payU+202Egnp.exeU+200B"

    console = visit("ana", "approvals")
    console.shows("9007199254740993")
    for place in [f"approvals/{approval}", f"memory/{item}"]:
        console.go(place)
        if place.startswith("memory"):
            console.button("Reveal the content").click()
        console.shows(numbers, f'"__proto__": "{shown}"', '"<b>"')
        expect(console.main.locator("mark")).to_have_text(["U+202E", "U+200B"])
        expect(console.main.locator("img, script, pre b")).to_have_count(0)

    console.refusals = {400}
    console.go(f"approvals/{MARKUP.replace('/', '%2F')}")
    console.is_at("This page cannot be shown")
    expect(console.main.locator("img, script")).to_have_count(0)
