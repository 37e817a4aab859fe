//! Size, nesting, time and memory.

use std::io::{Read, Write};

use crate::harness::*;

#[test]
fn the_default_limits_are_8_mib_and_64_levels() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let post = || gateway.request("POST /web/a");
    let (most, over) = (vec![0xFF; 8 << 20], vec![0xFF; (8 << 20) + 1]);
    post().body("image/png", &most).send().expect(200);
    post().body("image/png", &over).send().refused(413, "8388608 bytes");
    post().chunked("image/png", &over).send().refused(413, "8388608 bytes");
    post()
        .header("content-encoding", "gzip")
        .body("image/png", gzip(&over))
        .send()
        .refused(413, "8388608 bytes");
    // The answer comes before any of the body.
    post().header("content-length", "99999999999").send().refused(413, "8388608 bytes");

    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    post().json(&nested(64)).send().expect(200);
    post().json(&nested(65)).send().refused(400, "deeper than 64");
    post().body("text/plain", nested(100_000)).send().refused(400, "deeper than 64");
    assert_eq!(gateway.tool.seen().len(), 2);
}

#[test]
fn both_limits_are_settings() {
    let gateway =
        Gateway::start("http = { max_body = \"1KiB\", max_json_depth = 2 }", &[PERMIT_ALL]);
    gateway.refund(&format!(r#"{{"a":"{}"}}"#, "x".repeat(1024))).refused(413, "1024 bytes");
    gateway.refund(r#"{"a":[[1]]}"#).refused(400, "deeper than 2");
    gateway.put("k", r#"{"value":[[1]]}"#).refused(400, "deeper than 2");
}

#[test]
fn a_client_that_stalls_is_timed_out() {
    let gateway = Gateway::start("http.client_timeout = \"300ms\"", &[PERMIT_ALL]);
    let reply = gateway
        .request("POST /web/a")
        .header("content-length", "10")
        .bytes("{")
        .send()
        .refused(408, "did not arrive");
    assert_eq!(gateway.decision_of(&reply)["code"], "client_timeout");
    for sent in ["", "GET /web/a HTTP/1.1\r\nhos"] {
        let mut connection = std::net::TcpStream::connect(&gateway.address).unwrap();
        connection.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
        connection.write_all(sent.as_bytes()).unwrap();
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    }
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn a_client_that_does_not_read_is_dropped() {
    let gateway = Gateway::start("http.client_timeout = \"300ms\"", &[PERMIT_ALL]);
    gateway.tool.answers(200, &[("content-type", "image/png")], vec![0xFF; 64 << 20]);
    let reply = gateway.request("GET /web/a").open();
    assert_eq!(gateway.outcome_of(&reply)["outcome"], "interrupted");
    eventually("its memory is free", || {
        (gateway.metric("aegis_in_flight_bytes") == 0.0).then_some(())
    });
}

#[test]
fn bytes_in_flight_are_capped() {
    let gateway = Gateway::start("http = { max_body = 1000, max_in_flight = 2000 }", &[PERMIT_ALL]);
    let post = || gateway.request("POST /web/a");
    let stalled = [(); 2]
        .map(|()| post().header("content-length", "1000").bytes([b'x'; 900]).write().unwrap());
    eventually("both are held", || {
        (gateway.metric("aegis_in_flight_bytes") == 1800.0).then_some(())
    });
    let reply =
        post().body("text/plain", [b'x'; 900]).send().refused(503, "as many bytes as it may");
    assert_eq!(reply.header("retry-after"), Some("1"));
    drop(stalled);
    eventually("there is room again", || {
        (post().body("text/plain", [b'x'; 900]).send().status == 200).then_some(())
    });
}

#[test]
fn an_upstream_that_hangs_gets_half_the_places_unless_in_shadow_mode() {
    for (mode, sent) in [("enforce", 2), ("shadow", 3)] {
        let gateway =
            Gateway::start(&format!("mode = '{mode}'\nhttp.max_connections = 4"), &[PERMIT_ALL]);
        let hanging = gateway.tool.hangs();
        let _waiting = [(); 2].map(|()| gateway.request("GET /web/a").write().unwrap());
        gateway.called(2);
        let third = gateway.request("GET /web/a").start();
        if mode == "enforce" {
            third().coded(503, "overloaded");
        }
        gateway.called(sent);
        gateway.put("profile/k", r#"{"value": 1}"#).expect(200);
        drop(hanging);
    }
}

#[test]
fn connections_beyond_the_limit_wait() {
    let gateway = Gateway::start("http.max_connections = 2", &[PERMIT_ALL]);
    let held = [(); 2].map(|()| gateway.request("GET /web/a").send().expect(200));
    let waiting = gateway.request("GET /web/b").write().unwrap();
    gateway.outcome_of(&held[1]);
    assert_eq!(gateway.tool.seen().len(), 2);
    drop(held);
    Reply::head(waiting).unwrap().expect(200);
}
