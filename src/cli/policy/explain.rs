//! `aegis policy explain`.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::json;

use super::Folder;
use super::document::list;
use crate::call::Decision;
use crate::cli::admin::{self, printable};
use crate::cli::incident::Output;
use crate::cli::{Failure, usage};
use crate::policy::Outcome;
use crate::rollout::Explanation;

#[derive(clap::Args)]
#[command(mut_arg("policies", |it| it.conflicts_with_all(["server", "record"])))]
pub(in crate::cli) struct Arguments {
    /// A record: SEQ or ORIGIN:SEQ
    #[arg(value_name = "SEQ", required_unless_present = "action", conflicts_with = "Call")]
    record: Option<String>,
    #[command(flatten)]
    call: Call,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args, Serialize)]
struct Call {
    /// Instead, a call of this action, such as pay.refund or write
    #[arg(long, value_name = "NAME")]
    action: Option<String>,
    /// Who makes it, if the config has several agents
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// For an action that is no tool, its namespace or upstream
    #[arg(long, value_name = "NAME")]
    resource: Option<String>,
    /// On an open upstream, the tool's name or "POST /path"
    #[arg(long, value_name = "NAME")]
    tool: Option<String>,
    /// Its arguments or its value, as JSON; @FILE reads them from a file
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    #[serde(rename = "json")]
    input: Option<String>,
    /// Its session's labels
    #[arg(long, value_name = "LABEL", value_delimiter = ',')]
    labels: Vec<String>,
    /// The agents that delegated it
    #[arg(long, value_name = "AGENT", value_delimiter = ',')]
    chain: Vec<String>,
    /// Its end user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// When it is made, such as 2026-01-31T09:00:00Z
    #[arg(long, value_name = "TIME")]
    now: Option<String>,
}

pub(super) fn run(
    Arguments { record, call, folder, output }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let mut typed = json!(call);
    if let Some((file, json)) =
        call.input.as_ref().and_then(|it| it.strip_prefix('@')).zip(typed.get_mut("json"))
    {
        *json = crate::source::read_text(file.as_ref())
            .map_err(|error| usage(format!("cannot read {file}: {error}")))?
            .into();
    }
    let ask = |body| admin::parse(&output.reach.connect()?.post("/v1/policy/explain", &body)?);
    let explanation: Explanation = match (record, &output.reach.server) {
        (Some(record), _) => ask(json!({ "record": record }))?,
        (None, Some(_)) => ask(json!({ "call": typed }))?,
        (None, None) => {
            let (typed, offline) =
                (serde_json::from_value(typed).map_err(usage)?, folder.load(&output.reach.config)?);
            Explanation::of_typed(&typed, offline.bench()).map_err(Failure::Usage)?
        }
    };
    match output.json {
        true => {
            Ok(writeln!(out, "{}", serde_json::to_string(&explanation).map_err(io::Error::from)?)?)
        }
        false => Ok(write(&explanation, out)?),
    }
}

fn write(it: &Explanation, out: &mut dyn Write) -> io::Result<()> {
    let mut line = |text: String| writeln!(out, "{}", printable(&text));
    let tool = it
        .tool
        .as_ref()
        .filter(|_| it.action.ends_with('*'))
        .map(|tool| format!(" ({tool})"))
        .unwrap_or_default();
    line(format!(
        "{}: {}{tool} on {}",
        it.agent_id.as_deref().unwrap_or("an unknown caller"),
        it.action,
        it.resource
    ))?;
    line(format!(
        "{}{}: {}",
        it.decision.name(),
        if it.enforced { "" } else { ", in shadow mode" },
        it.reason
    ))?;
    line(String::new())?;
    let or_none = |text: String| if text.is_empty() { "none".into() } else { text };
    let result = |result: &Option<bool>| result.map_or("does not fit".into(), |it| it.to_string());
    let would = |decision: Decision, by: &[crate::call::Name]| {
        format!("{} ({})", decision.name(), or_none(list(by)))
    };
    let facts = [
        ("Findings", or_none(list(&it.findings))),
        ("Replaced", list(&it.sanitized)),
        ("Labels", or_none(list(&it.labels))),
        ("Chain", list(&it.chain)),
        ("Checks", list(it.checks.iter().map(|(name, it)| format!("{name}: {}", result(it))))),
        ("On trial", list(it.shadow.iter().map(|it| would(it.decision, &it.policy_ids)))),
        ("Candidate", list(it.candidate.iter().map(|it| would(it.decision, &it.policy_ids)))),
        ("Version", it.policy_version.to_string()),
    ];
    facts
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .try_for_each(|(name, text)| line(format!("{name:11}{text}")))?;
    let (others, matched): (Vec<_>, _) =
        it.rules.iter().partition(|rule| rule.result == Outcome::NotMatched);
    for rule in matched {
        let does = match (&rule.error, &*rule.effect) {
            (Some(error), _) => &format!("cannot be applied, since {error}"),
            (_, "permit") => "permits it",
            (_, "approval") => "asks for an approval",
            (_, "sanitize") => "sanitizes it",
            _ => "denies it",
        };
        line(String::new())?;
        line(format!(
            "{} {does}{} ({})",
            rule.id,
            if rule.shadow { ", on trial" } else { "" },
            rule.place
        ))?;
        rule.text.lines().try_for_each(|text| line(format!("    {text}")))?;
    }
    let others = (!others.is_empty()).then(|| {
        format!(
            "These apply to such calls, and did not match: {}",
            list(others.iter().map(|it| &it.id))
        )
    });
    others
        .iter()
        .chain(&it.notes)
        .try_for_each(|text| line(String::new()).and_then(|()| line(text.clone())))
}
