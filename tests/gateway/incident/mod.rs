//! Finding, scoping, containing, undoing and erasing, and the data folder's upkeep.

mod backup;
mod contain;
mod crashes;
mod erase;
mod find;
mod keys;
mod model;
mod replay;
mod report;
mod retention;
mod rollback;
mod scope;
mod snapshots;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::{aead, hkdf};

use crate::harness::*;
use crate::memory::*;

const CAPTURE: &str = "incidents.capture = true\n";
const MAIL: &str = r#"
upstreams.mail = { url = "TOOL", tools.send = { route = "POST /send", cost = 0.5, reply_ids = "/id", input = { "to?" = "string" } } }
"#;
const ANA: &str = "ana@example.com";

fn begin(settings: &str, rules: &[&str]) -> Gateway {
    start(&[MAIL, settings].concat(), rules)
}

/// With handles in place of redactions.
fn begin_with_handles(settings: &str, rules: &[&str]) -> Gateway {
    let settings = [PEOPLE, TIERS, MAIL, settings].concat();
    let mut gateway = Gateway::prepare_with_handles(&settings, &[PERMIT_ALL, &rules.concat()]);
    gateway.env.push(("SYNC", "sync-token".into()));
    gateway.run();
    gateway
}

fn mail(agent: Agent<'_>, to: impl Into<Value>) -> Reply {
    agent.send("POST /mail/send", json!({"to": to.into(), "text": "hello"}))
}

/// The `seq` of a write that succeeds.
#[track_caller]
fn save(agent: Agent<'_>, path: &str, value: impl Into<Value>) -> usize {
    agent.put(path, value).expect(200).seq()
}

/// What a clean session finds, or null.
fn current(gateway: &Gateway, path: &str) -> Value {
    let reply = billing(gateway, &format!("look-{}", rand::random::<u64>())).get(path);
    if reply.status == 404 { NULL } else { reply.expect(200).json()["value"].take() }
}

fn entries(gateway: &Gateway, path: &str) -> Value {
    column(
        &other(gateway, &format!("look-{}", rand::random::<u64>())).read(&format!("memory/{path}")),
        "value",
    )
}

/// The JSON of a command that succeeds.
#[track_caller]
fn ask(gateway: &Gateway, arguments: impl AsRef<str>) -> Value {
    gateway.listing(arguments.as_ref()).remove(0)
}

/// The `seq` of each write and call in a scope, after its first.
fn steps(gateway: &Gateway, arguments: impl std::fmt::Display) -> Vec<usize> {
    let scope = ask(gateway, format!("incident scope {arguments}"));
    let all = scope["steps"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|step| step["seq"] != scope["root"]["seq"]);
    all.map(|step| step["seq"].as_u64().unwrap() as usize).collect()
}

fn roll_back(gateway: &Gateway, record: impl std::fmt::Display) -> Value {
    ask(gateway, format!("incident rollback {record} --apply"))
}

/// Those that are not zero.
fn totals(plan: &Value) -> Value {
    plan["totals"]
        .as_object()
        .unwrap()
        .clone()
        .into_iter()
        .filter(|(_, count)| *count != 0)
        .collect()
}

/// The errors of a command that is called wrongly.
#[track_caller]
fn misuse(gateway: &Gateway, arguments: &str) -> String {
    let output = gateway.cli(arguments);
    assert_eq!(output.code, 2, "aegis {arguments}: {}{}", output.stdout, output.stderr);
    output.stderr
}

/// All that someone with the keys can read in a data folder: each file as it is, each line of the
/// journal whether or not it is current, each chunk of a blob, and the base64 in those.
fn everything_in(gateway: &Gateway, folder: &str) -> String {
    let cipher = |name: &str, salt: &str| {
        let secret = gateway.read(&format!("{folder}/keys/{name}.key"));
        let secret = BASE64_STANDARD.decode(secret.trim().rsplit(' ').next().unwrap()).unwrap();
        let extracted =
            hkdf::Salt::new(hkdf::HKDF_SHA256, &hex::decode(salt).unwrap()).extract(&secret);
        aead::LessSafeKey::new(
            extracted.expand(&[b"aegis journal"], &aead::AES_256_GCM).unwrap().into(),
        )
    };
    let open = |key: &aead::LessSafeKey, context: &[u8], mut sealed: Vec<u8>| {
        let (text, nonce) = sealed.split_last_chunk_mut().unwrap();
        let nonce = aead::Nonce::assume_unique_for_key(*nonce);
        key.open_in_place(nonce, aead::Aad::from(context), text).unwrap().to_vec()
    };
    let mut all = Vec::new();
    for file in files_below(&gateway.path(folder)).into_iter().filter(|it| !it.ends_with("reserve"))
    {
        let bytes = std::fs::read(&file).unwrap();
        let lines: Vec<_> = bytes.split_inclusive(|byte| *byte == b'\n').collect();
        let words =
            |line: usize| Vec::from_iter(str::from_utf8(lines[line]).unwrap().split_whitespace());
        if bytes.starts_with(b"aegis-journal") {
            let (key, mut offset) = (cipher(words(1)[1], words(1)[2]), 0_u64);
            let segment: u64 = file.file_stem().unwrap().to_str().unwrap().parse().unwrap();
            for (number, line) in lines.iter().enumerate() {
                if number > 1 && line.ends_with(b"\n") && words(number).len() == 2 {
                    let context = [segment.to_be_bytes(), (offset + 9).to_be_bytes()].concat();
                    all.extend(open(
                        &key,
                        &context,
                        BASE64_STANDARD.decode(words(number)[1]).unwrap(),
                    ));
                }
                offset += line.len() as u64;
            }
        } else if bytes.starts_with(b"aegis-blob") {
            let key = cipher(words(0)[2], words(0)[3]);
            for (number, chunk) in (0_u64..).zip(bytes[lines[0].len()..].chunks((256 << 10) + 28)) {
                all.extend(open(&key, &number.to_be_bytes(), chunk.to_vec()));
            }
        } else {
            all.extend(bytes.into_iter().filter(|byte| *byte != 0));
        }
    }
    let text = String::from_utf8_lossy(&all).into_owned();
    let decoded = text.split('"').filter_map(|piece| BASE64_STANDARD.decode(piece).ok()).flatten();
    [&*text, &String::from_utf8_lossy(&decoded.collect::<Vec<_>>())].concat().to_lowercase()
}
