//! An operator's own writes to a store: looking at items, putting them back, and looking again.

use std::collections::BTreeMap;

use super::survey::Present;
use super::{Line, Survey, adapter_of};
use crate::call::Refusal;
use crate::stores::{Collection, Placing, Row};
use crate::trace::Receipt;

/// Items by their keys.
pub type Shelf = BTreeMap<String, Present>;

impl Survey<'_> {
    /// It has those of these items that are there, and may have others.
    pub async fn look(
        &self,
        line: &Line<'_>,
        collection: &Collection,
        keys: &[&str],
    ) -> Result<Shelf, Refusal> {
        let (adapter, mut shelf) =
            (adapter_of(&self.gateway.config, &self.upstream)?, Shelf::new());
        let visit = &mut |rows: &[Row<'_>]| {
            shelf.extend(rows.iter().map(|row| (row.key.clone(), self.present(row, collection))));
            Ok(())
        };
        line.keys((adapter, collection), keys, true, self.receipt, visit).await?;
        Ok(shelf)
    }

    /// Sends what makes the items so. Gives them as they are then, and the first thing that failed.
    pub async fn place(
        &self,
        line: &Line<'_>,
        collection: &Collection,
        items: &[Placing<'_>],
        receipt: &Receipt,
    ) -> Result<(Shelf, Option<Refusal>), Refusal> {
        let mut failure = None;
        for errand in adapter_of(&self.gateway.config, &self.upstream)?.put_back(collection, items)
        {
            let Err(setback) = line.ask(&errand, receipt).await else { continue };
            let is_down = matches!((&setback, line), (super::Setback::Refused(_), Line::Http(_)));
            failure.get_or_insert(setback.into());
            if is_down {
                break;
            }
        }
        let keys: Vec<_> = items.iter().map(|item| item.key).collect();
        Ok((self.look(line, collection, &keys).await?, failure))
    }
}
