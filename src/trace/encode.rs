//! A record as the bytes of one leaf, or of several where it is too long.

use serde::Serialize;
use serde_json::{Map, Value};

/// A tile's entry has a 16-bit length. The rest is room for what the writer puts in front.
const MAX_BODY: usize = 65_535 - 128;

/// A record as JSON, still without its `seq`. What does not fit is in `continuations`.
#[derive(Debug)]
pub(super) struct Encoded {
    pub kind: &'static str,
    pub body: Vec<u8>,
    pub continuations: Vec<Vec<u8>>,
}

impl Encoded {
    pub fn new(kind: &'static str, record: &impl Serialize) -> serde_json::Result<Self> {
        let mut body = Vec::with_capacity(if kind == "outcome" { 256 } else { 1024 });
        serde_json::to_writer(&mut body, record)?;
        if body.len() <= MAX_BODY {
            return Ok(Self { kind, body, continuations: Vec::new() });
        }
        let mut bodies = split(serde_json::from_slice(&body)?).into_iter();
        let body = serde_json::to_vec(&bodies.next())?;
        let continuations =
            bodies.map(|body| serde_json::to_vec(&body)).collect::<Result<_, _>>()?;
        Ok(Self { kind, body, continuations })
    }

    pub fn len(&self) -> usize {
        self.continuations.iter().chain([&self.body]).map(|body| body.len() + 128).sum()
    }
}

/// Spreads a record over several. Scalars stay in the first; lists and maps run on, and a reader
/// joins them by their paths.
fn split(record: Map<String, Value>) -> Vec<Map<String, Value>> {
    let mut first = record;
    let mut elements = Vec::new();
    for (name, value) in &mut first {
        take_elements(value, &mut vec![name.clone()], &mut elements);
    }
    let mut room = MAX_BODY.saturating_sub(Value::Object(first.clone()).to_string().len());
    let (mut records, mut current) = (Vec::new(), first);
    for (path, element, in_list) in elements {
        let size =
            element.to_string().len() + path.iter().map(|name| name.len() * 2 + 8).sum::<usize>();
        if size > room {
            records.push(std::mem::take(&mut current));
            room = MAX_BODY;
        }
        room = room.saturating_sub(size);
        put(&mut current, &path, element, in_list);
    }
    records.push(current);
    records
}

type Element = (Vec<String>, Value, bool);

fn take_elements(value: &mut Value, path: &mut Vec<String>, into: &mut Vec<Element>) {
    match value {
        Value::Array(list) => {
            into.extend(list.drain(..).map(|element| (path.clone(), element, true)))
        }
        Value::Object(map) => {
            for (name, mut member) in std::mem::take(map) {
                path.push(name);
                match member {
                    Value::Array(_) => take_elements(&mut member, path, into),
                    _ => into.push((path.clone(), member, false)),
                }
                path.pop();
            }
        }
        _ => {}
    }
}

fn put(map: &mut Map<String, Value>, path: &[String], element: Value, in_list: bool) {
    let Some((name, rest)) = path.split_first() else { return };
    match (map.entry(name).or_insert(Value::Null), rest) {
        (Value::Array(list), []) => list.push(element),
        (slot, []) => *slot = if in_list { vec![element].into() } else { element },
        (Value::Object(inner), _) => put(inner, rest, element, in_list),
        (slot, _) => {
            let mut inner = Map::new();
            put(&mut inner, rest, element, in_list);
            *slot = inner.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_does_not_fit_continues_and_nothing_is_lost() {
        let ids: Vec<_> = (0..9000).map(|n| format!("a-rather-long-policy-id-{n}")).collect();
        let record = serde_json::json!({"a": 1, "policy_ids": ids, "shadow": {"n": 2, "ids": ids}});
        let encoded = Encoded::new("decision", &record).unwrap();
        let bodies: Vec<_> = [&encoded.body].into_iter().chain(&encoded.continuations).collect();
        assert!(bodies.iter().all(|body| body.len() <= MAX_BODY));
        let parts: Vec<Value> = bodies.iter().map(|b| serde_json::from_slice(b).unwrap()).collect();
        assert_eq!(parts[0]["a"], 1);
        for pointer in ["/policy_ids", "/shadow/ids"] {
            let lists = parts.iter().filter_map(|part| part.pointer(pointer)?.as_array());
            assert_eq!(lists.flatten().collect::<Vec<_>>(), ids.iter().collect::<Vec<_>>());
        }
    }
}
