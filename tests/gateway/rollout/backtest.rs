use super::*;

const BY_NAME: &str = r#"@id("not-alice") forbid (principal, action == Action::"web.*", resource) when { context.tool == "GET /users/alice" };"#;

#[test]
fn what_cannot_be_decided_is_counted_apart_and_fails_the_check() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.refund(LARGE);
    gateway.request("GET /web/users/alice").send();
    gateway.put("k", r#"{"value": 1}"#);
    assert_has(gateway.output("policy backtest policies"), "0 would change, 3 would not");
    gateway.write("next/main.cedar", [PERMIT_ALL, CAP, BY_NAME].concat());
    let result = gateway.cli("policy backtest next");
    assert_eq!(result.code, 1);
    assert_has(result.stdout, "0 would change, 1 would not, 2 could not be decided");
    gateway.output("policy backtest next --fail-on changed");

    gateway.write("next/main.cedar", [PERMIT_ALL, NO_CARDS_BACK].concat());
    assert_eq!(ask(&gateway, "policy backtest next")["not_covered"], json!(["no-cards"]));
    gateway.failure("policy backtest next");
    gateway.write("next/main.cedar", CAP.replace("amount", "amout"));
    assert_has(gateway.failure("policy backtest next"), "next/main.cedar:2");
}

#[test]
fn a_captured_path_is_judged_and_erased_like_any_argument() {
    let gateway = Gateway::start(&[SHADOW, PEOPLE].concat(), &[PERMIT_ALL]);
    let alice = gateway.request("GET /web/users/alice").send().seq();
    ["bob", "ana@example.com"]
        .iter()
        .for_each(|name| drop(gateway.request(&format!("GET /web/users/{name}")).send()));
    gateway.write("next/main.cedar", [PERMIT_ALL, BY_NAME].concat());
    let result = ask(&gateway, "policy backtest next");
    assert_eq!(
        (pick(&result["changes"], &["now", "examples"]), &result["same"]),
        (json!([["deny", [alice]]]), &json!(1))
    );
    assert_has(gateway.cli_as("viewer", "policy backtest next").stderr, "`approver`");
    assert_has(gateway.cli_as("viewer", "policy draft").stderr, "`approver`");
    gateway.output("erase --value alice --apply");
    assert_eq!(ask(&gateway, "policy backtest next")["different"], 0);
}

#[test]
fn a_config_comes_with_its_files_and_a_change_to_dlp_is_not_guessed_at() {
    let gateway = Gateway::start(SHADOW, &[PERMIT_ALL, SANITIZE_CALLS]);
    gateway.refund(r#"{"amount": 1, "to": "Project Falcon"}"#);
    gateway.write("repo/words.txt", "Project Falcon\n");
    gateway.write(
        "repo/aegis.toml",
        gateway.read("aegis.toml") + "\ndlp.kinds.project.words_file = \"words.txt\"",
    );
    let result = ask(&gateway, "policy backtest policies --with-config repo/aegis.toml");
    assert_has(result["undecided"].to_string(), "`[dlp]` was different");

    let config = json!({"text": ["a.toml", "dlp.kinds.leak.words_file = \"billing.token\""]});
    let policy = json!({"written": {"policies": [], "lock": {"version": 1, "upstreams": {}}, "config": config}});
    let reply = gateway
        .operate("POST /v1/policy/backtest")
        .json(&json!({"policy": policy}).to_string())
        .send();
    assert_has(reply.text(), "did not come with the config");
}

#[test]
fn another_approval_group_or_a_renamed_tool_is_followed() {
    let gateway = Gateway::start(&[SHADOW, PEOPLE].concat(), &[PERMIT_ALL, ASK]);
    gateway.refund(LARGE);
    gateway.write("next.toml", gateway.read("aegis.toml").replace("tools.refund", "tools.repay"));
    let renamed = [PERMIT_ALL, &ASK.replace("pay.refund", "pay.repay")].concat();
    gateway.write("next/main.cedar", &renamed);
    assert_has(
        gateway.output("policy backtest next --with-config next.toml"),
        "0 would change, 1 would not",
    );
    gateway.write("next/main.cedar", renamed.replace("@approval", "@approval(\"risk\")"));
    assert_has(
        gateway.cli("policy backtest next --with-config next.toml").stdout,
        "other groups must approve",
    );
}

#[test]
fn an_edit_that_would_refuse_a_call_never_passes_for_no_change() {
    let tools = r#"
        upstreams.web.tools.order.route = "GET /orders/{id}"
        upstreams.web.tools.bulk.route = "POST /bulk"
        upstreams.web.tools.charge = { route = "POST /charges", input = { card = "integer" } }
        agents.billing.author = "system"
    "#;
    let by_author = r#"forbid (principal, action == Action::"write", resource) unless { context.author == "system" };"#;
    let gateway = Gateway::start(&[SHADOW, tools].concat(), &[PERMIT_ALL, by_author]);
    gateway.request("GET /web/orders/export").send();
    gateway.request("POST /web/bulk").json("[1, 2]").send();
    gateway.request("POST /web/charges").json(r#"{"card": 4111111111111111}"#).send();
    gateway.put("k", r#"{"value": 1}"#);
    let twice = gateway.refund(r#"{"amount": 1, "amount": 2}"#).seq();
    let with = |old: &str, new: &str| {
        gateway.write("next.toml", gateway.read("aegis.toml").replace(old, new));
        let command = "policy backtest policies --with-config next.toml";
        gateway.failure(command);
        ask(&gateway, command)
    };
    let order = "upstreams.web.tools.order.route";
    let export = format!("upstreams.web.tools.export.route = \"GET /orders/export\"\n{order}");
    assert_has(with(order, &export)["undecided"].to_string(), "a new route");
    let typed = format!("upstreams.web.tools.bulk.input.n = \"integer\"\n{order}");
    assert_eq!(
        pick(&with(order, &typed)["changes"], &["action", "now"]),
        json!([["web.bulk", "deny"]])
    );
    assert_has(with("\"system\"", "\"model\"")["undecided"].to_string(), "its author");
    let limited =
        with(order, &format!("limits = [{{ id = \"few\", calls = 1, per = \"1h\" }}]\n{order}"));
    assert_eq!(limited["not_covered"], json!(["the limit few"]));
    assert_eq!(pick(&limited["still_blocked"], &["examples"]), json!([[[twice]]]));

    gateway.write("next/main.cedar", [PERMIT_ALL, SANITIZE_CALLS].concat());
    assert_has(ask(&gateway, "policy backtest next")["undecided"].to_string(), "may not fit");
    assert_has(gateway.failure("policy backtest policies --action pay.refnud"), "no calls");
}

#[test]
fn a_draft_loads_and_permits_no_path_that_it_could_not_read() {
    let gateway = Gateway::start(SHADOW, &[]);
    gateway.request("POST /web/dup").json(r#"{"id": 1, "id": 2}"#).send();
    gateway.request("GET /web/4711/ABC").send();
    gateway.request("POST /web/bulk").json("[1, 2]").send();
    gateway.output("policy draft --out next");
    let tools = gateway.read("next/tools.toml");
    assert_eq!(
        Vec::from_iter(tools.lines().filter(|it| it.contains(" = "))),
        [r#"route = "POST /bulk""#]
    );
}

#[test]
fn a_case_does_not_pass_by_a_misspelt_field() {
    let gateway = Gateway::prepare("", &[PERMIT_ALL, CAP]);
    let case = |input| {
        format!(
            "[[case]]\nagent = \"billing\"\naction = \"pay.refund\"\nexpect = \"deny\"\ninput = {input}"
        )
    };
    gateway.write("policies/a.test.toml", case("{ amont = 40 }"));
    assert_has(gateway.failure("policy test"), "did you mean `amount`?");
    gateway.write("policies/a.test.toml", case("{ to = \"x\" }"));
    assert_has(gateway.output("policy test"), "No case exercises: cap");
}
