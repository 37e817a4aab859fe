//! `tools.lock.json`: the definitions of MCP tools as they were when someone last looked.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::json_schema::Typer;
use super::tool::{ToolConfig, is_tool_name};
use super::{Config, Constraints, Protocol, Route, Validator};
use crate::call::Shape;
use crate::source::{Problem, Source};

/// It lies in the policy folder, so that it is reviewed, shipped and reloaded with the policies.
pub const LOCK_FILE: &str = "tools.lock.json";
const VERSION: u32 = 1;

/// An upstream's tools by name, each as `tools/list` gave it.
pub type Definitions = BTreeMap<String, Value>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lock {
    version: u32,
    pub upstreams: BTreeMap<String, Definitions>,
}

impl Default for Lock {
    fn default() -> Self {
        Self { version: VERSION, upstreams: BTreeMap::new() }
    }
}

impl Lock {
    pub fn read(policies: &std::path::Path) -> Result<Self, Problem> {
        let path = policies.join(LOCK_FILE);
        if path.symlink_metadata().is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
        {
            return Ok(Self::default());
        }
        let complain = |cause: &dyn fmt::Display| {
            Problem::error(format!("cannot use {}: {cause}", path.display()))
        };
        let value = Source::read_exactly(&path)?.json()?;
        if value.get("version") != Some(&VERSION.into()) {
            return Err(complain(&"it is not a lock file of version 1"));
        }
        serde_json::from_value(value).map_err(|error| complain(&error))
    }

    /// Sorted JSON in which every character that a reviewer might not see is an escape.
    pub fn render(value: &impl Serialize) -> String {
        let mut value = serde_json::to_value(value).unwrap_or_default();
        value.sort_all_objects();
        let show = |c: char| match c.is_alphanumeric() || (c.is_ascii() && c != '\x7F') {
            true => c.to_string(),
            false => {
                c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
            }
        };
        format!("{value:#}\n").chars().map(show).collect()
    }
}

impl Config {
    /// This config, with each pinned upstream closed to its pinned tools.
    pub fn pinned(&self) -> Result<Self, Problem> {
        self.pinned_by(Lock::read(&self.policies)?)
    }

    pub fn pinned_by(&self, lock: Lock) -> Result<Self, Problem> {
        let mut config = self.clone();
        for (name, definitions) in lock.upstreams {
            let Some(upstream) = config
                .upstreams
                .get_mut(&*name)
                .filter(|upstream| upstream.protocol == Protocol::Mcp && upstream.store.is_none())
            else {
                let message = format!(
                    "{LOCK_FILE} pins `{}`, which is no MCP upstream of the config",
                    name.escape_debug()
                );
                config.warnings.push(Problem::error(message).into_warning());
                continue;
            };
            let mut declared = std::mem::take(&mut upstream.tools);
            for (tool, definition) in definitions {
                if !is_tool_name(&tool) {
                    return Err(Problem::error(format!(
                        "{LOCK_FILE}: `{}` cannot be a tool's name",
                        tool.escape_debug()
                    )));
                }
                let mut pinned = pin(
                    ToolConfig::new(&name, &tool, Route::default()),
                    definition,
                    &mut config.warnings,
                );
                if let Some(declared) = declared.remove(&*tool) {
                    pinned.overlay(declared);
                }
                upstream.tools.insert(tool.into(), pinned);
            }
            let unpinned = |tool| {
                Problem::error(format!(
                    "`{name}.{tool}` is in the config and not pinned, so it is refused"
                ))
                .into_warning()
            };
            config.warnings.extend(declared.keys().map(unpinned));
            (upstream.closed, upstream.pinned) = (true, true);
        }
        Ok(config)
    }
}

fn pin(tool: ToolConfig, definition: Value, warnings: &mut Vec<Problem>) -> ToolConfig {
    let schema = definition.get("inputSchema").unwrap_or(&Value::Bool(true));
    let mut typer = Typer::new(schema);
    let fields = typer.fields(schema);
    let composed = ["anyOf", "oneOf", "$ref"].iter().any(|key| schema.get(key).is_some());
    typer
        .invisible
        .extend((fields.is_none() && composed).then(|| "all of its arguments".to_owned()));
    let validator = Validator::new(schema.clone());
    if let Err(error) = &validator {
        let message = format!(
            "the arguments of `{}` are not validated, since its schema cannot be used: {}",
            tool.action, error
        );
        warnings.push(Problem::error(message).into_warning());
    }
    let (input, invisible) = (Shape::Record(fields.unwrap_or_default()), typer.invisible);
    let output = definition.get("outputSchema").and_then(|schema| {
        let mut typer = Typer::new(schema);
        Some((Shape::Record(typer.fields(schema)?), typer.constraints))
    });
    ToolConfig {
        input,
        invisible,
        constraints: typer.constraints.into(),
        pin: Some(Arc::new(Pin { validator: validator.ok(), output, definition })),
        ..tool
    }
}

pub struct Pin {
    definition: Value,
    validator: Option<Validator>,
    /// What clients expect of `structuredContent`.
    pub output: Option<(Shape, Constraints)>,
}

impl Pin {
    /// Whether a server's definition says nothing to a model that the pinned one does not. Older
    /// revisions of MCP lack some fields, so those may be absent.
    pub fn matches(&self, offered: &Value) -> bool {
        let same = |key| given(offered, key) == given(&self.definition, key);
        let members = offered
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, value)| *key != "_meta" && !value.is_null());
        members.map(|(key, _)| key.as_str()).chain(["description", "inputSchema"]).all(same)
    }

    /// The error names a place in the schema, and never quotes the arguments.
    pub fn validate(&self, arguments: &str) -> Result<(), String> {
        (self.validator.as_ref()).map_or(Ok(()), |it| it.validate(arguments.as_bytes(), "they"))
    }
}

fn given<'a>(definition: &'a Value, key: &str) -> Option<&'a Value> {
    definition.get(key).filter(|value| !value.is_null())
}

impl fmt::Debug for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Lock::render(&self.definition))
    }
}
