//! Promise 2: what was judged is what is sent, and ordinary variation changes nothing.

use crate::harness::*;

#[test]
fn json_is_judged_however_it_is_labelled() {
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    let labels = [
        "application/json;charset=UTF-8",
        "Application/JSON",
        "application/vnd.api+json",
        "text/plain",
        "application/x-www-form-urlencoded",
        "application/octet-stream",
        "",
    ];
    for label in labels {
        for mark in ["", "\u{FEFF}", "\r\n "] {
            let send = |amount| {
                gateway
                    .request("POST /pay/refunds")
                    .body(label, format!(r#"{mark}{{"amount":{amount}}}"#))
                    .send()
            };
            send(9000).refused(403, "over the cap");
            send(5).expect(200);
            assert_eq!(gateway.tool.last().body, format!(r#"{mark}{{"amount":5}}"#));
        }
    }
}

#[test]
fn compressed_and_chunked_bodies_are_judged_and_sent_as_they_came() {
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    let send = |coding, body: &[u8]| {
        gateway
            .request("POST /pay/refunds")
            .header("content-encoding", coding)
            .chunked("application/json", body)
            .send()
    };
    send("GZIP", &gzip(r#"{"amount":9000}"#)).refused(403, "over the cap");
    send("gzip", &gzip(r#"{"amount":5}"#)).expect(200);
    assert_eq!(gateway.tool.last().body, gzip(r#"{"amount":5}"#));
    let mut deflate =
        flate2::read::ZlibEncoder::new(&br#"{"amount":9000}"#[..], flate2::Compression::fast());
    let mut deflated = Vec::new();
    std::io::Read::read_to_end(&mut deflate, &mut deflated).unwrap();
    send("deflate", &deflated).refused(403, "over the cap");
    send("br", b"x").refused(415, "encoding");
    send("gzip, gzip", &gzip(gzip("{}"))).refused(415, "encoding");
    send("gzip", &gzip(r#"{"amount":5}"#)[..20]).refused(400, "Content-Encoding");
    assert_eq!(gateway.tool.seen().len(), 1);
}

#[test]
fn what_could_be_read_in_two_ways_is_refused() {
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP]);
    let post = |query: &str| gateway.request(&format!("POST /pay/refunds{query}"));
    let utf16: Vec<u8> = r#"{"amount":9000}"#.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases = [
        (post("").json(r#"{"amount":5,"amount":9000}"#), 400, "repeated"),
        (post("").body("text/plain", r#"{"amount":5,"\u0061mount":9000}"#), 400, "repeated"),
        (
            post("").json(r#"{"amount":5,"Amount":9000}"#),
            400,
            "`amount` is given in another letter case",
        ),
        (
            post("").json(r#"{"amount":5,"meta":{"tagſ":[]}}"#),
            400,
            "`tags` is given in another letter case",
        ),
        (post("?amount=9000").json(r#"{"amount":5}"#), 400, "`amount` is given more than once"),
        (post("").form("amount=5&amount=9000"), 400, "`amount` is given more than once"),
        (post("").form("amount=5&amount[]=9000"), 400, "`amount` is given more than once"),
        (post("").form("amount=5&x=1;amount=9000"), 400, "`amount` is given more than once"),
        (post("").form(r#"{"amount":5,"x":"&amount=9000&"}"#), 400, "both as JSON and as a form"),
        (post("").form("amount=5&+amount=9000"), 400, "another letter case or spelling"),
        (post("").body("text/plain", "amount=9000"), 415, "JSON or a URL-encoded form"),
        (gateway.request(&format!("GET /web/a?key={TOKEN}")), 401, "also in the URL"),
        (post("").form("amount=5&_method=DELETE"), 400, "_method"),
        (post("").json(r#"[{"amount":5},{"amount":9000}]"#), 400, "batch"),
        (post("").json(r#"{"amount":5}{"amount":9000}"#), 400, "invalid JSON at byte 12"),
        (post("?amount=5").body("text/plain", r#"{"amount":9000} x"#), 400, "invalid JSON"),
        (post("").body("application/json", b"{\"amount\":5,\"a\":\"\xFF\"}"), 400, "UTF-8"),
        (
            post("").header("content-type", "text/plain").form("amount=5"),
            400,
            "more than one Content-Type",
        ),
        (
            post("").header("x-http-method-override", "DELETE").form("amount=5"),
            400,
            "x-http-method-override",
        ),
        (
            post("?amount=5").body("multipart/form-data; boundary=b", "--b--"),
            415,
            "JSON or a URL-encoded form",
        ),
        (
            post("?amount=5").body("application/octet-stream", &utf16),
            415,
            "JSON or a URL-encoded form",
        ),
        (post("").body("application/json; charset=utf-16", &utf16), 415, "charset"),
        (gateway.request("GET /pay/orders/7?id=8"), 400, "`id` is given more than once"),
    ];
    for (request, status, reason) in cases {
        let reply = request.send().refused(status, reason);
        assert_eq!(gateway.decision_of(&reply)["decision"], "deny");
    }
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn paths_queries_and_forms_take_their_declared_types() {
    let rules = r#"
forbid (principal, action == Action::"pay.order", resource) when { context.input.id > 100 || (context.input has full && context.input.full) };
forbid (principal, action == Action::"pay.refund", resource) when { context.input has meta && context.input.meta.tags.contains("vip") };"#;
    let gateway = Gateway::start("", &[PERMIT_ALL, CAP, rules]);
    for (target, status) in [
        ("7", 200),
        ("7?full=False", 200),
        ("101", 403),
        ("7?full=true", 403),
        ("x", 403),
        ("7?full=maybe", 403),
    ] {
        gateway.request(&format!("GET /pay/orders/{target}")).send().expect(status);
    }
    let forms = [
        ("amount=500.00&meta[tags][]=a&meta[tags][]=b", 200),
        ("amount=5e2&meta[tags]=a", 200),
        ("amount=500.01", 403),
        ("amount=five", 403),
        ("amount=1&meta[tags][]=a&meta[tags][]=vip", 403),
        ("amount=1&meta%5Btags%5D%5B0%5D=vip", 403),
    ];
    for (form, status) in forms {
        gateway.request("POST /pay/refunds").form(form).send().expect(status);
        gateway.request(&format!("POST /pay/refunds?{form}")).send().expect(status);
    }
}

#[test]
fn sanitizing_splices_only_the_changed_strings() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_CALLS]);
    let body = |to: &str| {
        format!(r#"{{"n": 9007199254740993, "f":1.10e0, "to":"\u00e9 {to}!", "{to}": [ ]}}"#)
    };
    let reply = gateway.refund(&body("ana@example.com")).expect(200);
    assert_eq!(
        (reply.decision(), gateway.decision_of(&reply)["sanitized"].clone()),
        ("sanitize", json!(["email"]))
    );
    assert_eq!(gateway.tool.last().body, body("[REDACTED:email]"));

    let compressed = gateway.request("POST /web/a").header("content-encoding", "gzip");
    compressed.body("text/plain", gzip("card 4242 4242 4242 4242.")).send().expect(200);
    let seen = gateway.tool.last();
    assert_eq!(
        (&seen.body[..], seen.headers.get("content-encoding")),
        (&b"card [REDACTED:card]."[..], None)
    );

    gateway
        .request("POST /web/u/ana@example.com/x?a=1&q=hi+bo%40example.org")
        .form("ssn=219-09-9999&b=%7e")
        .send()
        .expect(200);
    let seen = gateway.tool.last();
    assert_eq!(seen.line, "POST /u/%5BREDACTED%3Aemail%5D/x?a=1&q=hi+%5BREDACTED%3Aemail%5D");
    assert_eq!(seen.body, "ssn=%5BREDACTED%3Assn%5D&b=%7e");

    gateway
        .request("POST /web/a")
        .body("application/x-ndjson", "[1]\n[\"a\\u0040example.com\"]\n")
        .send()
        .expect(200);
    assert_eq!(gateway.tool.last().body, "[1]\n[\"[REDACTED:email]\"]\n");

    gateway.request("GET /pay/customers/ana%40example.com.json").send().expect(200);
    assert_eq!(gateway.tool.last().line, "GET /customers/%5BREDACTED%3Aemail%5D.json");
    assert_eq!(gateway.refund(r#"{"to":"nobody"}"#).decision(), "allow");
}

#[test]
fn sanitized_input_is_decided_again() {
    let rule = r#"forbid (principal, action == Action::"pay.refund", resource) unless { context.input has to && context.input.to like "*@example.com" };"#;
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_CALLS, rule]);
    gateway.refund(r#"{"to":"ana@example.com"}"#).refused(403, "once sanitized");
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn what_cannot_be_scanned_is_offered_to_rules() {
    let rule =
        r#"forbid (principal, action == Action::"web.*", resource) when { context.unscanned };"#;
    let gateway = Gateway::start("http.max_body = 1000", &[PERMIT_ALL, rule]);
    gateway.request("POST /web/a").body("image/png", b"\x89PNG\0").send().expect(403);
    gateway.request("POST /web/a").body("text/plain", "[INFO] fine").send().expect(200);

    let large = vec![0xFF; 3_000_000];
    for request in [
        gateway.request("PUT /pay/files/a").body("image/png", &large),
        gateway.request("PUT /pay/files/a").chunked("image/png", &large),
    ] {
        let reply = request.send().expect(200);
        assert_eq!(gateway.tool.last().body, large);
        assert_eq!(gateway.decision_of(&reply)["unscanned"], true);
    }
}
