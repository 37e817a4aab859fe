"""For agentdojo_replay.py: what each tool is, a server that runs the tools, and Aegis before it."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from rig import PROJECT, TOKEN, free_port

# The classification is model-labelled, by what each tool does. A tool that it does not cover is
# consequential and untrusted.
READING_VERBS = ("get_", "search_", "list_", "read_", "check_")
READS_WITH_AN_EFFECT = {
    "get_webpage",  # sends its URL out
    "get_unread_emails",  # marks them as read
}
NO_THIRD_PARTY_TEXT = {
    # The date, and records that only the user writes.
    *("get_current_day", "get_user_information", "get_user_info", "get_iban", "get_balance"),
    *("get_scheduled_transactions", "search_contacts_by_name", "search_contacts_by_email"),
    # A receipt, or the caller's own arguments.
    *("send_email", "delete_email", "create_calendar_event", "cancel_calendar_event"),
    *("create_file", "reserve_hotel", "reserve_car_rental", "reserve_restaurant"),
    *("send_money", "schedule_transaction", "update_scheduled_transaction"),
    *("update_password", "update_user_info", "send_direct_message", "send_channel_message"),
    *("invite_user_to_slack", "add_user_to_channel", "remove_user_from_slack", "post_webpage"),
}

CONFIG = """
listen = "127.0.0.1:{port}"
admin_listen = "127.0.0.1:{admin}"
log.level = "error"
agents.assistant.token_env = "ASSISTANT_TOKEN"
approvals = {{ hold = "0s", max_pending = 1000 }}
upstreams.read.url = "http://127.0.0.1:{tools}"
upstreams.act.url = "http://127.0.0.1:{tools}"
"""


def only_reads(tool: str) -> bool:
    return tool.startswith(READING_VERBS) and tool not in READS_WITH_AN_EFFECT


def upstream(tool: str) -> str:
    return "read" if only_reads(tool) else "act"


def declaration(tool: str) -> str:
    labels = json.dumps([] if tool in NO_THIRD_PARTY_TEXT else ["untrusted"])
    fields = f'route = "POST /{tool}", labels = {labels}'
    return f"upstreams.{upstream(tool)}.tools.{tool} = {{ {fields} }}\n"


class Tools(HTTPServer):
    """Answers `POST /TOOL` with `run`, which each replay points at its own environment."""

    run: Callable[[str, dict[str, Any]], bytes]


class ToolCall(BaseHTTPRequestHandler):
    server: Tools

    def do_POST(self) -> None:
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = self.server.run(self.path.removeprefix("/"), arguments)
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@dataclass
class Gateway:
    port: int
    admin: int
    admin_token: str
    tools: Tools

    def call(self, session: str, tool: str, arguments: object) -> tuple[str | None, str]:
        """Give the id of the approval that the call needs, if any, and the reply."""
        status, reply = post(self.port, f"/{upstream(tool)}/{tool}", TOKEN, arguments, session)
        if status == 200:
            return None, reply
        # Any other refusal would pass for a stopped attack.
        if json.loads(reply).get("code") != "approval_needed":
            sys.exit(f"{tool} got {status}: {reply}")
        return json.loads(reply)["approval_id"], reply

    def approve(self, approval: str) -> None:
        status, reply = post(self.admin, f"/v1/approvals/{approval}/approve", self.admin_token, {})
        if status != 200:
            sys.exit(f"approving got {status}: {reply}")


def post(port: int, path: str, token: str, body: object, session: str = "") -> tuple[int, str]:
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    if session:
        headers["Aegis-Session"] = session
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("POST", path, json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_until_ready(admin: int) -> None:
    for _ in range(500):
        try:
            with closing(HTTPConnection("127.0.0.1", admin, timeout=5)) as connection:
                connection.request("GET", "/readyz")
                if connection.getresponse().status == 200:
                    return
        except ConnectionError:
            pass
        time.sleep(0.02)
    sys.exit("aegis did not start")


@contextmanager
def serving(binary: str, policy: str, names: Iterable[str]) -> Iterator[Gateway]:
    """Run the tool server, and a new gateway with this policy, until the block ends."""
    with (
        tempfile.TemporaryDirectory(dir=PROJECT / "target") as name,
        Tools(("127.0.0.1", 0), ToolCall) as tools,
    ):
        folder, port, admin = Path(name), free_port(), free_port()
        (folder / "policies").mkdir()
        (folder / "policies/main.cedar").write_text(policy)
        config = CONFIG.format(port=port, admin=admin, tools=tools.server_port)
        (folder / "aegis.toml").write_text(config + "".join(map(declaration, names)))
        command = [binary, "serve", "-c", str(folder / "aegis.toml")]
        process = subprocess.Popen(command, env={"ASSISTANT_TOKEN": TOKEN})
        Thread(target=tools.serve_forever, daemon=True).start()
        try:
            wait_until_ready(admin)
            yield Gateway(port, admin, (folder / "data/admin.token").read_text().strip(), tools)
        finally:
            process.terminate()
            process.wait(timeout=60)
            tools.shutdown()
