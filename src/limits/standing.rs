//! What is used of each limit, as `aegis budget` shows it.

use std::collections::BTreeMap;

use serde::Serialize;

use super::counter::Use;
use super::{Lane, Limits};
use crate::call::{Cost, Name};
use crate::clock::{Time, spell};
use crate::config::Limit;
use crate::sync::lock;

#[derive(Debug, Serialize)]
pub struct Standing {
    pub limit: Name,
    /// `None` for a limit of which nothing is used.
    pub counter: Option<String>,
    pub enforced: bool,
    pub calls: u64,
    pub max_calls: Option<u64>,
    pub cost: Cost,
    pub max_cost: Option<Cost>,
    pub concurrent: u64,
    pub max_concurrent: Option<u64>,
    pub per: Option<String>,
}

impl Limits {
    /// One for each counter that is in use. Shadow mode's holds all that went through.
    pub fn standings(&self, now: Time) -> Vec<Standing> {
        self.config.limits.iter().flat_map(|limit| self.standings_of(limit, now)).collect()
    }

    fn standings_of<'a>(&self, limit: &'a Limit, now: Time) -> impl Iterator<Item = Standing> + 'a {
        // Calls need the ledger, so it is let go of before these are sorted.
        let counters = lock(&self.ledger).counters(&limit.id, now);
        let mut rows = BTreeMap::<_, (Use, u64)>::new();
        for (lane, name, used, running) in counters {
            let row = rows.entry((lane != Lane::Enforced, Some(name))).or_default();
            *row = (row.0.plus(used), row.1 + running);
        }
        rows.extend(rows.is_empty().then(Default::default));
        rows.into_iter().map(|((shadow, counter), (used, concurrent))| Standing {
            limit: limit.id.clone(),
            counter,
            enforced: !shadow,
            calls: used.calls,
            max_calls: limit.calls,
            cost: Cost::from_billionths(used.cost),
            max_cost: limit.cost,
            concurrent,
            max_concurrent: limit.concurrent,
            per: limit.per.map(spell),
        })
    }
}
