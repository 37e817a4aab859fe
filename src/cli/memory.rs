//! `aegis memory`.

use std::io::Write;

use http::Method;
use serde::Serialize;
use serde_json::json;

use super::Failure;
use super::admin::{self, Reach, Row};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the writes that wait for a person
    Quarantine {
        /// A namespace, or a store's upstream; left out, all of them
        namespace: Option<String>,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        reach: Reach,
    },
    /// Print the provenance of an item's newest versions
    Show(Show),
    /// Make a quarantined write readable; its labels stay
    Confirm(Review),
    /// Take a quarantined write off the list; it stays unreadable
    Discard(Review),
    /// Take a label off one version of an item
    ClearLabel {
        #[command(flatten)]
        review: Review,
        /// Such as untrusted
        label: String,
    },
    /// Take an outside store's present content as the baseline
    Adopt(Adopt),
}

#[derive(clap::Args, Serialize)]
pub(super) struct Named {
    /// NAMESPACE/MEMORY_KEY/VERSION, where the version may be left out; with --key, the namespace
    item: String,
    /// The item's key, in a namespace of the native API
    #[arg(long)]
    key: Option<String>,
    /// Its owner, or whose session that is
    #[arg(long, value_name = "NAME", requires = "key")]
    agent: Option<String>,
    /// The end user that owns it
    #[arg(long, value_name = "NAME", requires = "key")]
    user: Option<String>,
    /// The session that owns it
    #[arg(long, value_name = "NAME", requires = "agent")]
    session: Option<String>,
}

#[derive(clap::Args, Serialize)]
pub(super) struct Show {
    #[command(flatten)]
    #[serde(flatten)]
    named: Named,
    /// Print the values too, and for a store its undo data; this is recorded
    #[arg(long)]
    value: bool,
    /// For Chroma, another database than the default
    #[arg(long, value_name = "TENANT/DATABASE", requires = "value")]
    database: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    #[serde(skip)]
    json: bool,
    #[command(flatten)]
    #[serde(skip)]
    reach: Reach,
}

#[derive(clap::Args, Serialize)]
pub(super) struct Review {
    #[command(flatten)]
    #[serde(flatten)]
    named: Named,
    /// For the record
    #[arg(long, short = 'm', value_name = "TEXT")]
    comment: Option<String>,
    #[command(flatten)]
    #[serde(skip)]
    reach: Reach,
}

#[derive(clap::Args, Serialize)]
pub(super) struct Adopt {
    /// The store
    upstream: String,
    /// Adopt them; without this they are only counted
    #[arg(long)]
    apply: bool,
    /// Only this collection
    #[arg(long, value_name = "NAME")]
    collection: Option<String>,
    /// For Chroma, another database than the default
    #[arg(long, value_name = "TENANT/DATABASE")]
    database: Option<String>,
    /// Who the items count as written by
    #[arg(long, value_parser = ["model", "system", "human"])]
    author: Option<String>,
    /// Their owner, where a collection has `owner = "agent"`
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Their owner, where a collection has `owner = "user"`
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// For the record
    #[arg(long, short = 'm', value_name = "TEXT")]
    comment: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    #[serde(skip)]
    json: bool,
    #[command(flatten)]
    #[serde(skip)]
    reach: Reach,
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::Quarantine { namespace, json, reach } => {
            let query = admin::query(&json!({ "namespace": namespace }));
            let cells = |row: &Row| {
                let what = if row.raw("deletes") == "true" { "delete" } else { "write" };
                [
                    row.text("ref"),
                    format!("{what} {}", row.text("collection")),
                    row.time("written_at"),
                    row.text("writer"),
                    row.text("labels"),
                ]
            };
            let table = (["ITEM", "WHAT", "WRITTEN", "BY", "LABELS"], "Nothing is in quarantine.");
            admin::print(
                &reach.connect()?.get(&format!("/v1/memory/quarantine?{query}"))?,
                *json,
                table,
                cells,
                out,
            )
        }
        Command::Show(arguments) => show(arguments, out),
        Command::Confirm(given) => review("confirm", given, None, "is confirmed", out),
        Command::Discard(given) => {
            review("discard", given, None, "is off the list, and stays unreadable", out)
        }
        Command::ClearLabel { review: given, label } => {
            review("clear-label", given, Some(label), "no longer has that label", out)
        }
        Command::Adopt(arguments) => {
            let tallies = arguments.reach.connect()?.call(
                Method::POST,
                "/v1/memory/adopt",
                &json!(arguments),
            )?;
            let cells = |row: &Row| {
                ["collection", "items", "unverified", "adopted"].map(|name| row.text(name))
            };
            admin::print(
                &tallies,
                arguments.json,
                (["COLLECTION", "ITEMS", "UNVERIFIED", "ADOPTED"], "The store has no items."),
                cells,
                out,
            )?;
            if !(arguments.apply || arguments.json) {
                writeln!(out, "Nothing was changed; --apply adopts what is unverified.")?;
            }
            Ok(())
        }
    }
}

fn show(arguments: &Show, out: &mut dyn Write) -> Result<(), Failure> {
    let versions =
        arguments.reach.connect()?.call(Method::POST, "/v1/memory/show", &json!(arguments))?;
    let cells = |row: &Row| {
        let state = match (row.raw("discarded"), row.raw("quarantined")) {
            ("null", "true") => "quarantined".into(),
            ("null", _) => row.text("ended"),
            _ => "discarded".into(),
        };
        [
            row.text("ref"),
            row.time("written_at"),
            row.text("writer"),
            row.text("author"),
            row.text("labels"),
            state,
            row.text("record"),
        ]
    };
    let headings = ["VERSION", "WRITTEN", "BY", "AUTHOR", "LABELS", "STATE", "RECORD"];
    admin::print(&versions, arguments.json, (headings, ""), cells, out)?;
    for row in admin::rows(&versions)?.iter().filter(|_| !arguments.json) {
        for name in ["value", "earlier_value"].into_iter().filter(|name| row.raw(name) != "null") {
            let [key, value] = ["key", name].map(|name| crate::approval::visible(row.raw(name)));
            writeln!(
                out,
                "\n{} of {key} at version {}: {value}",
                name.replace('_', " "),
                row.text("version")
            )?;
        }
    }
    Ok(())
}

fn review(
    verb: &str,
    given: &Review,
    label: Option<&str>,
    result: &str,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let mut body = json!(given);
    body.as_object_mut().map(|body| body.insert("label".into(), json!(label)));
    let done = given.reach.connect()?.call(Method::POST, &format!("/v1/memory/{verb}"), &body)?;
    let done = Row::of(&done)?;
    let effect = match (verb, done.raw("superseded"), done.text("ended")) {
        ("confirm", "true", _) => "; a later version stays the current one".into(),
        ("confirm", _, ended) if !ended.is_empty() => format!(", so the item is now {ended}"),
        _ => String::new(),
    };
    Ok(writeln!(out, "{} {result}{effect}", done.text("ref"))?)
}
