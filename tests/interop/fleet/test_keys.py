"""A fleet's keys: who gets them, who is refused, and what wraps them."""

import json

from .pods import MASTER


def test_a_replaced_pod_has_the_fleets_keys_and_a_log_of_its_own(own):
    pod = own.pod().start()
    written = pod.put("profile/plan", "pro").ok()
    handle = pod.call("crm/customers", {"email": "ana@example.com"})["email"]
    pod.call("pay/charge", {"amount": 100}).ok()
    origin = pod.origin
    pod.lose_disk().start()
    assert pod.origin != origin and pod.origin.rpartition("/")[0] == origin.rpartition("/")[0]
    read = pod.get("profile/plan").ok()
    assert (read["value"], read["provenance"]) == ("pro", written["provenance"])
    assert pod.call("crm/customers", {"email": "ana@example.com"})["email"] == handle
    assert pod.call("pay/charge", {"amount": 1}).status == 429
    assert all("aegis-key 1" not in file.read_text() for file in pod.data.glob("keys/*"))


def test_foreign_keys_and_a_wrong_master_are_refused(own, fleet):
    pod = own.pod().start()
    pod.put("profile/plan", "pro").ok()
    pod.stop()
    assert "the master key is not the one" in own.pod(env={"MASTER": "x" * 32}).refusal()
    pod.env["DATABASE"] = fleet.database
    assert "are not those of this database" in pod.refusal()
    pod.env["DATABASE"] = own.postgres.fresh()
    assert "the database is empty" in pod.refusal()
    pod.env["DATABASE"] = own.database
    assert pod.start().get("profile/plan")["value"] == "pro"


def test_keys_that_are_not_wrapped_are_not_taken_from_the_database(own):
    own.pod().start().stop()
    lone = own.pod(keys=None, postgres=None, object_store=None).start()
    plain = json.dumps({file.name: file.read_text() for file in lone.data.glob("keys/*.key")})
    own.sql(f"update aegis_fleet set keys = $${plain}$$")
    assert "not wrapped" in own.pod().refusal()


def test_a_master_key_gives_way_to_vault_and_rewrap_follows_a_rotation(own, vault):
    running = own.pod().start()
    running.put("profile/plan", "pro").ok()
    stale = own.pod()
    own.use_vault(vault)
    pod = own.pod()
    assert "a master key wraps these keys" in pod.refusal()
    (pod.folder / "old.key").write_text(MASTER)
    pod.cli("keys", "rewrap", "--from", "old.key")
    assert "vault:v1:" in own.sql("select keys from aegis_fleet")
    assert "the master key is not the one" in stale.refusal()

    vault.api(f"transit/keys/{own.bucket}/rotate")
    pod.cli("keys", "rewrap")
    vault.api(f"transit/keys/{own.bucket}/config", min_decryption_version=2)
    assert own.pod().start().get("profile/plan")["value"] == "pro"
    running.put("profile/plan", "max").ok()
    running.stop()
    running.env = pod.env
    running.change(keys={"master_key_env": None, **pod.settings["keys"]}).start()
    assert running.get("profile/plan")["value"] == "max"
    assert "answered 403" in own.pod(env={"VAULT": "not-a-token-of-this-vault"}).refusal()


def test_a_pod_logs_in_to_vault_as_its_service_account(own, vault, cluster):
    own.use_vault(vault)
    vault.api("sys/auth/kubernetes", type="kubernetes")
    vault.api(
        "auth/kubernetes/config",
        kubernetes_host=f"https://127.0.0.1:{cluster.port}",
        kubernetes_ca_cert=cluster.ca_file.read_text(),
        token_reviewer_jwt=cluster.admin_token,
        disable_local_ca_jwt=True,
    )
    vault.api(
        "auth/kubernetes/role/aegis",
        bound_service_account_names=["billing"],
        bound_service_account_namespaces=["shop"],
        audience="vault",
        token_policies=[own.bucket],
    )
    login = {"token_env": None, "kubernetes_role": "aegis", "kubernetes_token_file": "pod.token"}
    pod = own.pod(keys={"vault": login})
    (pod.folder / "pod.token").write_text(cluster.token("reports", "vault"))
    assert "answered 403 to auth/kubernetes/login" in pod.refusal()
    (pod.folder / "pod.token").write_text(cluster.token("billing", "vault"))
    pod.start().put("profile/plan", "pro").ok()
    assert own.pod().start().get("profile/plan")["value"] == "pro"
