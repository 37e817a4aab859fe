//! What the console stands on. tests/interop drives it in a browser.

use crate::harness::*;

/// The cookie, and the proof.
fn sign_in(gateway: &Gateway, token: &str) -> (String, String) {
    let request =
        Request::new(&gateway.admin, "POST /v1/console/session").header("aegis-proof", "new");
    let reply =
        request.json(&json!({"token": format!(" {token}\n")}).to_string()).send().expect(200);
    let cookie = reply.header("set-cookie").unwrap();
    assert_has(cookie, "HttpOnly; SameSite=Strict");
    (cookie.split(';').next().unwrap().into(), reply.json()["proof"].as_str().unwrap().into())
}

fn read(gateway: &Gateway, path: &str) -> Value {
    gateway.operate(&format!("GET {path}")).send().expect(200).json()
}

#[test]
fn a_request_needs_both_the_cookie_and_the_proof_and_ends_with_its_token() {
    let gateway = Gateway::start(PEOPLE, &[PERMIT_ALL, ASK]);
    let id = gateway.refund(LARGE).approval();
    let (cookie, proof) = sign_in(&gateway, gateway.read("data/admin.token").trim());
    let approve = || Request::new(&gateway.admin, &format!("POST /v1/approvals/{id}/approve"));
    approve().header("cookie", &cookie).send().expect(401);
    approve().header("cookie", &cookie).header("origin", "http://other.example").send().expect(403);
    approve().header("aegis-proof", &proof).send().expect(401);
    gateway
        .operate(&format!("POST /v1/approvals/{id}/approve"))
        .header("origin", "null")
        .send()
        .expect(403);
    let (others, own) = sign_in(&gateway, "viewer-token");
    approve().header("cookie", &cookie).header("aegis-proof", &own).send().expect(401);
    approve().header("cookie", &others).header("aegis-proof", &own).send().expect(403);
    approve()
        .header("cookie", &format!("a=b; {cookie}"))
        .header("aegis-proof", &proof)
        .send()
        .expect(200);
    gateway.record_with(json!({"action": "console.sign_in", "operator": "viewer"}));

    let session = |method: &str, (cookie, proof): (&str, &str)| {
        Request::new(&gateway.admin, &format!("{method} /v1/console/session"))
            .header("cookie", cookie)
            .header("aegis-proof", proof)
            .send()
            .status
    };
    assert_eq!(
        ["GET", "DELETE", "GET"].map(|method| session(method, (&others, &own))),
        [200, 200, 401]
    );
    std::fs::remove_file(gateway.path("data/admin.token")).unwrap();
    eventually("the visit ends", || (session("GET", (&cookie, &proof)) == 401).then_some(()));
    let as_agent =
        Request::new(&gateway.admin, "POST /v1/console/session").header("aegis-proof", "new");
    as_agent.json(&json!({"token": TOKEN}).to_string()).send().expect(401);
}

#[test]
fn the_files_come_under_a_strict_policy_and_a_messages_link_leads_to_them() {
    let gateway = Gateway::start("", &[]);
    for file in ["", "app.js", "style.css"] {
        let reply = gateway.probe(&format!("/console/{file}")).expect(200);
        assert_has(
            reply.header("content-security-policy").unwrap(),
            "default-src 'none'; script-src 'self';",
        );
    }
    gateway.probe("/console/..%2Faegis.toml").expect(404);
    let link = gateway.probe("/approvals/APR_00000000000000AB").expect(303);
    assert_eq!(link.header("location"), Some("../console/#/approvals/apr_00000000000000ab"));
    gateway.probe("/approvals/%0D%0Ax").expect(400);
}

#[test]
fn decisions_are_paged_and_filtered_across_segments_and_a_restart() {
    let mut gateway = Gateway::start("trace.segment_size = \"16KiB\"", &[PERMIT_ALL, CAP]);
    for round in 0..3 {
        at_once(30, |n| {
            gateway
                .request("POST /pay/refunds")
                .json(&format!(r#"{{"amount": {}}}"#, n * 20 + round))
        });
    }
    gateway.crash();
    gateway.put("k", r#"{"value": 1}"#);
    let all = |filter: &str| {
        let (mut seqs, mut before) = (Vec::new(), String::new());
        loop {
            let page = read(&gateway, &format!("/v1/decisions?limit=7{filter}{before}"));
            seqs.extend(page["records"].as_array().unwrap().iter().map(|it| it["seq"].clone()));
            let Some(next) = page["next"].as_u64() else { return seqs };
            before = format!("&before={next}");
        }
    };
    let records = gateway.records();
    let expected = |has: &dyn Fn(&Value) -> bool| {
        Vec::from_iter(
            records
                .iter()
                .rev()
                .filter(|it| it["kind"] == "decision" && has(it))
                .map(|it| it["seq"].clone()),
        )
    };
    assert_eq!(all(""), expected(&|_| true));
    assert_eq!(all("&policy=cap&action=pay.*&since=1h"), expected(&|it| it["decision"] == "deny"));
    let middle = records[records.len() / 2]["time"].as_str().unwrap();
    let earlier = expected(&|it| it["time"].as_str() < Some(middle));
    assert_eq!(all(&format!("&until={middle}")), earlier);
    assert_eq!(
        read(&gateway, &format!("/v1/policy/report?until={middle}"))["totals"]["decisions"],
        earlier.len()
    );
    gateway.operate("GET /v1/decisions?limit=0").send().expect(400);
    assert_eq!(read(&gateway, "/v1/trace/health")["writable"], true);
}

#[test]
fn memory_is_listed_in_pages_and_without_content() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    (0..5).for_each(|n| drop(gateway.put(&format!("private-{n}"), r#"{"value": "private"}"#)));
    let first = read(&gateway, "/v1/memory/items?namespace=profile&limit=3");
    let rest = read(
        &gateway,
        &format!("/v1/memory/items?namespace=profile&after={}", first["next"].as_str().unwrap()),
    );
    assert_eq!([&first, &rest].map(|it| it["items"].as_array().unwrap().len()), [3, 2]);
    assert!(rest["next"].is_null() && !first.to_string().contains("private"), "{first}");
    assert_eq!(first["items"][0]["writer"], "billing");
}
