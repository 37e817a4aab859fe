//! Deleting by age and by size.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::Time;
use crate::evidence::{CAPTURE, CLUES};
use crate::incident::Error;
use crate::server::Node;
use crate::state::Change;
use crate::stores::Register;
use crate::trace::{Event, Receipt};

pub(super) async fn prune_trace(node: &Arc<Node>) -> Result<(), Error> {
    let (settings, now, trace) = (node.config.trace, node.horizon.now(), &node.gateway.trace);
    if settings.retention.is_none() && settings.max_bytes.is_none() {
        return Ok(());
    }
    let unshipped = node.shipper.as_ref().map_or(u64::MAX, |it| it.needs_from());
    let looked = node.scene.with_trace(move |stored, _| {
        let started = stored.started(stored.segments().last().copied().unwrap_or_default())?;
        // Only whole segments go, so on a quiet gateway one must not stay open for good.
        let is_aged = settings
            .retention
            .zip(started)
            .is_some_and(|(age, started)| started.after(age / 4) < now);
        let due = stored
            .first_to_keep(settings.retention.map(|age| now.before(age)), settings.max_bytes)?;
        let before = stored.segments().iter().rfind(|it| **it <= due.min(unshipped));
        Ok((stored.first(), before.copied().unwrap_or(stored.first()), is_aged))
    });
    let (first, before, is_aged) = looked.await?;
    if before == first && !is_aged {
        return Ok(());
    } else if is_aged {
        trace.roll();
    }
    node.space.borrow_if_full(trace);
    let (receipt, own) = (trace.commit_event(Event::Pruned { before }).await?, node.clone());
    let prune = move |stored: &crate::trace::Stored, _: &_| {
        if before > first {
            own.save_counters(own.data.layout.pruned_counters())
                .map_err(|problem| Error::Failed(problem.brief()))?;
            stored.prune(before, &receipt)?;
            tracing::info!(before, "pruned the trace");
        }
        Ok(())
    };
    node.scene.with_trace(prune).await
}

/// Forgets what has expired, and what the journal's settings leave no room for. Gives the bytes
/// that it then needs.
pub(super) async fn trim_journal(node: &Node) -> Result<u64, Error> {
    let (settings, now) = (node.config.journal, node.horizon.now());
    let (mut needed, mut receipt) = (node.store.purge(now).await?.bytes_left, None);
    if let Some(age) = settings.history_retention {
        trim_history(node, now.before(age), &mut receipt).await?;
    }
    let Some(most) = settings.max_bytes.filter(|most| needed > *most) else { return Ok(needed) };
    // With some room to spare, so that this is not done for every write.
    let mut excess = needed - most * 3 / 4;
    for prefix in [CAPTURE, CLUES] {
        excess = trim_oldest(node, prefix, excess, &mut receipt).await?;
    }
    if excess > 0 {
        let mut sizes = Vec::new();
        node.gateway
            .memory
            .trim_history(
                now,
                &node.scene.pinned().await?,
                &mut |time, bytes| sizes.push((time, bytes)),
                None,
            )
            .await?;
        let horizon;
        (horizon, excess) = cut(sizes, excess);
        trim_history(node, horizon, &mut receipt).await?;
    }
    trim_oldest(node, Register::UNDO, excess, &mut receipt).await?;
    needed = node.store.purge(now).await?.bytes_left;
    if needed > most {
        tracing::warn!(
            needed,
            most,
            "the journal is over its `max_bytes` with only what is current or in snapshots"
        );
    }
    Ok(needed)
}

async fn trim_history(
    node: &Node,
    horizon: Time,
    receipt: &mut Option<Receipt>,
) -> Result<(), Error> {
    let (memory, pinned, mut is_any) = (&node.gateway.memory, node.scene.pinned().await?, false);
    memory.trim_history(horizon, &pinned, &mut |_, _| is_any = true, None).await?;
    if is_any {
        memory
            .trim_history(horizon, &pinned, &mut |_, _| {}, Some(recorded(node, receipt).await?))
            .await?;
    }
    Ok(())
}

/// Deletes about `excess` bytes of the entries that have a prefix, those that expire soonest
/// first. Gives how many more are to go.
async fn trim_oldest(
    node: &Node,
    prefix: &str,
    excess: u64,
    receipt: &mut Option<Receipt>,
) -> Result<u64, Error> {
    let (mut pages, mut all) = (node.store.pages(prefix, Time::default()), Vec::new());
    while excess > 0
        && let Some(page) = pages.next().await?
    {
        all.extend(
            page.into_iter()
                .map(|(key, entry)| (entry.expires.unwrap_or_default(), entry.value.len(), key)),
        );
    }
    let (horizon, left) = cut(all.iter().map(|(time, bytes, _)| (*time, *bytes)).collect(), excess);
    all.retain(|(time, ..)| *time < horizon);
    for some in all.chunks(1000) {
        node.store
            .apply(
                some.iter().map(|(.., key)| Change::delete(key.clone())).collect(),
                recorded(node, receipt).await?,
            )
            .await?;
    }
    Ok(left)
}

/// The time before which these values take `excess` bytes as they are stored, and what they lack of that.
fn cut(mut sizes: Vec<(Time, usize)>, mut excess: u64) -> (Time, u64) {
    sizes.sort_unstable();
    let mut horizon = Time::default();
    for (time, bytes) in sizes {
        if excess > 0 {
            (horizon, excess) = (
                time.after(Duration::from_micros(1)),
                excess.saturating_sub(bytes as u64 * 4 / 3 + 200),
            );
        }
    }
    (horizon, excess)
}

async fn recorded<'a>(node: &Node, receipt: &'a mut Option<Receipt>) -> Result<&'a Receipt, Error> {
    node.space.borrow_if_full(&node.gateway.trace);
    Ok(match receipt.take() {
        Some(known) => receipt.insert(known),
        None => receipt.insert(node.gateway.trace.commit_event(Event::Trimmed).await?),
    })
}
