//! `aegis trace list`.

use std::io::Write;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::Value;

use super::Failure;
use super::admin::{Reach, printable};
use crate::call::Decision;
use crate::clock::Time;
pub(super) use crate::clock::moment;
use crate::trace::{Fault, Stored, Summary};

const FOLLOW_EVERY: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Only this agent's decisions
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only these decisions
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = decisions())]
    decision: Vec<Decision>,
    /// Only decisions on this action, such as pay.refund or write
    #[arg(long, value_name = "NAME")]
    action: Option<String>,
    /// From this time: 2026-01-31, 2026-01-31T09:00:00Z, or an age such as 15m or 7d
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Time>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Time>,
    /// Keep printing records as they are written
    #[arg(long, short)]
    follow: bool,
    /// Print each record as it is stored, one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub reach: Reach,
}

fn decisions() -> impl TypedValueParser<Value = Decision> {
    PossibleValuesParser::new(Decision::ALL.map(Decision::name)).try_map(|name| {
        Decision::ALL
            .into_iter()
            .find(|decision| decision.name().eq_ignore_ascii_case(&name))
            .ok_or("unknown decision")
    })
}

pub(super) fn run(
    arguments: &Arguments,
    stored: &Stored,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let (mut walk, mut shown) = (stored.walk()?, false);
    loop {
        while walk.advance()? {
            walk.records().try_for_each(|record| arguments.print(record.bytes, &mut shown, out))?;
        }
        if !arguments.follow {
            return Ok(());
        }
        out.flush()?;
        std::thread::sleep(FOLLOW_EVERY);
    }
}

pub(super) fn remote(arguments: &Arguments, out: &mut dyn Write) -> Result<(), Failure> {
    let (path, mut rest, mut shown) =
        (format!("/v1/trace/records?follow={}", arguments.follow), Vec::new(), false);
    arguments.reach.connect()?.stream(http::Method::GET, &path, &Value::Null, &mut |piece| {
        rest.extend(piece);
        let whole: Vec<_> =
            rest.drain(..memchr::memrchr(b'\n', &rest).map_or(0, |end| end + 1)).collect();
        let mut lines = whole.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        lines.try_for_each(|line| arguments.print(line, &mut shown, out))?;
        Ok(out.flush()?)
    })
}

impl Arguments {
    /// `shown` is whether the record before was.
    fn print(&self, record: &[u8], shown: &mut bool, out: &mut dyn Write) -> Result<(), Failure> {
        let unreadable =
            |error: serde_json::Error| Fault::Other(format!("a record cannot be read: {error}"));
        let summary: Summary = serde_json::from_slice(record).map_err(unreadable)?;
        // A continuation goes wherever its record goes.
        *shown = if summary.kind == "continuation" { *shown } else { self.selects(&summary) };
        Ok(match (*shown, self.json) {
            (false, _) => Ok(()),
            (true, true) => out.write_all(&[record, b"\n"].concat()),
            (true, false) => {
                writeln!(out, "{}", line(&serde_json::from_slice(record).map_err(unreadable)?))
            }
        }?)
    }

    fn selects(&self, record: &Summary) -> bool {
        let is = |wanted: &Option<String>, found: &Option<String>| {
            wanted.as_deref().is_none_or(|wanted| found.as_deref() == Some(wanted.trim()))
        };
        is(&self.agent, &record.agent_id)
            && is(&self.action, &record.action)
            && (self.decision.is_empty()
                || record.decision.is_some_and(|found| self.decision.contains(&found)))
            && self.since.is_none_or(|since| record.time >= Some(since))
            && self.until.is_none_or(|until| record.time < Some(until))
    }
}

/// A record on one line, for people.
pub(super) fn line(record: &Value) -> String {
    let field = |pointer: &str| match record.pointer(pointer) {
        Some(Value::String(text)) => text.clone(),
        None | Some(Value::Null) => String::new(),
        Some(other) => other.to_string(),
    };
    let fields = |pointers: &[&str]| {
        pointers
            .iter()
            .map(|pointer| field(pointer))
            .filter(|text| !text.is_empty())
            .collect::<Vec<_>>()
            .join("  ")
    };
    let (label, details) = match field("/kind").as_str() {
        "decision" => {
            let mode = if field("/enforced") == "false" { " (shadow)" } else { "" };
            let tool = if field("/action").ends_with(".*") || field("/action") == "protocol" {
                "/tool"
            } else {
                "/none"
            };
            let mut details = fields(&["/agent_id", "/action", tool, "/reason", "/approval_id"]);
            if record.get("shadow").is_some() {
                details += &format!(
                    "  (shadow policies {} would give {})",
                    field("/shadow/policy_ids"),
                    field("/shadow/decision")
                );
            }
            (field("/decision") + mode, details)
        }
        "outcome" => (
            "  outcome".into(),
            format!("of {}: {}", field("/call"), fields(&["/outcome", "/status", "/reason"])),
        ),
        "delivery" => {
            let versions = record.get("versions_read").and_then(Value::as_array);
            let items = super::count(versions.map_or(0, Vec::len), "item", "items");
            ("  delivery".into(), format!("of {}: {items}", field("/call")))
        }
        "operator" => {
            let object = [
                "/agent_id",
                "/session",
                "/tool",
                "/approval_id",
                "/token_id",
                "/item",
                "/label",
                "/upstream",
                "/incident",
                "/snapshot",
                "/by",
                "/comment",
            ];
            let refused =
                record.get("refused").map(|_| format!("  (refused: {})", field("/refused")));
            (
                field("/action"),
                format!(
                    "by {}  {}{}",
                    field("/operator"),
                    fields(&object),
                    refused.unwrap_or_default()
                ),
            )
        }
        "restore" => {
            let versions = record.get("versions_written").and_then(Value::as_array);
            let versions = super::count(versions.map_or(0, Vec::len), "version", "versions");
            ("  restore".into(), format!("of {}: {versions}", field("/part_of")))
        }
        "summary" => (
            field("/decision"),
            format!(
                "{} more times  {}",
                field("/count"),
                fields(&["/agent_id", "/action", "/reason"])
            ),
        ),
        "event" => (
            field("/event"),
            fields(&[
                "/policy_version",
                "/errors",
                "/part_of",
                "/before",
                "/snapshot",
                "/to",
                "/log",
                "/upstream",
                "/tool",
                "/change",
                "/fault",
                "/approval_id",
                "/channel",
                "/status",
            ]),
        ),
        other => (other.into(), fields(&["/continues"])),
    };
    let time: String = field("/time").chars().take(19).collect();
    let line = format!("{:>6}  {time}Z  {label:<16} {details}", field("/seq"));
    printable(&line)
}
