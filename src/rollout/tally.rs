//! Counts of the trace's decisions, so that a report or a page need not read it. They are kept in
//! memory, a block of records at a time, and each block knows where its records are.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use smol_str::SmolStr;

use crate::call::{Decision, Name, Observed};
use crate::clock::Time;
use crate::incident::Error;
use crate::incident::records::{by_policy, kind_of};
use crate::segment::Folder;
use crate::sync::lock;
use crate::trace::{Bookmark, Fault, Opinion, Stored, Walk};

const BLOCK: u64 = 2048;
/// An agent chooses the paths of an open upstream. Past this many keys, they are counted as one.
const MAX_KEYS: usize = 10_000;
/// Of the blocks that are read for one page.
const MAX_READ: usize = 12;
pub(super) const HOUR: i64 = 3_600_000_000;

#[derive(Debug)]
pub struct Tally {
    folder: Folder,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    blocks: VecDeque<Block>,
    /// Where the last one ends.
    next: Option<Bookmark>,
    keys: Vec<Arc<Key>>,
    ids: HashMap<Arc<Key>, u32>,
    gaps: Vec<Gap>,
    /// What could not be read, and was passed over.
    damage: Option<String>,
}

#[derive(Debug, Default)]
struct Block {
    /// `None` at the start of a segment. A block is within one.
    from: Option<Bookmark>,
    first: u64,
    end: u64,
    times: Option<(Time, Time)>,
    /// By key and hour.
    counts: BTreeMap<(u32, i64), Count>,
}

/// What decisions are told apart by, and where one is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
pub(super) struct Key {
    #[serde(default)]
    time: Time,
    /// For a summary, how many refusals it stands for.
    count: Option<u64>,
    pub agent_id: Option<SmolStr>,
    pub action: SmolStr,
    #[serde(default)]
    pub resource: SmolStr,
    pub tool: Option<SmolStr>,
    pub decision: Decision,
    pub code: SmolStr,
    enforced: Option<bool>,
    pub policy_ids: Vec<SmolStr>,
    pub shadow: Option<Observed>,
    pub candidate: Option<Opinion>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Count {
    pub count: u64,
    /// The first record and the last.
    pub seqs: [u64; 2],
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gap {
    pub seq: u64,
    pub since: Time,
    pub until: Time,
    pub count: u64,
}

#[derive(Debug, Default)]
pub struct Filter {
    pub agent: Option<String>,
    pub action: Option<String>,
    pub decision: Option<Decision>,
    pub policy: Option<String>,
    pub would_block: bool,
    pub since: Option<Time>,
    pub until: Option<Time>,
}

/// Each method takes the trace's size, catches up with that, and blocks.
impl Tally {
    pub fn new(folder: Folder) -> Self {
        Self { folder, state: Mutex::default() }
    }

    pub fn follow(&self, size: u64) {
        if lock(&self.state).next.as_ref().is_none_or(|next| next.seq() < size) {
            // Whoever asks for counts is told of a fault.
            let _ = self.current(size);
        }
    }

    /// Visits the counts of a time, each with its hour. Gives what a reader should know of them.
    pub(super) fn counts(
        &self,
        (since, until): (Time, Time),
        size: u64,
        visit: &mut dyn FnMut(&Key, i64, Count),
    ) -> Result<Vec<String>, Error> {
        let (state, stored) = self.current(size)?;
        for block in &state.blocks {
            match block.times {
                Some((first, last)) if since <= first && last < until => {
                    let all = block.counts.iter().filter_map(|((id, hour), count)| {
                        Some((state.keys.get(*id as usize)?, *hour, *count))
                    });
                    all.for_each(|(key, hour, count)| visit(key, hour, count));
                }
                Some((first, last)) if since <= last && first < until => {
                    block.read(&stored, block.end, &mut |seq, line| {
                        if let Some((key, time, count)) =
                            Key::of(seq, line).filter(|it| (since..until).contains(&it.1))
                        {
                            visit(&key, time.micros().div_euclid(HOUR), count);
                        }
                    })?
                }
                _ => {}
            }
        }
        let oldest = state
            .blocks
            .iter()
            .find_map(|it| it.times)
            .filter(|it| stored.first() > 0 && it.0 > since);
        let pruned = oldest
            .map(|(time, _)| format!("The trace is pruned before {:.19}Z.", time.to_string()));
        let lost: u64 = state
            .gaps
            .iter()
            .filter(|it| it.until >= since && it.since < until)
            .map(|it| it.count)
            .sum();
        let lost = (lost > 0).then(|| {
            format!(
                "Calls that went on while the trace could not be written are not counted: {lost}."
            )
        });
        let damage = state
            .damage
            .as_ref()
            .map(|fault| format!("Part of the trace could not be read: {fault}."));
        Ok([pruned, lost, damage].into_iter().flatten().collect())
    }

    /// The newest decisions before a record, and where to go on from if there may be more.
    pub fn page(
        &self,
        filter: &Filter,
        (before, limit): (u64, usize),
        size: u64,
    ) -> Result<(Vec<Box<RawValue>>, Option<u64>), Error> {
        let ((state, stored), mut page) = (self.current(size)?, Vec::new());
        let wanted: Vec<_> = state.keys.iter().map(|key| filter.has(key)).collect();
        let times = filter.since.unwrap_or(Time::from_micros(i64::MIN))
            ..filter.until.unwrap_or(Time::from_micros(i64::MAX));
        let blocks = state.blocks.iter().rev().filter(|it| {
            it.times.is_some_and(|(first, last)| times.start <= last && first < times.end)
        });
        let blocks = blocks.filter_map(|block| {
            let own = block.counts.iter().filter(|((id, _), it)| {
                wanted.get(*id as usize) == Some(&true) && it.seqs[0] < before
            });
            Some((block, own.map(|(_, it)| it.seqs[1] + 1).max()?.min(before)))
        });
        for (number, (block, end)) in blocks.enumerate() {
            if number == MAX_READ || page.len() == limit {
                return Ok((page, Some(end)));
            }
            let mut found = Vec::new();
            block.read(&stored, end, &mut |seq, line| {
                let is_wanted = Key::of(seq, line)
                    .is_some_and(|(key, time, _)| times.contains(&time) && filter.has(&key));
                found.extend(is_wanted.then(|| (seq, line.to_vec())));
            })?;
            for (seq, line) in found.into_iter().rev() {
                if page.len() == limit {
                    return Ok((page, Some(seq + 1)));
                }
                page.extend(serde_json::from_slice(&line).ok());
            }
        }
        Ok((page, None))
    }

    pub fn record(&self, seq: u64, size: u64) -> Result<Vec<u8>, Error> {
        let ((state, stored), mut found) = (self.current(size)?, None);
        if let Some(block) = state.blocks.iter().find(|it| (it.first..it.end).contains(&seq)) {
            block.read(&stored, seq + 1, &mut |at, line| {
                found = (at == seq).then(|| line.to_vec())
            })?;
        }
        found.ok_or_else(|| match seq < stored.first() {
            true => Error::Absent(format!("record {seq} has been pruned")),
            false => Error::Absent(format!("there is no record {seq}")),
        })
    }

    /// The oldest record that is left, the gaps, and any damage that was met.
    pub fn health(&self, size: u64) -> Result<(u64, Vec<Gap>, Option<String>), Error> {
        let (state, stored) = self.current(size)?;
        Ok((
            stored.first(),
            state.gaps.iter().rev().take(100).cloned().collect(),
            state.damage.clone(),
        ))
    }

    fn current(&self, size: u64) -> Result<(MutexGuard<'_, State>, Stored), Error> {
        let mut state = lock(&self.state);
        let stored = Stored::open(self.folder.clone())?;
        state.blocks.retain(|block| block.first >= stored.first());
        state.gaps.retain(|gap| gap.seq >= stored.first());
        let next = state.next.clone().filter(|next| next.seq() >= stored.first());
        let (mut walk, mut segment) = match &next {
            Some(next) if next.seq() >= size => return Ok((state, stored)),
            Some(next) => (stored.resume(next), next.seq()),
            None => (stored.walk(), stored.first()),
        };
        while let Err(fault) = walk.and_then(|mut walk| state.read(&mut walk, size)) {
            segment = state.blocks.back().map_or(0, |it| it.end).max(segment);
            state.damage.get_or_insert(fault.to_string());
            segment = *stored.segments().iter().find(|it| **it > segment).ok_or(fault)?;
            walk = stored.walk_from(segment);
        }
        Ok((state, stored))
    }
}

impl State {
    fn read(&mut self, walk: &mut Walk, size: u64) -> Result<(), Fault> {
        while walk.checkpoint().size < size && walk.advance()? {
            let (first, end) =
                (walk.records().next().map_or(0, |it| it.seq), walk.checkpoint().size);
            let starts_segment = first == walk.segment();
            let from = self.next.replace(walk.bookmark()).filter(|_| !starts_segment);
            let open = self.blocks.pop_back_if(|it| !starts_segment && it.end - it.first < BLOCK);
            let mut block = open.unwrap_or(Block { from, first, ..Block::default() });
            for record in walk.records() {
                if let Some((key, time, count)) = Key::of(record.seq, record.bytes) {
                    let place = block.counts.entry((self.id(key), time.micros().div_euclid(HOUR)));
                    place
                        .and_modify(|it| {
                            (it.count, it.seqs[1]) = (it.count + count.count, record.seq)
                        })
                        .or_insert(count);
                    block.times =
                        Some(block.times.map_or((time, time), |(first, last)| {
                            (first.min(time), last.max(time))
                        }));
                } else if kind_of(record.bytes) == b"event"
                    && memchr::memmem::find(record.bytes, br#""event":"gap""#).is_some()
                {
                    self.gaps.extend(serde_json::from_slice(record.bytes).ok());
                }
            }
            self.blocks.push_back(Block { end, ..block });
        }
        Ok(())
    }

    fn id(&mut self, mut key: Key) -> u32 {
        if self.keys.len() >= MAX_KEYS && !self.ids.contains_key(&key) {
            key.tool = None;
            key.resource =
                if key.resource.contains("/h1:") { SmolStr::default() } else { key.resource };
        }
        self.ids.get(&key).copied().unwrap_or_else(|| {
            let (key, id) = (Arc::new(key), self.keys.len() as u32);
            self.keys.push(key.clone());
            *self.ids.entry(key).or_insert(id)
        })
    }
}

impl Block {
    /// Visits its records that are before `end`.
    fn read(
        &self,
        stored: &Stored,
        end: u64,
        visit: &mut dyn FnMut(u64, &[u8]),
    ) -> Result<(), Fault> {
        let mut walk = self
            .from
            .as_ref()
            .map_or_else(|| stored.walk_from(self.first), |it| stored.resume(it))?;
        while walk.checkpoint().size < end && walk.advance()? {
            walk.records().take_while(|it| it.seq < end).for_each(|it| visit(it.seq, it.bytes));
        }
        Ok(())
    }
}

impl Key {
    fn of(seq: u64, line: &[u8]) -> Option<(Self, Time, Count)> {
        matches!(kind_of(line), b"decision" | b"summary").then_some(())?;
        let mut key: Self = serde_json::from_str(simdutf8::basic::from_utf8(line).ok()?).ok()?;
        let (time, count) = (std::mem::take(&mut key.time), key.count.take().unwrap_or(1));
        Some((key, time, Count { count, seqs: [seq; 2] }))
    }

    pub fn is_enforced(&self) -> bool {
        self.enforced != Some(false)
    }

    /// What would have stopped it, had everything been enforced, and the rules behind that.
    pub fn would_block(&self) -> Option<(Decision, Vec<Name>)> {
        let own = by_policy(&self.code, self.decision).unwrap_or(self.decision);
        let blocks = |decision: Decision| decision >= Decision::ApprovalNeeded;
        let on_trial = self.shadow.as_ref().filter(|it| blocks(it.decision) && it.decision > own);
        let mut rules = on_trial.map(|it| it.policy_ids.clone()).unwrap_or_default();
        let is_shadowed = !self.is_enforced() && blocks(self.decision);
        match &*self.code {
            _ if !is_shadowed => {}
            _ if !self.policy_ids.is_empty() => {
                rules.extend(self.policy_ids.iter().map(|id| Name::from(&**id)))
            }
            "not_permitted" => rules.push("(no permit)".into()),
            code => rules.push(format!("({})", code.replace('_', " ")).into()),
        }
        (!rules.is_empty()).then(|| (on_trial.map_or(self.decision, |it| it.decision), rules))
    }
}

impl Filter {
    fn has(&self, key: &Key) -> bool {
        fn given(text: &Option<String>) -> Option<&str> {
            text.as_deref().map(str::trim).filter(|it| !it.is_empty())
        }
        let observed = key.shadow.iter().flat_map(|it| &it.policy_ids).map(|id| &**id);
        let mut ids = key.policy_ids.iter().map(|id| &**id).chain(observed);
        let is_behind = |name: &str| {
            key.would_block().is_some_and(|(_, rules)| rules.iter().any(|it| **it == *name))
        };
        given(&self.agent).is_none_or(|it| key.agent_id.as_deref() == Some(it))
            && given(&self.action).is_none_or(|it| {
                key.action == it
                    || it.strip_suffix('*').is_some_and(|it| key.action.starts_with(it))
            })
            && self.decision.is_none_or(|it| it == key.decision)
            && given(&self.policy).is_none_or(|it| ids.any(|id| id == it) || is_behind(it))
            && (!self.would_block || key.would_block().is_some())
    }
}
