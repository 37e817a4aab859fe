//! Text and chat completions, sanitized as they flow.

use crate::harness::*;

const LINES: &[(&str, &str)] = &[("content-type", "application/x-ndjson")];
const TEXT: &[(&str, &str)] = &[("content-type", "text/plain")];
const SAID: &str =
    "Mail zoë@example.com, card 4242 4242 4242 4242, not email_h1_0123456789abcdef@aegis.example";
const CLEAN: &str =
    "Mail [REDACTED:email], card [REDACTED:card], not email_h1_0123456789abcdef@aegis.example";

fn chunk(delta: Value) -> String {
    format!(
        "data: {}\n\n",
        json!({"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": null}]})
    )
}

/// What a client makes of the strings at `pointer`.
fn joined(stream: &str, pointer: &str) -> String {
    let messages = stream
        .lines()
        .filter_map(|line| serde_json::from_str(line.trim_start_matches("data: ")).ok());
    messages
        .filter_map(|message: Value| Some(message.pointer(pointer)?.as_str()?.to_owned()))
        .collect()
}

#[test]
fn a_handle_or_a_value_cut_at_any_byte_gives_the_same_output_as_uncut() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    // Each reply waits to see whether it is a stream, so all the cuts share one.
    let feed = gateway.tool.streams(TEXT);
    let mut reply = gateway.request("GET /web/a").open();
    for cut in 0..SAID.len() {
        feed.send([format!("#{cut}: ").as_bytes(), &SAID.as_bytes()[..cut]].concat());
        reply.read_past(&format!("#{cut}: "));
        feed.send([&SAID.as_bytes()[cut..], b"\n"].concat());
        reply.read_until(&format!("#{cut}: {CLEAN}\n"));
    }
}

#[test]
fn a_value_split_over_deltas_is_found_in_each_providers_stream() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let event = |message: Value| format!("event: e\r\ndata: {message}\r\n\r\n");
    type Writer<'a> = &'a dyn Fn(&str) -> String;
    let providers: [(_, &str, Writer<'_>); 7] = [
        (EVENTS, "/choices/0/delta/reasoning", &|text| {
            chunk(json!({"reasoning": text, "reasoning_content": text}))
        }),
        (EVENTS, "/choices/0/delta/content", &|text| chunk(json!({"content": text}))),
        (EVENTS, "/choices/0/delta/tool_calls/0/function/arguments", &|text| {
            chunk(json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}))
        }),
        (EVENTS, "/delta/text", &|text| {
            event(json!({"type": "content_block_delta", "index": 0, "delta": {"text": text}}))
                + &event(json!({"type": "ping"}))
        }),
        (EVENTS, "/delta", &|text| {
            event(json!({"type": "response.output_text.delta", "delta": text}))
        }),
        (EVENTS, "/candidates/0/content/parts/0/text", &|text| {
            event(json!({"candidates": [{"content": {"parts": [{"text": text}]}}]}))
        }),
        (LINES, "/message/content", &|text| {
            format!("{}\n", json!({"model": "m", "message": {"content": text}, "done": false}))
        }),
    ];
    let characters: Vec<_> = SAID.chars().collect();
    for (label, pointer, write) in providers {
        for size in [1, 2, 3, 7, 20, 200] {
            let stream: String =
                characters.chunks(size).map(|delta| write(&String::from_iter(delta))).collect();
            gateway.tool.answers(200, label, stream.clone());
            let text = gateway.request("GET /web/a").send().text();
            assert_eq!(joined(&text, pointer), CLEAN, "{pointer} in deltas of {size}");
            assert_eq!(text.lines().count(), stream.lines().count());
        }
    }
}

#[test]
fn a_long_clean_stream_leaves_unchanged_and_its_first_chunk_before_its_last_arrives() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let feed = gateway.tool.streams(EVENTS);
    let mut reply = gateway.request("GET /web/a").open();
    let events: Vec<_> = [" All", " is", " w\u{e9}ll"]
        .iter()
        .cycle()
        .take(300)
        .map(|word| chunk(json!({"content": word})).replace('é', r"\u00e9"))
        .collect();
    feed.send(&events[0]);
    for pair in events.windows(2) {
        feed.send(&pair[1]);
        reply.read_until(&pair[0]);
    }
    feed.send("data: [DONE]\n\n");
    reply.read_until("[DONE]\n\n");
    assert_eq!(reply.text(), events.concat() + "data: [DONE]\n\n");

    let feed = gateway.tool.streams(TEXT);
    feed.send("No line ends he");
    gateway.request("GET /web/a").open().read_until("No line ends ");
}

#[test]
fn choices_are_kept_apart_and_arguments_stay_json() {
    let gateway = Gateway::start_with_handles("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let arguments =
        |text| chunk(json!({"tool_calls": [{"index": 0, "function": {"arguments": text}}]}));
    let other = |text, end: Value| {
        format!(
            "data: {}\n\n",
            json!({"choices": [{"index": 1, "text": text, "finish_reason": end}]})
        )
    };
    let stream = [
        arguments(r#"{"card":42424242"#),
        other("to bo@exam", Value::Null),
        arguments(r#"42424242,"to":"ana\u00"#),
        other("ple.com", json!("stop")),
        arguments(r#"40example.com"}"#),
    ];
    gateway.tool.answers(200, EVENTS, stream.concat());
    let text = gateway.request("GET /web/a").send().text();
    let called: Value =
        serde_json::from_str(&joined(&text, "/choices/0/delta/tool_calls/0/function/arguments"))
            .unwrap();
    let said = joined(&text, "/choices/0/text");
    let revealed =
        gateway.request("POST /v1/reveal").json(&json!([called, said]).to_string()).send();
    assert_eq!(handles(&format!("{called}{said}")).len(), 3);
    assert_eq!(
        revealed.json(),
        json!([{"card": "4242424242424242", "to": "ana@example.com"}, "to bo@example.com"])
    );
}

#[test]
fn a_denial_lets_no_piece_of_a_split_value_through_and_shadow_mode_records_it() {
    let stream: String = ["It", " is", " 4242", " 4242", " 4242", " 4242", " now"]
        .map(|text| chunk(json!({"content": text})))
        .concat();
    for mode in ["enforce", "shadow"] {
        let gateway = Gateway::start(&format!("mode = \"{mode}\""), &[PERMIT_ALL, NO_CARDS_BACK]);
        gateway.tool.answers(200, EVENTS, stream.clone());
        let reply = gateway.request("GET /web/a").send();
        gateway.record_with(json!({"action": "receive", "decision": "deny", "dlp": ["card"]}));
        match mode {
            "shadow" => assert_eq!(reply.text(), stream),
            _ => assert!(!reply.text().contains(" 4242") && reply.text().contains("event: error")),
        }
    }
}

#[test]
fn streamed_arguments_are_judged_as_json_with_their_fields() {
    let settings = "dlp.fields = [{ pointer = \"/**/address\", kind = \"secret\" }]";
    let gateway = Gateway::start(settings, &[PERMIT_ALL, SANITIZE_REPLIES]);
    let arguments = r#"{"cards": [4242424242424242, 5555555555554444.0 ], "address": "1 Main St"}"#;
    let delta = |c: char| chunk(json!({"tool_calls": [{"function": {"arguments": c}}]}));
    gateway.tool.answers(200, EVENTS, arguments.chars().map(delta).collect::<String>());
    let text = gateway.request("GET /web/a").send().text();
    assert_eq!(
        joined(&text, "/choices/0/delta/tool_calls/0/function/arguments"),
        r#"{"cards": ["[REDACTED:card]", "[REDACTED:card]" ], "address": "[REDACTED:secret]"}"#
    );
}

#[test]
fn records_that_only_look_like_deltas_are_not_joined() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_REPLIES]);
    let lines = |card: &str| {
        let line = |text: &str| json!({"done": false, "response": text}).to_string() + "\n";
        line(card)
            + &line("thanks")
            + &json!({"choices": [{"text": card}, {"text": "none"}]}).to_string()
    };
    gateway.tool.answers(200, LINES, lines("4242424242424242"));
    assert_eq!(gateway.request("GET /web/a").send().text(), lines("[REDACTED:card]"));
}
