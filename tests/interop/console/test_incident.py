"""Memory's provenance and quarantine, and an incident from a complaint to its report."""

from playwright.sync_api import expect


def test_an_analyst_follows_an_incident_and_rolls_it_back(site, visit, tmp_path):
    poison = site.start().poison()
    console = visit("root", "incidents")
    console.page.get_by_label("Exact value").fill("chen@example.com")
    console.button("Find calls").click()
    console.link("What led to this?").click()
    console.link("Go further back").click()
    cause = console.rows.filter(has_text="billing").filter(has_text="untrusted")
    cause.get_by_role("link", name="What followed?").click()

    console.is_at(f"Incident #{poison}")
    lineage = console.region("Lineage")
    boxes = ["billing wrote to profile", "1 session read it", "write profile", "1 session read it"]
    expect(lineage.locator(".node strong")).to_have_text([*boxes, "mail.send"])
    expect(lineage.locator(".node").last).to_contain_text("Cannot be undonemail.send3 done")
    expect(lineage.locator("svg path")).to_have_count(4)

    console.button("Contain…").click()
    console.confirm("Contain")
    console.shows("2 sessions suspended")
    assert site.call("GET", "/v1/memory/profile", agent="mailer", session="thu")[0] == 403

    console.button("Preview the rollback").click()
    console.shows("Will be restored", "To version 1", "Will be deleted")
    console.button("Roll back 2 items…").click()
    console.button("Cancel").click()
    assert [it["apply"] for it in site.operations("incident.rollback")] == [False]
    console.button("Roll back 2 items…").click()
    console.confirm("Roll back", "wrong bank details")
    console.shows("Rolled back: 1 restored, 1 deleted")
    assert site.read("profile/bank", session="friday") == "account 1"
    assert site.read("profile/reminder", session="friday") is None
    assert site.operations("incident.rollback")[-1]["comment"] == "wrong bank details"

    with console.page.expect_download() as report:
        console.button("Download the report").click()
    report.value.save_as(tmp_path / "report.html")
    assert site.gateway.cli("trace", "verify", "--report", "report.html").startswith("ok")
    with console.page.expect_download() as recipients:
        console.button("Download the recipients").click()
    assert "dara@example.com" in recipients.value.path().read_text()

    console.button("Resume the sessions…").click()
    console.confirm("Resume the sessions")
    assert site.call("GET", "/v1/memory/profile", agent="mailer", session="thu")[0] == 200
    assert len(site.operations("incident.scope")) == 1


def test_an_items_history_leads_to_a_lineage_that_can_be_narrowed(site, visit):
    poison = site.start().poison()
    console = visit("vera", "memory?namespace=profile")
    expect(console.rows).to_have_count(2)
    console.page.get_by_label("Key").fill("bank")
    console.button("Find").click()
    expect(console.region("Version 2")).to_contain_text("untrusted")
    console.link("Version 1").click()
    expect(console.region("Version 1")).to_contain_text("LabelsNone")
    console.link("Version 2").click()
    console.region("Version 2").get_by_role("link", name="What followed?").click()
    console.is_at(f"Incident #{poison}")

    reads = [it["seq"] for it in site.gateway.records() if it.get("action") == "read"]
    console.main.get_by_text("Narrow it").click()
    console.page.get_by_label("Harmless records").fill(str(reads[-1]))
    console.button("Draw again").click()
    expect(console.main.locator(".node")).to_have_count(3)
    console.button("Preview the rollback").click()
    console.shows("Will be restored")
    assert site.operations("incident.rollback")[0]["query"]["exclude"] == reads[-1:]


def test_a_write_in_quarantine_is_read_and_then_confirmed_or_discarded(site, visit):
    site.start().mislead("monday")
    good, bad = (site.write(f"notes/{it}", it, session="monday")["ref"] for it in ["good", "bad"])
    console = visit("ana")
    console.main.get_by_role("link", name="2 memory writes in quarantine").click()
    for left, item, text, verb in [(2, good, "good", "Confirm"), (1, bad, "bad", "Discard")]:
        expect(console.link("Review")).to_have_count(left)
        row = console.rows.filter(has=console.page.get_by_title(item))
        row.get_by_role("link", name="Review").click()
        console.button("Reveal the content").click()
        console.shows(f'Value"{text}"')
        console.button(verb).click()
        console.confirm(verb)
        console.shows(f"{verb}edBy an operator")
        console.go("quarantine")
    console.shows("Nothing is in quarantine")
    assert [site.read(f"notes/{key}") for key in ["good", "bad"]] == ["good", None]


def test_a_false_alarm_is_undone_released_and_cleared(site, visit):
    poison = site.start().poison()
    site.gateway.cli("incident", "contain", poison, "--apply")
    console = visit("root", "incidents")
    console.link(f"Incident #{poison}").click()
    console.button("Release everything…").click()
    console.confirm("Release everything")
    console.shows("Not contained")
    assert site.read("profile/bank", session="friday") == "account 666"

    def roll_back():
        console.button("Preview the rollback").click()
        console.button("Roll back 2 items…").click()
        console.confirm("Roll back")
        return site.read("profile/bank", session="friday")

    assert roll_back() == "account 1"
    console.link("Undo this rollback").click()
    console.shows("An operator's")
    assert roll_back() == "account 666"

    console.go("memory?namespace=profile")
    console.page.get_by_label("Key").fill("bank")
    console.button("Find").click()
    console.button("Clear untrusted").click()
    console.confirm("Clear")
    console.shows("LabelsNone")
