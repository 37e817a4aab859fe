//! Work that goes on after a crash. `job/SEQ` holds it from its operator's record until it has ended.

use std::time::Instant;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Error, Query, Scene};
use crate::state::{Change, Erased};
use crate::trace::{Event, Receipt, number_in};

const PREFIX: &str = "job/";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Job {
    Rollback(Query),
    /// Of the snapshot of this name.
    Restore(String),
    Replay {
        snapshot: String,
        without: Vec<Query>,
    },
    Erase(Erased),
}

#[derive(Serialize, Deserialize)]
struct Kept {
    record: String,
    job: Job,
}

/// Takes lines of JSON for whoever is watching. Those that find no room are dropped.
pub type Progress = mpsc::Sender<Value>;

/// One attempt at a job.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    /// The id of the operator's record, and its `seq`.
    pub record: &'a str,
    pub seq: u64,
    pub receipt: &'a Receipt,
    pub apply: bool,
    /// Outside stores are left for another attempt.
    pub is_local: bool,
    progress: Option<&'a Progress>,
}

impl<'a> Run<'a> {
    pub fn preview(receipt: &'a Receipt) -> Self {
        Self {
            record: receipt.id(),
            seq: receipt.number(),
            receipt,
            apply: false,
            is_local: false,
            progress: None,
        }
    }

    pub fn applying(receipt: &'a Receipt, is_local: bool) -> Self {
        Self { apply: true, is_local, ..Self::preview(receipt) }
    }

    pub fn tell(&self, stage: &str, done: usize, total: usize) {
        self.progress.map(|to| {
            to.try_send(json!({ "progress": { "stage": stage, "done": done, "total": total } }))
        });
    }
}

impl Scene {
    /// `receipt` is that of the operator's record. Gives what was done, or would be.
    pub async fn run(
        &self,
        job: Job,
        apply: bool,
        receipt: &Receipt,
        progress: &Progress,
    ) -> Result<Value, Error> {
        let run = Run { apply, progress: Some(progress), ..Run::preview(receipt) };
        if !apply {
            return self.attempt(&job, &run).await.map(|(answer, _)| answer);
        }
        let (_turn, kept) = (self.turn.lock().await, Kept { record: receipt.id().to_owned(), job });
        self.store.write(Change::put(key(run.seq), &kept, None)?, receipt).await?;
        let done = self.attempt(&kept.job, &run).await;
        // A stop is not the end of it.
        if done.is_ok() || !self.gateway.draining.is_cancelled() {
            self.store.write(Change::delete(key(run.seq)), receipt).await?;
        }
        done.map(|(answer, _)| answer).map_err(|error| match error {
            Error::Failed(why) => Error::Failed(format!(
                "{why}; some of it may be done, and it is safe to run it again"
            )),
            other => other,
        })
    }

    /// Takes up what a stop cut short, and gives whether any of it is left. `is_local` leaves
    /// outside stores alone. What needs none must end here: run again later, it would undo newer writes.
    pub async fn resume(&self, is_local: bool) -> Result<bool, Error> {
        let (_turn, mut is_left) = (self.turn.lock().await, false);
        for Kept { record, job } in self.store.read_all(PREFIX).await? {
            self.gather().await?;
            let seq = number_in(&record).unwrap_or_default();
            let receipt = self.gateway.trace.commit_event(Event::Resumed { part_of: seq }).await?;
            let is_local =
                is_local && self.gateway.config.upstreams.values().any(|it| it.store.is_some());
            let run = Run { record: &record, seq, ..Run::applying(&receipt, is_local) };
            match self.attempt(&job, &run).await {
                Ok((_, true)) => is_left = true,
                Err(error @ Error::Failed(_)) => return Err(error),
                ended => {
                    tracing::info!(
                        record,
                        error = ended.err().map(|it| it.to_string()),
                        "work that a stop had cut short has ended"
                    );
                    self.store.write(Change::delete(key(seq)), &receipt).await?;
                }
            }
        }
        Ok(is_left)
    }

    /// Also gives whether some store is yet to be reached.
    async fn attempt(&self, job: &Job, run: &Run<'_>) -> Result<(Value, bool), Error> {
        let began = Instant::now();
        let (kind, plan) = match job {
            Job::Erase(erased) => return Box::pin(self.erase(erased, run)).await,
            Job::Rollback(query) => ("rollback", Box::pin(self.roll_back(query, run)).await),
            Job::Restore(name) => (
                "snapshot",
                async { Box::pin(self.restore(&self.snapshot(name).await?, run)).await }.await,
            ),
            Job::Replay { snapshot, without } => {
                ("replay", Box::pin(self.replay(snapshot, without, run)).await)
            }
        };
        let is_over = run.apply && !(run.is_local && plan.as_ref().is_ok_and(|it| it.is_down));
        // A wrong request is no failed restore.
        if is_over && !matches!(plan, Err(Error::Bad(_) | Error::Absent(_))) {
            let succeeded = plan.as_ref().is_ok_and(|plan| plan.totals().failed == 0);
            self.gateway.telemetry.metrics.restored(kind, succeeded, began.elapsed());
        }
        let plan = plan?;
        let totals = json!(plan.totals());
        if is_over {
            self.gateway
                .trace
                .commit_event(Event::Restored { part_of: run.seq, totals: totals.clone() })
                .await?;
        }
        let answer = json!({ "applied": run.apply, "record": run.record, "totals": totals, "items": plan.items, "notes": plan.notes });
        Ok((answer, plan.is_down))
    }
}

fn key(seq: u64) -> String {
    format!("{PREFIX}{seq:020}")
}
