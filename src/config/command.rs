//! An MCP server that the gateway starts, and speaks to over stdio.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::Origin;
use crate::source::{Problem, read_text};

/// What a server gets of the gateway's own environment.
const INHERITED: [&str; 2] = ["PATH", "HOME"];

#[derive(Clone, Debug)]
pub struct Command {
    pub program: PathBuf,
    pub arguments: Vec<String>,
    pub env: BTreeMap<String, Variable>,
    pub cwd: PathBuf,
    /// All sessions use one process.
    pub shared: bool,
    pub max_sessions: usize,
    pub session_timeout: Duration,
    /// Let the server write to our standard error. A gateway never does: that text is content.
    pub heard: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"expected "text", { file = "PATH" } or { env = "NAME" }"#
)]
pub enum Variable {
    Text(String),
    File { file: PathBuf },
    Env { env: String },
}

impl Command {
    pub(super) fn new(
        words: Vec<String>,
        cwd: Option<String>,
        mut env: BTreeMap<String, Variable>,
        origin: &Origin<'_>,
    ) -> Option<Self> {
        // The server runs in another folder than the gateway, so no path may stay relative.
        let absolute = |path: &str| std::path::absolute(origin.path(path)).ok();
        let (program, arguments) =
            words.split_first().filter(|(program, _)| !program.trim().is_empty())?;
        for variable in env.values_mut() {
            if let Variable::File { file } = variable {
                *file = origin.folder.join(&file);
            }
        }
        Some(Self {
            program: if program.contains('/') { absolute(program)? } else { program.trim().into() },
            arguments: arguments.to_vec(),
            env,
            cwd: absolute(cwd.as_deref().unwrap_or("."))?,
            shared: false,
            max_sessions: 64,
            session_timeout: Duration::from_secs(30 * 60),
            heard: false,
        })
    }

    /// The server's whole environment. Errors never quote a value.
    pub fn environment(&self) -> Result<Vec<(&str, OsString)>, Problem> {
        let inherited =
            INHERITED.into_iter().filter_map(|name| Some(Ok((name, std::env::var_os(name)?))));
        let named = self.env.iter().map(|(name, variable)| {
            let value = match variable {
                Variable::Text(text) => Ok(text.into()),
                Variable::File { file } => read_text(file)
                    .map(|text| text.trim().into())
                    .map_err(|error| format!("{}: {error}", file.display())),
                Variable::Env { env } => {
                    std::env::var_os(env).ok_or_else(|| format!("{env} is not set"))
                }
            };
            value
                .map(|value| (name.as_str(), value))
                .map_err(|cause| Problem::error(format!("cannot set {name}: {cause}")))
        });
        inherited.chain(named).collect()
    }
}
