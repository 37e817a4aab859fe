"""Makes tool calls through the Python SDK, as client.js does."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from datetime import timedelta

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


async def main(variant, target):
    failure = mcp.MCPError if variant == "2" else mcp.McpError
    async with connect(variant, target) as client:
        print(json.dumps([tool.name for tool in (await client.list_tools()).tools]), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            name, arguments, *seconds = json.loads(line)
            timeout = [each if variant == "2" else timedelta(seconds=each) for each in seconds]
            try:
                result = await client.call_tool(name, arguments, *timeout)
                result = result.model_dump(mode="json", by_alias=True)
            except failure as error:
                result = {"raised": str(error)}
            print(json.dumps(result), flush=True)


asyncio.run(main(*sys.argv[1:]))
