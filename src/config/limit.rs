//! `[[limits]]`.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::value::{Amount, Identifier, List, Period};
use super::{Config, Origin, Protocol, Upstream};
use crate::call::{Action, Cost, Name};
use crate::source::Problem;

#[derive(Clone, Debug)]
pub struct Limit {
    pub id: Name,
    /// If there are none of these and no `groups`, it is for every agent.
    pub agents: BTreeSet<Name>,
    pub groups: BTreeSet<Name>,
    /// If there are none, it is for every action.
    pub actions: BTreeSet<Name>,
    /// What has a counter of its own.
    pub by: BTreeSet<By>,
    pub calls: Option<u64>,
    pub cost: Option<Cost>,
    pub concurrent: Option<u64>,
    /// `None` if it limits only concurrent calls.
    pub per: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum By {
    Agent,
    Group,
    Action,
    User,
    Session,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LimitFile {
    id: Spanned<Identifier>,
    agents: Option<Spanned<List<Identifier>>>,
    groups: Option<Spanned<List<Identifier>>>,
    actions: Option<Spanned<List<String>>>,
    by: Option<List<By>>,
    calls: Option<u64>,
    cost: Option<Amount>,
    concurrent: Option<u64>,
    per: Option<Period>,
}

impl LimitFile {
    /// `config` has the limits before this one.
    pub fn compile(self, config: &Config, origin: &Origin<'_>) -> Result<Limit, Problem> {
        let source = origin.source;
        let names =
            |list: Spanned<List<Identifier>>| Spanned::new(list.span(), list.into_inner().names());
        let actions = self.actions.map(|list| {
            Spanned::new(
                list.span(),
                list.get_ref().0.iter().map(|name| name.trim().into()).collect(),
            )
        });
        let checked = |given: Option<Spanned<BTreeSet<Name>>>,
                       check: &dyn Fn(&str) -> Result<(), Problem>| {
            let Some(given) = given else { return Ok(BTreeSet::new()) };
            if given.get_ref().is_empty() {
                return Err(source.error(given.span(), "this is empty; leave it out to mean all"));
            }
            let unknown = given.get_ref().iter().find_map(|name| check(name).err());
            unknown.map_or(Ok(given.get_ref().clone()), |problem| {
                Err(problem.at(source, given.span()))
            })
        };
        let groups = checked(self.groups.map(names), &|name| config.check_group(name))?;
        let limit = Limit {
            id: self.id.get_ref().0.clone(),
            agents: checked(self.agents.map(names), &|name| config.check_agent(name))?,
            groups,
            actions: checked(actions, &|name| config.check_action(name))?,
            by: self.by.map_or([By::Agent].into(), |by| by.0.into_iter().collect()),
            calls: self.calls,
            cost: self.cost.map(|cost| cost.0),
            concurrent: self.concurrent,
            per: self.per.map(|period| period.0),
        };
        let windowed = limit.calls.is_some() || limit.cost.is_some();
        let message = if config.limits.iter().any(|other| other.id == limit.id) {
            "another limit has this id"
        } else if !windowed && limit.concurrent.is_none() {
            "a limit needs `calls`, `cost` or `concurrent`"
        } else if windowed != limit.per.is_some() {
            "`calls` and `cost` need `per`, such as \"1h\", and `per` needs one of them"
        } else if limit.cost.is_some() && !limit.has_a_cost(config) {
            "no tool that this limit is for has a `cost`, so nothing would be charged to it"
        } else if limit.by.contains(&By::Group) && config.groups().is_empty() {
            "this limit is counted by group, and no agent is in one"
        } else {
            return Ok(limit);
        };
        Err(source.error(self.id.span(), message))
    }
}

impl Limit {
    fn has_a_cost(&self, config: &Config) -> bool {
        let priced = |action: &Action| {
            let names = |name: &Name| matches!(name.rsplit('.').next(), Some(last) if last == "*" || last == action.name());
            (self.actions.is_empty() || self.actions.iter().any(names))
                && config.namespaces().any(|namespace| namespace.cost(action).is_some())
        };
        Action::ON_MEMORY.iter().any(priced)
            || config.upstreams.iter().any(|(name, upstream)| {
                let all = self.actions.is_empty() || self.actions.contains(&*format!("{name}.*"));
                let mut priced = upstream.tools.values().filter(|tool| tool.cost.is_some());
                priced.any(|tool| all || self.actions.contains(&tool.action))
            })
    }
}

impl Config {
    pub fn check_agent(&self, name: &str) -> Result<(), Problem> {
        known(name, "an agent", self.agents.keys().map(|name| &**name))
    }

    pub fn check_group(&self, name: &str) -> Result<(), Problem> {
        known(name, "a group of any agent", self.groups().into_iter())
    }

    pub fn check_namespace(&self, name: &str) -> Result<(), Problem> {
        let stores = self.upstreams.iter().filter(|(_, upstream)| upstream.store.is_some());
        let all = self.memory.keys().chain(stores.map(|(name, _)| name));
        known(name, "a memory namespace", all.map(|name| &**name))
    }

    /// Checks a name that [`crate::call::Subject::is`] will be asked about. The lock file
    /// can give an MCP server any tool, so there [`Upstream::check_action`] has the last word.
    pub fn check_action(&self, name: &str) -> Result<(), Problem> {
        let (upstream, tool) = name.split_once('.').unwrap_or_default();
        let unlisted = self.upstreams.get(upstream).is_some_and(|upstream| match upstream.store {
            Some(_) => Action::ON_MEMORY.iter().any(|action| action.name() == tool),
            None => upstream.protocol == Protocol::Mcp && super::is_tool_name(tool),
        });
        let whole: Vec<_> = self.upstreams.keys().map(|name| format!("{name}.*")).collect();
        let tools = (self.upstreams.values())
            .flat_map(|upstream| upstream.tools.values().chain(upstream.methods.values()));
        let native = [Action::Write, Action::Read, Action::Delete, Action::Reveal];
        let all = (tools.map(|tool| &*tool.action).chain(whole.iter().map(String::as_str)))
            .chain(native.iter().map(Action::name));
        if unlisted { Ok(()) } else { known(name, "an action", all) }
    }
}

impl Upstream {
    /// For a name that starts with this upstream's, once its tools are pinned.
    pub fn check_action(&self, name: &str) -> Result<(), Problem> {
        let actions = self.tools.values().chain(self.methods.values()).map(|tool| &*tool.action);
        if self.closed && self.store.is_none() && !name.ends_with(".*") {
            known(name, "an action", actions)
        } else {
            Ok(())
        }
    }
}

fn known<'a>(name: &str, what: &str, all: impl Iterator<Item = &'a str>) -> Result<(), Problem> {
    let all: Vec<_> = all.collect();
    let unknown =
        || Problem::error(format!("`{}` is not {what} in the config", name.escape_debug()));
    all.contains(&name).then_some(()).ok_or_else(|| unknown().suggest(name, all))
}
