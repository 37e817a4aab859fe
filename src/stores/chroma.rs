//! Chroma's v2 API. Items are columns of parallel lists, and every write to one merges.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Value as Json, json};

use super::plan::{given, json, list, string};
use super::{
    Adapter, Collection, Errand, Form, PAGE, Placing, Plan, Request, Row, Select, Wanted, When,
    decode, encode, joined, malformed, members_of, unknown_route,
};
use crate::call::{Action, Refusal};
use crate::json::{Type, Value};

pub(super) struct Chroma;

/// The columns that hold content, each with the name of its piece.
const COLUMNS: [(&str, &str); 3] =
    [("documents", "document"), ("metadatas", "metadata"), ("uris", "uri")];
const FILTERS: [&str; 2] = ["where", "where_document"];

impl Adapter for Chroma {
    fn plan(&self, request: &Request<'_>) -> Result<Plan, Refusal> {
        let (base, rest) = match (request.method, request.steps) {
            (
                _,
                ["api", "v2", "tenants", tenant, "databases", database, "collections", rest @ ..],
            ) => (collections(tenant, database), rest),
            (
                "GET",
                ["api", "v2", "heartbeat" | "healthcheck" | "version" | "pre-flight-checks"],
            )
            | ("GET", ["api", "v2", "auth", "identity"] | ["api", "v2", "tenants", _])
            | (
                "GET",
                ["api", "v2", "tenants", _, "databases", _]
                | ["api", "v2", "tenants", _, "databases", _, "collections_count"],
            ) => {
                return Ok(Plan::protocol());
            }
            _ => return Err(unknown_route()),
        };
        let within = |action, path| Plan {
            look_up: Some(Errand::get(path)),
            ..Plan::new(action, Some(Collection::default()))
        };
        let by_id = |action, id: &str| within(action, format!("{base}/by-id/{id}"));
        match (request.method, rest) {
            ("GET", [] | [_] | ["by-id", _]) => Ok(Plan::protocol()),
            ("POST", []) => {
                let body = request.object()?;
                let named = Collection {
                    name: Some(string(body.get("name"), "`name`")?),
                    ..Collection::default()
                };
                let mut plan = Plan { creates: true, ..Plan::new(Action::Write, Some(named)) };
                plan.text(given(body, "metadata"));
                Ok(plan)
            }
            ("DELETE", [name]) => {
                let mut plan = within(Action::Delete, format!("{base}/{}", encode(&decode(name))));
                plan.delete(Select::Filter(Json::Null), &[]).map(|()| plan)
            }
            ("GET", [id, "count"]) => Ok(Plan { is_summary: true, ..by_id(Action::Read, id) }),
            ("POST", [id, route @ ("get" | "query")]) => {
                let mut plan = by_id(Action::Read, id);
                plan.form = Some(if *route == "get" { Form::List } else { Form::Lists });
                plan.rest(
                    request.object()?,
                    &["ids", "limit", "offset", "include", "query_embeddings", "n_results"],
                );
                Ok(plan)
            }
            ("POST", [id, "add"]) => {
                write(by_id(Action::Write, id), request.object()?, When::Absent)
            }
            ("POST", [id, "upsert"]) => {
                write(by_id(Action::Write, id), request.object()?, When::Always)
            }
            ("POST", [id, "update"]) => {
                write(by_id(Action::Write, id), request.object()?, When::Present)
            }
            ("POST", [id, "delete"]) => delete(by_id(Action::Delete, id), request.object()?),
            _ => Err(unknown_route()),
        }
    }

    fn rows<'a>(&self, form: Form, reply: Value<'a>) -> Option<Vec<Row<'a>>> {
        let columns = reply
            .members()
            .filter(|(name, column)| column.ty() == Type::Array && name.raw() != r#""include""#);
        // For each query, its part of each column.
        let mut queries: Vec<Vec<_>> = Vec::new();
        for (name, column) in columns {
            let parts: Vec<_> =
                if form == Form::Lists { column.elements().collect() } else { vec![column] };
            queries.resize(queries.len().max(parts.len()), Vec::new());
            queries.iter_mut().zip(parts).for_each(|(query, part)| query.push((name, part)));
        }
        let mut rows = Vec::new();
        for columns in queries {
            let (_, ids) = columns.iter().find(|(name, _)| name.raw() == r#""ids""#)?;
            let row = |id: Value<'_>| Some(Row { key: id.as_str()?.into(), ..Row::default() });
            let mut found: Vec<_> = ids.elements().map(row).collect::<Option<_>>()?;
            for (name, column) in columns.iter().filter(|(_, column)| column.ty() != Type::Null) {
                let name = name.as_str()?;
                (column.elements().count() == found.len()).then_some(())?;
                for (row, cell) in found.iter_mut().zip(column.elements()) {
                    row.cells.push((cell, Some(*column)));
                    row.pieces.extend(
                        COLUMNS
                            .iter()
                            .filter(|(column, _)| *column == name)
                            .map(|(_, piece)| (*piece, cell)),
                    );
                    row.vector = row.vector.or((name == "embeddings").then_some(cell));
                }
            }
            rows.append(&mut found);
        }
        reply.get("ids").map(|_| rows)
    }

    fn fetch(&self, collection: &Collection, wanted: Wanted<'_>, vectors: bool) -> Vec<Errand> {
        let include: Vec<_> =
            COLUMNS.iter().map(|(name, _)| *name).chain(vectors.then_some("embeddings")).collect();
        let body = match wanted {
            Wanted::Keys(ids) => json!({ "ids": ids, "include": include }),
            Wanted::Matching(filter, start) => {
                let [ids, fields, text] =
                    ["ids", "where", "where_document"].map(|name| filter.get(name));
                json!({ "ids": ids, "where": fields, "where_document": text, "limit": PAGE, "offset": start, "include": include })
            }
        };
        vec![Errand::post(format!("{}/get", collection.path), body)]
    }

    /// An upsert merges. A null takes a key of the metadata away, and nothing takes a document away.
    fn put_back(&self, collection: &Collection, items: &[Placing<'_>]) -> Vec<Errand> {
        fn piece<'a>(json: Option<&'a str>, name: &str) -> &'a str {
            members_of(json.unwrap_or_default()).get(name).map_or("null", |it| it.get())
        }
        let loses = |item: &Placing<'_>, name| {
            piece(item.value, name) == "null" && piece(item.present, name) != "null"
        };
        let gone: Vec<_> = items
            .iter()
            .filter(|it| it.value.is_none() || loses(it, "document") || loses(it, "uri"))
            .map(|it| it.key)
            .collect();
        let kept: Vec<_> = items.iter().filter(|it| it.value.is_some()).collect();
        let metadata = |item: &&Placing<'_>| {
            let now =
                members_of(piece(item.present.filter(|_| !gone.contains(&item.key)), "metadata"));
            let mut all: BTreeMap<_, _> =
                now.into_keys().map(|name| (name, RawValue::NULL)).collect();
            all.append(&mut members_of(piece(item.value, "metadata")));
            serde_json::to_string(&Some(all).filter(|all| !all.is_empty())).unwrap_or_default()
        };
        let upsert = format!(
            r#"{{"ids":{},"embeddings":{},"documents":{},"uris":{},"metadatas":{}}}"#,
            joined(kept.iter().map(|it| json!(it.key).to_string())),
            joined(kept.iter().map(|it| it.vector.unwrap_or("null"))),
            joined(kept.iter().map(|it| piece(it.value, "document"))),
            joined(kept.iter().map(|it| piece(it.value, "uri"))),
            joined(kept.iter().map(metadata)),
        );
        let each = [
            ("delete", json!({ "ids": gone }).to_string(), gone.len()),
            ("upsert", upsert, kept.len()),
        ];
        let each = each.into_iter().filter(|(.., count)| *count > 0);
        each.map(|(route, body, _)| Errand::post(format!("{}/{route}", collection.path), body))
            .collect()
    }

    fn has_pieces(&self) -> bool {
        true
    }

    fn catalogue(&self, database: Option<&str>) -> Option<Errand> {
        let given = database.map(|both| both.split_once('/').unwrap_or(("default_tenant", both)));
        let (tenant, database) = given.unwrap_or(("default_tenant", "default_database"));
        Some(Errand::get(collections(&encode(tenant), &encode(database))))
    }

    fn collections(&self, reply: &Json) -> Option<Vec<Collection>> {
        let each = reply.as_array().map_or(std::slice::from_ref(reply), Vec::as_slice).iter();
        let read = |about: &Json| {
            let [name, id, tenant, database] =
                ["name", "id", "tenant", "database"].map(|key| about.get(key)?.as_str());
            let path =
                format!("{}/{}", collections(&encode(tenant?), &encode(database?)), encode(id?));
            Some(Collection { name: Some(name?.into()), id: id?.into(), path })
        };
        each.map(read).collect()
    }
}

fn collections(tenant: &str, database: &str) -> String {
    format!("/api/v2/tenants/{tenant}/databases/{database}/collections")
}

fn write(mut plan: Plan, body: Value<'_>, when: When) -> Result<Plan, Refusal> {
    let ids = list(body, "ids")?;
    let mut columns = Vec::new();
    for (name, piece) in COLUMNS {
        let cells = list(body, name)?;
        if given(body, name).is_some() && cells.len() != ids.len() {
            return Err(malformed(format!("`{name}` and `ids` differ in length")));
        }
        columns.push((piece, cells));
    }
    for (index, id) in ids.into_iter().enumerate() {
        let cells = columns.iter().filter_map(|(piece, cells)| Some((*piece, *cells.get(index)?)));
        let pieces: Vec<_> = cells.filter(|(_, cell)| cell.ty() != Type::Null).collect();
        // The server takes these for the document or the URI, and hides them from reads.
        let is_reserved =
            |(key, _): (Value<'_>, _)| key.as_str().is_some_and(|key| key.starts_with("chroma:"));
        if pieces.iter().any(|(_, cell)| cell.members().any(is_reserved)) {
            return Err(malformed("a metadata key may not start with `chroma:`"));
        }
        plan.write(Select::Key(string(Some(id), "an id")?), &pieces, when.clone(), true)?;
    }
    plan.rest(body, &["ids", "embeddings", "documents", "metadatas", "uris"]);
    Ok(plan)
}

fn delete(mut plan: Plan, body: Value<'_>) -> Result<Plan, Refusal> {
    let filters: Vec<_> =
        FILTERS.iter().filter_map(|name| Some(("", given(body, name)?))).collect();
    if filters.is_empty() {
        for id in list(body, "ids")? {
            plan.delete(Select::Key(string(Some(id), "an id")?), &[])?;
        }
    } else {
        plan.delete(Select::Filter(json(body)?), &filters)?;
    }
    plan.is_loose = given(body, "limit").is_some();
    plan.rest(body, &["ids", "where", "where_document", "limit"]);
    Ok(plan)
}
