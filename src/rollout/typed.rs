//! A call that a person has typed in, and what the policies make of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;

use crate::call::{
    Action, Author, Call, Caller, Code, Cost, Decision, Item, Mode, Name, Part, Provenance,
    Refusal, Resource, Spent, Subject, Tool,
};
use crate::clock::Time;
use crate::config::Config;
use crate::dlp::Scanner;
use crate::gateway::{Rehearsal, Rehearsed};
use crate::handles::Mint;
use crate::json::Rules;
use crate::keys::Keys;
use crate::policy::{Opening, PolicySet, Question, Ruling, decide, explain};
use crate::source::Problem;

/// See `docs/policy-tools.md`. The last four are for a test case.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Typed {
    pub agent: Option<String>,
    pub action: String,
    pub resource: Option<String>,
    pub tool: Option<String>,
    pub input: Option<toml::Value>,
    pub json: Option<String>,
    pub labels: BTreeSet<Name>,
    pub chain: Vec<Name>,
    pub groups: BTreeSet<Name>,
    pub user: Option<String>,
    pub now: Option<toml::Value>,
    pub unscanned: bool,
    spent: BTreeMap<Name, Used>,
    item: Option<Stored>,
    memory: BTreeMap<Name, Stored>,
    kind: Option<String>,
    path: Option<String>,
    pub name: Option<String>,
    pub expect: Option<Decision>,
    pub policies: Option<BTreeSet<Name>>,
    pub sanitized: Option<BTreeSet<String>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Used {
    calls: u64,
    cost: Option<toml::Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Stored {
    value: Option<toml::Value>,
    author: Author,
    labels: BTreeSet<Name>,
    writer: Option<Name>,
    owner: Option<String>,
    written_at: Option<toml::Value>,
}

/// What typed calls are judged with.
#[derive(Clone, Copy)]
pub struct Bench<'a> {
    pub config: &'a Config,
    pub rehearsal: Rehearsal<'a>,
}

/// The same with no gateway, data folder or secret.
pub struct Offline {
    pub config: Config,
    pub policies: PolicySet,
    scanner: Scanner,
    mint: Mint,
}

/// The key that is at fault, and why.
pub struct Mistake(pub &'static str, pub Problem);

#[derive(Debug)]
pub struct Prepared {
    pub call: Call,
    pub now: Time,
    /// For `reveal`, the handle's kind and its place.
    opening: Option<(String, String)>,
}

impl Offline {
    pub fn load(config: Config) -> Result<Self, Vec<Problem>> {
        let policies = PolicySet::load(&config)?;
        let (scanner, keys) = Scanner::new(&config.dlp)
            .and_then(|it| Ok((it, Keys::throwaway()?)))
            .map_err(|it| vec![it])?;
        Ok(Self { mint: Mint::new(keys.into(), config.handles.scope), config, policies, scanner })
    }

    pub fn bench(&self) -> Bench<'_> {
        let Self { config, policies, scanner, mint } = self;
        Bench { config, rehearsal: Rehearsal { scanner, mint, policies } }
    }
}

impl Bench<'_> {
    pub fn prepare(self, typed: &Typed) -> Result<Prepared, Mistake> {
        let now = typed.now.as_ref().map_or(Ok(Time::now()), |it| time(it, "now"))?;
        let ((action, resource, tool), mut caller) = (self.target(typed)?, self.caller(typed)?);
        let declared = self.rehearsal.policies.tool(&action, &resource);
        let facts = declared.map(|it| &it.facts).into_iter().flatten().map(|(name, _)| &**name);
        if let Some(name) = facts.clone().find(|name| !typed.memory.contains_key(*name)) {
            return Err(mistake(
                "action",
                format!("this tool's rules read `memory.{name}`, so give that"),
            ));
        }
        for (name, stored) in &typed.memory {
            known("memory", name, "a memory item that this tool reads", facts.clone())?;
            let value =
                stored.value.as_ref().map(|it| Part::json(as_json(it).into(), Rules::lenient(512)));
            let parts = value.and_then(Result::ok).into_iter().collect();
            let provenance = Some(stored.provenance(&caller.agent, now, "memory")?);
            caller.facts.insert(name.clone(), Item { parts, provenance, ..Item::default() });
        }
        let has_item = matches!(
            (&action, &resource),
            (Action::Override | Action::Receive, Resource::Memory(_))
        );
        if typed.item.as_ref().is_some_and(|it| !has_item || it.value.is_some()) {
            return Err(mistake(
                "item",
                "`item` is for `receive` and `override` on memory, and its value is the `input`",
            ));
        }
        let stored = has_item
            .then(|| typed.item.clone().unwrap_or_default().provenance(&caller.agent, now, "item"));
        let opening = match (&typed.kind, &typed.path, action == Action::Reveal) {
            (Some(kind), path, true) => {
                known(
                    "kind",
                    kind,
                    "a kind that is on",
                    self.config.dlp.kinds.keys().map(|it| it.0),
                )?;
                Some((kind.clone(), path.clone().unwrap_or_default()))
            }
            (None, None, false) => None,
            _ => {
                return Err(mistake(
                    "action",
                    "`reveal` needs a `kind`, and only it takes that and a `path`",
                ));
            }
        };
        let subject =
            Subject { caller: caller.into(), action, resource, tool, mode: Mode::Enforce };
        let item =
            Item { unscanned: typed.unscanned, provenance: stored.transpose()?, ..Item::default() };
        let mut prepared =
            Prepared { call: Call { subject, items: vec![item], flaw: None }, now, opening };
        if let Some(json) = typed.content()? {
            self.fill(&mut prepared.call, json);
        }
        match prepared.call.flaw.as_ref().filter(|it| it.code == Code::Malformed) {
            Some(flaw) => Err(mistake("json", format!("this is not JSON: {flaw}"))),
            None => Ok(prepared),
        }
    }

    /// Gives a call its content, and refuses what a request would be refused for unjudged.
    pub fn fill(self, Call { subject, items, flaw }: &mut Call, json: String) {
        let (Some(item), limits) = (items.first_mut(), self.config.http) else { return };
        let is_sent = subject.action.needs_permit();
        let read = || {
            if is_sent && json.len() > limits.max_body {
                return Err(Refusal::new(Code::TooLarge, "the body is over `http.max_body`"));
            }
            let rules = Rules { lenient: !is_sent, ..Rules::strict(limits.max_json_depth) };
            let part = Part::json(json.into(), rules)?;
            let namespace = self
                .config
                .namespace(&subject.resource)
                .filter(|_| subject.action == Action::Write);
            namespace.map_or(Ok(()), |it| it.check(part.raw()))?;
            item.parts = vec![part];
            let tool = self.rehearsal.policies.tool(&subject.action, &subject.resource);
            tool.map_or(Ok(()), |tool| tool.refuse_ambiguity(item))
        };
        *flaw = read().err();
    }

    pub fn judge(self, Prepared { call, now, opening }: &Prepared) -> (Rehearsed, Vec<Ruling>) {
        let (policies, checks, nothing) =
            (self.rehearsal.policies, &BTreeMap::new(), Item::default());
        let (mut rehearsed, item) =
            (self.rehearsal.judge(call, *now), call.items.first().unwrap_or(&nothing));
        let opening = opening.as_ref().map(|(kind, path)| Opening { kind, path, checks });
        let question = Question { subject: &call.subject, item, dlp: &rehearsed.dlp, opening };
        let rules =
            if call.flaw.is_some() { Vec::new() } else { explain(&question, policies, *now) };
        if opening.is_some() && call.flaw.is_none() {
            rehearsed.verdict = decide(&question, policies, *now);
        }
        (rehearsed, rules)
    }

    fn target(self, typed: &Typed) -> Result<(Action, Resource, Tool), Mistake> {
        let (policies, name) = (self.rehearsal.policies, typed.action.trim());
        let (situations, tool) = (policies.situations(), typed.tool.as_deref().map(str::trim));
        let given = typed.resource.as_deref().map(str::trim);
        let given = given.map(|it| Resource::of_uid(it).map_or(it.into(), |it| it.name().clone()));
        let unknown = || {
            let message = if name.is_empty() {
                "this needs an `action`".into()
            } else {
                format!("`{name}` is not an action")
            };
            Mistake(
                "action",
                Problem::error(message).suggest(name, situations.iter().map(|it| it.0.name())),
            )
        };
        let action = Action::named(name).ok_or_else(unknown)?;
        if let Some((upstream, own)) = name.split_once('.') {
            let (resource, any) =
                (Resource::Upstream(upstream.into()), Action::Tool(format!("{upstream}.*").into()));
            let (action, tool) = match (policies.knows(&action, &resource), own, tool) {
                _ if given.as_deref().is_some_and(|it| it != upstream) => {
                    return Err(mistake("resource", "a tool's resource is its upstream"));
                }
                (true, "*", Some(tool)) => (any, tool),
                (true, "*", None) => {
                    return Err(mistake(
                        "action",
                        "a call to an open upstream needs a `tool`, such as \"POST /path\"",
                    ));
                }
                (true, _, None) => (action, own),
                (false, _, None)
                    if policies.knows(&any, &resource) && policies.server(upstream).is_some() =>
                {
                    (any, own)
                }
                (true, _, Some(_)) => {
                    return Err(mistake("tool", "the action names the tool already"));
                }
                _ => return Err(unknown()),
            };
            return Ok((action, resource, Tool::named(tool.into())));
        }
        let possible = situations.iter().filter(|it| it.0 == action).map(|it| &**it.1.name());
        let given = given.ok_or_else(|| {
            mistake("action", format!("`{name}` needs a `resource`: a namespace or an upstream"))
        })?;
        let both = [Resource::Memory(given.clone()), Resource::Upstream(given.clone())];
        let resource =
            both.into_iter().find(|it| policies.knows(&action, it)).ok_or_else(|| {
                let problem =
                    Problem::error(format!("`{given}` is nothing that `{name}` is done to"));
                Mistake("resource", problem.suggest(&given, possible))
            })?;
        let usual = match (&action, &resource) {
            (Action::Receive, Resource::Memory(_)) => "read",
            (Action::Reveal, Resource::Memory(_)) => "write",
            (_, Resource::Memory(_)) if tool.is_some() => {
                return Err(mistake("tool", "this action has no `tool`"));
            }
            (_, Resource::Memory(_)) => name,
            _ => "",
        };
        let tool = Tool::named(tool.unwrap_or(usual).into());
        Ok((action, resource, tool))
    }

    fn caller(self, typed: &Typed) -> Result<Caller, Mistake> {
        let config = self.config;
        let (agents, only) = (
            config.agents.keys().map(|it| &**it),
            config.agents.keys().next().filter(|_| config.agents.len() == 1),
        );
        let agent = typed.agent.as_deref().map(str::trim).or(only.map(|it| &**it));
        let agent = agent.ok_or_else(|| mistake("action", "this needs an `agent`"))?;
        known("agent", agent, "an agent", agents.clone())?;
        typed
            .groups
            .iter()
            .try_for_each(|it| known("groups", it, "a group", config.groups().iter().copied()))?;
        if config.peers.is_empty() {
            typed.chain.iter().try_for_each(|it| known("chain", it, "an agent", agents.clone()))?;
            let labels =
                config.labels().into_iter().chain([Provenance::UNVERIFIED]).collect::<Vec<_>>();
            typed.labels.iter().try_for_each(|it| {
                known("labels", it, "a label that the config gives", labels.iter().copied())
            })?;
        }
        let limits = config.limits.iter().filter(|it| it.per.is_some()).map(|it| &*it.id);
        let mut spent =
            BTreeMap::from_iter(limits.clone().map(|id| (Name::from(id), Spent::default())));
        for (id, Used { calls, cost }) in &typed.spent {
            known("spent", id, "a limit with a window", limits.clone())?;
            let cost = cost
                .as_ref()
                .map_or(Some(Cost::default()), |it| Cost::parse(as_json(it).trim_matches('"')));
            spent.insert(
                id.clone(),
                Spent {
                    calls: *calls,
                    cost: cost.ok_or_else(|| mistake("spent", "this is not a cost"))?,
                },
            );
        }
        let own = config.agents.get(agent).cloned().unwrap_or_default();
        Ok(Caller {
            agent: agent.into(),
            groups: typed.groups.clone(),
            author: own.author,
            labels: &own.labels | &typed.labels,
            chain: typed.chain.clone(),
            user: typed.user.clone(),
            spent,
            ..Caller::default()
        })
    }
}

impl Typed {
    pub fn content(&self) -> Result<Option<String>, Mistake> {
        match (&self.input, &self.json) {
            (Some(_), Some(_)) => Err(mistake("json", "give `input` or `json`, not both")),
            (input, json) => Ok(input.as_ref().map(as_json).or(json.clone())),
        }
    }
}

impl Stored {
    fn provenance(
        &self,
        agent: &Name,
        now: Time,
        key: &'static str,
    ) -> Result<Arc<Provenance>, Mistake> {
        let Self { author, labels, writer, owner, written_at, .. } = self.clone();
        let written_at = written_at.map_or(Ok(now), |it| time(&it, key))?;
        Ok(Provenance {
            author,
            labels,
            writer: writer.unwrap_or(agent.clone()),
            owner,
            written_at,
            ..Provenance::default()
        }
        .into())
    }
}

fn as_json(value: &toml::Value) -> String {
    fn convert(value: &toml::Value) -> serde_json::Value {
        match value {
            toml::Value::Datetime(time) => time.to_string().into(),
            toml::Value::Array(list) => list.iter().map(convert).collect(),
            toml::Value::Table(table) => {
                table.iter().map(|(key, it)| (key.clone(), convert(it))).collect()
            }
            other => serde_json::json!(other),
        }
    }
    convert(value).to_string()
}

fn time(given: &toml::Value, key: &'static str) -> Result<Time, Mistake> {
    as_json(given)
        .trim_matches('"')
        .trim()
        .parse()
        .map_err(|_| mistake(key, "expected a time such as 2026-01-31T09:00:00Z"))
}

pub fn known<'a>(
    key: &'static str,
    name: &str,
    what: &str,
    all: impl Iterator<Item = &'a str> + Clone,
) -> Result<(), Mistake> {
    match all.clone().any(|it| it == name) {
        true => Ok(()),
        false => {
            Err(Mistake(key, Problem::error(format!("`{name}` is not {what}")).suggest(name, all)))
        }
    }
}

pub fn mistake(key: &'static str, message: impl Into<String>) -> Mistake {
    Mistake(key, Problem::error(message))
}
