//! Upstream credentials that the gateway renews.

use crate::harness::*;

/// Gives the gateway, and a token server whose nth answer has `access-n` and `refresh-n`.
fn start(grant: &str, life: u32) -> (Gateway, Tool) {
    let (server, mut count) = (Tool::start(), 0);
    server.answers_with(move || {
        count += 1;
        let token = json!({"access_token": format!("access-{count}"), "refresh_token": format!("refresh-{count}"), "expires_in": life.to_string()});
        respond(200, JSON, token.to_string())
    });
    let settings = format!(
        r#"upstreams.web.oauth = {{ token_url = "http://{}/token", client_id = "a:b", {grant} }}"#,
        server.address
    );
    (Gateway::start(&settings, &[PERMIT_ALL]), server)
}

fn sent_with(gateway: &Gateway) -> String {
    gateway.request("GET /web/a").send();
    gateway.tool.last().headers["authorization"].to_str().unwrap().to_owned()
}

#[test]
fn calls_share_one_token_until_the_upstream_refuses_it() {
    let (gateway, server) = start(r#"client_secret_env = "OTHER", scope = ["a", "b"]"#, 3600);
    assert_eq!(count(&at_once(20, |_| gateway.request("GET /web/a")), 200), 20);
    let [asked] = &server.seen()[..] else { panic!("not one request") };
    assert_eq!(asked.body, "grant_type=client_credentials&scope=a+b");
    assert_eq!(asked.headers["authorization"], "Basic YSUzQWI6b3RoZXItdG9rZW4=");
    gateway.tool.answers(401, JSON, "{}");
    assert_eq!([(); 2].map(|()| sent_with(&gateway)), ["Bearer access-1", "Bearer access-2"]);

    server.answers(
        400,
        JSON,
        r#"{"error": "invalid_client", "error_description": "other-token is wrong"}"#,
    );
    let reply =
        gateway.request("GET /web/a").send().refused(502, "answered 400 with invalid_client");
    assert_eq!((&reply.json()["executed"], gateway.tool.seen().len()), (&json!("no"), 22));
    assert!(!gateway.logs().contains("other-token"));
}

#[test]
fn a_token_is_renewed_and_a_rotated_refresh_token_survives_a_crash() {
    let (mut gateway, server) = start(r#"refresh_token_env = "OTHER""#, 2);
    eventually("it is renewed", || (sent_with(&gateway) == "Bearer access-2").then_some(()));
    gateway.crash();
    assert_eq!(sent_with(&gateway), "Bearer access-3");
    let expected = ["other-token", "refresh-1", "refresh-2"]
        .map(|it| format!("grant_type=refresh_token&refresh_token={it}&client_id=a%3Ab"));
    assert_eq!(
        server.seen().iter().map(|seen| &seen.body).collect::<Vec<_>>(),
        expected.iter().collect::<Vec<_>>()
    );
}
