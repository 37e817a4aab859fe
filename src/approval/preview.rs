//! A call's arguments as approvers see them: JSON that stays text wherever it is shown.

use std::collections::HashSet;

use crate::call::{Item, Part, Place};
use crate::json::Type;

/// Slack takes 3,000 characters in one block.
const EXCERPT: usize = 2500;

/// An object with `path`, `query` and `body`, as far as the call has them, and with `named`.
/// Numbers are as the agent wrote them.
pub fn preview(named: &[(&str, String)], items: &[Item]) -> String {
    let (keys, mut members): (Vec<_>, Vec<_>) =
        named.iter().map(|(name, text)| (*name, quote(text))).partition(|(name, _)| *name == "key");
    if items.iter().filter(|item| item.key.is_some() || item.resource.is_some()).count() < 2 {
        members.extend(keys);
        return object(members, items);
    }
    // Each memory item of a batch is shown with its own key.
    let mut keys = keys.into_iter();
    let each = items.iter().map(|item| {
        let action = item.judged_as.iter().map(|(action, _)| ("action", quote(action.name())));
        let namespace = item.resource.iter().map(|resource| ("namespace", quote(resource.name())));
        let key = item.key.as_ref().and_then(|_| keys.next());
        object(action.chain(namespace).chain(key).collect(), std::slice::from_ref(item))
    });
    members.push(("items", format!("[{}]", each.collect::<Vec<_>>().join(","))));
    object(members, &[])
}

fn object(mut members: Vec<(&str, String)>, items: &[Item]) -> String {
    for (name, place) in [("path", Place::Path), ("query", Place::Query), ("body", Place::Body)] {
        let parts = items.iter().flat_map(|item| &item.parts).filter(|part| part.place == place);
        let parts: Vec<_> = parts.filter(|part| !part.raw().is_empty()).collect();
        members.extend(join(&parts).map(|json| (name, json)));
    }
    let members: Vec<_> = members.iter().map(|(name, json)| format!("\"{name}\":{json}")).collect();
    format!("{{{}}}", members.join(","))
}

/// The start of a preview as it is shown, and whether that is all of it.
pub fn excerpt(preview: &str) -> (String, bool) {
    let mut shown = visible(preview);
    let is_whole = shown.len() <= EXCERPT;
    shown.truncate(shown.floor_char_boundary(EXCERPT));
    (shown, is_whole)
}

fn join(parts: &[&Part]) -> Option<String> {
    let objects: Option<Vec<_>> = (parts.iter())
        .map(|part| part.arguments().map(|it| it.root).filter(|root| root.ty() == Type::Object))
        .collect();
    let show = |part: &&Part| match (part.arguments(), std::str::from_utf8(part.raw())) {
        _ if part.is_form() => fields(part),
        (Some(arguments), _) => arguments.root.raw().to_owned(),
        (None, Ok(text)) => quote(text),
        (None, Err(_)) => {
            let mut texts = Vec::new();
            part.each_text(&mut |text| texts.push(quote(text.decoded)));
            format!(r#"{{"bytes":{},"text":[{}]}}"#, part.raw().len(), texts.join(","))
        }
    };
    Some(match (parts, objects) {
        ([], _) => return None,
        ([one], _) => show(one),
        (_, Some(objects)) => {
            let members = objects.iter().flat_map(|object| object.members());
            let members: Vec<_> =
                members.map(|(key, value)| [key.raw(), ":", value.raw()].concat()).collect();
            format!("{{{}}}", members.join(","))
        }
        _ => format!("[{}]", parts.iter().map(show).collect::<Vec<_>>().join(",")),
    })
}

/// A form's fields under the names that they were sent with. The tree that rules see lacks those
/// that servers read in different ways.
fn fields(form: &Part) -> String {
    let all: Vec<_> = url::form_urlencoded::parse(form.raw()).collect();
    let each = |between| all.iter().map(move |(name, value)| quote(name) + between + &quote(value));
    match all.iter().map(|(name, _)| name).collect::<HashSet<_>>().len() == all.len() {
        true => format!("{{{}}}", each(":").collect::<Vec<_>>().join(",")),
        false => format!("[[{}]]", each(",").collect::<Vec<_>>().join("],[")),
    }
}

fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// For the text of an HTML element, or a value in double quotes.
pub fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('"', "&quot;")
}

/// Without what could drive a terminal, or reorder the text around it.
pub fn printable(text: &str) -> String {
    text.replace(
        |c: char| c.is_control() || matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}'),
        " ",
    )
}

/// The same JSON on one line. In its strings, an escape stands for each character that cannot be
/// seen or that reorders text, and for each that starts markup, a mention or a template.
pub fn visible(json: &str) -> String {
    let (mut out, mut in_string, mut escaped) = (String::with_capacity(json.len()), false, false);
    let mut rest = json.chars();
    while let Some(mut c) = rest.next() {
        // Python escapes every letter that is not ASCII.
        let digits = rest
            .as_str()
            .strip_prefix('u')
            .and_then(|after| after.get(..4))
            .filter(|_| c == '\\' && !escaped);
        let letter =
            digits.and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?));
        if let Some(letter) = letter.filter(|letter| !letter.is_ascii()) {
            (c, _) = (letter, rest.nth(4));
        }
        let shown = match c {
            '<' | '>' | '&' => false,
            '{' => !out.ends_with(['{', '$']),
            // These letters are blank.
            '\u{115F}' | '\u{1160}' | '\u{3164}' | '\u{FFA0}' => false,
            _ => (' '..='~').contains(&c) || c.is_alphanumeric() || "€£¥‘’“”–—…".contains(c),
        };
        if !in_string {
            out.extend((!c.is_ascii_whitespace()).then_some(c));
        } else if shown {
            out.push(c);
        } else {
            out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
        in_string ^= c == '"' && !escaped;
        escaped = in_string && c == '\\' && !escaped;
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_shown_is_the_same_json_without_markup() {
        let json = "{ \"a\\\\\": \"<!here> \\\" {{DATE(x)}} ${y} \u{202E}é 😀\",\n \"n\": [{}] }";
        let shown = visible(json);
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&shown).unwrap(),
            json.parse::<serde_json::Value>().unwrap()
        );
        assert!(
            ["<", "{{", "${", "\u{202E}", "\n"].iter().all(|text| !shown.contains(text)),
            "{shown}"
        );
        assert!(shown.contains('é'));
        assert_eq!(
            visible(r#""caf\u00e9 \\u00e9 \u0022\u202e""#),
            r#""café \\u00e9 \u0022\u202e""#
        );
    }
}
