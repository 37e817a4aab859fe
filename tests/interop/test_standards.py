"""Other people's readers of our formats: Go's sumdb packages, and Prometheus's parser."""

import os
import subprocess
from pathlib import Path

from prometheus_client.openmetrics.parser import text_string_to_metric_families

PERMIT = "permit (principal, action, resource);"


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
