//! Handles: made, kept, opened where a rule permits, and hidden again when they come back.

use crate::harness::*;

const ANA: &str = "ana@example.com";
const CALLS: &str = r#"permit (principal, action in [Action::"call", Action::"write", Action::"read"], resource);
@sanitize forbid (principal, action == Action::"receive", resource == Upstream::"web");
"#;
const PAYEE: &str = r#"@id("payee") permit (principal, action == Action::"reveal", resource == Upstream::"pay")
when { context.kind == "email" && context.path == "/to" };
"#;
const ANYWHERE_IN_PAY: &str =
    r#"permit (principal, action == Action::"reveal", resource == Upstream::"pay");"#;
const APPLICATION: &str = r#"permit (principal, action == Action::"reveal", resource == Upstream::"v1") when { context.kind == "email" };"#;

impl Gateway {
    /// What the agent gets for a value that the open tool returns.
    fn handle_of(&self, value: &str) -> String {
        self.handle_through(self.request("GET /web/a"), value)
    }

    fn handle_through(&self, request: Request, value: &str) -> String {
        self.tool.answers(200, JSON, json!({"value": value}).to_string());
        let reply = request.send().expect(200);
        self.tool.answers(200, JSON, "{}");
        handles(&reply.text()).pop().unwrap_or_else(|| panic!("no handle in {}", reply.text()))
    }

    fn got(&self) -> Value {
        serde_json::from_slice(&self.tool.last().body).unwrap()
    }
}

fn to(handle: &str) -> String {
    json!({"amount": 1, "to": handle}).to_string()
}

#[test]
fn the_same_value_in_two_requests_or_after_a_restart_gives_the_same_handle() {
    let mut gateway = Gateway::start_with_handles("", &[CALLS, PAYEE]);
    let (email, card) = (gateway.handle_of(ANA), gateway.handle_of("4242 4242 4242 4242"));
    assert!(email.starts_with("email_") && card.starts_with("card_") && email.len() < 40);
    assert_ne!(gateway.handle_of("bo@example.com"), email);
    gateway.kill();
    std::fs::remove_dir_all(gateway.path("data/index")).unwrap();
    gateway.run();
    gateway.refund(&to(&email)).expect(200);
    assert_eq!(gateway.got()["to"], ANA);
    assert_eq!(
        [gateway.handle_of("Ana@Example.com"), gateway.handle_of("4242424242424242")],
        [email.clone(), card]
    );

    let other = Gateway::start_with_handles("", &[CALLS, PAYEE]);
    assert_ne!(other.handle_of(ANA), email);
    other.refund(&to(&email)).refused(403, "unknown");
}

#[test]
fn the_permitted_tool_gets_the_real_value_in_the_permitted_field_alone() {
    let gateway = Gateway::start_with_handles("", &[CALLS, PAYEE]);
    let (email, phone) = (gateway.handle_of(ANA), gateway.handle_of("+14155550132"));
    let body = |to: &str| {
        format!(
            r#"{{ "amount":1.50, "to":"{to} {phone}", "note":"{email}", "{email}":9007199254740993 }}"#
        )
    };
    let reply = gateway.refund(&body(&email)).expect(200);
    assert_eq!(gateway.tool.last().body, body(ANA));
    gateway.request("POST /web/a").json(&body(&email)).send().expect(200);
    assert_eq!(gateway.tool.last().body, body(&email));

    let record = gateway.decision_of(&reply);
    assert_eq!((&record["handles_opened"], &record["handles_closed"]), (&json!(1), &json!(1)));
    let opening = gateway.record_with(json!({"action": "reveal", "call": reply.seq(), "decision": "allow", "policy_ids": ["payee"]}));
    assert_eq!(
        (&opening["reveal"]["kind"], &opening["reveal"]["path"]),
        (&json!("email"), &json!("/to"))
    );
    let stored: Vec<_> =
        files_below(&gateway.path("data")).iter().flat_map(std::fs::read).flatten().collect();
    assert!([ANA, &email].iter().all(|text| !String::from_utf8_lossy(&stored).contains(text)));
}

#[test]
fn rules_judge_the_real_value_and_sanitizing_leaves_it_alone() {
    let internal = r#"@reason("outsider") forbid (principal, action == Action::"pay.refund", resource) unless { context.checks.ours };"#;
    let gateway = Gateway::start_with_handles(
        r#"checks.ours = { all = "/to", matches = '@example\.com$' }"#,
        &[CALLS, PAYEE, SANITIZE_CALLS, internal],
    );
    gateway.refund(&to(&gateway.handle_of("eve@example.org"))).refused(403, "outsider");
    assert!(gateway.records().iter().all(|record| record["action"] != "reveal"));
    let email = gateway.handle_of(ANA);
    gateway.refund(&json!({"to": email, "note": ANA}).to_string()).expect(200);
    assert_eq!(gateway.got(), json!({"to": ANA, "note": email}));
}

#[test]
fn no_annotation_lifts_a_forbid_on_reveal() {
    for annotation in ["", "@sanitize", "@approval"] {
        let rule = format!(
            r#"@id("never") {annotation} forbid (principal, action == Action::"reveal", resource);"#
        );
        let gateway = Gateway::start_with_handles("", &[CALLS, PAYEE, &rule]);
        let email = gateway.handle_of(ANA);
        gateway.refund(&to(&email)).expect(200);
        assert_eq!(gateway.got()["to"], email);
    }
}

#[test]
fn an_unknown_or_altered_handle_denies_the_call_only_where_it_would_be_opened() {
    let gateway = Gateway::start_with_handles("", &[CALLS, PAYEE]);
    let email = gateway.handle_of(ANA);
    let changed =
        (0..email.len()).filter(|at| email.as_bytes()[*at].is_ascii_alphanumeric()).map(|at| {
            format!(
                "{}{}{}",
                &email[..at],
                if &email[at..=at] == "7" { "8" } else { "7" },
                &email[at + 1..]
            )
        });
    let glued = [format!("x{email}"), format!("{email}x")];
    let cut = [&email[..20], &email[..25], &email.replace("aegis.example", "example.com")]
        .map(String::from);
    for altered in changed.chain(cut).chain(glued) {
        let calls = gateway.tool.seen().len();
        let reply = gateway.refund(&to(&altered));
        assert_eq!((reply.status, gateway.tool.seen().len()), (403, calls), "{altered}");
        assert_eq!(
            reply.refused(403, "the handle at `/to` is unknown").json()["code"],
            "unknown_handle"
        );
        gateway.refund(&json!({"note": altered}).to_string()).expect(200);
    }
    gateway.refund(&to(&format!("_{}_", email.to_uppercase()))).expect(200);
    assert_eq!(gateway.got()["to"], format!("_{ANA}_"));
}

#[test]
fn use_renews_a_handle_and_one_that_is_not_used_expires() {
    let gateway = Gateway::start_with_handles("handles.retention = \"3s\"", &[CALLS, PAYEE]);
    let (used, idle) = (gateway.handle_of(ANA), gateway.handle_of("bo@example.com"));
    let issued = std::time::Instant::now();
    eventually("the retention has passed", || {
        gateway.request("POST /web/a").json(&to(&used)).send().expect(200);
        (issued.elapsed().as_millis() > 3400).then_some(())
    });
    gateway.refund(&to(&used)).expect(200);
    gateway.refund(&to(&idle)).refused(403, "expired");
    assert_eq!(gateway.handle_of("bo@example.com"), idle);
    gateway.refund(&to(&idle)).expect(200);
}

#[test]
fn one_customers_handle_stays_closed_in_anothers_conversation() {
    let settings = "handles.scope = \"user\"\nagents.billing.asserts_user = true\nagents.other.token_env = \"OTHER\"";
    let mut gateway = Gateway::prepare_with_handles(settings, &[CALLS, PAYEE, APPLICATION]);
    gateway.env.push(("OTHER", "other".into()));
    gateway.run();
    let of = |user: &str, line: &str| gateway.request(line).header("aegis-user", user);
    let [first, second] = ["first-user", "second-user"]
        .map(|user| gateway.handle_through(of(user, "GET /web/a"), ANA));
    assert_ne!(first, second);
    let reply = of("first-user", "POST /pay/refunds").json(&to(&first)).send().expect(200);
    assert!(gateway.decision_of(&reply)["user"].as_str().unwrap().starts_with("h1:"));
    of("second-user", "POST /pay/refunds").json(&to(&first)).send().refused(403, "another scope");
    of("second-user", "POST /v1/reveal").json(&to(&first)).send().refused(403, "another scope");
    gateway.refund(&to(&first)).refused(403, "another scope");
    let untrusted = gateway.anonymous("GET /web/a").header("x-api-key", "other");
    untrusted.header("aegis-user", "first-user").send().refused(401, "asserts_user");
}

#[test]
fn a_scope_can_be_one_session() {
    let gateway = Gateway::start_with_handles("handles.scope = \"session\"", &[CALLS, PAYEE]);
    let email = gateway.handle_through(gateway.request("GET /v1/sessions/a/web/a"), ANA);
    gateway.request("POST /v1/sessions/a/pay/refunds").json(&to(&email)).send().expect(200);
    gateway.request("POST /v1/sessions/b/pay/refunds").json(&to(&email)).send().expect(403);
}

#[test]
fn an_opened_value_that_the_tool_echoes_returns_as_its_handle() {
    let settings = "dlp.kinds.name = {}\ndlp.fields = [{ pointer = \"/value\", kind = \"name\", upstreams = [\"web\"] }]";
    let gateway = Gateway::start_with_handles(settings, &[CALLS, ANYWHERE_IN_PAY]);
    let name = gateway.handle_of("Zoë \"Zo\" Lima");
    gateway.tool.answers(200, JSON, json!([ANA, "+1 415 555 0132"]).to_string());
    let [email, phone] = &handles(&gateway.request("GET /web/a").send().text())[..] else {
        panic!()
    };
    let call =
        || gateway.refund(&json!({"to": email, "note": [name, phone]}).to_string()).expect(200);

    let echo = json!({"value": "Sent to ANA@example.com for Zoë \"Zo\" Lima", "n": 4155550132_u64, "cc": "diana@example.com", "file": "to_ana@example.com.eml", "q": "Zoë+\"Zo\"+Lima", "html": "Zoë &quot;Zo&quot; Lima"});
    gateway.tool.answers(200, &[("location", "/sent/ana%40example.com")], echo.to_string());
    let reply = call();
    assert_eq!(gateway.got()["note"][0], "Zoë \"Zo\" Lima");
    assert_eq!(
        reply.json(),
        json!({"value": format!("Sent to {email} for {name}"), "n": phone, "cc": "diana@example.com", "file": format!("to_{email}.eml"), "q": name, "html": name})
    );
    assert_eq!(reply.header("location").unwrap(), format!("/sent/{}", email.replace('@', "%40")));
    assert_eq!(gateway.outcome_of(&reply)["handles_returned"], 7);

    let feed = gateway.tool.streams(&[("content-type", "text/plain")]);
    feed.send("for Zoë \"Zo\" ");
    let mut reply = gateway.request("POST /pay/refunds").json(&to(&name)).open();
    reply.read_until("for ");
    feed.send("Lima, thanks\n");
    reply.read_until(&format!("for {name}, thanks\n"));
}

#[test]
fn an_opened_value_stays_one_value_wherever_it_stands() {
    let settings = "dlp.kinds.name = {}\ndlp.fields = [{ pointer = \"/value\", kind = \"name\" }]\nupstreams.pay.tools.file.route = \"GET /orders/{id}/{name}\"\nupstreams.pay.tools.all.route = \"GET /orders/{id}/all\"";
    let gateway = Gateway::start_with_handles(settings, &[CALLS, ANYWHERE_IN_PAY]);
    let name = gateway.handle_of("a&b=\"c\"");
    gateway.request(&format!("GET /pay/customers/{name}.json?q={name}")).send().expect(200);
    assert_eq!(gateway.tool.last().line, "GET /customers/a%26b%3D%22c%22.json?q=a%26b%3D%22c%22");
    gateway.refund(
        &json!({"a": format!("https://example.com/?q={name}"), "b": json!([name]).to_string()})
            .to_string(),
    );
    assert_eq!(
        gateway.got(),
        json!({"a": "https://example.com/?q=a%26b%3D%22c%22", "b": r#"["a&b=\"c\""]"#})
    );
    gateway.refund(&json!({"a": format!("<n>{name}</n>")}).to_string());
    assert_eq!(gateway.got()["a"], "<n>a&amp;b=&quot;c&quot;</n>");
    for value in ["all", "..", "a/b"] {
        let handle = gateway.handle_of(value);
        let reply = gateway.request(&format!("GET /pay/orders/1/{handle}")).send().expect(400);
        assert_eq!(reply.json()["executed"], "no");
    }
}

#[test]
fn a_number_stays_a_number_or_the_call_is_denied() {
    let settings = "upstreams.pay.tools.charge = { route = \"POST /charges\", input = { card = \"integer\" } }";
    let gateway = Gateway::start_with_handles(settings, &[CALLS, ANYWHERE_IN_PAY, SANITIZE_CALLS]);
    let charge = |body: Value| gateway.request("POST /pay/charges").json(&body.to_string()).send();
    let reply = charge(json!({"card": 4242424242424242_u64}))
        .refused(403, "the field `card` must be a number");
    assert_eq!(reply.json()["code"], "cannot_sanitize");
    let card = gateway.handle_of("4242 4242 4242 4242");
    charge(json!({"card": card, "other": 4242424242424242_u64})).expect(200);
    assert_eq!(gateway.got(), json!({"card": 4242424242424242_u64, "other": card}));
}

#[test]
fn a_sanitized_value_fits_an_openapi_schema_or_the_call_is_denied() {
    let settings = "upstreams.api = { url = \"TOOL\", openapi = \"api.json\" }";
    let mut gateway = Gateway::prepare_with_handles(settings, &[CALLS, SANITIZE_CALLS]);
    let string = |key: &str, value: &str| json!({"type": "string", key: value});
    let fields = json!({"to": string("format", "email"), "link": string("format", "uri"), "tel": {"items": string("pattern", "^[+0-9]+$")}});
    let operation = json!({"requestBody": {"content": {"application/json": {"schema": {"properties": fields}}}}});
    gateway.write(
        "api.json",
        json!({"openapi": "3.1.0", "paths": {"/a": {"post": operation}}}).to_string(),
    );
    gateway.run();
    let send = |body: Value| gateway.request("POST /api/a").json(&body.to_string()).send();
    send(json!({"to": ANA, "link": "https://app:hunter22@example.com/"})).expect(200);
    let got = gateway.got();
    assert_eq!(
        got,
        json!({"to": gateway.handle_of(ANA), "link": "https://app:REDACTED_secret@example.com/"})
    );
    send(json!({"tel": ["+14155550132"]}))
        .refused(403, r#"the field `tel` must satisfy "pattern""#);
}

#[test]
fn the_config_picks_what_takes_a_values_place() {
    let settings = "dlp.replace = { card = \"mask\", phone = \"redact\", ssn = \"hash\" }";
    let gateway = Gateway::start_with_handles(settings, &[CALLS, SANITIZE_CALLS, ANYWHERE_IN_PAY]);
    let value = json!({"a": "4242 4242 4242 4242", "b": "+14155550132", "password": "hunter22", "c": "219-09-9999", "ssn": 219099999});
    gateway.put("k", &json!({"value": value}).to_string()).expect(200);
    let stored = gateway.get("k").json()["value"].clone();
    let hash = stored["c"].as_str().unwrap();
    assert!(hash.starts_with("ssn_k1_"));
    assert_eq!(
        stored,
        json!({"a": "************4242", "b": "[REDACTED:phone]", "password": "[REDACTED:secret]", "c": hash, "ssn": hash})
    );
    assert_eq!(gateway.refund(&stored.to_string()).expect(200).decision(), "allow");
    assert_eq!(gateway.got(), stored);
}

#[test]
fn an_application_opens_the_handles_in_a_final_answer() {
    let gateway = Gateway::start_with_handles("", &[CALLS, APPLICATION]);
    let (email, phone) = (gateway.handle_of(ANA), gateway.handle_of("+14155550132"));
    let reveal = |body: &str| gateway.request("POST /v1/reveal").json(body).send();
    let reply = reveal(&json!({"text": format!("Mail {email}, or call {phone}.")}).to_string());
    assert_eq!(reply.json(), json!({"text": format!("Mail {ANA}, or call {phone}.")}));
    assert_eq!(
        [reply.header("aegis-handles-opened"), reply.header("aegis-handles-closed")],
        [Some("1"); 2]
    );
    gateway.record_with(json!({"action": "reveal", "call": reply.seq()}));
    assert_eq!(gateway.request("POST /v1/reveal").body("text/plain", &email).send().text(), ANA);
    assert_eq!(reveal("[1.50]").text(), "[1.50]");
    reveal(&to(&phone)).refused(403, "no policy permits");
    reveal("{").refused(400, "invalid JSON");
    assert_eq!(gateway.request("GET /v1/reveal").send().expect(405).header("allow"), Some("POST"));
}

#[test]
fn a_rule_for_a_tools_field_opens_nothing_for_the_agent_itself() {
    let by_path = r#"permit (principal, action == Action::"reveal", resource) when { context.path == "/to" };"#;
    let gateway = Gateway::start_with_handles("", &[CALLS, by_path]);
    let email = gateway.handle_of(ANA);
    gateway.request("POST /v1/reveal").json(&to(&email)).send().refused(403, "no policy permits");
    assert_eq!(gateway.cli("policy check").stderr, "");
    gateway.write("policies/all.cedar", PERMIT_ALL);
    assert_has(gateway.cli("policy check").stderr, "/v1/reveal");
}

#[test]
fn log_only_mode_leaves_bytes_unchanged_and_makes_no_handle_but_opens_those_that_exist() {
    let mut gateway = Gateway::start_with_handles("", &[CALLS, PAYEE, SANITIZE_CALLS]);
    let email = gateway.handle_of(ANA);
    gateway.stop();
    gateway.write("aegis.toml", format!("mode = \"shadow\"\n{}", gateway.read("aegis.toml")));
    gateway.run();
    let body = |to: &str| format!(r#"{{"to": "{to}", "note": "bo\u0040example.com"}}"#);
    gateway.tool.answers(200, JSON, body(ANA));
    let reply = gateway.refund(&body(&email)).expect(200);
    assert_eq!((gateway.tool.last().body, reply.text()), (body(ANA).into(), body(ANA)));
    assert_eq!(
        (reply.decision(), gateway.decision_of(&reply).get("handles_issued")),
        ("sanitize", None)
    );

    let unknown = body("email_h1_0123456789abcdef@aegis.example");
    assert_eq!(gateway.refund(&unknown).expect(200).decision(), "deny");
    assert_eq!(gateway.tool.last().body, unknown);
}

#[test]
fn a_plain_word_is_known_again_only_as_it_was_and_a_dropped_kind_opens_nowhere() {
    let marked = "dlp.kinds.town = {}\ndlp.fields = [{ pointer = \"/value\", kind = \"town\" }]\n";
    let mut gateway = Gateway::start_with_handles(marked, &[CALLS, ANYWHERE_IN_PAY]);
    let town = gateway.handle_of("Nice");
    gateway.tool.answers(200, JSON, r#"{"Nice": "a nice day in Nice"}"#);
    assert_eq!(gateway.refund(&to(&town)).json(), json!({"Nice": format!("a nice day in {town}")}));
    gateway.stop();
    gateway.write("aegis.toml", gateway.read("aegis.toml").replace(marked, ""));
    gateway.run();
    gateway.refund(&to(&town)).refused(403, "unknown");
}

#[test]
fn opening_is_bounded() {
    let marked = "dlp.kinds.note = {}\ndlp.fields = [{ pointer = \"/value\", kind = \"note\" }]";
    let gateway = Gateway::start_with_handles(marked, &[CALLS, ANYWHERE_IN_PAY]);
    let note = gateway.handle_of(&"long ".repeat(20_000));
    gateway.refund(&to(&format!("{note} ").repeat(100))).refused(413, "8 MiB");
    gateway.refund(&json!({"a": vec![&note; 1001]}).to_string()).refused(413, "1000 handles");
    let under_long_key = json!({"k".repeat(2000): note});
    gateway.refund(&under_long_key.to_string()).expect(200);
    assert_eq!(gateway.got(), under_long_key);
}

#[test]
fn a_multipart_field_is_the_one_that_its_server_will_see() {
    let gateway = Gateway::start_with_handles("", &[CALLS, &PAYEE.replace("\"pay\"", "\"web\"")]);
    let email = gateway.handle_of(ANA);
    let parts = [
        (true, "name=\"to\"\r\n\r\n"),
        (false, "filename=\"a; name=to; b\"; name=\"text\"\r\n\r\n"),
        (false, "name=\"to\"; name=\"text\"\r\n\r\n"),
        (false, "name=\"text\"\r\n\r\nhi\n--b\nContent-Disposition: form-data; name=\"to\"\n\n"),
    ];
    for (opens, part) in parts {
        let body =
            |to: &str| format!("--b\r\nContent-Disposition: form-data; {part}{to}\r\n--b--\r\n");
        gateway.request("POST /web/a").body("multipart/form-data; boundary=b", body(&email)).send();
        assert_eq!(gateway.tool.last().body, body(if opens { ANA } else { &email }));
    }
}
