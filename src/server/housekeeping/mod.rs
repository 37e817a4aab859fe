//! What keeps the data folder within bounds by itself: retention, compaction and scheduled snapshots.

mod horizon;
mod retention;
mod space;

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub(super) use horizon::Horizon;
pub(super) use space::Space;

use super::Node;
use crate::clock::Time;
use crate::config::Schedule;
use crate::incident::Error;
use crate::segment::Folder;
use crate::trace::Event;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const PURGE_EVERY: Duration = Duration::from_secs(3600);
/// So what has expired or was replaced is off the disk within about this long.
const COMPACT_EVERY: Duration = Duration::from_secs(24 * 3600);
const RETRY_AFTER: Duration = Duration::from_secs(30);

/// Finishes, as far as the node's own data goes, what a stop cut short. All else is done behind.
pub(super) async fn start(node: &Arc<Node>) {
    // In a fleet, only the hub works on incidents and takes snapshots. It needs no hurry to, since it serves no agent.
    let is_in_charge = node.scene.is_whole();
    let resumed =
        if node.gateway.peers.exist() { Ok(is_in_charge) } else { node.scene.resume(true).await };
    let is_left =
        resumed.inspect_err(|error| tracing::error!(%error, "cannot finish what a stop cut short"));
    node.space.make_reserve(&node.gateway.trace);
    node.horizon.advance(&node.gateway);
    if !matches!(is_left, Ok(false)) {
        let node = node.clone();
        tokio::spawn(async move {
            while !matches!(node.scene.resume(false).await, Ok(false)) {
                tracing::error!(
                    "a rollback, a restore or an erasure is not finished; will try again"
                );
                tokio::time::sleep(RETRY_AFTER).await;
            }
        });
    }
    for schedule in node.config.snapshots.iter().filter(|_| is_in_charge) {
        let (node, schedule) = (node.clone(), schedule.clone());
        tokio::spawn(async move { follow(&node, &schedule).await });
    }
    let (watched, tidied) = (node.clone(), node.clone());
    tokio::spawn(async move { watch(&watched).await });
    tokio::spawn(async move { keep_tidy(&tidied).await });
}

/// Applies every retention and compacts the journal, whether or not that is due.
pub(super) async fn tidy_now(node: &Arc<Node>) -> Result<Value, Error> {
    let (_turn, layout) = (node.scene.turn.lock().await, &node.data.layout);
    let before = [layout.trace(), layout.journal()].map(|it| size(&it));
    node.horizon.advance(&node.gateway);
    retention::prune_trace(node).await?;
    if node.scene.is_whole() {
        retention::trim_journal(node).await?;
        compact(node).await?;
        node.gateway.memory.sweep_blobs(node.horizon.now()).await?;
    }
    let after = [layout.trace(), layout.journal()].map(|it| size(&it));
    Ok(
        json!({ "trace_bytes": [before[0], after[0]], "journal_bytes": [before[1], after[1]], "clock_doubted": node.horizon.is_doubted() }),
    )
}

async fn watch(node: &Arc<Node>) {
    while node.gateway.draining.run_until_cancelled(tokio::time::sleep(LOOK_EVERY)).await.is_some()
    {
        let node = node.clone();
        let _ = tokio::task::spawn_blocking(move || look(&node)).await;
    }
}

fn look(node: &Node) {
    let (layout, disk) = (&node.data.layout, &node.gateway.telemetry.metrics.disk);
    node.horizon.advance(&node.gateway);
    // Whoever has the turn may be at work with the reserve's room.
    if let Ok(_turn) = node.scene.turn.try_lock() {
        node.space.make_reserve(&node.gateway.trace);
    }
    node.space.measure(disk);
    for (part, folder) in [("trace", layout.trace()), ("journal", layout.journal())] {
        disk.bytes.get_or_create(&[("part", part)]).set(size(&folder).cast_signed());
    }
}

async fn keep_tidy(node: &Arc<Node>) {
    let (config, journal) = (&node.config, node.data.layout.journal());
    let ages = [config.trace.retention, config.journal.history_retention].into_iter().flatten();
    let every = ages.map(|age| age / 10).fold(PURGE_EVERY, Duration::min);
    // The size at which the journal is looked at again.
    let (mut looked, mut limit, mut pause) = (None::<Instant>, 0, LOOK_EVERY);
    while node.gateway.draining.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
        let is_due = looked
            .map_or(node.horizon.uptime() > every.min(Duration::from_secs(60)), |at| {
                at.elapsed() > every
            });
        let tidied = async {
            let _turn = node.scene.turn.lock().await;
            if is_due
                || config.trace.max_bytes.is_some_and(|most| size(&node.data.layout.trace()) > most)
            {
                retention::prune_trace(node).await?;
            }
            let least = config
                .journal
                .max_bytes
                .unwrap_or(u64::MAX)
                .min(2 * config.trace.segment_size as u64);
            if is_due || size(&journal) > limit.max(least) {
                limit = tidy_journal(node).await?;
            }
            looked = if is_due { Some(Instant::now()) } else { looked };
            Ok::<_, Error>(())
        };
        let failure = tidied.await.inspect_err(
            |error| tracing::error!(%error, "cannot apply a retention, or compact the journal"),
        );
        pause = if failure.is_ok() { LOOK_EVERY } else { RETRY_AFTER };
    }
}

/// Compacts it if at least half of it is no longer needed. Gives the size at which to look again.
async fn tidy_journal(node: &Arc<Node>) -> Result<u64, Error> {
    let (journal, most) =
        (node.data.layout.journal(), node.config.journal.max_bytes.unwrap_or(u64::MAX));
    if !node.scene.is_whole() {
        return Ok(node.store.purge(node.horizon.now()).await.map(|_| u64::MAX)?);
    }
    let needed = retention::trim_journal(node).await?;
    let written = [journal.path.join("first"), node.data.layout.node()]
        .iter()
        .find_map(|it| it.metadata().and_then(|it| it.modified()).ok());
    let is_old = written.is_some_and(|time| time.elapsed().is_ok_and(|age| age > COMPACT_EVERY));
    let (stored, slack) = (size(&journal), (node.config.trace.segment_size as u64).min(most / 10));
    // A database makes room by itself.
    if node.embedded().is_some() && (is_old || stored > (2 * needed).min(most).max(needed + slack))
    {
        compact(node).await?;
    }
    node.gateway.memory.sweep_blobs(node.horizon.now()).await?;
    let stored = size(&journal);
    Ok((2 * needed).min(most).max(stored + stored / 4))
}

async fn compact(node: &Node) -> Result<(), Error> {
    node.space.borrow_if_full(&node.gateway.trace);
    node.store.compact().await?;
    node.gateway.telemetry.metrics.disk.compactions.inc();
    Ok(())
}

async fn follow(node: &Node, Schedule { namespace, every, keep }: &Schedule) {
    let (scene, trace, mut pause) = (&node.scene, &node.gateway.trace, Duration::ZERO);
    while node.gateway.draining.run_until_cancelled(tokio::time::sleep(pause)).await.is_some() {
        let taken = async {
            let (_turn, mut own) = (scene.turn.lock().await, scene.snapshots().await?);
            own.retain(|it| it.scheduled && it.namespace == *namespace);
            let wait = own
                .last()
                .map_or(Duration::ZERO, |last| last.taken.after(*every).since(Time::now()));
            if !wait.is_zero() && wait <= *every {
                return Ok(wait);
            }
            let (taken, surplus) = (
                scene.take_snapshot(namespace.clone(), None, true).await?,
                (own.len() + 1).saturating_sub(*keep),
            );
            let receipt = trace.commit_event(Event::Snapshot { about: json!(taken.0) }).await?;
            scene.keep_snapshot(taken, &receipt).await?;
            for old in own.iter().take(surplus) {
                scene.delete_snapshot(old, &receipt).await?;
            }
            Ok::<_, Error>(*every)
        };
        let wait = taken.await.inspect_err(
            |error| tracing::error!(%error, namespace = &**namespace, "cannot take a snapshot"),
        );
        pause = wait.unwrap_or(RETRY_AFTER.min(*every));
    }
}

fn size(folder: &Folder) -> u64 {
    folder.sizes().unwrap_or_default().iter().map(|(_, size)| size).sum()
}
