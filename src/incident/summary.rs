//! A scope in a size that can be read, however many calls it has.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use smol_str::SmolStr;

use super::Scope;
use super::scope::{Fate, Query, Root, Step};
use crate::call::Cost;
use crate::clock::Time;

/// This generation stands for all later ones too.
pub const DEEPEST: usize = 5;
const POSSIBLE: &str = "This is possible influence, not proof: a session that read the poison may not have acted on it.";

#[derive(Debug, Serialize)]
pub struct Summary<'a> {
    /// False if the hub lacks some of a gateway's log.
    pub is_complete: bool,
    pub root: &'a Root,
    pub query: &'a Query,
    pub totals: Totals,
    /// What was done in no session that is in scope: the first write, and calls whose rules read it.
    pub direct: Vec<Effect>,
    pub groups: Vec<Group>,
    pub caveats: Vec<&'a str>,
}

#[derive(Debug, Default, Serialize)]
pub struct Totals {
    pub agents: usize,
    pub sessions: usize,
    /// These can be undone.
    pub writes: u64,
    pub items: usize,
    /// These cannot. Those whose outcome is unknown are among them.
    pub calls: u64,
    pub unknown: u64,
    pub stopped: u64,
    pub cost: Cost,
}

/// The sessions of one agent that were reached in one way, from one group.
#[derive(Debug, Serialize)]
pub struct Group {
    /// The index of that group.
    pub parent: Option<usize>,
    pub generation: usize,
    pub agent_id: SmolStr,
    pub by: &'static str,
    pub sessions: usize,
    pub standing: bool,
    /// The first of its records.
    pub since: u64,
    pub time: Time,
    pub effects: Vec<Effect>,
}

/// All of one action on one resource.
#[derive(Debug, Serialize)]
pub struct Effect {
    pub action: SmolStr,
    pub resource: SmolStr,
    pub can_be_undone: bool,
    pub done: u64,
    pub unknown: u64,
    pub stopped: u64,
    pub first: (u64, Time),
    pub last: (u64, Time),
}

impl Scope {
    pub fn summary(&self) -> Summary<'_> {
        let (mut groups, mut places, mut group_of) =
            (Vec::<Group>::new(), BTreeMap::new(), Vec::<usize>::new());
        for it in &self.sessions {
            let (parent, generation) =
                (it.parent.and_then(|at| group_of.get(at)).copied(), it.generation.min(DEEPEST));
            let place = *places
                .entry((parent.filter(|_| generation < DEEPEST), generation, &it.agent_id, it.by))
                .or_insert(groups.len());
            if place == groups.len() {
                let (agent_id, effects) = (it.agent_id.clone(), Vec::new());
                groups.push(Group {
                    parent,
                    generation,
                    agent_id,
                    by: it.by,
                    sessions: 0,
                    standing: false,
                    since: it.since,
                    time: it.time,
                    effects,
                });
            }
            groups.get_mut(place).into_iter().for_each(|group| {
                (group.sessions, group.standing) =
                    (group.sessions + 1, group.standing || it.standing)
            });
            group_of.push(place);
        }
        let agents: BTreeSet<_> = self.sessions.iter().map(|it| &it.agent_id).collect();
        let sessions: BTreeSet<_> = self.sessions.iter().map(|it| &it.session).collect();
        let (mut totals, mut direct) = (
            Totals {
                agents: agents.len(),
                sessions: sessions.len(),
                items: self.items.len(),
                ..Totals::default()
            },
            Vec::new(),
        );
        for step in &self.steps {
            let group = step.session.and_then(|at| groups.get_mut(*group_of.get(at)?));
            tally(group.map_or(&mut direct, |group| &mut group.effects), step);
            totals.unknown += u64::from(step.fate == Fate::Unknown);
            match (step.fate, step.writes) {
                (Fate::Stopped, _) => totals.stopped += 1,
                (_, true) => totals.writes += 1,
                (_, false) => {
                    (totals.calls, totals.cost) =
                        (totals.calls + 1, totals.cost.plus(step.cost.unwrap_or_default()))
                }
            }
        }
        let caveats = [POSSIBLE]
            .into_iter()
            .chain(self.gaps.iter().chain(&self.caveats).map(String::as_str))
            .collect();
        Summary {
            is_complete: self.gaps.is_empty(),
            root: &self.root,
            query: &self.query,
            totals,
            direct,
            groups,
            caveats,
        }
    }
}

pub(super) fn tally(effects: &mut Vec<Effect>, step: &Step) {
    let at = (step.seq, step.time);
    if !effects.iter().any(|it| it.is_of(step)) {
        let (action, resource) = (step.action.clone(), step.resource.clone());
        effects.push(Effect {
            action,
            resource,
            can_be_undone: step.writes,
            done: 0,
            unknown: 0,
            stopped: 0,
            first: at,
            last: at,
        });
    }
    let Some(effect) = effects.iter_mut().find(|it| it.is_of(step)) else { return };
    effect.last = at;
    *match step.fate {
        Fate::Done => &mut effect.done,
        Fate::Unknown => &mut effect.unknown,
        Fate::Stopped => &mut effect.stopped,
    } += 1;
}

impl Effect {
    fn is_of(&self, step: &Step) -> bool {
        self.action == step.action && self.resource == step.resource
    }

    /// Such as `mail.send` or `write notes`.
    pub fn name(&self) -> String {
        match self.can_be_undone {
            true => {
                format!("{} {}", self.action, self.resource.split('"').nth(1).unwrap_or_default())
            }
            false => self.action.to_string(),
        }
    }

    /// Such as `12 done, 3 stopped`.
    pub fn counts(&self) -> String {
        let all = [(self.done, "done"), (self.unknown, "unknown"), (self.stopped, "stopped")];
        let some = all
            .iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, name)| format!("{} {name}", grouped(*count)));
        some.collect::<Vec<_>>().join(", ")
    }
}

impl Group {
    /// Such as `mailer: 3 sessions read it`.
    pub fn name(&self) -> String {
        let how = match self.by {
            "read" => "read it",
            "call" if self.sessions == 1 => "was called",
            "call" => "were called",
            _ => "got a reply",
        };
        let standing = if self.standing { " (standing)" } else { "" };
        let later = if self.generation == DEEPEST { ", here or further on" } else { "" };
        format!(
            "{}: {}{standing} {how}{later}",
            self.agent_id,
            counted(self.sessions as u64, "session")
        )
    }
}

impl Summary<'_> {
    /// As lines for a terminal.
    pub fn tree(&self) -> String {
        let (
            Root { seq, time, .. },
            Totals { agents, sessions, writes, items, calls, unknown, stopped, cost },
        ) = (self.root, &self.totals);
        let mut text = format!("record {seq} at {:.19}Z: {}\n", time.to_string(), self.root.name());
        self.branch(None, "", &mut text);
        let [agents, sessions, items] = [(agents, "agent"), (sessions, "session"), (items, "item")]
            .map(|(count, noun)| counted(*count as u64, noun));
        text += &format!(
            "\nReached           {sessions} of {agents}\nCan be undone     {} to {items}\n",
            counted(*writes, "write")
        );
        text += &format!("Cannot be undone  {}", counted(*calls, "call"));
        text.extend((*cost != Cost::default()).then(|| format!(", at a cost of {cost}")));
        text.extend(
            (*unknown > 0)
                .then(|| format!("\nOutcome unknown   {} of all these", grouped(*unknown))),
        );
        text += &format!("\nStopped           {}\n\n", grouped(*stopped));
        text + &self.caveats.join("\n") + "\n"
    }

    fn branch(&self, at: Option<usize>, indent: &str, text: &mut String) {
        let effects =
            at.and_then(|at| self.groups.get(at)).map_or(&self.direct, |group| &group.effects);
        let effects = effects.iter().filter(|it| it.last.0 != self.root.seq).map(|it| {
            let records = if it.first == it.last {
                format!("record {}", it.first.0)
            } else {
                format!("records {} to {}", it.first.0, it.last.0)
            };
            let lasting = if it.can_be_undone || it.done + it.unknown == 0 {
                ""
            } else {
                ", cannot be undone"
            };
            (format!("{}: {}{lasting} ({records})", it.name(), it.counts()), None)
        });
        let groups = self.groups.iter().enumerate().filter(|(_, group)| group.parent == at);
        let all: Vec<_> = effects
            .chain(groups.map(|(index, it)| {
                (format!("{} (from record {})", it.name(), it.since), Some(index))
            }))
            .collect();
        for (number, (line, below)) in (1..).zip(&all) {
            let (fork, further) =
                if number == all.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            text.extend([indent, fork, line, "\n"]);
            below.inspect(|_| self.branch(*below, &[indent, further].concat(), text));
        }
    }
}

impl Root {
    pub fn name(&self) -> String {
        use super::scope::Start;
        let (agent, place) = (
            self.agent_id.as_deref().unwrap_or("an operator"),
            self.resource.split('"').nth(1).unwrap_or("memory"),
        );
        let labels = self.labels.iter().map(|it| &**it).collect::<Vec<_>>().join(", ");
        let labels = if labels.is_empty() { labels } else { format!(" [{labels}]") };
        match self.start {
            Start::Write => format!("{agent} wrote to {place}{labels}"),
            Start::Reply => format!("{agent} got the reply of {}", self.action),
            Start::Unverified => format!("an unverified item of {place} was first read"),
            Start::Restore => format!("an operator's {}", self.action),
        }
    }
}

/// Such as `100,000`.
pub fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}
