//! `GET /v1/views/{name}`: a fixed set of keys, from one moment, within a budget of tokens.

use std::collections::BTreeSet;

use http::Response;
use serde_json::json;

use super::input::malformed;
use super::read::Reading;
use super::reply::{self, Page, Shown};
use super::{Job, Native, Parsed, at};
use crate::call::{Action, Code, Name, Refusal};
use crate::config::KeyTemplate;
use crate::gateway::Exchange;
use crate::memory::{Address, Sight, Wanted};
use crate::protocol::Front;
use crate::upstream::Body;

pub(super) struct Viewing {
    tokens: usize,
    state: Option<Address>,
    /// Those for the agent's groups, each with the states that it is for.
    items: Vec<(Address, BTreeSet<Name>)>,
}

impl Native<'_> {
    pub(super) fn parse_view(&self, name: &Name) -> Parsed {
        let (config, caller) = (&self.front.config, &self.inbound.caller);
        let view =
            config.views.get(name).ok_or_else(|| malformed("the config has no such view"))?;
        let templates = view.state.iter().chain(view.items.iter().map(|item| &item.key));
        let mut known: BTreeSet<_> =
            templates.flat_map(KeyTemplate::parameters).chain(["tokens"]).collect();
        known.remove(KeyTemplate::USER);
        let query = self.query(&Vec::from_iter(known))?;
        let address = |template: &KeyTemplate| {
            let key = template.fill(|name| match name {
                KeyTemplate::USER => caller.user.clone(),
                _ => query.text(name).map(str::to_owned),
            });
            let key = key.map_err(|name| match name {
                KeyTemplate::USER => Refusal::new(
                    Code::NotOwner,
                    "this view is of an end user, and the call names none that fits a key",
                ),
                _ => malformed(format!("this view needs `{name}` in the query, without a `/`")),
            })?;
            self.address(&template.namespace, &key)
        };
        let own = config.agents.get(&caller.agent).into_iter().flat_map(|agent| &agent.groups);
        let groups: BTreeSet<_> = own.chain(&caller.groups).cloned().collect();
        let items = view
            .items
            .iter()
            .filter(|item| item.groups.is_empty() || !item.groups.is_disjoint(&groups));
        let viewing = Viewing {
            tokens: query
                .number("tokens")?
                .map_or(view.tokens, |most| view.tokens.min(most as usize)),
            state: view.state.as_ref().map(address).transpose()?,
            items: items
                .map(|it| Ok((address(&it.key)?, it.states.clone())))
                .collect::<Result<_, Refusal>>()?,
        };
        Ok((
            viewing.addresses().map(|it| at(Action::Read, it)).collect(),
            Job::Read(Reading::View(viewing)),
        ))
    }
}

impl Viewing {
    fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.state.iter().chain(self.items.iter().map(|(address, _)| address))
    }

    pub async fn answer(
        self,
        front: &Front,
        sight: Sight,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let (memory, mut page) = (&front.gateway.memory, Page::new(front));
        let mut fetch =
            memory.fetch(self.addresses().map(Wanted::current).collect(), sight).await?;
        let mut state = None;
        if let Some(address) = &self.state
            && let Some(version) = fetch.only().await?.ok().and_then(|it| reply::sift(it, exchange))
        {
            exchange.give(version.recorded(), &version.provenance);
            state = memory
                .namespace(&address.namespace)?
                .1
                .states()
                .and_then(|it| it.of(&version.value));
        }
        let (mut tokens, mut omitted) = (0, Vec::new());
        for (address, states) in &self.items {
            let found = fetch.only().await?;
            if !(states.is_empty() || state.is_some_and(|state| states.contains(state))) {
                continue;
            }
            match found.ok().and_then(|version| reply::sift(version, exchange)) {
                Some(version)
                    if tokens + version.tokens() <= self.tokens && page.makes_room(&version)? =>
                {
                    tokens += version.tokens();
                    page.items.push(Shown::given(&version, exchange).write());
                }
                _ => omitted.push(format!("{}/{}", address.namespace, address.key)),
            }
        }
        Ok(page.finish("items", &json!({ "state": state, "tokens": tokens, "omitted": omitted })))
    }
}
