//! `[upstreams.*]` and their tools.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;
use toml::Spanned;

use super::value::{BaseUrl, Identifier, Number, duration};
use super::{Origin, Route, Secret, Table};
use crate::call::{Cost, Field, Mode, Name, Shape};
use crate::source::{Problem, Source};

#[derive(Debug)]
pub struct Upstream {
    pub url: url::Url,
    pub mode: Option<Mode>,
    pub credential: Option<Credential>,
    pub ca_file: Option<PathBuf>,
    pub connect_timeout: Duration,
    pub timeout: Duration,
    pub stream_timeout: Duration,
    pub allow_encoded_slashes: bool,
    /// With none, the upstream is open.
    pub tools: BTreeMap<Name, ToolConfig>,
}

#[derive(Clone, Debug)]
pub struct Credential {
    pub secret: Secret,
    pub scheme: Scheme,
}

#[derive(Clone, Debug)]
pub enum Scheme {
    Bearer,
    Basic { username: String },
    Header(HeaderName),
}

#[derive(Clone, Debug)]
pub struct ToolConfig {
    /// `<upstream>.<tool>`.
    pub action: Name,
    pub route: Route,
    pub cost: Option<Cost>,
    /// A record. Path parameters that `input` leaves out are in it as strings.
    pub input: Shape,
    pub opaque: bool,
}

impl ToolConfig {
    /// Whether rules may read fields that come in the query or the body.
    pub fn has_fields_beyond_path(&self) -> bool {
        self.input.fields().len() > self.route.parameters().count()
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UpstreamFile {
    #[serde(default)]
    kind: Protocol,
    url: BaseUrl,
    mode: Option<Mode>,
    token_file: Option<String>,
    token_env: Option<Spanned<String>>,
    token_header: Option<Spanned<String>>,
    token_username: Option<Spanned<String>>,
    ca_file: Option<Spanned<String>>,
    #[serde(default = "seconds::<5>", deserialize_with = "duration")]
    connect_timeout: Duration,
    #[serde(default = "seconds::<60>", deserialize_with = "duration")]
    timeout: Duration,
    #[serde(default = "seconds::<300>", deserialize_with = "duration")]
    stream_timeout: Duration,
    #[serde(default)]
    allow_encoded_slashes: bool,
    #[serde(default)]
    tools: Table<ToolFile>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Protocol {
    #[default]
    Http,
}

fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ToolFile {
    route: Route,
    cost: Option<Spanned<Number>>,
    #[serde(default)]
    input: BTreeMap<String, Spanned<toml::Value>>,
    #[serde(default)]
    opaque: bool,
}

impl UpstreamFile {
    pub fn compile(
        self,
        name: &Spanned<Identifier>,
        origin: &Origin<'_>,
    ) -> Result<Upstream, Problem> {
        let Protocol::Http = self.kind;
        let (source, upstream) = (origin.source, &name.get_ref().0);
        if &**upstream == "v1" || upstream.contains(['.', ':']) {
            let message = "an upstream's name has no `.` or `:`, and `v1` is the native API's";
            return Err(source.error(name.span(), message));
        }
        if let Some(ca_file) = self.ca_file.as_ref().filter(|_| self.url.0.scheme() != "https") {
            return Err(source.error(ca_file.span(), "`ca_file` needs an https:// URL"));
        }
        let mut patterns = HashMap::new();
        for (tool, file) in &self.tools {
            if let Some(other) = patterns.insert(file.route.pattern(), &tool.get_ref().0) {
                return Err(source.error(tool.span(), format!("`{other}` has the same route")));
            }
        }
        let secret = origin.secret(self.token_file, self.token_env)?;
        Ok(Upstream {
            url: self.url.0,
            mode: self.mode,
            credential: credential(secret, self.token_header, self.token_username, source)?,
            ca_file: self.ca_file.map(|path| origin.path(path.get_ref())),
            connect_timeout: self.connect_timeout,
            timeout: self.timeout,
            stream_timeout: self.stream_timeout,
            allow_encoded_slashes: self.allow_encoded_slashes,
            tools: origin.table(self.tools, |tool, file| file.compile(upstream, tool, source))?,
        })
    }
}

fn credential(
    secret: Option<Secret>,
    header: Option<Spanned<String>>,
    username: Option<Spanned<String>>,
    source: &Source,
) -> Result<Option<Credential>, Problem> {
    let Some(secret) = secret else {
        return header.or(username).map_or(Ok(None), |given| {
            Err(source.error(given.span(), "this needs `token_file` or `token_env`"))
        });
    };
    let scheme = match (header, username) {
        (None, None) => Scheme::Bearer,
        (None, Some(username)) => Scheme::Basic { username: username.into_inner() },
        (Some(header), None) => Scheme::Header(
            (header.get_ref().trim().parse())
                .map_err(|_| source.error(header.span(), "this is not a header's name"))?,
        ),
        (Some(header), Some(_)) => {
            let message = "give `token_header` or `token_username`, not both";
            return Err(source.error(header.span(), message));
        }
    };
    Ok(Some(Credential { secret, scheme }))
}

impl ToolFile {
    fn compile(
        self,
        upstream: &str,
        name: &Spanned<Identifier>,
        source: &Source,
    ) -> Result<ToolConfig, Problem> {
        let cost = self.cost.map(|cost| {
            let message = "a cost is a number from 0 to 18,000,000,000 with at most nine places";
            Cost::parse(&cost.get_ref().0).ok_or_else(|| source.error(cost.span(), message))
        });
        let mut fields = Vec::new();
        for (key, value) in &self.input {
            add_field(&mut fields, key, value.get_ref(), &|text| source.error(value.span(), text))?;
        }
        for parameter in self.route.parameters() {
            if !fields.iter().any(|field| field.name == *parameter) {
                fields.push(Field {
                    name: parameter.clone(),
                    optional: false,
                    shape: Shape::String,
                });
            }
        }
        let tool = ToolConfig {
            action: format!("{upstream}.{}", name.get_ref().0).into(),
            route: self.route,
            cost: cost.transpose()?,
            input: Shape::Record(fields),
            opaque: self.opaque,
        };
        if tool.opaque && tool.has_fields_beyond_path() {
            let message = "an opaque tool's body is not read, so its `input` may declare only path parameters";
            return Err(source.error(name.span(), message));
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

fn shape(value: &toml::Value, complain: Complain<'_>) -> Result<Shape, Problem> {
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
