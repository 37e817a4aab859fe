use super::*;

#[test]
fn every_key_rotates_and_old_data_handles_and_proofs_still_work() {
    let mut gateway = begin_with_handles("", &[SANITIZE_CALLS]);
    let (key, chain) = (gateway.output("trace key"), gateway.output("chain key"));
    let mut earlier = Vec::new();
    gateway.output(&format!(
        "incident report {} --out first.html",
        save(billing(&gateway, "b"), "profile/0", 1)
    ));
    for generation in 1..=3 {
        let agent = billing(&gateway, "a").tainted();
        let path = format!("profile/{generation}");
        let written = agent.put(&path, ANA);
        let (handle, file) =
            (agent.value(&path), field(agent.upload("application/pdf", [0xff, generation]), "key"));
        assert_has(handle.to_string(), &format!("email_h{generation}_"));
        assert_has(
            gateway.decision_of(&written)["content_hash"].to_string(),
            &format!("h{generation}:"),
        );
        earlier.push((path, handle, file, written.seq()));
        gateway.write("saved.checkpoint", gateway.output("trace checkpoint"));
        assert_eq!(gateway.listing("keys rotate").len(), 5);
        gateway.stop();
        gateway.run();
    }
    gateway.output("compact");
    let agent = billing(&gateway, "a");
    assert_eq!(agent.labels(), json!(["untrusted"]));
    for (path, handle, file, seq) in &earlier {
        assert_eq!(&agent.value(path), handle);
        assert_eq!(agent.send("POST /v1/reveal", json!({"text": handle})).json()["text"], ANA);
        assert_eq!(agent.get(&format!("files/{file}")).body.len(), 2);
        assert!(
            gateway
                .listing(&format!("trace find --value {ANA}"))
                .iter()
                .any(|record| record["seq"] == *seq)
        );
    }
    assert!(gateway.output("trace key") != key && gateway.output("chain key") != chain);
    assert_has(
        gateway.output(&format!("trace verify --key {} --checkpoint saved.checkpoint", key.trim())),
        "ok:",
    );
    gateway.output(&format!("incident report {} --out report.html", earlier[0].3));
    gateway.output(&format!("trace verify report.html --key {}", key.trim()));
    gateway.output("trace verify first.html");
    gateway.output("trace export audit");
    gateway.output("trace verify audit");
    assert_has(
        gateway
            .failure(&format!("trace verify --key {}", begin("", &[]).output("trace key").trim())),
        "never signed",
    );

    gateway.stop();
    let journal = files_below(&gateway.path("data/journal"))
        .into_iter()
        .filter(|it| it.extension().is_some());
    assert!(
        journal
            .map(|file| std::fs::read_to_string(file).unwrap())
            .all(|text| text.contains(" data-4 "))
    );
    std::fs::remove_file(gateway.path("data/keys/handles-4.key")).unwrap();
    assert_has(gateway.failure("serve"), "the key handles-4 of this data is not in");
}
