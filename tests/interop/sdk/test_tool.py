"""The decorator, on sync and async functions."""

import asyncio
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import aegis
import pytest
from conftest import TOKEN, eventually
from pydantic import BaseModel

from .conftest import NO_HOLD, WORK, decisions, pending

EMAIL = "ana.silva@gmail.com"
OPEN = 'http.max_body = "128KiB"\nupstreams.tools.kind = "local"\n'
CLOSED = f"""{OPEN}{NO_HOLD}
upstreams.tools.tools.refund.input = {{ amount = "decimal" }}
upstreams.tools.tools.ship = {{ input = {{ order = "integer" }}, once.arguments = ["/order"] }}
"""
REFUNDS = """
forbid (principal, action == Action::"tools.refund", resource)
when { context.input.amount.greaterThan(decimal("5000.0")) };
@approval forbid (principal, action == Action::"tools.refund", resource)
when { context.input.amount.greaterThan(decimal("500.0")) };
"""
HIDE_ARGUMENTS = '@sanitize forbid (principal, action in Action::"call", resource);'
HIDE_RESULTS = '@sanitize forbid (principal, action == Action::"receive", resource);'
WITHHOLD = """
forbid (principal, action == Action::"receive", resource) when { context.dlp.contains("email") };
"""


@dataclass(frozen=True)
class Contact:
    address: str
    credit: Decimal


class Letter(BaseModel):
    to: tuple[Contact, ...]


def outcomes(gateway, count):
    def look():
        found = [it["status"] for it in gateway.records() if it["kind"] == "outcome"]
        return found if len(found) >= count else None

    return eventually(look)


def test_only_a_permitted_call_runs_and_rules_see_defaults(gateway, start_either):
    client, ran = start_either(CLOSED, WORK + REFUNDS), []

    @client.tool("tools")
    def refund(amount=Decimal("5000.00000000000000001")):
        ran.append(amount)
        return "done"

    with pytest.raises(aegis.Denied):
        refund()
    with pytest.raises(aegis.ApprovalPending):
        refund(900)
    assert (refund(amount=40), ran) == ("done", [40])
    judged = [it["decision"] for it in decisions(gateway, "tools.refund")]
    assert (judged, outcomes(gateway, 1)) == (["deny", "approval_needed", "allow"], [200])


@pytest.mark.parametrize("kind", [aegis.Aegis, aegis.AsyncAegis])
def test_an_async_tool_waits_for_its_approval(gateway, start, kind):
    start(CLOSED, WORK + REFUNDS)
    client = kind(gateway.url, TOKEN, approval_timeout=60)

    @client.tool("tools", "refund")
    async def pay_back(amount):
        return amount + 1

    async def main():
        result = await pay_back(900)
        await client.aclose() if kind is aegis.AsyncAegis else client.close()
        return result

    with ThreadPoolExecutor(1) as approver:
        approver.submit(
            lambda: gateway.cli("approvals", "approve", eventually(lambda: pending(gateway))[0])
        )
        assert asyncio.run(main()) == 901


def test_sanitized_arguments_keep_their_types(start):
    client, got, database = start(OPEN, WORK + HIDE_ARGUMENTS), [], object()

    class Mailer:
        @client.tool("tools", exclude=["db"])
        def send(self, letter, same, /, *more, db, **extra):
            got.extend([letter, same, more, db, extra])

    letter, same = Letter(to=(Contact(EMAIL, Decimal("1.10")),)), {1: (2, 3)}
    assert Mailer().send(letter, same, EMAIL, db=database, cc=EMAIL) is None
    handle = got[0].to[0].address
    assert handle.startswith("email_h1_") and letter.to[0].address == EMAIL
    hidden = Letter(to=(Contact(handle, Decimal("1.10")),))
    assert got == [hidden, same, (handle,), database, {"cc": handle}] and got[1] is same
    with pytest.raises(TypeError, match="exclude"):
        Mailer().send(database, 1, db=1)


def test_results_and_errors_are_sanitized(gateway, start):
    client = start(OPEN, WORK + HIDE_RESULTS)

    @client.tool("tools")
    def find(what):
        if what == "error":
            raise LookupError(f"no {EMAIL}")
        return {"contact": Contact(EMAIL, Decimal(1)), "text": EMAIL}[what]

    assert find("contact") == Contact(find("text"), Decimal(1)) != Contact(EMAIL, Decimal(1))
    with pytest.raises(aegis.ToolFailed, match="LookupError: no email_h1_") as failed:
        find("error")
    assert EMAIL not in "".join(traceback.format_exception(failed.value))
    with pytest.raises(KeyError):
        find("other")
    with pytest.raises(StopIteration):
        client.tool("tools", "empty")(lambda: next(iter([])))()
    assert outcomes(gateway, 5) == [200, 200, 500, 500, 500]


def test_a_result_that_is_not_given_says_that_the_tool_ran(gateway, start):
    client = start(OPEN, WORK + WITHHOLD)
    results = [(EMAIL, aegis.Denied), ("x" * 200_000, aegis.AegisError), (..., aegis.ToolFailed)]
    results.append(({1: EMAIL, "1": ""}, aegis.ToolFailed))
    for result, kind in results:
        with pytest.raises(kind) as withheld:
            client.tool("tools", "give")(lambda: result)()  # noqa: B023
        assert withheld.value.executed == "yes"
    assert outcomes(gateway, 4)[1:] == [500, 500, 500]


def test_a_refusal_inside_a_tool_says_that_the_tool_ran(start):
    client = start(CLOSED, WORK + REFUNDS)
    refund = client.tool("tools", "refund")(lambda amount: None)
    ship = client.tool("tools", "ship")(lambda order: refund(order))
    for amount, kind in [(9000, aegis.Denied), (900, aegis.ApprovalPending)]:
        with pytest.raises(kind) as inner:
            ship(amount)
        assert inner.value.executed == pickle.loads(pickle.dumps(inner.value)).executed == "yes"
        assert "not made" not in str(inner.value)


def test_a_result_that_comes_after_the_timeout_is_withheld(gateway, start):
    client = start(f'{OPEN}upstreams.tools.timeout = "1ms"')
    with pytest.raises(aegis.AegisError) as late:
        client.tool("tools", "slow")(lambda: outcomes(gateway, 1))()
    assert (late.value.code, late.value.executed) == ("upstream_timeout", "yes")


def test_a_cancelled_tool_is_reported(gateway, start):
    client = start(OPEN)

    @client.tool("tools")
    async def stall():
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(stall())
    assert outcomes(gateway, 1) == [500]


def test_a_repeat_under_once_does_not_run(start):
    client, ran = start(CLOSED), []

    @client.tool("tools")
    def ship(order):
        ran.append(order)
        return {"parcel": 10 // order}

    assert ship(2) == ship(2) == {"parcel": 5}
    with pytest.raises(ZeroDivisionError):
        ship(0)
    with pytest.raises(aegis.ToolFailed, match="ZeroDivisionError"):
        ship(0)
    assert ran == [2, 0]


def test_shadow_mode_changes_nothing(gateway, start):
    rules = HIDE_ARGUMENTS + WITHHOLD
    client, error = start(f'mode = "shadow"\n{OPEN}', rules), LookupError(EMAIL)

    @client.tool("tools", exclude=["then"])
    def echo(value, then=lambda it: it):
        return then(value)

    def fail(_):
        raise error

    for value in (Contact(EMAIL, Decimal(1)), ["x" * 200_000]):
        assert echo(value) is value
    assert echo(1, lambda _: error) is error
    with pytest.raises(LookupError) as raised:
        echo(1, fail)
    assert raised.value is error
    assert {(it["decision"], it["enforced"]) for it in decisions(gateway, "tools.*")} == {
        ("deny", False)
    }


def test_a_tool_that_cannot_be_governed_is_refused(start, payments):
    client, ran = start(f'upstreams.pay.url = "{payments.url}"'), []
    with pytest.raises(aegis.AegisError, match="not_local"):
        client.tool("pay", "refunds")(lambda: ran.append(1))()
    assert ran == []
    with pytest.raises(TypeError, match="generator"):
        client.tool("pay", "stream")(lambda: (yield))
    with pytest.raises(TypeError, match="no parameter"):
        client.tool("pay", "refunds", exclude=["typo"])(lambda: None)
