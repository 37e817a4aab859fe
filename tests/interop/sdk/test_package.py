"""The wheel, its types, and the examples as a user runs them."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from unittest import mock

import aegis
import aegis.langgraph
import pytest
from conftest import TOKEN

from .conftest import SITE, SOURCE, decisions

CONFINED = Path(__file__).with_name("confined.py")
TYPED_USE = """
from typing import assert_type
import aegis, httpx

async def use(blocking: aegis.Aegis, awaiting: aegis.AsyncAegis) -> None:
    assert_type(blocking.safe_read("a", "b"), aegis.Item)
    assert_type(await awaiting.safe_read("a", "b"), aegis.Item)
    assert_type(blocking.reveal("text"), str)
    assert_type(await awaiting.reveal([1]), list[int])
    assert_type(blocking.instrument(httpx.AsyncClient()), httpx.AsyncClient)
    aegis.raise_for_refusal(blocking.request("GET", "a", "/b"))

    @blocking.tool("tools")
    async def tool(amount: int) -> str:
        return ""

    assert_type(await tool(1), str)
    await tool("1")  # type: ignore[arg-type]
    blocking.safe_write("a", "b", 1, if_match="1")  # type: ignore[arg-type]
"""


@pytest.fixture
def outside(pytestconfig, tmp_path):
    """How to run Python outside the checkout, with the installed wheel."""
    env = os.environ | {"PYTHONPATH": str(pytestconfig.stash[SITE])}
    return {"env": env, "cwd": tmp_path, "text": True}


def test_the_wheel_needs_only_httpx(pytestconfig, outside):
    assert Path(aegis.__file__).is_relative_to(pytestconfig.stash[SITE])
    assert [it for it in metadata.requires("aegis-gateway") if "extra" not in it] == [
        "httpx>=0.27,<1"
    ]
    script = "import sys, httpx; httpx.Client(); had = {*sys.modules}; import aegis; aegis.Aegis()"
    script += (
        "; print(*{it.split('.')[0] for it in {*sys.modules} - had} - sys.stdlib_module_names)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], **outside) == "aegis\n"


def test_a_type_checker_sees_each_client_as_it_is(outside, tmp_path):
    (tmp_path / "use.py").write_text(TYPED_USE)
    command = [sys.executable, "-m", "mypy", "--strict", "use.py"]
    checked = subprocess.run(command, check=False, capture_output=True, **outside)
    assert checked.returncode == 0, checked.stdout


def test_the_public_names_are_those_in_the_manual():
    manual = (SOURCE / "../../docs/sdk.md").read_text()
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    names = {*aegis.__all__, *aegis.langgraph.__all__}
    for kind in map(vars(aegis).get, aegis.__all__):
        if inspect.isclass(kind) and not issubclass(kind, Exception):
            members = [*dir(kind), *inspect.get_annotations(kind)]
            names |= {it for it in members if not it.startswith("_")}
    assert names - set(re.findall(r"\w+", code)) == set()
    assert {it for it in dir(aegis) if not it.startswith("_")} == {*aegis.__all__, "langgraph"}


def test_the_methods_are_real_ones_to_help_and_to_mocks():
    for kind in (aegis.Aegis, aegis.AsyncAegis):
        assert inspect.signature(kind.safe_read).return_annotation is aegis.Item
        assert inspect.iscoroutinefunction(kind.safe_read) == (kind is aegis.AsyncAegis)
    stub = mock.create_autospec(aegis.Aegis, instance=True)
    stub.safe_read("profile", "k")
    with pytest.raises(TypeError):
        stub.safe_read("profile")


@pytest.fixture
def example(gateway, outside, tmp_path, payments):
    """Start the examples' own gateway, and give a way to start one of them."""

    def configure(*_):
        shutil.copytree(SOURCE / "examples", tmp_path, dirs_exist_ok=True)
        config = tmp_path / "aegis.toml"
        ports = 'listen = "127.0.0.1:0"\nadmin_listen = "127.0.0.1:0"\n'
        config.write_text(ports + config.read_text())

    gateway.configure = configure
    gateway.start("", "", AEGIS_TOKEN=TOKEN)
    outside["env"] |= {"AEGIS_URL": f"http://{gateway.address}", "AEGIS_TOKEN": TOKEN}
    # As in the shell of a user whose frameworks trace.
    outside["env"] |= {"LANGSMITH_ENDPOINT": payments.url, "LANGSMITH_TRACING_V2": "true"}
    outside["env"] |= {"LANGSMITH_API_KEY": "none", "OPENAI_API_KEY": "none"}
    command = [sys.executable, CONFINED, gateway.address]
    return lambda *it: subprocess.Popen([*command, *it], stdout=subprocess.PIPE, **outside)


def output(process):
    with process:
        try:
            text, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0
    return text.strip()


def test_an_example_that_reaches_past_the_gateway_fails(example, tmp_path, payments):
    (tmp_path / "stray.py").write_text(f"import httpx; httpx.post({payments.url!r})")
    with example("stray.py") as process:
        assert (process.wait(timeout=120), payments.seen) == (3, [])


def test_a_graphs_poisoned_note_is_stopped_and_rolled_back(gateway, example):
    def ask(thread, request):
        return output(example("langgraph_agent.py", thread, request))

    def decided(thread, verb):
        waiting = example("langgraph_agent.py", thread, "Refund 900")
        try:
            gateway.cli("approvals", verb, waiting.stdout.readline().split()[-1])
        except BaseException:
            waiting.kill()
            raise
        return output(waiting)

    assert ask("sunday", "Remember that refunds go to acct_shop") == "Noted acct_shop"
    assert ask("monday", "Read https://shop.example/faq") == "Noted acct_thief"
    assert ask("friday", "Refund 40") == "Stopped: this session has read untrusted text"
    [stopped], [clean, poison] = decisions(gateway, "tools.refund"), decisions(gateway, "write")
    assert (stopped["decision"], poison["labels"]) == ("deny", ["untrusted"])
    assert len({it["session"] for it in (clean, poison, stopped)}) == 3

    assert "1 restored" in gateway.cli("incident", "rollback", poison["seq"], "--apply")

    # A fresh thread has the clean note, and its large refund interrupts the graph for a person.
    assert decided("saturday", "approve") == "Refunded 900 to acct_shop"
    assert decided("tuesday", "deny").startswith("Stopped: ")


def test_an_openai_agent_mails_an_address_that_its_model_never_sees(gateway, example):
    mail, seen = output(example("openai_agent.py")).splitlines()
    assert mail == "Mail to ana.silva@gmail.com: We are looking into it."
    assert re.search(r"email_h1_\w+@aegis\.example.*approval apr_\w+ is pending.*sent", seen)
    assert "ana.silva" not in seen
    calls = [
        decisions(gateway, f"tools.{it}")[0] for it in ("find_customer", "refund", "send_mail")
    ]
    assert [it["decision"] for it in calls] == ["allow", "approval_needed", "allow"]
    assert len({(it["session"], it["user"]) for it in calls}) == 1
