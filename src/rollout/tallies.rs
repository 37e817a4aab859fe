//! The counts of all the logs that a node has: its own, and at a hub each other gateway's too.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::tally::{Count, Filter, Key, Tally};
use crate::clock::Time;
use crate::incident::records::renumbered;
use crate::incident::{Error, Scene};
use crate::sync::lock;
use crate::trace::LOG;

/// Each method catches up with the logs, and blocks.
pub struct Tallies {
    scene: Arc<Scene>,
    pub own: Arc<Tally>,
    /// By the number of each log's first record.
    others: Mutex<BTreeMap<u64, Arc<Tally>>>,
}

#[derive(Deserialize)]
struct Place {
    seq: u64,
    time: Time,
}

impl Tallies {
    pub fn new(scene: Arc<Scene>) -> Self {
        Self { own: Tally::new(scene.layout.trace()).into(), scene, others: Mutex::default() }
    }

    /// Each with the number of its first record, and its size.
    fn all(&self) -> Vec<(Arc<Tally>, u64, u64)> {
        let (trace, mut known) = (&self.scene.gateway.trace, lock(&self.others));
        let others = self.scene.hub.iter().flat_map(|hub| hub.folders());
        let others = others.map(|(folder, base, size)| {
            (known.entry(base).or_insert_with(|| Tally::new(folder).into()).clone(), base, size)
        });
        others.chain([(self.own.clone(), trace.base(), trace.size())]).collect()
    }

    pub fn follow(&self) {
        self.all().iter().for_each(|(tally, _, size)| tally.follow(*size));
    }

    pub(super) fn counts(
        &self,
        period: (Time, Time),
        visit: &mut dyn FnMut(&Key, i64, Count),
    ) -> Result<Vec<String>, Error> {
        let (mut caveats, hub) = (Vec::new(), self.scene.hub.as_ref());
        for (tally, base, size) in self.all() {
            let base = hub.map_or(0, |_| base);
            caveats.extend(tally.counts(period, size, &mut |key, hour, it| {
                visit(key, hour, Count { seqs: it.seqs.map(|seq| base + seq), ..it })
            })?);
        }
        caveats.extend(hub.into_iter().flat_map(|it| it.gaps(period.0)));
        if !self.scene.is_whole() {
            caveats.push("This is one gateway of a fleet; the hub has them all.".into());
        }
        Ok(caveats)
    }

    /// The newest decisions, and where to go on from if there may be more. At a hub that is a time.
    pub fn page(
        &self,
        mut filter: Filter,
        (before, limit): (u64, usize),
    ) -> Result<(Vec<Box<RawValue>>, Option<u64>), Error> {
        if self.scene.hub.is_none() {
            return self.own.page(&filter, (before, limit), self.scene.gateway.trace.size());
        }
        let before = i64::try_from(before).ok().map(Time::from_micros);
        filter.until = filter.until.into_iter().chain(before).min();
        let (mut all, mut has_more) = (Vec::new(), false);
        for (tally, base, size) in self.all() {
            // A time cannot stand for a place in each log, so each must give a whole page.
            let (mut page, mut next) = (Vec::new(), Some(u64::MAX));
            while let Some(before) = next.filter(|_| page.len() < limit) {
                let (more, end) = tally.page(&filter, (before, limit - page.len()), size)?;
                page.extend(more);
                next = end;
            }
            has_more |= next.is_some();
            all.extend(page.iter().filter_map(|line| {
                let Place { seq, time } = serde_json::from_str(line.get()).ok()?;
                Some((
                    time,
                    serde_json::from_slice::<Box<RawValue>>(&renumbered(
                        line.get().into(),
                        base + seq,
                    ))
                    .ok()?,
                ))
            }));
            all.sort_by_key(|(time, _)| std::cmp::Reverse(*time));
            has_more |= all.len() > limit;
            all.truncate(limit);
        }
        let next = all.last().filter(|_| has_more).map(|(time, _)| time.micros().unsigned_abs());
        Ok((all.into_iter().map(|(_, line)| line).collect(), next))
    }

    pub(super) fn record(&self, number: u64) -> Result<Vec<u8>, Error> {
        let found = self.all().into_iter().find(|(_, base, _)| *base == number - number % LOG);
        let (tally, base, size) =
            found.ok_or_else(|| Error::Absent(format!("there is no record {number}")))?;
        let line = tally.record(number - base, size)?;
        Ok(if self.scene.hub.is_some() { renumbered(line, number) } else { line })
    }
}
