"""The `aegis` steps of docs/policy-ci.yml, run as written in a folder from `aegis init`."""

import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from conftest import Gateway

WORKFLOW = yaml.safe_load((Path(__file__).parents[2] / "docs/policy-ci.yml").read_text())
JOB = WORKFLOW["jobs"]["policies"]
STEPS = {it["name"]: it for it in JOB["steps"] if it.get("run", "").startswith("aegis ")}
APPROVER = "approver-token-0123456789"
OPERATOR = '\n[operators.ci]\ntoken_env = "CI_TOKEN"\nrole = "approver"\n'
NO_WRITES = '@id("no-writes") forbid (principal, action == Action::"write", resource);'


class Starter(Gateway):
    def configure(self, settings, _policies):
        self.cli("init")
        config = self.folder / "aegis.toml"
        text = config.read_text().replace(":7070", ":0").replace(":7071", ":0")
        config.write_text(text + settings)


class Checkout:
    """A pull request's files on a runner, which has neither the data folder nor agents' tokens."""

    def __init__(self, folder, gateway):
        self.folder, self.summary = folder, folder / "summary.md"
        subprocess.run([os.environ["AEGIS"], "init", folder], check=True, capture_output=True)
        (folder / "billing.token").unlink()
        self.settings = {
            "${{ vars.AEGIS_SERVER }}": f"http://{gateway.admin}",
            "${{ secrets.AEGIS_OPERATOR_TOKEN }}": APPROVER,
        }

    def run(self, name):
        given = WORKFLOW.get("env", {}) | JOB.get("env", {}) | STEPS[name].get("env", {})
        env = {variable: self.settings[value] for variable, value in given.items()} | {
            "PATH": f"{Path(os.environ['AEGIS']).parent}:{os.environ['PATH']}",
            "GITHUB_STEP_SUMMARY": str(self.summary),
        }
        # This is what GitHub makes of `shell: bash`.
        assert WORKFLOW["defaults"]["run"]["shell"] == "bash"
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", STEPS[name]["run"]]
        return subprocess.run(
            command, cwd=self.folder, env=env, capture_output=True, text=True, check=False
        )


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    gateway = Starter(tmp_path_factory.mktemp("deployed"))
    try:
        gateway.start(OPERATOR, "", CI_TOKEN=APPROVER)
        assert gateway.write_as((gateway.folder / "billing.token").read_text().strip())[0] == 200
        yield gateway
    finally:
        gateway.stop()


def test_the_starter_policies_pass_every_step(deployed, tmp_path):
    checkout = Checkout(tmp_path, deployed)
    assert list(STEPS) == ["Check", "Test", "Fuzz", "Backtest"]
    for name in STEPS:
        done = checkout.run(name)
        assert done.returncode == 0, done.stderr
    [upload] = [it for it in JOB["steps"] if "upload-artifact" in it.get("uses", "")]
    assert ElementTree.parse(tmp_path / upload["with"]["path"]).findall(".//testcase")
    summary = checkout.summary.read_text()
    assert "# Fuzzing the policy version" in summary
    assert "Of 1 call, 0 would change, 1 would not" in summary
    actions = [it.get("action") for it in deployed.records() if it["kind"] == "operator"]
    assert "incident.redecide" in actions
    assert "policy.fuzz" not in actions


def test_a_rule_that_blocks_past_calls_fails_and_is_in_the_summary(deployed, tmp_path):
    checkout = Checkout(tmp_path, deployed)
    (tmp_path / "policies/new.cedar").write_text(NO_WRITES)
    assert [checkout.run(name).returncode for name in ("Check", "Test", "Backtest")] == [0, 1, 1]
    assert "Of 1 call, 1 would change" in checkout.summary.read_text()
