"""What the pages show, and that they work when empty, when long, by keyboard and on a phone."""

import re

from conftest import eventually
from playwright.sync_api import expect

from .conftest import PHONE, POLICIES, TOKENS

OVERFLOW = """() => [...document.querySelectorAll("html, main *")]
  .filter((it) => it.matches("html, .listing") ? it.scrollWidth > it.clientWidth
                                               : it.getBoundingClientRect().right > 360)
  .map((it) => it.tagName + "." + it.className)"""


def test_the_figures_lead_to_decisions_and_their_reasons(site, visit):
    site.start()
    assert [site.refund(amount)[0] for amount in [40, 41, 250, 9000]] == [200, 200, 200, 403]
    console = visit("ana")
    for figure in ["Decisions4", "Denied125%", "Would block125%"]:
        expect(console.main.locator(".figure").filter(has_text=figure)).to_have_count(1)
    console.shows("3 of 1000 calls in 1h", "95% within")

    console.main.get_by_role("link", name=re.compile("^Denied")).click()
    console.is_at("Decisions")
    expect(console.rows).to_have_count(1)
    console.rows.get_by_role("link").click()
    console.shows("Refunds over 5,000 are not allowed", "The call was refused")
    rule = console.region("Rules").get_by_role("listitem").first
    expect(rule).to_contain_text("refund-capDenies the call")
    rule.get_by_text("Its text").click()
    expect(rule.get_by_text('decimal("5000.0")')).to_be_visible()

    console.go("report")
    console.region("By rule").get_by_role("link", name="refunds-over-200").click()
    console.is_at("Decisions")
    expect(console.rows).to_have_text([re.compile("AllowedWould deny")])
    console.button("Clear").click()
    expect(console.rows).to_have_count(4)
    console.page.get_by_label("Agent").fill("mailer")
    console.page.keyboard.press("Enter")
    console.shows("No decision fits these filters")

    console.link("Try a call").click()
    console.page.get_by_label("Arguments, as JSON").fill('{"amount": 900}')
    console.page.get_by_label("Action").fill("pay.refund")
    console.button("Explain").click()
    console.shows("The call would wait for a person", "large-refundsHolds it for a person")
    assert len(site.tool.seen) == 3


def test_shadow_mode_and_candidate_rules_say_what_would_have_happened(site, visit, tmp_path):
    (tmp_path / "next").mkdir()
    (tmp_path / "next/main.cedar").write_text(POLICIES.replace("5000.0", "800.0"))
    site.start(more='mode = "shadow"\ncandidate_policies = "next"')
    assert [site.refund(amount)[0] for amount in [40, 900, 9000]] == [200, 200, 200]
    console = visit("vera", "report")
    expect(console.page.get_by_role("banner")).to_contain_text("Shadow mode")
    console.shows("Would block2", "They decide 1 call differently")
    expect(console.region("By rule")).to_contain_text("refund-cap")
    changed = console.region("Candidate rules").locator("tbody tr")
    expect(changed).to_contain_text("Would holdWould denyrefund-cap")
    changed.get_by_role("link").click()
    console.shows("In shadow mode, that is only recorded", "under the candidate rules")


def test_a_gateway_that_has_stopped_is_said_not_to_answer(site, visit):
    site.start().refund(1)
    console = visit("vera", "decisions")
    console.may_be_cut_off = True
    expect(console.rows).to_have_count(1)
    site.gateway.stop()
    expect(console.main.get_by_role("alert")).to_have_text("The gateway does not answer.")
    expect(console.rows).to_have_count(1)
    console.go("trace")
    console.is_at("This page cannot be shown")


def test_decisions_come_in_live_and_can_be_paused(site, visit):
    site.start().refund(1)
    console = visit()
    page = console.page
    page.clock.install()
    console.go("decisions")
    console.sign_in("vera")
    expect(console.rows).to_have_count(1)
    page.get_by_label("Rule").focus()
    site.refund(2)
    expect(console.rows).to_have_count(2)
    expect(page.get_by_label("Rule")).to_be_focused()

    console.button("Pause").click()
    site.ask(900)
    # The count of approvals is looked at less often than decisions are.
    count = page.get_by_role("link", name="Approvals 1")
    eventually(lambda: page.clock.run_for(10_000) or count.is_visible())
    expect(console.rows).to_have_count(2)
    console.button("Resume").click()
    expect(console.rows).to_have_count(3)


def test_long_listings_are_paged(site, visit):
    site.start().mislead("work")
    for number in range(55):
        site.write(f"notes/{number}", number)
    for number in range(30):
        site.ask(600 + number)
    console = visit("vera", "trace")
    for place, title, sizes in [
        ("decisions?action=write", "Decisions", [50, 5]),
        ("approvals", "Approvals", [25, 5]),
        ("memory?namespace=notes", "Memory", [50, 5]),
        ("quarantine", "Quarantine", [50, 5]),
    ]:
        console.go(place)
        console.is_at(title)
        expect(console.rows).to_have_count(sizes[0])
        first = console.rows.all_text_contents()
        console.button("Next").click()
        expect(console.rows).to_have_count(sizes[1])
        assert len({*first, *console.rows.all_text_contents()}) == sum(sizes)
        expect(console.button("Next")).to_be_disabled()
        console.button("Previous").click()
        expect(console.rows).to_have_text(first)


def test_each_empty_page_says_what_would_fill_it(site, visit):
    site.start()
    console = visit("root", "trace")
    for place, *texts in [
        ("", "No call or write is waiting", "Point an agent at the gateway"),
        ("decisions", "No decisions yet"),
        ("report", "No calls in this period", "@shadow"),
        ("approvals", "Nothing is waiting for approval", "@approval"),
        ("memory", "Items show here once an agent writes them"),
        ("quarantine", "Nothing is in quarantine", "quarantine = true"),
        ("incidents", "No incident is contained"),
        ("nowhere", "Nothing has this address"),
    ]:
        console.go(place)
        console.shows(*texts)


def test_the_trace_page_gives_a_checkpoint_and_tells_of_rejected_rules(site, visit, tmp_path):
    site.start().refund(1)
    (tmp_path / "policies/broken.cedar").write_text("permit (")
    console = visit("vera", "trace")
    for name in ["key", "checkpoint"]:
        with console.page.expect_download() as saved:
            console.button(f"Download the {name}").click()
        saved.value.save_as(tmp_path / saved.value.suggested_filename)
    command = console.main.get_by_text("aegis trace verify").inner_text().split()
    assert site.gateway.cli(*command[1:]).startswith("ok")
    console.shows("An edit to the rules was rejected", "Verified")


def test_a_batch_is_approved_by_keyboard_alone(site, visit):
    approval = site.start().ask(900)
    console = visit()
    page, keyboard = console.page, console.page.keyboard

    def reach(control, then, key="Tab"):
        control.wait_for()
        for _ in range(30):
            keyboard.press(key)
            if control.evaluate("it => it === document.activeElement"):
                expect(control).to_have_css("outline-style", "solid")
                return keyboard.press(then)
        raise AssertionError(f"{key} does not reach {control}")

    console.go("trace")
    expect(page.get_by_label("Operator token")).to_be_focused()
    keyboard.type(TOKENS["ana"] + "\n")
    expect(page.get_by_role("heading", name="Trace health")).to_be_focused()
    reach(page.get_by_role("link", name="Approvals"), "Enter", "Shift+Tab")
    expect(page.get_by_role("heading", name="Approvals")).to_be_focused()
    reach(page.get_by_label("Select all on this page"), "Space")
    reach(console.button("Approve 1"), "Enter")
    keyboard.press("Escape")
    expect(console.button("Approve 1")).to_be_focused()
    expect(console.dialog).to_have_count(0)
    keyboard.press("Enter")
    reach(console.button("Approve"), "Enter")
    console.shows("Nothing is waiting for approval")
    assert site.status_of(approval) == "approved"


def test_every_page_fits_a_phone(site, visit):
    poison = site.start().poison()
    site.refund(250)
    approval = site.ask(900, note="long" * 200)
    item = site.write("notes/a", "text", session="monday")["ref"]
    console = visit("ana", "trace", **PHONE, color_scheme="dark")
    for place, *texts in [
        ("", "Decisions over time", "refund-rate", "in quarantine", "Time to decide"),
        ("decisions", "mail.send"),
        (f"decisions/{poison}", "Allows the call"),
        ("try", "Nothing tried yet"),
        ("report", "refunds-over-200"),
        ("memory", "untrusted"),
        ("quarantine", "Review"),
        (f"memory/{item}", "History", "Version 1"),
        ("incidents", "Start from a complaint"),
        (f"origin/{poison}", "A tool's reply"),
        (f"incidents/{poison}", "Lineage"),
        ("trace", "Public key"),
    ]:
        console.go(place)
        console.shows(*texts)
        assert console.page.evaluate(OVERFLOW) == [], place

    console.button("Menu").tap()
    console.page.get_by_role("link", name="Approvals").tap()
    console.shows("Not all shown here")
    assert console.page.evaluate(OVERFLOW) == []
    console.link("billing: pay.refund").tap()
    console.button("Approve").tap()
    console.shows("Approved by ana")
    assert console.page.evaluate(OVERFLOW) == []
    assert site.status_of(approval) == "approved"
