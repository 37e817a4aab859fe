//! Trace records as OTLP log records. The trace is their queue, so a collector that is away for a
//! while misses none.

use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, ArrayValue};
use opentelemetry_proto::tonic::logs::v1::{LogRecord, SeverityNumber};
use serde::Deserialize;
use smol_str::SmolStr;

use super::{attribute, nanos};
use crate::call::Decision;
use crate::clock::Time;
use crate::segment::Folder;
use crate::trace::{Fault, Stored, Walk};

/// Of the records of one request, beyond its last batch.
const MAX_BYTES: usize = 1 << 20;

pub(super) struct Cursor {
    pub folder: Folder,
    /// The `seq` of the next record.
    pub next: u64,
    pub walk: Option<Walk>,
}

#[derive(Deserialize)]
struct Fields {
    kind: SmolStr,
    time: Time,
    event: Option<String>,
    operator: Option<String>,
    agent_id: Option<String>,
    action: Option<String>,
    resource: Option<String>,
    tool: Option<String>,
    decision: Option<Decision>,
    enforced: Option<bool>,
    code: Option<String>,
    policy_version: Option<String>,
    trace_id: Option<String>,
    #[serde(default)]
    policy_ids: Vec<String>,
    #[serde(default)]
    dlp: Vec<String>,
    #[serde(default)]
    labels: Vec<String>,
}

impl Cursor {
    /// About `most` of the records before `size`. After a fault it goes on with the next segment.
    pub fn read(
        &mut self,
        size: u64,
        most: usize,
        id: impl Fn(u64) -> String,
    ) -> Result<Vec<LogRecord>, Fault> {
        let (mut records, mut bytes) = (Vec::new(), 0);
        let mut read = || {
            let mut walk = match self.walk.take() {
                Some(walk) => walk,
                None => Stored::open(self.folder.clone())?.walk_to(self.next)?,
            };
            while self.next < size && records.len() < most && bytes < MAX_BYTES && walk.advance()? {
                for record in walk.records().filter(|it| it.seq >= self.next) {
                    bytes += record.bytes.len();
                    records.extend(convert(record.bytes, || id(record.seq)));
                }
                self.next = self.next.max(walk.checkpoint().size);
            }
            self.walk = Some(walk);
            Ok(())
        };
        match read() {
            Err(fault) if records.is_empty() => {
                let stored = Stored::open(self.folder.clone())?;
                self.next = stored
                    .segments()
                    .iter()
                    .copied()
                    .find(|it| *it > self.next)
                    .unwrap_or(self.next);
                Err(fault)
            }
            _ => Ok(records),
        }
    }
}

fn convert(line: &[u8], id: impl FnOnce() -> String) -> Option<LogRecord> {
    let is_kind = |kind: &str| {
        line.get(..64).is_some_and(|start| memchr::memmem::find(start, kind.as_bytes()).is_some())
    };
    ["decision", "summary", "operator", "event"].into_iter().find(|kind| is_kind(kind))?;
    let (text, fields): (_, Fields) =
        (str::from_utf8(line).ok()?, serde_json::from_slice(line).ok()?);
    let texts = [
        ("record", Some(id())),
        ("event", fields.event),
        ("operator", fields.operator),
        ("agent_id", fields.agent_id),
        ("action", fields.action),
        ("resource", fields.resource),
        ("tool", fields.tool),
        ("decision", fields.decision.map(|it| it.name().into())),
        ("code", fields.code),
        ("policy_version", fields.policy_version),
    ];
    let lists = [("policy_ids", fields.policy_ids), ("dlp", fields.dlp), ("labels", fields.labels)];
    let lists = lists.into_iter().filter(|(_, all)| !all.is_empty()).map(|(name, all)| {
        let values =
            all.into_iter().map(|it| AnyValue { value: Some(Any::StringValue(it)) }).collect();
        (name, Any::ArrayValue(ArrayValue { values }))
    });
    let all = texts
        .into_iter()
        .filter_map(|(name, text)| Some((name, Any::StringValue(text?))))
        .chain(lists);
    let all = all.chain(fields.enforced.map(|it| ("enforced", Any::BoolValue(it))));
    let (severity, name) = match fields.decision >= Some(Decision::ApprovalNeeded) {
        true => (SeverityNumber::Warn, "WARN"),
        false => (SeverityNumber::Info, "INFO"),
    };
    Some(LogRecord {
        time_unix_nano: nanos(fields.time),
        observed_time_unix_nano: nanos(Time::now()),
        severity_number: severity.into(),
        severity_text: name.into(),
        event_name: format!("aegis.{}", fields.kind),
        body: Some(AnyValue { value: Some(Any::StringValue(text.into())) }),
        attributes: all.map(|(name, value)| attribute(format!("aegis.{name}"), value)).collect(),
        trace_id: fields.trace_id.and_then(|id| hex::decode(id).ok()).unwrap_or_default(),
        ..LogRecord::default()
    })
}
