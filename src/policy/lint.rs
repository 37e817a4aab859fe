//! The mistakes that Cedar's strict validation lets through.

use cedar_policy_core::ast::{
    BinaryOp, EntityReference, EntityUID, Expr, ExprKind, Literal,
    PrincipalOrResourceConstraint as Scope,
};
use cedar_policy_core::entities::Entities;
use smol_str::SmolStr;

use super::reads::{self, path_of, tested_path};
use super::rule::{Rule, in_scope};
use super::schema::{Situation, uid};
use crate::call::{Action, Author, Provenance, Resource, Shape};
use crate::config::{Callee, Config, Sessions, Store, Upstream};
use crate::source::Problem;

/// `situations` are those that the rule's scope takes in.
pub(super) fn check(rule: &Rule, situations: &[&Situation], config: &Config) -> Vec<Problem> {
    let (mut problems, condition) = (Vec::new(), rule.policy.condition());
    for expr in condition.subexpressions() {
        match expr.expr_kind() {
            ExprKind::Lit(Literal::EntityUID(uid)) => problems.extend(entity(rule, uid, config)),
            ExprKind::BinaryApp { op, arg1, arg2 } => {
                for (one, other) in [(arg1, arg2), (arg2, arg1)] {
                    problems.extend(comparison(rule, *op, one, other, situations, config));
                }
            }
            _ => problems.extend(undeclared(rule, expr, situations)),
        }
    }
    problems.extend(store_itself(rule, config));
    problems.extend(misplaced(rule, situations));
    if rule.forbids {
        problems.extend(omissions(rule, situations));
    }
    problems
        .extend(never_met(rule, config).map(|message| rule.error(None, message).into_warning()));
    problems
}

/// What a rule waits for and the config has no source of.
fn never_met(rule: &Rule, config: &Config) -> impl Iterator<Item = String> {
    let upstreams = || config.upstreams.values();
    let is_called = |upstream: &Upstream| matches!(upstream.callee, Some(Callee::Local(_)));
    let sources = [
        (
            "labels",
            !config.labels().is_empty() || !config.peers.is_empty(),
            "no upstream, tool or agent has `labels`",
        ),
        ("chain", upstreams().any(is_called), "no upstream has `agent`"),
        (
            "user",
            config.names_users(),
            "no agent has `asserts_user` and no issuer `user_claim`, but for `aegis token issue --user`",
        ),
    ];
    let unset = sources.into_iter().filter(|(name, set, _)| !set && reads_field(rule, name));
    let known = config.approval_groups();
    let groups = rule.approval.iter().flatten().filter(move |group| !known.contains(&***group));
    (unset.map(|(name, _, when)| format!("nothing sets `context.{name}` while {when}"))).chain(
        groups.map(|group| {
            format!("no operator is in the group `{group}`, so nobody can approve this")
        }),
    )
}

/// Warns of a rule on labels for an agent that has only one session, which nothing ends.
pub(super) fn standing_sessions(
    rule: &Rule,
    config: &Config,
    entities: &Entities,
) -> Option<Problem> {
    let covered =
        |name: &str| uid("Agent", name).is_some_and(|it| in_scope(&rule.principal, &it, entities));
    let mut agents = config.agents.iter().filter(|_| reads_field(rule, "labels"));
    let (agent, _) =
        agents.find(|(name, agent)| agent.sessions == Sessions::Standing && covered(name))?;
    let message = format!(
        "`{}` reads labels, and `{agent}` has only a standing session: one labelled reply marks it until `aegis session reset`",
        rule.id
    );
    Some(
        rule.error(None, message)
            .help("give that agent `named` or `token` sessions")
            .into_warning(),
    )
}

/// What is written for one action on memory, and has effect only on another.
fn misplaced(rule: &Rule, situations: &[&Situation]) -> Option<Problem> {
    let only = |actions: &[Action]| {
        !situations.is_empty() && situations.iter().all(|it| actions.contains(&it.action))
    };
    let (message, hint) = if only(&Action::ON_MEMORY) && reads_field(rule, "item") {
        (
            "`context.item` is never set for this action",
            r#"a read's items are judged as `Action::"receive"`"#,
        )
    } else if only(&[Action::Read]) && rule.sanitize.is_some() {
        (
            "on `read`, `@sanitize` changes only a filter or a search text",
            r#"a read's items are judged as `Action::"receive"`"#,
        )
    } else if only(&[Action::Override]) && rule.approval.is_some() {
        (
            "nothing waits for an approval of `override`, so this denies",
            "ask for it on `write` and `delete`; what a person approves needs no `override`",
        )
    } else {
        return None;
    };
    Some(rule.error(None, message).help(hint).into_warning())
}

/// A store's items are in its collections, which `==` on the upstream leaves out.
fn store_itself(rule: &Rule, config: &Config) -> Option<Problem> {
    let Scope::Eq(EntityReference::EUID(uid)) = &rule.resource else { return None };
    let name: &str = uid.eid().as_ref();
    config.upstreams.get(name)?.store.as_ref()?;
    let message = format!("`{name}` is a memory store, so this applies to none of its items");
    let hint = format!("write `resource in Upstream::\"{name}\"`");
    Some(rule.error(uid.loc(), message).help(hint).into_warning())
}

pub(super) fn reads_field(rule: &Rule, name: &str) -> bool {
    rule.reads.iter().any(|read| read.path.first().is_some_and(|first| first == name))
}

/// Warns of a `permit` that, without saying so, lets an agent read the values behind its handles.
pub(super) fn wide_reveal(rule: &Rule, situations: &[&Situation]) -> Option<Problem> {
    let is_own = |situation: &&&Situation| &**situation.resource.name() == Resource::APPLICATION;
    let own = situations.iter().filter(is_own).count();
    let narrowed = reads_field(rule, "tool") || reads_field(rule, "path");
    let message =
        format!("`{}` also lets agents open handles for themselves at /v1/reveal", rule.id);
    let hint = r#"name its actions, as in `action in Action::"call"`, or its resource"#;
    (!rule.forbids && own > 0 && situations.len() > own && !narrowed)
        .then(|| rule.error(None, message).help(hint).into_warning())
}

/// Names the fields that a schema has and rules cannot read.
pub(super) fn invisible_fields(config: &Config) -> impl Iterator<Item = Problem> {
    const NAMED: usize = 10;
    config.upstreams.values().filter_map(|upstream| {
        let mut tools = upstream.tools.values().filter(|tool| !tool.invisible.is_empty());
        let named: Vec<_> = tools.by_ref().take(NAMED).map(|tool| format!("`{}`: {}", tool.action, tool.invisible.join(", "))).collect();
        let more = Some(tools.count()).filter(|more| *more > 0).map(|more| format!("; and fields of {more} more tools"));
        let problem = Problem::error(format!("invisible to rules, since their schemas give no type that Cedar has: {}{}", named.join("; "), more.unwrap_or_default()));
        let hint = "checks and DLP still see them, and a tool's `input` can declare them; `aegis policy schema` names them all";
        (!named.is_empty()).then(|| problem.help(hint).into_warning())
    })
}

/// A name that the config does not have would make its rule silently never match.
fn entity(rule: &Rule, uid: &EntityUID, config: &Config) -> Option<Problem> {
    let name: &str = uid.eid().as_ref();
    let in_store = name.split_once('/').and_then(|(upstream, collection)| {
        Some((upstream, config.upstreams.get(upstream)?.store.as_ref()?.kind, collection))
    });
    let (what, known): (_, Vec<&str>) = match uid.entity_type().to_string().as_str() {
        "Agent" => ("an agent", config.agents.keys().map(|name| &**name).collect()),
        "Group" => ("a group of any agent", config.groups().into_iter().collect()),
        "Upstream" => {
            let names = config.upstreams.keys().map(|name| &**name);
            ("an upstream", names.chain([Resource::APPLICATION]).collect())
        }
        "Memory" if let Some((upstream, kind, collection)) = in_store => {
            let all = format!("`*` is no wildcard; write `resource in Upstream::\"{upstream}\"`");
            let message = (collection == Store::OTHERS).then_some(all);
            let message = message.or(kind.check_collection(collection).err().map(str::to_owned));
            return Some(rule.error(uid.loc(), message?));
        }
        "Memory" => ("a memory namespace", config.memory.keys().map(|name| &**name).collect()),
        _ => return None,
    };
    let problem = || rule.error(uid.loc(), format!("`{name}` is not {what} in the config"));
    (!known.contains(&name)).then(|| problem().suggest(name, known))
}

/// Cedar takes `has` on a field that nothing declares for false, so a misspelt one never matches.
fn undeclared(rule: &Rule, expr: &Expr, situations: &[&Situation]) -> Option<Problem> {
    let path = tested_path(expr)?;
    let [input, parents @ .., name] = path.as_slice() else { return None };
    let descend = |shape| {
        parents.iter().try_fold(shape, |shape: &Shape, parent| Some(&shape.field(parent)?.shape))
    };
    let shapes = situations.iter().filter_map(|situation| descend(situation.input()?));
    let known: Vec<_> = shapes.flat_map(Shape::fields).map(|field| &*field.name).collect();
    let message =
        format!("no tool that this policy applies to has a field `{name}` that rules can see");
    (input == "input" && !known.contains(&name.as_str()))
        .then(|| rule.error(expr.source_loc(), message).suggest(name, known))
}

/// Checks the literals in `other` against the values that `one` can have.
fn comparison(
    rule: &Rule,
    op: BinaryOp,
    one: &Expr,
    other: &Expr,
    situations: &[&Situation],
    config: &Config,
) -> Vec<Problem> {
    if let (BinaryOp::Eq, ExprKind::Lit(Literal::EntityUID(uid))) = (op, other.expr_kind()) {
        let group = uid.to_string() == r#"Action::"call""#;
        let problem =
            rule.error(uid.loc(), r#"`Action::"call"` is a group, so no action equals it"#);
        return Vec::from_iter(group.then(|| problem.help(r#"write `action in Action::"call"`"#)));
    }
    let Some(path) = path_of(one) else { return Vec::new() };
    let literals = match other.expr_kind() {
        ExprKind::Set(elements) => elements.iter().collect(),
        _ => vec![other],
    };
    let check = |literal: &Expr| {
        let ExprKind::Lit(Literal::String(text)) = literal.expr_kind() else { return None };
        let error = |message| rule.error(literal.source_loc(), message);
        let (what, known) = match path.join(".").as_str() {
            "dlp" | "kind" => return config.dlp.kind(text, &error).err(),
            "path" if !text.is_empty() && !text.starts_with('/') => {
                return Some(error("a path is a JSON Pointer, such as \"/to\"".to_owned()));
            }
            "labels" | "item.labels" if config.peers.is_empty() => {
                let mut known = config.labels();
                known.remove(Provenance::UNVERIFIED);
                let problem = error(format!("nothing in the config gives the label `{text}`"));
                // A rule may well be written before the label's source is.
                let is_unknown = !known.is_empty()
                    && !known.contains(text.as_str())
                    && text != Provenance::UNVERIFIED;
                return is_unknown.then(|| problem.suggest(text, known).into_warning());
            }
            "author" => (
                "an author that an agent can be",
                [Author::Model, Author::System].map(Author::name).to_vec(),
            ),
            "item.author" => ("an author", Author::ALL.map(Author::name).to_vec()),
            "tool" => ("a tool that this policy applies to", tools(situations, config)?),
            _ => return None,
        };
        (!known.contains(&text.as_str()))
            .then(|| error(format!("`{text}` is not {what}")).suggest(text, known))
    };
    literals.into_iter().filter_map(check).collect()
}

/// The values of `context.tool`, unless an open upstream makes any value possible.
fn tools<'a>(situations: &[&Situation], config: &'a Config) -> Option<Vec<&'a str>> {
    let mut names = Vec::new();
    for Situation { action, resource, .. } in situations {
        let upstream = match (resource, action) {
            (Resource::Upstream(name), _) if &**name != Resource::APPLICATION => name,
            (Resource::Memory(_), Action::Reveal) => {
                names.push(Action::Write.name());
                continue;
            }
            (Resource::Memory(_), _) => {
                names.extend([Action::Read.name(), Action::Delete.name()]);
                continue;
            }
            (Resource::Upstream(_), Action::Protocol) => return None,
            (Resource::Upstream(_), _) => {
                names.push(Action::Reveal.name());
                continue;
            }
        };
        let upstream = config.upstreams.get(upstream).filter(|upstream| upstream.closed)?;
        // What comes back from an MCP server also goes by the name of its method.
        if !upstream.is_http_tool() && !action.needs_permit() {
            return None;
        }
        let any = matches!(action, Action::Receive | Action::Reveal);
        let tools = upstream.tools.iter().chain(&upstream.methods);
        let possible = tools.filter(|(_, tool)| any || *tool.action == *action.name());
        names.extend(possible.map(|(name, _)| &**name));
    }
    (!names.is_empty()).then_some(names)
}

/// Warns where a `forbid` looks at an optional field's value, and leaving the field out escapes it.
fn omissions(rule: &Rule, situations: &[&Situation]) -> Vec<Problem> {
    let Some(condition) = rule.policy.non_scope_constraints() else { return Vec::new() };
    let escapes = |path: &&[SmolStr]| {
        let Some((_, fields)) = path.split_first().filter(|(first, _)| *first == "input") else {
            return false;
        };
        let optional = |situation: &&Situation| {
            situation.input().is_some_and(|input| is_optional(input, fields))
        };
        let mut signs = Vec::new();
        let without = reads::settle(condition, Some(true), &mut |expr, sign| {
            tested_path(expr).filter(|tested| tested.starts_with(path))?;
            signs.push(sign);
            Some(false)
        });
        rule.reads.iter().any(|read| read.whole && read.path.starts_with(path))
            && situations.iter().any(optional)
            && without.map_or(signs.iter().all(|sign| *sign == Some(true)), |matches| !matches)
    };
    let warn = |path: &[SmolStr]| {
        let test =
            condition.subexpressions().find(|expr| tested_path(expr).as_deref() == Some(path));
        let field = path.get(1..).unwrap_or_default().join(".");
        let message =
            format!("a call that leaves out the optional field `{field}` gets round `{}`", rule.id);
        let hint = "make the field required, or forbid its absence too: `!(... has field) || ...`";
        rule.error(test.and_then(Expr::source_loc), message).help(hint).into_warning()
    };
    reads::tested(&rule.reads).into_iter().filter(escapes).map(warn).collect()
}

fn is_optional(shape: &Shape, path: &[SmolStr]) -> bool {
    let Some((name, rest)) = path.split_first() else { return false };
    shape.field(name).is_some_and(|field| field.optional || is_optional(&field.shape, rest))
}
