//! `receive`: whole replies and streams.

use std::io::Write;

use crate::harness::*;

const TEXT: &[(&str, &str)] = &[("content-type", "text/plain")];

#[test]
fn a_json_reply_is_inspected_however_it_is_labelled() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let labels: [&[(&str, &str)]; 4] = [
        &[("content-type", "application/json;charset=UTF-8")],
        &[("content-type", "Application/JSON")],
        TEXT,
        &[],
    ];
    for (status, label) in [200, 201, 404, 500].into_iter().zip(labels) {
        for mark in ["", "\u{FEFF}"] {
            let body = |to| {
                format!(r#"{mark}{{"id":9007199254740993,"structuredContent":{{"to":"{to}"}}}}"#)
            };
            gateway.tool.answers(status, label, body(r"a.very.long.address\u0040example.com"));
            let reply = gateway.request("GET /web/a").send().expect(status);
            assert_eq!((reply.text(), reply.decision()), (body("[REDACTED:email]"), "sanitize"));
            assert_eq!(
                reply.header("content-length").unwrap(),
                body("[REDACTED:email]").len().to_string()
            );
            gateway.record_with(
                json!({"action": "receive", "decision": "sanitize", "call": reply.seq()}),
            );
        }
    }
}

#[test]
fn a_withheld_reply_says_that_the_tool_ran() {
    let gateway = Gateway::start("", &[PERMIT_ALL, NO_CARDS_BACK]);
    gateway.tool.answers(200, JSON, r#"{"card":"4242424242424242"}"#);
    let reply = gateway.refund("{}").refused(403, "do not retry");
    assert_eq!((&reply.json()["executed"], reply.decision()), (&json!("yes"), "deny"));
    assert_eq!(gateway.outcome_of(&reply)["outcome"], "withheld");
}

#[test]
fn only_sanitize_lifts_a_forbid_on_a_reply() {
    let rule = r#"@approval forbid (principal, action == Action::"receive", resource);"#;
    let gateway = Gateway::start("", &[PERMIT_ALL, rule]);
    assert_eq!(gateway.refund("{}").refused(403, "withheld").decision(), "deny");
}

#[test]
fn a_compressed_reply_is_inspected_and_no_other_coding_is_offered() {
    const GZIP: &[(&str, &str)] =
        &[("content-type", "application/json"), ("content-encoding", "gzip")];
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let get = |offer| gateway.request("GET /web/a").header("accept-encoding", offer).send();
    gateway.tool.answers(200, GZIP, gzip(r#"["ana@example.com"]"#));
    let reply = get("br, gzip;q=0.8, zstd, *");
    assert_eq!(
        (reply.text().as_str(), reply.header("content-encoding")),
        (r#"["[REDACTED:email]"]"#, None)
    );
    assert_eq!(gateway.tool.last().headers["accept-encoding"], "gzip;q=0.8");

    gateway.tool.answers(200, GZIP, gzip("[1]"));
    assert_eq!(gunzip(&get("gzip").body), "[1]");
    gateway.tool.answers(200, &[("content-encoding", "br")], "ana@example.com");
    get("br").refused(502, "encoding");
    assert_eq!(gateway.tool.last().headers["accept-encoding"], "identity");
}

#[test]
fn events_pass_one_by_one_and_each_is_filtered() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    for ending in ["\n", "\r\n"] {
        let feed = gateway.tool.streams(EVENTS);
        let mut reply = gateway.request("GET /web/a").open().expect(200);
        let events = [
            "id: 1\ndata:\n\n",
            ": keep-alive\n\n",
            "event: question\nretry: 5\ndata: {\"method\":\"notifications/progress\"}\n\n",
            "data: {\"result\":\ndata: \"ana\\u0040example.com\"}\nid: 2\n\n",
        ]
        .map(|event| event.replace('\n', ending));
        let expected =
            events.clone().map(|event| event.replace(r"ana\u0040example.com", "[REDACTED:email]"));
        for (event, expected) in events.iter().zip(&expected) {
            event.bytes().for_each(|byte| feed.send([byte]));
            reply.read_until(expected);
        }
        drop(feed);
        reply.finish().unwrap();
        assert_eq!(reply.text(), expected.concat());
        assert_eq!(gateway.outcome_of(&reply)["dlp"], json!(["email"]));
    }
}

#[test]
fn a_compressed_stream_is_filtered_as_it_flows() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let feed = gateway
        .tool
        .streams(&[("content-type", "text/event-stream"), ("content-encoding", "gzip")]);
    let mut reply = gateway.request("GET /web/a").open();
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(b"data: ana@example.com\n\n").and_then(|()| encoder.flush()).unwrap();
    feed.send(std::mem::take(encoder.get_mut()));
    reply.read_until("data: [REDACTED:email]\n\n");
    assert_eq!(reply.header("content-encoding"), None);
}

#[test]
fn lines_of_text_and_of_json_leave_as_they_are_complete() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    for label in [TEXT, &[("content-type", "application/x-ndjson")]] {
        let feed = gateway.tool.streams(label);
        feed.send("[1]\n[\"ana@exam");
        let mut reply = gateway.request("GET /web/a").open();
        reply.read_until("[1]\n");
        feed.send("ple.com\"]");
        drop(feed);
        reply.finish().unwrap();
        assert_eq!(reply.text(), "[1]\n[\"[REDACTED:email]\"]");
    }
}

#[test]
fn with_no_rule_on_replies_nothing_is_held_back() {
    let permit = r#"permit (principal, action in Action::"call", resource);"#;
    for policies in [permit, PERMIT_ALL] {
        let gateway = Gateway::start("", &[policies]);
        let feed = gateway.tool.streams(JSON);
        let mut reply = gateway.request("GET /web/a").open();
        feed.send("[\"ana@exam");
        reply.read_until("exam");
        feed.send("ple.com\"]");
        drop(feed);
        assert_eq!(gateway.outcome_of(&reply)["dlp"], json!(["email"]));
    }
}

#[test]
fn a_denial_ends_a_stream_before_the_event() {
    let gateway = Gateway::start("", &[PERMIT_ALL, NO_CARDS_BACK]);
    let feed = gateway.tool.streams(EVENTS);
    feed.send("data: fine\n\ndata: 4242424242424242\n\ndata: later\n\n");
    let reply = gateway.request("GET /web/a").send();
    assert!(reply.text().starts_with("data: fine\n\nevent: error\ndata: {"), "{}", reply.text());
    assert!(!reply.text().contains("4242") && !reply.text().contains("later"));
    assert_eq!(gateway.outcome_of(&reply)["outcome"], "withheld");
}

#[test]
fn a_stream_ends_on_both_sides_when_either_breaks() {
    let gateway = Gateway::start(
        "upstreams.quiet = { url = \"TOOL\", stream_timeout = \"200ms\" }",
        &[PERMIT_ALL],
    );
    let feed = gateway.tool.streams(EVENTS);
    let mut reply = gateway.request("GET /web/a").open();
    feed.break_off();
    assert!(reply.finish().is_err());
    assert_eq!(gateway.outcome_of(&reply)["code"], "upstream_failed");

    let _silent = gateway.tool.streams(EVENTS);
    assert_eq!(
        gateway.outcome_of(&gateway.request("GET /quiet").open())["code"],
        "upstream_timeout"
    );

    let feed = gateway.tool.streams(EVENTS);
    let call = gateway.request("GET /web/a").open().seq();
    eventually("the tool's stream is closed", || feed.is_closed().then_some(()));
    gateway.record_with(json!({"call": call, "outcome": "interrupted"}));
}

#[test]
fn an_oversized_reply_is_still_filtered_and_rules_can_refuse_it() {
    let rule = r#"forbid (principal, action == Action::"receive", resource == Upstream::"pay") when { context.unscanned };"#;
    let gateway = Gateway::start("http.max_body = 1000", &[PERMIT_ALL, SANITIZE_REPLIES, rule]);
    let body = |to: &str| json!({"rows": vec![to; 20_000]}).to_string();
    gateway.tool.answers(200, JSON, body("ana@example.com"));
    assert!(gateway.request("GET /web/a").send().text() == body("[REDACTED:email]"));
    gateway.refund("{}").refused(403, "withheld");
}

#[test]
fn replies_without_a_body_keep_their_headers() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    gateway.tool.answers(200, &[("content-encoding", "gzip"), ("etag", "\"1\"")], "12345");
    let reply = gateway.request("HEAD /web/a").open();
    assert_eq!((reply.header("content-length"), reply.header("etag")), (Some("5"), Some("\"1\"")));
    gateway.tool.answers(204, &[], "");
    gateway.request("DELETE /web/a").send().expect(204);
}

#[test]
fn json_that_is_not_quite_json_is_still_opened_or_else_unscanned() {
    let rule =
        r#"forbid (principal, action == Action::"receive", resource) when { context.unscanned };"#;
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES, rule]);
    gateway.tool.answers(200, JSON, r#"[NaN,"ana\u0040example.com"]"#);
    assert_eq!(gateway.refund("{}").text(), r#"[NaN,"[REDACTED:email]"]"#);
    gateway.tool.answers(200, JSON, r#"["ana\u0040example.com",]"#);
    gateway.refund("{}").refused(403, "withheld");
}

#[test]
fn a_private_key_is_held_back_until_its_last_line() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let feed = gateway.tool.streams(TEXT);
    feed.send("-----BEGIN PRIVATE KEY-----\nbWFkZQ==\n");
    let mut reply = gateway.request("GET /web/a").open();
    feed.send("dXA=\n-----END PRIVATE KEY-----\n");
    reply.read_until("\n");
    assert_eq!(reply.text(), "[REDACTED:secret]\n");
}

#[test]
fn a_stream_is_judged_by_its_events_unless_nothing_could_pass() {
    let rules = r#"forbid (principal, action == Action::"receive", resource) unless { context.checks.public };
forbid (principal, action == Action::"receive", resource == Upstream::"pay");"#;
    let gateway = Gateway::start(
        r#"checks.public = { any = "/level", one_of = ["public"] }"#,
        &[PERMIT_ALL, rules],
    );
    let event = "event: note\ndata: {\"level\":\"public\"}\n\n";
    gateway.tool.answers(200, EVENTS, event);
    assert_eq!(gateway.request("GET /web/a").send().text(), event);
    gateway.refund("{}").refused(403, "withheld");
}
