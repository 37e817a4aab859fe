//! An upstream's tools from an OpenAPI 3.0 or 3.1 file.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::Route;
use super::json_schema::{Typer, list, resolve};
use super::tool::{ToolConfig, is_tool_name};
use crate::call::{Field, Name, Shape};
use crate::source::{Problem, Source};

const METHODS: [&str; 7] = ["get", "put", "post", "delete", "options", "head", "patch"];

/// Each operation is a tool. One that cannot be is left out, with a warning.
pub(super) fn load(
    file: &Source,
    upstream: &str,
    warnings: &mut Vec<Problem>,
) -> Result<BTreeMap<Name, ToolConfig>, Problem> {
    let document = file.json_or_yaml()?;
    let complain = |cause: &str| Problem::error(format!("{}: {cause}", file.name()));
    let version = document.get("openapi").map(|version| version.to_string()).unwrap_or_default();
    if !version.trim_matches('"').trim().starts_with("3.") {
        return Err(complain("this is not OpenAPI 3.0 or 3.1: it has no `openapi: 3.x`"));
    }
    let (mut tools, mut patterns) = (BTreeMap::new(), HashSet::new());
    let paths = document.get("paths").and_then(Value::as_object).into_iter().flatten();
    for (template, item) in paths.filter(|(template, _)| !template.starts_with("x-")) {
        let item = followed(&document, item).map_err(|cause| complain(&cause))?;
        for (method, operation) in
            METHODS.into_iter().filter_map(|method| Some((method, item.get(method)?)))
        {
            let line = format!("{} {template}", method.to_uppercase());
            let mut warn = |what: String| {
                warnings.push(complain(&format!("`{}` {what}", line.escape_debug())).into_warning())
            };
            if let Some(taken) = given_name(operation).filter(|name| tools.contains_key(name)) {
                warn(format!(
                    "is named `{}`, since an earlier operation is also `{taken}`",
                    made_name(method, template)
                ));
            }
            let names = [given_name(operation), Some(made_name(method, template))];
            let name = names.into_iter().flatten().find(|name| !tools.contains_key(name));
            let (name, route) = match (name, Route::try_from(one_parameter_a_segment(&line))) {
                (Some(name), Ok(route)) if patterns.insert(route.pattern()) => (name, route),
                (_, route) => {
                    warn(format!(
                        "is left out: {}",
                        route.err().unwrap_or("another operation has its route or its name")
                    ));
                    continue;
                }
            };
            // Left out, an operation could pass for another one whose route has a parameter there.
            let bare = ToolConfig::new(upstream, &name, route);
            let tool = tool(&document, item, operation, bare.clone()).unwrap_or_else(|cause| {
                warn(format!("has no arguments that rules can see: {cause}"));
                bare
            });
            tools.insert(name, tool);
        }
    }
    if tools.is_empty() {
        return Err(warnings.pop().map_or_else(
            || complain("it has no operations"),
            |last| Problem::error(last.to_string()),
        ));
    }
    Ok(tools)
}

fn given_name(operation: &Value) -> Option<Name> {
    Some(operation.get("operationId")?.as_str()?.trim())
        .filter(|name| is_tool_name(name))
        .map(Name::from)
}

/// A name such as `get_orders_id`.
fn made_name(method: &str, template: &str) -> Name {
    let words =
        template.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    std::iter::once(method).chain(words).collect::<Vec<_>>().join("_").into()
}

/// Makes `{base}...{head}` the one parameter `{base...head}`, since it can be split in many ways.
fn one_parameter_a_segment(line: &str) -> String {
    let join = |segment: &str| {
        let (prefix, rest) = segment.split_once('{')?;
        let (inner, suffix) = rest.rsplit_once('}')?;
        Some(format!("{prefix}{{{}}}{suffix}", inner.replace(['{', '}'], "")))
    };
    line.split('/')
        .map(|segment| join(segment).unwrap_or_else(|| segment.to_owned()))
        .collect::<Vec<_>>()
        .join("/")
}

fn tool<'a>(
    document: &'a Value,
    item: &'a Value,
    operation: &'a Value,
    mut tool: ToolConfig,
) -> Result<ToolConfig, String> {
    let (mut typer, mut fields, mut seen) = (Typer::new(document), Vec::new(), HashSet::new());
    // An operation's own parameter overrides its path's.
    for parameter in list(operation, "parameters").iter().chain(list(item, "parameters")) {
        let parameter = followed(document, parameter)?;
        let [Some(name), Some(place @ ("path" | "query"))] =
            ["name", "in"].map(|key| parameter.get(key)?.as_str())
        else {
            continue;
        };
        let name = name.strip_suffix("[]").unwrap_or(name);
        if !seen.insert((name, place))
            || (place == "path" && tool.route.parameters().all(|own| **own != *name))
        {
            continue;
        }
        let required = place == "path" || parameter.get("required") == Some(&Value::Bool(true));
        let field = typer.field(name, parameter.get("schema").unwrap_or(&Value::Null), required);
        match field {
            Some(Field { shape, .. })
                if name.contains('[') || !is_read_as_sent(parameter, place, &shape) =>
            {
                typer.invisible.push(name.to_owned())
            }
            field => fields.extend(field),
        }
    }
    let untyped = tool.route.parameters().filter(|name| !seen.contains(&(&***name, "path")));
    fields.extend(untyped.map(|name| Field {
        name: name.clone(),
        optional: false,
        shape: Shape::String,
    }));

    if let Some(body) = operation.get("requestBody") {
        let content = followed(document, body)?.get("content").and_then(Value::as_object);
        let of = |ending: &str| {
            content?.iter().find(|(label, _)| {
                label.split(';').next().is_some_and(|label| label.trim().ends_with(ending))
            })
        };
        let schema = of("json")
            .or_else(|| of("x-www-form-urlencoded"))
            .or_else(|| of("*/*"))
            .and_then(|(_, media)| media.get("schema"));
        let typed = schema
            .map(|schema| followed(document, schema).map(|_| typer.fields(schema)))
            .transpose()?
            .flatten();
        tool.fields_in_body = typed.is_some();
        typer.invisible.extend(typed.is_none().then(|| "the body".to_owned()));
        fields.extend(typed.into_iter().flatten());
    } else {
        tool.fields_in_body = fields.len() > tool.route.parameters().count();
    }
    // A name that stands in two places, such as the path and the body, means two things.
    let names: Vec<_> = fields.iter().map(|field| field.name.clone()).collect();
    let (single, double): (Vec<_>, Vec<_>) = fields
        .into_iter()
        .partition(|field| names.iter().filter(|name| **name == field.name).count() == 1);
    tool.invisible = typer
        .invisible
        .into_iter()
        .chain(double.iter().map(|field| field.name.to_string()))
        .collect();
    Ok(ToolConfig { input: Shape::Record(single), constraints: typer.constraints.into(), ..tool })
}

/// Lists joined by commas, and objects spread over the query, are not taken apart.
fn is_read_as_sent(parameter: &Value, place: &str, shape: &Shape) -> bool {
    let style = parameter.get("style").and_then(Value::as_str);
    match shape {
        Shape::Record(_) => style == Some("deepObject"),
        Shape::List(_) => {
            place == "query"
                && parameter
                    .get("explode")
                    .and_then(Value::as_bool)
                    .unwrap_or(style.is_none_or(|style| style == "form"))
        }
        _ => true,
    }
}

fn followed<'a>(document: &'a Value, mut value: &'a Value) -> Result<&'a Value, String> {
    for _ in 0..16 {
        let Some(reference) = value.get("$ref").and_then(Value::as_str) else { return Ok(value) };
        let outside = || {
            format!(
                "the reference `{}` does not lead to anything in this file",
                reference.escape_debug()
            )
        };
        value = resolve(document, reference).ok_or_else(outside)?;
    }
    Err("its references form a loop".into())
}
