//! A call's arguments, as far as deciding it again needs them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::call::{Item, Kind, Part, Place, Subject};
use crate::json::Rules;

/// Of the arguments of one call. A larger one has only its recipients kept.
const LARGEST: usize = 256 << 10;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Captured {
    pub seq: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// As the tool got them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub recipients: Vec<String>,
    pub items: Option<Vec<CapturedItem>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CapturedItem {
    pub action: String,
    pub resource: String,
    /// The kinds that were found before it was sanitized.
    pub dlp: Vec<String>,
    /// The top-level fields that are not as the rules saw them. An empty name is all of it.
    pub altered: BTreeSet<String>,
    /// On an open upstream, the tool's name or its method and path, where the record lacks those.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool: Option<String>,
    /// That is not as the rules saw it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tool_is_altered: bool,
    unscanned: bool,
    parts: Vec<Piece>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Piece {
    Json(String),
    /// The tree of a path, a query or a form.
    Fields(String),
    /// A body without fields.
    Other,
}

impl Captured {
    pub fn fits(items: &[Item]) -> bool {
        items.iter().flat_map(|item| &item.parts).map(|part| part.raw().len() + 64).sum::<usize>()
            <= LARGEST
    }

    /// The texts that it keeps, most of them JSON.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let parts = self.items.iter().flatten().flat_map(|item| &item.parts);
        let parts = parts.filter_map(|part| match part {
            Piece::Json(text) | Piece::Fields(text) => Some(text),
            Piece::Other => None,
        });
        let tools = self.items.iter().flatten().flat_map(|item| &item.tool);
        parts.chain(tools).chain(&self.recipients).chain(&self.user).map(String::as_str)
    }

    pub(super) fn bytes(&self) -> usize {
        self.texts().map(|text| text.len() + 128).sum::<usize>() + 128
    }
}

impl CapturedItem {
    /// `clean` is `sent` with all that DLP finds replaced. `opened` are the handles in it that the
    /// rules saw as their values.
    pub fn of<'a>(
        subject: &Subject,
        (sent, clean): (&Item, &Item),
        dlp: &BTreeSet<Kind>,
        opened: impl Iterator<Item = &'a String> + Clone,
        redact: impl FnOnce(&str) -> String,
    ) -> Self {
        let mut altered = BTreeSet::new();
        for (before, after) in
            sent.arguments().zip(clean.arguments()).map(|(a, b)| (a.root, b.root))
        {
            let differs = |before: &str, after: &str| {
                before != after || opened.clone().any(|it| before.to_ascii_lowercase().contains(it))
            };
            if differs(before.raw(), after.raw()) {
                let members = before.members().zip(after.members());
                let changed = members
                    .filter(|((a, x), (b, y))| a.raw() != b.raw() || differs(x.raw(), y.raw()));
                let names: Vec<_> = changed
                    .map(|(_, (name, _))| name.as_str().unwrap_or_default().into_owned())
                    .collect();
                altered.extend(names.is_empty().then(String::new).into_iter().chain(names));
            }
        }
        let piece = |part: &Part| match part.arguments() {
            Some(it) if it.untyped => Some(Piece::Fields(it.root.raw().into())),
            Some(it) => Some(Piece::Json(it.root.raw().into())),
            None => (part.place == Place::Body && !part.raw().is_empty()).then_some(Piece::Other),
        };
        let (judged, path) =
            (&*subject.tool.judged, clean.parts.iter().find(|it| it.place == Place::Path));
        let tool =
            (*judged != *subject.tool.recorded).then(|| match judged.split_once(' ').zip(path) {
                Some(((method, _), path)) if !path.raw().is_empty() => {
                    format!("{method} {}", String::from_utf8_lossy(path.raw()))
                }
                _ => redact(judged),
            });
        let has_opened = || opened.clone().any(|it| judged.to_ascii_lowercase().contains(it));
        Self {
            tool_is_altered: tool.as_ref().is_some_and(|tool| tool != judged || has_opened()),
            tool,
            action: subject.action.name().into(),
            resource: subject.resource.uid(),
            dlp: dlp.iter().map(|kind| kind.0.into()).collect(),
            altered,
            unscanned: sent.unscanned,
            parts: clean.parts.iter().filter_map(piece).collect(),
        }
    }

    /// Whether it has a body that is neither JSON nor a form.
    pub fn has_other_body(&self) -> bool {
        self.parts.iter().any(|part| matches!(part, Piece::Other))
    }

    pub fn item(&self) -> Option<Item> {
        let part = |piece: &Piece| match piece {
            Piece::Json(text) => Part::json(text.clone().into(), Rules::lenient(512)).ok(),
            Piece::Fields(tree) => Part::untyped(Place::Query, tree.clone()).ok(),
            Piece::Other => Some(Part::binary(Place::Body, " ".into())),
        };
        let parts = self.parts.iter().map(part).collect::<Option<_>>()?;
        Some(Item { parts, unscanned: self.unscanned, ..Item::default() })
    }
}
