//! `aegis suspend`, `resume`, `session`, `budget` and `chain`.

use std::io::Write;

use http::Method;
use serde::Serialize;
use serde_json::json;

use super::Failure;
use super::admin::{self, Reach, Row};

#[derive(clap::Args, Serialize)]
pub(super) struct Switch {
    /// An agent; with --session, whose session it is
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// A session's name, or the `session` hash of a record
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// A tool such as pay.refund, all of an upstream as pay.*, or write, read, delete or reveal
    #[arg(long, value_name = "NAME", conflicts_with_all = ["agent", "session"])]
    tool: Option<String>,
    /// For the record
    #[arg(long, short = 'm', value_name = "TEXT")]
    comment: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    reach: Reach,
}

#[derive(clap::Args)]
pub(super) struct Suspend {
    /// Print what is suspended instead
    #[arg(long, conflicts_with_all = ["agent", "session", "tool", "comment"])]
    list: bool,
    /// With --list, print one JSON object a line
    #[arg(long, requires = "list")]
    json: bool,
    #[command(flatten)]
    switch: Switch,
}

#[derive(clap::Args)]
pub(super) struct Listing {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reach: Reach,
}

#[derive(clap::Subcommand)]
pub(super) enum Session {
    /// Print a session's labels and its chain
    Show {
        #[command(flatten)]
        named: NamedSession,
        #[command(flatten)]
        listing: Listing,
    },
    /// Take a session's labels and its chain away, on the record
    Reset {
        #[command(flatten)]
        named: NamedSession,
        /// For the record
        #[arg(long, short = 'm', value_name = "TEXT")]
        comment: Option<String>,
        #[command(flatten)]
        reach: Reach,
    },
}

#[derive(clap::Args, Serialize)]
#[group(required = true)]
pub(super) struct NamedSession {
    /// Whose session it is
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Its name, or the `session` hash of a record; left out, the agent's standing session
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
}

#[derive(clap::Subcommand)]
pub(super) enum Chain {
    /// Print the public key that signs this gateway's hops, for the [peers] of another
    Key(Reach),
}

pub(super) fn suspend(
    Suspend { list, json, switch }: &Suspend,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    if !list {
        return flip("suspend", "is suspended", switch, out);
    }
    let cells =
        |row: &Row| [what(row), row.time("since"), row.text("operator"), row.text("comment")];
    let table = (["SUSPENDED", "SINCE", "BY", "COMMENT"], "Nothing is suspended.");
    admin::print(&switch.reach.connect()?.get("/v1/suspensions")?, *json, table, cells, out)
}

pub(super) fn resume(switch: &Switch, out: &mut dyn Write) -> Result<(), Failure> {
    flip("resume", "is resumed", switch, out)
}

fn flip(verb: &str, result: &str, switch: &Switch, out: &mut dyn Write) -> Result<(), Failure> {
    if switch.agent.is_none() && switch.session.is_none() && switch.tool.is_none() {
        return Err(super::usage(format!("say what to {verb}: --agent, --session or --tool")));
    }
    let done =
        switch.reach.connect()?.call(Method::POST, &format!("/v1/{verb}"), &json!(switch))?;
    Ok(writeln!(out, "{} {result}", what(&Row::of(&done)?))?)
}

fn what(row: &Row) -> String {
    let sort = ["agent", "session", "tool"].into_iter().find(|sort| row.raw(sort) != "null");
    sort.map(|sort| format!("{sort} {}", row.text(sort))).unwrap_or_default()
}

pub(super) fn session(command: &Session, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Session::Show { named, listing } => {
            let shown = listing
                .reach
                .connect()?
                .get(&format!("/v1/session?{}", admin::query(&json!(named))))?;
            let cells = |row: &Row| ["session", "labels", "chain"].map(|name| row.text(name));
            admin::print(
                &[b"[", &shown[..], b"]"].concat(),
                listing.json,
                (["SESSION", "LABELS", "CHAIN"], ""),
                cells,
                out,
            )
        }
        Session::Reset { named: NamedSession { agent, session }, comment, reach } => {
            let body = json!({ "agent": agent, "session": session, "comment": comment });
            let reset = reach.connect()?.call(Method::POST, "/v1/session/reset", &body)?;
            let reset = Row::of(&reset)?;
            let doubt = if reset.raw("was_marked") == "false" {
                "; it had no labels and no chain, so check its name"
            } else {
                ""
            };
            Ok(writeln!(out, "session {} is reset{doubt}", reset.text("session"))?)
        }
    }
}

pub(super) fn budget(
    Listing { json, reach }: &Listing,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let cells = |row: &Row| {
        let against = |name: &str| match row.text(&format!("max_{name}")) {
            most if most.is_empty() => row.text(name),
            most => format!("{} of {most}", row.text(name)),
        };
        let windowed = |name| if row.raw("per") == "null" { "-".into() } else { against(name) };
        let or_dash =
            |name| Some(row.text(name)).filter(|text| !text.is_empty()).unwrap_or("-".into());
        let mode = if row.raw("enforced") == "false" { " (shadow)" } else { "" };
        [
            row.text("limit"),
            or_dash("counter") + mode,
            windowed("calls"),
            windowed("cost"),
            or_dash("per"),
            against("concurrent"),
        ]
    };
    let table =
        (["LIMIT", "COUNTER", "CALLS", "COST", "PER", "RUNNING"], "The config has no limits.");
    admin::print(&reach.connect()?.get("/v1/budget")?, *json, table, cells, out)
}

pub(super) fn chain(Chain::Key(reach): &Chain, out: &mut dyn Write) -> Result<(), Failure> {
    Ok(out.write_all(&reach.connect_or_create()?.get("/v1/chain/key")?)?)
}
