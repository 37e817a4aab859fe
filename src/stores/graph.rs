//! The MCP memory server. Each entity, observation and relation is an item, so that one poisoned
//! observation does not mark the rest of its entity.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value as Json, json};

use super::plan::{Piece, list, string};
use super::{
    Adapter, Collection, Errand, Form, Placing, Plan, Request, Row, Select, Wanted, When,
    malformed, unknown_route,
};
use crate::call::{Action, Refusal};
use crate::config::Store;
use crate::json::{Type, Value};

pub(super) struct Graph;

/// Each with its action, and the argument that lists its items.
const TOOLS: [(&str, Action, &str); 9] = [
    ("read_graph", Action::Read, ""),
    ("search_nodes", Action::Read, ""),
    ("open_nodes", Action::Read, ""),
    ("create_entities", Action::Write, "entities"),
    ("create_relations", Action::Write, "relations"),
    ("add_observations", Action::Write, "observations"),
    ("delete_entities", Action::Delete, "entityNames"),
    ("delete_relations", Action::Delete, "relations"),
    ("delete_observations", Action::Delete, "deletions"),
];

/// Whether a server that offers these tools is that one.
pub fn is_memory_server<'a>(tools: impl Iterator<Item = &'a str>) -> bool {
    tools.collect::<BTreeSet<_>>() == TOOLS.iter().map(|(tool, ..)| *tool).collect()
}

/// An item's key, and its content.
type Parsed<'a> = Result<(String, Vec<Piece<'a>>), Refusal>;

impl Adapter for Graph {
    fn plan(&self, request: &Request<'_>) -> Result<Plan, Refusal> {
        let (_, action, name) = TOOLS
            .into_iter()
            .find(|(tool, ..)| *tool == request.method)
            .ok_or_else(unknown_route)?;
        let mut plan = Plan::new(
            action,
            Some(Collection { name: Some(Store::GRAPH.into()), ..Collection::default() }),
        );
        plan.form = (plan.action == Action::Read).then_some(Form::List);
        // Of two entities with one name, only the first loses an observation.
        plan.is_loose = request.method == "delete_observations";
        let Some(body) = request.body.filter(|body| body.ty() != Type::Null) else {
            return Ok(plan);
        };
        // An entity's name is in the key of each of its observations.
        let repeated = |given: Value<'_>| {
            let name = ["name", "entityName"]
                .iter()
                .filter_map(|it| given.get(it))
                .map(|it| it.raw().len());
            name.sum::<usize>()
                * given.members().map(|(_, list)| list.elements().count()).sum::<usize>()
        };
        Plan::check_repeats(4, list(request.object()?, name)?.into_iter().map(repeated).sum())?;
        let mut created = BTreeMap::new();
        for given in list(request.object()?, name)?.into_iter().filter(|_| !name.is_empty()) {
            let items = match request.method {
                "create_entities" => entity(given).map(|it| vec![it]).and_then(|mut items| {
                    items.append(&mut observations(given, "name", "observations")?);
                    Ok(items)
                })?,
                "add_observations" => observations(given, "entityName", "contents")?,
                "delete_observations" => observations(given, "entityName", "observations")?,
                "delete_entities" => vec![(entity_key(given)?, vec![("name", given)])],
                _ => vec![relation(given)?],
            };
            // The server passes over an entity that it has, with all of its observations.
            let parent = items.first().filter(|_| name == "entities").map(|(key, _)| key.clone());
            let sort = given.get("entityType").and_then(Value::as_str);
            if parent.clone().is_some_and(|key| *created.entry(key).or_insert(sort.clone()) != sort)
            {
                return Err(malformed("two entities have the same name and different types"));
            }
            let ends = ["entityName", "from", "to"].iter().filter(|_| name != "entities");
            let depends_on: Vec<_> =
                ends.filter_map(|end| entity_key(given.get(end)?).ok()).collect();
            let first = plan.entries.len();
            for (key, pieces) in items {
                match plan.action {
                    Action::Write => plan.write(
                        Select::Key(key),
                        &pieces,
                        parent.clone().map_or(When::Absent, When::Without),
                        false,
                    )?,
                    _ => plan.delete(Select::Family(key), &pieces)?,
                }
            }
            let edits = plan.entries.iter_mut().skip(first).filter_map(|entry| entry.edit.as_mut());
            edits
                .filter(|edit| edit.fields.is_some())
                .for_each(|edit| edit.depends_on.clone_from(&depends_on));
        }
        plan.rest(body, &[name]);
        Ok(plan)
    }

    fn rows<'a>(&self, _: Form, reply: Value<'a>) -> Option<Vec<Row<'a>>> {
        let [entities, relations] = ["entities", "relations"]
            .map(|name| reply.get(name).filter(|it| it.ty() == Type::Array));
        let row = |(key, pieces), element, list| Row {
            key,
            pieces,
            cells: vec![(element, list)],
            ..Row::default()
        };
        let mut rows = Vec::new();
        for given in entities?.elements() {
            let (parent, own) = (Some(rows.len()), row(entity(given).ok()?, given, entities));
            let (list, depends_on) = (given.get("observations"), vec![own.key.clone()]);
            rows.push(own);
            let elements = list.iter().flat_map(|list| list.elements());
            for (item, element) in
                observations(given, "name", "observations").ok()?.into_iter().zip(elements)
            {
                rows.push(Row {
                    parent,
                    depends_on: depends_on.clone(),
                    ..row(item, element, list)
                });
            }
        }
        for given in relations?.elements() {
            let depends_on = ["from", "to"]
                .iter()
                .map(|end| entity_key(given.get(end)?).ok())
                .collect::<Option<_>>()?;
            rows.push(Row { depends_on, ..row(relation(given).ok()?, given, relations) });
        }
        Some(rows)
    }

    /// Only the whole graph has the relations of an entity that is gone.
    fn fetch(&self, _: &Collection, _: Wanted<'_>, _: bool) -> Vec<Errand> {
        vec![Errand::post("read_graph".into(), json!({}))]
    }

    /// What depends on an entity goes before it, and comes after it.
    fn put_back(&self, _: &Collection, items: &[Placing<'_>]) -> Vec<Errand> {
        let call = |tool: &str, sort: &str, shape: fn(Json) -> Json| {
            let (.., name) = TOOLS.iter().find(|(name, ..)| *name == tool)?;
            let of_sort = items.iter().filter(|it| it.key.starts_with(&format!("[\"{sort}\"")));
            let values = of_sort
                .filter_map(|it| if tool.starts_with("delete") { it.present } else { it.value });
            let all: Vec<_> =
                values.filter_map(|json| serde_json::from_str(json).ok()).map(shape).collect();
            (!all.is_empty()).then(|| Errand::post(tool.into(), json!({ *name: all })))
        };
        let calls = [
            call("delete_relations", "relation", |it| it),
            call(
                "delete_observations",
                "observation",
                |it| json!({ "entityName": it.get("entityName"), "observations": [it.get("observation")] }),
            ),
            call("delete_entities", "entity", |it| json!(it.get("name"))),
            call(
                "create_entities",
                "entity",
                |it| json!({ "name": it.get("name"), "entityType": it.get("entityType"), "observations": [] }),
            ),
            call(
                "add_observations",
                "observation",
                |it| json!({ "entityName": it.get("entityName"), "contents": [it.get("observation")] }),
            ),
            call("create_relations", "relation", |it| it),
        ];
        calls.into_iter().flatten().collect()
    }

    fn has_pieces(&self) -> bool {
        true
    }

    fn next(&self, _: Value<'_>, _: usize, _: &Json) -> Option<Json> {
        None
    }

    fn is_serial(&self) -> bool {
        true
    }
}

fn entity_key(name: Value<'_>) -> Result<String, Refusal> {
    Ok(json!(["entity", string(Some(name), "an entity's name")?]).to_string())
}

/// The members of an object that are strings, and their texts.
fn members<'a>(
    object: Value<'a>,
    names: &[&'static str],
) -> Result<(Vec<Piece<'a>>, Vec<String>), Refusal> {
    let each = names.iter().map(|name| {
        let text = string(object.get(name), &format!("`{name}`"))?;
        Ok(((*name, object.get(name).unwrap_or(object)), text))
    });
    each.collect()
}

fn entity(given: Value<'_>) -> Parsed<'_> {
    let (pieces, texts) = members(given, &["name", "entityType"])?;
    Ok((json!(["entity", texts.first()]).to_string(), pieces))
}

fn relation(given: Value<'_>) -> Parsed<'_> {
    let (pieces, texts) = members(given, &["from", "to", "relationType"])?;
    Ok((json!(["relation", texts]).to_string(), pieces))
}

/// `name` and `texts` are the members that hold the entity's name and its observations.
fn observations<'a>(
    given: Value<'a>,
    name: &str,
    texts: &str,
) -> Result<Vec<(String, Vec<Piece<'a>>)>, Refusal> {
    let (entity, named) =
        (string(given.get(name), &format!("`{name}`"))?, given.get(name).unwrap_or(given));
    let each = list(given, texts)?.into_iter().map(|text| {
        let key = json!(["observation", entity, string(Some(text), "an observation")?]).to_string();
        Ok((key, vec![("entityName", named), ("observation", text)]))
    });
    each.collect()
}
