"""A server on the Python SDK 2.x that writes a line for each run of its tool: till.py FILE PORT."""

import json
import sys
from typing import Annotated

from mcp.server.mcpserver import MCPServer
from pydantic import Field

server = MCPServer("till", log_level="ERROR")


# Under 2026-07-28 the server refuses a call whose header does not repeat `order`.
@server.tool()
def refund(
    order: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Order"})], amount: int
) -> int:
    """Refund an amount, and give it in cents."""
    with open(sys.argv[1], "a") as runs:
        print(json.dumps({"order": order, "amount": amount}), file=runs)
    return amount * 100


server.run(transport="streamable-http", port=int(sys.argv[2]))
