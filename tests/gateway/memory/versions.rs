//! Versions, conditions, history and references.

use super::*;

#[test]
fn versions_count_up_through_writes_and_deletes() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let delete = || gateway.request("DELETE /v1/memory/profile/a%2Fb").send();
    gateway.get("a/b").refused(404, "no such item");
    delete().expect(404);
    let value = r#"{"n": 9007199254740993, "f": 1.10}"#;
    assert_eq!(gateway.put("a/b", r#"{"value":null}"#).expect(200).json()["version"], 1);
    let written = gateway.put("a%2Fb", &format!(r#"{{"value": {value}}}"#)).expect(200);
    let read = gateway.get("a/b").expect(200);
    assert_has(read.text(), value);
    assert_eq!(read.json()["version"], 2);

    let (write, read) = (gateway.decision_of(&written), gateway.decision_of(&read));
    assert_eq!(
        write["versions_written"],
        json!([{"memory_key": write["memory_key"], "version": 2}])
    );
    assert_eq!(
        read["versions_read"],
        json!([{"memory_key": write["memory_key"], "version": 2, "record": written.header("aegis-record")}])
    );
    assert_has(delete().expect(200).text(), value);
    gateway.get("a/b").expect(404);
    assert_eq!(gateway.put("a/b", r#"{"value":1}"#).json()["version"], 4);
}

#[test]
fn concurrent_writes_to_one_key_each_get_their_own_version() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let write = |n: usize| {
        gateway
            .request("PUT /v1/memory/profile/k")
            .json(&json!({"value": n}).to_string())
            .write()
            .unwrap()
    };
    let version = |connection| {
        let mut reply = Reply::head(connection).unwrap().expect(200);
        reply.finish().unwrap();
        reply.json()["version"].as_u64().unwrap()
    };
    let versions: Vec<_> =
        (0..30).map(write).collect::<Vec<_>>().into_iter().map(version).collect();
    assert_eq!(
        versions.iter().copied().collect::<std::collections::BTreeSet<_>>(),
        (1..=30).collect()
    );
    assert_eq!(
        gateway.get("k").json()["value"],
        versions.iter().position(|version| *version == 30).unwrap()
    );
}

#[test]
fn a_change_is_made_only_if_its_condition_holds() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    for path in ["profile/k", "pad/k"] {
        let send = |method: &str, header, tag: &str| {
            let request = agent.request(&format!("{method} /v1/memory/{path}")).header(header, tag);
            if method == "PUT" { request.json(r#"{"value": 1}"#) } else { request }.send()
        };
        let tag = |reply: Reply| {
            let tag = format!("\"{}\"", reply.json()["version"]);
            assert_eq!(reply.expect(200).header("etag"), Some(&*tag));
            tag
        };
        send("PUT", "if-match", "*").expect(412);
        let first = tag(send("PUT", "if-none-match", "*"));
        send("PUT", "if-none-match", "*").expect(412);
        let second = tag(send("PUT", "if-match", &first));
        send("PUT", "if-match", &first).expect(412);
        send("DELETE", "if-match", &first).expect(412);
        send("PUT", "if-match", "three").expect(400);
        assert_eq!(tag(send("GET", "if-none-match", &first)), second);
        assert!(send("GET", "if-none-match", &second).expect(304).body.is_empty());
        let third = tag(send("PUT", "if-match", "*"));
        send("DELETE", "if-match", &third).expect(200);
        send("PUT", "if-match", &third).expect(412);
        send("PUT", "if-none-match", "*").expect(200);
    }
}

#[test]
fn exactly_1_of_20_racing_conditional_writes_wins() {
    let gateway = start("", &[]);
    for path in ["profile/k", "pad/k"] {
        let put = || billing(&gateway, "a").request(&format!("PUT /v1/memory/{path}"));
        let replies = at_once(20, |_| put().header("if-none-match", "*").json(r#"{"value": 1}"#));
        assert_eq!((count(&replies, 200), count(&replies, 412)), (1, 19));
    }
}

#[test]
fn history_is_newest_first_and_shows_where_an_item_ended() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    agent.put("profile/k", "one").expect(200);
    agent.delete("profile/k").expect(200);
    agent.put("profile/k", "three").expect(200);
    agent.put("profile/k", "four").expect(200);
    let newer = agent.read("history/profile/k?limit=2");
    let older = agent.read(&format!("history/profile/k?before={}", newer["next"]));
    assert_eq!(column(&newer, "value"), json!(["four", "three"]));
    assert_eq!((column(&older, "version"), &older["next"]), (json!([2, 1]), &NULL));
    let [ended, first] = [0, 1].map(|n| &older["items"][n]);
    assert!(ended.get("ended").is_some() && ended.get("value").is_none(), "{ended}");
    assert_eq!((&first["value"], first.get("ended")), (&json!("one"), None));
    assert_eq!(agent.value("profile/k?version=3"), "three");
    agent.get("profile/k?version=2").expect(404);
    agent.get("profile/k?version=5").expect(404);
}

#[test]
fn a_revoked_version_is_returned_by_no_route_and_no_older_one_takes_its_place() {
    let mut gateway = start("views.brief = { tokens = 99, items = [{ key = \"notes/k\" }] }", &[]);
    let agent = billing(&gateway, "a");
    let [old, new] = ["old", "withdrawn"].map(|value| {
        field(agent.write("notes/k", json!({"value": value, "vector": [1, 0, 0]})), "ref")
    });
    let entry = field(agent.append("events/k", "withdrawn"), "ref");
    let blob = agent.upload("text/plain", "withdrawn").expect(200).json();
    let revoked = [&new, &entry, blob["ref"].as_str().unwrap()];
    assert_has(agent.search(json!({"vector": [1, 0, 0]})).text(), "withdrawn");
    for reference in revoked {
        assert_eq!(agent.read(&format!("refs/{reference}"))["ref"], reference);
        agent.call(&format!("DELETE /v1/refs/{reference}")).expect(200);
    }
    for _ in 0..2 {
        let agent = billing(&gateway, "a");
        for reference in revoked {
            agent.call(&format!("GET /v1/refs/{reference}")).coded(404, "revoked");
        }
        for path in
            ["notes/k", "notes/k?version=2", &format!("files/{}", blob["key"].as_str().unwrap())]
        {
            agent.get(path).coded(404, "revoked");
        }
        for route in ["memory/notes", "memory/files", "memory/events/k", "views/brief"] {
            assert_eq!(agent.read(route)["items"], json!([]), "{route}");
        }
        assert_eq!(agent.search(json!({"vector": [1, 0, 0]})).json()["items"], json!([]));
        assert!(!agent.read("history/notes/k").to_string().contains("withdrawn"));
        assert_eq!(agent.read(&format!("refs/{old}"))["value"], "old");
        gateway.crash();
    }
}

#[test]
fn a_reference_names_one_version_in_one_namespace() {
    let gateway = start("memory.open = {}", &[]);
    let agent = billing(&gateway, "a");
    let [first, _] = [1, 2].map(|n| field(agent.put("profile/k", n), "ref"));
    let scratch = field(agent.put("pad/k", 3), "ref");
    assert_eq!(
        [&first, &scratch].map(|it| agent.read(&format!("refs/{it}"))["value"].take()),
        [1, 3]
    );
    agent.call(&format!("GET /v1/refs/{}", first.replace("profile", "open"))).expect(404);
    billing(&gateway, "b").call(&format!("GET /v1/refs/{scratch}")).expect(404);
    agent.call(&format!("DELETE /v1/refs/{first}")).expect(200);
    assert_eq!(agent.value("profile/k"), 2);
}

#[test]
fn a_reference_to_an_expired_version_says_so() {
    let gateway = start("memory.profile.retention = \"50ms\"", &[]);
    let agent = billing(&gateway, "a");
    let line = format!("GET /v1/refs/{}", field(agent.put("profile/k", 1), "ref"));
    let gone = || Some(agent.call(&line)).filter(|reply| reply.status != 200);
    eventually("it has expired", gone).coded(404, "expired");
}

#[test]
fn revoking_does_not_give_the_key() {
    let gateway = start("", &[]);
    let reference = field(billing(&gateway, "a").tainted().put("profile/wire-money", 1), "ref");
    let revoked = other(&gateway, "a").call(&format!("DELETE /v1/refs/{reference}")).expect(200);
    assert!(!revoked.text().contains("wire-money"));
}
