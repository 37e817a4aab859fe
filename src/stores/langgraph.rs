//! The LangGraph Store. A collection is the first label of a namespace.

use http::Method;
use serde_json::{Value as Json, json};

use super::plan::{given, list, object, string};
use super::{
    Adapter, Collection, Errand, Form, PAGE, Placing, Plan, Request, Row, Select, Wanted, When,
    malformed, unknown_route,
};
use crate::call::{Action, Code, Refusal};
use crate::json::{Type, Value};

pub(super) struct LangGraph;

impl Adapter for LangGraph {
    fn plan(&self, request: &Request<'_>) -> Result<Plan, Refusal> {
        match (request.method, request.steps) {
            ("GET", ["ok" | "info"]) => Ok(Plan::protocol()),
            ("PUT", ["store", "items"]) => {
                let (body, (labels, key)) = (request.object()?, named(request.object()?)?);
                if body.get("key").is_some_and(|key| key.raw() == r#""""#) {
                    return Err(malformed(
                        "`key` may not be empty, since the store could not read it back",
                    ));
                }
                let mut plan = Plan::new(Action::Write, Some(collection(&labels)));
                plan.write(
                    Select::Key(key),
                    &[("", object(body.get("value"), "`value`")?)],
                    When::Always,
                    false,
                )?;
                for edit in plan.entries.iter_mut().filter_map(|entry| entry.edit.as_mut()) {
                    edit.fields = edit.fields.take().map(|fields| fields.respelt(as_given_back));
                }
                plan.rest(body, &["namespace", "key", "value", "index", "ttl"]);
                Ok(plan)
            }
            ("DELETE", ["store", "items"]) => {
                let (labels, key) = named(request.object()?)?;
                let mut plan = Plan::new(Action::Delete, Some(collection(&labels)));
                plan.delete(Select::Key(key), &[]).map(|()| plan)
            }
            ("GET", ["store", "items"]) => {
                let mut given = url::form_urlencoded::parse(request.query.as_bytes())
                    .filter(|(name, _)| name == "namespace");
                let (namespace, None) = (given.next().unwrap_or_default().1, given.next()) else {
                    return Err(Refusal::new(Code::Ambiguous, "`namespace` is given twice"));
                };
                let labels: Vec<_> = namespace.split_terminator('.').map(str::to_owned).collect();
                Ok(Plan {
                    form: Some(Form::One),
                    ..Plan::new(Action::Read, Some(collection(&labels)))
                })
            }
            ("POST", ["store", "items", "search"]) => {
                let body = request.object()?;
                let mut plan =
                    Plan::new(Action::Read, Some(collection(&labels(body, "namespace_prefix")?)));
                plan.form = Some(Form::List);
                plan.rest(body, &["namespace_prefix", "limit", "offset", "refresh_ttl"]);
                Ok(plan)
            }
            ("POST", ["store", "namespaces"]) => {
                let mut prefix = labels(request.object()?, "prefix")?;
                prefix
                    .truncate(prefix.iter().position(|label| label == "*").unwrap_or(prefix.len()));
                Ok(Plan { is_summary: true, ..Plan::new(Action::Read, Some(collection(&prefix))) })
            }
            _ => Err(unknown_route()),
        }
    }

    fn rows<'a>(&self, form: Form, reply: Value<'a>) -> Option<Vec<Row<'a>>> {
        let row = |item: Value<'a>, list| {
            let (labels, key) = named(item).ok()?;
            let (pieces, cells) = (vec![("", item.get("value")?)], vec![(item, list)]);
            Some(Row {
                key,
                collection: labels.into_iter().next(),
                pieces,
                cells,
                ..Row::default()
            })
        };
        match form {
            Form::One if reply.ty() == Type::Null => Some(Vec::new()),
            Form::One => Some(vec![row(reply, None)?]),
            _ => given(reply, "items")
                .and_then(|list| list.elements().map(|item| row(item, Some(list))).collect()),
        }
    }

    fn put_back(&self, _: &Collection, items: &[Placing<'_>]) -> Vec<Errand> {
        let one = |item: &Placing<'_>| {
            let (labels, key): (Json, Json) = serde_json::from_str(item.key).ok()?;
            let (method, value) = item.value.map_or((Method::DELETE, String::new()), |it| {
                (Method::PUT, format!(r#","value":{it}"#))
            });
            Some(Errand {
                method,
                ..Errand::post(
                    "/store/items".into(),
                    format!(r#"{{"namespace":{labels},"key":{key}{value}}}"#),
                )
            })
        };
        items.iter().filter_map(one).collect()
    }

    fn fetch(&self, collection: &Collection, wanted: Wanted<'_>, _: bool) -> Vec<Errand> {
        let one = |key: &&str| {
            let (labels, key): (Vec<String>, String) = serde_json::from_str(key).ok()?;
            // The store has no such item, and has its own words for a write of one.
            (!(key.is_empty() || labels.is_empty() || labels.iter().any(String::is_empty)))
                .then_some(())?;
            let mut query = url::form_urlencoded::Serializer::new(String::new());
            query.extend_pairs([
                ("namespace", &*labels.join(".")),
                ("key", &key),
                ("refresh_ttl", "false"),
            ]);
            Some(Errand { query: Some(query.finish()), ..Errand::get("/store/items".into()) })
        };
        match wanted {
            Wanted::Keys(keys) => keys.iter().filter_map(one).collect(),
            Wanted::Matching(_, start) => {
                let (prefix, offset) =
                    (Vec::from_iter(&collection.name), start.as_u64().unwrap_or(0));
                let body = json!({ "namespace_prefix": prefix, "limit": PAGE, "offset": offset, "refresh_ttl": false });
                vec![Errand::post("/store/items/search".into(), body)]
            }
        }
    }
}

/// An item's key has all of its namespace, so the collection needs no id.
fn collection(labels: &[String]) -> Collection {
    Collection { name: labels.first().cloned(), ..Collection::default() }
}

/// The server keeps a namespace as its labels with dots between them.
fn labels(object: Value<'_>, name: &str) -> Result<Vec<String>, Refusal> {
    let each =
        list(object, name)?.into_iter().map(|label| string(Some(label), "a namespace's label"));
    let labels: Vec<_> = each.collect::<Result<_, _>>()?;
    Ok(labels.iter().flat_map(|label| label.split('.')).map(str::to_owned).collect())
}

/// An item's namespace, and the key that tells it from all others.
fn named(item: Value<'_>) -> Result<(Vec<String>, String), Refusal> {
    let (labels, key) = (labels(item, "namespace")?, string(item.get("key"), "`key`")?);
    if labels.iter().chain([&key]).any(|text| as_given_back(text) != *text) {
        return Err(malformed(
            "a namespace or a key may not have NUL or its escape, which the store would change",
        ));
    }
    let key = json!([labels, key]).to_string();
    Ok((labels, key))
}

/// The server gives U+FFFD for NUL, even where that is only spelt out.
fn as_given_back(text: &str) -> String {
    text.replace('\0', "\u{FFFD}").replace(r"\u0000", r"\ufffd")
}
