//! One pass over the trace, from an incident's first record on.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use memchr::memmem::Finder;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Exposure, Fate, Operation, Query, Root, Scope, Start, Step};
use crate::call::{Executed, Name, Resource};
use crate::config::Callee;
use crate::gateway::{Gateway, all_sessions};
use crate::incident::Error;
use crate::incident::records::{Joined, Seen, short};
use crate::trace::{Version, number_in};

static TEXTS: LazyLock<[Finder<'_>; 3]> =
    LazyLock::new(|| [r#""callee_session":"#, r#""chain":["#, r#""record":""#].map(Finder::new));

pub(super) struct Spread<'a> {
    scope: Scope,
    gateway: &'a Gateway,
    /// The reads that are known to have given nothing, and those that turn out so in this pass.
    undelivered: (&'a BTreeSet<u64>, Vec<u64>),
    /// The sessions and the items in scope. A record with none of them is not parsed.
    watched: FxHashSet<u128>,
    /// The index of each session that is in scope now.
    exposed: FxHashMap<u128, usize>,
    /// For each record that wrote poison, the session that it is put down to.
    writers: FxHashMap<u64, Option<usize>>,
    open: FxHashMap<u64, Open>,
    /// The calls into agents that are under way, whoever made them.
    visits: FxHashMap<u64, Seen>,
    /// For an agent and one that it has called, the session that did.
    delegated: HashMap<(Name, Name), usize>,
    has_callees: bool,
    /// An item that is hydrated gets another keyed hash, and keeps its record.
    has_scratch: bool,
    /// The writes to stores that are under way. Their items can be read before an outcome names them.
    unnamed: usize,
    /// The session of a first record that is a write, and what else it did while not in scope.
    writer: (Option<String>, u64),
}

/// A call whose outcome matters.
enum Open {
    Read,
    Step { index: usize, store: Option<Name>, ends: bool, versions: Vec<Version> },
}

impl<'a> Spread<'a> {
    pub fn new(
        root: Root,
        first: &Seen,
        query: Query,
        gateway: &'a Gateway,
        undelivered: &'a BTreeSet<u64>,
    ) -> Self {
        let (watched, exposed, writers, open, visits, delegated) = Default::default();
        let has_callees =
            gateway.config.upstreams.values().any(|it| matches!(it.callee, Some(Callee::Local(_))));
        let (scope, undelivered) =
            (Scope { root: root.clone(), query, ..Scope::default() }, (undelivered, Vec::new()));
        let mut spread = Self {
            scope,
            gateway,
            undelivered,
            watched,
            exposed,
            writers,
            open,
            visits,
            delegated,
            has_callees,
            has_scratch: false,
            unnamed: 0,
            writer: (first.session.clone().filter(|_| root.start == Start::Write), 0),
        };
        spread.watched.extend(spread.writer.0.iter().map(|it| short(it.as_bytes())));
        if let Some(item) = &root.item {
            let seq = (root.start == Start::Write).then_some(root.seq);
            spread.scope.taint.versions.entry(item.hash.clone()).or_default().insert(seq);
            let version = Version {
                memory_key: item.hash.clone(),
                version: item.version.unwrap_or_default(),
                record: None,
            };
            spread.affect(&version, first.store().or(first.upstream.clone()), false);
        }
        spread
    }

    /// Also gives the reads that it followed and should not have.
    pub fn finish(mut self) -> (Scope, Vec<u64>) {
        for (_, open) in std::mem::take(&mut self.open) {
            self.settle(open, &Seen::default());
        }
        if self.writer.1 > 0 {
            let (more, seq) = (self.writer.1, self.scope.root.seq);
            self.scope.caveats.insert(format!("The session that wrote it is not in scope, nor are its later writes and calls ({more}). If it was misled, start from what `aegis incident origin {seq}` shows."));
        }
        (self.scope, self.undelivered.1)
    }

    pub fn take(&mut self, record: &Joined<'_>) -> Result<(), Error> {
        let [callee, chain, cited] = &*TEXTS;
        let matters = match record.kind {
            b"outcome" => record.call().is_some_and(|call| {
                self.visits.remove(&call).is_some() || self.open.contains_key(&call)
            }),
            b"operator" | b"restore" => true,
            b"decision" | b"delivery" => {
                record.seq == self.scope.root.seq
                    || (self.has_callees && (record.has(callee) || record.has(chain)))
                    || ((self.has_scratch || self.unnamed > 0) && record.has(cited))
            }
            _ => return Ok(()),
        };
        if !(matters || record.hashes().any(|hash| self.watched.contains(&hash))) {
            return Ok(());
        }
        let (seen, query) = (record.parse()?, &self.scope.query);
        let is_out = query.until.is_some_and(|until| seen.time >= until)
            || [Some(seen.seq), seen.call].iter().flatten().any(|seq| query.exclude.contains(seq));
        match record.kind {
            b"outcome" => self.outcome(&seen),
            b"operator" => self.operation(seen),
            b"restore" => self.restore(&seen),
            _ if self.scope.root.start == Start::Restore
                || (is_out && seen.seq != self.scope.root.seq) => {}
            b"delivery" => self.read(&seen),
            _ if seen.is_request() => self.request(seen),
            _ => {}
        }
        Ok(())
    }

    fn request(&mut self, seen: Seen) {
        let root = Some(self.scope.root.start).filter(|_| seen.seq == self.scope.root.seq);
        if let Some(caller) = self.caller_of(&seen) {
            self.expose(&seen, seen.session.as_deref(), "call", Some(caller));
        }
        let session = self.session_of(seen.session.as_deref());
        let by_rules = seen.admitted && seen.facts_read.iter().any(|it| self.is_poison(it));
        let acts = seen.is_tool() || seen.changes_memory();
        if acts && (session.is_some() || by_rules || root == Some(Start::Write)) {
            self.step(&seen, session);
        } else if acts && seen.admitted && seen.session == self.writer.0 {
            self.writer.1 += 1;
        }
        if !seen.admitted {
            return;
        } else if root == Some(Start::Reply) {
            self.expose(&seen, seen.session.as_deref(), "reply", None);
        }
        self.read(&seen);
        self.call_into(seen, session);
    }

    fn step(&mut self, seen: &Seen, session: Option<usize>) {
        let (scope, writes) = (&mut self.scope, seen.changes_memory());
        let policy_version = scope
            .steps
            .last()
            .map(|last| &last.policy_version)
            .filter(|last| ***last == seen.policy_version);
        scope.steps.push(Step {
            seq: seen.seq,
            time: seen.time,
            session,
            agent_id: seen.agent_id.clone().unwrap_or_default(),
            action: seen.action.clone(),
            resource: seen.resource.clone(),
            writes,
            fate: if seen.admitted { Fate::Unknown } else { Fate::Stopped },
            cost: seen.cost,
            policy_version: policy_version
                .cloned()
                .unwrap_or_else(|| seen.policy_version.as_str().into()),
            approvers: seen.approvers.clone(),
        });
        if !seen.admitted {
            return;
        }
        let is_whole = writes && !(seen.seq == scope.root.seq && scope.root.item.is_some());
        if is_whole {
            scope.taint.records.insert(seen.seq);
            self.writers.insert(seen.seq, session);
            self.has_scratch |= seen.volatile;
            // Another session may read it before its outcome is written.
            self.watched
                .extend(seen.versions_written.iter().map(|it| short(it.memory_key.as_bytes())));
        }
        if !seen.enforced && writes {
            scope
                .caveats
                .insert("Some of it was in shadow mode, where containing hides nothing.".into());
        }
        let versions =
            if is_whole && !seen.volatile { seen.versions_written.clone() } else { Vec::new() };
        let (index, store) = (scope.steps.len() - 1, seen.store().filter(|_| is_whole));
        self.unnamed += usize::from(store.is_some());
        self.open
            .insert(seen.seq, Open::Step { index, store, ends: seen.action == "delete", versions });
    }

    fn read(&mut self, seen: &Seen) {
        let is_early = self.scope.query.since.is_some_and(|since| seen.time < since);
        if is_early || self.undelivered.0.contains(&seen.seq) {
            return;
        }
        for version in seen.versions_read.iter().filter(|it| it.version == 0) {
            // An outsider has changed an affected item, and may have left the poison in it.
            if self.scope.items.contains_key(&version.memory_key) && !self.is_poison(version) {
                self.derive(version, None, true);
            }
        }
        let Some(poison) = seen.versions_read.iter().find(|it| self.is_poison(it)) else { return };
        let parent = self.writer_of(poison);
        self.expose(seen, seen.session.as_deref(), "read", parent);
        if seen.kind == "decision" {
            self.open.entry(seen.seq).or_insert(Open::Read);
        }
    }

    fn outcome(&mut self, seen: &Seen) {
        let Some(call) = seen.call else { return };
        match self.open.remove(&call) {
            Some(Open::Read) if matches!(&*seen.outcome, "withheld" | "failed") => {
                self.undelivered.1.push(call)
            }
            Some(open) => self.settle(open, seen),
            None if self.scope.root.start == Start::Restore => {}
            None => {
                for version in seen.versions_written.iter().chain(&seen.versions_unknown) {
                    if version.record.is_some() && self.is_poison(version) {
                        self.derive(version, Some(call), true);
                    }
                }
            }
        }
    }

    fn settle(&mut self, open: Open, outcome: &Seen) {
        let Open::Step { index, store, ends, versions } = open else { return };
        let Some(step) = self.scope.steps.get_mut(index) else { return };
        // After a crash they stay unnamed.
        self.unnamed -= usize::from(store.is_some() && outcome.outcome != "unknown");
        step.cost = outcome.cost.or(step.cost);
        step.fate = match outcome.executed {
            Some(Executed::No) => Fate::Stopped,
            Some(Executed::Yes) => Fate::Done,
            _ => Fate::Unknown,
        };
        let ends = ends || step.fate == Fate::Unknown;
        if step.fate != Fate::Stopped {
            let stored = outcome
                .versions_written
                .iter()
                .chain(&outcome.versions_unknown)
                .filter(|_| store.is_some());
            versions
                .iter()
                .chain(stored)
                .for_each(|version| self.affect(version, store.clone(), ends));
        }
    }

    fn restore(&mut self, seen: &Seen) {
        let Root { start, seq, .. } = self.scope.root;
        for version in &seen.versions_written {
            if start == Start::Restore && seen.part_of == Some(seq) {
                self.scope.taint.records.insert(seen.seq);
                self.affect(version, seen.upstream.clone(), version.record.is_none());
            } else if version.record.is_some() && self.is_poison(version) {
                let is_mixed =
                    self.scope.mixed.covers(&version.memory_key, version.record.as_deref());
                self.derive(version, Some(seen.seq), is_mixed);
                self.affect(version, seen.upstream.clone(), false);
            }
        }
    }

    fn operation(&mut self, seen: Seen) {
        let Seen {
            seq,
            time,
            operator,
            action,
            comment,
            session,
            refused: None,
            incident,
            apply,
            ..
        } = seen
        else {
            return;
        };
        if action == "session.reset" {
            session.map(|session| self.exposed.remove(&short(session.as_bytes())));
        } else if action == "memory.adopt" && apply {
            // What was unverified has this record from now on.
            let Scope { taint, mixed, .. } = &mut self.scope;
            let all = taint.versions.values_mut().chain(mixed.versions.values_mut());
            all.filter(|seqs| seqs.contains(&None)).for_each(|seqs| seqs.extend([Some(seq)]));
        } else if incident == Some(self.scope.root.seq)
            && (apply || action == "incident.recipients")
        {
            self.scope.operations.push(Operation {
                seq,
                time,
                operator: operator.unwrap_or_default(),
                action,
                comment,
            });
        }
    }

    /// Influence goes into an agent with a call, and comes back with its reply.
    fn call_into(&mut self, seen: Seen, session: Option<usize>) {
        let Some(Resource::Upstream(name)) =
            Resource::of_uid(&seen.resource).filter(|_| seen.is_tool())
        else {
            return;
        };
        match (self.gateway.config.upstreams.get(&name).and_then(|it| it.callee.as_ref()), session)
        {
            (Some(Callee::Remote(agent)), Some(_)) => {
                self.scope.caveats.insert(format!("It reached `{agent}` behind another gateway, whose trace has what followed there."));
            }
            (Some(Callee::Local(agent)), Some(session)) => {
                self.delegated.insert(
                    (seen.agent_id.as_deref().unwrap_or_default().into(), agent.clone()),
                    session,
                );
                if seen.callee_session != Some(all_sessions(&self.gateway.keys, agent)) {
                    let callee = Seen { agent_id: Some((**agent).into()), ..seen.clone() };
                    self.expose(&callee, seen.callee_session.as_deref(), "call", Some(session));
                }
            }
            (Some(Callee::Local(_)), None) => match self.session_of(seen.callee_session.as_deref())
            {
                Some(callee) => self.expose(&seen, seen.session.as_deref(), "reply", Some(callee)),
                None => drop(self.visits.insert(seen.seq, seen)),
            },
            _ => {}
        }
    }

    /// The session that called this record's agent, where the agent did not go on in the session
    /// that it was told to.
    fn caller_of(&self, seen: &Seen) -> Option<usize> {
        let agent = Name::from(seen.agent_id.as_deref().filter(|_| !seen.chain.is_empty())?);
        let caller = seen
            .chain
            .iter()
            .find_map(|caller| self.delegated.get(&(caller.clone(), agent.clone())))?;
        let by_token =
            self.gateway.config.agents.get(&agent)?.sessions == crate::config::Sessions::Token;
        (by_token || seen.session == Some(self.gateway.keys.session(&agent, None)))
            .then_some(*caller)
    }

    fn expose(
        &mut self,
        seen: &Seen,
        session: Option<&str>,
        by: &'static str,
        parent: Option<usize>,
    ) {
        let Some(session) = session.filter(|it| self.session_of(Some(it)).is_none()) else {
            return;
        };
        let (agent_id, index) =
            (seen.agent_id.clone().unwrap_or_default(), self.scope.sessions.len());
        let standing = self.gateway.keys.session(&agent_id, None) == session;
        if standing {
            self.scope.caveats.insert(format!("It rests on the standing session of `{agent_id}`, so all that this agent did afterwards is in scope, whichever task it was for."));
        }
        let generation = parent
            .and_then(|parent| self.scope.sessions.get(parent))
            .map_or(1, |it| it.generation + 1);
        self.scope.sessions.push(Exposure {
            session: session.to_owned(),
            agent_id,
            standing,
            since: seen.seq,
            time: seen.time,
            by,
            parent,
            generation,
        });
        self.watched.insert(short(session.as_bytes()));
        self.exposed.insert(short(session.as_bytes()), index);
        let waiting: Vec<_> =
            self.visits.extract_if(|_, it| it.callee_session.as_deref() == Some(session)).collect();
        for (_, caller) in waiting {
            self.expose(
                &Seen { seq: seen.seq, time: seen.time, ..caller.clone() },
                caller.session.as_deref(),
                "reply",
                Some(index),
            );
        }
    }

    /// Notes that what the record `seq` wrote to an item has poison in it from `source`.
    fn derive(&mut self, source: &Version, seq: Option<u64>, is_mixed: bool) {
        let parent = self.writer_of(source);
        self.writers.extend(seq.map(|seq| (seq, parent)));
        let Scope { taint, mixed, .. } = &mut self.scope;
        for set in [taint].into_iter().chain(is_mixed.then_some(mixed)) {
            set.versions.entry(source.memory_key.clone()).or_default().insert(seq);
        }
    }

    fn affect(&mut self, version: &Version, upstream: Option<Name>, ends: bool) {
        self.watched.insert(short(version.memory_key.as_bytes()));
        let affected = self.scope.items.entry(version.memory_key.clone()).or_default();
        affected.upstream = upstream;
        affected.versions.insert(version.version);
        affected.ended.extend(ends.then_some(version.version));
    }

    fn is_poison(&self, version: &Version) -> bool {
        self.scope.taint.covers(&version.memory_key, version.record.as_deref())
    }

    fn writer_of(&self, version: &Version) -> Option<usize> {
        *self.writers.get(&number_in(version.record.as_deref()?)?)?
    }

    fn session_of(&self, session: Option<&str>) -> Option<usize> {
        self.exposed.get(&short(session?.as_bytes())).copied()
    }
}
