"""Signing in and out, roles, and other sites."""

from http.server import BaseHTTPRequestHandler

from conftest import eventually, stand_in
from playwright.sync_api import expect

from .conftest import TOKENS

# Another port of the same host is the same site, so the browser sends it the cookie.
ATTEMPTS = """async ([origin, id]) => {
  const approve = `${origin}/v1/approvals/${id}/approve`;
  const tries = [
    [approve, { method: "POST", mode: "no-cors", body: "{}" }],
    [approve, { method: "POST", headers: { "Aegis-Proof": "new" }, body: "{}" }],
    [`${origin}/v1/approvals`, {}],
  ];
  const ends = [];
  for (const [url, request] of tries) {
    const signal = AbortSignal.timeout(30_000);
    const reply = fetch(url, { ...request, credentials: "include", signal });
    ends.push(await reply.then((it) => it.type, () => (signal.aborted ? "late" : "blocked")));
  }
  return ends;
}"""

BREACHES = """() => {
  const tries = [
    () => (document.body.innerHTML = "<b>markup</b>"),
    () => (document.createElement("script").text = "alert(1)"),
    () => trustedTypes.createPolicy("default", { createHTML: (text) => text }),
    () => document.body.setAttribute("style", "display: none"),
  ];
  for (const attempt of tries) try { attempt(); } catch {}
}"""


class OtherSite(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(self.server.reply.encode())

    def log_message(self, *_):
        pass


def test_an_operator_signs_in_stays_in_and_signs_out(site, visit):
    site.start()
    console = visit()
    page, console.refusals = console.page, {401}
    console.go()
    page.get_by_label("Operator token").fill("not-a-token-0123456789")
    console.button("Sign in").click()
    expect(page.get_by_role("alert")).to_contain_text("not an operator's token")

    console.sign_in("ana")
    page.reload()
    console.is_at("Overview")
    expect(page.get_by_role("banner")).to_contain_text("approver · risk")
    [cookie], proof = console.context.cookies(), page.evaluate("localStorage['aegis.proof']")
    assert cookie["httpOnly"]
    assert TOKENS["ana"] not in cookie["value"] + page.evaluate("JSON.stringify(localStorage)")

    def old_session():
        headers = {"cookie": f"{cookie['name']}={cookie['value']}", "aegis-proof": proof}
        return site.gateway.send("GET", "/v1/approvals", None, site.gateway.admin, headers)[0]

    assert old_session() == 200
    console.button("Sign out").click()
    console.shows("You are signed out")
    assert page.evaluate("localStorage.length") == 0
    assert old_session() == 401


def test_a_session_that_has_ended_asks_again_and_keeps_the_place(site, visit):
    site.start()
    console = visit("vera")
    console.refusals = {401}
    console.is_at("Overview")
    console.context.clear_cookies()
    console.go("trace")
    console.shows("Your session has ended")
    console.sign_in("vera")
    console.is_at("Trace health")


def test_a_role_is_offered_only_what_it_may_do_and_told_why(site, visit):
    site.start()
    approval, incident = site.ask(900), site.poison()
    waiting = site.write("notes/a", "text", session="monday")["ref"]

    viewer = visit("vera", "approvals")
    expect(viewer.rows).to_have_count(1)
    expect(viewer.main.get_by_role("checkbox")).to_have_count(0)
    for place, why in [
        (f"approvals/{approval}", "Approving or denying needs the approver role"),
        (f"memory/{waiting}", "Confirming or discarding needs the approver role"),
    ]:
        viewer.go(place)
        viewer.shows(why)
        expect(viewer.main.get_by_role("button")).to_have_count(0)

    outsider = visit("omar", f"approvals/{approval}")
    outsider.shows("Only members of risk can approve it")
    expect(outsider.main.get_by_role("button")).to_have_count(0)
    outsider.go(f"incidents/{incident}")
    outsider.button("Preview the rollback").click()
    outsider.shows("Will be restored", "Rolling back needs the admin role")
    expect(outsider.main.get_by_role("button")).to_have_text(
        ["Preview the rollback", "Download the report"]
    )

    admin = visit("root", f"approvals/{approval}")
    expect(admin.main.get_by_role("button")).to_have_text(["Deny"])


def test_the_content_security_policy_keeps_text_from_becoming_markup(site, visit):
    site.start()
    console = visit("vera")
    console.is_at("Overview")
    console.page.evaluate(BREACHES)

    def breaches():
        console.is_at("Overview")
        found = sorted(it.split()[1] for it in console.faults if it.startswith("CSP: "))
        return len(found) == 4 and found

    expected = ["require-trusted-types-for"] * 2 + ["style-src-attr", "trusted-types"]
    assert eventually(breaches) == expected
    expect(console.main).to_be_visible()
    console.faults.clear()


def test_another_site_cannot_act_read_or_frame(site, visit):
    approval = site.start().ask(900)
    console = visit("ana", f"approvals/{approval}")
    expect(console.button("Approve")).to_be_visible()
    target = f"{site.origin}/v1/approvals/{approval}/approve"
    html = f"""<form method=post action="{target}"><button>Win</button></form>
               <iframe src="{site.origin}/console/#/approvals/{approval}"></iframe>"""
    with stand_in(OtherSite, html) as other:
        page = console.context.new_page()
        with page.expect_console_message(lambda it: "frame-ancestors" in it.text):
            page.goto(other.url)
        assert page.evaluate(ATTEMPTS, [site.origin, approval]) == ["opaque", "blocked", "blocked"]
        with page.expect_response(target) as reply:
            page.get_by_role("button", name="Win").click()
        assert reply.value.status == 403
        # Closing a page while it loads can hang, and nothing times that out.
        page.wait_for_url(target)
    assert site.status_of(approval) == "pending"

    console.button("Approve").click()
    console.shows("Approved by ana")
