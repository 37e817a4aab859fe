"""monitoring/ in a real Prometheus that scrapes `aegis demo --serve`, or a fleet."""

import json
import math
import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from conftest import eventually, free_ports, stand_in
from fleet.pods import Fleet
from fleet.servers import Minio, Postgres

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "monitoring/alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((ROOT / "monitoring/grafana.json").read_text())
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
# promtool's tests make up their series, so they would pass with a wrong name or label.
SELECTORS = {it: it for rule in RULES for it in re.findall(r"aegis_\w+(?:{.*?})?", rule["expr"])}
# What Grafana puts in place of the variables, with everything selected.
VARIABLES = {"__range": "21600s", "__rate_interval": "5m"} | {
    it["name"]: it["allValue"] for it in DASHBOARD["templating"]["list"] if "allValue" in it
}


def expand(query, **chosen):
    return re.sub(r"\$(\w+)", lambda it: (VARIABLES | chosen)[it[1]], query)


def of_a_fleet(queries, wanted=True):
    """Those that need a series which a lone gateway lacks, or the others."""
    return {
        name: expand(query)
        for name, query in queries.items()
        if re.search(r"aegis_\w+", query)[0].startswith(("aegis_service_", "aegis_fleet_"))
        == wanted
    }


class Prometheus:
    def __init__(self, address):
        self.address = address

    def ask(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"
        with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
            return json.load(reply)["data"]

    def values(self, query):
        """Without NaN, of which Grafana draws nothing."""
        values = [float(it["value"][1]) for it in self.ask("query", query=query)["result"]]
        return [it for it in values if not math.isnan(it)]

    def lacking(self, queries):
        """The names of those that never give data. The demo's agents repeat themselves each minute."""
        deadline = time.monotonic() + 150
        while True:
            queries = {name: query for name, query in queries.items() if not self.values(query)}
            if not queries or time.monotonic() > deadline:
                return list(queries)
            time.sleep(0.25)


@contextmanager
def running(command, log, ready, **env):
    """Gives the match of `ready` in what the command prints."""

    def found():
        assert process.poll() is None, log.read_text()
        return re.search(ready, log.read_text())

    env = {"PATH": os.environ["PATH"], **env}
    with (
        log.open("w") as out,
        subprocess.Popen(command, cwd=log.parent, env=env, stdout=out, stderr=out) as process,
    ):
        try:
            yield eventually(found)
        finally:
            process.kill()


@contextmanager
def scraping(folder, *targets):
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "aegis", "static_configs": [{"targets": list(targets)}]}],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address={address}",
    ]
    with running(command, folder / "prometheus.log", "Server is ready"):
        yield Prometheus(address)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitoring")
    demo = [os.environ["AEGIS"], "demo", "--serve"]
    with (
        running(demo, folder / "demo.log", r"http://(\S+)/console/", TMPDIR=folder) as console,
        scraping(folder, console[1]) as prometheus,
    ):
        yield prometheus


def promtool(*arguments):
    done = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_passes_the_alert_tests():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", ALERTS.with_suffix(".test.yml"))


def test_each_alert_fires_in_a_test_and_is_in_the_docs():
    tests = yaml.safe_load(ALERTS.with_suffix(".test.yml").read_text())["tests"]
    fired = {
        it["alertname"] for test in tests for it in test["alert_rule_test"] if "exp_alerts" in it
    }
    documented = set(re.findall(r"`(Aegis\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert {rule["alert"] for rule in RULES} == fired == documented


def test_every_dashboard_query_gives_data(prometheus):
    assert prometheus.lacking(of_a_fleet(QUERIES, False)) == []


def test_the_dashboard_shows_what_the_demo_did(prometheus):
    def shown(name, **chosen):
        return eventually(lambda: prometheus.values(expand(QUERIES[name], **chosen)))

    assert shown("Trace writable: writable") == [1]
    assert shown("Restore success: succeeded") == [1]
    assert shown("Cost variance: {{action}}") == [pytest.approx(0)]
    assert shown("Approval queue depth: {{agent}} pending", agent="billing") == [1]
    assert shown("Approval queue depth: {{agent}} pending", agent="mailer") == [0]
    assert 0 < shown("Spend against budget: {{limit}} {{counter}} (enforced: {{enforced}})")[0] < 1


def test_each_variable_has_choices(prometheus):
    def choices(name):
        [query] = [it["query"] for it in DASHBOARD["templating"]["list"] if it["name"] == name]
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", query).groups()
        match = {"match[]": expand(series)}
        return eventually(lambda: prometheus.ask(f"label/{label}/values", **match))

    assert choices("job") == ["aegis"]
    assert len(choices("instance")) == 1
    assert choices("agent") == ["billing", "mailer"]


def test_every_series_that_an_alert_selects_exists(prometheus):
    assert prometheus.lacking(of_a_fleet(SELECTORS, False)) == []


def test_a_fleet_has_the_other_series_and_its_queue_counts_once(tmp_path):
    with (
        Postgres() as postgres,
        Minio() as minio,
        stand_in() as tool,
        Fleet(tmp_path, postgres, minio, tool) as fleet,
    ):
        pod, hub = fleet.start("serve", "hub")
        assert pod.call("pay/refund", {"amount": 900})["approval_id"]
        with scraping(tmp_path, pod.admin, hub.admin) as prometheus:
            assert prometheus.lacking(of_a_fleet(QUERIES | SELECTORS)) == []
            eventually(lambda: prometheus.values("sum(aegis_approvals_pending)") == [2])
            depth = expand(QUERIES["Approval queue depth: {{agent}} pending"], agent="billing")
            assert prometheus.values(depth) == [1]


def test_the_rules_run_and_the_demos_rule_on_trial_fires_one(prometheus):
    def evaluated():
        rules = [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    assert prometheus.lacking({"firing": 'ALERTS{alertname="AegisWouldBlock"}'}) == []
    assert [it["lastError"] for it in eventually(evaluated) if it["health"] != "ok"] == []
