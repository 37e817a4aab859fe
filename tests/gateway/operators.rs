//! Who may do what on the admin listener, and from where.

use crate::harness::*;

const ISSUERS: &str = r#"
issuers.idp = { issuer = "idp", audience = "aegis", jwks_file = "keys.json", agents."sa:billing" = "billing" }
issuers.sso = { issuer = "idp", audience = "admin", jwks_file = "keys.json", name_claim = "email", roles = { staff = "viewer", leads = "approver" }, groups.leads = "risk" }
"#;
const ROUTES: [&str; 28] = [
    "GET /v1/console/session",
    "GET /v1/decisions",
    "GET /v1/memory/items",
    "GET /v1/memory/namespaces",
    "POST /v1/policy/backtest",
    "POST /v1/policy/draft",
    "POST /v1/policy/explain",
    "POST /v1/policy/fuzz",
    "GET /v1/policy/report",
    "GET /v1/trace/health",
    "GET /v1/approvals",
    "GET /v1/approvals/apr_0000000000000000",
    "POST /v1/approvals/approve",
    "POST /v1/approvals/apr_0000000000000000/deny",
    "POST /v1/approvals/apr_0000000000000000/reveal",
    "GET /v1/budget",
    "GET /v1/chain/key",
    "GET /v1/session",
    "POST /v1/session/reset",
    "GET /v1/suspensions",
    "POST /v1/suspend",
    "POST /v1/resume",
    "GET /v1/tokens",
    "POST /v1/tokens",
    "DELETE /v1/tokens/x",
    "GET /v1/trace/key",
    "GET /v1/trace/proof/0",
    "GET /v1/trace/records",
];

fn start() -> (Gateway, Signer) {
    let ask = ASK.replace("@approval", "@approval(\"risk\")");
    let (mut gateway, signer) =
        (Gateway::prepare(&[PEOPLE, ISSUERS].concat(), &[PERMIT_ALL, &ask]), Signer::new("1"));
    gateway.write("keys.json", signer.jwks());
    gateway.run();
    (gateway, signer)
}

fn operate(gateway: &Gateway, token: &str, line: &str) -> Request {
    Request::new(&gateway.admin, line).header("x-api-key", token)
}

#[test]
fn no_credential_works_on_both_listeners() {
    let (gateway, signer) = start();
    let both = signer.token(json!({"aud": ["aegis", "admin"], "email": "a", "groups": ["leads"]}));
    let issued = gateway.output("token issue --agent billing");
    for token in [TOKEN, issued.trim(), &signer.token(json!({})), &both, ""] {
        for line in ROUTES {
            assert_eq!(operate(&gateway, token, line).send().status, 401, "{line}");
        }
    }
    for token in [
        "risk-token",
        gateway.read("data/admin.token").trim(),
        &signer.token(json!({"aud": "admin"})),
    ] {
        gateway.request_with(token, "GET /web/a").send().expect(401);
    }
}

#[test]
fn roles_decide_and_each_attempt_is_on_the_record() {
    let (gateway, signer) = start();
    for command in [
        "suspend --agent billing",
        "resume --agent billing",
        "token issue --agent billing",
        "session reset --agent billing",
    ] {
        assert_has(
            gateway.cli_as("risk", command).stderr,
            "needs the role `admin`, and `risk` has `approver`",
        );
    }
    assert_eq!(
        gateway
            .records()
            .iter()
            .filter(|it| it["operator"] == "risk" && it["refused"].is_string())
            .count(),
        4
    );
    assert_eq!(gateway.cli_as("viewer", "budget").code, 0);

    let line = format!("POST /v1/approvals/{}/approve", gateway.refund(LARGE).approval());
    let status = |groups| {
        operate(
            &gateway,
            &signer.token(json!({"aud": "admin", "email": "risk", "groups": groups})),
            &line,
        )
        .send()
        .status
    };
    assert_eq!(
        [json!([]), json!(["staff"]), json!(["staff", "leads"])].map(status),
        [401, 403, 200]
    );
    gateway.record_with(json!({"operator": "sso:risk", "role": "approver", "via": "jwt"}));
}

#[test]
fn commands_reach_a_gateway_elsewhere_without_its_config() {
    let (certificate, key) = certificate();
    let settings =
        format!("admin_tls = {{ cert_file = \"cert.pem\", key_file = \"key.pem\" }}{PEOPLE}");
    let mut gateway = Gateway::prepare(&settings, &[PERMIT_ALL, ASK]);
    gateway.write("cert.pem", &certificate);
    gateway.write("key.pem", key);
    gateway.write("elsewhere/ca.pem", certificate);
    gateway.write("elsewhere/token", "risk-token\r\n");
    gateway.run();
    let id = gateway.refund(LARGE).approval();
    assert_has(gateway.output("approvals list"), &id);

    let remote = |command: &str| {
        let arguments = format!("{command} --server https://{} --ca-file ca.pem", gateway.admin);
        run(aegis(&gateway.path("elsewhere")).args(arguments.split(' ')))
    };
    assert_has(remote("budget").stderr, "needs your operator token");
    assert_eq!(
        remote(&format!("approvals approve {id} --token-file token")).stdout,
        format!("{id} is approved\n")
    );
    for command in [
        "trace list --json",
        "trace list --agent billing",
        "trace key",
        "trace checkpoint",
        "trace prove 1",
    ] {
        assert_eq!(
            remote(&format!("{command} --token-file token")).stdout,
            gateway.output(command)
        );
    }
}

#[test]
fn refusals_in_a_loop_are_counted_and_others_are_still_recorded() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    for _ in 0..150 {
        gateway.anonymous("GET /web/a").send().expect(401);
        gateway.probe("/v1/budget").expect(401);
        assert!(
            gateway.refund(LARGE).refused(403, "over the cap").header("aegis-record").is_some()
        );
    }
    gateway.record_with(json!({"kind": "summary", "code": "unauthenticated"}));
    let another = gateway.refund(r#"{"amount": 901}"#);
    assert_eq!(gateway.decision_of(&another)["arguments"], json!({"amount": "number"}));
    gateway.stop();
    let records = gateway.records();
    let total = |code: &str| {
        records
            .iter()
            .filter(|it| it["code"] == code)
            .map(|it| it["count"].as_u64().unwrap_or(1))
            .sum::<u64>()
    };
    assert_eq!([total("unauthenticated"), total("forbidden")], [300, 151]);
    assert!(records.len() < 90, "{}", records.len());
    assert_has(
        gateway.output("trace list --decision deny"),
        "more times  billing  pay.refund  over the cap",
    );
}

#[test]
fn refusals_that_differ_only_in_content_are_counted_too() {
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    let mut amounts = 1000..;
    eventually("they are summarised", || {
        let first = amounts.nth(100).unwrap();
        at_once(100, |n| {
            gateway.request("POST /pay/refunds").json(&format!(r#"{{"amount": {}}}"#, first + n))
        });
        (gateway.metric("aegis_refusals_summarised") > 0.0).then_some(())
    });
    assert!(gateway.metric("aegis_trace_records") > 1000.0);
}
