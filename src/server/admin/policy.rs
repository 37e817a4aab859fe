//! What the policies have done, and what they or others would do.

use serde::Deserialize;
use serde_json::json;

use super::desk::{Answer, Asked, Desk, Failure, Given, Moment, answer, in_progress, limit};
use crate::call::Decision;
use crate::clock::Time;
use crate::config::Role;
use crate::incident::{Candidate, Error, Selection};
use crate::rollout::{self, Bench, Explanation, Filter, Fuzzing, Report, Typed};
use crate::server::Node;
use crate::source::Problem;

const WEEK: std::time::Duration = std::time::Duration::from_secs(7 * 24 * 3600);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Period {
    since: Option<Moment>,
    until: Option<Moment>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    agent: Option<String>,
    action: Option<String>,
    decision: Option<Decision>,
    policy: Option<String>,
    #[serde(default)]
    would_block: bool,
    since: Option<Moment>,
    until: Option<Moment>,
    before: Option<u64>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Puzzle {
    record: Option<String>,
    call: Option<Typed>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Past {
    since: Option<Moment>,
    until: Option<Moment>,
    agent: Option<String>,
    action: Option<String>,
    policy: Option<Candidate>,
}

pub(super) async fn decisions(desk: Desk, Asked(asked): Asked<Listing>) -> Answer {
    let Listing { agent, action, decision, policy, would_block, since, until, before, .. } = asked;
    let [since, until] = [since, until].map(|it| it.map(|it| it.0));
    let filter = Filter { agent, action, decision, policy, would_block, since, until };
    let page = (before.unwrap_or(u64::MAX), limit(asked.limit, 50)?);
    let (records, next) = desk.blocking(move |node| Ok(node.tally.page(filter, page)?)).await?;
    #[derive(serde::Serialize)]
    struct Page<T> {
        records: T,
        next: Option<u64>,
    }
    answer(Page { records, next })
}

pub(super) async fn report(desk: Desk, Asked(Period { since, until }): Asked<Period>) -> Answer {
    let until = until.map_or(Time::now(), |it| it.0);
    let period = (since.map_or(until.before(WEEK), |it| it.0), until);
    desk.blocking(move |node| answer(Report::of(&node.tally, &node.gateway, period)?)).await
}

pub(super) async fn explain(desk: Desk, Given(puzzle): Given<Puzzle>) -> Answer {
    match (puzzle.record, puzzle.call) {
        (Some(record), None) => {
            answer(Explanation::of_record(record, &desk.node.scene, &desk.node.tally).await?)
        }
        (None, Some(call)) => {
            desk.blocking(move |node| {
                answer(on_bench(node, |it| Explanation::of_typed(&call, it))?)
            })
            .await
        }
        _ => Err(Failure::bad("give a `record` or a `call`")),
    }
}

pub(super) async fn backtest(desk: Desk, Given(past): Given<Past>) -> Answer {
    // Rules of one's own making could tell the captured arguments, a question at a time.
    let least = if let Some(Candidate::Written { .. }) = past.policy {
        Role::Approver
    } else {
        Role::Viewer
    };
    let (selection, scene) =
        (past.begin(&desk, least, "incident.redecide").await?, desk.node.scene.clone());
    Ok(in_progress(
        |progress| async move { scene.redecide(selection, past.policy, &progress).await },
    ))
}

/// It shows captured paths and the names of fields.
pub(super) async fn draft(desk: Desk, Given(past): Given<Past>) -> Answer {
    if past.policy.is_some() {
        return Err(Failure::bad("this route takes no `policy`"));
    }
    let (selection, scene) =
        (past.begin(&desk, Role::Approver, "policy.draft").await?, desk.node.scene.clone());
    Ok(in_progress(|progress| async move { rollout::draft(&scene, selection, &progress).await }))
}

pub(super) async fn fuzz(desk: Desk, Given(fuzzing): Given<Fuzzing>) -> Answer {
    desk.begin(Role::Approver, "policy.fuzz", json!({ "seed": fuzzing.seed })).await?;
    Ok(in_progress(|progress| async move {
        let tell = |done, total| {
            let _ = progress.try_send(
                json!({ "progress": { "stage": "tools", "done": done, "total": total } }),
            );
            !progress.is_closed()
        };
        let fuzzed =
            tokio::task::block_in_place(|| on_bench(&desk.node, |it| fuzzing.run(it, &tell)));
        fuzzed.map_err(|all| {
            Error::Bad(all.iter().map(Problem::brief).collect::<Vec<_>>().join("; "))
        })
    }))
}

impl Past {
    /// The record also has every earlier one reach the disk first.
    async fn begin(&self, desk: &Desk, least: Role, action: &'static str) -> Answer<Selection> {
        let [since, until] = [self.since, self.until].map(|it| it.map(|it| it.0));
        self.agent.as_deref().map_or(Ok(()), |agent| desk.node.config.check_agent(agent.trim()))?;
        if since.zip(until).is_some_and(|(since, until)| since >= until) {
            return Err(Failure::bad("`since` must be before `until`"));
        }
        desk.node.scene.gather().await?;
        desk.begin(least, action, json!({ "since": since, "until": until })).await?;
        Ok(Selection { since, until, agent: self.agent.clone(), action: self.action.clone() })
    }
}

fn on_bench<T>(node: &Node, work: impl FnOnce(Bench<'_>) -> T) -> T {
    work(Bench {
        config: &node.config,
        rehearsal: node.gateway.rehearsal(&node.gateway.policies.load_full()),
    })
}
