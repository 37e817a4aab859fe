//! Files.

use super::*;

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes.as_ref()))
}

#[test]
fn a_blob_larger_than_any_body_is_stored_encrypted_under_its_digest() {
    let mut gateway = start("http = { max_body = \"64KiB\", max_in_flight = \"4MiB\" }", &[]);
    let bytes: Vec<u8> = (0..1_250_001_u32).flat_map(u32::to_le_bytes).collect();
    let written = billing(&gateway, "a").upload("image/png", &bytes);
    assert_eq!(gateway.decision_of(&written)["unscanned"], true);
    let key = field(written, "key");
    assert_eq!(key, sha256(&bytes));
    gateway.crash();

    let (agent, path) = (other(&gateway, "a"), format!("files/{key}"));
    let read = agent.get(&path).expect(200);
    assert!(read.body == bytes);
    assert_eq!(read.header("content-type"), Some("image/png"));
    assert_has(read.header("content-disposition").unwrap(), "attachment");
    let stored = files_below(&gateway.path("data/blobs"));
    assert!(!stored.is_empty() && !format!("{stored:?}").contains(&key[..16]));
    assert!(files_with(&gateway, "data/blobs", &bytes[4000..4016]).is_empty());
    assert_eq!(agent.keys("files", ""), [key]);
    agent.delete(&path).expect(200);
    agent.get(&path).coded(404, "not_found");
}

#[test]
fn a_damaged_blob_is_never_given_as_whole() {
    let gateway = start("", &[]);
    let key = field(billing(&gateway, "a").upload("image/png", vec![0xFF; 300_000]), "key");
    let file = files_below(&gateway.path("data/blobs")).remove(0);
    let mut bytes = std::fs::read(&file).unwrap();
    bytes[200_000] ^= 1;
    std::fs::write(file, bytes).unwrap();
    let read = gateway.request(&format!("GET /v1/memory/files/{key}")).try_send();
    assert!(!read.is_ok_and(|reply| reply.status == 200));
}

#[test]
fn text_is_scanned_both_ways_and_addressed_as_it_is_stored() {
    let rules = r#"
@sanitize("email") forbid (principal, action == Action::"write", resource);
@sanitize forbid (principal == Agent::"other", action == Action::"receive", resource);
forbid (principal, action == Action::"write", resource) when { context.unscanned };"#;
    let gateway = start("", &[rules]);
    let agent = billing(&gateway, "a");
    let key = field(agent.upload("text/plain", format!("ana@example.com has {CARD}")), "key");
    let (path, stored) = (format!("files/{key}"), format!("[REDACTED:email] has {CARD}"));
    assert_eq!((key, agent.get(&path).text()), (sha256(&stored), stored));
    assert_eq!(other(&gateway, "a").get(&path).text(), "[REDACTED:email] has [REDACTED:card]");
    let most = "a ".repeat(1 << 19);
    agent.upload("text/plain", &most).expect(200);
    let files = files_below(&gateway.path("data/blobs"));
    agent.upload("text/plain", most + "a").coded(403, "forbidden");
    agent.upload("text/plain", [0xFF]).coded(403, "forbidden");
    eventually("no refused file is left", || {
        (files_below(&gateway.path("data/blobs")) == files).then_some(())
    });
}

#[test]
fn sixteen_can_be_arriving_at_once() {
    let gateway = start("", &[]);
    let stall = |_| {
        let request = gateway.request("POST /v1/memory/files").header("content-length", "9000000");
        let connection = request.bytes([0xFF; 100]).write().unwrap();
        connection.set_nonblocking(true).map(|()| connection).unwrap()
    };
    let mut stalled: Vec<_> = (0..17).map(stall).collect();
    let refused =
        eventually("one is refused", || stalled.iter().position(|it| it.peek(&mut [0]).is_ok()));
    Reply::head(stalled.swap_remove(refused)).unwrap().expect(503);
    drop(stalled);
    let agent = billing(&gateway, "a");
    eventually("there is room again", || {
        (agent.upload("image/png", [0xFF]).status == 200).then_some(())
    });
    assert_eq!(agent.keys("files", ""), [sha256([0xFF])]);
}
