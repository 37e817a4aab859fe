"""Chromium on the console that the real gateway serves.

Every test fails on an error in the browser's log, a breach of the content security policy, or a
request to another origin.
"""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import TOKEN
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
TOKENS = {name: f"{name}-token-0123456789" for name in ["mailer", "ana", "omar", "vera", "root"]}
SETTINGS = """
agents.mailer.token_env = "mailer"
operators.ana = {{ token_env = "ana", role = "approver", groups = ["risk"] }}
operators.omar = {{ token_env = "omar", role = "approver", groups = ["legal"] }}
operators.vera = {{ token_env = "vera", role = "viewer" }}
operators.root = {{ token_env = "root", role = "admin" }}
memory.notes = {{ tier = "persistent", quarantine = true }}
upstreams.search = {{ url = "{url}", labels = ["untrusted"] }}
upstreams.mail = {{ url = "{url}", tools.send.route = "POST /messages" }}
upstreams.pay.url = "{url}"
upstreams.pay.tools.refund = {{ route = "POST /refunds", input = {{ amount = "decimal" }} }}
incidents.capture = true
approvals.hold = "{hold}"
limits = [{{ id = "refund-rate", actions = ["pay.refund"], calls = 1000, per = "1h" }}]
"""
POLICIES = """
@id("agents-may-work")
permit (principal, action, resource) unless { action == Action::"reveal" };

@id("refund-cap") @reason("refunds over 5,000 are not allowed")
forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount.greaterThan(decimal("5000.0")) };

@id("large-refunds") @approval("risk") @reason("refunds over 500 need a person's approval")
forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount.greaterThan(decimal("500.0")) };

@id("refunds-over-200") @shadow
forbid (principal, action == Action::"pay.refund", resource)
when { context.input.amount.greaterThan(decimal("200.0")) };
"""
REPORT_BREACHES = """
addEventListener("securitypolicyviolation", (it) => console.error("CSP: " + it.violatedDirective));
"""


class Site:
    """A running gateway, and what its agents do."""

    def __init__(self, gateway, tool):
        self.gateway, self.tool = gateway, tool

    def start(self, hold="0s", more="", policies=POLICIES):
        settings = SETTINGS.format(url=self.tool.url, hold=hold) + more
        self.gateway.start(settings, policies, **TOKENS)
        self.origin = f"http://{self.gateway.admin}"
        return self

    def call(self, method, path, body=None, agent="billing", session="work"):
        headers = {
            "authorization": f"Bearer {TOKENS.get(agent, TOKEN)}",
            "aegis-session": session,
            "content-type": "application/json",
        }
        status, reply = self.gateway.send(method, path, body, headers=headers)
        return status, json.loads(reply)

    def refund(self, amount, **more):
        return self.call("POST", "/pay/refunds", {"amount": amount, **more})

    def ask(self, amount, **more):
        """Makes a call that needs a person, and gives its approval's id."""
        return self.refund(amount, **more)[1]["approval_id"]

    def status_of(self, approval):
        return self.call("GET", f"/v1/approvals/{approval}")[1]["status"]

    def write(self, item, value, **who):
        status, reply = self.call("PUT", f"/v1/memory/{item}", {"value": value}, **who)
        assert status in (200, 201), reply
        return reply

    def read(self, item, **who):
        return self.call("GET", f"/v1/memory/{item}", **who)[1].get("value")

    def mislead(self, session):
        assert self.call("POST", "/search/page", {}, session=session)[0] == 200

    def poison(self):
        """A page misleads one agent, and another sends mail. Gives the bad write's record."""
        self.write("profile/bank", "account 1", session="sunday")
        self.mislead("monday")
        bad = self.write("profile/bank", "account 666", session="monday")
        wednesday, thursday = ({"agent": "mailer", "session": day} for day in ["wed", "thu"])
        self.write("profile/reminder", self.read("profile/bank", **wednesday), **wednesday)
        text = self.read("profile/reminder", **thursday)
        for name in ["ben", "chen", "dara"]:
            mail = {"to": f"{name}@example.com", "text": text}
            assert self.call("POST", "/mail/messages", mail, **thursday)[0] == 200
        return bad["provenance"]["record"].split(":")[-1]

    def operations(self, action):
        records = self.gateway.records()
        return [it for it in records if it["kind"] == "operator" and it["action"] == action]


class Console:
    """One browser profile."""

    def __init__(self, browser, site, **options):
        self.site, self.faults, self.refusals = site, [], set()
        self.may_be_cut_off = False
        self.context = browser.new_context(**{"viewport": {"width": 1360, "height": 900}} | options)
        self.context.add_init_script(REPORT_BREACHES)
        self.page = self.context.new_page()
        self.page.on("console", self.logged)
        self.page.on("pageerror", lambda error: self.faults.append(str(error)))
        self.page.on("dialog", lambda dialog: self.faults.append(f"a dialog: {dialog.message}"))
        self.page.on("request", self.requested)
        self.main = self.page.get_by_role("main")
        self.dialog = self.page.get_by_role("dialog")
        self.rows = self.main.locator("tbody tr")

    def logged(self, message):
        if self.may_be_cut_off and "net::ERR_" in message.text:
            return
        status = re.match(r"Failed to load resource: .* status of (\d+)", message.text)
        if message.type == "error" and not (status and int(status[1]) in self.refusals):
            self.faults.append(f"{message.text} at {message.location['url']}")

    def requested(self, request):
        if not request.url.removeprefix("blob:").startswith(f"{self.site.origin}/"):
            self.faults.append(f"a request to {request.url}")

    def go(self, place=""):
        """Returns once the last page is gone, so that its text cannot pass for the next one's."""
        last = self.page.query_selector(".frame h1")
        self.page.goto(f"{self.site.origin}/console/#/{place}")
        if last:
            last.wait_for_element_state("hidden")

    def sign_in(self, operator):
        self.page.get_by_label("Operator token").fill(TOKENS[operator])
        self.button("Sign in").click()
        expect(self.page.get_by_label("Operator token")).to_have_count(0)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.main.get_by_role("link", name=name, exact=True)

    def region(self, name):
        return self.main.get_by_role("region", name=name, exact=True)

    def confirm(self, verb, comment=""):
        self.dialog.get_by_label("Comment").fill(comment)
        self.dialog.get_by_role("button", name=verb, exact=True).click()
        expect(self.dialog).to_have_count(0)

    def shows(self, *texts):
        for text in texts:
            expect(self.main).to_contain_text(text)

    def is_at(self, title):
        expect(self.page.get_by_role("heading", level=1)).to_have_text(title)


# Playwright holds the thread's event loop, which other packages' tests need back.
@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on PATH"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def site(gateway, payments):
    return Site(gateway, payments)


@pytest.fixture
def visit(browser, site):
    """Opens a place in a new profile, signed in if an operator is named."""
    consoles = []

    def visit(operator=None, place="", **options):
        consoles.append(console := Console(browser, site, **options))
        if operator:
            console.go(place)
            console.sign_in(operator)
        return console

    yield visit
    for console in consoles:
        console.context.close()
    assert [fault for console in consoles for fault in console.faults] == []


@pytest.fixture
def background(gateway):
    pool = ThreadPoolExecutor()
    yield pool
    # A call that is still held ends when the gateway stops.
    pool.shutdown(wait=False)
