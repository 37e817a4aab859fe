//! From a recorded call back to the questions that a policy set would be asked about it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use smol_str::SmolStr;

use super::Recorded;
use crate::call::{Action, Code, Item, Kind, Name, Refusal, Subject, Tool, Verdict};
use crate::config::{Segment, ToolConfig};
use crate::evidence::CapturedItem;
use crate::policy::{PolicySet, Question, Ruling, decide_request, explain};
use crate::protocol::Routes;

const NOT_CAPTURED: &str =
    "the rules read its arguments, which were not captured, or have expired or been erased";
const SANITIZED: &str = "the rules read an argument that was captured only in its sanitized form";
const NAMELESS: &str = "its path or its tool's name matters, and was not captured as it was sent";

/// A policy set, for the calls that were recorded under one version.
pub struct Again {
    policies: Arc<PolicySet>,
    /// That version, if it can be had.
    then: Option<Arc<PolicySet>>,
    routes: HashMap<Name, Routes>,
    /// A recorded result holds as long as its check is the same one.
    same_checks: BTreeSet<Name>,
    /// The tools whose arguments are declared otherwise than they were.
    retyped: BTreeSet<Name>,
    /// Those that a new route may take calls from.
    overshadowed: BTreeSet<Name>,
}

/// One item of a call.
struct Asked {
    subject: Subject,
    /// `None` if it was not captured.
    item: Option<Item>,
    /// The top-level fields that are not as they were sent. An empty name is all of them.
    altered: BTreeSet<String>,
    /// `subject.tool` is as it was sent.
    is_exact: bool,
    dlp: BTreeSet<Kind>,
}

enum Stop {
    Unknown(&'static str),
    /// It would never reach the policies.
    Refused(Refusal),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl Again {
    pub fn new(policies: Arc<PolicySet>, then: Option<Arc<PolicySet>>) -> Self {
        let mut tools = HashMap::<Name, Vec<_>>::new();
        for (action, resource) in policies.situations() {
            let tool = policies
                .tool(action, resource)
                .filter(|_| policies.server(resource.name()).is_none());
            tools
                .entry(resource.name().clone())
                .or_default()
                .extend(tool.map(|it| (own_name(&it.action).into(), it)));
        }
        let routes =
            tools.into_iter().map(|(name, all)| (name, Routes::new(all.into_iter()))).collect();
        let is_same = |name: &Name| {
            then.as_ref().is_some_and(|then| {
                format!("{:?}", then.check(name)) == format!("{:?}", policies.check(name))
            })
        };
        let same_checks = policies.checks().map(|(name, _)| name.clone()).filter(is_same).collect();
        let (retyped, overshadowed) =
            then.as_ref().map(|then| changed_tools(then, &policies)).unwrap_or_default();
        Self { policies, then, routes, same_checks, retyped, overshadowed }
    }

    /// The error says what cannot be known.
    pub fn decide(&self, recorded: &Recorded) -> Result<Verdict, &'static str> {
        let decide = |trusts_checks| {
            let each = self.ask(recorded, trusts_checks, |it| {
                decide_request(it, &self.policies, recorded.seen.time)
            });
            match each {
                Ok(verdicts) => verdicts.into_iter().reduce(Verdict::and).ok_or(NOT_CAPTURED),
                Err(Stop::Refused(refusal)) => Ok(Verdict::refusing(&refusal)),
                Err(Stop::Unknown(why)) => Err(why),
            }
        };
        let verdict = decide(true)?;
        // What sanitizing changes is judged once more, and the record has no results for that.
        let is_new = |kind: &Kind| !recorded.grounds.sanitized.contains(kind.0);
        if verdict.sanitized.iter().any(is_new) { decide(false) } else { Ok(verdict) }
    }

    pub fn explain(&self, recorded: &Recorded) -> Result<Vec<Ruling>, &'static str> {
        match self.ask(recorded, true, |it| explain(it, &self.policies, recorded.seen.time)) {
            Ok(each) => Ok(each.concat()),
            Err(Stop::Refused(_)) => Ok(Vec::new()),
            Err(Stop::Unknown(why)) => Err(why),
        }
    }

    fn ask<T>(
        &self,
        recorded: &Recorded,
        trusts_checks: bool,
        answer: impl Fn(&Question<'_>) -> T,
    ) -> Result<Vec<T>, Stop> {
        let Recorded { seen, grounds, captured } = recorded;
        let items = captured.as_ref().and_then(|it| it.items.as_deref()).unwrap_or_default();
        if grounds.reason.starts_with("once sanitized") {
            return Err(Stop::Unknown("it was decided again once it was sanitized"));
        } else if items.is_empty() && !seen.also.is_empty() {
            return Err(Stop::Unknown(NOT_CAPTURED));
        }
        let each = items.iter().map(Some).chain(items.is_empty().then_some(None));
        each.map(|captured| {
            let mut asked = self.recall(recorded, captured)?;
            let is_moved = matches!(asked.subject.action, Action::Tool(_))
                && self.place(&mut asked, recorded, captured)?;
            if seen.code == "unknown_tool" {
                return Err(Stop::Unknown(
                    "it was to a tool that was not declared, so it was not read",
                ));
            }
            let holds = |name: &Name| {
                trusts_checks && seen.is_tool() && !is_moved && self.same_checks.contains(name)
            };
            let checks = grounds.checks.iter().filter(|(name, _)| holds(name));
            let checks = BTreeMap::from_iter(checks.map(|(name, result)| (name.clone(), *result)));
            let unknown =
                || Refusal::new(Code::UnknownRoute, "the config has no such namespace or upstream");
            for path in self.policies.reads(&asked.subject).ok_or_else(unknown)? {
                self.knows(path, &asked, (recorded, &checks)).map_err(Stop::Unknown)?;
            }
            let Subject { action, resource, .. } = &asked.subject;
            let may_change = |name: &str| {
                asked.item.is_none() || asked.altered.contains(name) || asked.altered.contains("")
            };
            let tool = self.policies.tool(action, resource).filter(|_| !trusts_checks);
            if tool.is_some_and(|it| it.constraints.may_break(&it.input, may_change)) {
                return Err(Stop::Unknown("once sanitized, it may not fit its tool's schema"));
            }
            let item =
                asked.item.unwrap_or(Item { unscanned: grounds.unscanned, ..Item::default() });
            let item = &Item { checks: Some(checks.into()), ..item };
            Ok(answer(&Question { subject: &asked.subject, item, dlp: &asked.dlp, opening: None }))
        })
        .collect()
    }

    fn recall(
        &self,
        Recorded { seen, grounds, captured: whole }: &Recorded,
        captured: Option<&CapturedItem>,
    ) -> Result<Asked, Stop> {
        let (action, resource, dlp) = captured
            .map_or((&*seen.action, &*seen.resource, &grounds.dlp), |it| {
                (&*it.action, &*it.resource, &it.dlp)
            });
        let subject = seen.subject(action, resource, whole.as_ref().and_then(|it| it.user.clone()));
        let mut subject =
            subject.ok_or(Stop::Unknown("its record lacks its agent or its resource"))?;
        Arc::make_mut(&mut subject.caller).spent.clone_from(&grounds.spent);
        let named = captured.and_then(|it| Some((it.tool.as_deref()?, !it.tool_is_altered)));
        let recorded = &*subject.tool.recorded;
        let is_whole = !(recorded.contains("{}") || recorded.starts_with("OTHER "));
        let is_exact = named.map_or(is_whole, |(_, is_exact)| is_exact);
        subject.tool.judged = named.map_or(subject.tool.judged, |(name, _)| name.into());
        let kinds = self.policies.sources().kinds.iter().copied();
        Ok(Asked {
            subject,
            item: captured.and_then(CapturedItem::item),
            altered: captured.map(|it| it.altered.clone()).unwrap_or_default(),
            is_exact,
            dlp: kinds.filter(|kind| dlp.iter().any(|it| it == kind.0)).collect(),
        })
    }

    /// Makes it a call to the tool that these policies' config takes it for. Gives whether that is another.
    fn place(
        &self,
        asked: &mut Asked,
        recorded: &Recorded,
        captured: Option<&CapturedItem>,
    ) -> Result<bool, Stop> {
        let (policies, Subject { action, resource, .. }) = (&self.policies, asked.subject.clone());
        let (name, was) =
            (resource.name(), self.then.as_ref().and_then(|it| it.tool(&action, &resource)));
        let route = |tool: &ToolConfig| tool.route.to_string();
        let is_rerouted = was
            .zip(policies.tool(&action, &resource))
            .is_some_and(|(was, is)| !std::ptr::eq(was, is) && route(was) != route(is));
        let has_other_body =
            captured.map_or(recorded.grounds.unscanned, CapturedItem::has_other_body);
        if self.overshadowed.contains(action.name()) {
            return Err(Stop::Unknown("a new route may take it, and its path is not recorded"));
        } else if policies.knows(&action, &resource) && !is_rerouted {
            return match policies.tool(&action, &resource) {
                Some(tool) if self.retyped.contains(&tool.action) && asked.item.is_none() => {
                    Err(Stop::Unknown(
                        "its tool's arguments are declared otherwise, and were not captured",
                    ))
                }
                Some(tool) if self.retyped.contains(&tool.action) => {
                    fit(tool, asked, has_other_body)
                }
                _ => Ok(false),
            };
        }
        let (any, is_mcp) =
            (Action::Tool(format!("{name}.*").into()), policies.server(name).is_some());
        if action != any && !is_mcp {
            let was = was.ok_or(Stop::Unknown("the route of its tool is no longer known"))?;
            (asked.subject.tool.judged, asked.is_exact) =
                (was.route.pattern().into(), was.route.parameters().next().is_none());
        }
        let line = asked.subject.tool.judged.clone();
        if policies.knows(&any, &resource) {
            asked.subject.action = any;
            return Ok(true);
        }
        let unknown = || Refusal::new(Code::UnknownTool, "the config declares no such tool");
        let tool = match self.routes.get(name).ok_or_else(unknown)? {
            _ if is_mcp && !asked.is_exact => return Err(Stop::Unknown(NAMELESS)),
            _ if is_mcp => policies
                .tool(&Action::Tool(format!("{name}.{line}").into()), &resource)
                .ok_or_else(unknown)?,
            routes if routes.depends_on_blanks(&line) => return Err(Stop::Unknown(NAMELESS)),
            routes => {
                let (_, tool, parameters) = routes.of_line(&line.replace("{}", "0"))?;
                if action == any {
                    asked.item.iter_mut().for_each(|item| item.parts.extend(parameters.clone()));
                    asked.altered.extend(
                        tool.route
                            .parameters()
                            .filter(|_| !asked.is_exact)
                            .map(|it| it.to_string()),
                    );
                } else if !asked.is_exact && was.map(route) != Some(route(tool)) {
                    return Err(Stop::Unknown("its path's parameters are declared otherwise"));
                }
                tool
            }
        };
        asked.subject = Subject {
            action: Action::Tool(tool.action.clone()),
            tool: Tool::named(own_name(&tool.action).into()),
            ..asked.subject.clone()
        };
        asked.is_exact = true;
        fit(tool, asked, has_other_body)
    }

    /// Says why a part of the context cannot be known.
    fn knows(
        &self,
        path: &[SmolStr],
        Asked { subject, item, altered, is_exact, .. }: &Asked,
        (recorded, checks): (&Recorded, &BTreeMap<Name, Option<bool>>),
    ) -> Result<(), &'static str> {
        let field = |name: Option<&str>| {
            let is_own =
                name.is_some_and(|it| it != "*" && !altered.contains(it) && !altered.contains(""));
            item.as_ref().ok_or(NOT_CAPTURED)?;
            (altered.is_empty() || is_own).then_some(()).ok_or(SANITIZED)
        };
        let (second, now) = (path.get(1).map(|it| &**it), self.policies.sources());
        let then = self.then.as_ref().map_or(now, |then| then.sources());
        match path.first().map(|it| &**it) {
            Some("input") => field(second),
            Some("checks") if second.is_some_and(|name| checks.contains_key(name)) => Ok(()),
            Some("checks") => field(
                second.and_then(|name| self.policies.check(name)?.pointer.first()).map(|it| &**it),
            ),
            Some("user") if recorded.seen.user.is_some() && subject.caller.user.is_none() => {
                Err("the rules read its end user, who was not captured")
            }
            Some("spent") if second.is_none_or(|id| !subject.caller.spent.contains_key(id)) => {
                Err("the rules read a budget that its record does not have")
            }
            Some("tool") if !is_exact => Err(NAMELESS),
            Some("dlp") if then.dlp != now.dlp => {
                Err("the rules read what DLP finds, and `[dlp]` was different then")
            }
            Some("labels") if then.labels != now.labels => {
                Err("the rules read labels, and the config gave others then")
            }
            Some("author") if then.authors != now.authors => {
                Err("the rules read its author, and the config gave others then")
            }
            Some("memory") => Err("the rules read memory"),
            None => Err("the rules read the whole context"),
            _ => Ok(()),
        }
    }
}

/// Gives the tools that are retyped, and those that are overshadowed.
fn changed_tools(then: &PolicySet, now: &PolicySet) -> (BTreeSet<Name>, BTreeSet<Name>) {
    let [before, after] = [then, now].map(|set| {
        let tools =
            set.situations().into_iter().filter_map(|(it, on)| Some((on, set.tool(it, on)?)));
        BTreeMap::from_iter(tools.map(|(on, tool)| (&tool.action, (on, tool))))
    });
    let types = |it: &ToolConfig| format!("{:?}", (&it.input, it.fields_in_body, it.opaque));
    let (mut retyped, mut overshadowed) = (BTreeSet::new(), BTreeSet::new());
    for (name, (upstream, tool)) in &after {
        let was = before.get(name).map(|(_, was)| was);
        retyped.extend(was.filter(|was| types(was) != types(tool)).map(|it| it.action.clone()));
        if was.is_some_and(|was| was.route.to_string() == tool.route.to_string()) {
            continue;
        }
        let is_wider = |old: &ToolConfig| {
            let pairs = || old.route.segments.iter().zip(&tool.route.segments);
            let is_fixed = |it: &Segment| !(it.prefix.is_empty() && it.suffix.is_empty());
            (&old.route.method, old.route.segments.len())
                == (&tool.route.method, tool.route.segments.len())
                && pairs().all(|(a, b)| {
                    a.parameter.is_some() || b.parameter.is_some() || a.prefix == b.prefix
                })
                && pairs().any(|(a, b)| {
                    a.parameter.is_some()
                        && is_fixed(b)
                        && (&a.prefix, &a.suffix) != (&b.prefix, &b.suffix)
                })
        };
        let others = before.values().filter(|(on, old)| on == upstream && is_wider(old));
        overshadowed.extend(others.map(|(_, old)| old.action.clone()));
    }
    (retyped, overshadowed)
}

/// Refuses what a tool that it was not sent to would not take.
fn fit(tool: &ToolConfig, asked: &Asked, has_other_body: bool) -> Result<bool, Stop> {
    if tool.fields_in_body && has_other_body {
        return Err(Refusal::new(
            Code::UnsupportedEncoding,
            "this tool's body must be JSON or a form",
        )
        .into());
    }
    let Some(item) = &asked.item else {
        return if tool.pin.is_some() { Err(Stop::Unknown(NOT_CAPTURED)) } else { Ok(true) };
    };
    tool.refuse_ambiguity(item)?;
    let arguments = item.arguments().next().map(|it| it.root.raw()).filter(|raw| *raw != "null");
    match tool.pin.as_ref().map(|pin| pin.validate(arguments.unwrap_or("{}"))) {
        Some(Err(_)) if !asked.altered.is_empty() => Err(Stop::Unknown(SANITIZED)),
        Some(Err(cause)) => Err(Refusal::new(Code::InvalidArguments, cause).into()),
        _ => Ok(true),
    }
}

fn own_name(action: &str) -> &str {
    action.split_once('.').map_or(action, |(_, tool)| tool)
}
