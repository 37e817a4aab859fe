//! Tool declarations and permits for just the calls that were seen to go through.

mod fields;
mod route;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::call::{Decision, Name, Resource, is_name};
use crate::config::{Config, Endpoint, Protocol, is_tool_name};
use crate::incident::records::by_policy;
use crate::incident::{Error, Recorded, Scene, Selection, counted};
use crate::policy::PolicySet;
use crate::protocol::Routes;
use fields::Seen;

const MAX_TOOLS: usize = 1000;
/// More words than this in one place of a path are values.
const MAX_VARIANTS: usize = 12;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Draft {
    pub calls: u64,
    /// To add to the config.
    pub tools: String,
    pub policies: String,
    pub notes: Vec<String>,
}

#[derive(Default)]
struct Traffic {
    /// By upstream, and by route or MCP name.
    tools: BTreeMap<(Name, String), Use>,
    /// The routes that each template of a record has stood for.
    variants: BTreeMap<(Name, String), BTreeSet<String>>,
    /// By agent and by resource, as a policy's scope has it: actions, each with its calls.
    permits: BTreeMap<(String, String), BTreeMap<String, u64>>,
    left_out: BTreeMap<&'static str, u64>,
    not_captured: u64,
}

#[derive(Default)]
struct Use {
    agents: BTreeMap<String, u64>,
    fields: Seen,
    /// Declaring a field would refuse such a body.
    has_other_body: bool,
}

pub async fn draft(
    scene: &Scene,
    selection: Selection,
    progress: &mpsc::Sender<Value>,
) -> Result<Draft, Error> {
    let (gateway, mut traffic, mut calls) = (&scene.gateway, Traffic::default(), 0);
    let (policies, mut requests) =
        (gateway.policies.load_full(), scene.requests(selection, progress).await);
    let routes = gateway.config.upstreams.iter().filter(|(_, it)| it.is_http_tool() && it.closed);
    let routes = routes
        .map(|(name, it)| (name, Routes::new(it.tools.iter().map(|(name, it)| (name.clone(), it)))))
        .collect();
    while let Some(batch) = requests.next().await? {
        for recorded in batch.iter().filter(|it| it.seen.admitted) {
            match traffic.add(recorded, (&gateway.config, &policies, &routes)) {
                Ok(()) => calls += 1,
                Err(why) => *traffic.left_out.entry(why).or_default() += 1,
            }
        }
        tokio::task::yield_now().await;
    }
    Ok(Draft { calls, ..traffic.write(&gateway.config, &policies) })
}

impl Traffic {
    /// The error says why it is left out.
    fn add(
        &mut self,
        Recorded { seen, grounds, captured }: &Recorded,
        (config, policies, routes): (&Config, &PolicySet, &BTreeMap<&Name, Routes>),
    ) -> Result<(), &'static str> {
        const GONE: &str = "their agent, tool or namespace is no longer in the config";
        let is_passing = matches!(
            &*seen.code,
            "limit_exceeded" | "duplicate" | "in_progress" | "store_unavailable"
        );
        if seen.decision == Some(Decision::Deny)
            && by_policy(&seen.code, Decision::Deny).is_none()
            && !is_passing
        {
            return Err("enforcing refuses such a call whatever the rules say");
        }
        let agent =
            seen.agent_id.as_deref().filter(|it| config.agents.contains_key(*it)).ok_or(GONE)?;
        let subject = seen.subject(&seen.action, &seen.resource, None).ok_or(GONE)?;
        let (name, item) =
            (subject.resource.name(), captured.as_ref().and_then(|it| it.items.as_ref()?.first()));
        if !seen.action.ends_with(".*") {
            let others = seen.also.iter().filter_map(|it| it.split_once(' '));
            for (action, resource) in [(&*seen.action, &*seen.resource)].into_iter().chain(others) {
                let subject = seen
                    .subject(action, resource, None)
                    .filter(|it| policies.knows(&it.action, &it.resource));
                self.permit(agent, &subject.ok_or(GONE)?.resource, action, 1);
            }
            return Ok(());
        }
        let upstream = policies.server(name).or(config.upstreams.get(name)).ok_or(GONE)?;
        let template = seen.tool.as_deref().unwrap_or_default();
        let line = item.and_then(|it| it.tool.as_deref()).unwrap_or(template);
        let known = match routes.get(name) {
            Some(routes) => routes.of_line(&line.replace("{}", "0")).ok().map(|(_, tool, _)| tool),
            None => upstream.tools.get(line),
        };
        if let Some(tool) = known {
            self.permit(agent, &subject.resource, &tool.action, 1);
            return Ok(());
        }
        let tool = match (&upstream.endpoint, upstream.protocol, line.split_once(' ')) {
            _ if upstream.pinned => {
                return Err("their tool is not pinned; run `aegis policy pull`");
            }
            (Endpoint::Local, ..) => {
                line.strip_prefix("POST /").filter(|it| is_name(it)).map(str::to_owned)
            }
            (_, Protocol::Mcp, _) => Some(line.to_owned())
                .filter(|it| is_tool_name(it) && it != "{}" && template != "other"),
            (_, _, Some((method, path))) if !template.starts_with("OTHER ") => {
                let (own, variants) =
                    (format!("{method} {}", route::generalise(path)), &mut self.variants);
                let variants = (variants.len() < MAX_TOOLS)
                    .then(|| variants.entry((name.clone(), template.into())).or_default());
                let fits = variants.is_some_and(|all| {
                    all.contains(&own) || (all.len() < MAX_VARIANTS && all.insert(own.clone()))
                });
                let route = if fits { own } else { template.into() };
                if route.split_once(' ').is_some_and(|(_, path)| path.starts_with("/{}")) {
                    return Err(
                        "no fixed start of their path is known, and a route without one would permit nearly any path; declare them by hand",
                    );
                }
                Some(route)
            }
            _ => None,
        };
        let key = (name.clone(), tool.ok_or("their tool's name or their method is not known")?);
        if self.tools.len() >= MAX_TOOLS && !self.tools.contains_key(&key) {
            return Err("they are beyond the first 1,000 tools");
        }
        let used = self.tools.entry(key).or_default();
        *used.agents.entry(agent.into()).or_default() += 1;
        used.has_other_body |= item.map_or(grounds.unscanned, |it| it.has_other_body());
        match item.and_then(|it| it.item()) {
            Some(item) => used.fields.add_call(item.arguments()),
            None => {
                used.fields.add_names(grounds.arguments.iter().map(|(name, ty)| (&**name, &**ty)))
            }
        }
        self.not_captured += u64::from(item.is_none());
        Ok(())
    }

    fn permit(&mut self, agent: &str, resource: &Resource, action: &str, calls: u64) {
        let scope = match (resource, resource.upstream()) {
            // The record has only a hash of the collection's name.
            (Resource::Memory(name), Some(store)) if name.contains(['*', ':']) => {
                format!("in Upstream::\"{store}\"")
            }
            _ => format!("== {}", resource.uid()),
        };
        *self
            .permits
            .entry((agent.into(), scope))
            .or_default()
            .entry(action.into())
            .or_default() += calls;
    }

    fn write(mut self, config: &Config, policies: &PolicySet) -> Draft {
        let (mut draft, mut taken) = (Draft::default(), BTreeSet::new());
        taken.extend(policies.situations().iter().map(|(action, _)| action.name().to_owned()));
        for ((upstream, line), used) in std::mem::take(&mut self.tools) {
            let is_routed = config
                .upstreams
                .get(&upstream)
                .is_some_and(|it| it.is_http_tool() && !matches!(it.endpoint, Endpoint::Local));
            let named = line.split_once(' ').filter(|_| is_routed);
            let (name, route) = named
                .map(|(method, path)| route::name(method, path, |it| used.fields.has(it)))
                .unzip();
            let name = unique(&format!("{upstream}.{}", name.unwrap_or(line)), &mut taken);
            let own = name.split_once('.').map_or("", |(_, own)| own);
            let key = if own.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
                own.into()
            } else {
                format!("\"{own}\"")
            };
            let _ = writeln!(
                draft.tools,
                "\n[upstreams.{upstream}.tools.{key}]  # {}",
                counted(used.agents.values().sum(), "call")
            );
            draft.tools.extend(route.map(|it| format!("route = \"{it}\"\n")));
            draft.tools.extend(
                used.fields
                    .declared()
                    .filter(|it| !used.has_other_body && it.starts_with('{'))
                    .map(|it| format!("input = {it}\n")),
            );
            for (agent, calls) in used.agents {
                self.permit(&agent, &Resource::Upstream(upstream.clone()), &name, calls);
            }
        }
        let mut ids = policies.ids().map(|id| id.to_string()).collect();
        for ((agent, scope), actions) in &self.permits {
            let place = scope.split('"').nth(1).unwrap_or_default();
            let id = unique(&format!("{agent:.50}-uses-{place:.60}"), &mut ids);
            let calls = counted(actions.values().sum(), "call");
            let actions: Vec<_> =
                actions.keys().map(|name| format!("Action::\"{name}\"")).collect();
            let _ = writeln!(
                draft.policies,
                "\n// {calls}\n@id(\"{id}\")\npermit (\n  principal == Agent::\"{agent}\",\n  action in [{}],\n  resource {scope}\n);",
                actions.join(if actions.len() > 3 { ",\n    " } else { ", " })
            );
        }
        let left_out = self
            .left_out
            .iter()
            .map(|(why, count)| format!("Left out {}, since {why}.", counted(*count, "call")));
        let guessed = (self.not_captured > 0).then(|| {
            format!("The arguments of {} are not at hand, so those routes and fields have only common words. They are kept only with `incidents.capture`, and only for a time.", counted(self.not_captured, "call"))
        });
        Draft { notes: left_out.chain(guessed).collect(), ..draft }
    }
}

fn unique(name: &str, taken: &mut BTreeSet<String>) -> String {
    let mut all =
        std::iter::once(name.to_owned()).chain((2..).map(|number| format!("{name}_{number}")));
    all.find(|it| taken.insert(it.clone())).unwrap_or_default()
}
