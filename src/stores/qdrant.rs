//! Qdrant's REST API. An item's value is a point's payload.

use std::collections::HashSet;

use http::Method;
use serde_json::{Value as Json, json};

use super::plan::{Piece, given, json, list, object, string};
use super::{
    Adapter, Collection, Edit, Errand, Fields, Form, PAGE, Placing, Plan, Request, Row, Select,
    Wanted, When, decode, encode, joined, malformed, unknown_route,
};
use crate::call::{Action, Code, Refusal};
use crate::json::{Type, Value};

pub(super) struct Qdrant;

/// These reach into another collection, or make a write depend on what the gateway does not see.
const REFUSED: [&str; 3] = ["lookup_from", "with_lookup", "update_filter"];

impl Adapter for Qdrant {
    fn plan(&self, request: &Request<'_>) -> Result<Plan, Refusal> {
        let (name, rest) = match (request.method, request.steps) {
            (_, ["collections", "aliases", ..]) => return Err(unknown_route()),
            (
                "GET",
                []
                | ["healthz" | "livez" | "readyz" | "collections"]
                | ["collections", _]
                | ["collections", _, "exists"],
            ) => {
                return Ok(Plan::protocol());
            }
            (_, ["collections", name, rest @ ..]) => (decode(name), rest),
            _ => return Err(unknown_route()),
        };
        let mut plan = Plan::new(Action::Write, Some(collection(&name)));
        let operation = match (request.method, rest) {
            ("PUT", []) => {
                if given(request.object()?, "init_from").is_some() {
                    return Err(refuse("`init_from`"));
                }
                plan.text(given(request.object()?, "metadata"));
                return Ok(Plan { creates: true, ..plan });
            }
            ("PUT", ["index"]) => {
                plan.text(request.body);
                return Ok(plan);
            }
            ("DELETE", []) => {
                plan.delete(Select::Filter(Json::Null), &[])?;
                return Ok(Plan { action: Action::Delete, ..plan });
            }
            ("GET", ["points", _]) => {
                return Ok(Plan { action: Action::Read, form: Some(Form::One), ..plan });
            }
            (
                "POST",
                ["points"] | ["points", "scroll" | "query" | "search" | "recommend" | "discover"],
            ) => return read(plan, request, Some(Form::List)),
            ("POST", ["points", "query" | "search" | "recommend" | "discover", "batch"]) => {
                return read(plan, request, Some(Form::Lists));
            }
            ("POST", ["points", "query" | "search" | "recommend", "groups"]) => {
                return read(plan, request, Some(Form::Groups));
            }
            ("POST", ["points", "count"]) => return read(plan, request, None),
            ("POST", ["points", "batch"]) => return batch(plan, request.object()?),
            ("PUT", ["points"]) => "upsert",
            ("POST", ["points", "delete"]) => "delete",
            ("POST", ["points", "payload"]) => "set_payload",
            ("PUT", ["points", "payload"]) => "overwrite_payload",
            ("POST", ["points", "payload", "delete"]) => "delete_payload",
            ("POST", ["points", "payload", "clear"]) => "clear_payload",
            ("PUT", ["points", "vectors"]) => "update_vectors",
            ("POST", ["points", "vectors", "delete"]) => "delete_vectors",
            _ => return Err(unknown_route()),
        };
        plan.action = if operation == "delete" { Action::Delete } else { Action::Write };
        change(&mut plan, operation, request.object()?).map(|()| plan)
    }

    fn rows<'a>(&self, form: Form, reply: Value<'a>) -> Option<Vec<Row<'a>>> {
        let row = |point: Value<'a>, list| {
            let pieces = Vec::from_iter(given(point, "payload").map(|payload| ("", payload)));
            let (key, vector) = (id(point.get("id")?).ok()?, given(point, "vector"));
            Some(Row { key, pieces, vector, cells: vec![(point, list)], ..Row::default() })
        };
        let points = |holder: Value<'a>| -> Option<Vec<Row<'a>>> {
            let list = holder.get("points").or(holder.get("hits")).unwrap_or(holder);
            (list.ty() == Type::Array)
                .then(|| list.elements().map(|point| row(point, Some(list))).collect())?
        };
        let (result, mut rows) = (reply.get("result")?, Vec::new());
        match form {
            Form::One => rows.push(row(result, None)?),
            Form::List => rows = points(result)?,
            Form::Lists => {
                result.elements().try_for_each(|one| points(one).map(|more| rows.extend(more)))?
            }
            Form::Groups => {
                let groups = result.get("groups")?;
                for group in groups.elements() {
                    // A group's id is a value of its points, so it stands or falls with the first.
                    let (first, mut hits) = (rows.len(), points(group)?.into_iter());
                    rows.push(Row {
                        echo: group.get("id"),
                        cells: vec![(group, Some(groups))],
                        ..hits.next()?
                    });
                    rows.extend(hits.map(|hit| Row { parent: Some(first), ..hit }));
                }
            }
        }
        Some(rows)
    }

    fn fetch(&self, collection: &Collection, wanted: Wanted<'_>, vectors: bool) -> Vec<Errand> {
        let (route, body) = match wanted {
            Wanted::Keys(keys) => {
                let ids: Vec<_> = keys.iter().map(|key| id_of(key)).collect();
                ("points", json!({ "ids": ids, "with_payload": true, "with_vector": vectors }))
            }
            Wanted::Matching(filter, start) => (
                "points/scroll",
                json!({ "filter": filter, "limit": PAGE, "offset": start, "with_payload": true, "with_vector": vectors }),
            ),
        };
        vec![Errand::post(format!("{}/{route}", collection.path), body)]
    }

    fn put_back(&self, collection: &Collection, items: &[Placing<'_>]) -> Vec<Errand> {
        let point = |item: &Placing<'_>| match item.value {
            Some(payload) => format!(
                r#"{{"id":{},"vector":{},"payload":{payload}}}"#,
                id_of(item.key),
                item.vector.unwrap_or("{}")
            ),
            None => id_of(item.key).to_string(),
        };
        let (kept, gone): (Vec<_>, Vec<_>) = items.iter().partition(|it| it.value.is_some());
        let each = [(Method::POST, "points/delete", gone), (Method::PUT, "points", kept)];
        let errand = |(method, route, items): (_, _, Vec<_>)| Errand {
            method,
            query: self.write_query(None),
            ..Errand::post(
                format!("{}/{route}", collection.path),
                format!(r#"{{"points":{}}}"#, joined(items.into_iter().map(point))),
            )
        };
        each.into_iter().filter(|(.., items)| !items.is_empty()).map(errand).collect()
    }

    fn next(&self, reply: Value<'_>, _: usize, _: &Json) -> Option<Json> {
        json(given(reply.get("result")?, "next_page_offset")?).ok()
    }

    fn catalogue(&self, _: Option<&str>) -> Option<Errand> {
        Some(Errand::get("/collections".into()))
    }

    fn collections(&self, reply: &Json) -> Option<Vec<Collection>> {
        let all = reply.pointer("/result/collections")?.as_array()?.iter();
        all.map(|about| about.get("name")?.as_str().map(collection)).collect()
    }

    /// Without it, the next write's look at an item could be too early.
    fn write_query(&self, given: Option<&str>) -> Option<String> {
        let others = url::form_urlencoded::parse(given.unwrap_or_default().as_bytes())
            .filter(|(name, _)| name != "wait");
        Some(
            url::form_urlencoded::Serializer::new(String::new())
                .extend_pairs(others)
                .append_pair("wait", "true")
                .finish(),
        )
    }
}

fn collection(name: &str) -> Collection {
    Collection {
        name: Some(name.into()),
        id: name.into(),
        path: format!("/collections/{}", encode(name)),
    }
}

fn id_of(key: &str) -> Json {
    key.parse::<u64>().map_or(json!(key), Json::from)
}

/// As replies spell it.
fn id(given: Value<'_>) -> Result<String, Refusal> {
    let uuid = given.as_str().and_then(|text| {
        let digits =
            text.to_ascii_lowercase().trim_start_matches("urn:uuid:").replace(['-', '{', '}'], "");
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| digits.get(group));
        hex::decode(&digits).ok().filter(|bytes| bytes.len() == 16)?;
        Some(groups.into_iter().collect::<Option<Vec<_>>>()?.join("-"))
    });
    let number = given.raw().parse::<u64>().ok().map(|number| number.to_string());
    uuid.or(number).ok_or_else(|| {
        malformed("a point's id must be a UUID, or a whole number that is not negative")
    })
}

/// Visits every member at any depth, and goes into those that `visit` does not take.
fn walk<'a>(value: Value<'a>, visit: &mut dyn FnMut(&str, Value<'a>) -> bool) {
    value.elements().for_each(|element| walk(element, visit));
    for (name, member) in value.members().filter(|(_, member)| member.ty() != Type::Null) {
        if !visit(&name.as_str().unwrap_or_default(), member) {
            walk(member, visit);
        }
    }
}

/// What a filter matches, and the texts that the server is to embed.
fn texts<'a>(within: Option<Value<'a>>) -> Vec<Value<'a>> {
    let mut found = Vec::new();
    within.inspect(|value| {
        walk(*value, &mut |name, member| {
            let is_text = name == "match" || (name == "text" && member.ty() == Type::String);
            found.extend(is_text.then_some(member));
            is_text
        })
    });
    found
}

/// The server takes either name.
fn vector(point: Value<'_>) -> Option<Value<'_>> {
    given(point, "vector").or(given(point, "vectors"))
}

fn refuse(name: &str) -> Refusal {
    Refusal::new(Code::UnknownTool, format!("the gateway cannot follow {name}, so it is refused"))
}

/// The member that a path of one step names.
fn top_level(path: &str) -> Result<String, Refusal> {
    let quoted = path.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
    let is_one = quoted.map_or(!path.contains(['.', '[', '"']), |name| !name.contains('"'));
    is_one
        .then(|| quoted.unwrap_or(path).to_owned())
        .ok_or_else(|| refuse("a write to a nested key"))
}

fn read(mut plan: Plan, request: &Request<'_>, form: Option<Form>) -> Result<Plan, Refusal> {
    let (body, mut refused) = (request.object()?, None);
    (plan.action, plan.form, plan.is_summary) = (Action::Read, form, form.is_none());
    walk(body, &mut |name, member| {
        refused = refused.take().or(REFUSED.contains(&name).then(|| format!("`{name}`")));
        if name == "with_payload" && member.ty() != Type::Boolean {
            plan.is_partial = true;
            let lists = member.members().map(|(_, list)| list).chain([member]);
            // Part of a field could not be told from a field that was changed.
            if lists
                .flat_map(Value::elements)
                .any(|path| top_level(&path.as_str().unwrap_or_default()).is_err())
            {
                refused = Some("a nested path in `with_payload`".into());
            }
        }
        false
    });
    // A group's id is a value of its points, so all of theirs must be there to be checked.
    if form == Some(Form::Groups) && body.get("with_payload").is_none_or(|it| it.raw() != "true") {
        refused = refused.or(Some("groups without `with_payload: true`".into()));
    }
    plan.text(texts(Some(body)));
    refused.map_or(Ok(plan), |what| Err(refuse(&what)))
}

fn batch(mut plan: Plan, body: Value<'_>) -> Result<Plan, Refusal> {
    for operation in list(body, "operations")? {
        let mut members = object(Some(operation), "an operation")?.members();
        let (Some((name, body)), None) = (members.next(), members.next()) else {
            return Err(malformed("an operation has exactly one member"));
        };
        if given(body, "filter").is_some() {
            return Err(refuse("a filter within a batch"));
        }
        change(&mut plan, &name.as_str().unwrap_or_default(), object(Some(body), "an operation")?)?;
    }
    plan.is_stepwise = true;
    plan.action = plan.entries.first().map_or(Action::Write, |first| first.action.clone());
    Ok(plan)
}

fn change(plan: &mut Plan, operation: &str, body: Value<'_>) -> Result<(), Refusal> {
    if given(body, "update_filter").is_some() {
        return Err(refuse("`update_filter`"));
    } else if given(body, "key").is_some() {
        return Err(refuse("a write to a nested key"));
    }
    let payload = || Ok::<_, Refusal>([("", object(body.get("payload"), "`payload`")?)]);
    let (pieces, fields, merges): (Vec<Piece<'_>>, _, _) = match operation {
        "upsert" => return upsert(plan, body),
        "update_vectors" => {
            plan.is_stepwise = true;
            for point in list(body, "points")? {
                let key = id(object(Some(point), "a point")?.get("id").unwrap_or(point))?;
                plan.write(Select::Key(key), &[], When::Present, true)?;
                plan.text(texts(vector(point)));
            }
            return Ok(());
        }
        "delete" => (Vec::new(), None, false),
        "set_payload" | "overwrite_payload" => {
            let fields =
                Fields::of(&payload()?).ok_or_else(|| malformed("a number is out of range"))?;
            (payload()?.into(), Some(fields), operation == "set_payload")
        }
        "delete_payload" => {
            let names =
                list(body, "keys")?.into_iter().map(|key| top_level(&string(Some(key), "a key")?));
            let names: Vec<_> = names.collect::<Result<_, _>>()?;
            (Vec::new(), Some(Fields::removing(names)), true)
        }
        "clear_payload" | "delete_vectors" => {
            (Vec::new(), Some(Fields::default()), operation == "delete_vectors")
        }
        _ => return Err(unknown_route()),
    };
    let selects: Vec<_> = match (given(body, "points"), given(body, "filter")) {
        (Some(_), None) => list(body, "points")?
            .into_iter()
            .map(|it| id(it).map(Select::Key))
            .collect::<Result<_, _>>()?,
        (None, Some(filter)) => vec![Select::Filter(json(filter)?)],
        _ => return Err(malformed("give either `points` or `filter`")),
    };
    Plan::check_repeats(selects.len(), fields.as_ref().map_or(0, Fields::bytes))?;
    plan.is_stepwise |= fields.is_some();
    let (action, when) = if fields.is_some() {
        (Action::Write, When::Present)
    } else {
        (Action::Delete, When::Always)
    };
    for select in selects {
        plan.push(
            action.clone(),
            &pieces,
            Edit {
                select,
                when: when.clone(),
                fields: fields.clone(),
                merges,
                depends_on: Vec::new(),
            },
        )?;
    }
    plan.text(texts(given(body, "filter")));
    Ok(())
}

fn upsert(plan: &mut Plan, body: Value<'_>) -> Result<(), Refusal> {
    let when = match given(body, "update_mode")
        .map(Value::as_str)
        .map(Option::unwrap_or_default)
        .as_deref()
    {
        None | Some("upsert") => When::Always,
        Some("insert_only") => When::Absent,
        Some("update_only") => When::Present,
        Some(_) => return Err(refuse("this `update_mode`")),
    };
    let points: Vec<_> = match (given(body, "points"), given(body, "batch")) {
        (Some(_), None) => {
            let each =
                list(body, "points")?.into_iter().map(|point| object(Some(point), "a point"));
            let each = each.map(|point| {
                point.map(|it| (it.get("id").unwrap_or(it), given(it, "payload"), vector(it)))
            });
            each.collect::<Result<_, _>>()?
        }
        (None, Some(batch)) => {
            let (ids, payloads) =
                (list(object(Some(batch), "`batch`")?, "ids")?, list(batch, "payloads")?);
            if given(batch, "payloads").is_some() && payloads.len() != ids.len() {
                return Err(malformed("`payloads` and `ids` differ in length"));
            }
            plan.text(texts(batch.get("vectors")));
            let payload =
                |index| payloads.get(index).copied().filter(|it: &Value<'_>| it.ty() != Type::Null);
            ids.into_iter().enumerate().map(|(index, id)| (id, payload(index), None)).collect()
        }
        _ => return Err(malformed("give either `points` or `batch`")),
    };
    let mut ids = HashSet::new();
    for (given, payload, vector) in points {
        if when == When::Absent && !ids.insert(id(given)?) {
            return Err(refuse("an id that is given twice with `insert_only`"));
        }
        let pieces = Vec::from_iter(payload.map(|payload| ("", payload)));
        plan.write(Select::Key(id(given)?), &pieces, when.clone(), false)?;
        plan.text(texts(vector));
    }
    Ok(())
}
