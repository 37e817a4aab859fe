//! `aegis token`.

use std::io::Write;

use http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use serde_json::{Value, json};

use super::admin::{self, Reach, Row};
use super::{Failure, usage};
use crate::identity::Issued;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print a short-lived token for an agent; its scope only narrows what the policies allow
    Issue(Order),
    /// Print the issued tokens that are valid
    List {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        reach: Reach,
    },
    /// End a token at once
    Revoke {
        /// Its id, as `aegis token list` shows it
        id: String,
        #[command(flatten)]
        reach: Reach,
    },
}

#[derive(clap::Args, Serialize)]
pub(super) struct Order {
    /// Whose token it is
    #[arg(long, value_name = "NAME")]
    agent: String,
    /// Only these actions, such as pay.refund, pay.* or read
    #[arg(long = "action", alias = "actions", value_name = "NAME", value_delimiter = ',')]
    actions: Option<Vec<String>>,
    /// Only these memory namespaces, and no tool unless --action names it
    #[arg(long = "namespace", alias = "namespaces", value_name = "NAME", value_delimiter = ',')]
    namespaces: Option<Vec<String>>,
    /// Only this session
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// The end user that it acts for
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// How long it is valid, up to 24h [default: 15m]
    #[arg(long, value_name = "DURATION")]
    ttl: Option<String>,
    /// Print the token with its id and scope, as JSON
    #[arg(long)]
    #[serde(skip)]
    json: bool,
    #[command(flatten)]
    #[serde(skip)]
    reach: Reach,
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::Issue(order) => {
            let issued =
                order.reach.connect_or_create()?.call(Method::POST, "/v1/tokens", &json!(order))?;
            if order.json {
                return Ok(out.write_all(&[&issued, &b"\n"[..]].concat())?);
            }
            let row = Row::of(&issued)?;
            let _ = writeln!(
                std::io::stderr(),
                "{} is valid until {}",
                row.text("token_id"),
                row.time("expires")
            );
            Ok(writeln!(out, "{}", row.text("token"))?)
        }
        Command::List { json, reach } => {
            let headings = ["ID", "AGENT", "EXPIRES", "ACTIONS", "NAMESPACES", "SESSION"];
            let cells = |row: &Row| {
                let any = |name| {
                    Some(row.text(name)).filter(|text| !text.is_empty()).unwrap_or("any".into())
                };
                [
                    row.text("token_id"),
                    row.text("agent_id"),
                    row.time("expires"),
                    any("actions"),
                    any("namespaces"),
                    any("session"),
                ]
            };
            admin::print(
                &reach.connect()?.get("/v1/tokens")?,
                *json,
                (headings, "No issued token is valid."),
                cells,
                out,
            )
        }
        Command::Revoke { id, .. } if id.trim().is_empty() || id.contains(Issued::MARK) => {
            Err(usage(
                "name the token by its id, which starts with tok_; `aegis token list` shows the ids",
            ))
        }
        Command::Revoke { id, reach } => {
            let path = format!("/v1/tokens/{}", utf8_percent_encode(id, NON_ALPHANUMERIC));
            let revoked = reach.connect()?.call(Method::DELETE, &path, &Value::Null)?;
            Ok(writeln!(out, "{} is revoked", Row::of(&revoked)?.text("token_id"))?)
        }
    }
}
