//! Who wrote an item, who may replace it, and who is given it.

use super::*;

#[test]
fn nothing_in_a_request_can_raise_provenance() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("k", r#"{"value":1,"author":"human"}"#).refused(400, "nothing else");
    let request = gateway
        .request("PUT /v1/memory/profile/k")
        .header("aegis-author", "human")
        .header("aegis-agent", "root");
    let request =
        request.header("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    let written = request
        .json(r#"{"value":{"provenance":{"author":"system","writer":"root"}}}"#)
        .send()
        .expect(200);
    let record = gateway.decision_of(&written);
    let expected = json!({
        "writer": "billing", "author": "model", "session": record["session"], "labels": [], "written_at": record["time"],
        "record": written.header("aegis-record"), "policy_version": record["policy_version"],
        "parent_span": "b7ad6b7169203331", "content_hash": record["content_hash"],
    });
    assert_eq!(gateway.get("k").json()["provenance"], expected);
}

#[test]
fn an_item_passes_receive_on_its_way_back() {
    let rules = r#"
forbid (principal == Agent::"intern", action == Action::"read", resource);
@sanitize forbid (principal, action == Action::"receive", resource) when { context has item && context.item.writer == Agent::"billing" };"#;
    let mut gateway = Gateway::prepare(
        "agents.intern.token_file = \"intern\"",
        &[PERMIT_ALL, NO_CARDS_BACK, rules],
    );
    gateway.write("intern", "intern-token");
    gateway.run();
    gateway.put("mail", r#"{"value":"ana@example.com"}"#).expect(200);
    gateway.put("card", r#"{"value":"4242424242424242"}"#).expect(200);
    assert_eq!(gateway.get("mail").json()["value"], "[REDACTED:email]");
    gateway.get("card").refused(403, "no-cards");
    let deleted = gateway
        .anonymous("DELETE /v1/memory/profile/mail")
        .header("x-api-key", "intern-token")
        .send()
        .expect(200);
    assert_eq!(deleted.json().get("value"), None);
}

#[test]
fn a_model_cannot_undo_the_source_of_record_without_override() {
    let rule = r#"permit (principal == Agent::"other", action == Action::"override", resource == Memory::"profile")
when { context.item.author == "system" && context.labels.isEmpty() };"#;
    let gateway = start("", &[rule]);
    let model = billing(&gateway, "a");
    model.put("profile/k", "guess").expect(200);
    let written = system(&gateway).put("profile/k", "fact").expect(200);
    assert_eq!(written.json()["provenance"]["author"], "system");
    for reply in [
        model.put("profile/k", "guess"),
        model.delete("profile/k"),
        model.call("POST /v1/invalidate/profile/k"),
        model.call(&format!("DELETE /v1/refs/{}", field(written, "ref"))),
        model.transact([put_op("profile/j", 1), put_op("profile/k", "guess")]),
        other(&gateway, "a").tainted().put("profile/k", "guess"),
    ] {
        reply.coded(403, "protected");
    }
    assert_eq!(column(&model.read("memory/profile"), "value"), json!(["fact"]));
    let overridden = other(&gateway, "b").put("profile/k", "edit").expect(200).json();
    assert_eq!(overridden["provenance"]["author"], "model");

    system(&gateway).append("events/k", "fact").expect(200);
    model.append("events/k", "remark").expect(200);
    model.delete("events/k").coded(403, "protected");
}

#[test]
fn a_write_that_a_person_approved_is_a_humans() {
    let gateway = start("memory.profile.quarantine = true", &[ASK_FOR_PROFILE]);
    let writer = other(&gateway, "a").tainted();
    writer.put("profile/k", "checked").approval();
    gateway.output("approvals approve --all");
    writer.put("profile/k", "checked").expect(200);
    let provenance = gateway.get("k").expect(200).json()["provenance"].take();
    assert_eq!(
        json!([provenance["author"], provenance["labels"]]),
        json!(["human", ["untrusted"]])
    );
    billing(&gateway, "b").put("profile/k", "guess").coded(403, "protected");
}

#[test]
fn a_denied_item_is_left_out_of_every_list_and_gives_no_label() {
    let view =
        r#"views.brief = { tokens = 99, items = [{ key = "notes/bad" }, { key = "notes/good" }] }"#;
    let gateway = start(view, &[NOTHING_UNTRUSTED_FOR_OTHER]);
    let (clean, tainted) = (billing(&gateway, "a"), billing(&gateway, "b").tainted());
    let [_, bad] = [(clean, "good", 1), (tainted, "bad", 0)].map(|(writer, value, y)| {
        writer.put("profile/k", value).expect(200);
        writer.append("events/k", value).expect(200);
        field(
            writer.write(&format!("notes/{value}"), json!({"value": value, "vector": [1, y, 0]})),
            "ref",
        )
    });
    let reader = other(&gateway, "a");
    for route in [
        "memory/notes",
        "memory/events/k",
        "memory/events/k?tokens=2",
        "history/profile/k",
        "views/brief",
    ] {
        assert_eq!(column(&reader.read(route), "value"), json!(["good"]), "{route}");
    }
    let nearest = reader.search(json!({"vector": [1, 0, 0], "k": 1})).json();
    assert_eq!(column(&nearest, "value"), json!(["good"]));
    assert_eq!(reader.read("views/brief")["omitted"], json!(["notes/bad"]));
    reader.get("notes/bad").refused(403, "nothing-untrusted");
    reader.call(&format!("GET /v1/refs/{bad}")).expect(403);
    reader.get(&format!("files/{}", field(tainted.upload("image/png", [0xFF]), "key"))).expect(403);
    assert_eq!(reader.delete("notes/bad").expect(200).json().get("value"), None);
    assert_eq!(reader.labels(), json!([]));
}

#[test]
fn each_item_of_a_list_is_sanitized_or_withheld_on_its_own() {
    let gateway = start("", &[SANITIZE_REPLIES, NO_CARDS_BACK]);
    let agent = billing(&gateway, "a");
    for (key, value) in [("a", "ana@example.com"), ("b", CARD), ("c", "plain")] {
        agent.put(&format!("profile/{key}"), value).expect(200);
    }
    assert_eq!(
        column(&agent.read("memory/profile"), "value"),
        json!(["[REDACTED:email]", "plain"])
    );
}

#[test]
fn every_way_to_read_needs_a_permit_to_read() {
    let rule = r#"forbid (principal == Agent::"other", action == Action::"read", resource);"#;
    let gateway = start("views.brief = { tokens = 9, items = [{ key = \"profile/k\" }] }", &[rule]);
    let reference = format!("refs/{}", field(billing(&gateway, "a").put("profile/k", 1), "ref"));
    for route in
        ["memory/profile", "memory/events/k", "history/profile/k", "views/brief", &reference]
    {
        other(&gateway, "a").call(&format!("GET /v1/{route}")).coded(403, "forbidden");
    }
    other(&gateway, "a").search(json!({"vector": [1, 0, 0]})).coded(403, "forbidden");
}

#[test]
fn what_a_list_returned_is_on_disk_before_the_reply() {
    let mut gateway = start("", &[NOTHING_UNTRUSTED_FOR_OTHER]);
    let written = billing(&gateway, "a").put("profile/good", 1).expect(200);
    billing(&gateway, "b").tainted().put("profile/bad", 1).expect(200);
    let listed = other(&gateway, "a").get("profile").expect(200);
    gateway.kill();
    let delivery = gateway.record_with(json!({"kind": "delivery", "call": listed.seq()}));
    let key = gateway.decision_of(&written)["memory_key"].take();
    assert_eq!(
        delivery["versions_read"],
        json!([{"memory_key": key, "version": 1, "record": written.header("aegis-record")}])
    );
}

#[test]
fn an_owned_item_is_there_only_for_whoever_wrote_it() {
    for owner in ["agent", "user", "session"] {
        let gateway = start(&format!("memory.notes.owner = \"{owner}\""), &[]);
        let writer = billing(&gateway, "a").acting_for("ana");
        let (same, stranger) = match owner {
            "agent" => (billing(&gateway, "b"), other(&gateway, "a")),
            "user" => (system(&gateway).acting_for("ana"), writer.acting_for("bo")),
            _ => (writer, billing(&gateway, "b").acting_for("ana")),
        };
        let note = |value| json!({"value": value, "vector": [1, 0, 0]});
        let written = writer.write("notes/k", note("mine")).expect(200);
        assert!(written.json()["provenance"]["owner"].is_string());
        let reference = field(written, "ref");
        for method in ["GET", "DELETE"] {
            stranger.call(&format!("{method} /v1/memory/notes/k")).coded(404, "not_found");
            stranger.call(&format!("{method} /v1/refs/{reference}")).coded(404, "not_found");
        }
        assert_eq!(stranger.write("notes/k", note("theirs")).expect(200).json()["version"], 1);
        for (reader, value) in [(same, "mine"), (stranger, "theirs")] {
            let found = reader.search(json!({"vector": [1, 0, 0]})).json();
            for page in [reader.read("memory/notes"), reader.read("history/notes/k"), found] {
                assert_eq!(column(&page, "value"), json!([value]), "{owner}");
            }
        }
        let nameless = billing(&gateway, "a").get("notes/k");
        assert_eq!(nameless.status, if owner == "user" { 403 } else { 200 });
    }
}

#[test]
fn a_rule_sees_an_items_owner_and_age() {
    let rule = r#"forbid (principal, action == Action::"receive", resource is Memory)
when { context has item && context.item has owner && context.item.written_at < context.now };"#;
    let gateway = start("memory.diary.owner = \"agent\"", &[rule]);
    let agent = billing(&gateway, "a");
    agent.transact([put_op("profile/k", 1), put_op("diary/k", 1)]).expect(200);
    eventually("the owned one is refused", || (agent.get("diary/k").status == 403).then_some(()));
    agent.get("profile/k").expect(200);
}
