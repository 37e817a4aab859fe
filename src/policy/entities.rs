//! Who is in which group: as the config says, and as a caller's credential adds.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use cedar_policy_core::ast::{Entity, EntityUID};
use cedar_policy_core::entities::{Dereference, Entities, NoEntitiesSchema, TCComputation};
use cedar_policy_core::extensions::Extensions;

use super::schema::uid;
use crate::call::{Caller, Name};
use crate::recent::Recent;
use crate::sync::lock;

type Membership = (Name, BTreeSet<Name>);

#[derive(Debug)]
pub(super) struct Hierarchy {
    configured: Arc<Entities>,
    /// Only spares building them again.
    extended: Mutex<Recent<Membership, Arc<Entities>>>,
}

impl Hierarchy {
    pub fn new(configured: Entities) -> Self {
        Self { configured: configured.into(), extended: Mutex::new(Recent::new(64)) }
    }

    /// The principal, and the entities that it is judged among.
    pub fn of(&self, caller: &Caller) -> Option<(Arc<EntityUID>, Arc<Entities>)> {
        let principal = uid("Agent", &caller.agent)?;
        if caller.groups.is_empty() {
            return Some((principal, self.configured.clone()));
        }
        let membership = (caller.agent.clone(), caller.groups.clone());
        if let Some(entities) = lock(&self.extended).get(&membership) {
            return Some((principal, entities.clone()));
        }
        let mut agent = match self.configured.entity(&principal) {
            Dereference::Data(agent) => agent.clone(),
            _ => Entity::with_uid((*principal).clone()),
        };
        for group in &caller.groups {
            agent.add_parent((*uid("Group", group)?).clone());
        }
        let entities = (*self.configured).clone().upsert_entities(
            [Arc::new(agent)],
            None::<&NoEntitiesSchema>,
            TCComputation::ComputeNow,
            Extensions::all_available(),
        );
        let entities = Arc::new(entities.ok()?);
        lock(&self.extended).insert(membership, entities.clone());
        Some((principal, entities))
    }
}
