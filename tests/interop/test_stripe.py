"""Stripe's own client, with only its base URL and its key changed."""

from urllib.parse import parse_qs

import pytest
import stripe
from conftest import TOKEN

SETTINGS = """
dlp.replace.email = "redact"
[upstreams.stripe]
url = "{url}"
token_env = "STRIPE_KEY"
[upstreams.stripe.tools.refund]
route = "POST /v1/refunds"
input = {{ amount = "integer", "expand?" = ["string"], "metadata?" = {{ "team?" = "string" }} }}
"""
POLICIES = """
permit (principal, action in Action::"call", resource);
@reason("refunds over 500.00 are not allowed")
forbid (principal, action == Action::"stripe.refund", resource)
when { context.input.amount > 50000 };
@reason("sales may not refund")
forbid (principal, action == Action::"stripe.refund", resource)
when { context.input has metadata.team && context.input.metadata.team == "sales" };
@sanitize("email") forbid (principal, action in Action::"call", resource);
forbid (principal, action == Action::"receive", resource) when { context.dlp.contains("card") };
"""


@pytest.fixture
def refund(gateway, payments):
    gateway.start(SETTINGS.format(url=payments.url), POLICIES, STRIPE_KEY="the-real-key")
    stripe.enable_telemetry = False
    client = stripe.StripeClient(TOKEN, base_addresses={"api": f"http://{gateway.address}/stripe"})
    return lambda **fields: client.v1.refunds.create({"charge": "ch_1", **fields})


def test_a_form_encoded_refund_goes_through(refund, payments):
    made = refund(amount=1000, expand=["charge"], metadata={"note": "for ana@example.com"})
    assert (made.id, made.last_response.headers["Aegis-Decision"]) == ("re_1", "sanitize")
    [(path, headers, body)] = payments.seen
    assert (path, headers["authorization"]) == ("/v1/refunds", "Bearer the-real-key")
    assert headers["content-type"] == "application/x-www-form-urlencoded"
    assert headers["idempotency-key"] and TOKEN not in str(headers)
    assert parse_qs(body) == {
        "charge": ["ch_1"],
        "amount": ["1000"],
        "expand[0]": ["charge"],
        "metadata[note]": ["for [REDACTED:email]"],
    }


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"amount": 50001}, "refunds over 500.00 are not allowed"),
        ({"amount": 1, "metadata": {"team": "sales"}}, "sales may not refund"),
        ({}, "the field `amount` is missing"),
    ],
)
def test_a_denial_shows_our_reason(refund, payments, fields, reason):
    with pytest.raises(stripe.PermissionError, match=reason):
        refund(**fields)
    assert payments.seen == []


def test_a_withheld_reply_is_not_retried(refund, payments):
    payments.reply["card"] = "4242424242424242"
    with pytest.raises(stripe.PermissionError, match="do not retry"):
        refund(amount=1)
    assert len(payments.seen) == 1


@pytest.fixture
def refund_once(gateway, payments):
    settings = SETTINGS.format(url=payments.url) + 'once = { header = "Idempotency-Key" }'
    gateway.start(settings, POLICIES, STRIPE_KEY="the-real-key")
    stripe.enable_telemetry = False
    addresses = {"api": f"http://{gateway.address}/stripe"}
    client = stripe.StripeClient(TOKEN, base_addresses=addresses, max_network_retries=2)
    return lambda key, amount: client.v1.refunds.create(
        {"charge": "ch_1", "amount": amount}, {"idempotency_key": key}
    )


def test_a_repeated_idempotency_key_gets_the_first_reply(refund_once, payments):
    first = refund_once("order-7", 1000)
    payments.reply["id"] = "re_2"
    again = refund_once("order-7", 1000)
    assert (again.id, again.last_response.body) == ("re_1", first.last_response.body)
    assert again.last_response.headers["Idempotent-Replayed"] == "true"
    assert len(payments.seen) == 1
    assert refund_once("order-8", 1000).id == "re_2"


def test_an_idempotency_key_with_another_amount_is_a_conflict(refund_once, gateway, payments):
    refund_once("order-7", 1000)
    with pytest.raises(stripe.StripeError) as raised:
        refund_once("order-7", 2000)
    assert (raised.value.http_status, raised.value.json_body["code"]) == (409, "duplicate")
    # The client would retry a 409, unless it is told not to.
    assert (len(payments.seen), gateway.metric("aegis_decisions_total")) == (1, 2)
