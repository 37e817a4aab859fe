"""Service account tokens and their keys, from a real kube-apiserver with etcd."""

import pytest
from conftest import ISSUER, PERMIT, eventually

SETTINGS = """
[issuers.cluster]
issuer = "{issuer}"
audience = "aegis"
jwks_url = "https://127.0.0.1:{port}/openid/v1/jwks"
ca_file = "{ca_file}"
jwks_token_file = "own.token"
"""
BY_SUBJECT = 'agents = { "system:serviceaccount:shop:billing" = "billing" }'


@pytest.fixture
def start(gateway, cluster):
    def start(mapping, own_token=None):
        (gateway.folder / "own.token").write_text(own_token or cluster.token("billing"))
        settings = SETTINGS.format(issuer=ISSUER, port=cluster.port, ca_file=cluster.ca_file)
        gateway.start(settings + mapping, PERMIT)

    return start


@pytest.mark.parametrize(
    "mapping",
    [BY_SUBJECT, 'name_claim = "/kubernetes.io/serviceaccount/name"\nagents.billing = "billing"'],
    ids=["subject", "pointer"],
)
def test_a_service_account_is_its_agent(gateway, cluster, start, mapping):
    start(mapping)
    assert gateway.write_as(cluster.token("billing", "aegis"))[0] == 200
    [decision] = [record for record in gateway.records() if record["kind"] == "decision"]
    assert (decision["agent_id"], decision["credential"]) == ("billing", "jwt:cluster")


def test_other_audiences_and_unmapped_accounts_get_401(gateway, cluster, start):
    start(BY_SUBJECT)
    assert gateway.write_as(cluster.token("billing", "vault", "aegis"))[0] == 200
    for audiences in (["vault"], []):
        status, reply = gateway.write_as(cluster.token("billing", *audiences))
        assert status == 401 and "another audience" in reply
    assert gateway.write_as(cluster.token("reports", "aegis"))[0] == 401


def test_tokens_get_503_until_the_cluster_gives_its_keys(gateway, cluster, start):
    token = cluster.token("billing", "aegis")
    start(BY_SUBJECT, own_token="not-a-token-of-the-cluster")
    assert gateway.write_as(token)[0] == 503
    (gateway.folder / "own.token").write_text(cluster.token("billing"))
    eventually(lambda: gateway.write_as(token)[0] == 200)
