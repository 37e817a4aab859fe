"""Service account tokens and their keys, from a real kube-apiserver with etcd."""

import http.client
import json
import os
import secrets
import ssl
import subprocess
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from conftest import PERMIT, eventually, free_ports
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

ISSUER = "https://kubernetes.default.svc.cluster.local"
SETTINGS = """
[issuers.cluster]
issuer = "{issuer}"
audience = "aegis"
jwks_url = "https://127.0.0.1:{port}/openid/v1/jwks"
ca_file = "{ca_file}"
jwks_token_file = "own.token"
"""
BY_SUBJECT = 'agents = { "system:serviceaccount:shop:billing" = "billing" }'


class Cluster:
    def __init__(self, folder, port):
        self.port, self.ca_file = port, folder / "apiserver.crt"
        self.admin_token = secrets.token_hex()

    def send(self, method, path, body=None):
        trust = ssl.create_default_context(cafile=self.ca_file)
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=60, context=trust)
        headers = {
            "authorization": f"Bearer {self.admin_token}",
            "content-type": "application/json",
        }
        with closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def create(self, path, body):
        status, reply = self.send("POST", f"/api/v1/{path}", body)
        assert status == 201, reply
        return json.loads(reply)

    def token(self, account, *audiences):
        path = f"namespaces/shop/serviceaccounts/{account}/token"
        return self.create(path, {"spec": {"audiences": audiences}})["status"]["token"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{each}" for each in etcd_ports)
    cluster = Cluster(folder, port)
    (folder / "users.csv").write_text(f"{cluster.admin_token},admin,1,system:masters\n")
    (folder / "accounts.key").write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    flags = {
        "etcd": [
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ],
        "kube-apiserver": [
            f"--etcd-servers={clients}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            "--cert-dir=.",
            "--token-auth-file=users.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={ISSUER}",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
        ],
    }
    log, processes = folder / "log", []

    def ready():
        assert all(process.poll() is None for process in processes), log.read_text()
        try:
            return cluster.send("GET", "/readyz")[0] == 200
        except OSError:
            return False

    with ExitStack() as stack:
        output = stack.enter_context(log.open("w"))
        for program, arguments in flags.items():
            command = [Path(os.environ["KUBERNETES"]) / program, *arguments]
            process = subprocess.Popen(command, cwd=folder, env={}, stdout=output, stderr=output)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        eventually(ready)
        cluster.create("namespaces", {"metadata": {"name": "shop"}})
        for account in ("billing", "reports"):
            cluster.create("namespaces/shop/serviceaccounts", {"metadata": {"name": account}})
        yield cluster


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
