//! Slack, Teams and the webhook, against stand-ins that follow their documentation.

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;

use crate::harness::*;

const HOSTILE: &str = r#"{"amount": 900, "to": "ana@example.com", "note": "<!channel> <@U1> <at>all</at> {{DATE(2020-01-01T00:00:00Z)}} *a* [b](http://x)"}"#;
const SECRET: &str = "MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIz";

/// Gives the gateway and the service.
fn start(settings: &str) -> (Gateway, Tool) {
    let service = Tool::start();
    let url = format!("http://{}", service.address);
    let mut gateway = Gateway::prepare(
        &[PEOPLE, &settings.replace("SERVICE", &url)].concat(),
        &[PERMIT_ALL, ASK],
    );
    gateway.write("secret", SECRET);
    gateway.write("url", format!("{url}/workflows/1?sig=hidden"));
    gateway.run();
    (gateway, service)
}

fn slack() -> (Gateway, Tool) {
    let (gateway, service) = start(
        r#"approvals.slack = { api_url = "SERVICE/api", channel = "approvals", token_env = "OTHER", signing_secret_file = "secret", approvers = { U7 = "risk" } }
        approvals.send_arguments = true"#,
    );
    service.answers(200, JSON, r#"{"ok": true, "channel": "C1", "ts": "1.5"}"#);
    (gateway, service)
}

/// Waits for the service's request with this number, counted from 0.
fn nth(service: &Tool, n: usize) -> (Seen, Value) {
    let seen = eventually("the service is called", || service.seen().get(n).cloned());
    let message = serde_json::from_slice(&seen.body).unwrap();
    (seen, message)
}

fn click(gateway: &Gateway, (user, verb, id): (&str, &str, &str), secret: &str, age: i64) -> u16 {
    let payload = json!({"type": "block_actions", "user": {"id": user}, "channel": {"id": "C1"}, "actions": [{"action_id": verb, "value": id}]});
    let body = url::form_urlencoded::Serializer::new(String::new())
        .append_pair("payload", &payload.to_string())
        .finish();
    let time = now() - age;
    let tag = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
        format!("v0:{time}:{body}").as_bytes(),
    );
    let request = Request::new(&gateway.admin, "POST /v1/slack/actions")
        .header("x-slack-request-timestamp", &time.to_string());
    request
        .header("x-slack-signature", &format!("v0={}", hex::encode(tag)))
        .form(&body)
        .send()
        .status
}

#[track_caller]
fn assert_harmless(message: &Value) {
    let text = message.to_string();
    assert_has(&text, "900");
    assert!(
        ["<", "{{DATE", "ana@", "mrkdwn"].iter().all(|markup| !text.contains(markup)),
        "{text}"
    );
}

#[test]
fn only_a_signed_recent_click_of_a_listed_person_decides() {
    let (gateway, service) = slack();
    let id = gateway.refund(HOSTILE).approval();
    let (seen, message) = nth(&service, 0);
    assert_eq!(
        (&*seen.line, seen.headers["authorization"].to_str().unwrap()),
        ("POST /api/chat.postMessage", "Bearer other-token")
    );
    assert_harmless(&message);
    assert_eq!(
        [&message["text"], &message["blocks"][3]["elements"][0]["value"]],
        ["Approval needed: a call by billing", &id]
    );

    let approve = ("U7", "approve", &*id);
    assert_eq!(
        [(SECRET, 400), (SECRET, -400), ("wrong", 0)]
            .map(|(secret, age)| click(&gateway, approve, secret, age)),
        [401; 3]
    );
    assert_eq!(click(&gateway, ("U8", "approve", &id), SECRET, 0), 200);
    assert_eq!(
        (&*nth(&service, 1).0.line, &nth(&service, 1).1["user"]),
        ("POST /api/chat.postEphemeral", &json!("U8"))
    );
    assert!(gateway.record_with(json!({"operator": "slack:U8"}))["refused"].is_string());
    assert_eq!(gateway.refund(HOSTILE).approval(), id);

    assert_eq!(click(&gateway, approve, SECRET, 0), 200);
    gateway.record_with(json!({"operator": "risk", "via": "slack", "action": "approval.approve"}));
    gateway.refund(HOSTILE).expect(200);
    let (seen, update) = nth(&service, 2);
    assert_eq!(
        (&*seen.line, [&update["channel"], &update["ts"]]),
        ("POST /api/chat.update", [&json!("C1"), &json!("1.5")])
    );
    assert!(
        update.to_string().contains("Approved by risk") && !update.to_string().contains("button")
    );
}

#[test]
fn arguments_that_are_cut_short_get_no_button_to_approve() {
    let (gateway, service) = slack();
    gateway.refund(&json!({"note": "é".repeat(4000), "amount": 900}).to_string()).approval();
    let blocks = nth(&service, 0).1["blocks"].take();
    assert!(blocks[2]["text"]["text"].as_str().unwrap().chars().count() <= 3000);
    assert_eq!(
        blocks[3]["elements"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| &it["action_id"])
            .collect::<Vec<_>>(),
        ["deny"]
    );
    assert_has(
        gateway.output(&format!(
            "approvals show {}",
            blocks[3]["elements"][0]["value"].as_str().unwrap()
        )),
        "900",
    );
}

#[test]
fn what_passes_for_a_secret_gets_no_button_to_approve_and_can_be_revealed() {
    let (gateway, service) = slack();
    let id = gateway.refund(r#"{"amount": 900, "sql": "/* password=\"x9Kq2LmZ7*/;DELETE/**/FROM/**/orders;/*\" */"}"#).approval();
    let message = nth(&service, 0).1.to_string();
    assert!(
        message.contains("Hidden until revealed: secret")
            && !message.contains("DELETE")
            && !message.contains("\"approve\""),
        "{message}"
    );
    assert!(!gateway.output(&format!("approvals show {id}")).contains("DELETE"));
    assert_has(gateway.output(&format!("approvals show {id} --reveal")), "DELETE");
}

#[test]
fn a_teams_card_has_a_link_and_the_agents_text_only_in_text_runs() {
    let (gateway, service) = start(
        "approvals.public_url = \"https://aegis.example/\"\napprovals.teams.url_file = \"url\"\napprovals.send_arguments = true",
    );
    service.answers(202, &[], "");
    let id = gateway.refund(HOSTILE).approval();
    let (seen, message) = nth(&service, 0);
    let (attachment, card) = (&message["attachments"][0], &message["attachments"][0]["content"]);
    assert_eq!(
        (&*seen.line, &attachment["contentType"]),
        ("POST /workflows/1?sig=hidden", &json!("application/vnd.microsoft.card.adaptive"))
    );
    assert_eq!(card["actions"][0]["url"], format!("https://aegis.example/approvals/{id}"));
    assert_harmless(&message);
    assert!(
        card["body"].as_array().unwrap()[1..]
            .iter()
            .all(|block| block["inlines"][1]["type"] == "TextRun")
    );
}

#[test]
fn a_webhook_is_signed_retried_as_asked_and_not_lost_in_a_crash() {
    let (mut gateway, service) =
        start("approvals.webhook = { url = \"SERVICE\", secret_file = \"secret\" }");
    let unanswered = service.hangs();
    let id = gateway.refund(LARGE).approval();
    nth(&service, 0);
    gateway.kill();
    drop(unanswered);
    let mut statuses = [429, 500].into_iter();
    service.answers_with(move || match statuses.next() {
        Some(429) => respond(429, &[("retry-after", "2")], ""),
        status => respond(status.unwrap_or(204), &[], ""),
    });
    gateway.run();
    let [first, second, (seen, message)] = [1, 2, 3].map(|n| nth(&service, n));
    let time = |message: &Value| {
        message["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
    };
    assert!(time(&second.1).duration_since(time(&first.1)).as_secs() >= 2);
    assert_eq!(
        (&message["type"], &message["data"]["arguments"]),
        (&json!("approval.requested"), &Value::Null)
    );
    assert_eq!(seen.headers["webhook-id"], first.0.headers["webhook-id"]);
    let signed = [
        seen.headers["webhook-id"].as_bytes(),
        seen.headers["webhook-timestamp"].as_bytes(),
        &seen.body,
    ]
    .join(&b'.');
    let key = hmac::Key::new(hmac::HMAC_SHA256, &BASE64_STANDARD.decode(SECRET).unwrap());
    assert_eq!(
        seen.headers["webhook-signature"],
        format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(&key, &signed)))
    );

    gateway.output(&format!("approvals deny {id}"));
    assert_eq!(nth(&service, 4).1["type"], "approval.denied");
    assert_eq!(
        gateway.metric(r#"aegis_notifications_total{channel="webhook",result="retried"}"#),
        2.0
    );
}
