//! Who is calling, and which credentials go where.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::harness::*;

#[test]
fn a_token_is_taken_in_three_forms_and_never_passed_on() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("anyone:{TOKEN}")));
    for (name, value) in [
        ("authorization", &*format!("bearer  {TOKEN}")),
        ("authorization", &basic),
        ("x-api-key", TOKEN),
    ] {
        let request = gateway.anonymous("GET /web/a").header(name, value).header("api-key", TOKEN);
        let reply = request.header("aegis-session", "s").send().expect(200);
        assert_eq!(gateway.decision_of(&reply)["agent_id"], "billing");
        assert_eq!(gateway.tool.last().headers.keys().collect::<Vec<_>>(), ["host"]);
    }
}

#[test]
fn a_request_without_a_known_token_is_refused_on_the_record() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let admin = gateway.read("data/admin.token");
    let request = || gateway.anonymous("GET /web/a");
    for request in [
        request(),
        request().header("x-api-key", "wrong"),
        request().header("x-api-key", admin.trim()),
    ] {
        let record = gateway.decision_of(&request.send().refused(401, "token"));
        assert_eq!((&record["decision"], &record["agent_id"]), (&json!("deny"), &Value::Null));
    }
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn the_default_agent_is_only_for_local_programs_without_a_token() {
    let gateway = Gateway::start("default_agent = \"billing\"", &[PERMIT_ALL]);
    gateway.anonymous("GET /web/a").send().expect(200);
    gateway.anonymous("GET /web/a").header("host", "localhost:7070").send().expect(200);
    for (name, value) in
        [("authorization", "Bearer wrong"), ("origin", "https://site.test"), ("host", "site.test")]
    {
        gateway.anonymous("GET /web/a").header(name, value).send().expect(401);
    }
}

#[test]
fn the_gateway_adds_the_upstreams_credential() {
    let settings = r#"
upstreams.a = { url = "TOOL", token_env = "KEY" }
upstreams.b = { url = "TOOL", token_file = "key", token_header = "x-key" }
upstreams.c = { url = "TOOL", token_env = "KEY", token_username = "me" }"#;
    let mut gateway = Gateway::prepare(settings, &[PERMIT_ALL]);
    gateway.env.push(("KEY", " k1\n".into()));
    gateway.write("key", "k2\r\n");
    gateway.run();
    let sent = |upstream: &str, header: &str| {
        gateway
            .request(&format!("GET /{upstream}"))
            .header("x-key", "the agent's")
            .send()
            .expect(200);
        gateway
            .tool
            .last()
            .headers
            .get_all(header)
            .iter()
            .map(|value| value.to_str().unwrap())
            .collect::<String>()
    };
    assert_eq!(
        [sent("a", "authorization"), sent("b", "x-key"), sent("c", "authorization")],
        ["Bearer k1", "k2", "Basic bWU6azE="]
    );
    gateway.write("key", "k3");
    eventually("the new credential is sent", || (sent("b", "x-key") == "k3").then_some(()));
}

#[test]
fn a_rotated_token_replaces_the_old_one() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.write("billing.token", "rotated\n");
    let works =
        || gateway.anonymous("GET /web/a").header("x-api-key", "rotated").send().status == 200;
    eventually("the new token works", || works().then_some(()));
    gateway.request("GET /web/a").send().expect(401);
}

#[test]
fn tokens_that_are_missing_or_shared_stop_the_start() {
    let gateway = Gateway::prepare("agents.other.token_file = \"other.token\"", &[PERMIT_ALL]);
    assert_has(gateway.failure("serve"), "other.token");
    gateway.write("other.token", TOKEN);
    assert_has(gateway.failure("serve"), "the same token");
}

#[test]
fn a_session_is_the_same_however_it_is_named() {
    let mut gateway = Gateway::prepare(
        "agents.free = { token_env = \"FREE\", sessions = \"standing\" }",
        &[PERMIT_ALL],
    );
    gateway.env.push(("FREE", "free".into()));
    gateway.run();
    let session =
        |request: Request| gateway.decision_of(&request.send().expect(200))["session"].clone();
    let named = session(gateway.request("GET /web/a").header("aegis-session", "run 1"));
    assert_eq!(session(gateway.request("GET /v1/sessions/run%201/web/a")), named);
    assert_eq!(
        session(gateway.request("GET /web/a").header("baggage", "a=b, aegis.session=run%201;p")),
        named
    );
    assert_ne!(session(gateway.request("GET /web/a")), named);
    let free = || gateway.anonymous("GET /web/a").header("x-api-key", "free");
    assert_eq!(session(free().header("aegis-session", "run 1")), session(free()));
}

#[test]
fn only_the_admin_token_opens_the_admin_api() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let with = |token: &str| {
        Request::new(&gateway.admin, "GET /v1/trace/checkpoint").header("x-api-key", token).send()
    };
    with(TOKEN).expect(401);
    gateway.write("saved", with(gateway.read("data/admin.token").trim()).expect(200).body);
    gateway.output("trace verify --checkpoint saved");
}
