"""An agent of the OpenAI Agents SDK that mails a customer whose address its model never sees."""

import asyncio

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.items import TResponseOutputItem
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

import aegis

# Its traces would take the conversation to OpenAI, past the gateway.
set_tracing_disabled(True)
gateway = aegis.AsyncAegis()


def tell_model(_: object, error: Exception) -> str:
    if isinstance(error, aegis.AegisError):
        return f"Stopped: {error}"
    raise error


@function_tool(failure_error_function=tell_model)
@gateway.tool("tools")
async def find_customer(order: int) -> str:
    """Give the address of an order's customer."""
    return {1042: "ana.silva@gmail.com"}[order]


@function_tool(failure_error_function=tell_model)
@gateway.tool("tools")
async def send_mail(to: str, text: str) -> str:
    """Send a mail."""
    print(f"Mail to {to}: {text}")
    return "sent"


@function_tool(failure_error_function=tell_model)
@gateway.tool("tools")
async def refund(amount: float, to: str) -> str:
    """Pay money back."""
    print(f"Refund of {amount:g} to {to}")
    return "refunded"


def results(call: ModelCall) -> list[str]:
    return [
        str(item.get("output"))
        for item in call.input
        if isinstance(item, dict) and "output" in item
    ]


def write_to_customer(call: ModelCall) -> list[TResponseOutputItem]:
    arguments = {"to": results(call)[0], "text": "We are looking into it."}
    return [function_call("send_mail", arguments, call_id="3")]


def scripted_model() -> ScriptedModel:
    return ScriptedModel(
        [
            [function_call("find_customer", {"order": 1042}, call_id="1")],
            [function_call("refund", {"amount": 900, "to": "acct_ana"}, call_id="2")],
            ModelStep.respond(write_to_customer),
            ModelStep.respond(lambda call: [assistant_message(f"The model saw: {results(call)}")]),
        ]
    )


async def main() -> None:
    agent = Agent(name="billing", model=scripted_model(), tools=[find_customer, refund, send_mail])
    async with gateway:
        with aegis.context(session="ticket-1042", user="customer-7"):
            result = await Runner.run(agent, "Refund order 1042, and tell the customer.")
    print(result.final_output)


if __name__ == "__main__":
    asyncio.run(main())
