//! Approvals, limits, duplicates, scopes and chains, in MCP's terms.

use super::*;

const TOOLS: &str = r#"
upstreams.srv = { kind = "mcp", url = "TOOL/mcp", agent = "other", tools.look = {}, tools.refund.once.arguments = ["/order"] }
agents.other.token_file = "other.token"
"#;
const ASKED: &str = r#"@approval forbid (principal, action == Action::"srv.refund", resource);"#;

fn serving(settings: &str, rules: &str) -> Gateway {
    let gateway = start(&[TOOLS, settings].concat(), &[PERMIT_ALL, rules]);
    gateway.tool.serves(|asked| {
        let tools = json!([{"name": "look"}, {"name": "refund"}]);
        let own = if asked["method"] == "tools/list" {
            json!({"tools": tools})
        } else {
            json!({"content": []})
        };
        respond(200, JSON, json!({"jsonrpc": "2.0", "id": asked["id"], "result": own}).to_string())
    });
    gateway
}

fn with_meta(mut message: Value, meta: Value) -> Value {
    message["params"]["_meta"] = meta;
    message
}

#[test]
fn a_model_retries_or_resumes_by_the_id_that_it_is_told() {
    let gateway = serving("", ASKED);
    let ids = [1, 2].map(|order| {
        let refusal = gateway
            .rpc(&with_meta(call("refund", json!({"order": order})), json!({"toolUseId": "a"})));
        let id = refusal["result"]["_meta"]["dev.aegis/refusal"]["approval_id"]
            .as_str()
            .unwrap()
            .to_owned();
        assert_tool_error(&refusal, &format!(r#"{{"aegis_approval_id": "{id}"}}"#));
        id
    });
    gateway.output("approvals approve --all");
    let mut wider = call("refund", json!({"order": 1}));
    wider["params"]["dry_run"] = false.into();
    assert_tool_error(&gateway.rpc(&wider), "waiting for a person");
    assert_eq!(
        gateway.rpc(&with_meta(call("refund", json!({"order": 1})), json!({"toolUseId": "b"}))),
        result(json!({"content": []}))
    );

    assert_tool_error(
        &gateway.rpc(&call("look", json!({"aegis_approval_id": ids[1]}))),
        "for another tool",
    );
    assert_tool_error(
        &gateway.rpc(&call("refund", json!({"aegis_approval_id": "apr_x"}))),
        "no such approval",
    );
    let resume = call("refund", json!({"order": 9, "aegis_approval_id": ids[1]}));
    assert_eq!(gateway.rpc(&resume), result(json!({"content": []})));
    assert_eq!(
        serde_json::from_slice::<Value>(&gateway.tool.last().body).unwrap(),
        call("refund", json!({"order": 2}))
    );
    assert_tool_error(&gateway.rpc(&resume), "do not repeat it");
    assert_eq!(gateway.tool.seen().len(), 2);
}

#[test]
fn cancelling_ends_a_hold() {
    let gateway = serving("approvals.hold = \"50s\"", ASKED);
    let held = gateway.post(None, &call("refund", json!({"order": 1}))).start();
    gateway.holds(1);
    gateway.post(None, &json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}})).send();
    assert_tool_error(&held().json(), "waiting for a person");
}

#[test]
fn a_limit_is_a_tool_error_and_counts_no_greeting() {
    let gateway =
        serving(r#"limits = [{ id = "one", actions = ["srv.*"], calls = 1, per = "1h" }]"#, "");
    gateway.rpc(&request("tools/list", json!({})));
    assert_eq!(gateway.rpc(&call("look", json!({}))), result(json!({"content": []})));
    assert_tool_error(&gateway.rpc(&call("look", json!({}))), "the limit `one` of 1 call per 1h");
}

#[test]
fn a_place_is_free_once_the_result_has_come_and_a_question_is_no_run() {
    let mut gateway = serving(r#"limits = [{ id = "one", concurrent = 1 }]"#, "");
    let (feed, refund) = (gateway.tool.streams(EVENTS), call("refund", json!({"order": 1})));
    feed.send(event(&result(json!({"resultType": "input_required", "requestState": "1"}))));
    let mut first = gateway.post(None, &refund).open();
    first.read_past("input_required");
    gateway.tool.answers(200, JSON, result(json!({"content": []})).to_string());
    assert_eq!(gateway.rpc(&refund), result(json!({"content": []})));
    drop(feed);
    gateway.outcome_of(&first);
    for _ in 0..2 {
        assert_tool_error(&gateway.rpc(&refund), "runs once for each key");
        gateway.crash();
    }
}

#[test]
fn a_scoped_token_is_shown_only_its_tools() {
    let gateway = serving("", "");
    let token = gateway.output("token issue --agent billing --action srv.look");
    let rpc = |message: Value| {
        gateway.request_with(token.trim(), "POST /srv").json(&message.to_string()).send().json()
    };
    assert_eq!(rpc(request("tools/list", json!({})))["result"]["tools"], json!([{"name": "look"}]));
    assert_tool_error(&rpc(call("refund", json!({"order": 1}))), "scope");
}

#[test]
fn a_session_that_the_caller_names_in_meta_gets_the_chain_too() {
    let gateway = serving("", "");
    gateway.rpc(&with_meta(call("look", json!({})), json!({"baggage": "aegis.session=clean"})));
    assert_eq!(
        gateway.listing("session show --agent other --session clean")[0]["chain"],
        json!(["billing"])
    );
}

#[test]
fn a_limit_on_a_tool_that_the_server_lacks_is_an_error() {
    let gateway = prepare(
        &format!("{TOOLS}limits = [{{ id = \"a\", actions = [\"srv.refnud\"], concurrent = 1 }}]"),
        &[],
    );
    assert_has(gateway.failure("policy check"), "did you mean `srv.refund`");
}
