//! Promises 4 and 7 for memory, overload, and a long run against a model.

use std::collections::BTreeMap;

use super::*;

fn lose_the_index(gateway: &mut Gateway) {
    gateway.kill();
    std::fs::remove_dir_all(gateway.path("data/index")).unwrap();
    gateway.run();
}

#[test]
fn every_durable_tier_gives_the_same_answers_without_its_index() {
    let mut gateway = start("memory.profile.quarantine = true\nmemory.events.max_entries = 4", &[]);
    let (agent, tainted) = (billing(&gateway, "a"), billing(&gateway, "b").tainted());
    let mut routes = ["profile", "profile?prefix=a/", "notes", "files", "events/0", "events/1"]
        .map(|path| format!("memory/{path}"))
        .to_vec();
    for n in 0..12 {
        let (writer, key) = (if n % 5 == 4 { tainted } else { agent }, n % 4);
        let written = [
            writer.put(&format!("profile/a/{key}"), n),
            writer.write(&format!("notes/{key}"), json!({"value": n, "vector": [1, n, 0]})),
            writer.append(&format!("events/{}", n % 2), n),
            writer.upload("image/png", [0xFF, n]),
        ];
        routes.extend(written.map(|reply| format!("refs/{}", field(reply, "ref"))));
        routes.push(format!("history/profile/a/{key}"));
    }
    let [confirmed, revoked] = [26, 62].map(|n| routes[n].trim_start_matches("refs/"));
    gateway.output(&format!("memory confirm {confirmed}"));
    gateway.output(&format!("memory clear-label {confirmed} untrusted"));
    agent.call(&format!("DELETE /v1/refs/{revoked}")).expect(200);
    agent.call("POST /v1/invalidate/profile/a/2").expect(200);
    agent.delete("notes/0").expect(200);
    agent.delete("events/1").expect(200);
    let answers = |gateway: &Gateway| {
        let reader = other(gateway, "a");
        let replies = routes.iter().map(|route| reader.call(&format!("GET /v1/{route}")));
        let answer = |reply: Reply| {
            if reply.status == 200 { reply.text() } else { reply.json()["code"].to_string() }
        };
        let waiting = gateway.output("memory quarantine --json");
        replies
            .chain([reader.search(json!({"vector": [1, 0, 0]}))])
            .map(answer)
            .chain([waiting])
            .collect::<Vec<_>>()
    };
    let before = answers(&gateway);
    lose_the_index(&mut gateway);
    answers(&gateway).iter().zip(before).for_each(|(after, before)| assert_eq!(*after, before));
}

#[test]
fn no_key_or_content_is_in_the_data_folder_the_logs_or_a_refusal() {
    const MARKER: &str = "quokkazebra";
    let settings = r#"log.level = "debug"
memory.profile.owner = "user"
memory.orders = { schema = { additionalProperties = { type = "string" } }, states = { start = ["draft"], next = {} } }
views.brief = { tokens = 99, items = [{ key = "profile/{a}/{a}" }] }"#;
    let mut gateway = start(settings, &[]);
    let agent = billing(&gateway, MARKER).acting_for(MARKER).tainted();
    let mut emitted = String::new();
    for (line, body, status) in [
        ("PUT memory/profile/@/@", r#"{"value": {"@": "@"}}"#, 200),
        ("PUT memory/pad/@", r#"{"value": {"@": "@"}}"#, 200),
        ("PUT memory/notes/@", r#"{"value": {"@": "@"}, "vector": [1, 0, 0]}"#, 200),
        ("POST memory/events/@", r#"{"value": "@"}"#, 200),
        ("POST memory/files", "@", 200),
        (
            "POST transaction",
            r#"{"operations": [{"op": "put", "namespace": "profile", "key": "@", "value": "@"}]}"#,
            200,
        ),
        ("POST search/notes", r#"{"vector": [1, 0, 0], "filter": {"@": "@"}}"#, 200),
        ("POST session/inbound", r#"{"labels": [], "message": "@"}"#, 200),
        ("POST session/checkpoint", "", 200),
        ("GET memory/profile?prefix=@/", "", 200),
        ("GET views/brief?a=@", "", 200),
        ("POST invalidate/profile/@", "", 200),
        ("PUT memory/orders/@", r#"{"value": {"state": "@"}}"#, 409),
        ("PUT memory/orders/@", r#"{"value": {"state": "draft", "@": ["@"]}}"#, 400),
        (
            "POST transaction",
            r#"{"operations": [{"op": "@", "namespace": "profile", "@": 1}]}"#,
            400,
        ),
        ("POST search/notes", r#"{"vector": ["@"], "k": "@"}"#, 400),
        ("POST session/inbound", r#"{"labels": ["@"]}"#, 400),
        ("POST session/hydrate", r#"{"checkpoint": "@"}"#, 404),
        ("GET memory/profile?@=@", "", 400),
        ("GET views/@", "", 404),
        ("GET refs/@/@/@", "", 400),
    ] {
        let request = agent.request(&line.replace(' ', " /v1/").replace('@', MARKER));
        let reply = request.body("", body.replace('@', MARKER)).send();
        assert_eq!(reply.status, status, "{line}: {}", reply.text());
        emitted.extend((status != 200).then(|| reply.text()));
    }
    emitted += &gateway.probe("/metrics").text();
    gateway.stop();
    emitted += &format!("{}{:?}", gateway.logs(), files_below(&gateway.path("data")));
    let digest = hex::encode(ring::digest::digest(&ring::digest::SHA256, MARKER.as_bytes()));
    for needle in [MARKER, &digest[..16]] {
        assert_eq!(emitted.lines().find(|line| line.contains(needle)), None);
        assert_eq!(files_with(&gateway, "data", needle.as_bytes()).first(), None);
    }
}

#[test]
fn overload_is_refused_and_exactly_what_was_acknowledged_is_kept() {
    let settings = r#"http = { max_body = 2000, max_in_flight = 4000 }
limits = [{ id = "writes", actions = ["write"], calls = 50, per = "1h" }]"#;
    let mut gateway = start(settings, &[]);
    let body = json!({"value": "x ".repeat(500)}).to_string();
    let replies =
        at_once(200, |n| gateway.request(&format!("PUT /v1/memory/profile/{n:03}")).json(&body));
    let (kept, refused): (Vec<_>, Vec<_>) =
        replies.iter().enumerate().partition(|(_, it)| it.status == 200);
    assert!((1..=50).contains(&kept.len()));
    for (_, reply) in refused {
        assert!(
            [429, 503].contains(&reply.status) && reply.header("retry-after").is_some(),
            "{}",
            reply.text()
        );
    }
    gateway.crash();
    let kept: Vec<_> = kept.iter().map(|(n, _)| format!("{n:03}")).collect();
    assert_eq!(billing(&gateway, "a").keys("profile", ""), kept);
}

/// Each key's versions in order: a value, or the code of a read after it ended.
type Model = BTreeMap<String, Vec<Result<usize, &'static str>>>;

#[test]
fn a_random_run_agrees_with_a_model() {
    let mut gateway = start("", &[]);
    let (mut model, mut seed) = (Model::new(), 0x5EED_u64);
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (seed >> 33) as usize % below
    };
    for step in 0..150 {
        let (mut next, mut operations, mut holds) = (model.clone(), Vec::new(), true);
        let first = random(6);
        for key in (first..=first + random(3)).map(|n| format!("{}/{n}", n % 2)) {
            let versions = next.entry(key.clone()).or_default();
            let live = if matches!(versions.last(), Some(Ok(_))) { versions.len() } else { 0 };
            let if_match = if random(8) == 0 { random(versions.len() + 2) } else { live };
            let (name, fields, version) = match random(6) {
                0 if live > 0 => ("delete", json!({"if_match": if_match}), Some(Err("not_found"))),
                1 if live > 0 => {
                    ("invalidate", json!({"if_match": if_match}), Some(Err("invalidated")))
                }
                2 => ("check", json!({"if_match": if_match}), None),
                _ => ("put", json!({"if_match": if_match, "value": step}), Some(Ok(step))),
            };
            operations.push(op(name, &format!("profile/{key}"), fields));
            versions.extend(version);
            holds &= if_match == live;
        }
        billing(&gateway, "a").transact(operations).expect(if holds { 200 } else { 412 });
        if holds {
            model = next;
        }
        match random(50) {
            0 => gateway.crash(),
            1 => lose_the_index(&mut gateway),
            2..6 => {}
            _ => continue,
        }
        assert_agrees(billing(&gateway, "a"), &model);
    }
    assert_agrees(billing(&gateway, "a"), &model);
}

fn assert_agrees(agent: Agent, model: &Model) {
    let mut live = Vec::new();
    for (key, versions) in model {
        let (Some(newest), path) = (versions.last(), format!("profile/{key}")) else { continue };
        match newest {
            Ok(value) => {
                let item = agent.read(&format!("memory/{path}"));
                assert_eq!([&item["value"], &item["version"]], [*value, versions.len()], "{key}");
                live.push(key.clone());
            }
            Err(code) => drop(agent.get(&path).coded(404, code)),
        }
        let history = column(&agent.read(&format!("history/{path}?limit=1000")), "value");
        assert_eq!(history, versions.iter().rev().map(|it| it.ok()).collect::<Value>(), "{key}");
    }
    assert_eq!(agent.keys("profile", "limit=3"), live);
}
