//! Holding writes to their namespace's state machine.

use super::{Condition, Operation, Verb, Version};
use crate::call::{Code, Name, Refusal};
use crate::config::States;

/// `overtaken` says that another write changed the item while this one waited its turn.
pub(super) fn check(
    states: &States,
    operation: &Operation,
    current: Option<&Version>,
    overtaken: bool,
) -> Result<(), Refusal> {
    if overtaken {
        let reason = "another write changed the item's state first; read it again";
        return Err(Refusal::new(Code::IllegalTransition, reason));
    }
    if operation.ttl.is_some() {
        let reason =
            "an item with a state takes no `ttl`, since it would start again once it had expired";
        return Err(Refusal::new(Code::Malformed, reason));
    }
    let from = current.and_then(|version| states.of(&version.value));
    let to = states.of(&operation.value);
    let stays = from.is_some() && from == to && matches!(operation.condition, Condition::OneOf(_));
    match operation.verb {
        Verb::Put if stays => Ok(()),
        Verb::Put => allow(states, from, Some(to)),
        _ => allow(states, from, None),
    }
}

/// `to` is `None` for the item's end, and otherwise the state of its new value.
pub(super) fn allow(
    states: &States,
    from: Option<&Name>,
    to: Option<Option<&Name>>,
) -> Result<(), Refusal> {
    let next = states.after(from);
    if to.map_or(from.is_none() || next.is_empty(), |to| to.is_some_and(|to| next.contains(to))) {
        return Ok(());
    }
    let names: Vec<_> = next.iter().map(|name| format!("`{name}`")).collect();
    let (at, names) = (&states.at.text, names.join(" or "));
    let reason = match from {
        None => format!("a new item's state, at `{at}`, must be {names}"),
        Some(from) if to == Some(Some(from)) => format!(
            "the item is in the state `{from}` already; a write that keeps it needs `If-Match`"
        ),
        Some(from) if next.is_empty() => {
            format!("the item is in the state `{from}`, which is final")
        }
        Some(from) => format!("the item is in the state `{from}`, and can only go on to {names}"),
    };
    Err(Refusal::new(Code::IllegalTransition, reason))
}
