//! What makes a call a repeat of another, and what the repeat is told.

use http::HeaderMap;

use super::First;
use crate::call::{
    Code, Details, Executed, Item, Numbers, Refusal, Shape, Step, Subject, canonical,
};
use crate::clock::{Time, spell, whole_seconds};
use crate::config::{Sameness, ToolConfig};
use crate::keys::Keys;
use crate::trace::{Claim, ClaimSort, Trace};

/// The claims that a call to `tool` must have. `item` is its arguments as the tool will get them.
pub fn claims_of(
    tool: &ToolConfig,
    subject: &Subject,
    (headers, item): (&HeaderMap, &Item),
    keys: &Keys,
    now: Time,
) -> Result<Vec<Claim>, Refusal> {
    let declared = [(ClaimSort::Once, &tool.once), (ClaimSort::OneAtATime, &tool.one_at_a_time)];
    let claim = |(sort, same): (_, &Sameness)| {
        let mut pieces = vec![subject.action.name().into()];
        if let Some(name) = &same.header {
            let mut given = headers.get_all(name).iter();
            let key = given.next().map(|key| key.as_bytes().trim_ascii());
            let key =
                key.filter(|key| !key.is_empty() && given.next().is_none()).ok_or_else(|| {
                    Refusal::new(
                        Code::InvalidArguments,
                        format!("this tool needs one `{name}` header"),
                    )
                })?;
            // The header's standard quotes the key, and most clients do not.
            let key =
                key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\"")).unwrap_or(key);
            // Callers choose their keys, so one must not be able to take another's.
            let (agent, user) = (&subject.caller.agent, subject.caller.user.as_deref());
            pieces.extend(
                [agent.as_bytes(), user.unwrap_or_default().as_bytes(), key].map(Vec::from),
            );
        }
        for pointer in &same.arguments {
            let declared = pointer
                .steps
                .iter()
                .try_fold(&tool.input, |shape, step| shape.below(Step::Key(step)));
            let numbers = if declared == Some(&Shape::String) {
                Numbers::WholeByValue
            } else {
                Numbers::ByValue
            };
            let mut piece = Vec::new();
            let found = match pointer.steps.is_empty() {
                true => {
                    (!item.unscanned).then(|| piece = item.canonical(Numbers::ByValue).concat())
                }
                false => item.select(&pointer.steps, tool.input.fields(), &mut |value| {
                    canonical(value.root, numbers, &mut piece);
                    Some(())
                }),
            };
            if found.is_none() || piece.is_empty() {
                let reason = format!(
                    "this tool needs `{}`, given once, to tell one call from another",
                    pointer.text
                );
                return Err(Refusal::new(Code::InvalidArguments, reason));
            }
            pieces.push(piece);
        }
        let key = keys.hash("claim of a call", pieces.iter().map(Vec::as_slice));
        Ok(Claim { sort, key, expires: now.after(same.within) })
    };
    declared
        .into_iter()
        .filter_map(|(sort, same)| Some((sort, same.as_ref()?)))
        .map(claim)
        .collect()
}

/// The refusal of a call that asks for what `first` has.
pub fn conflict(sort: ClaimSort, first: First, trace: &Trace, now: Time) -> Refusal {
    let first_record = first.seq.map(|seq| trace.id_of(seq));
    let details = Details { first_record, first_status: first.status, ..Details::default() };
    let ran = match (first.executed, first.status) {
        (None, _) => "is under way".to_owned(),
        (_, Some(status)) => format!("has run, and got the status {status}"),
        _ => "was sent, and may or may not have run".to_owned(),
    };
    let (code, reason, wait) = match (sort, first.executed) {
        (ClaimSort::Approval, _) if first.seq.is_none() => (
            Code::ApprovalUsed,
            "the approval is just being used by the same call, or withdrawn; do not repeat it"
                .into(),
            None,
        ),
        (ClaimSort::Approval, _) => (
            Code::ApprovalUsed,
            format!("the approval was used by the same call, which {ran}; do not repeat it"),
            None,
        ),
        (ClaimSort::Once, Some(_)) => (
            Code::Duplicate,
            format!(
                "this tool runs once for each key, and a call with this key {ran}; do not repeat it"
            ),
            None,
        ),
        (_, None) => (
            Code::InProgress,
            format!("a call with the same key {ran}; retry when it has ended"),
            Some(1),
        ),
        (ClaimSort::OneAtATime, Some(_)) => {
            let wait = first.expires.since(now);
            let reason =
                format!("a call with the same key may still be running; retry in {}", spell(wait));
            (Code::InProgress, reason, Some(whole_seconds(wait)))
        }
    };
    // A client that reads `executed` must not take the action for one that is still to be done.
    let executed =
        if wait.is_some() { Executed::No } else { first.executed.unwrap_or(Executed::Unknown) };
    Refusal::new(code, reason).executed(executed).with(Details { retry_after: wait, ..details })
}
