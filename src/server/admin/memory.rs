//! Memory items: their provenance, their quarantine and their labels, and adopting a store.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;

use super::desk::{Answer, Desk, Failure, Given, answer};
use crate::call::{Author, Caller, Name, Provenance, Resource};
use crate::clock::Time;
use crate::config::{Namespace, Owner, Role, StoreKind, Tier};
use crate::memory::{End, Reference};
use crate::protocol::store::{Adoption, Survey};
use crate::trace::Receipt;

/// An item, by its reference or by its namespace and key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Named {
    item: String,
    key: Option<String>,
    agent: Option<String>,
    user: Option<String>,
    session: Option<String>,
    #[serde(default)]
    value: bool,
    database: Option<String>,
    label: Option<String>,
    comment: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Adopt {
    upstream: String,
    collection: Option<String>,
    database: Option<String>,
    author: Option<Author>,
    agent: Option<String>,
    user: Option<String>,
    #[serde(default)]
    apply: bool,
    comment: Option<String>,
}

/// One version. Its key, its owner and its values are content.
#[derive(Serialize)]
pub(super) struct Shown {
    #[serde(rename = "ref")]
    reference: Reference,
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    collection: Option<Name>,
    #[serde(flatten)]
    provenance: Provenance,
    quarantined: bool,
    ended: Option<End>,
    #[serde(flatten)]
    content: BTreeMap<&'static str, Box<RawValue>>,
}

impl Named {
    fn reference(&self, desk: &Desk) -> Answer<Reference> {
        let (config, memory) = (&desk.node.config, &desk.node.gateway.memory);
        let Some(key) = &self.key else {
            let reference: Reference = self.item.parse().map_err(|cause| {
                Failure::bad(format!("{cause}; or name a namespace, and a key with --key"))
            })?;
            config.check_namespace(&reference.namespace)?;
            return Ok(reference);
        };
        let name = self.item.trim();
        config.check_namespace(name)?;
        let settings = config.memory.get(name).ok_or_else(|| {
            Failure::bad("a store's item is named by its reference, not by its key")
        })?;
        let given = [&self.agent, &self.user, &self.session].map(Option::is_some);
        let unfit = match (settings.owner, given) {
            (Owner::Shared, [false, false, false]) | (Owner::Agent, [true, false, false]) => None,
            (Owner::User, [false, true, false]) | (Owner::Session, [true, false, _]) => None,
            (Owner::Shared, _) => {
                Some("this namespace is shared, so its items have no owner to name")
            }
            (Owner::Agent, _) => {
                Some("each item of this namespace is an agent's; name it with --agent alone")
            }
            (Owner::User, _) => {
                Some("each item of this namespace is an end user's; name them with --user alone")
            }
            (Owner::Session, _) => Some(
                "each item of this namespace is a session's; name it with --agent and --session",
            ),
        };
        unfit.map_or(Ok(()), |why| Err(Failure::bad(why)))?;
        let caller =
            Caller { session: self.session.clone(), ..caller(desk, &self.agent, &self.user)? };
        let address = memory.address(name, key, &caller).map_err(|it| Failure::bad(it.reason))?;
        Ok(Reference { namespace: address.namespace, hash: address.hash, version: None })
    }
}

fn caller(desk: &Desk, agent: &Option<String>, user: &Option<String>) -> Answer<Caller> {
    let agent = agent.as_deref().map(str::trim);
    agent.map_or(Ok(()), |agent| desk.node.config.check_agent(agent))?;
    let user = user.as_deref().map(|user| user.trim().to_owned());
    Ok(Caller { agent: agent.unwrap_or_default().into(), user, ..Caller::default() })
}

pub(super) async fn show(desk: Desk, Given(named): Given<Named>) -> Answer {
    let reference = named.reference(&desk)?;
    let receipt = match named.value {
        true => {
            Some(desk.begin(Role::Approver, "memory.reveal", json!({ "item": reference })).await?)
        }
        false => None,
    };
    let versions =
        versions(&desk, &reference, 100, receipt.as_ref().map(|it| (it, &named))).await?;
    answer(Vec::from_iter(
        versions.into_iter().map(|it| if named.value { it } else { it.without_content() }),
    ))
}

impl Shown {
    pub fn without_content(self) -> Self {
        Self {
            content: BTreeMap::new(),
            provenance: Provenance { owner: None, ..self.provenance },
            ..self
        }
    }
}

/// The newest first. There is at least one. With `revealing`, a store is asked for its value.
pub(super) async fn versions(
    desk: &Desk,
    reference: &Reference,
    count: usize,
    revealing: Option<(&Receipt, &Named)>,
) -> Answer<Vec<Shown>> {
    let (gateway, config) = (&desk.node.gateway, &desk.node.config);
    let shown = |settings: Option<&Namespace>, version, provenance: &Provenance, ended| Shown {
        reference: Reference { version: Some(version), ..reference.clone() },
        version,
        collection: None,
        quarantined: settings.is_some_and(|it| it.quarantines(provenance)),
        provenance: provenance.clone(),
        ended,
        content: BTreeMap::new(),
    };
    let raw =
        |(name, json): (&'static str, String)| Some((name, RawValue::from_string(json).ok()?));
    let mut all = BTreeMap::new();
    if let Some(settings) = config.memory.get(&reference.namespace) {
        if let Tier::Scratch { .. } = settings.tier {
            return Err(Failure::bad("scratch memory is only for its own session"));
        }
        for version in gateway.memory.inspect(reference, count).await? {
            let content = [
                ("key", json!(version.key).to_string()),
                ("value", String::from_utf8_lossy(&version.value).into()),
            ];
            let content = content.into_iter().filter_map(raw).collect();
            all.insert(
                version.number,
                Shown {
                    content,
                    ..shown(Some(settings), version.number, &version.provenance, version.ended)
                },
            );
        }
    } else {
        let (known, undo) = gateway.register.inspect(reference).await?;
        let settings = config.namespace(&Resource::Memory(known.resource.clone()));
        for undo in undo {
            let earlier = [
                ("key", Some(json!(undo.key).to_string())),
                ("earlier_value", undo.value.or(Some("null".into()))),
                ("earlier_vector", undo.vector),
            ];
            let content =
                earlier.into_iter().filter_map(|(name, json)| raw((name, json?))).collect();
            all.insert(
                undo.number,
                Shown {
                    content,
                    ..shown(
                        None,
                        undo.number,
                        &undo.provenance,
                        undo.deletes.then_some(End::Deleted),
                    )
                },
            );
        }
        for state in
            known.possible().filter(|state| reference.version.is_none_or(|it| it == state.number))
        {
            let current = shown(
                settings,
                state.number,
                &state.provenance,
                state.print.is_none().then_some(End::Deleted),
            );
            let content = all.remove(&state.number).map(|it| it.content).unwrap_or_default();
            all.insert(state.number, Shown { content, ..current });
        }
        if let Some((receipt, named)) = revealing {
            let survey = survey(desk, &reference.namespace, None, named.database.clone(), receipt);
            if let Some((key, value, print)) =
                Box::pin(survey.find(&reference.hash, &known.resource)).await?
            {
                let state = known.resolve(|known| known.is(&print), Time::now());
                let own = all
                    .entry(state.number)
                    .or_insert_with(|| shown(settings, state.number, &state.provenance, None));
                own.content.extend(
                    [("key", json!(key).to_string()), ("value", value)].into_iter().filter_map(raw),
                );
            }
            all.retain(|number, _| reference.version.is_none_or(|wanted| wanted == *number));
        }
        all.values_mut().for_each(|it| {
            it.collection = Some(known.resource.clone()).filter(|name| !name.is_empty())
        });
    }
    let absent = || {
        Failure::absent(
            "there is no such item or version; it may have expired, or never passed the gateway",
        )
    };
    Some(all.into_values().rev().collect::<Vec<_>>())
        .filter(|all| !all.is_empty())
        .ok_or_else(absent)
}

fn survey<'a>(
    desk: &'a Desk,
    upstream: &str,
    collection: Option<String>,
    database: Option<String>,
    receipt: &'a Receipt,
) -> Survey<'a> {
    Survey {
        upstream: upstream.into(),
        collection,
        database,
        gateway: &desk.node.gateway,
        state: &desk.node.store,
        receipt,
    }
}

pub(super) async fn confirm(desk: Desk, Given(named): Given<Named>) -> Answer {
    review(&desk, &named, "memory.confirm").await
}

pub(super) async fn discard(desk: Desk, Given(named): Given<Named>) -> Answer {
    review(&desk, &named, "memory.discard").await
}

pub(super) async fn clear_label(desk: Desk, Given(named): Given<Named>) -> Answer {
    review(&desk, &named, "memory.clear_label").await
}

async fn review(desk: &Desk, named: &Named, action: &'static str) -> Answer {
    let (clears, comment) =
        (action == "memory.clear_label", desk.comment(named.comment.as_deref())?);
    let (role, reference) =
        (if clears { Role::Admin } else { Role::Approver }, named.reference(desk)?);
    desk.require(role, action, &json!({ "item": reference })).await?;
    let Shown { reference, provenance, quarantined, ended, .. } =
        versions(desk, &reference, 100, None).await?.swap_remove(0);
    let label = named
        .label
        .as_deref()
        .map(str::trim)
        .and_then(|label| provenance.labels.get(label))
        .filter(|_| clears);
    match (clears, label, quarantined) {
        (true, None, _) => return Err(Failure::absent("that version does not have that label")),
        (false, _, false) => return Err(Failure::absent("that version is not in quarantine")),
        _ => {}
    }
    let receipt = desk
        .begin(role, action, json!({ "item": reference, "label": label, "comment": comment }))
        .await?;
    let record = Some(receipt.id().to_owned());
    let change = |provenance: &mut Provenance| match label {
        Some(label) => drop(provenance.labels.remove(label)),
        None if action == "memory.discard" => provenance.discarded = record,
        None => (provenance.confirmed, provenance.discarded) = (record, None),
    };
    let (gateway, config) = (&desk.node.gateway, &desk.node.config);
    let superseded = match config.memory.contains_key(&reference.namespace) {
        true => gateway.memory.amend(&reference, change, &receipt).await?,
        false => {
            gateway.register.amend(&reference, config, change, &receipt).await.map(|()| false)?
        }
    };
    answer(
        json!({ "ref": reference, "superseded": superseded, "ended": ended, "record": receipt.id() }),
    )
}

pub(super) async fn adopt(desk: Desk, Given(given): Given<Adopt>) -> Answer {
    let (node, name) = (&desk.node, given.upstream.trim());
    node.config.check_namespace(name)?;
    let store = node.config.upstreams.get(name).and_then(|upstream| upstream.store.as_ref());
    let store = store.ok_or_else(|| Failure::bad("only an outside store can be adopted"))?;
    if given.database.is_some() && store.kind != StoreKind::Chroma {
        return Err(Failure::bad("only Chroma has databases"));
    }
    let owns =
        |owner| store.collections.values().chain([&store.others]).any(|it| it.owner == owner);
    if (given.agent.is_some() && !owns(Owner::Agent))
        || (given.user.is_some() && !owns(Owner::User))
    {
        return Err(Failure::bad("no collection of this store has that sort of `owner`"));
    }
    let owner = (given.agent.is_some() || given.user.is_some())
        .then(|| caller(&desk, &given.agent, &given.user));
    let adoption = Adoption {
        author: given.author.unwrap_or_default(),
        owner: owner.transpose()?,
        apply: given.apply,
    };
    let collection = given.collection.as_deref().map(str::trim);
    let object = json!({
        "upstream": name,
        "collection": collection.map(|it| node.gateway.register.resource(name, Some(it), &node.gateway.policies.load()).uid()),
        "author": adoption.author,
        "agent_id": given.agent.as_deref().map(str::trim),
        "user": given.user.as_deref().map(|user| node.gateway.keys.user(user.trim())),
        "apply": given.apply,
        "comment": desk.comment(given.comment.as_deref())?,
    });
    let receipt = desk.begin(Role::Admin, "memory.adopt", object).await?;
    let survey = survey(&desk, name, collection.map(str::to_owned), given.database, &receipt);
    answer(Box::pin(survey.adopt(adoption)).await?)
}
