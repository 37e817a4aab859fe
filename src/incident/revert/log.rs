//! Reverting a log. Its entries keep their places, so each is revoked or has that taken back.

use super::native::Case;
use super::{Aim, Change};
use crate::config::Tier;
use crate::incident::{Error, Scene, Scope};
use crate::memory::{End, Rework, Version};
use crate::trace::number_in;

pub(super) async fn revert(
    scene: &Scene,
    case: &Case<'_>,
    aim: Aim<'_>,
    rework: &mut Rework<'_>,
) -> Result<(Change, Option<String>), Error> {
    let entries = case.memory.entries(case.hash).await?;
    let is_full = matches!(case.settings.tier, Tier::Log { max_entries } if entries.len() as u64 >= max_entries);
    let has_evicted = is_full && entries.first().is_some_and(|it| it.number > 1);
    let (mut change, mut why) = (Change::Unchanged, None);
    for mut entry in entries.into_iter().filter(|it| it.ended != Some(End::Erased)) {
        let (counts, amended) =
            (entry.ended != Some(End::Revoked), entry.amended_by.as_deref().and_then(number_in));
        let should_count = match aim {
            Aim::Clean(scope) => {
                !scope.condemns(case.hash, &entry.provenance)
                    && counts != was_flipped(&entry, scope)
            }
            Aim::Snapshot(snapshot, manifest) => {
                let is_older = match manifest.get(case.hash) {
                    Some(newest) => entry.number <= newest.unsigned_abs(),
                    None if scene.hub.is_some() => entry.provenance.written_at < snapshot.taken,
                    None => number_in(&entry.provenance.record) < Some(snapshot.since),
                };
                is_older && (counts || amended >= Some(snapshot.since))
            }
            Aim::Replay(replay) => {
                match replay.writes(case.hash).iter().find(|it| it.number == entry.number) {
                    Some(write) if !counts && amended > Some(replay.restore) => {
                        let judged = replay
                            .judge_native(scene, write, &flip(entry.clone()), case.run)
                            .await?;
                        judged
                            .map(|value| entry.value = value)
                            .map_err(|cause| why.get_or_insert(cause))
                            .is_ok()
                    }
                    _ => counts,
                }
            }
        };
        if should_count != counts {
            rework.amend(flip(entry));
            change = Change::Restored;
        }
    }
    Ok(match (change, aim) {
        (Change::Unchanged, _) if why.is_some() => (Change::LeftOut, why),
        (Change::Restored, Aim::Clean(_) | Aim::Snapshot(..)) if has_evicted => (
            change,
            Some(
                "the log is full, and entries that were pushed out of it cannot be brought back"
                    .into(),
            ),
        ),
        _ => (change, why),
    })
}

/// Whether a record in scope revoked it, or took that back.
pub(super) fn was_flipped(version: &Version, scope: &Scope) -> bool {
    let revoked_by = version.revoked_by.as_ref().filter(|_| version.ended == Some(End::Revoked));
    let mut by = revoked_by.into_iter().chain(&version.amended_by).filter_map(|id| number_in(id));
    version.ended != Some(End::Erased) && by.any(|seq| scope.taint.records.contains(&seq))
}

/// One without a value is the mark that its log was emptied.
pub(super) fn flip(version: Version) -> Version {
    let ended = match version.ended {
        Some(End::Revoked) => version.value.is_empty().then_some(End::Deleted),
        _ => Some(End::Revoked),
    };
    Version { ended, amended_by: Some(String::new()), ..version }
}
