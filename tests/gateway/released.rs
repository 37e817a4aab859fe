//! What a release has promised. `BLESS=1 cargo test released` writes the snapshots anew.

use std::fs::File;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::*;

const SETTINGS: &str = r#"
memory.events.tier = "log"
memory.notes = { tier = "vector", dimensions = 2 }
memory.files.tier = "blob"
handles.retention = "30000d"
sessions.retention = "30000d"
approvals.expire = "30000d"
agents.other.token_env = "OTHER"
upstreams.crm = { url = "TOOL", labels = ["untrusted"] }
upstreams.pay.tools.once = { route = "POST /once", once = { arguments = ["/id"], within = "30000d" } }
limits = [{ id = "refunds", actions = ["pay.refund"], calls = 1, per = "30000d" }]
"#;

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)
}

fn assert_as_released(name: &str, now: &str) {
    if std::env::var_os("BLESS").is_some() {
        std::fs::write(released(name), now).unwrap();
    }
    let then = std::fs::read_to_string(released(name)).unwrap();
    let difference = similar::TextDiff::from_lines(then.as_str(), now).unified_diff().to_string();
    assert!(then == now, "{name} has changed. If nothing breaks, set BLESS=1.\n{difference}");
}

#[test]
fn the_help_is_as_released() {
    fn help(command: &[&str]) -> String {
        let text = run(aegis(Path::new("/")).args(command).arg("--help")).stdout;
        let listed = text.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| line.strip_prefix("  ")?.split(' ').next());
        let below = names.filter(|name| !["", "help"].contains(name));
        let below: String = below.map(|name| help(&[command, &[name]].concat())).collect();
        format!("$ aegis {}\n{text}\n{below}", [command, &["--help"]].concat().join(" "))
    }
    assert_as_released("help.txt", &help(&[]));
}

#[test]
fn both_openapi_files_are_as_released() {
    fn without_prose(value: &mut Value) {
        if let Some(object) = value.as_object_mut() {
            object.retain(|key, it| {
                !(it.is_string() && ["description", "summary"].contains(&&**key))
            });
            object.values_mut().for_each(without_prose);
        }
        value.as_array_mut().into_iter().flatten().for_each(without_prose);
    }
    let members = |value: &Value| value.as_object().unwrap().clone();
    for name in ["openapi", "admin-openapi"] {
        let file = File::open(released(&format!("../../docs/{name}.json"))).unwrap();
        let (mut spec, mut lines) = (serde_json::from_reader(file).unwrap(), String::new());
        without_prose(&mut spec);
        for (outer, all) in members(&spec["paths"]).into_iter().chain(members(&spec["components"]))
        {
            lines.extend(members(&all).iter().map(|(inner, it)| format!("{outer} {inner} {it}\n")));
        }
        assert_as_released(&format!("{name}.txt"), &lines);
    }
}

/// Each release that changes a format adds its own archive, and the older ones stay.
#[test]
fn the_data_folder_of_each_release_opens_whole() {
    let own = released(&format!("data-{}.tar.gz", env!("CARGO_PKG_VERSION")));
    if std::env::var_os("BLESS").is_some() && !own.exists() {
        archive(&own);
    }
    let mut archives = files_below(&released(""));
    archives.retain(|file| file.extension().is_some_and(|it| it == "gz"));
    assert!(!archives.is_empty());
    for file in archives {
        let mut gateway = prepare();
        let mut archive =
            tar::Archive::new(flate2::read::GzDecoder::new(File::open(file).unwrap()));
        archive.unpack(gateway.path("")).unwrap();
        let known: Value = serde_json::from_str(&gateway.read("known.json")).unwrap();
        let known = |name: &str| known[name].as_str().unwrap().to_owned();
        assert_eq!(gateway.output("trace list --json"), known("trace"));
        gateway.run();

        let shows =
            |request: Request, text: &str| assert_has(request.send().expect(200).text(), text);
        shows(gateway.request("GET /v1/memory/profile/k"), "second");
        shows(gateway.request(&format!("GET /v1/refs/{}", known("first"))), "first");
        shows(gateway.request("GET /v1/memory/events/k"), "logged");
        shows(gateway.request("POST /v1/search/notes").json(r#"{"vector": [1, 0]}"#), "near");
        shows(gateway.request(&format!("GET /v1/memory/files/{}", known("blob"))), "attached");
        shows(gateway.request("POST /v1/reveal").json(&known("customer")), "ana@example.com");
        shows(gateway.request("GET /v1/session").header("aegis-session", "monday"), "untrusted");
        shows(gateway.request(&format!("GET /v1/approvals/{}", known("approval"))), "pending");
        gateway.get("profile/erased").expect(404);
        gateway.refund(r#"{"amount": 1}"#).coded(429, "limit_exceeded");
        gateway.request_with("other-token", "GET /web/a").send().coded(403, "suspended");
        let repeat = gateway.request("POST /pay/once").json(r#"{"id": 7}"#).send().expect(200);
        assert_eq!(
            (repeat.header("idempotent-replayed"), gateway.tool.seen().len()),
            (Some("true"), 0)
        );
        assert_has(gateway.output("snapshot list"), "before");
        assert_has(gateway.output("trace find --value second --json"), "profile");
        gateway.put("profile/k", r#"{"value": "third"}"#).expect(200);
        gateway.output("compact");
        gateway.output("trace verify");
    }
}

fn prepare() -> Gateway {
    let settings = format!("{SETTINGS}incidents.find_retention = \"30000d\"");
    let hide = r#"@sanitize forbid (principal, action == Action::"receive", resource == Upstream::"crm");"#;
    Gateway::prepare_with_handles(&settings, &[PERMIT_ALL, ASK, hide])
}

fn archive(file: &Path) {
    let mut gateway = prepare();
    gateway.run();
    let write = |gateway: &Gateway, line: &str, body: &str| {
        gateway.request(line).json(body).send().expect(200).json()
    };
    let first = write(&gateway, "PUT /v1/memory/profile/k", r#"{"value": "first"}"#);
    write(&gateway, "PUT /v1/memory/profile/erased", r#"{"value": "forget me"}"#);
    gateway.output("erase --key erased --apply");
    gateway.output("snapshot create profile before");
    gateway.output("keys rotate signing data hashing handles");
    gateway.stop();
    gateway.run();
    write(&gateway, "PUT /v1/memory/profile/k", r#"{"value": "second"}"#);
    write(&gateway, "POST /v1/memory/events/k", r#"{"value": "logged"}"#);
    write(&gateway, "PUT /v1/memory/notes/k", r#"{"value": "near", "vector": [1, 0]}"#);
    let blob = write(&gateway, "POST /v1/memory/files", r#"{"value": "attached"}"#);
    write(&gateway, "POST /pay/once", r#"{"id": 7}"#);
    let approval = gateway.refund(LARGE).approval();
    gateway.refund(r#"{"amount": 1}"#).expect(200);
    gateway.tool.answers(200, JSON, r#"{"email": "ana@example.com"}"#);
    let customer = gateway.request("GET /crm/a").header("aegis-session", "monday").send().text();
    gateway.output("suspend --agent other");
    gateway.stop();

    let trace = gateway.output("trace list --json");
    let known = json!({ "first": first["ref"], "blob": blob["key"], "approval": approval, "customer": customer, "trace": trace });
    gateway.write("known.json", known.to_string());
    let packed = flate2::write::GzEncoder::new(File::create(file).unwrap(), Default::default());
    let mut archive = tar::Builder::new(packed);
    archive.mode(tar::HeaderMode::Deterministic);
    std::fs::remove_dir_all(gateway.path("data/index")).unwrap();
    std::fs::remove_file(gateway.path("data/reserve")).unwrap();
    archive.append_dir_all("data", gateway.path("data")).unwrap();
    archive.append_path_with_name(gateway.path("known.json"), "known.json").unwrap();
    archive.into_inner().unwrap().finish().unwrap();
}
