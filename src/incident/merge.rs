//! The records of several logs as one sequence.
//!
//! Each log keeps its own order, and between logs the earlier goes first, by the database's clock. A
//! record never comes before one that it cites, so no read is seen before its write, whatever the clocks say.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::Error;
use super::records::{Joined, each_of, kind_of, numbered, walk_to};
use crate::clock::Time;
use crate::trace::{Held, LOG, Logs, Walk, number_in};

static TIME: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""time":""#));
static RECORD: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""record":""#));

struct Lane<'a> {
    held: &'a Held,
    walk: Walk,
    /// Each with its number and its lines.
    ahead: VecDeque<(u64, Vec<Vec<u8>>)>,
    /// Of the next one.
    time: i64,
}

/// Visits the records from the number `first` on, or all of them. Of the log that `end` is in, only
/// those before that.
pub fn each(
    logs: &Logs,
    (first, end): (Option<u64>, u64),
    mut visit: impl FnMut(&Joined<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    if let [held] = logs.all() {
        let first = first.map_or(held.stored.first(), |it| it - held.base);
        return each_of((walk_to(held, first)?, held.base), (first, end - held.base), visit);
    }
    let since = first.map(|number| numbered(logs, number).map(|it| it.time)).transpose()?;
    let (mut lanes, mut queue, mut places) = (Vec::new(), BTreeSet::new(), HashMap::new());
    for (place, held) in logs.all().iter().enumerate() {
        let segment = since.map_or(Ok(held.stored.first()), |time| held.segment_near(time))?;
        let mut lane =
            Lane { held, walk: held.stored.walk_from(segment)?, ahead: VecDeque::new(), time: 0 };
        queue.extend(lane.fill()?.then_some((lane.time, place)));
        places.insert(held.base / LOG, place);
        lanes.push(lane);
    }
    // The lanes that others wait for, each with the record that it has to pass.
    let (mut awaited, mut has_begun) = (Vec::<(usize, u64)>::new(), first.is_none());
    loop {
        let has_passed = |(place, number): &(usize, u64)| {
            lanes.get(*place).and_then(|it| it.ahead.front()).is_none_or(|it| it.0 > *number)
        };
        while awaited.pop_if(|it| has_passed(it)).is_some() {}
        let Some(place) = awaited.last().map(|it| it.0).or(queue.first().map(|it| it.1)) else {
            return Ok(());
        };
        let Some((number, lines)) = lanes.get(place).and_then(|it| it.ahead.front()) else {
            return Ok(());
        };
        let cited = Vec::from_iter(
            lines.iter().flat_map(|line| texts(line, &RECORD)).filter_map(number_in),
        );
        let mut others = cited
            .into_iter()
            .filter_map(|it| Some((*places.get(&(it / LOG))?, it)))
            .filter(|it| it.0 != place);
        let is_free = |other: usize| awaited.iter().all(|(waiting, _)| *waiting != other);
        let other = others.find(|it| !has_passed(it) && is_free(it.0));
        if let Some(other) = other {
            awaited.push(other);
            continue;
        }
        has_begun |= first == Some(*number);
        if has_begun && (number / LOG != end / LOG || *number < end) {
            let lines = Vec::from_iter(lines.iter().map(Vec::as_slice));
            visit(&Joined {
                seq: *number,
                kind: lines.first().map_or(&[], |it| kind_of(it)),
                lines: &lines,
            })?;
        }
        let Some(lane) = lanes.get_mut(place) else { return Ok(()) };
        queue.remove(&(lane.time, place));
        lane.ahead.pop_front();
        queue.extend(lane.fill()?.then_some((lane.time, place)));
    }
}

impl Lane<'_> {
    /// Gives whether there is a next record.
    fn fill(&mut self) -> Result<bool, Error> {
        while self.ahead.is_empty() && self.walk.advance()? {
            for record in self.walk.records() {
                match self.ahead.back_mut().filter(|_| kind_of(record.bytes) == b"continuation") {
                    Some((_, lines)) => lines.push(record.bytes.into()),
                    None => self
                        .ahead
                        .push_back((self.held.base + record.seq, vec![record.bytes.into()])),
                }
            }
        }
        let Some((_, lines)) = self.ahead.front() else { return Ok(false) };
        let time = lines.first().and_then(|line| texts(line, &TIME).next()?.parse::<Time>().ok());
        self.time = time.map_or(self.time, |it| it.micros() - self.held.skew);
        Ok(true)
    }
}

/// The strings that follow a field's name.
fn texts<'a>(line: &'a [u8], field: &'a Finder<'a>) -> impl Iterator<Item = &'a str> {
    field.find_iter(line).filter_map(|at| {
        str::from_utf8(line.get(at + field.needle().len()..)?.split(|it| *it == b'"').next()?).ok()
    })
}
