//! `aegis policy backtest`.

use std::io::{self, Write};
use std::path::PathBuf;

use serde_json::json;

use super::Past;
use super::document::{Document, Style, list};
use crate::cli::admin::{self, Reach};
use crate::cli::incident::with;
use crate::cli::{Failure, usage};
use crate::config::Bundle;
use crate::incident::{Replayed, counted, grouped};
use crate::policy::Written;
use crate::source::Problem;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// The folder of the candidate policies
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The config that goes with them, if its tools, checks or groups differ from the gateway's
    #[arg(long, value_name = "FILE")]
    with_config: Option<PathBuf>,
    #[command(flatten)]
    past: Past,
    /// When to exit with 1
    #[arg(long, value_enum, value_name = "WHAT", default_value = "undecided")]
    fail_on: FailOn,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    reach: Reach,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum FailOn {
    /// A decision changes, some could not be made again, or there are none
    Undecided,
    /// A decision changes
    Changed,
    /// A call that went through would be denied or held
    Blocked,
    /// Only if it cannot be run
    Never,
}

pub(super) fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<(), Failure> {
    let Arguments { folder, with_config, past, fail_on, style, reach } = arguments;
    if !folder.is_dir() {
        return Err(usage(format!("{} is not a folder", folder.display())));
    }
    let (written, config) =
        (Written::in_folder(folder)?, with_config.as_deref().map(Bundle::read).transpose()?);
    // Here a mistake can be shown in its file.
    if let Some(config) = &config {
        written.compile(&config.config()?).map_err(Failure::Problems)?;
    }
    let body = with(past, "policy", json!({ "written": with(&written, "config", config) }));
    let result =
        reach.connect()?.job("/v1/policy/backtest", &body).map_err(|failure| match failure {
            Failure::Usage(problem) if problem.to_string().contains(".cedar:") => problem.into(),
            other => other,
        });
    let replayed: Replayed = admin::parse(&result?)?;
    style.print(&replayed, out, write)?;
    let blocks = |it| it >= crate::call::Decision::ApprovalNeeded;
    let why = match fail_on {
        FailOn::Never => None,
        FailOn::Blocked => {
            (replayed.changes.iter().any(|it| blocks(it.turn.now) && it.turn.now > it.turn.was))
                .then_some("more calls would be blocked")
        }
        _ if replayed.different > 0 => Some("decisions would change"),
        FailOn::Changed => None,
        FailOn::Undecided
            if replayed.same + replayed.not_by_policy == 0 && replayed.undecided.is_empty() =>
        {
            Some("there were no calls to decide")
        }
        FailOn::Undecided => (!(replayed.undecided.is_empty() && replayed.not_covered.is_empty()))
            .then_some("not all could be decided"),
    };
    why.map_or(Ok(()), |why| {
        Err(Problem::error(why).help("--fail-on says what fails the check").into())
    })
}

fn write(replayed: &Replayed, page: &mut Document<'_>) -> io::Result<()> {
    let undecided: u64 = replayed.undecided.values().map(|it| it.count).sum();
    let total = replayed.same + replayed.different + undecided + replayed.not_by_policy;
    page.title(&format!(
        "Backtest of the policy version {:.12}",
        replayed.policy_version.clone().unwrap_or_default()
    ))?;
    let [different, same, undecided, other] =
        [replayed.different, replayed.same, undecided, replayed.not_by_policy].map(grouped);
    page.paragraph(&match total {
        0 => "No calls were recorded in that time, so this shows nothing.".into(),
        _ => format!(
            "Of {}, {different} would change, {same} would not, {undecided} could not be decided, and {other} had been refused by something other than a policy.",
            counted(total, "call")
        ),
    })?;
    let groups = [
        ("Would change", &replayed.changes),
        ("Unchanged, and blocked once enforced", &replayed.still_blocked),
    ];
    for (heading, groups) in groups.into_iter().filter(|(_, it)| !it.is_empty()) {
        let rows = groups.iter().map(|it| {
            let turn = &it.turn;
            let tool = turn.tool.as_ref().map_or(turn.action.to_string(), |tool| {
                format!("{}: {tool}", turn.action.trim_end_matches(".*"))
            });
            [
                grouped(it.count),
                turn.agent_id.clone().unwrap_or_default().into(),
                tool,
                turn.was.name().into(),
                turn.now.name().into(),
                turn.reason.clone(),
                list(&it.examples),
            ]
        });
        page.heading(heading)?;
        page.table(["Calls", "Agent", "Tool", "Was", "Now", "Because", "Records"], rows)?;
    }
    if !replayed.undecided.is_empty() {
        page.heading("Could not be decided")?;
        page.table(
            ["Calls", "Because", "First record"],
            replayed
                .undecided
                .iter()
                .map(|(why, it)| [grouped(it.count), why.clone(), it.first.to_string()]),
        )?;
    }
    if !replayed.not_covered.is_empty() {
        page.heading("Not covered")?;
        page.table(["Rule"], replayed.not_covered.iter().map(|id| [id.to_string()]))?;
        page.paragraph("These are new, changed or gone. Limits are not counted again, and replies, handles and overrides are not decided again. Give such rules test cases, and try a limit in shadow mode.")?;
    }
    Ok(())
}
