"""The official MCP conformance suite passes through Aegis every check that it passes direct."""

import json
import re
import subprocess

import pytest
from conftest import python_server

HEADER_SCENARIOS = {"http-header-validation", "http-custom-header-server-validation"}


def run_suite(peers, url, revision, folder):
    suite = peers / "node_modules/@modelcontextprotocol/conformance/dist/index.js"
    command = ["node", suite, "server", "--url", url, "--requirements", revision, "-o", folder]
    done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=300)
    checks = {}
    for file in folder.glob("*/checks.json"):
        scenario = re.fullmatch(r"server-(.*)-\d{4}-\d\d-\d\dT.*", file.parent.name)[1]
        checks[scenario] = json.loads(file.read_text())
    unscored = int(re.search(r"Not scored for \S+ (\d+) scenario", done.stdout)[1])
    return done.returncode, checks, len(checks) - unscored


@pytest.mark.parametrize(("revision", "scored"), [("2025-11-25", 30), ("2026-07-28", 37)])
def test_every_check_that_passes_direct_passes(gateway, peers, tmp_path, revision, scored):
    fixture = peers / "mcp-2.4.1/examples/servers/everything-server/mcp_everything_server/server.py"
    with python_server(fixture, "--port") as url:
        direct_code, direct, count = run_suite(peers, url, revision, tmp_path / "direct")
    with python_server(fixture, "--port") as url:
        settings = f'default_agent = "billing"\nupstreams.srv = {{ kind = "mcp", url = "{url}" }}'
        gateway.start(settings, "permit (principal, action, resource);")
        through = f"http://{gateway.address}/srv"
        code, proxied, _ = run_suite(peers, through, revision, tmp_path / "proxied")
        gateway.stop()

    assert (direct_code, count) == (0, scored)
    assert revision < "2026" or HEADER_SCENARIOS <= direct.keys()
    lost = []
    for scenario, checks in direct.items():
        passed = [check["id"] for check in proxied[scenario] if check["status"] == "SUCCESS"]
        for check in checks:
            if check["status"] == "SUCCESS" and check["id"] in passed:
                passed.remove(check["id"])
            elif check["status"] == "SUCCESS":
                now = [c for c in proxied[scenario] if c["id"] == check["id"]]
                lost.append((scenario, check["id"], [c.get("errorMessage") for c in now]))
    assert (lost, code) == ([], 0)
    gateway.cli("trace", "verify")
