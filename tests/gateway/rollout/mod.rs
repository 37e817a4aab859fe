//! From shadow mode to enforcing, and the tools for policies.

mod backtest;
mod cases;
mod doctor;
mod fuzz;
mod trial;

use crate::harness::*;

const SHADOW: &str = "mode = \"shadow\"\nincidents.capture = true\n";

/// The JSON of a command, whether or not its check fails.
#[track_caller]
fn ask(gateway: &Gateway, arguments: &str) -> Value {
    let output = gateway.cli(&format!("{arguments} --json"));
    serde_json::from_str(&output.stdout)
        .unwrap_or_else(|_| panic!("aegis {arguments}: {}", output.stderr))
}

/// Some fields of each object in a list.
fn pick(list: &Value, fields: &[&str]) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|it| Value::from_iter(fields.iter().map(|name| it[name].clone())))
        .collect()
}

/// The commands are those of the page, as it has them.
#[test]
fn the_docs_rollout_ends_with_live_decisions_that_match_the_backtest() {
    let page =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/rollout.md")).unwrap();
    let blocks = |language: &str| {
        Vec::from_iter(
            page.split(&format!("```{language}\n"))
                .skip(1)
                .map(|it| it.split("```").next().unwrap()),
        )
    };
    let mut gateway = Gateway::prepare("", &[]);
    let config = blocks("toml")[0]
        .replace("http://127.0.0.1:9000", &format!("http://{}", gateway.tool.address));
    gateway.write(
        "aegis.toml",
        format!(
            "listen = \"127.0.0.1:0\"\nadmin_listen = \"127.0.0.1:0\"\napprovals.hold = 0\n{config}"
        ),
    );
    std::fs::remove_dir_all(gateway.path("policies")).unwrap();
    let folder = gateway.folder.path().to_owned();
    let step = |block: usize| {
        let path = format!(
            "{}:/usr/bin:/bin",
            std::path::Path::new(env!("CARGO_BIN_EXE_aegis")).parent().unwrap().display()
        );
        run(std::process::Command::new("sh")
            .args(["-ec", blocks("sh")[block]])
            .current_dir(&folder)
            .env_clear()
            .env("PATH", path))
    };
    let traffic = |gateway: &Gateway| {
        let refund = |body: &str| gateway.request("POST /shop/refunds").json(body).send();
        let mut replies = Vec::from(
            [
                r#"{"amount": 40, "to": "cus_7"}"#,
                r#"{"amount": 500.01, "to": "cus_8", "note": "ana@example.com"}"#,
                r#"{"amount": 9000, "to": "cus_7"}"#,
            ]
            .map(refund),
        );
        replies.push(gateway.request("POST /shop/refunds").form("amount=700&to=cus_9").send());
        replies.extend(
            [
                "GET /shop/orders/4711",
                "GET /shop/orders/4712?full=true",
                "GET /shop/zebras",
                "DELETE /shop/customers/alice",
            ]
            .map(|line| gateway.request(line).send()),
        );
        replies.push(gateway.put("k", r#"{"value": "ana@example.com"}"#));
        replies
    };
    gateway.run();
    let before = traffic(&gateway);
    assert_eq!(count(&before, 200), before.len());
    assert_has(step(0).stdout, "Of 9 decisions, 9 would have been blocked");

    assert_eq!(step(1).code, 0);
    let tools = gateway.read("next/tools.toml");
    assert_has(
        &tools,
        "[upstreams.shop.tools.post_refunds]  # 4 calls\nroute = \"POST /refunds\"\ninput = { amount = \"decimal\", \"note?\" = \"string\", to = \"string\" }",
    );
    assert_has(&tools, "GET /orders/{order_id}");
    assert!(!tools.contains("alice") && tools.contains("GET /zebras"), "{tools}");
    gateway.write(
        "next/drafted.cedar",
        gateway.read("next/drafted.cedar").replace("Action::\"shop.delete_customers_by_id\",", ""),
    );
    gateway.write("next/refunds.cedar", blocks("cedar")[0]);
    gateway.write("next/refunds.test.toml", blocks("toml")[1]);
    let tested = step(2);
    assert_eq!(tested.code, 0, "{}{}", tested.stdout, tested.stderr);
    let backtest = step(3);
    assert_eq!(backtest.code, 1);
    assert_has(&backtest.stdout, "Of 9 calls, 7 would change, 2 would not, 0 could not be decided");
    assert_has(backtest.stdout, "blocked once enforced");
    let differences =
        ask(&gateway, "policy backtest next --with-config next.toml")["differences"].take();
    let foreseen = |reply: &Reply| {
        let own = differences.as_array().unwrap().iter().find(|it| it["seq"] == reply.seq());
        own.map_or(reply.decision(), |it| it["now"].as_str().unwrap()).to_owned()
    };

    gateway.stop();
    assert_eq!(step(4).code, 0);
    gateway.write(
        "aegis.toml",
        gateway
            .read("aegis.toml")
            .replace("\"shadow\"", "\"enforce\"")
            .replace("on_trace_failure", "#"),
    );
    gateway.run();
    let live = Vec::from_iter(traffic(&gateway).iter().map(|reply| reply.decision().to_owned()));
    assert_eq!(live, Vec::from_iter(before.iter().map(foreseen)));
    assert_eq!(
        live,
        [
            "allow",
            "approval_needed",
            "deny",
            "approval_needed",
            "allow",
            "allow",
            "allow",
            "deny",
            "allow"
        ]
    );
}

#[test]
fn the_report_counts_would_blocks_and_names_the_rules_that_never_fired() {
    let watch =
        r#"@id("<b>|watch") @shadow forbid (principal, action == Action::"web.*", resource);"#;
    let settings = "upstreams.pay.mode = \"shadow\"\n";
    let gateway = Gateway::start(settings, &[PERMIT_ALL, CAP, watch, NO_CARDS_BACK]);
    let large = [(); 3].map(|()| gateway.refund(LARGE).expect(200).seq());
    gateway.refund(r#"{"amount": 1}"#);
    gateway.request("GET /pay/nowhere").send();
    let page = gateway.request("GET /web/users/alice").send().seq();
    gateway.anonymous("GET /web/a").send().expect(401);

    let report = ask(&gateway, "policy report --since 1h");
    assert_eq!(
        ["decisions", "would_block", "deny", "shadowed"].map(|it| report["totals"][it].clone()),
        [7, 5, 1, 5]
    );
    assert_eq!(
        pick(&report["by_rule"], &["name", "would_deny"]),
        json!([["cap", 3], ["(unknown tool)", 1], ["<b>|watch", 1]])
    );
    assert_eq!(
        pick(&report["by_agent"], &["name", "would_deny", "decisions"]),
        json!([["billing", 5, 6]])
    );
    assert_eq!(
        pick(&report["by_tool"], &["name", "examples"])[2],
        json!(["web: GET /users/{}", [page]])
    );
    assert!(report["by_rule"][0]["examples"].as_array().unwrap().contains(&json!(large[2])));
    assert_eq!(
        report["trend"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["would_block"].as_u64().unwrap())
            .sum::<u64>(),
        5
    );
    assert_eq!(report["never_fired"], json!(["no-cards"]));
    assert_has(
        gateway.output("policy report --format markdown"),
        "| `<b>\\|watch` | 1 | 0 | 100.0% |",
    );
    assert_has(gateway.output("policy report --until 1h"), "Of 0 decisions");
    assert_eq!(
        gateway.metric(
            r#"aegis_would_block_total{agent="billing",action="pay.refund",source="mode"}"#
        ),
        3.0
    );
}

#[test]
fn a_record_or_a_typed_in_call_is_explained() {
    let mut gateway = Gateway::start(
        "incidents.capture = true\nagents.billing.labels = [\"inner\"]",
        &[PERMIT_ALL, CAP, SANITIZE_CALLS],
    );
    let small = gateway.refund(r#"{"amount": 5, "to": "ana@example.com"}"#);
    let outcome = gateway.outcome_of(&small)["seq"].clone();
    gateway.stop();
    // The rules are those of the record's time.
    gateway.write("policies/main.cedar", [PERMIT_ALL, CAP].concat());
    let why = ask(&gateway, &format!("policy explain {outcome}"));
    assert_eq!(
        pick(&why["rules"], &["id", "result"]),
        json!([["all", "matched"], ["clean", "matched"], ["cap", "not_matched"]])
    );
    assert_eq!((&why["findings"], &why["labels"]), (&json!(["email"]), &json!(["inner"])));
    assert!(!why.to_string().contains("ana@"));

    let typed = gateway.output(r#"policy explain --action pay.refund --input {"amount":"900"}"#);
    assert_has(
        typed,
        "cap cannot be applied, since the field `amount` is not a decimal (policies/main.cedar:2)",
    );
    assert_has(
        gateway.cli("policy explain --action pay.refnud").stderr,
        "did you mean `pay.refund`?",
    );
    assert_has(gateway.failure("policy explain 0"), "is no decision");
}
