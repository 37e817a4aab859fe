//! The Cedar schema and entities that a config amounts to.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fmt::Write;
use std::sync::{Arc, LazyLock};

use cedar_policy::{Entity, EntityId, EntityTypeName, EntityUid, Schema, Validator};
use cedar_policy_core::ast::{ActionConstraint, EntityUID, ExprKind, Literal};
use cedar_policy_core::entities::Entities;

use super::reads::Read;
use super::rule::Rule;
use crate::call::{Action, Name, Resource, Shape};
use crate::config::{Config, Dlp, Protocol, Store, ToolConfig};
use crate::source::Problem;

const ITEM: &str =
    "author: String, labels: Set<String>, writer: Agent, owner?: String, written_at: datetime";

/// What policies are checked against and evaluated in.
pub(super) struct Model {
    pub text: String,
    pub validator: Validator,
    pub dlp: Dlp,
}

/// An action together with a resource that it can be done to.
#[derive(Clone, Debug)]
pub(super) struct Situation {
    pub action: Action,
    pub resource: Resource,
    pub action_uid: Arc<EntityUID>,
    pub resource_uid: Arc<EntityUID>,
    /// On an open upstream, `NAME.*` is every request, so a scope that names it takes this in too.
    pub alias: Option<Arc<EntityUID>>,
    pub tool: Option<Arc<ToolConfig>>,
}

/// Cedar checks a policy against each action of a schema, so many policies over many tools would
/// take minutes. A schema with only the tools that a policy can tell apart gives the same answer.
pub(super) struct Narrowed<'a> {
    config: &'a Config,
    /// By the actions that a scope names.
    known: HashMap<Vec<String>, Option<Validator>>,
}

impl<'a> Narrowed<'a> {
    pub fn new(config: &'a Config) -> Self {
        Self { config, known: HashMap::new() }
    }

    pub fn validator(&mut self, rule: &Rule) -> Option<&Validator> {
        let (scope, config) = (rule.policy.action_constraint(), self.config);
        let names = Vec::from_iter(
            scope.iter_euids().map(|uid| AsRef::<str>::as_ref(uid.eid()).to_owned()),
        );
        let is_wide = *scope == ActionConstraint::Any
            || names.iter().any(|name| name == "call" || name.ends_with('*'));
        // The contexts of tools differ only in these.
        let differs =
            |read: &Read| read.path.first().is_none_or(|it| it == "input" || it == "memory");
        let mut conditions =
            rule.policy.non_scope_constraints().into_iter().flat_map(|it| it.subexpressions());
        if (is_wide && rule.reads.iter().any(differs))
            || conditions.any(|it| matches!(it.expr_kind(), ExprKind::Lit(Literal::EntityUID(uid)) if uid.is_action()))
        {
            return None;
        }
        // The policies of one tool mostly stand together.
        if self.known.len() > 64 {
            self.known.clear();
        }
        let narrow = |names: &Vec<String>| {
            let text = schema_with(config, &|place, tool| {
                (is_wide && place == 0) || names.iter().any(|name| **name == *tool.action)
            });
            Some(Validator::new(Schema::from_cedarschema_str(&text).ok()?.0))
        };
        self.known.entry(names).or_insert_with_key(narrow).as_ref()
    }
}

impl Situation {
    /// The arguments of a declared tool.
    pub fn input(&self) -> Option<&Shape> {
        self.tool.as_ref().map(|tool| &tool.input)
    }
}

impl Model {
    pub fn new(config: &Config) -> Result<Self, Problem> {
        let text = schema_text(config);
        let (schema, _) = Schema::from_cedarschema_str(&text).map_err(|error| unusable(&error))?;
        Ok(Self { text, validator: Validator::new(schema), dlp: config.dlp.clone() })
    }

    /// All that calls can be about. A store's collection is told from the others only if the
    /// config or one of the rules names it.
    pub fn world(
        &self,
        config: &Config,
        rules: &[Rule],
    ) -> Result<(Entities, Vec<Situation>), Problem> {
        let mut collections: BTreeSet<Name> = rules.iter().flat_map(Rule::namespaces).collect();
        for (name, upstream) in &config.upstreams {
            let declared = upstream.store.iter().flat_map(|store| store.collections.keys());
            let all = declared.map(|name| &**name).chain([Store::OTHERS]);
            collections.extend(all.map(|collection| format!("{name}/{collection}").into()));
        }
        collections.retain(|name| {
            name.contains('/') && config.namespace(&Resource::Memory(name.clone())).is_some()
        });
        let agents = config.agents.iter().map(|(name, agent)| {
            let groups = agent.groups.iter().map(|group| public_uid("Group", group));
            Some(Entity::new_no_attrs(
                public_uid("Agent", name)?,
                groups.collect::<Option<HashSet<_>>>()?,
            ))
        });
        let in_stores = collections.iter().map(|name| {
            let store = public_uid("Upstream", name.split_once('/')?.0)?;
            Some(Entity::new_no_attrs(public_uid("Memory", name)?, [store].into()))
        });
        let all = agents.chain(in_stores).flatten();
        let entities = cedar_policy::Entities::from_entities(all, Some(self.validator.schema()));
        let entities = entities.map_err(|error| unusable(&error))?.as_ref().clone();
        Ok((entities, situations(config, &collections)))
    }
}

fn unusable(error: &dyn std::fmt::Display) -> Problem {
    Problem::error(format!("the config gives no valid Cedar schema: {error}"))
}

fn situations(config: &Config, collections: &BTreeSet<Name>) -> Vec<Situation> {
    let mut all = Vec::new();
    let mut add = |action: Action, resource: &Resource, tool: Option<&ToolConfig>| {
        let uids = uid("Action", action.name()).zip(uid(resource.entity_type(), resource.name()));
        let open = config.upstreams.get(resource.name()).is_some_and(|upstream| !upstream.closed)
            && tool.is_some();
        all.extend(uids.map(|(action_uid, resource_uid)| Situation {
            action,
            resource: resource.clone(),
            action_uid,
            resource_uid,
            alias: open.then(|| uid("Action", &open_action(resource.name()))).flatten(),
            tool: tool.cloned().map(Arc::new),
        }));
    };
    for (name, upstream) in &config.upstreams {
        let resource = Resource::Upstream(name.clone());
        for tool in upstream.tools.values().chain(upstream.methods.values()) {
            add(Action::Tool(tool.action.clone()), &resource, Some(tool));
        }
        if !upstream.closed {
            add(Action::Tool(open_action(name)), &resource, None);
        }
        if upstream.protocol == Protocol::Mcp || upstream.store.is_some() {
            add(Action::Protocol, &resource, None);
        }
        add(Action::Receive, &resource, None);
        add(Action::Reveal, &resource, None);
    }
    for action in [Action::Reveal, Action::Protocol] {
        add(action, &Resource::Upstream(Resource::APPLICATION.into()), None);
    }
    for name in config.memory.keys().chain(collections) {
        for action in
            Action::ON_MEMORY.into_iter().chain([Action::Override, Action::Receive, Action::Reveal])
        {
            add(action, &Resource::Memory(name.clone()), None);
        }
    }
    all
}

fn open_action(upstream: &str) -> Name {
    format!("{upstream}.*").into()
}

pub(super) fn uid(ty: &'static str, id: &str) -> Option<Arc<EntityUID>> {
    public_uid(ty, id).map(|uid| Arc::new(uid.into()))
}

fn public_uid(ty: &'static str, id: &str) -> Option<EntityUid> {
    static TYPES: LazyLock<[(&str, Option<EntityTypeName>); 5]> = LazyLock::new(|| {
        ["Agent", "Group", "Action", "Upstream", "Memory"].map(|name| (name, name.parse().ok()))
    });
    let ty = TYPES.iter().find(|(name, _)| *name == ty)?.1.clone()?;
    Some(EntityUid::from_type_name_and_id(ty, EntityId::new(id)))
}

/// The schema in Cedar's own syntax, as `aegis policy schema` prints it.
pub fn schema_text(config: &Config) -> String {
    schema_with(config, &|_, _| true)
}

/// `is_wanted` is given each tool with its place in its upstream.
fn schema_with(config: &Config, is_wanted: &dyn Fn(usize, &ToolConfig) -> bool) -> String {
    let checks: Vec<_> = config.checks.keys().map(|name| format!("\"{name}\": Bool")).collect();
    let windowed = config.limits.iter().filter(|limit| limit.per.is_some());
    let spent: Vec<_> = windowed.map(|limit| format!("\"{}\": Use", limit.id)).collect();
    let mut text = format!(
        "entity Group;\nentity Agent in [Group];\nentity Upstream;\nentity Memory in [Upstream];\n\n\
         type Checks = {{ {} }};\n\
         type Use = {{ calls: Long, cost: decimal }};\n\
         type Spent = {{ {} }};\n\
         type Item = {{ {ITEM} }};\n\n\
         action \"call\";\n",
        checks.join(", "),
        spent.join(", ")
    );
    let mut action = |head: &str, resources: &str, fields: &str| {
        let _ = write!(
            text,
            "\naction {head} appliesTo {{\n  principal: Agent,\n  resource: {resources},\n  context: {{\n    \
             dlp: Set<String>, unscanned: Bool, checks: Checks, labels: Set<String>,\n    \
             chain: Set<Agent>, spent: Spent, user?: String, now: datetime,\n    {fields}\n  }}\n}};\n"
        );
    };
    action(r#""write", "read", "delete""#, "Memory", "author: String");
    action(r#""override""#, "Memory", "author: String, item: Item");
    action(r#""receive""#, "[Upstream, Memory]", "tool: String, item?: Item");
    action(r#""reveal""#, "[Upstream, Memory]", "kind: String, tool: String, path: String");
    action(r#""protocol""#, "Upstream", "tool: String");
    for (name, upstream) in &config.upstreams {
        let mut groups = r#""call""#.to_owned();
        if !upstream.closed {
            action(&format!("\"{}\" in [{groups}]", open_action(name)), "Upstream", "tool: String");
            groups += &format!(", \"{}\"", open_action(name));
        }
        let tools = upstream.tools.values().chain(upstream.methods.values()).enumerate();
        for (_, tool) in tools.filter(|(place, tool)| is_wanted(*place, tool)) {
            let mut fields = format!("tool: String, input: {}", cedar_type(&tool.input));
            let facts = tool.facts.iter().map(|(name, fact)| {
                format!("\"{name}\": {{ value: {}, {ITEM} }}", cedar_type(&fact.shape))
            });
            if !tool.facts.is_empty() {
                fields += &format!(",\n    memory: {{ {} }}", facts.collect::<Vec<_>>().join(", "));
            }
            if !tool.invisible.is_empty() {
                fields += &format!(
                    "\n    // Invisible to rules: {}",
                    tool.invisible.join(", ").replace(char::is_control, " ")
                );
            }
            action(&format!("\"{}\" in [{groups}]", tool.action), "Upstream", &fields);
        }
    }
    text
}

fn cedar_type(shape: &Shape) -> String {
    match shape {
        Shape::String => "String".into(),
        Shape::Integer => "Long".into(),
        Shape::Decimal => "decimal".into(),
        Shape::Boolean => "Bool".into(),
        Shape::List(element) => format!("Set<{}>", cedar_type(element)),
        Shape::Record(fields) => {
            let fields = fields.iter().map(|field| {
                let optional = if field.optional { "?" } else { "" };
                format!("\"{}\"{optional}: {}", field.name.escape_debug(), cedar_type(&field.shape))
            });
            format!("{{ {} }}", fields.collect::<Vec<_>>().join(", "))
        }
    }
}
