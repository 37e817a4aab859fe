//! MCP, against stand-in servers. tests/interop has the real clients and servers.

mod admission;
mod desktop;
mod handles;
mod pins;
mod stdio;
mod streamable;

use crate::harness::*;

/// The stand-in tool as the upstream `srv`, and a second agent.
const REMOTE: &str = "upstreams.srv = { kind = \"mcp\", url = \"TOOL/mcp\" }\nagents.other.token_file = \"other.token\"\n";

fn start(settings: &str, policies: &[&str]) -> Gateway {
    let mut gateway = prepare(settings, policies);
    gateway.run();
    gateway
}

fn prepare(settings: &str, policies: &[&str]) -> Gateway {
    let gateway = Gateway::prepare(settings, policies);
    gateway.write("other.token", "other");
    gateway.write("server.sh", include_str!("server.sh"));
    gateway
}

fn request(method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params})
}

fn call(tool: &str, arguments: Value) -> Value {
    request("tools/call", json!({"name": tool, "arguments": arguments}))
}

fn result(result: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": 7, "result": result})
}

fn event(message: &Value) -> String {
    format!("data: {message}\n\n")
}

impl Gateway {
    fn post(&self, session: Option<&str>, message: &Value) -> Request {
        let request = self.request("POST /srv").json(&message.to_string());
        session.into_iter().fold(request, |request, id| request.header("mcp-session-id", id))
    }

    fn post_as_other(&self, message: &Value) -> Request {
        self.anonymous("POST /srv").header("x-api-key", "other").json(&message.to_string())
    }

    /// The last message of the reply to a request without a session.
    fn rpc(&self, message: &Value) -> Value {
        self.post(None, message).send().expect(200).messages().pop().unwrap()
    }

    fn initialize(&self) -> String {
        self.post(None, &request("initialize", json!({})))
            .send()
            .expect(200)
            .header("mcp-session-id")
            .unwrap()
            .to_owned()
    }
}

impl Reply {
    fn messages(&self) -> Vec<Value> {
        let text = self.text();
        let lines = text.lines().filter_map(|line| {
            line.strip_prefix("data: ").or(line.starts_with('{').then_some(line))
        });
        lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

/// Asserts the form of refusal that every client shows to the model.
#[track_caller]
fn assert_tool_error(message: &Value, reason: &str) {
    assert_eq!(
        (&message["result"]["isError"], message["result"].get("structuredContent")),
        (&json!(true), None),
        "{message}"
    );
    assert_has(message["result"]["content"][0]["text"].as_str().unwrap(), reason);
}
