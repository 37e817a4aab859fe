//! The memory items that a tool's rules read.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::Gateway;
use super::inspect::Inspection;
use super::judge::Judge;
use crate::call::{Call, Code, Item, Mode, Name, Refusal};
use crate::config::{KeyTemplate, ToolConfig};
use crate::json::Type;
use crate::memory::{Sight, Wanted};
use crate::trace::Version;

impl Gateway {
    /// All of them as they stood at one moment, and their versions.
    pub(super) async fn facts(
        &self,
        tool: &ToolConfig,
        call: &Call,
        judge: &Judge<'_>,
        inspection: &Inspection,
    ) -> Result<(BTreeMap<Name, Item>, Vec<Version>), Refusal> {
        let missing = |name: &Name, why: &str| {
            Refusal::new(
                Code::MissingFact,
                format!("the rules need the memory item `{name}`, {why}"),
            )
        };
        let (caller, nothing) = (&call.subject.caller, Item::default());
        // The item must be the one for what the tool will get.
        let opened =
            judge.open(0, Cow::Borrowed(call.items.first().unwrap_or(&nothing)), inspection)?;
        let value = |name: &str| match name {
            KeyTemplate::USER => caller.user.clone(),
            _ => argument(&opened, name, tool),
        };
        if tool.facts.values().any(|it| self.memory.is_scratch(&it.key.namespace)) {
            self.memory.pull_scratch(caller).await;
        }
        let mut wanted = Vec::new();
        for (name, fact) in &tool.facts {
            let key = fact.key.fill(value).map_err(|parameter| {
                missing(name, &format!("and `{parameter}` is absent, or no single step of a key"))
            })?;
            let address = self.memory.address(&fact.key.namespace, &key, caller);
            wanted
                .push(Wanted::current(&address.map_err(|it| missing(name, &format!("but {it}")))?));
        }
        let sight = Sight { mode: Mode::Enforce, now: judge.now };
        let (mut fetch, mut facts, mut versions) =
            (self.memory.fetch(wanted, sight).await?, BTreeMap::new(), Vec::new());
        for (name, fact) in &tool.facts {
            let found = fetch.only().await?.map_err(|_| missing(name, "which is absent"))?;
            if found.is_stale || found.provenance.written_at.after(fact.max_age) < judge.now {
                return Err(missing(name, "which is stale"));
            }
            let item = found.item()?;
            self.containments
                .check(&item)
                .map_err(|_| missing(name, "which an operator has hidden"))?;
            versions.push(found.recorded());
            facts.insert(name.clone(), item);
        }
        Ok((facts, versions))
    }
}

/// A string or a number that is given once.
fn argument(item: &Item, name: &str, tool: &ToolConfig) -> Option<String> {
    let mut values = Vec::new();
    item.select(&[name.to_owned()], tool.input.fields(), &mut |given| {
        let number = (given.root.ty() == Type::Number).then(|| given.root.raw().into());
        values.push(given.root.as_str().or(number)?.into_owned());
        Some(())
    })?;
    values.pop().filter(|_| values.is_empty())
}
