"""Limits, approvals, handles, suspensions and tokens are the same at every gateway."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from conftest import eventually
from standardwebhooks import Webhook

from .conftest import SECRET
from .pods import together


def spread(fleet, count):
    return [fleet.gateways[number % 3] for number in range(count)]


def statuses(replies):
    return Counter(reply.status for reply in replies)


def used(pod, limit):
    [row] = [row for row in pod.rows("budget") if row["limit"] == limit]
    return row


def everywhere(fleet, holds):
    for pod in fleet.gateways:
        eventually(lambda pod=pod: holds(pod))


def test_a_limit_of_50_admits_50_of_200_calls(fleet, tool):
    replies = together(lambda pod: pod.call("pay/search"), spread(fleet, 200))
    assert statuses(replies) == {200: 50, 429: 150}
    assert len(tool.seen) == 50
    assert {reply["limit"] for reply in replies if reply.status == 429} == {"searches"}
    assert used(fleet.hub, "searches")["calls"] == 50
    assert fleet.gateways[0].call("pay/search", agent="support").status == 200


def test_a_budget_is_spent_once(fleet, tool):
    replies = together(lambda pod: pod.call("pay/charge", {"amount": 7}), spread(fleet, 30))
    assert statuses(replies) == {200: 14, 429: 16}
    first, second, _ = fleet.gateways
    assert first.call("pay/charge", {"amount": 2}).status == 200
    assert second.call("pay/charge", {"amount": 1}).status == 429
    assert len(tool.seen) == 15
    assert float(used(fleet.hub, "charges")["cost"]) == 100


def test_calls_under_way_are_counted_together(fleet, tool):
    *busy, third = fleet.gateways
    with ThreadPoolExecutor() as pool:
        try:
            running = [pool.submit(pod.call, "pay/slow") for pod in busy]
            eventually(lambda: len(tool.seen) == 2)
            assert statuses(pod.call("pay/slow") for pod in fleet.gateways) == {429: 3}
        finally:
            tool.gate.set()
    assert statuses(each.result() for each in running) == {200: 2}
    eventually(lambda: third.call("pay/slow").status == 200)


def test_a_call_runs_once_wherever_it_is_repeated(fleet, tool):
    def order(pod, item="lamp"):
        return pod.call("pay/order", {"item": item}, idempotency_key="order-1")

    assert set(statuses(together(order, spread(fleet, 12)))) <= {200, 409}
    everywhere(fleet, lambda pod: order(pod).status == 200)
    for reply in map(order, fleet.gateways):
        assert (reply["item"], reply.headers["idempotent-replayed"]) == ("lamp", "true")
    assert {order(pod, "desk")["code"] for pod in fleet.gateways} == {"duplicate"}
    assert len(tool.seen) == 1


def test_an_approval_is_asked_on_one_given_at_the_hub_and_used_once_on_another(fleet, tool):
    first, second, third = fleet.gateways
    asked = first.call("pay/refund", {"amount": 900})
    approval = asked["approval_id"]
    assert asked.status == 403
    assert third.call("pay/refund", {"amount": 900})["approval_id"] == approval
    assert approval in [row["id"] for row in fleet.hub.rows("approvals", "list")]
    fleet.hub.cli("approvals", "approve", approval)
    assert tool.seen == []

    resume = f"v1/approvals/{approval}/resume"
    replies = together(lambda pod: pod.call(resume, b""), [second, third] * 4)
    assert statuses(replies)[200] == 1, replies
    assert tool.seen == [("/refund", '{"amount": 900}')]
    assert first.call(resume, b"")["code"] == "approval_used"
    assert first.request("GET", f"/v1/approvals/{approval}")["status"] == "used"
    assert first.call("pay/refund", {"amount": 900})["approval_id"] != approval
    assert len(tool.seen) == 1


def test_a_held_call_goes_on_when_another_gateway_approves(own, tool):
    own.change(approvals={"hold": "100s"})
    first, second = own.start("serve", "serve")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(first.call, "pay/refund", {"amount": 900})
        [row] = eventually(lambda: second.rows("approvals", "list"))
        second.cli("approvals", "approve", row["id"])
        held.result().ok()
    assert len(tool.seen) == 1


def test_approvers_get_one_message_for_one_approval(fleet, webhook):
    def told(approval):
        events = [Webhook(SECRET).verify(body, dict(head)) for _, head, body in webhook.seen]
        return [event["type"] for event in events if event["data"]["id"] == approval]

    def ask_and_deny(amount):
        asked = together(lambda pod: pod.call("pay/refund", {"amount": amount}), fleet.gateways)
        [approval] = {reply["approval_id"] for reply in asked}
        eventually(lambda: told(approval))
        fleet.hub.cli("approvals", "deny", approval)
        eventually(lambda: "approval.denied" in told(approval))
        return approval

    # A second message about the first would have come while the second was dealt with.
    for approval in [ask_and_deny(901), ask_and_deny(902)]:
        assert told(approval) == ["approval.requested", "approval.denied"]


def test_a_handle_made_on_one_opens_on_another(fleet, tool):
    first, second, third = fleet.gateways
    handle = first.call("crm/customers", {"email": "ana@example.com"}).ok()["email"]
    assert handle.startswith("email_h1_")
    assert second.call("mail/send", {"to": handle}).ok()["to"] == handle
    assert json.loads(tool.seen[-1][1]) == {"to": "ana@example.com"}
    assert third.call("crm/customers", {"email": "ana@example.com"})["email"] == handle


def test_labels_follow_a_session(fleet):
    first, second, third = fleet.gateways
    second.call("pay/payout", session="browsing").ok()
    first.call("web/page", session="browsing").ok()
    assert second.call("pay/payout", session="browsing").status == 403
    fleet.hub.cli("session", "reset", "--agent", "billing", "--session", "browsing")
    third.call("pay/payout", session="browsing").ok()


def test_a_suspension_holds_everywhere(fleet):
    who = ["--agent", "billing", "--session", "looping"]
    fleet.hub.cli("suspend", *who)
    everywhere(fleet, lambda pod: pod.call("pay/payout", session="looping").status == 403)
    assert fleet.gateways[0].call("pay/payout", session="looping")["code"] == "suspended"
    fleet.gateways[0].call("pay/payout", session="another").ok()
    fleet.gateways[1].cli("resume", *who)
    everywhere(fleet, lambda pod: pod.call("pay/payout", session="looping").status == 200)


def test_an_issued_token_is_good_everywhere_until_it_is_revoked(fleet):
    token = fleet.hub.cli("token", "issue", "--agent", "billing", "--action", "pay.payout")
    bearer = {"authorization": f"Bearer {token.strip()}"}
    for pod in fleet.gateways:
        pod.call("pay/payout", **bearer).ok()
        assert pod.call("web/page", **bearer).status == 403
    [issued] = fleet.gateways[0].rows("token", "list")
    fleet.gateways[1].cli("token", "revoke", issued["token_id"])
    everywhere(fleet, lambda pod: pod.call("pay/payout", **bearer).status == 401)
