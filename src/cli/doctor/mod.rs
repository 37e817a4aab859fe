//! `aegis doctor`. It changes nothing. A tool is only connected to, and a fleet's servers are only read.

mod fleet;
mod folder;
mod reach;

use std::io::Write;
use std::sync::Arc;

use serde::Serialize;

use super::admin::printable;
use super::{ConfigFile, Failure, count};
use crate::clock::spell;
use crate::config::{Config, Tier};
use crate::identity::Identity;
use crate::keys::Layout;
use crate::policy::PolicySet;
use crate::rollout::{Offline, Suite};
use crate::server::Server;
use crate::source::Problem;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    config: ConfigFile,
}

#[derive(Default)]
struct Chart(Vec<Finding>);

#[derive(Serialize)]
struct Finding {
    status: Status,
    area: &'static str,
    message: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Something cannot be undone or backtested.
    Note,
    Warn,
    Fail,
}

pub(super) fn run(
    Arguments { json, config }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let mut chart = Chart::default();
    match config.load() {
        Ok(config) => chart.examine(&config)?,
        Err(Failure::Problems(all)) => {
            all.iter().for_each(|it| chart.problem("config", it, "mend that line"))
        }
        Err(other) => return Err(other),
    }
    for finding @ Finding { status, area, message, fix } in &chart.0 {
        if *json {
            writeln!(out, "{}", serde_json::json!(finding))?;
            continue;
        }
        let status = serde_json::json!(status);
        writeln!(out, "{:6}{area:11}{}", status.as_str().unwrap_or_default(), printable(message))?;
        fix.iter().try_for_each(|fix| writeln!(out, "{:17}fix: {}", "", printable(fix)))?;
    }
    match chart.0.iter().filter(|it| it.status == Status::Fail).count() {
        0 => Ok(()),
        failed => {
            Err(Problem::error(format!("{} failed", count(failed, "check", "checks"))).into())
        }
    }
}

impl Chart {
    fn examine(&mut self, config: &Config) -> Result<(), Problem> {
        self.ok("config", format!("{} loads", config.written.0.name()));
        let policies = self.policies(config);
        self.secrets(config);
        self.folder(config);
        let runtime = Server::runtime()?;
        runtime.block_on(self.services(config));
        runtime.block_on(self.fleet(config));
        self.undoing(config);
        policies.inspect(|policies| self.backtesting(config, policies));
        Ok(())
    }

    fn policies(&mut self, config: &Config) -> Option<PolicySet> {
        const CHECK: &str = "`aegis policy check` shows it in its file";
        if config.bundle.is_some() && !config.policies.exists() {
            return None;
        }
        let offline = Offline::load(config.clone())
            .inspect_err(|all| all.iter().for_each(|it| self.problem("policies", it, CHECK)))
            .ok()?;
        self.ok(
            "policies",
            format!(
                "{}, version {}",
                count(offline.policies.len(), "policy", "policies"),
                offline.policies.version()
            ),
        );
        offline.policies.warnings().iter().for_each(|it| self.problem("policies", it, CHECK));
        match Suite::load(offline.bench()).map(|suite| suite.run(offline.bench()).0) {
            Ok(cases) if cases.is_empty() => self.add(
                Status::Warn,
                "policies",
                "they have no tests",
                "add a *.test.toml beside them",
            ),
            Ok(cases) if cases.iter().all(|it| it.failure.is_none()) => {
                self.ok("policies", count(cases.len(), "case passes", "cases pass"))
            }
            _ => self.add(
                Status::Fail,
                "policies",
                "their tests do not pass",
                "run `aegis policy test`",
            ),
        }
        let candidate =
            config.candidate_policies.as_deref().map(|folder| PolicySet::load_from(config, folder));
        for problem in candidate.and_then(Result::err).into_iter().flatten() {
            self.problem(
                "candidate",
                &problem,
                "`aegis policy check --policies DIR` shows it in its file",
            );
        }
        Some(offline.policies)
    }

    fn secrets(&mut self, config: &Config) {
        let identity =
            Identity::new(Arc::new(config.clone()), Layout(config.data_dir.clone()).admin_token());
        let mut problems =
            identity.map_or_else(|problem| vec![problem], |identity| identity.reread());
        problems.extend(Server::check_channels(config).err());
        problems.extend(
            [&config.tls, &config.admin_tls]
                .into_iter()
                .flatten()
                .filter_map(|it| crate::upstream::tls::server_config(it).err()),
        );
        problems.iter().for_each(|it| {
            self.problem("secrets", it, "run this with the gateway's own files and variables")
        });
        if problems.is_empty() {
            self.ok("secrets", "the tokens and certificates can be read");
        }
        if !config.admin_listen.ip().is_loopback() && config.admin_tls.is_none() {
            self.add(
                Status::Warn,
                "secrets",
                "operators' tokens reach `admin_listen` in the clear",
                "set [admin_tls], unless a mesh or a proxy encrypts them",
            );
        }
    }

    fn undoing(&mut self, config: &Config) {
        let tools = names(
            config.upstreams.iter().filter(|(_, it)| it.store.is_none()).map(|(name, _)| name),
        );
        let stores = || {
            config.upstreams.iter().filter_map(|(name, it)| Some((name, it.store.as_ref()?.undo)))
        };
        let scratch = names(
            config
                .memory
                .iter()
                .filter(|(_, it)| matches!(it.tier, Tier::Scratch { .. }))
                .map(|(name, _)| name),
        );
        let mut note = |what: Option<String>, fix| {
            what.into_iter().for_each(|it| self.add(Status::Note, "undo", it, fix))
        };
        note(
            tools.map(|it| format!("calls to tools cannot be undone, only listed: {it}")),
            "put `@approval` on the risky ones",
        );
        note(
            names(stores().filter(|it| it.1.is_none()).map(|it| it.0))
                .map(|it| format!("writes to these stores cannot be undone: {it}")),
            "set `undo = true`",
        );
        for (name, kept) in stores() {
            note(
                kept.map(|it| format!("writes to {name} cannot be undone after {}", spell(it))),
                "raise `undo_retention`, if that is too short",
            );
        }
        note(
            scratch.map(|it| format!("a rollback deletes scratch items, and restores none: {it}")),
            "use another tier for what must come back",
        );
        note(
            config.journal.history_retention.map(|it| {
                format!("no rollback reaches a version that was replaced over {} ago", spell(it))
            }),
            "raise `journal.history_retention`",
        );
        let is_pruned = config.trace.retention.is_some() || config.trace.max_bytes.is_some();
        note(
            is_pruned.then(|| {
                "what is pruned from the trace can be neither undone nor backtested".into()
            }),
            "raise `trace.retention` or `trace.max_bytes`",
        );
        note(
            config.trace.may_be_waived.then(|| {
                "calls that go on while the trace fails are in no scope or backtest".into()
            }),
            "remove `on_trace_failure` before you enforce",
        );
    }

    fn backtesting(&mut self, config: &Config, policies: &PolicySet) {
        const TEST: &str =
            "give them cases for `aegis policy test`, or try them with `candidate_policies`";
        let mut note = |what: Option<String>, fix| {
            what.into_iter().for_each(|it| self.add(Status::Note, "backtest", it, fix))
        };
        match config.incidents.capture {
            Some(kept) => note(
                Some(format!(
                    "rules on arguments reach back {}, and not into fields where DLP found something",
                    spell(kept)
                )),
                "raise `incidents.capture_retention`, if that is too short",
            ),
            None => note(
                Some("arguments are not captured, so no rule on them can be backtested".into()),
                "set `capture = true` in [incidents]",
            ),
        }
        note(
            names(policies.reading("memory"))
                .map(|it| format!("these read memory, which is not kept as it was: {it}")),
            TEST,
        );
        note(names(policies.beyond_requests().into_keys()).map(|it| format!("replies, handles and overrides are not decided again, and these apply to them: {it}")), TEST);
    }

    fn ok(&mut self, area: &'static str, message: impl Into<String>) {
        self.0.push(Finding { status: Status::Ok, area, message: message.into(), fix: None });
    }

    fn add(&mut self, status: Status, area: &'static str, message: impl Into<String>, fix: &str) {
        self.0.push(Finding { status, area, message: message.into(), fix: Some(fix.into()) });
    }

    fn problem(&mut self, area: &'static str, problem: &Problem, fix: &str) {
        self.add(
            if problem.is_warning() { Status::Warn } else { Status::Fail },
            area,
            problem.brief(),
            fix,
        );
    }
}

fn names<'a>(all: impl Iterator<Item = &'a crate::call::Name>) -> Option<String> {
    Some(all.map(|it| &**it).collect::<Vec<_>>().join(", ")).filter(|it| !it.is_empty())
}
