"""Other people's readers of our formats: Go's sumdb packages, and Prometheus's parser."""

import os
import subprocess
from pathlib import Path

from conftest import PERMIT, eventually
from prometheus_client.openmetrics.parser import text_string_to_metric_families


def test_go_accepts_our_checkpoint_proofs_and_tiles(gateway, tmp_path):
    checker = tmp_path / "tlog"
    environment = os.environ | {
        "GO111MODULE": "off",
        "GOPATH": "/usr/share/gocode",
        "GOCACHE": str(tmp_path / "cache"),
    }
    source = Path(__file__).parent / "tlog/main.go"
    subprocess.run(["go", "build", "-o", checker, source], env=environment, check=True)

    def save(name, *arguments):
        (tmp_path / name).write_text(gateway.cli("trace", *arguments))
        return tmp_path / name

    gateway.start('trace.segment_size = "64KiB"', PERMIT)
    for n in range(300):
        assert gateway.send("PUT", f"/v1/memory/profile/{n}", {"value": n})[0] == 200
        if n == 100:
            old = save("old", "checkpoint")
    gateway.stop()
    gateway.cli("trace", "export", "out")
    proofs = [save("extends", "prove", "--checkpoint", old)]
    proofs += [save(f"proof-{seq}", "prove", seq) for seq in (0, 1, 255, 256, 511, 512, 600)]
    command = [checker, gateway.cli("trace", "key").strip(), tmp_path / "out", old, *proofs]
    assert subprocess.check_output(command, text=True) == "ok: 601 records, 8 proofs\n"

    proofs[-1].write_text(proofs[-1].read_text().replace("index 600", "index 599"))
    assert subprocess.run(command, check=False, capture_output=True).returncode == 1


def test_prometheus_parses_our_metrics(gateway):
    gateway.start("", PERMIT)
    gateway.send("PUT", "/v1/memory/profile/k", {"value": "ana@example.com"})
    families = {f.name: f for f in text_string_to_metric_families(gateway.probe("/metrics")[1])}
    [finding] = families["aegis_dlp_findings"].samples
    assert (finding.labels, finding.value) == ({"kind": "email"}, 1)


def test_prometheus_reads_spend_and_the_queue_of_approvals(gateway, payments):
    settings = f"""
    approvals.hold = "0s"
    limits = [{{ id = "refunds", calls = 10, cost = 5000, concurrent = 2, per = "1d" }}]
    [upstreams.pay]
    url = "{payments.url}"
    [upstreams.pay.tools.refund]
    route = "POST /refunds"
    input.amount = "integer"
    cost = {{ arguments."/amount" = 1, reply."/fee" = 1, reserve = 5 }}
    """
    policies = """
    @approval forbid (principal, action == Action::"pay.refund", resource)
    when { context.input.amount > 500 };
    """
    payments.reply["fee"] = 0.5
    gateway.start(settings, PERMIT + policies)
    statuses = [gateway.send("POST", "/pay/refunds", {"amount": n})[0] for n in (40, 600, 700)]
    assert statuses == [200, 403, 403]
    gateway.cli("approvals", "deny", gateway.rows("approvals", "list")[0]["id"])

    def measures(name):
        sorts = ("calls", "cost", "concurrent")
        return [gateway.metric(name, limit="refunds", measure=sort) for sort in sorts]

    assert eventually(lambda: gateway.metric("aegis_cost_settled_total")) == 40.5
    assert gateway.metric("aegis_cost_estimated_total", action="pay.refund") == 45
    assert measures("aegis_limit_used") == [1, 40.5, 0]
    assert measures("aegis_limit_max") == [10, 5000, 2]
    assert gateway.metric("aegis_approvals_pending", agent="billing") == 1
    assert gateway.metric("aegis_approval_seconds_count", status="denied") == 1
