//! `aegis approvals`.

use std::collections::BTreeMap;
use std::io::Write;

use http::Method;
use serde::Serialize;
use serde_json::{Value, json};

use super::admin::{self, Reach, Row, printable};
use super::{Failure, listing, usage};
use crate::approval::visible;
use crate::call::ApprovalId;
use crate::clock::Time;
use crate::source::Problem;

/// Of the arguments in a table.
const SHOWN: usize = 80;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print the approvals that wait for a person, oldest first
    List {
        #[command(flatten)]
        filter: Filter,
        /// Also those that were decided or have expired
        #[arg(long)]
        all: bool,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        reach: Reach,
    },
    /// Print one approval, with all of its sanitized arguments
    Show {
        id: ApprovalId,
        /// Also show the end user, the values behind handles and what is hidden, on the record
        #[arg(long)]
        reveal: bool,
        /// Print JSON; what --reveal shows is a second line
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        reach: Reach,
    },
    /// Approve calls by their ids, or all that match a filter
    Approve(Decision),
    /// Deny calls by their ids, even if approved and not yet sent, or all that are pending and match a filter
    Deny(Decision),
}

#[derive(clap::Args, Serialize)]
pub(super) struct Filter {
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only of this action, such as pay.refund or pay.*
    #[arg(long, value_name = "NAME")]
    action: Option<String>,
    /// Only those that this policy asked for
    #[arg(long, value_name = "ID")]
    policy: Option<String>,
    /// Only those for this group of approvers
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Only those asked for before this time, such as 2026-01-31T09:00:00Z or 5m
    #[arg(long, value_name = "TIME", value_parser = listing::moment)]
    until: Option<Time>,
}

#[derive(clap::Args, Serialize)]
pub(super) struct Decision {
    #[arg(value_name = "ID")]
    ids: Option<Vec<ApprovalId>>,
    #[command(flatten)]
    #[serde(flatten)]
    filter: Filter,
    /// Every pending one that is yours to decide
    #[arg(long)]
    all: bool,
    /// For the record; the agent is told that of a denial
    #[arg(long, short = 'm', value_name = "TEXT")]
    comment: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    reach: Reach,
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::List { filter, all, json, reach } => {
            let listing = reach
                .connect()?
                .get(&format!("/v1/approvals?all={all}&{}", admin::query(&json!(filter))))?;
            let headings =
                ["ID", "STATUS", "ASKED", "AGENT", "ACTION", "LABELS", "REASON", "ARGUMENTS"];
            let cells = |row: &Row| {
                let (text, arguments) = (|name| row.text(name), arguments(row));
                let more = if arguments.chars().count() > SHOWN { "…" } else { "" };
                let arguments = format!("{arguments:.SHOWN$}{more}");
                [
                    text("id"),
                    text("status") + if row.raw("repeats") == "null" { "" } else { " (REPEAT)" },
                    row.time("created"),
                    text("agent_id")
                        + if text("chain").is_empty() { "" } else { " for " }
                        + &text("chain"),
                    text("action"),
                    text("labels"),
                    text("reason"),
                    arguments,
                ]
            };
            let is_filtered = !admin::query(&json!(filter)).is_empty();
            let empty =
                if is_filtered { "No approvals match." } else { "No approvals are waiting." };
            admin::print(&listing, *json, (headings, empty), cells, out)
        }
        Command::Show { id, reveal, json, reach } => show(*id, *reveal, *json, reach, out),
        Command::Approve(decision) => decide("approve", decision, out),
        Command::Deny(decision) => decide("deny", decision, out),
    }
}

fn show(
    id: ApprovalId,
    reveal: bool,
    json: bool,
    reach: &Reach,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let (admin, path) = (reach.connect()?, format!("/v1/approvals/{id}"));
    let approval = admin.get(&path)?;
    let values = reveal
        .then(|| admin.call(Method::POST, &format!("{path}/reveal"), &Value::Null))
        .transpose()?;
    if json {
        return Ok([approval]
            .iter()
            .chain(&values)
            .try_for_each(|line| out.write_all(&[line, &b"\n"[..]].concat()))?);
    }
    let row = Row::of(&approval)?;
    let names = "id status agent_id action resource reason policy_ids groups awaiting session user labels chain cost hidden repeats created expires record used_by";
    let mut lines: Vec<_> =
        names.split(' ').map(|name| (name.to_owned(), row.text(name))).collect();
    for vote in admin::rows(row.raw("votes").as_bytes())? {
        let said = [vote.text("operator"), vote.text("comment")].join("  ");
        lines.push((
            if vote.raw("approved") == "true" { "approved by" } else { "denied by" }.into(),
            said,
        ));
    }
    lines.extend(
        (row.raw("unscanned") == "true")
            .then(|| ("unscanned".into(), "some of the content is not shown".into())),
    );
    lines.push(("arguments".into(), arguments(&row)));
    if let Some(revealed) = values.as_deref().map(Row::of).transpose()? {
        let handles: BTreeMap<String, Value> =
            serde_json::from_str(revealed.raw("handles")).unwrap_or_default();
        let opened = |(handle, value): (&String, &Value)| {
            format!("{} is {}", printable(handle), visible(&value.to_string()))
        };
        lines.extend(handles.iter().map(|pair| ("handle".into(), opened(pair))));
        lines.extend(
            [("as sent", "arguments"), ("end user", "user")]
                .map(|(heading, name)| (heading.into(), revealed.text(name))),
        );
    }
    Ok(lines
        .iter()
        .filter(|(_, text)| !text.is_empty())
        .try_for_each(|(name, text)| writeln!(out, "{name:12}{}", text.trim_end()))?)
}

fn decide(verb: &str, decision: &Decision, out: &mut dyn Write) -> Result<(), Failure> {
    if decision.ids.is_none() && !decision.all && admin::query(&json!(decision.filter)).is_empty() {
        return Err(usage(
            "name the approvals by their ids, by a filter such as --agent, or with --all",
        ));
    }
    let results = decision.reach.connect()?.call(
        Method::POST,
        &format!("/v1/approvals/{verb}"),
        &json!(decision),
    )?;
    let (results, mut problems) = (admin::rows(&results)?, Vec::new());
    for row in &results {
        match [row.text("id"), row.text("error"), row.text("status")] {
            [id, error, _] if !error.is_empty() => {
                problems.push(Problem::error(format!("{id}: {error}")))
            }
            [id, _, status] if status == "pending" => {
                writeln!(out, "{id} is approved by you, and awaits {}", row.text("awaiting"))?
            }
            [id, _, status] => writeln!(out, "{id} is {status}")?,
        }
    }
    problems.extend(
        results
            .is_empty()
            .then(|| Problem::error("no pending approval that is yours to decide matches")),
    );
    if problems.is_empty() { Ok(()) } else { Err(Failure::Problems(problems)) }
}

fn arguments(row: &Row) -> String {
    row.text("arguments") + &row.text("excerpt")
}
