//! The reader against serde_json.

#![allow(
    clippy::unwrap_used,
    clippy::indexing_slicing,
    clippy::string_slice,
    reason = "a panic is a finding"
)]

use serde::de::IgnoredAny;

use super::{Document, Error, Rules, Scaled, Type, Value};

pub fn read(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let bare = text.strip_prefix('\u{FEFF}').unwrap_or(text);
    let is_json = serde_json::from_str::<IgnoredAny>(bare).is_ok();
    let theirs = serde_json::from_str::<serde_json::Value>(bare);
    let _ = Document::parse(text, Rules { sequence: true, ..Rules::lenient(64) });
    match (Document::parse(text, Rules::strict(64)), theirs) {
        (Err(Error::Syntax(_)), _) => assert!(!is_json),
        (Err(Error::TooDeep(_)), _) => assert!(text.matches(['[', '{']).count() > 64),
        (Err(Error::RepeatedKey(_)), Ok(theirs)) => {
            let ours = Document::parse(text, Rules::lenient(64));
            assert!(ours.is_err() || ours.is_ok_and(|it| size(it.root()) > size_of_tree(&theirs)));
        }
        (Err(Error::RepeatedKey(_)), Err(_)) => {}
        (Ok(ours), Ok(theirs)) => {
            assert_eq!(size(ours.root()), size_of_tree(&theirs));
            assert_eq!(to_serde(ours.root()), theirs);
            assert_eq!(ours.root().raw(), bare.trim_ascii());
        }
        // Half a surrogate pair, or a number beyond a float.
        (Ok(_), Err(_)) => assert!(is_json),
    }
    if let Some(Scaled { floor, ceil }) = Scaled::parse(text, 4) {
        let float = text.parse::<f64>().unwrap() * 1e4;
        assert!((0..=1).contains(&(ceil - floor)));
        assert!(float.abs() > 1e14 || (floor as f64 - 0.1..=ceil as f64 + 0.1).contains(&float));
    }
}

pub fn to_serde(value: Value<'_>) -> serde_json::Value {
    match value.ty() {
        Type::String => value.as_str().unwrap().into(),
        Type::Array => value.elements().map(to_serde).collect(),
        Type::Object => value.members().map(|(k, v)| (k.as_str().unwrap(), to_serde(v))).collect(),
        _ => serde_json::from_str(value.raw()).unwrap(),
    }
}

fn size(value: Value<'_>) -> usize {
    1 + value.elements().chain(value.members().map(|(_, it)| it)).map(size).sum::<usize>()
}

fn size_of_tree(value: &serde_json::Value) -> usize {
    let members = value.as_object().into_iter().flat_map(|it| it.values());
    1 + value.as_array().into_iter().flatten().chain(members).map(size_of_tree).sum::<usize>()
}
