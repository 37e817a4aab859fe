//! One policy: parsed, validated by Cedar, and with its annotations understood.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use cedar_policy::{Policy, PolicyId, ValidationMode, ValidationWarning};
use cedar_policy_core::ast::{
    self, ActionConstraint, EntityReference, EntityUID, PrincipalOrResourceConstraint as Scope,
};
use cedar_policy_core::entities::{Dereference, Entities};
use cedar_policy_core::parser::Loc;
use miette::Diagnostic;

use super::reads::{self, Read};
use super::schema::{Model, Narrowed, Situation};
use crate::call::{Action, Kind, Name};
use crate::config::{Config, Dlp};
use crate::source::{Problem, Source};

const ANNOTATIONS: [&str; 5] = ["id", "reason", "shadow", "approval", "sanitize"];
/// Cedar evaluates by recursion, so this bounds the stack. A chain of `||` counts as nesting.
const MAX_DEPTH: usize = 100;

#[derive(Debug)]
pub(super) struct Rule {
    pub id: Name,
    pub policy: ast::Policy,
    pub source: Source,
    pub forbids: bool,
    pub reason: Option<String>,
    pub shadow: bool,
    /// The groups that must approve. An empty set is any approver.
    pub approval: Option<BTreeSet<Name>>,
    pub sanitize: Option<BTreeSet<Kind>>,
    pub reads: Vec<Read>,
    pub principal: Scope,
    pub resource: Scope,
}

/// The rules of all files in the order written, and whatever is wrong with them.
pub(super) fn parse_all(
    sources: &[(String, Source)],
    model: &Model,
    config: &Config,
) -> (Vec<Rule>, Vec<Problem>) {
    let mut narrowed = Narrowed::new(config);
    let (mut rules, mut problems) = (Vec::<Rule>::new(), Vec::new());
    let mut places = HashMap::new();
    for (file, source) in sources {
        let policies = parse_file(source).unwrap_or_else(|errors| {
            problems.extend(errors);
            Vec::new()
        });
        for (number, policy) in (1..).zip(policies) {
            match Rule::new(policy.as_ref(), format!("{file}#{number}"), source, &model.dlp) {
                Err(problem) => problems.push(problem),
                Ok(rule) => {
                    let start = rule.span(None).start;
                    if let Some((other, at)) = places.insert(rule.id.clone(), (source, start)) {
                        let message =
                            format!("the id `{}` is also used at {}", rule.id, other.locate(at));
                        problems.push(rule.error(None, message));
                    }
                    problems.extend(rule.validate(&policy, model, &mut narrowed));
                    rules.push(rule);
                }
            }
        }
    }
    (rules, problems)
}

fn parse_file(source: &Source) -> Result<Vec<Policy>, Vec<Problem>> {
    let set = cedar_policy::PolicySet::from_str_with_depth_limit(source.text(), MAX_DEPTH)
        .map_err(|errors| {
            errors.iter().map(|error| locate(source, 0..0, error)).collect::<Vec<_>>()
        })?;
    if let Some(template) = set.templates().next() {
        let span = span_of(template.as_ref().loc()).unwrap_or_default();
        return Err(vec![
            source.error(span, "templates are not supported: name the principal and the resource"),
        ]);
    }
    let mut policies: Vec<_> = set.policies().cloned().collect();
    policies.sort_by_key(|policy| policy.as_ref().loc().map(Loc::start));
    Ok(policies)
}

impl Rule {
    fn new(
        policy: &ast::Policy,
        unnamed: String,
        source: &Source,
        dlp: &Dlp,
    ) -> Result<Self, Problem> {
        let mut rule = Self {
            id: unnamed.into(),
            policy: policy.clone(),
            source: source.clone(),
            forbids: policy.effect() == ast::Effect::Forbid,
            reason: None,
            shadow: false,
            approval: None,
            sanitize: None,
            reads: policy.non_scope_constraints().map(reads::of).unwrap_or_default(),
            principal: policy.principal_constraint().into_inner(),
            resource: policy.resource_constraint().into_inner(),
        };
        for (key, annotation) in policy.annotations() {
            let span = rule.span(annotation.loc.as_ref());
            rule.annotate(key.as_ref(), annotation.val.trim(), dlp, &|message| {
                source.error(span.clone(), message)
            })?;
        }
        Ok(rule)
    }

    fn annotate(
        &mut self,
        key: &str,
        value: &str,
        dlp: &Dlp,
        error: &dyn Fn(String) -> Problem,
    ) -> Result<(), Problem> {
        let listed = || value.split(',').map(str::trim).filter(|word| !word.is_empty());
        match key {
            "shadow" | "approval" | "sanitize" if !self.forbids => {
                let hint =
                    "every restriction is a `forbid`; the annotation says how it can be lifted";
                return Err(error(format!("`@{key}` has no meaning on a `permit`")).help(hint));
            }
            "id" if value.is_empty() || value.len() > 128 || value.contains(char::is_control) => {
                return Err(error("an `@id` is 1 to 128 bytes of printable text".into()));
            }
            "reason" if value.is_empty() || value.len() > 1000 => {
                return Err(error("a `@reason` is 1 to 1,000 bytes of text".into()));
            }
            "shadow" if !value.is_empty() => {
                return Err(error(
                    "`@shadow` takes no value; remove it to enforce the policy".into(),
                ));
            }
            "approval" if value.len() > 1000 => {
                return Err(error("this is over 1,000 bytes".into()));
            }
            "id" => self.id = value.into(),
            "reason" => self.reason = Some(value.into()),
            "shadow" => self.shadow = true,
            "approval" => self.approval = Some(listed().map(Name::from).collect()),
            "sanitize" if listed().next().is_none() => {
                self.sanitize = Some(dlp.kinds.keys().copied().collect())
            }
            "sanitize" => {
                let kind = |name| dlp.kind(name, error);
                self.sanitize = Some(listed().map(kind).collect::<Result<_, _>>()?);
            }
            _ => {
                // A misspelt `@shadow` would enforce, and a misspelt `@sanitize` would deny.
                let lowered = key.to_lowercase();
                let close = |known: &&str| {
                    strsim::damerau_levenshtein(&lowered, known) <= known.len().min(4) / 2
                };
                if let Some(known) = ANNOTATIONS.into_iter().find(close) {
                    return Err(error(format!("unknown annotation `@{key}`"))
                        .help(format!("did you mean `@{known}`?")));
                }
            }
        }
        Ok(())
    }

    fn validate(
        &self,
        policy: &Policy,
        model: &Model,
        narrowed: &mut Narrowed<'_>,
    ) -> Vec<Problem> {
        let named = policy.new_id(PolicyId::new(&self.id));
        let Ok(set) = cedar_policy::PolicySet::from_policies([named]) else {
            return vec![self.error(None, "this policy cannot be validated")];
        };
        // Only the whole schema can suggest what was meant.
        let quick = narrowed.validator(self).map(|it| it.validate(&set, ValidationMode::Strict));
        let result = (quick.filter(|it| it.validation_passed()))
            .unwrap_or_else(|| model.validator.validate(&set, ValidationMode::Strict));
        let errors =
            result.validation_errors().map(|error| locate(&self.source, self.span(None), error));
        // A rule for every tool of a config that has none yet can never apply, and is no mistake.
        let warnings = (result.validation_warnings())
            .filter(|warning| !matches!(warning, ValidationWarning::ImpossiblePolicy(_)))
            .map(|warning| locate(&self.source, self.span(None), warning).into_warning());
        let mut problems: Vec<_> = errors.chain(warnings).collect();
        // Cedar repeats an error for each action that the policy applies to.
        problems.sort_by_cached_key(Problem::brief);
        problems.dedup_by_key(|problem| (problem.location(), problem.to_string()));
        problems
    }

    /// Whether an annotation makes this `forbid` less than a denial.
    pub fn is_liftable(&self, action: &Action) -> bool {
        match self.approval {
            _ if *action == Action::Reveal => false,
            Some(_) if *action == Action::Override => false,
            Some(_) => action.needs_permit(),
            None => self.sanitize.is_some(),
        }
    }

    /// Whether the policy's scope takes in this action and resource.
    pub fn covers(&self, situation: &Situation, entities: &Entities) -> bool {
        // A reply needs no `permit`, and one that counted would have replies held back for nothing.
        if !situation.action.needs_permit() && !self.forbids {
            return false;
        }
        let action = &situation.action_uid;
        let by_action = match self.policy.action_constraint() {
            // A `permit` for every action must not, unawares, let a model replace the source of record.
            ActionConstraint::Any => self.forbids || situation.action != Action::Override,
            ActionConstraint::Eq(uid) => uid == action || situation.alias.as_ref() == Some(uid),
            ActionConstraint::In(uids) => uids.iter().any(|uid| is_in(action, uid, entities)),
        };
        by_action && in_scope(&self.resource, &situation.resource_uid, entities)
    }

    /// Those that it names as `Memory::"..."`.
    pub fn namespaces(&self) -> Vec<Name> {
        let name = |expr: &ast::Expr| match expr.expr_kind() {
            ast::ExprKind::Lit(ast::Literal::EntityUID(uid))
                if uid.entity_type().to_string() == "Memory" =>
            {
                Some(AsRef::<str>::as_ref(uid.eid()).into())
            }
            _ => None,
        };
        self.policy.condition().subexpressions().filter_map(name).collect()
    }

    /// The span of a piece of the policy, or else of its first line.
    fn span(&self, piece: Option<&Loc>) -> Range<usize> {
        span_of(piece).unwrap_or_else(|| {
            let whole = span_of(self.policy.loc()).unwrap_or_default();
            let line = self.source.text().get(whole.clone()).and_then(|text| text.lines().next());
            whole.start..whole.start + line.map_or(0, str::len)
        })
    }

    pub fn error(&self, piece: Option<&Loc>, message: impl Into<String>) -> Problem {
        self.source.error(self.span(piece), message)
    }
}

pub(super) fn in_scope(scope: &Scope, uid: &EntityUID, entities: &Entities) -> bool {
    let within = |reference: &EntityReference| matches!(reference, EntityReference::EUID(other) if is_in(uid, other, entities));
    match scope {
        Scope::Any => true,
        Scope::Eq(reference) => {
            matches!(reference, EntityReference::EUID(other) if **other == *uid)
        }
        Scope::In(reference) => within(reference),
        Scope::Is(ty) => uid.entity_type() == &**ty,
        Scope::IsIn(ty, reference) => uid.entity_type() == &**ty && within(reference),
    }
}

fn is_in(uid: &EntityUID, other: &EntityUID, entities: &Entities) -> bool {
    uid == other
        || matches!(entities.entity(uid), Dereference::Data(entity) if entity.is_descendant_of(other))
}

fn span_of(loc: Option<&Loc>) -> Option<Range<usize>> {
    loc.map(|loc| loc.start()..loc.end())
}

/// One of Cedar's own diagnostics, placed in its file.
fn locate(source: &Source, fallback: Range<usize>, diagnostic: &dyn Diagnostic) -> Problem {
    let label = diagnostic.labels().and_then(|mut labels| labels.next());
    let span =
        label.as_ref().map_or(fallback, |label| label.offset()..label.offset() + label.len());
    let problem = source.error(span, diagnostic.to_string());
    let decimals =
        r#"decimals are compared with methods, as in `amount.greaterThan(decimal("5.0"))`"#;
    let help = diagnostic.help().map(|help| help.to_string());
    let help = if diagnostic.to_string().contains("saw decimal") {
        Some(decimals.to_owned())
    } else {
        help
    };
    match help.or(label.and_then(|label| label.label().map(str::to_owned))) {
        Some(help) => problem.help(help),
        None => problem,
    }
}
