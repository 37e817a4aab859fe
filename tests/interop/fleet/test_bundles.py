"""A signed policy bundle, published in a bucket."""

import re

from conftest import eventually

from .pods import POLICIES
from .relay import Relay

CASE = """
[[case]]
name = "a small refund passes"
agent = "billing"
action = "pay.refund"
input = { amount = 1 }
expect = "allow"
"""


def test_gateways_follow_a_bundle_and_never_go_back(own, minio):
    author = own.pod()
    (author.folder / "policies/main.test.toml").write_text(CASE)
    [key] = re.findall(r"ed25519:[\w+/=]+", author.cli("policy", "key", "bundle.key"))
    author.cli("policy", "key", "other.key")

    def signed(most, key="bundle.key"):
        (author.folder / "policies/main.cedar").write_text(POLICIES.replace("> 500", f"> {most}"))
        author.cli("policy", "bundle", f"{most}.bundle", "--key", key, "--name", "billing")
        return (author.folder / f"{most}.bundle").read_bytes()

    def allows(pod, amount):
        return pod.call("pay/refund", {"amount": amount}).status == 200

    place = f"{own.bucket}/policies/billing.bundle"
    own.change(bundle={"url": f"s3://{place}", "name": "billing", "keys": [key], "every": "200ms"})
    assert "no good bundle" in own.pod().refusal()
    lax, strict, foreign = signed(300), signed(100), signed(400, "other.key")
    minio.put(place, lax)
    gateways = own.start("serve", "serve")
    assert all(allows(pod, 300) and not allows(pod, 301) for pod in gateways)

    for refused in (foreign, lax):
        minio.put(place, strict)
        for pod in gateways:
            eventually(lambda pod=pod: not allows(pod, 101))
            eventually(lambda pod=pod: pod.metric("aegis_policy_stale") == 0)
        minio.put(place, refused)
        for pod in gateways:
            eventually(lambda pod=pod: pod.metric("aegis_policy_stale") == 1)
            assert allows(pod, 100) and not allows(pod, 101)

    with Relay(minio) as network:
        network.cut()
        for endpoint in (minio.url, network.via(minio.url)):
            new = own.pod(object_store={"endpoint": endpoint}).start()
            assert allows(new, 100) and not allows(new, 101)
