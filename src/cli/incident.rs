//! `aegis incident`.

use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::json;

use super::admin::{self, Reach, Row};
use super::{Failure, count, plan, replay};
use crate::clock::moment_as_given;
use crate::segment::write_durably;
use crate::source::Problem;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// From a bad call, list what its session had seen, the likeliest cause first
    Origin {
        /// The call's record: SEQ or ORIGIN:SEQ
        #[arg(value_name = "SEQ")]
        record: String,
        /// How many to list
        #[arg(long, default_value = "20")]
        limit: usize,
        #[command(flatten)]
        output: Output,
    },
    /// Show all that may have followed from a write or a reply
    Scope {
        #[command(flatten)]
        bounds: Bounds,
        /// Also write whom its calls reached to this CSV file; it needs an admin, and is recorded
        #[arg(long, value_name = "FILE")]
        recipients: Option<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Hide the items in scope from reads, and suspend the sessions
    Contain(Change),
    /// Take a containment back; without SEQ, list them
    Release {
        /// The record that the incident starts at
        #[arg(value_name = "SEQ")]
        record: Option<String>,
        /// Only resume the sessions, so that no agent can read the poison in an item's history
        #[arg(long, requires = "record")]
        keep_hidden: bool,
        #[command(flatten)]
        applying: Applying,
        #[command(flatten)]
        output: Output,
    },
    /// Return each item in scope to its last clean version; given a rollback's own record, undo that
    Rollback(Change),
    /// Decide recorded calls again, or after a restore apply the writes since
    Replay(replay::Arguments),
    /// Write the report as HTML and as JSON
    Report {
        #[command(flatten)]
        bounds: Bounds,
        /// The HTML file; the JSON goes beside it. Left out, incident-SEQ.html
        #[arg(long, short, value_name = "FILE")]
        out: Option<PathBuf>,
        /// Also send it to the config's webhook and Slack channel
        #[arg(long)]
        send: bool,
        #[command(flatten)]
        output: Output,
    },
}

#[derive(clap::Args, Serialize)]
pub(super) struct Bounds {
    /// The write or the call that it starts at: SEQ or ORIGIN:SEQ, or one version's reference
    #[arg(value_name = "SEQ")]
    record: String,
    /// Count no read before this time: 2026-01-31T09:00:00Z, or an age such as 15m
    #[arg(long, value_name = "TIME", value_parser = moment_as_given)]
    since: Option<String>,
    /// Count nothing from this time on
    #[arg(long, value_name = "TIME", value_parser = moment_as_given)]
    until: Option<String>,
    /// Take these records for harmless
    #[arg(long, value_name = "SEQ", value_delimiter = ',', value_parser = seq)]
    exclude: Vec<u64>,
}

#[derive(clap::Args, Serialize)]
pub(super) struct Applying {
    /// Do it; without this it is only shown
    #[arg(long)]
    pub apply: bool,
    /// For the record
    #[arg(long, short = 'm', value_name = "TEXT")]
    pub comment: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct Output {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub reach: Reach,
}

#[derive(clap::Args, Serialize)]
pub(super) struct Change {
    #[command(flatten)]
    #[serde(flatten)]
    bounds: Bounds,
    #[command(flatten)]
    #[serde(flatten)]
    applying: Applying,
    #[command(flatten)]
    #[serde(skip)]
    output: Output,
}

fn seq(text: &str) -> Result<u64, &'static str> {
    crate::trace::number_in(text.trim()).ok_or("a record is named by SEQ or ORIGIN:SEQ")
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::Origin { record, limit, output } => {
            let origin = output
                .reach
                .connect()?
                .post("/v1/incident/origin", &json!({ "record": record, "limit": limit }))?;
            output.show(&origin, out, suspects)
        }
        Command::Scope { bounds, recipients, output } => {
            let admin = output.reach.connect()?;
            let scope = admin.post("/v1/incident/scope", &with(bounds, "all", output.json))?;
            output.show(&scope, out, |scope, out| Ok(write!(out, "{}", scope.lines("tree"))?))?;
            let Some(file) = recipients else { return Ok(()) };
            let exported = Row::of(&admin.post("/v1/incident/recipients", bounds)?)?;
            let csv = exported.string("csv");
            save(file, &csv)?;
            let (rows, missing) =
                (count(csv.lines().count() - 1, "row", "rows"), exported.text("not_captured"));
            let missing = if missing == "0" {
                String::new()
            } else {
                format!(
                    "; {missing} of them have no recipient, and stand for calls that are not captured, or only in part"
                )
            };
            Ok(writeln!(std::io::stderr(), "wrote {rows} to {}{missing}", file.display())?)
        }
        Command::Contain(change) => {
            let contained = change.output.reach.connect()?.post("/v1/incident/contain", change)?;
            change.output.show(&contained, out, |it, out| contain(it, change.applying.apply, out))
        }
        Command::Release { record: None, output, .. } => {
            let cells = |row: &Row| ["incident", "writes", "sessions"].map(|name| row.text(name));
            admin::print(
                &output.reach.connect()?.get("/v1/incident/contained")?,
                output.json,
                (["INCIDENT", "WRITES", "SESSIONS"], "Nothing is contained."),
                cells,
                out,
            )
        }
        Command::Release { record, keep_hidden, applying, output } => {
            let body = with(&with(applying, "record", record), "keep_hidden", keep_hidden);
            output.show(
                &output.reach.connect()?.post("/v1/incident/release", &body)?,
                out,
                |it, out| {
                    let sessions = it.counted("sessions", "session");
                    let (is, would) = match keep_hidden {
                        true => ("What it wrote stays hidden", "keep what it wrote hidden"),
                        false => ("Its items can be read again", "show its items again"),
                    };
                    Ok(match applying.apply {
                        true => writeln!(out, "{is}, and {sessions} resumed. Their labels stay."),
                        false => writeln!(
                            out,
                            "This would {would}, and resume {sessions}.\n{}",
                            plan::PREVIEW
                        ),
                    }?)
                },
            )
        }
        Command::Rollback(change) => plan::show(
            &change.output.reach.connect()?.job("/v1/incident/rollback", change)?,
            &change.output,
            out,
        ),
        Command::Replay(arguments) => replay::run(arguments, out),
        Command::Report { bounds, out: file, send, output } => {
            report(bounds, file.as_deref(), *send, output, out)
        }
    }
}

impl Output {
    /// Prints a reply as it is, or by `tell`.
    pub fn show(
        &self,
        reply: &[u8],
        out: &mut dyn Write,
        tell: impl FnOnce(&Row, &mut dyn Write) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        if self.json {
            Ok(out.write_all(reply).and_then(|()| writeln!(out))?)
        } else {
            tell(&Row::of(reply)?, out)
        }
    }
}

/// The fields of `arguments`, and one more.
pub(super) fn with(
    arguments: &impl Serialize,
    name: &str,
    value: impl Serialize,
) -> serde_json::Value {
    let mut body = json!(arguments);
    body.as_object_mut().map(|body| body.insert(name.into(), json!(value)));
    body
}

fn suspects(origin: &Row, out: &mut dyn Write) -> Result<(), Failure> {
    let cells = |row: &Row| {
        [
            row.text("scope"),
            row.time("seen"),
            row.text("sort"),
            row.text("labels"),
            row.text("agent_id"),
            row.text("what"),
        ]
    };
    let (all, headings) =
        (origin.raw("suspects").as_bytes(), ["RECORD", "SEEN", "SORT", "LABELS", "FROM", "WHAT"]);
    admin::print(
        all,
        false,
        (headings, "Its session had seen nothing through the gateway."),
        cells,
        out,
    )?;
    let listed = admin::rows(all)?;
    if origin.text("total") != listed.len().to_string() {
        writeln!(
            out,
            "These are the first {} of {}; --limit shows more.",
            listed.len(),
            origin.text("total")
        )?;
    }
    write!(out, "{}", origin.lines("caveats"))?;
    Ok(listed.first().map_or(Ok(()), |first| {
        writeln!(out, "Next: aegis incident scope {}", first.text("scope"))
    })?)
}

fn contain(contained: &Row, is_applied: bool, out: &mut dyn Write) -> Result<(), Failure> {
    let (items, sessions) =
        (contained.counted("items", "item"), contained.counted("sessions", "session"));
    match is_applied {
        true => writeln!(
            out,
            "Hid what it wrote to {items}, and suspended {sessions}. `aegis incident release {} --apply` takes that back.",
            contained.text("incident")
        ),
        false => writeln!(out, "This would hide what it wrote to {items}, and suspend {sessions}."),
    }?;
    if contained.raw("standing") != "[]" {
        writeln!(
            out,
            "That stops every call that names no session by: {}.",
            contained.text("standing")
        )?;
    }
    Ok(write!(
        out,
        "{}{}",
        contained.lines("caveats"),
        if is_applied { String::new() } else { format!("{}\n", plan::PREVIEW) }
    )?)
}

fn report(
    bounds: &Bounds,
    file: Option<&Path>,
    send: bool,
    output: &Output,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let report = Row::of(
        &output.reach.connect()?.post("/v1/incident/report", &with(bounds, "send", send))?,
    )?;
    let json = report.string("json");
    let seq = serde_json::from_str::<serde_json::Value>(&json)
        .unwrap_or_default()
        .pointer("/report/root/seq")
        .map(ToString::to_string);
    let mut page = file.map_or_else(
        || format!("incident-{}.html", seq.unwrap_or_default()).into(),
        Path::to_owned,
    );
    if page.extension().is_some_and(|it| it.eq_ignore_ascii_case("json")) {
        page.set_extension("html");
    }
    // With --json and no --out, nothing is written.
    if file.is_some() || !output.json {
        let beside = page.with_extension("json");
        if std::fs::read(&beside).is_ok_and(|it| !it.starts_with(br#"{"format":"aegis-report"#)) {
            let why = format!(
                "{} is no report, and would be replaced; name another file",
                beside.display()
            );
            return Err(super::usage(why));
        }
        save(&page, &report.string("html"))
            .and_then(|()| save(&page.with_extension("json"), &json))?;
    }
    match output.json {
        true => write!(out, "{json}"),
        false => writeln!(
            out,
            "{}Wrote {} and {}.",
            report.lines("lines"),
            page.display(),
            page.with_extension("json").display()
        ),
    }?;
    let (failed, sent): (Vec<_>, Vec<_>) = admin::rows(report.raw("sent").as_bytes())?
        .into_iter()
        .partition(|it| it.raw("error") != "null");
    sent.iter()
        .filter(|_| !output.json)
        .try_for_each(|it| writeln!(out, "Sent it to {}.", it.text("channel")))?;
    let problems: Vec<_> = failed
        .iter()
        .map(|it| {
            Problem::error(format!(
                "cannot send it to {}: {}",
                it.text("channel"),
                it.text("error")
            ))
        })
        .collect();
    if problems.is_empty() { Ok(()) } else { Err(Failure::Problems(problems)) }
}

/// Only its owner can read it.
fn save(file: &Path, text: &str) -> Result<(), Failure> {
    Ok(write_durably(file, text.as_bytes())
        .map_err(|error| Problem::error(format!("cannot write {}: {error}", file.display())))?)
}
