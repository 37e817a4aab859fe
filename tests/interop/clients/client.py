"""Runs a script of tool calls through the Python SDK, as client.js does."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager

import mcp
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client


@asynccontextmanager
async def connect(variant, target):
    if target.startswith("http"):
        transport = streamable_http_client(target)
    else:
        command, *args = json.loads(target)
        transport = stdio_client(StdioServerParameters(command=command, args=args))
    if variant == "2":
        async with mcp.Client(transport) as client:
            yield client
    else:
        async with transport as streams, mcp.ClientSession(*streams[:2]) as session:
            await session.initialize()
            yield session


async def main(variant, target, calls):
    async with connect(variant, target) as client:
        tools = [tool.name for tool in (await client.list_tools()).tools]
        results = [await client.call_tool(*call) for call in json.loads(calls)]
    results = [result.model_dump(mode="json", by_alias=True) for result in results]
    print(json.dumps({"tools": tools, "results": results}))


asyncio.run(main(*sys.argv[1:]))
