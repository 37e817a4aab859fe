//! A tool of an upstream, as the config declares it or adds to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::once::SamenessFile;
use super::value::{Identifier, List, Pointer};
use super::view::FactFile;
use super::{Constraints, Fact, Namespace, Pin, Price, Protocol, Route, Sameness};
use crate::call::{Code, Field, Item, Label, Name, Refusal, Shape, is_name};
use crate::json::Type;
use crate::source::{Problem, Source};

/// The MCP methods besides `tools/call` that carry data. Each is an action, as a tool is.
pub const MCP_ACTIONS: [&str; 6] = [
    "resources/read",
    "resources/subscribe",
    "prompts/get",
    "completion/complete",
    "sampling/createMessage",
    "elicitation/create",
];

#[derive(Clone, Debug)]
pub struct ToolConfig {
    /// `<upstream>.<tool>`.
    pub action: Name,
    /// For an MCP tool, `POST /`.
    pub route: Route,
    pub cost: Option<Arc<Price>>,
    pub once: Option<Sameness>,
    pub one_at_a_time: Option<Sameness>,
    /// A session that gets its reply gains these.
    pub labels: BTreeSet<Label>,
    pub facts: BTreeMap<Name, Fact>,
    /// The arguments that say whom a call reaches, unless they are the usual ones.
    pub recipients: Option<Vec<Pointer>>,
    /// What in its reply a call can be found by.
    pub reply_ids: Vec<Pointer>,
    /// A record. Path parameters that `input` leaves out are in it as strings.
    pub input: Shape,
    /// An upstream may look for fields of `input` in the body, so that must be JSON or a form.
    pub fields_in_body: bool,
    /// The fields of its schema that Cedar cannot type.
    pub invisible: Vec<String>,
    pub constraints: Arc<Constraints>,
    pub opaque: bool,
    pub pin: Option<Arc<Pin>>,
}

impl ToolConfig {
    pub(super) fn new(upstream: &str, name: &str, route: Route) -> Self {
        Self {
            action: format!("{upstream}.{name}").into(),
            route,
            cost: None,
            once: None,
            one_at_a_time: None,
            labels: BTreeSet::new(),
            facts: BTreeMap::new(),
            recipients: None,
            reply_ids: Vec::new(),
            input: Shape::Record(Vec::new()),
            fields_in_body: false,
            invisible: Vec::new(),
            constraints: Arc::default(),
            opaque: false,
            pin: None,
        }
    }

    /// One of [`MCP_ACTIONS`], with those of its parameters that rules can read.
    pub(super) fn of_method(upstream: &str, method: &str) -> Self {
        let field = |name: &str, optional, shape| Field { name: name.into(), optional, shape };
        let text = |name| field(name, false, Shape::String);
        let reference = vec![
            text("type"),
            field("name", true, Shape::String),
            field("uri", true, Shape::String),
        ];
        let fields = match method {
            "resources/read" | "resources/subscribe" => vec![text("uri")],
            "prompts/get" => vec![text("name")],
            "completion/complete" => vec![
                field("ref", false, Shape::Record(reference)),
                field("argument", false, Shape::Record(vec![text("name"), text("value")])),
            ],
            _ => Vec::new(),
        };
        Self { input: Shape::Record(fields), ..Self::new(upstream, method, Route::default()) }
    }

    /// Refuses arguments that the tool might read otherwise than the rules do.
    pub fn refuse_ambiguity(&self, item: &Item) -> Result<(), Refusal> {
        let mut types = item.arguments().map(|arguments| arguments.root.ty());
        if self.fields_in_body && types.any(|ty| !matches!(ty, Type::Object | Type::Null)) {
            let reason = "this tool takes one JSON object; a batch or a bare value is not judged";
            return Err(Refusal::new(Code::Ambiguous, reason));
        }
        self.input.refuse_ambiguity(item)
    }

    /// Puts what the config declares over what a schema gave.
    pub(super) fn overlay(&mut self, declared: Self) {
        let kept =
            self.input.fields().iter().filter(|field| declared.input.field(&field.name).is_none());
        let kept = kept.filter(|field| {
            !declared.opaque || self.route.parameters().any(|name| *name == field.name)
        });
        self.input = Shape::Record(kept.chain(declared.input.fields()).cloned().collect());
        self.invisible.retain(|path| {
            declared.input.field(path.split('.').next().unwrap_or_default()).is_none()
        });
        self.fields_in_body = (self.fields_in_body || declared.fields_in_body) && !declared.opaque;
        (self.cost, self.opaque, self.labels) = (declared.cost, declared.opaque, declared.labels);
        (self.once, self.one_at_a_time) = (declared.once, declared.one_at_a_time);
        (self.facts, self.recipients, self.reply_ids) =
            (declared.facts, declared.recipients, declared.reply_ids);
    }
}

/// Whether a name is safe in a Cedar literal and a metric's label, and is no other action's.
pub fn is_tool_name(name: &str) -> bool {
    (1..=128).contains(&name.len())
        && name.bytes().all(|byte| (b' '..=b'~').contains(&byte) && !b"\"\\*".contains(&byte))
        && !MCP_ACTIONS.contains(&name)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ToolFile {
    route: Option<Route>,
    cost: Option<Price>,
    once: Option<SamenessFile>,
    one_at_a_time: Option<SamenessFile>,
    #[serde(default)]
    labels: List<Identifier>,
    #[serde(default)]
    input: BTreeMap<String, Spanned<toml::Value>>,
    #[serde(default)]
    opaque: bool,
    #[serde(default)]
    memory: BTreeMap<Identifier, FactFile>,
    recipients: Option<List<Pointer>>,
    #[serde(default)]
    reply_ids: List<Pointer>,
}

impl ToolFile {
    /// For a tool that runs in the agent's process.
    pub fn route_by_name(
        &mut self,
        name: &Spanned<String>,
        source: &Source,
    ) -> Result<(), Problem> {
        let is_fit = self.route.is_none() && !self.opaque && is_name(name.get_ref());
        let route = Route::try_from(format!("POST /{}", name.get_ref())).ok().filter(|_| is_fit);
        let message = "a local tool is named in letters, digits and `_-.`, has no `route`, and cannot be `opaque`";
        self.route = Some(route.ok_or_else(|| source.error(name.span(), message))?);
        Ok(())
    }

    /// `operation` is the tool of the same name in the upstream's OpenAPI file.
    pub fn compile(
        self,
        upstream: &str,
        (protocol, timeout): (Protocol, Duration),
        name: &Spanned<String>,
        operation: Option<ToolConfig>,
        memory: &BTreeMap<Name, Namespace>,
        source: &Source,
    ) -> Result<ToolConfig, Problem> {
        let complain = |message| Err(source.error(name.span(), message));
        let route = match (protocol, self.route, &operation) {
            _ if !is_tool_name(name.get_ref()) => {
                return complain(
                    "a tool's name is 1 to 128 printable ASCII characters, without quotes, `\\` or `*`",
                );
            }
            (Protocol::Mcp, None, _) if !self.opaque => Route::default(),
            (Protocol::Mcp, ..) => {
                return complain("an MCP tool has no `route`, and cannot be `opaque`");
            }
            (Protocol::Http, Some(route), None) => route,
            (Protocol::Http, None, Some(operation)) => operation.route.clone(),
            (Protocol::Http, Some(_), Some(_)) => {
                return complain("the OpenAPI file already gives this tool its `route`");
            }
            (Protocol::Http, None, None) => {
                return complain("this tool needs a `route`, or an OpenAPI operation of its name");
            }
        };
        let mut fields = Vec::new();
        for (key, value) in &self.input {
            add_field(&mut fields, key, value.get_ref(), &|text| source.error(value.span(), text))?;
        }
        let fields_in_body =
            fields.iter().any(|field| route.parameters().all(|name| *name != field.name));
        if self.opaque && fields_in_body {
            return complain(
                "an opaque tool's body is not read, so its `input` may declare only path parameters",
            );
        }
        let same = |file: SamenessFile, usual| file.compile(protocol, usual, source);
        let once = self.once.map(|file| same(file, Duration::from_secs(24 * 3600))).transpose()?;
        let one_at_a_time = self.one_at_a_time.map(|file| same(file, timeout)).transpose()?;
        if once.as_ref().is_some_and(|once| once.header.is_none() && once.arguments.is_empty()) {
            return complain(
                r#"`once` needs `header = "Idempotency-Key"`, or `arguments`; [""] is all of them"#,
            );
        }
        if self.opaque && self.cost.as_ref().is_some_and(Price::reads_reply) {
            return complain("an opaque tool's reply is not read, so no cost can be taken from it");
        }
        if self.opaque && !self.reply_ids.0.is_empty() {
            return complain("an opaque tool's reply is not read, so it has no `reply_ids`");
        }
        let bare = ToolConfig::new(upstream, name.get_ref(), route);
        let strings = bare.route.parameters().map(|name| Field {
            name: name.clone(),
            optional: false,
            shape: Shape::String,
        });
        let mut tool = operation.unwrap_or_else(|| ToolConfig {
            input: Shape::Record(strings.collect()),
            ..bare.clone()
        });
        tool.overlay(ToolConfig {
            cost: self.cost.map(Arc::new),
            once,
            one_at_a_time,
            labels: self.labels.names(),
            recipients: self.recipients.map(|list| list.0),
            reply_ids: self.reply_ids.0,
            input: Shape::Record(fields),
            fields_in_body,
            opaque: self.opaque,
            ..bare
        });
        for (name, file) in self.memory {
            let input = (protocol == Protocol::Http).then_some(&tool.input);
            tool.facts.insert(name.0, file.compile(input, memory, source)?);
        }
        Ok(tool)
    }
}

type Complain<'a> = &'a dyn Fn(String) -> Problem;

fn add_field(
    fields: &mut Vec<Field>,
    key: &str,
    value: &toml::Value,
    complain: Complain<'_>,
) -> Result<(), Problem> {
    let (name, optional) = key.trim().strip_suffix('?').map_or((key, false), |name| (name, true));
    let name = name.trim();
    if name.is_empty() || name.len() > 128 || name.contains(char::is_control) {
        return Err(complain("a field's name is 1 to 128 bytes of printable text".into()));
    }
    if fields.iter().any(|field| *field.name == *name) {
        return Err(complain(format!("the field `{name}` is declared twice")));
    }
    fields.push(Field { name: name.into(), optional, shape: shape(value, complain)? });
    Ok(())
}

pub(super) fn shape(value: &toml::Value, complain: Complain<'_>) -> Result<Shape, Problem> {
    const TYPES: &str = "use \"string\", \"integer\", \"decimal\", \"boolean\", a list such as \
                         [\"string\"], or a table; a key such as \"note?\" makes a field optional";
    match value {
        toml::Value::String(name) => match name.trim().to_ascii_lowercase().as_str() {
            "string" => Ok(Shape::String),
            "integer" => Ok(Shape::Integer),
            "decimal" => Ok(Shape::Decimal),
            "boolean" => Ok(Shape::Boolean),
            _ => Err(complain(format!("unknown type `{name}`")).help(TYPES)),
        },
        toml::Value::Array(list) => match list.as_slice() {
            [element] => Ok(Shape::List(Box::new(shape(element, complain)?))),
            _ => Err(complain("a list names exactly one type".into()).help(TYPES)),
        },
        toml::Value::Table(table) => {
            let mut fields = Vec::new();
            table
                .iter()
                .try_for_each(|(key, value)| add_field(&mut fields, key, value, complain))?;
            fields.sort_by(|a, b| a.name.cmp(&b.name));
            Ok(Shape::Record(fields))
        }
        _ => Err(complain("this is not a type".into()).help(TYPES)),
    }
}
