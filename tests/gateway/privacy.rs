//! Promise 4: no raw content in anything that the gateway keeps or emits.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::harness::*;

/// Plain letters, so that nothing but its being content keeps it out.
const MARKER: &str = "quokkazebra";

#[test]
fn planted_markers_are_nowhere_to_be_found() {
    for mode in ["enforce", "shadow"] {
        let collector = Tool::start();
        let settings = format!(
            "mode = \"{mode}\"\nlog.level = \"debug\"\ntelemetry.otlp_endpoint = \"http://{}\"\nupstreams.dead.url = \"http://127.0.0.1:1\"",
            collector.address
        );
        let mut gateway =
            Gateway::start(&settings, &[PERMIT_ALL, CAP, SANITIZE_REPLIES, NO_CARDS_BACK]);
        gateway.tool.answers(200, &[], format!("{MARKER}@example.com 4242424242424242"));
        let calls = [
            ("POST /pay/refunds?@=@", r#"{"amount":1,"to":"@","@":"@"}"#),
            ("POST /pay/refunds", r#"{"amount":"@"}"#),
            ("POST /pay/refunds", r#"{"@":1,"@":2}"#),
            ("POST /pay/refunds", r#"{"a": @"#),
            ("POST /pay/@", "{}"),
            ("GET /pay/orders/@", ""),
            ("GET /pay/customers/@.json", ""),
            ("@ /web/users/@?@[@=@", ""),
            ("GET /web/@/@%zz", ""),
            ("GET /dead/@?@", ""),
            ("GET /@/@", ""),
            ("PUT /v1/sessions/@/v1/memory/profile/@", r#"{"value":{"@":"@"}}"#),
            ("PUT /v1/memory/profile/@", r#"{"value":1,"ttl":"@"}"#),
            ("PUT /v1/memory/profile/@", r#"{"@":1}"#),
            ("GET /v1/memory/@/@", ""),
            ("DELETE /v1/memory/profile/@", ""),
        ];
        let mut emitted = Vec::new();
        for (line, body) in calls {
            let request = gateway
                .request(&line.replace('@', MARKER))
                .header("aegis-session", MARKER)
                .header("tracestate", &format!("a={MARKER}"));
            let reply = request.json(&body.replace('@', MARKER)).send();
            emitted.extend((reply.status >= 400).then(|| (line.to_owned(), reply.body)));
        }
        emitted.push((
            "a refusal".into(),
            gateway.anonymous("GET /web/a").header("x-api-key", MARKER).send().body,
        ));
        emitted.push(("metrics".into(), gateway.probe("/metrics").body));
        gateway.stop();
        assert!(!collector.seen().is_empty() && gateway.logs().contains("decided"));
        emitted.push(("logs".into(), gateway.logs().into()));
        emitted.extend(collector.seen().into_iter().map(|seen| ("spans".into(), seen.body.into())));
        emitted.extend(
            files_below(&gateway.path("data"))
                .iter()
                .map(|file| (file.display().to_string(), std::fs::read(file).unwrap())),
        );

        let plain_hash = hex::encode(
            &ring::digest::digest(&ring::digest::SHA256, MARKER.as_bytes()).as_ref()[..8],
        );
        let in_base64 = (0..3).map(|skip| BASE64_STANDARD.encode(&MARKER[skip..skip + 9]));
        for needle in in_base64.chain([
            MARKER.into(),
            hex::encode(MARKER),
            plain_hash,
            TOKEN.into(),
            "4242424242".into(),
        ]) {
            for (place, bytes) in &emitted {
                assert!(
                    !String::from_utf8_lossy(bytes).to_lowercase().contains(&needle.to_lowercase()),
                    "{needle} is in {place}"
                );
            }
        }
    }
}

#[test]
fn hashes_are_keyed_and_paths_are_templates() {
    let record = || {
        let gateway = Gateway::start("", &[PERMIT_ALL]);
        let send = || {
            gateway.decision_of(&gateway.request("GET /web/v1/users/alice/orders?limit=5").send())
        };
        let (first, second) = (send(), send());
        assert_eq!(first["content_hash"], second["content_hash"]);
        first
    };
    let (ours, theirs) = (record(), record());
    assert_ne!(ours["content_hash"], theirs["content_hash"]);
    assert_eq!([&ours["tool"], &ours["arguments"]["limit"]], ["GET /v1/users/{}/orders", "string"]);
}
