"""The real Python and TypeScript clients, and the real filesystem and everything servers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import eventually, python_server
from pydantic import EmailStr, TypeAdapter

HERE = Path(__file__).parent
SHOP = HERE / "clients/shop.py"
CLIENTS = ["python 1", "python 2", "ts 1", "ts 2", "ts 2-auto"]
POLICIES = """
permit (principal, action in Action::"call", resource);
forbid (principal, action == Action::"shop.wipe", resource);
@reason("refunds over 500 are not allowed")
forbid (principal, action == Action::"shop.refund", resource)
when { context.input.amount.greaterThan(decimal("500.0")) };
@sanitize forbid (principal, action in [Action::"receive", Action::"shop.search"], resource);
permit (principal, action == Action::"reveal", resource) when { context.tool == "mail" };
"""
CALLS = [
    ["refund", {"amount": 5}],
    ["refund", {"amount": 501}],
    ["customer", {"id": 7}],
    ["search", {"query": "bo@example.com"}],
]


def client_command(peers, client, target):
    language, variant = client.split(" ")
    python = peers / "python1/bin/python" if variant == "1" else sys.executable
    program = {"python": [python, HERE / "clients/client.py"], "ts": ["node", peers / "client.js"]}
    target = target if isinstance(target, str) else json.dumps(target)
    return [*program[language], variant, target]


def run_client(peers, client, target, calls):
    command, script = client_command(peers, client, target), "\n".join(map(json.dumps, calls))
    printed = subprocess.check_output(command, input=script.encode(), timeout=120)
    tools, *results = map(json.loads, printed.splitlines())
    assert not any("raised" in result for result in results), results
    return {"tools": tools, "results": results}


def text(result):
    return result["content"][0]["text"]


def front(upstream, config):
    return [os.environ["AEGIS"], "mcp", upstream, "-c", str(config), "--exit-when-idle", "1s"]


def wait_until_stopped(folder):
    eventually(lambda: '"stopped"' in (folder / "data/gateway.log").read_text())


def test_a_handle_passes_for_an_email_address_and_opens_only_for_its_tool(gateway, peers, shop):
    settings = f'default_agent = "a"\n[agents.a]\n[upstreams.shop]\nkind = "mcp"\nurl = "{shop}"'
    gateway.configure(settings, POLICIES)
    gateway.cli("policy", "pull")
    gateway.start(settings, POLICIES)

    def call(*calls):
        return run_client(peers, "ts 2", f"http://{gateway.address}/shop", calls)["results"]

    handle = call(["customer", {"id": 7}])[0]["structuredContent"]["email"]
    assert TypeAdapter(EmailStr).validate_python(handle) == handle
    mailed, searched = call(["mail", {"to": handle}], ["search", {"query": handle}])
    assert text(mailed) == f"{handle} moc.elpmaxe at ana"
    assert text(searched) == handle[::-1]


@pytest.fixture(scope="module")
def shop():
    with python_server(SHOP) as url:
        yield url


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("path", ["http to http", "http to stdio", "stdio to http"])
def test_a_client_lists_calls_is_denied_and_goes_on(gateway, peers, shop, client, path):
    command = json.dumps([sys.executable, str(SHOP)])
    endpoint = f"command = {command}" if path.endswith("stdio") else f'url = "{shop}"'
    settings = (
        f'default_agent = "local"\n[agents.local]\n[upstreams.shop]\nkind = "mcp"\n{endpoint}'
    )
    gateway.configure(settings, POLICIES)
    gateway.cli("policy", "pull")
    gateway.start(settings, POLICIES)
    url = f"http://{gateway.address}/shop"
    target = front("shop", gateway.folder / "aegis.toml") if path.startswith("stdio") else url

    got = run_client(peers, client, target, CALLS)
    allowed, denied, sanitized, searched = got["results"]
    assert got["tools"] == ["refund", "customer", "search", "mail"]
    assert allowed["structuredContent"] == {"result": 500}
    assert (denied["isError"], text(denied)) == (True, "Aegis: refunds over 500 are not allowed")
    handle = sanitized["structuredContent"]["email"]
    assert json.loads(text(sanitized)) == {"id": 7, "email": handle}
    assert all(found.startswith("email_h1_") for found in (handle, text(searched)[::-1]))
    greetings = [record.get("tool") for record in gateway.records()].count("initialize")
    assert greetings == (0 if client in ("python 2", "ts 2-auto") else 1)


@pytest.fixture
def files(peers, tmp_path):
    """The shipped example, with a scratch folder for /srv and the installed server for npx."""
    srv, folder = tmp_path / "srv", tmp_path / "gateway"
    for name in ("docs/a.txt", "docs-old/b.txt", "secrets/key"):
        (srv / name).parent.mkdir(parents=True)
        (srv / name).write_text(f"this is {name}")
    shutil.copytree(HERE / "../../examples/filesystem", folder)
    server = peers / "node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
    config = folder / "aegis.toml"
    npx = '"npx", "-y", "@modelcontextprotocol/server-filesystem"'
    installed = f'"{shutil.which("node")}", "{server}"'
    config.write_text(config.read_text().replace("/srv", str(srv)).replace(npx, installed))
    subprocess.run([os.environ["AEGIS"], "policy", "pull", "-c", config], check=True)
    yield srv, front("files", config)
    wait_until_stopped(folder)


@pytest.mark.parametrize("client", ["python 2", "ts 2-auto"])
def test_the_filesystem_server_is_held_to_one_folder(peers, files, client):
    srv, command = files
    good, key = f"{srv}/docs/a.txt", f"{srv}/secrets/key"
    allowed = [["read_text_file", {"path": path}] for path in (good, f"{srv}//docs/x/../a.txt")]
    escapes = [key, f"{srv}/docs/../secrets/key", f"{srv}/docs//..//secrets/key"]
    escapes += [f"{srv}/docs-old/b.txt", "secrets/key", "~/key"]
    denied = [["read_text_file", {"path": path}] for path in escapes] + [
        ["read_multiple_files", {"paths": [good, key]}],
        ["move_file", {"source": key, "destination": f"{srv}/docs/key"}],
        ["write_file", {"path": f"{srv}/new", "content": "x"}],
    ]
    results = run_client(peers, client, command, denied + allowed)["results"]
    assert all(r["isError"] and text(r).startswith("Aegis: ") for r in results[: len(denied)])
    assert [text(result) for result in results[len(denied) :]] == ["this is docs/a.txt"] * 2
    assert Path(key).exists() and not (srv / "new").exists()


def test_three_fronts_start_at_once_and_two_outlive_the_first(files):
    srv, command = files
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    fronts = [subprocess.Popen(command, **pipes) for _ in range(3)]

    def ask(front, method, params):
        print(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
            file=front.stdin,
        )
        return json.loads(front.stdout.readline())["result"]

    def read(front):
        call = {"name": "read_text_file", "arguments": {"path": f"{srv}/docs/a.txt"}}
        return text(ask(front, "tools/call", call))

    try:
        hello = {"capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
        for each in fronts:
            ask(each, "initialize", {"protocolVersion": "2025-03-26", **hello})
        assert [read(each) for each in fronts] == ["this is docs/a.txt"] * 3
        fronts[0].kill()
        fronts[0].wait()
        assert [read(each) for each in fronts[1:]] == ["this is docs/a.txt"] * 2
    finally:
        for each in fronts:
            each.communicate(timeout=60)


def test_init_puts_the_everything_server_behind_aegis(peers, tmp_path):
    server = peers / "node_modules/@modelcontextprotocol/server-everything/dist/index.js"
    direct = {"command": "node", "args": [str(server), "stdio"]}
    (tmp_path / "client.json").write_text(json.dumps({"mcpServers": {"everything": direct}}))
    subprocess.run([os.environ["AEGIS"], "init", "--from", "client.json"], cwd=tmp_path, check=True)
    entry = json.loads((tmp_path / "client.aegis.json").read_text())["mcpServers"]["everything"]
    calls = [["get-sum", {"a": 1, "b": 2}], ["get-tiny-image", {}], ["echo", {"message": "é"}]]
    through = [entry["command"], *entry["args"], "--exit-when-idle", "1s"]
    expected = run_client(peers, "ts 1", ["node", *direct["args"]], calls)
    assert run_client(peers, "ts 1", through, calls) == expected
    wait_until_stopped(tmp_path)
