"""Messages to approvers, read by Slack's SDK and the Standard Webhooks library."""

import base64
import json
import time
from urllib.parse import urlencode

import pytest
from conftest import eventually, stand_in
from slack_sdk.models.blocks import Block
from slack_sdk.signature import SignatureVerifier
from standardwebhooks import Webhook, WebhookVerificationError

SETTINGS = """
upstreams.pay.url = "{pay}"
operators.ana = {{ role = "approver", groups = ["risk"] }}
[approvals]
send_arguments = true
hold = "0s"
public_url = "https://aegis.example"
"""
WEBHOOK = 'webhook = {{ url = "{url}", secret_env = "SECRET" }}'
SLACK = """
[approvals.slack]
api_url = "{url}"
channel = "C0123456789"
token_env = "BOT_TOKEN"
signing_secret_env = "SECRET"
approvers = {{ U024BE7LH = "ana" }}
"""
POLICIES = """
permit (principal, action in Action::"call", resource);
@approval("risk") forbid (principal, action in Action::"call", resource);
"""
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
REFUND = {"amount": 900, "note": "für ana@example.com <!channel> *now*"}


@pytest.fixture
def service():
    with stand_in(reply={"ok": True, "channel": "C0123456789", "ts": "1.2"}) as server:
        yield server


@pytest.fixture
def ask(gateway, payments, service):
    """Starts the gateway with a channel, makes a call, and gives its approval's id."""

    def ask(channel, arguments=REFUND, secret=SECRET):
        settings = SETTINGS.format(pay=payments.url) + channel.format(url=service.url)
        gateway.start(settings, POLICIES, SECRET=secret, BOT_TOKEN="bot-token")
        status, reply = gateway.send("POST", "/pay/refunds", arguments)
        assert status == 403
        return json.loads(reply)["approval_id"]

    return ask


def delivery(service, index):
    return eventually(lambda: service.seen[index:])[0]


@pytest.mark.parametrize("secret", [SECRET, SECRET.removeprefix("whsec_")], ids=["whsec", "bare"])
def test_webhooks_verify_as_standard_webhooks(gateway, service, ask, secret):
    approval = ask(WEBHOOK, secret=secret)
    _, headers, body = delivery(service, 0)
    event = Webhook(secret).verify(body, dict(headers))
    assert (event["type"], [event["data"]]) == (
        "approval.requested",
        gateway.rows("approvals", "list"),
    )
    with pytest.raises(WebhookVerificationError):
        Webhook(secret).verify(body.replace("900", "901"), dict(headers))

    gateway.cli("approvals", "deny", approval)
    _, later_headers, body = delivery(service, 1)
    event = Webhook(secret).verify(body, dict(later_headers))
    assert (event["type"], event["data"]["id"]) == ("approval.denied", approval)
    assert later_headers["webhook-id"] != headers["webhook-id"]


def slack_message(service, index, method):
    path, headers, body = delivery(service, index)
    assert (path, headers["authorization"]) == (f"/{method}", "Bearer bot-token")
    message = json.loads(body)
    # `to_dict` validates, and gives back only what the SDK knows.
    assert [Block.parse(block).to_dict() for block in message["blocks"]] == message["blocks"]
    return message


def buttons(message):
    return {button["action_id"]: button for button in message["blocks"][-1]["elements"]}


def click(gateway, button, user="U024BE7LH", secret=SECRET, age=0):
    payload = {
        "type": "block_actions",
        "user": {"id": user},
        "channel": {"id": "C0123456789"},
        "actions": [button],
    }
    body, stamp = urlencode({"payload": json.dumps(payload)}), str(int(time.time()) - age)
    signature = SignatureVerifier(secret).generate_signature(timestamp=stamp, body=body)
    headers = {
        "content-type": "application/x-www-form-urlencoded",
        "x-slack-request-timestamp": stamp,
        "x-slack-signature": signature,
    }
    return gateway.send("POST", "/v1/slack/actions", body, gateway.admin, headers)[0]


def test_a_signed_click_in_slack_approves_the_call(gateway, payments, service, ask):
    approval = ask(SLACK)
    message = slack_message(service, 0, "chat.postMessage")
    assert list(buttons(message)) == ["approve", "deny", "open"]
    assert not any(text in json.dumps(message) for text in ("ana@example.com", "<!channel>"))

    assert click(gateway, buttons(message)["approve"]) == 200
    update = slack_message(service, 1, "chat.update")
    assert (update["ts"], update["blocks"][-1]["text"]["text"]) == ("1.2", "Approved by ana")
    assert gateway.send("POST", f"/v1/approvals/{approval}/resume")[0] == 200
    assert [json.loads(body) for _, _, body in payments.seen] == [REFUND]


def test_a_forged_stale_or_unlisted_click_decides_nothing(gateway, service, ask):
    ask(SLACK)
    approve = buttons(slack_message(service, 0, "chat.postMessage"))["approve"]
    assert click(gateway, approve, secret="another") == 401
    assert click(gateway, approve, age=310) == 401
    assert click(gateway, approve, user="U0STRANGER") == 200
    assert slack_message(service, 1, "chat.postEphemeral")["user"] == "U0STRANGER"
    assert [row["status"] for row in gateway.rows("approvals", "list")] == ["pending"]


@pytest.mark.parametrize("word", ["word ", "<&> ", "語 "])
def test_long_arguments_fit_slacks_blocks_and_have_no_approve_button(service, ask, word):
    ask(SLACK, {"note": word * 5000})
    assert list(buttons(slack_message(service, 0, "chat.postMessage"))) == ["deny", "open"]
