use super::*;

const ELSEWHERE: &str = "incidents.ledger_file = \"ledger\"\n";

fn lose_the_disk(gateway: &mut Gateway) {
    gateway.kill();
    std::fs::rename(gateway.path("data"), gateway.path("lost")).unwrap();
}

#[test]
fn a_running_node_comes_back_under_a_new_origin_that_cites_the_old() {
    let settings = "limits = [{ id = \"mails\", actions = [\"mail.send\"], calls = 1, per = \"1h\" }]\ntrace.segment_size = \"8KiB\"\n";
    let mut gateway = begin_with_handles(settings, &[SANITIZE_CALLS]);
    let agent = billing(&gateway, "a");
    let poison = save(agent.tainted(), "profile/bank", ANA);
    let (stored, file) =
        (agent.value("profile/bank"), field(agent.upload("application/pdf", [0xff; 9]), "key"));
    mail(agent, "x").expect(200);
    let key = gateway.output("trace key");
    gateway.write("old.checkpoint", gateway.output("trace checkpoint"));
    let acknowledged = std::thread::scope(|scope| {
        let backup = scope.spawn(|| gateway.output("backup node.tar"));
        (0..)
            .take_while(|_| !backup.is_finished())
            .inspect(|n| _ = save(agent, "profile/busy", *n))
            .count()
    });
    assert_has(misuse(&gateway, "backup node.tar"), "already exists");
    assert_has(gateway.failure("restore node.tar"), "in use");
    lose_the_disk(&mut gateway);

    assert_has(gateway.output("restore node.tar"), "No ledger from after the backup");
    assert_has(gateway.failure("restore node.tar"), "is not empty");
    gateway.run();
    let agent = billing(&gateway, "a");
    assert_eq!(
        (agent.labels(), agent.value("profile/bank")),
        (json!(["untrusted"]), stored.clone())
    );
    assert_eq!(agent.send("POST /v1/reveal", json!({"text": stored})).json()["text"], ANA);
    assert_eq!(agent.get(&format!("files/{file}")).body, [0xff; 9]);
    assert!(current(&gateway, "profile/busy").as_u64() < Some(acknowledged as u64 + 1));
    mail(agent, "x").expect(429);

    let (old, new) = (key.split('+').next().unwrap(), gateway.output("trace key"));
    assert!(!new.starts_with(old));
    assert_has(
        gateway.record_with(json!({"event": "handed_over"}))["checkpoint"].as_str().unwrap(),
        old,
    );
    for key in [&key, &new] {
        assert_has(
            gateway
                .output(&format!("trace verify --key {} --checkpoint old.checkpoint", key.trim())),
            "ok:",
        );
    }
    assert_eq!(roll_back(&gateway, format!("{old}:{poison}"))["totals"]["failed"], 0);
}

#[test]
fn a_restore_applies_the_ledger_and_voids_approvals() {
    let mut gateway = begin(ELSEWHERE, &[ASK]);
    let agent = billing(&gateway, "a");
    save(agent, "profile/contact", ANA);
    save(agent, "pad/note", ANA);
    agent.send("POST /v1/session/checkpoint", json!({})).expect(200);
    let fact = field(agent.put("profile/fact", "wrong"), "ref");
    let token = ask(&gateway, "token issue --agent billing");
    gateway.output(&format!("approvals approve {}", gateway.refund(LARGE).approval()));
    gateway.output("backup node.tar");
    gateway.refund(LARGE).expect(200);
    // The erasure no longer meets this copy, and the backup still has it.
    save(agent, "pad/note", "something else");
    agent.send("POST /v1/session/checkpoint", json!({})).expect(200);
    gateway.output(&format!("erase --value {ANA} --apply"));
    agent.call(&format!("DELETE /v1/refs/{fact}")).expect(200);
    gateway.output(&format!("token revoke {}", token["token_id"].as_str().unwrap()));
    lose_the_disk(&mut gateway);

    let ledger = gateway.read("ledger");
    assert!(!ledger.contains("ana@"));
    std::fs::remove_file(gateway.path("ledger")).unwrap();
    assert_has(gateway.failure("restore node.tar"), "erased content could come back");
    gateway.write("ledger", ledger.replacen("tok_", "tok_0", 1));
    assert_has(gateway.failure("restore node.tar"), "line 4 is damaged");
    gateway.write("ledger", ledger.replace('\n', "\r\n"));
    assert_has(
        gateway.output("restore node.tar"),
        "Applied 3 erasures and revocations since, and voided 1 open approval",
    );
    assert!(!everything_in(&gateway, "data").contains(ANA));
    gateway.run();
    gateway.get("fact").coded(404, "revoked");
    gateway.request_with(token["token"].as_str().unwrap(), "GET /web/a").send().expect(401);
    gateway.refund(LARGE).approval();
}

#[test]
fn a_damaged_backup_or_wrong_keys_restore_nothing() {
    let (mut gateway, stranger) = (begin("", &[]), begin("", &[]));
    gateway.put("k", r#"{"value": 1}"#).expect(200);
    assert_has(gateway.cli_as("risk", "backup node.tar").stderr, "`admin`");
    gateway.output("backup node.tar --without-keys");
    lose_the_disk(&mut gateway);
    let whole = std::fs::read(gateway.path("node.tar")).unwrap();
    let mut flipped = whole.clone();
    flipped[memchr::memmem::find(&whole, b"aegis-journal").unwrap() + 200] ^= 1;
    for (bytes, cause) in [
        (&flipped[..], "is damaged or missing"),
        (&whole[..whole.len() / 2], "cannot use the backup"),
        (b"", "it is no backup"),
    ] {
        gateway.write("bad.tar", bytes);
        assert_has(gateway.failure("restore bad.tar --keys lost/keys"), cause);
    }
    assert_has(gateway.failure("restore node.tar"), "has no keys");
    let wrong = format!("restore node.tar --keys {}", stranger.path("data/keys").display());
    assert_has(gateway.failure(&wrong), "are not those of this backup");
    assert!(files_below(&gateway.path("data")).is_empty());

    gateway.write("data/restoring/node", "left by a crash");
    assert_has(gateway.failure("serve"), "was not finished");
    gateway.output("restore node.tar --keys lost/keys");
    gateway.run();
    assert_eq!(current(&gateway, "profile/k"), 1);
}
