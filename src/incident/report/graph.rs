//! The lineage as a drawing. Its boxes are groups of sessions, so it has the same size for ten calls
//! as for a million.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::page::escape;
use crate::incident::summary::{DEEPEST, Effect, Summary, counted};

/// Of a box, and of the gap that its arrows cross.
const WIDTH: usize = 270;
const GAP: usize = 44;
const LINE: usize = 18;
/// Of the boxes in a column, of the effects in a box, and of the characters in a line.
const MOST: (usize, usize, usize) = (8, 5, 38);

/// Each line with its class.
type Lines = Vec<(&'static str, String)>;

pub(super) fn draw(summary: &Summary<'_>) -> String {
    let (mut svg, mut bottoms, mut places) = (String::new(), [0; DEEPEST + 1], BTreeMap::new());
    let mut add = |column: usize, lines: Lines, parent: Option<(usize, usize)>| {
        let (x, bottom) = (column * (WIDTH + GAP) + 1, bottoms.get_mut(column)?);
        let (y, height) = (*bottom + 1, lines.len() * LINE + 14);
        *bottom += height + 14;
        if let Some((from_x, from_y)) = parent.filter(|(from, _)| *from < x) {
            let middle = x - GAP / 2;
            let _ = write!(
                svg,
                r#"<path class="edge" marker-end="url(#tip)" d="M{from_x} {from_y}C{middle} {from_y} {middle} {0} {1} {0}"/>"#,
                y + 16,
                x - 2
            );
        }
        let _ = write!(svg, r#"<rect x="{x}" y="{y}" width="{WIDTH}" height="{height}" rx="6"/>"#);
        for (row, (class, text)) in lines.iter().enumerate() {
            let shown = if text.chars().count() > MOST.2 {
                format!("{text:.*}…", MOST.2 - 1)
            } else {
                text.clone()
            };
            let _ = write!(
                svg,
                r#"<text class="{class}" x="{}" y="{}">{}<title>{}</title></text>"#,
                x + 10,
                y + 20 + row * LINE,
                escape(&shown),
                escape(text)
            );
        }
        Some((x + WIDTH, y + 16))
    };
    let others = summary.direct.iter().filter(|it| it.last.0 != summary.root.seq);
    let title =
        [("title", format!("record {}", summary.root.seq)), ("lasting", summary.root.name())];
    places.insert(None, add(0, title.into_iter().chain(effects(others.collect())).collect(), None));
    for column in 1..=DEEPEST {
        let mut groups: Vec<_> =
            summary.groups.iter().enumerate().filter(|(_, it)| it.generation == column).collect();
        groups.sort_by_key(|(_, it)| {
            std::cmp::Reverse(it.effects.iter().map(|it| it.done).sum::<u64>())
        });
        let rest = groups.split_off(groups.len().min(MOST.0));
        groups.sort_by_key(|(_, it)| places.get(&it.parent).copied());
        for (index, group) in groups {
            let lines = [("title", group.name())]
                .into_iter()
                .chain(effects(group.effects.iter().collect()))
                .collect();
            places.insert(
                Some(index),
                add(column, lines, places.get(&group.parent).copied().flatten()),
            );
        }
        if !rest.is_empty() {
            let sessions = counted(rest.iter().map(|(_, it)| it.sessions as u64).sum(), "session");
            let place = add(
                column,
                vec![("title", format!("{} more groups, of {sessions}", rest.len()))],
                None,
            );
            places.extend(rest.iter().map(|(index, _)| (Some(*index), place)));
        }
    }
    let (width, height) = (
        bottoms.iter().filter(|it| **it > 0).count() * (WIDTH + GAP) - GAP + 2,
        bottoms.iter().max().copied().unwrap_or_default(),
    );
    format!(
        r#"<svg role="img" aria-label="The lineage; the timeline has the same in words" width="{width}" height="{height}" viewBox="0 0 {width} {height}"><defs><marker id="tip" viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6" orient="auto"><path class="bar" d="M0 0L8 4L0 8z"/></marker></defs>{svg}</svg>"#
    )
}

/// The largest first.
fn effects(mut all: Vec<&Effect>) -> Lines {
    all.sort_by_key(|it| std::cmp::Reverse(it.done + it.unknown));
    let class =
        |it: &Effect| if it.can_be_undone || it.done + it.unknown == 0 { "" } else { "lasting" };
    let more = all
        .len()
        .checked_sub(MOST.1)
        .filter(|more| *more > 0)
        .map(|more| ("", format!("and {more} more")));
    all.iter()
        .take(MOST.1)
        .map(|it| (class(it), format!("{}: {}", it.name(), it.counts())))
        .chain(more)
        .collect()
}
