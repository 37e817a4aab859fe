//! Event streams, paths and routes.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a panic is a finding"
)]

use std::sync::LazyLock;

use bytes::Bytes;
use http::Method;

use super::Routes;
use super::body::Budget;
use super::path::Path;
use super::relay::frames::{Framer, Framing, event_data, event_fields, write_event};
use crate::config::{Config, Route};
use crate::source::Source;

const TOOLS: &str = r#"
[upstreams.a]
url = "http://127.0.0.1:9"
tools.root.route = "GET /"
tools.list.route = "GET /orders"
tools.slash.route = "GET /orders/"
tools.one.route = "GET /orders/{id}"
tools.mine.route = "GET /orders/mine"
tools.file.route = "GET /orders/é{id}.json"
tools.line.route = "GET /orders/{id}/lines/{n}:undo"
"#;

static ROUTES: LazyLock<Routes> = LazyLock::new(|| {
    let config = Config::parse(&Source::new("aegis.toml", TOOLS.into()), ".".as_ref()).unwrap();
    Routes::new(config.upstreams["a"].tools.iter().map(|(name, tool)| (name.clone(), tool)))
});

/// However a stream is cut, we see the data that a client would. The first byte is a chunk's size.
pub fn events(input: &[u8]) {
    let Some((size, stream)) = input.split_first() else { return };
    let mut framer = Framer::new(Framing::Events, 1 << 20, Budget::new(1 << 20).lease());
    let mut events = Vec::new();
    for chunk in stream.chunks(usize::from(*size) + 1) {
        framer.push(chunk);
        events.extend(std::iter::from_fn(|| framer.pop().unwrap()));
    }
    let ours = Vec::from_iter(events.iter().map(event_data).filter(|data| !data.is_empty()));
    // We also read a field after a BOM that does not start the stream, to be on the safe side.
    if !stream.contains(&0xEF) {
        assert_eq!(ours, as_a_client_reads(stream));
    }
    for event in &events {
        assert_eq!(write_event(event, &event_data(event), event_fields(event)), event);
        let other = write_event(event, b"a\n\n b", event_fields(event));
        assert!(other == event || event_data(&other) == "a\n\n b");
    }
    events.push(framer.finish());
    assert_eq!(events.concat(), stream);
}

/// By the HTML standard.
fn as_a_client_reads(stream: &[u8]) -> Vec<Bytes> {
    let text = String::from_iter(stream.iter().map(|byte| char::from(*byte)));
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let (mut events, mut data) = (Vec::new(), Vec::new());
    for line in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        match line.split_once(':').unwrap_or((line, "")) {
            ("data", value) => data.push(value.strip_prefix(' ').unwrap_or(value)),
            _ if line.is_empty() => events.push(std::mem::take(&mut data).join("\n")),
            _ => {}
        }
    }
    let events = events.iter().filter(|data| !data.is_empty());
    events.map(|data| data.chars().map(|c| c as u8).collect()).collect()
}

/// The path that is sent leads to the tool that was judged, with the same parameters.
pub fn routes(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let _ = Route::try_from(format!("GET {text}")).map(|route| route.to_string());
    let mut prefixed = Path::normalise(text);
    let _ =
        (prefixed.take_session(), prefixed.take_first(), prefixed.as_sent(), prefixed.template());

    let read = |text: &str| {
        let path = Some(Path::normalise(text)).filter(|it| it.check(true).is_ok())?;
        assert_eq!(Path::normalise(&path.normal()).segments, path.segments);
        let matched = ROUTES.find(&Method::GET, &path).ok()??;
        let values =
            Vec::from_iter(matched.parameters(&path).ok()?.iter().map(|it| it.raw().clone()));
        Some((matched.name, values, matched.path(&path, std::iter::empty())))
    };
    if let Some(judged) = read(text) {
        assert_eq!(read(&judged.2), Some(judged));
    }
}
