//! An item in a store's reply, and how to take it out.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

use super::plan::Piece;
use super::{Fields, Print};
use crate::json::Value;
use crate::keys::Keys;

#[derive(Debug, Default)]
pub struct Row<'a> {
    pub key: String,
    /// Set where it may be in another collection than the one that was read.
    pub collection: Option<String>,
    /// Its content, as far as the reply has it.
    pub pieces: Vec<Piece<'a>>,
    /// Some of its content, which the reply repeats elsewhere.
    pub echo: Option<Value<'a>>,
    pub vector: Option<Value<'a>>,
    /// What goes when it is withheld: each element, and the list that it is in.
    pub cells: Vec<(Value<'a>, Option<Value<'a>>)>,
    /// The earlier row that it stands within.
    pub parent: Option<usize>,
    /// The keys of the items whose deletion takes it along.
    pub depends_on: Vec<String>,
}

impl Row<'_> {
    pub fn fields(&self) -> Option<Fields> {
        Fields::of(&self.pieces)
    }

    /// Gives the test of whether it is of the content that has some print.
    pub fn matcher(
        &self,
        hash: &str,
        is_partial: bool,
        keys: &Keys,
    ) -> impl Fn(&Print) -> bool + use<> {
        let seen = self.fields().map(|fields| Print::of(&fields, hash, keys));
        let pieces: Vec<_> = self.pieces.iter().map(|(name, _)| *name).collect();
        move |print| {
            seen.as_ref().is_some_and(|seen| {
                print.agrees(seen, |piece| !is_partial && pieces.contains(&piece))
            })
        }
    }

    /// Its value as the store wrote it.
    pub fn json(&self) -> String {
        match self.pieces.as_slice() {
            [("", value)] => value.raw().to_owned(),
            pieces => {
                let members: Vec<_> = pieces
                    .iter()
                    .map(|(name, value)| format!("\"{name}\":{}", value.raw()))
                    .collect();
                format!("{{{}}}", members.join(","))
            }
        }
    }
}

/// The edits that take rows out of their reply. A cell that is in no list becomes null.
pub fn cut_out<'a>(rows: impl Iterator<Item = &'a Row<'a>>) -> Vec<(Range<usize>, Bytes)> {
    let (mut edits, mut lists) = (Vec::new(), BTreeMap::new());
    for (element, list) in rows.flat_map(|row| &row.cells) {
        match list {
            Some(list) => lists
                .entry(list.span().start)
                .or_insert((list, Vec::new()))
                .1
                .push(element.span().start),
            None => edits.push((element.span(), "null".into())),
        }
    }
    for (list, mut gone) in lists.into_values() {
        gone.sort_unstable();
        let spans: Vec<_> = list.elements().map(Value::span).collect();
        let is_gone = |span: &Range<usize>| gone.binary_search(&span.start).is_ok();
        let last_kept = spans.iter().rposition(|span| !is_gone(span));
        // An element goes with the comma after it, and those at the end with the comma before.
        let before = spans.iter().zip(spans.iter().skip(1)).take(last_kept.unwrap_or(0));
        edits.extend(
            before
                .filter(|(span, _)| is_gone(span))
                .map(|(span, next)| (span.start..next.start, Bytes::new())),
        );
        let start = last_kept
            .and_then(|index| spans.get(index))
            .map_or(list.span().start + 1, |span| span.end);
        edits.push((start..list.span().end - 1, Bytes::new()));
    }
    edits
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json::{Document, Rules};

    #[test]
    fn any_choice_of_elements_can_be_cut_out() {
        let text = "[ 0, 1 ,2,\n3 ]";
        let document = Document::parse(text, Rules::strict(2)).unwrap();
        let list = document.root();
        for chosen in 0..16 {
            let is_chosen = |index: usize| chosen >> index & 1 == 1;
            let cells = list.elements().enumerate().filter(|(index, _)| is_chosen(*index));
            let row = Row {
                cells: cells.map(|(_, element)| (element, Some(list))).collect(),
                ..Row::default()
            };
            let left = crate::call::splice(text.as_bytes(), cut_out([&row].into_iter()));
            let expected: Vec<_> = (0..4).filter(|index| !is_chosen(*index)).collect();
            assert_eq!(serde_json::from_slice::<Vec<usize>>(&left).unwrap(), expected);
        }
    }
}
