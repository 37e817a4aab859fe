//! What reaches an upstream, and what the agent learns when nothing does.

use http_body_util::{BodyExt, Full};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::harness::*;

#[test]
fn an_allowed_call_goes_through_to_the_byte_and_is_recorded() {
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    let body = "{ \"amount\" : 4.50e1,\n \"id\": 9007199254740993, \"s\": \"\\u00e9\" }";
    let request = gateway.request("POST /pay/refunds?x=%7e+1").header("idempotency-key", "k1");
    let reply =
        request.header("connection", "x-hop").header("x-hop", "1").json(body).send().expect(200);
    let seen = gateway.tool.last();
    assert_eq!((seen.line.as_str(), &seen.body[..]), ("POST /refunds?x=%7e+1", body.as_bytes()));
    assert_eq!(seen.headers["idempotency-key"], "k1");
    assert_eq!(seen.headers["host"], gateway.tool.address.to_string());
    assert!(!seen.headers.contains_key("x-hop"));

    let record = gateway.decision_of(&reply);
    let expected = json!({
        "kind": "decision", "agent_id": "billing", "action": "pay.refund", "resource": "Upstream::\"pay\"",
        "decision": "allow", "enforced": true, "policy_ids": ["all"], "cost": 0.01, "parent_span": null,
    });
    assert_eq!(gateway.record_with(expected), record);
    assert_eq!(record["arguments"]["amount"], "number");
    assert!(record["content_hash"].as_str().unwrap().starts_with("h1:"));
    let outcome = gateway.outcome_of(&reply);
    assert_eq!((&outcome["outcome"], &outcome["status"]), (&json!("completed"), &json!(200)));
}

#[test]
fn a_denied_call_says_why_and_goes_nowhere() {
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    let reply = gateway.refund(r#"{"amount": 9000}"#).refused(403, "over the cap");
    let problem = reply.json();
    assert_eq!(
        [&problem["decision"], &problem["executed"], &problem["policy_ids"][0]],
        ["deny", "no", "cap"]
    );
    assert_eq!(gateway.decision_of(&reply)["reason"], "over the cap");
    for (line, status) in [
        ("POST /pay/payouts", 403),
        ("GET /pay/refunds", 403),
        ("GET /nowhere", 404),
        ("GET /", 404),
    ] {
        let reply = gateway.request(line).send().refused(status, "");
        assert_eq!(gateway.decision_of(&reply)["decision"], "deny");
    }
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn an_open_upstream_is_judged_by_its_normalised_path() {
    let rule = r#"forbid (principal, action == Action::"web.*", resource) when { context.tool like "* /admin*" };"#;
    let gateway = Gateway::start("", &[PERMIT_ALL, rule]);
    for path in [
        "/web/admin",
        "/web//admin",
        "/web/x/../admin",
        "/web/%61dmin",
        "/web/x/%2e%2e/admin",
        "/pay/../web/./admin",
    ] {
        gateway.request(&format!("GET {path}")).send().refused(403, "denied by policy");
    }
    for path in ["/web/x%2F..%2Fadmin", "/web/x/..;/admin", "/web/x\\..\\admin", "/web/a%2Fb"] {
        gateway.request(&format!("GET {path}")).send().refused(400, "the path has");
    }
    gateway.request("GET /web//a/./b/../%63%3f/").send().expect(200);
    assert_eq!(
        gateway.tool.seen().iter().map(|seen| &seen.line).collect::<Vec<_>>(),
        ["GET /a/c%3F/"]
    );
}

#[test]
fn the_rest_of_the_path_is_added_to_the_url() {
    let settings = "upstreams.git = { url = \"TOOL/api/v4/\", allow_encoded_slashes = true }";
    let gateway = Gateway::start(settings, &[PERMIT_ALL]);
    for (sent, seen) in
        [("/git/projects/a%2fb", "/api/v4/projects/a%2Fb"), ("/git", "/api/v4/"), ("/web?", "/?")]
    {
        gateway.request(&format!("GET {sent}")).send().expect(200);
        assert_eq!(gateway.tool.last().line, format!("GET {seen}"));
    }
    gateway.request("GET /git/../../admin").send().expect(404);
}

#[test]
fn the_most_specific_route_wins_and_lookalikes_are_refused() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    for (path, action) in [
        ("orders/7", "pay.order"),
        ("orders/export/", "pay.export"),
        ("customers/a%20b.json", "pay.customer"),
    ] {
        let reply = gateway.request(&format!("GET /pay/{path}")).send().expect(200);
        assert_eq!(gateway.decision_of(&reply)["action"], action);
        assert_eq!(gateway.tool.last().line, format!("GET /{}", path.trim_end_matches('/')));
    }
    for path in ["EXPORT", "export;x"] {
        gateway.request(&format!("GET /pay/orders/{path}")).send().refused(400, "another tool");
    }
}

#[test]
fn connections_to_an_upstream_are_reused() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    eventually("a connection serves two calls", || {
        gateway.request("GET /web/a").send().expect(200);
        gateway.tool.seen().windows(2).any(|pair| pair[0].peer == pair[1].peer).then_some(())
    });
}

#[test]
fn a_redirect_is_relayed_and_not_followed() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.tool.answers(
        307,
        &[("location", "/elsewhere"), ("aegis-decision", "forged"), ("aegis-enforced", "false")],
        "",
    );
    let reply = gateway.request("GET /web/a").send().expect(307);
    assert_eq!(
        (reply.header("location"), reply.decision(), reply.header("aegis-enforced")),
        (Some("/elsewhere"), "allow", None)
    );
    assert_eq!(gateway.tool.seen().len(), 1);
}

#[test]
fn upgrades_tunnels_and_grpc_are_refused() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway
        .request("GET /web/ws")
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .send()
        .refused(400, "WebSocket");
    gateway.request("CONNECT 127.0.0.1:9").send().refused(400, "CONNECT");
    gateway.request("TRACE /web/a").send().refused(400, "TRACE");
    gateway
        .request("POST /web/a.B/C")
        .body("application/grpc+proto", "x")
        .send()
        .refused(415, "gRPC");
    assert!(gateway.tool.seen().is_empty());
    gateway
        .request("GET /web/a")
        .header("connection", "Upgrade")
        .header("upgrade", "h2c")
        .send()
        .expect(200);
}

#[test]
fn a_dead_or_slow_upstream_is_its_fault_and_has_an_outcome() {
    let settings = "upstreams.dead.url = \"http://127.0.0.1:1\"\nupstreams.slow = { url = \"TOOL\", timeout = \"200ms\" }";
    let gateway = Gateway::start(settings, &[PERMIT_ALL]);
    let _hung = gateway.tool.hangs();
    for (upstream, status, executed) in [("dead", 502, "no"), ("slow", 504, "unknown")] {
        let reply = gateway
            .request(&format!("POST /{upstream}/a"))
            .json("{}")
            .send()
            .refused(status, upstream);
        let outcome = gateway.outcome_of(&reply);
        assert_eq!(
            [&reply.json()["executed"], &outcome["executed"], &outcome["outcome"]],
            [executed, executed, "failed"]
        );
    }
}

#[test]
fn a_call_gets_its_outcome_when_the_client_hangs_up() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let hung = gateway.tool.hangs();
    let connection = gateway.request("POST /web/a").json("{}").write().unwrap();
    eventually("the tool is called", || gateway.tool.seen().pop());
    drop(connection);
    gateway.probe("/healthz").expect(200);
    drop(hung);
    gateway.record_with(json!({"kind": "outcome", "executed": "yes", "status": 200}));
}

#[test]
fn an_https_upstream_is_checked_against_its_ca_file() {
    let ((certificate, key), (stranger, _)) = (certificate(), self::certificate());
    let tool = serve_tls(&certificate, &key);
    let upstream = |name| {
        format!(
            "upstreams.{name} = {{ url = \"https://{}\", ca_file = \"{name}.pem\" }}\n",
            tool.address
        )
    };
    let mut gateway = Gateway::prepare(&(upstream("good") + &upstream("bad")), &[PERMIT_ALL]);
    gateway.write("good.pem", certificate.replace('\n', "\r\n"));
    gateway.write("bad.pem", stranger);
    gateway.run();
    gateway.request("POST /bad/a").json("{}").send().refused(502, "certificate");
    gateway.request("POST /good/a").chunked("application/json", b"[1]").send().expect(200);
    assert_eq!(tool.seen().iter().map(|seen| &seen.body).collect::<Vec<_>>(), ["[1]"]);
}

#[test]
fn both_listeners_serve_tls_with_http2() {
    let (certificate, key) = certificate();
    let files = "{ cert_file = \"cert.pem\", key_file = \"key.pem\" }";
    let mut gateway =
        Gateway::prepare(&format!("tls = {files}\nadmin_tls = {files}"), &[PERMIT_ALL, CAP]);
    gateway.write("cert.pem", &certificate);
    gateway.write("key.pem", key);
    gateway.run();

    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()).unwrap();
    let tls = rustls::ClientConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()
        .unwrap();
    let connector = hyper_rustls::HttpsConnectorBuilder::new()
        .with_tls_config(tls.with_root_certificates(roots).with_no_client_auth());
    let builder = hyper_util::client::legacy::Client::builder(hyper_util::rt::TokioExecutor::new());
    let client = builder.build(connector.https_only().enable_http2().build());
    let send = |method, url: String, body: &'static str| {
        let request = http::Request::builder().method(method).uri(url).header("x-api-key", TOKEN);
        let (head, body) = runtime()
            .block_on(client.request(request.body(Full::new(body.as_bytes())).unwrap()))
            .unwrap()
            .into_parts();
        runtime().block_on(body.collect()).unwrap();
        assert_eq!(head.version, http::Version::HTTP_2);
        head.status.as_u16()
    };
    let refunds = format!("https://{}/pay/refunds", gateway.address);
    assert_eq!(send("POST", refunds.clone(), r#"{"amount":1}"#), 200);
    assert_eq!(send("POST", refunds, r#"{"amount":501}"#), 403);
    assert_eq!(send("GET", format!("https://{}/readyz", gateway.admin), ""), 200);
}

#[test]
fn sigterm_lets_a_call_finish() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    let hung = gateway.tool.hangs();
    let (connection, _idle) = (
        gateway.request("GET /web/a").write().unwrap(),
        std::net::TcpStream::connect(&gateway.address),
    );
    eventually("the tool is called", || gateway.tool.seen().pop());
    gateway.terminate();
    eventually("the gateway is not ready", || {
        (gateway.probe("/readyz").status == 503).then_some(())
    });
    drop(hung);
    let reply = Reply::head(connection).unwrap().expect(200);
    gateway.wait_for_exit();
    assert_eq!(gateway.outcome_of(&reply)["outcome"], "completed");
}

#[test]
fn the_drain_has_a_deadline() {
    let mut gateway = Gateway::start("http.drain_timeout = \"100ms\"", &[PERMIT_ALL]);
    let _hung = gateway.tool.hangs();
    let _connection = gateway.request("GET /web/a").write().unwrap();
    eventually("the tool is called", || gateway.tool.seen().pop());
    gateway.stop();
    assert_eq!(gateway.records().pop().unwrap()["outcome"], "unknown");
}
