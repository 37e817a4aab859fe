//! Cedar policies: loading and checking a set, and the one function that decides a call.

mod bounds;
mod checks;
mod context;
mod decide;
mod entities;
mod explain;
mod files;
mod lint;
mod never;
mod reads;
mod rule;
mod schema;
mod signed;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

pub use bounds::Bound;
pub use decide::{Opening, Question, could_allow, decide, decide_request};
pub use explain::{Outcome, Ruling, explain};
pub use files::{Stamp, Written, test_files};
pub use schema::schema_text;
pub use signed::{BundleKey, Signed};

use rustc_hash::FxHashMap;
use smol_str::SmolStr;

use crate::call::{Action, Kind, Name, Resource, Subject};
use crate::config::{Agent, Check, Config, Protocol, Store, ToolConfig, Upstream};
use crate::segment::sha256;
use crate::source::{Problem, Source};
use entities::Hierarchy;
use reads::Needs;
use rule::Rule;
use schema::{Model, Situation};

/// Policies that passed every check, in the form that deciding wants. It never changes.
#[derive(Debug)]
pub struct PolicySet {
    version: Name,
    /// What it was loaded from.
    written: Option<Written>,
    rules: Vec<Rule>,
    /// Cedar tries every policy that it is given, so each situation gets only its own.
    slices: FxHashMap<(Action, Resource), Slice>,
    entities: Hierarchy,
    /// The limits that some rule reads in `context.spent`.
    limits_read: Vec<Name>,
    checks: BTreeMap<Name, Check>,
    /// The MCP upstreams, with the tools that were pinned beside these policies.
    servers: BTreeMap<Name, Upstream>,
    sources: Sources,
    warnings: Vec<Problem>,
}

/// What sets the parts of the context that a record can only tell the results of.
#[derive(Debug)]
pub struct Sources {
    pub kinds: Vec<Kind>,
    /// Digests of the settings.
    pub dlp: [u8; 32],
    pub labels: [u8; 32],
    pub authors: [u8; 32],
    /// Each limit's settings, by its id.
    pub limits: BTreeMap<Name, String>,
}

#[derive(Debug)]
struct Slice {
    situation: Situation,
    /// Indices into the set's rules.
    rules: Vec<usize>,
    /// What those rules read. Nothing else is built for them.
    needs: Needs,
}

impl PolicySet {
    /// Reads and compiles the config's policy folder, with its lock file.
    pub fn load(config: &Config) -> Result<Self, Vec<Problem>> {
        Self::of(config, Written::read(config).map_err(|problem| vec![problem])?)
    }

    pub fn of(config: &Config, written: Written) -> Result<Self, Vec<Problem>> {
        let set = Self { written: Some(written.clone()), ..written.compile(config)? };
        let named = config
            .limits
            .iter()
            .flat_map(|limit| limit.actions.iter().map(move |name| (limit, name)));
        let unknown: Vec<_> = named
            .filter_map(|(limit, name)| Some((&limit.id, set.check_action(name).err()?.brief())))
            .map(|(id, problem)| Problem::error(format!("the limit `{id}`: {problem}")))
            .collect();
        if unknown.is_empty() { Ok(set) } else { Err(unknown) }
    }

    /// Another folder's, with the same config.
    pub fn load_from(config: &Config, folder: &Path) -> Result<Self, Vec<Problem>> {
        Self::load(&Config { policies: folder.into(), policies_named: true, ..config.clone() })
    }

    /// `sources` are the policy files, each with its path below the policy folder.
    pub fn compile(config: &Config, sources: &[(String, Source)]) -> Result<Self, Vec<Problem>> {
        let model = Model::new(config).map_err(|problem| vec![problem])?;
        let (rules, mut problems) = rule::parse_all(sources, &model, config);
        let (entities, situations) =
            model.world(config, &rules).map_err(|problem| vec![problem])?;
        let mut slices = FxHashMap::default();
        let mut applies = vec![Vec::new(); rules.len()];
        for situation in &situations {
            let mut slice =
                Slice { situation: situation.clone(), rules: Vec::new(), needs: Needs::default() };
            for ((index, rule), applies) in rules.iter().enumerate().zip(&mut applies) {
                if rule.covers(situation, &entities) {
                    slice.rules.push(index);
                    slice.needs.add(&rule.reads);
                    applies.push(situation);
                }
            }
            slices.insert((situation.action.clone(), situation.resource.clone()), slice);
        }
        let sanitizes = rules.iter().any(|rule| rule.sanitize.is_some());
        let mut idle = Vec::new();
        for (rule, situations) in rules.iter().zip(applies) {
            idle.extend(never::applies(rule, &situations, (&rules, &slices)));
            problems.extend(lint::check(rule, &situations, config));
            problems.extend(lint::standing_sessions(rule, config, &entities));
            problems.extend(lint::wide_reveal(rule, &situations).filter(|_| sanitizes));
        }
        if problems.iter().any(|problem| !problem.is_warning()) {
            return Err(problems);
        }
        problems.append(&mut idle);
        if rules.is_empty() {
            let message =
                format!("{} has no policies, so nothing is permitted", config.policies.display());
            problems.push(Problem::error(message).into_warning());
        }
        problems.extend(config.warnings.iter().cloned().chain(lint::invisible_fields(config)));
        let servers =
            config.upstreams.iter().filter(|(_, upstream)| upstream.protocol == Protocol::Mcp);
        let servers = servers.map(|(name, upstream)| (name.clone(), upstream.clone())).collect();
        let (version, checks) = (version(config, &model, &rules), config.checks.clone());
        let mut needs = Needs::default();
        rules.iter().for_each(|rule| needs.add(&rule.reads));
        let is_read = |id: &Name| needs.of("spent").is_some_and(|spent| spent.of(id).is_some());
        let windowed = config.limits.iter().filter(|limit| limit.per.is_some());
        Ok(Self {
            limits_read: windowed.map(|limit| limit.id.clone()).filter(is_read).collect(),
            version,
            written: None,
            rules,
            slices,
            entities: Hierarchy::new(entities),
            checks,
            servers,
            sources: Sources::of(config),
            warnings: problems,
        })
    }

    /// A digest of all that decides. Comments, layout and encoding do not change it.
    pub fn version(&self) -> &Name {
        &self.version
    }

    pub fn written(&self) -> Option<&Written> {
        self.written.as_ref()
    }

    pub fn check(&self, name: &str) -> Option<&Check> {
        self.checks.get(name)
    }

    /// The parts of the context that the rules for a call may read, such as `["input", "to"]`.
    /// `None` if the set does not know its action or its resource.
    pub fn reads(&self, subject: &Subject) -> Option<Vec<&[SmolStr]>> {
        let (slice, (principal, entities)) = self
            .slice(&subject.action, &subject.resource)
            .zip(self.entities.of(&subject.caller))?;
        let rules = self
            .rules_of(slice)
            .filter(|rule| !rule.shadow && rule::in_scope(&rule.principal, &principal, &entities));
        static DLP: [SmolStr; 1] = [SmolStr::new_static("dlp")];
        let paths = rules.flat_map(|rule| {
            rule.reads
                .iter()
                .map(|read| &*read.path)
                .chain(rule.sanitize.as_ref().map(|_| &DLP[..]))
        });
        Some(paths.collect())
    }

    pub fn sources(&self) -> &Sources {
        &self.sources
    }

    /// Each action with each resource that it can be done to, in order.
    pub fn situations(&self) -> Vec<&(Action, Resource)> {
        let mut all = Vec::from_iter(self.slices.keys());
        all.sort_by_key(|(action, resource)| (resource.name(), action.name()));
        all
    }

    pub fn knows(&self, action: &Action, resource: &Resource) -> bool {
        self.slice(action, resource).is_some()
    }

    /// The literals that the rules for this compare the context with, each with its path there.
    pub fn bounds(&self, action: &Action, resource: &Resource) -> BTreeSet<(Vec<SmolStr>, Bound)> {
        let rules = self.slice(action, resource).into_iter().flat_map(|slice| self.rules_of(slice));
        rules.flat_map(|rule| bounds::of(&rule.policy.condition())).collect()
    }

    pub fn checks(&self) -> impl Iterator<Item = (&Name, &Check)> {
        self.checks.iter()
    }

    pub fn len(&self) -> usize {
        self.rules.len()
    }

    pub fn warnings(&self) -> &[Problem] {
        &self.warnings
    }

    /// Whether any policy can apply to this action on this resource.
    pub fn has_rules(&self, action: Action, resource: &Resource) -> bool {
        self.slice(&action, resource).is_some_and(|slice| !slice.rules.is_empty())
    }

    /// Whether any of those policies is enforced.
    pub fn enforces(&self, action: Action, resource: &Resource) -> bool {
        let slice = self.slice(&action, resource);
        slice
            .iter()
            .flat_map(|slice| &slice.rules)
            .any(|&index| self.rules.get(index).is_some_and(|rule| !rule.shadow))
    }

    pub fn limits_read(&self) -> &[Name] {
        &self.limits_read
    }

    pub fn asks_for_approvals(&self) -> bool {
        self.rules.iter().any(|rule| rule.approval.is_some())
    }

    /// Refuses the name of a tool that an MCP server does not have as it is declared and pinned.
    pub fn check_action(&self, name: &str) -> Result<(), Problem> {
        let server = name.split_once('.').and_then(|(upstream, _)| self.server(upstream));
        server.map_or(Ok(()), |server| server.check_action(name))
    }

    pub fn server(&self, name: &str) -> Option<&Upstream> {
        self.servers.get(name)
    }

    /// The declared tool that an action is.
    pub fn tool(&self, action: &Action, resource: &Resource) -> Option<&ToolConfig> {
        self.slice(action, resource)?.situation.tool.as_deref()
    }

    /// Whether the config or a rule names this collection of a store.
    pub fn names(&self, collection: &Resource) -> bool {
        self.slices.contains_key(&(Action::Read, collection.clone()))
    }

    /// Those of a store that are so named.
    pub fn collections<'a>(&'a self, upstream: &'a str) -> impl Iterator<Item = &'a Resource> {
        let read = self.slices.keys().filter(|(action, _)| *action == Action::Read);
        read.map(|(_, resource)| resource).filter(move |it| it.upstream() == Some(upstream))
    }

    pub fn reads_labels(&self) -> bool {
        self.rules.iter().any(|rule| lint::reads_field(rule, "labels"))
    }

    fn rules_of<'a>(&'a self, slice: &'a Slice) -> impl Iterator<Item = &'a Rule> {
        slice.rules.iter().filter_map(|&index| self.rules.get(index))
    }

    fn slice(&self, action: &Action, resource: &Resource) -> Option<&Slice> {
        self.slices.get(&(action.clone(), resource.clone())).or_else(|| {
            let store = resource.upstream().filter(|_| matches!(resource, Resource::Memory(_)))?;
            let others = Resource::Memory([store, "/", Store::OTHERS].concat().into());
            self.slices.get(&(action.clone(), others))
        })
    }
}

impl Sources {
    fn of(config: &Config) -> Self {
        let of_agents = config.agents.iter().map(|(name, agent)| (name, &agent.labels));
        let of_upstreams = config.upstreams.iter().flat_map(|(name, upstream)| {
            let tools = upstream.tools.values().map(|tool| (&tool.action, &tool.labels));
            tools.chain([(name, &upstream.labels)])
        });
        let labels = Vec::from_iter(of_agents.chain(of_upstreams).filter(|(_, it)| !it.is_empty()));
        let trusted = config.agents.iter().filter(|(_, agent)| !agent.author.is_model());
        let authors = Vec::from_iter(trusted.map(|(name, agent)| (name, agent.author)));
        let [dlp, labels, authors] =
            [format!("{:?}", config.dlp), format!("{labels:?}"), format!("{authors:?}")]
                .map(|it| sha256(&[it.as_bytes()]));
        let limits = config.limits.iter().map(|it| (it.id.clone(), format!("{it:?}"))).collect();
        Self { kinds: config.dlp.kinds.keys().copied().collect(), dlp, labels, authors, limits }
    }
}

fn version(config: &Config, model: &Model, rules: &[Rule]) -> Name {
    let Config { mode, default_agent, checks, http, .. } = config;
    let limits = (http.max_body, http.max_json_depth, crate::dlp::VERSION);
    let mut lines =
        vec![model.text.clone(), format!("{mode:?} {default_agent:?} {checks:?} {limits:?}")];
    for (name, agent) in &config.agents {
        let Agent { groups, sessions, mode, asserts_user, author, labels, .. } = agent;
        lines.push(format!(
            "{name} {groups:?} {sessions:?} {mode:?} {asserts_user} {author:?} {labels:?}"
        ));
    }
    for (name, upstream) in &config.upstreams {
        lines.push(format!(
            "{name} {:?} {} {:?} {:?} {:?}",
            upstream.mode,
            upstream.allow_encoded_slashes,
            upstream.tools,
            upstream.store,
            upstream.labels
        ));
    }
    lines.push(format!("{:?} {:?} {:?}", config.memory, config.dlp, config.handles.scope));
    let claimed: Vec<_> = config.issuers.values().map(|issuer| &issuer.groups).collect();
    lines.push(format!("{:?} {claimed:?} {}", config.limits, config.sessions.max_chain_depth));
    lines.extend(rules.iter().map(|rule| format!("{} {}", rule.id, rule.policy)));
    hex::encode(sha256(&[lines.join("\0").as_bytes()]).split_at(16).0).into()
}

#[cfg(test)]
mod tests;
