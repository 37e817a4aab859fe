//! One spelling for arguments that mean the same, so that a retry is known for one.

use super::{Item, Part, Place};
use crate::json::{Scaled, Type, Value};

/// When two numbers are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Numbers {
    AsSpelt,
    /// `7`, `7.0` and `"7"` are one.
    ByValue,
    /// In what is declared as text, `7` and `"7"` are one, and `"1.10"` is not `"1.1"`.
    WholeByValue,
}

impl Item {
    /// Pieces that are equal exactly when two items have the same arguments. The order of fields,
    /// white space, JSON escapes and a multipart boundary do not count.
    pub fn canonical(&self, numbers: Numbers) -> Vec<Vec<u8>> {
        let rider = self.judged_as.as_ref().map(|(action, _)| action.name()).unwrap_or_default();
        let parts = self.parts.iter().filter(|part| part.place != Place::Envelope);
        let mut pieces: Vec<_> = parts.map(|part| (part.place, of_part(part, numbers))).collect();
        // The members of an MCP message are parts of their own, in any order.
        pieces.sort_by(|a, b| match (a.0, b.0) {
            (Place::Body, Place::Body) => a.1.cmp(&b.1),
            _ => (a.0 as u8).cmp(&(b.0 as u8)),
        });
        // The same key is another item for another owner.
        let [key, hash] = [&self.key, &self.memory_key].map(|it| it.as_deref().unwrap_or_default());
        let resource = self.resource.as_ref().map_or("", |resource| resource.name());
        let named = [rider, resource, key, hash].map(|name| name.into());
        let parts = pieces.into_iter().map(|(place, bytes)| [&[place as u8], &bytes[..]].concat());
        named.into_iter().chain(parts).chain([Vec::new()]).collect()
    }
}

fn of_part(part: &Part, numbers: Numbers) -> Vec<u8> {
    if part.is_form() && numbers == Numbers::AsSpelt {
        let mut fields: Vec<_> = part.raw().split(|&byte| byte == b'&').collect();
        // Some servers split at `;` too. Fields that any server could take for one keep their order.
        if !part.raw().contains(&b';') {
            fields.sort_by_cached_key(|field| {
                let name = url::form_urlencoded::parse(field).next().unwrap_or_default().0;
                fold(
                    name.trim_start_matches(['[', ']', ' '])
                        .split(['[', '.', '\0'])
                        .next()
                        .unwrap_or_default(),
                )
                .split(['_', ' '])
                .next()
                .map(str::to_owned)
            });
        }
        return [b"f", &fields.join(&b'&')[..]].concat();
    }
    let mut out = Vec::new();
    match (part.arguments(), part.boundary()) {
        (Some(arguments), _) => {
            out.push(b'j');
            canonical(arguments.root, numbers, &mut out);
        }
        (None, Some(boundary)) => {
            out.push(b'm');
            let (marker, mut start) = (format!("--{boundary}"), 0);
            for end in memchr::memmem::find_iter(part.raw(), &marker).chain([part.raw().len()]) {
                // Elsewhere than at the start of a line, it is content.
                if end == 0 || end == part.raw().len() || part.raw().get(end - 1) == Some(&b'\n') {
                    let section = part.raw().get(start..end).unwrap_or_default();
                    out.extend((section.len() as u64).to_be_bytes().iter().chain(section));
                    start = end + marker.len();
                }
            }
        }
        (None, None) => out.extend(b"b".iter().chain(part.raw())),
    }
    out
}

fn fold(name: &str) -> String {
    name.to_uppercase().to_lowercase()
}

/// Writes JSON with its keys sorted, no white space, and the fewest escapes.
pub fn canonical(value: Value<'_>, numbers: Numbers, out: &mut Vec<u8>) {
    let text = value.as_str();
    let number = Scaled::parse(text.as_deref().unwrap_or(value.raw()), 9).and_then(Scaled::exact);
    let counts = match (numbers, &text) {
        (Numbers::WholeByValue, Some(text)) => text.bytes().all(|byte| byte.is_ascii_digit()),
        _ => numbers != Numbers::AsSpelt,
    };
    // A larger one may have been cut off.
    let number = number.filter(|it| counts && it.abs() < 10_i128.pow(35));
    match (value.ty(), text) {
        _ if let Some(number) = number => out.extend(format!("#{number}").bytes()),
        (Type::Object, _) => {
            let mut members: Vec<_> = value.members().collect();
            // Some decoders take `to` and `To` for one key, and keep the last.
            members.sort_by_cached_key(|(key, _)| fold(&key.as_str().unwrap_or_default()));
            out.push(b'{');
            for (key, member) in members {
                canonical(key, Numbers::AsSpelt, out);
                canonical(member, numbers, out);
            }
            out.push(b'}');
        }
        (Type::Array, _) => {
            out.push(b'[');
            value.elements().for_each(|element| canonical(element, numbers, out));
            out.push(b']');
        }
        // Lone surrogates all decode to U+FFFD, so such a string stays as it was written.
        (_, Some(text)) if !text.contains('\u{FFFD}') => {
            drop(serde_json::to_writer(&mut *out, &text))
        }
        _ => out.extend(value.raw().as_bytes()),
    }
    out.push(b',');
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::Rules;

    fn json(text: &'static str) -> Vec<Vec<u8>> {
        Item::of(Part::json(text.into(), Rules::strict(8)).unwrap()).canonical(Numbers::AsSpelt)
    }

    fn form(text: &'static str) -> Vec<Vec<u8>> {
        Item::of(Part::form(Place::Body, text.into(), 8).unwrap()).canonical(Numbers::AsSpelt)
    }

    fn multipart(boundary: &str, text: &str) -> Vec<Vec<u8>> {
        let body = format!("--{boundary}\r\n\r\n{text}\r\n--{boundary}--\r\n");
        Item::of(Part::multipart(body.into(), boundary).unwrap()).canonical(Numbers::AsSpelt)
    }

    #[test]
    fn layout_does_not_count() {
        assert_eq!(json(r#"{"a":1,"b":["é"]}"#), json(r#" { "b": ["\u00e9"], "a": 1 }"#));
        assert_eq!(form("a=1&b=x+y"), form("b=x+y&a=1"));
        assert_eq!(multipart("one", "text"), multipart("another", "text"));
    }

    #[test]
    fn all_else_does() {
        let all = [
            json(r#"{"a":9007199254740993}"#),
            json(r#"{"a":9007199254740992}"#),
            json(r#"{"a":"1"}"#),
            json(r#"{"a":1}"#),
            json(r#"{"a":1,"b":null}"#),
            json(r#"{"a":[1,2]}"#),
            json(r#"{"a":[2,1]}"#),
            json(r#"{"a":[12]}"#),
            json(r#""\ud800""#),
            json(r#""\ud801""#),
            json(r#"{"to":1,"To":2}"#),
            json(r#"{"To":2,"to":1}"#),
            form("a=1"),
            form("a[0]=x&a[]=y"),
            form("a[]=y&a[0]=x"),
            form("user.id=1&user_id=2"),
            form("user_id=2&user.id=1"),
            form("a=x%3Bb%3D1"),
            form("a=x;b=1"),
            form("a[]=1&a[]=2"),
            form("a[]=2&a[]=1"),
            multipart("one", "x--one"),
            multipart("two", "x--two"),
        ];
        assert_eq!(all.iter().collect::<std::collections::HashSet<_>>().len(), all.len());
    }
}
