//! The native memory API, and promise 6: the gateway assigns provenance.

mod authors;
mod blob;
mod durability;
mod facts;
mod items;
mod labels;
mod log;
mod provenance;
mod quarantine;
mod scratch;
mod settings;
mod states;
mod transactions;
mod vector;
mod versions;
mod views;

use crate::harness::*;

/// A namespace in each tier, beside `profile`.
pub const TIERS: &str = r#"
upstreams.web.labels = ["untrusted"]
agents.billing.asserts_user = true
agents.sync = { token_env = "SYNC", author = "system", asserts_user = true }
memory.pad.tier = "scratch"
memory.events.tier = "log"
memory.files.tier = "blob"
memory.notes.tier = "vector"
memory.notes.dimensions = 3
"#;
const NO_TAINTED_PAYMENTS: &str = r#"@id("no-payments-after-untrusted-input")
forbid (principal, action in Action::"call", resource == Upstream::"pay")
when { context.labels.containsAny(["untrusted", "unverified"]) };
"#;
const NOTHING_UNTRUSTED_FOR_OTHER: &str = r#"@id("nothing-untrusted")
forbid (principal == Agent::"other", action == Action::"receive", resource is Memory)
when { context has item && context.item.labels.contains("untrusted") };
"#;
const NO_CARDS_IN: &str = r#"@id("no-cards-in")
forbid (principal, action == Action::"write", resource) when { context.dlp.contains("card") };
"#;
const ASK_FOR_PROFILE: &str = r#"@approval
forbid (principal == Agent::"other", action == Action::"write", resource == Memory::"profile");
"#;
const CARD: &str = "4242424242424242";
pub const NULL: Value = Value::Null;

/// Everything is permitted that `rules` do not forbid.
pub fn start(settings: &str, rules: &[&str]) -> Gateway {
    let mut gateway = prepare(settings, rules);
    gateway.run();
    gateway
}

pub fn prepare(settings: &str, rules: &[&str]) -> Gateway {
    let mut gateway =
        Gateway::prepare(&[PEOPLE, TIERS, settings].concat(), &[PERMIT_ALL, &rules.concat()]);
    gateway.env.push(("SYNC", "sync-token".into()));
    gateway
}

/// One agent in one session. A `path` is `NAMESPACE/KEY`, with any query.
#[derive(Clone, Copy)]
pub struct Agent<'a> {
    gateway: &'a Gateway,
    token: &'a str,
    session: &'a str,
    user: Option<&'a str>,
}

pub fn billing<'a>(gateway: &'a Gateway, session: &'a str) -> Agent<'a> {
    Agent { gateway, token: TOKEN, session, user: None }
}

pub fn other<'a>(gateway: &'a Gateway, session: &'a str) -> Agent<'a> {
    Agent { token: "other-token", ..billing(gateway, session) }
}

pub fn system(gateway: &Gateway) -> Agent<'_> {
    Agent { token: "sync-token", ..billing(gateway, "sync") }
}

impl<'a> Agent<'a> {
    pub fn acting_for(self, user: &'a str) -> Self {
        Self { user: Some(user), ..self }
    }

    /// After it has read a web page.
    pub fn tainted(self) -> Self {
        self.request("GET /web/page").send().expect(200);
        self
    }

    pub fn request(self, line: &str) -> Request {
        let request =
            self.gateway.request_with(self.token, line).header("aegis-session", self.session);
        self.user.iter().fold(request, |request, user| request.header("aegis-user", user))
    }

    pub fn call(self, line: &str) -> Reply {
        self.request(line).send()
    }

    pub fn send(self, line: &str, body: Value) -> Reply {
        self.request(line).json(&body.to_string()).send()
    }

    /// The JSON of a `GET` below `/v1` that must succeed.
    #[track_caller]
    pub fn read(self, route: &str) -> Value {
        self.call(&format!("GET /v1/{route}")).expect(200).json()
    }

    pub fn get(self, path: &str) -> Reply {
        self.call(&format!("GET /v1/memory/{path}"))
    }

    #[track_caller]
    pub fn value(self, path: &str) -> Value {
        self.get(path).expect(200).json()["value"].take()
    }

    pub fn write(self, path: &str, body: Value) -> Reply {
        self.send(&format!("PUT /v1/memory/{path}"), body)
    }

    pub fn put(self, path: &str, value: impl Into<Value>) -> Reply {
        self.write(path, json!({"value": value.into()}))
    }

    pub fn append(self, path: &str, value: impl Into<Value>) -> Reply {
        self.send(&format!("POST /v1/memory/{path}"), json!({"value": value.into()}))
    }

    pub fn upload(self, content_type: &str, body: impl AsRef<[u8]>) -> Reply {
        self.request("POST /v1/memory/files").body(content_type, body).send()
    }

    pub fn delete(self, path: &str) -> Reply {
        self.call(&format!("DELETE /v1/memory/{path}"))
    }

    pub fn transact(self, operations: impl Into<Value>) -> Reply {
        self.send("POST /v1/transaction", json!({"operations": operations.into()}))
    }

    pub fn search(self, query: Value) -> Reply {
        self.send("POST /v1/search/notes", query)
    }

    pub fn pay(self) -> Reply {
        self.send("POST /pay/refunds", json!({"amount": 20, "to": "cus_7"}))
    }

    #[track_caller]
    pub fn labels(self) -> Value {
        self.read("session")["labels"].take()
    }

    /// The keys on all pages of a listing, sorted.
    #[track_caller]
    pub fn keys(self, namespace: &str, query: &str) -> Vec<String> {
        let (mut keys, mut after) = (Vec::new(), String::new());
        loop {
            let query = [query, &after].concat();
            let page = self.read(&format!("memory/{namespace}?{}", query.trim_start_matches('&')));
            let found: Vec<String> = serde_json::from_value(column(&page, "key")).unwrap();
            assert!(found.is_sorted(), "{found:?}");
            keys.extend(found);
            let Some(next) = page["next"].as_str() else { break };
            after = format!("&after={next}");
        }
        keys.sort();
        keys
    }
}

/// One field of each of a reply's `items`.
#[track_caller]
pub fn column(page: &Value, field: &str) -> Value {
    let items = page["items"].as_array().unwrap_or_else(|| panic!("no items in {page}"));
    items.iter().map(|item| item[field].clone()).collect()
}

/// A text field of a reply that must have succeeded.
#[track_caller]
pub fn field(reply: Reply, name: &str) -> String {
    let json = reply.expect(200).json();
    json[name].as_str().unwrap_or_else(|| panic!("no {name} in {json}")).to_owned()
}

/// An operation of a transaction.
pub fn op(op: &str, path: &str, mut fields: Value) -> Value {
    let (namespace, key) = path.split_once('/').unwrap();
    [fields["op"], fields["namespace"], fields["key"]] = [op, namespace, key].map(Value::from);
    fields
}

pub fn put_op(path: &str, value: impl Into<Value>) -> Value {
    op("put", path, json!({"value": value.into()}))
}

/// The files below the gateway's `folder` that hold these bytes.
pub fn files_with(gateway: &Gateway, folder: &str, bytes: &[u8]) -> Vec<std::path::PathBuf> {
    let holds = |file: Vec<u8>| file.windows(bytes.len()).any(|window| window == bytes);
    let mut files = files_below(&gateway.path(folder));
    files.retain(|file| std::fs::read(file).is_ok_and(holds));
    files
}
