"""OpenAI's and Anthropic's own clients spend a budget of tokens at a stand-in model."""

import json
import math
from decimal import Decimal

import anthropic
import openai
import pytest
from conftest import PERMIT, TOKEN, Payments, eventually, stand_in

SETTINGS = """
[upstreams.llm]
url = "{url}"
[upstreams.llm.tools]
chat = {{ route = "POST /chat/completions", cost = {{ input_token = 1, output_token = 1 }} }}
responses = {{ route = "POST /responses", cost = {{ input_token = 1, output_token = 1 }} }}
messages = {{ route = "POST /v1/messages", cost = {{ input_token = 1, output_token = 1 }} }}
[[limits]]
id = "daily-tokens"
cost = 2500
per = "1d"
"""
# A call reserves a little over MAX_TOKENS and uses a little under it, so two fit and three do not.
MAX_TOKENS, INPUT, CACHED, OUTPUT = 1000, 41, 16, 859
WORDS = ["It ", "was ", "Ana."]
QUESTION = {"model": "m", "messages": [{"role": "user", "content": "Who?"}]}


def chat(request):
    head = {"id": "c", "created": 1, "model": "m"}
    usage = {
        "prompt_tokens": INPUT,
        "prompt_tokens_details": {"cached_tokens": CACHED},
        "completion_tokens": OUTPUT,
        "completion_tokens_details": {"reasoning_tokens": 800},
        "total_tokens": INPUT + OUTPUT,
    }
    if not request.get("stream"):
        message = {"role": "assistant", "content": "".join(WORDS)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return head | {"object": "chat.completion", "choices": [choice], "usage": usage}
    head["object"] = "chat.completion.chunk"
    choices = [{"delta": {"content": word}} for word in WORDS]
    choices.append({"delta": {}, "finish_reason": "stop"})
    chunks = [head | {"choices": [choice | {"index": 0}]} for choice in choices]
    if request.get("stream_options", {}).get("include_usage"):
        chunks = [chunk | {"usage": None} for chunk in chunks]
        chunks.append(head | {"choices": [], "usage": usage})
    return [f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"]]


def named(events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]


def responses(_):
    response = {"id": "r", "object": "response", "model": "m", "output": [], "usage": None}
    item = {"id": "i", "type": "message", "role": "assistant", "content": []}
    part = {"type": "output_text", "text": "", "annotations": []}
    place = {"item_id": "i", "output_index": 0, "content_index": 0}
    usage = {
        "input_tokens": INPUT,
        "input_tokens_details": {"cached_tokens": CACHED},
        "output_tokens": OUTPUT,
        "output_tokens_details": {"reasoning_tokens": 800},
        "total_tokens": INPUT + OUTPUT,
    }
    output = [item | {"content": [part | {"text": "".join(WORDS)}]}]
    events = [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.content_part.added", "part": part, **place},
        *({"type": "response.output_text.delta", "delta": word, **place} for word in WORDS),
        {"type": "response.completed", "response": response | {"output": output, "usage": usage}},
    ]
    return named(event | {"sequence_number": n} for n, event in enumerate(events))


def messages(_):
    usage = {"input_tokens": INPUT - CACHED, "cache_read_input_tokens": CACHED, "output_tokens": 1}
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    deltas = [{"type": "text_delta", "text": word} for word in WORDS]
    block = {"type": "text", "text": ""}
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": OUTPUT}}
    return named(
        [
            {"type": "message_start", "message": message | {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", **ending},
            {"type": "message_stop"},
        ]
    )


class Model(Payments):
    def do_POST(self):
        body = self.body()
        self.server.seen.append(body)
        apis = {"/chat/completions": chat, "/responses": responses, "/v1/messages": messages}
        reply = apis[self.path](json.loads(body))
        if isinstance(reply, dict):
            return self.answer(200, json.dumps(reply))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in [*reply, ""]:
            self.wfile.write(f"{len(event):x}\r\n{event}\r\n".encode())
            self.wfile.flush()


@pytest.fixture
def model(gateway):
    with stand_in(Model) as server:
        gateway.start(SETTINGS.format(url=server.url), PERMIT)
        yield server


@pytest.fixture
def address(gateway, model):
    return {"base_url": f"http://{gateway.address}/llm", "api_key": TOKEN}


def spent(gateway):
    """The budget's calls and cost, once every call has been settled."""

    def settled():
        records = gateway.records()
        outcomes = [record for record in records if record["kind"] == "outcome"]
        return len(outcomes) == sum(record.get("admitted", False) for record in records)

    eventually(settled)
    [row] = gateway.rows("budget")
    assert (row["limit"], row["counter"]) == ("daily-tokens", "agent=billing")
    return row["calls"], Decimal(row["cost"])


def run_out(gateway, model, library, ask):
    """`ask` makes a call, and gives the tokens that it should cost."""
    total = 0
    for calls in (1, 2):
        total += ask()
        assert spent(gateway) == (calls, total)
    with pytest.raises(library.RateLimitError, match="daily-tokens") as raised:
        ask()
    assert int(raised.value.response.headers["retry-after"]) > 23 * 3600
    assert (len(model.seen), spent(gateway)) == (2, (2, total))
    # The client would retry a 429 twice, unless it is told not to.
    assert gateway.metric("aegis_decisions_total") == 3


def test_openai_runs_out_on_whole_replies(gateway, model, address):
    client = openai.OpenAI(**address)

    def ask():
        reply = client.chat.completions.create(max_completion_tokens=MAX_TOKENS, **QUESTION)
        assert reply.choices[0].message.content == "It was Ana."
        return reply.usage.total_tokens

    run_out(gateway, model, openai, ask)


def test_openai_runs_out_on_streams_that_tell_their_usage(gateway, model, address):
    client = openai.OpenAI(**address)

    def ask():
        *chunks, last = client.chat.completions.create(
            max_tokens=MAX_TOKENS, stream=True, stream_options={"include_usage": True}, **QUESTION
        )
        assert [chunk.choices[0].delta.content for chunk in chunks] == [*WORDS, None]
        return last.usage.total_tokens

    run_out(gateway, model, openai, ask)


def test_an_openai_stream_without_usage_costs_what_was_reserved(gateway, model, address):
    client = openai.OpenAI(**address)

    def ask():
        chunks = client.chat.completions.create(max_tokens=MAX_TOKENS, stream=True, **QUESTION)
        assert [chunk.choices[0].delta.content for chunk in chunks] == [*WORDS, None]
        return math.ceil(len(model.seen[-1]) / 3) + MAX_TOKENS

    run_out(gateway, model, openai, ask)


def test_openai_runs_out_on_streamed_responses(gateway, model, address):
    client = openai.OpenAI(**address)

    def ask():
        with client.responses.stream(
            model="m", input="Who?", max_output_tokens=MAX_TOKENS
        ) as stream:
            response = stream.get_final_response()
        assert response.output_text == "It was Ana."
        return response.usage.total_tokens

    run_out(gateway, model, openai, ask)


def test_anthropic_runs_out_on_streamed_messages(gateway, model, address):
    client = anthropic.Anthropic(**address)

    def ask():
        with client.messages.stream(max_tokens=MAX_TOKENS, **QUESTION) as stream:
            message = stream.get_final_message()
        assert message.content[0].text == "It was Ana."
        usage = message.usage
        return usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens

    run_out(gateway, model, anthropic, ask)
