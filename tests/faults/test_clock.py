"""A wall clock that libfaketime steps either way, while the gateway runs or across a restart.

Whatever should last here lasts for 12 hours at most, so each step forward passes its end.
"""

import json
import re
import time
from collections import namedtuple
from pathlib import Path

import pytest
from soak_gateway import PERMIT, Gateway, eventually, replace
from soak_servers import counting

Step = namedtuple("Step", "days restart")
QUICK = [Step(365, False), Step(-1, True)]
STEPS = [Step(days, False) for days in (1, 365, -1, -365)]
STEPS += [Step(days, True) for days in (-1, -365)]
# It cannot be told from a long stop, so windows do run out. Still, nothing may be lost.
AHEAD_AT_A_START = Step(365, True)

SETTINGS = """
trace = {{ retention = "12h", segment_size = "64KiB", timeout = "60s" }}
journal.history_retention = "12h"
handles.retention = "12h"
sessions.retention = "12h"
approvals = {{ hold = "0s", expire = "{approval}" }}
limits = [
  {{ id = "rate", actions = ["pay.ping"], calls = 2, per = "12h" }},
  {{ id = "budget", actions = ["pay.refund"], cost = 10, per = "12h" }},
  {{ id = "roomy", actions = ["pay.other"], calls = 1000000, per = "12h" }},
]
[memory]
profile.ttl = "12h"
drafts = {{ tier = "scratch", ttl = "12h" }}
events = {{ tier = "log", retention = "12h" }}
notes = {{ tier = "vector", dimensions = 2, ttl = "12h" }}
files = {{ tier = "blob", ttl = "12h" }}
[upstreams]
crm = {{ url = "{url}", labels = ["untrusted"] }}
store = {{ kind = "langgraph", url = "{url}", undo = true, undo_retention = "12h" }}
pay.url = "{url}"
[upstreams.pay.tools]
ping.route = "POST /ping"
other.route = "POST /other"
payout.route = "POST /payout"
refund = {{ route = "POST /refund", cost = 5 }}
order = {{ route = "POST /order", once = {{ arguments = ["/id"], within = "12h" }} }}
"""
POLICIES = """
@approval forbid (principal, action == Action::"pay.payout", resource);
@sanitize forbid (principal, action == Action::"receive", resource == Upstream::"crm");
"""
VALUE = "marmalade"
ITEM = {"namespace": ["notes"], "key": "k"}
REPLIES = {
    ("GET", "/customer"): {"email": "ana@example.com"},
    ("GET", "/store/items"): ITEM | {"value": {"text": VALUE}},
    ("POST", "/store/items/search"): {"items": []},
}
ALLOWED = {"/ping": 2, "/refund": 2, "/order": 1}


def pytest_generate_tests(metafunc):
    def name(step):
        return f"{step.days:+}d_{'across_a_restart' if step.restart else 'while_running'}"

    if "step" in metafunc.fixturenames:
        steps = QUICK if metafunc.config.getoption("--quick") else STEPS
        metafunc.parametrize("step", steps, ids=name)


class Stepped(Gateway):
    """A gateway whose wall clock can be set. Its monotonic clock is left alone."""

    def __init__(self, folder, upstream, approval="6h"):
        self.upstream, self.offset = upstream, folder / "offset"
        self.offset.write_text("+0d")
        super().__init__(
            folder,
            SETTINGS.format(url=upstream.url, approval=approval),
            PERMIT + POLICIES,
            LD_PRELOAD=str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
            FAKETIME_TIMESTAMP_FILE=str(self.offset),
            FAKETIME_NO_CACHE="1",
            DONT_FAKE_MONOTONIC="1",
            NO_FAKE_STAT="1",
        )

    def kill(self):
        super().kill()
        # libfaketime removes these only at a clean exit.
        for name in ("faketime_shm", "sem.faketime_sem"):
            Path(f"/dev/shm/{name}_{self.process.pid}").unlink(missing_ok=True)

    def set_clock(self, days, restart=False):
        if restart:
            self.stop()
        replace(self.offset, f"{days:+}d")
        if restart:
            self.start()

    def expect(self, status, *request):
        got, reply = self.send(*request)
        assert got == status, reply
        return json.loads(reply)

    def spend(self):
        """Asks for more than is allowed, and gives how often each tool has run so far."""
        for path, most in ALLOWED.items():
            for _ in range(most + 1):
                self.send("POST", f"/pay{path}", {"id": 7})
        return {path: self.upstream.seen[path] for path in ALLOWED}

    def ask(self, amount):
        return self.expect(403, "POST", "/pay/payout", {"amount": amount})["approval_id"]

    def issue(self, ttl):
        token = self.cli("token", "issue", "--agent", "billing", "--ttl", ttl).strip()
        return {"authorization": f"Bearer {token}"}

    def work(self):
        """What goes on at any time: calls, new segments, a scrape, an operator, a compaction."""

        def saved():
            ledger = self.folder / "data/index/counters"
            return ledger.read_bytes() if ledger.exists() else b""

        # The counters are saved after each new segment. The first may hold nothing of this time.
        for _ in range(2):
            before, newest = saved(), self.segments()[-1]
            while self.segments()[-1] == newest:
                self.expect(200, "POST", "/pay/other", {f"field{n}": n for n in range(32)})
            eventually(lambda before=before: saved() != before)
        self.expect(200, "POST", "/v1/memory/events/k", {"value": "later"})
        self.metric("aegis_limit_used")
        self.cli("token", "list")
        self.cli("compact")


@pytest.fixture
def upstream():
    with counting(REPLIES) as server:
        yield server


@pytest.fixture
def gateway(tmp_path, upstream):
    with Stepped(tmp_path, upstream) as gateway:
        yield gateway


def test_a_step_forward_is_noticed(gateway):
    """It also shows that libfaketime reaches the gateway."""
    gateway.set_clock(1)
    eventually(lambda: gateway.metric("aegis_clock_doubted") == 1)
    eventually(lambda: "clock_jumped" in gateway.cli("trace", "list", "--json"))
    gateway.set_clock(0)
    eventually(lambda: gateway.metric("aegis_clock_doubted") == 0)
    print("deletion paused a day ahead, and went on when the clock was back")


def test_a_step_gives_no_room(gateway, step):
    assert gateway.spend() == ALLOWED
    gateway.set_clock(*step)
    ran = gateway.spend()
    print(f"ran {ran}")
    assert ran == ALLOWED


def test_what_is_spent_during_a_step_counts_for_its_window(gateway, step):
    gateway.set_clock(*step)
    assert gateway.spend() == ALLOWED
    gateway.set_clock(0)
    ran = gateway.spend()
    wait = gateway.expect(429, "POST", "/pay/ping", {})["retry_after"]
    print(f"ran {ran}; room comes back in {wait / 3600:.1f} h")
    assert ran == ALLOWED
    assert wait <= 13 * 3600


def test_nothing_is_granted_twice_once_the_clock_is_back(gateway, step):
    approval = gateway.ask(900)
    gateway.cli("approvals", "approve", approval)

    def spend():
        gateway.send("POST", f"/v1/approvals/{approval}/resume")
        gateway.send("POST", "/pay/payout", {"amount": 900})
        return gateway.spend() | {"/payout": gateway.upstream.seen["/payout"]}

    allowed = ALLOWED | {"/payout": 1}
    assert spend() == allowed
    gateway.set_clock(*step)
    gateway.work()
    gateway.set_clock(0)
    back = spend()
    gateway.set_clock(0, restart=True)
    restarted = spend()
    print(f"ran {back}, and after a restart {restarted}")
    assert back == restarted == allowed


def test_what_has_expired_stays_expired(tmp_path, upstream, step):
    """The clock goes back: by the step, or from a step forward to the right time."""
    with Stepped(tmp_path, upstream, approval="1s") as gateway:
        gateway.set_clock(max(step.days, 0))
        token, approval = gateway.issue("1s"), gateway.ask(900)

        def look():
            status, reply = gateway.send("GET", f"/v1/approvals/{approval}")
            is_open = status == 200 and json.loads(reply)["status"] != "expired"
            is_good = gateway.send("POST", "/pay/other", {}, token)[0] != 401
            return ["approval"] * is_open + ["token"] * is_good

        eventually(lambda: not look())
        gateway.set_clock(min(step.days, 0), step.restart)
        alive = look()
    print(f"alive again: {alive}")
    assert not alive


def keep_things(gateway):
    """Stores one of each sort, and gives for each a function that says whether it is there."""

    def shows(text, *request):
        return lambda: (reply := gateway.send(*request))[0] == 200 and text in reply[1]

    def write(method, path, **more):
        return gateway.expect(200, method, f"/v1/memory/{path}", {"value": VALUE, **more})

    replaced = write("PUT", "profile/k")["ref"]
    write("PUT", "profile/k")
    write("PUT", "drafts/k")
    write("POST", "events/k")
    write("PUT", "notes/k", vector=[1, 0])
    blob = write("POST", "files")["key"]
    session = {"aegis-session": "monday"}
    customer = gateway.expect(200, "GET", "/crm/customer", None, session)
    assert customer["email"].startswith("email_h1_")
    gateway.expect(200, "PUT", "/store/store/items", ITEM | {"value": {"text": "new"}})
    token, approval = gateway.issue("12h"), gateway.ask(900)
    records = gateway.cli("trace", "list", "--json")
    item = "store/" + re.search(r'store/notes.*"memory_key":"(.*?)"', records)[1]
    return {
        "item": shows(VALUE, "GET", "/v1/memory/profile/k"),
        "history": shows(VALUE, "GET", f"/v1/refs/{replaced}"),
        "scratch": shows(VALUE, "GET", "/v1/memory/drafts/k"),
        "log": shows(VALUE, "GET", "/v1/memory/events/k"),
        "vector": shows(VALUE, "POST", "/v1/search/notes", {"vector": [1, 0]}),
        "blob": shows(VALUE, "GET", f"/v1/memory/files/{blob}"),
        "handle": shows("ana@example.com", "POST", "/v1/reveal", customer),
        "label": shows("untrusted", "GET", "/v1/session", None, session),
        "approval": shows("pending", "GET", f"/v1/approvals/{approval}"),
        "token": lambda: gateway.send("POST", "/pay/other", {}, token)[0] == 200,
        "undo data": lambda: VALUE in gateway.cli("memory", "show", item, "--value", check=False),
        "trace": lambda: gateway.cli("trace", "list", "--json").startswith(records),
    }


def assert_nothing_is_deleted(gateway, step, seconds=0):
    things = keep_things(gateway)

    def missing(restarted):
        gone = [name for name, is_there in things.items() if not is_there()]
        return [name for name in gone if not (restarted and name == "scratch")]

    assert not missing(False)
    gateway.set_clock(*step)
    hidden = missing(step.restart)
    # A token ends by whichever clock is further on.
    assert hidden == ["token"] * (step.days > 0) or step == AHEAD_AT_A_START
    gateway.work()
    time.sleep(seconds)
    gateway.set_clock(0)
    # The clock is right, so an operator may say so. After a day the gateway would by itself.
    gateway.cli("compact", "--trust-clock")
    back = missing(step.restart)
    gateway.set_clock(0, restart=True)
    restarted = missing(True)
    print(
        f"of {len(things)} sorts, {len(hidden)} were hidden during the step;"
        f" missing after it: {back}, and after a restart: {restarted}"
    )
    assert restarted == []
    assert back == [] or step == AHEAD_AT_A_START
    gateway.cli("trace", "verify")


def test_nothing_is_deleted_early(gateway, step):
    assert_nothing_is_deleted(gateway, step)


def test_nothing_is_deleted_after_a_start_with_the_clock_ahead(gateway):
    assert_nothing_is_deleted(gateway, AHEAD_AT_A_START)


def test_an_approval_stays_used_after_a_start_with_the_clock_ahead(gateway):
    approval = gateway.ask(900)
    gateway.cli("approvals", "approve", approval)
    gateway.expect(200, "POST", "/pay/payout", {"amount": 900})
    gateway.set_clock(*AHEAD_AT_A_START)
    gateway.work()
    gateway.set_clock(0, restart=True)
    gateway.expect(403, "POST", f"/v1/approvals/{approval}/resume")
    assert gateway.upstream.seen["/payout"] == 1


def test_the_sweeps_of_the_first_minute_delete_nothing_early(gateway, quick):
    if quick:
        pytest.skip("it takes over a minute")
    assert_nothing_is_deleted(gateway, Step(365, False), seconds=65)
