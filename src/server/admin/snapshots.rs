//! Taking, comparing, restoring and deleting snapshots.

use serde::Deserialize;
use serde_json::json;

use super::desk::{Answer, Desk, Failure, Given, answer};
use super::incident::run;
use crate::call::is_name;
use crate::config::Role;
use crate::incident::{Job, Query};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    namespace: String,
    name: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Pair {
    from: String,
    to: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Named {
    snapshot: String,
    #[serde(default)]
    without: Vec<String>,
    #[serde(default)]
    apply: bool,
    comment: Option<String>,
}

pub(super) async fn list(desk: Desk) -> Answer {
    answer(desk.node.scene.snapshots().await?)
}

pub(super) async fn create(desk: Desk, Given(Order { namespace, name }): Given<Order>) -> Answer {
    desk.node.scene.check_is_whole()?;
    let (scene, namespace, name) =
        (&desk.node.scene, namespace.trim(), name.map(|it| it.trim().to_owned()));
    desk.node.config.check_snapshot(namespace)?;
    if name.as_deref().is_some_and(|name| !is_name(name)) {
        return Err(Failure::bad(
            "a snapshot's name is 1 to 128 ASCII letters, digits and `_-.:`, and starts with none of `-.:`",
        ));
    }
    desk.require(Role::Admin, "snapshot.create", &json!({ "namespace": namespace })).await?;
    let _turn = scene.turn.lock().await;
    let taken = scene.take_snapshot(namespace.into(), name, false).await?;
    let receipt = desk.begin(Role::Admin, "snapshot.create", json!(taken.0)).await?;
    answer(scene.keep_snapshot(taken, &receipt).await?)
}

pub(super) async fn diff(desk: Desk, Given(Pair { from, to }): Given<Pair>) -> Answer {
    let (scene, from) = (&desk.node.scene, desk.node.scene.snapshot(&from).await?);
    let to = match to {
        Some(name) => Some(scene.snapshot(&name).await?),
        None => None,
    };
    let receipt =
        desk.begin(Role::Viewer, "snapshot.diff", json!({ "snapshot": from.snapshot })).await?;
    answer(scene.difference(&from, to.as_ref(), &receipt).await?)
}

pub(super) async fn delete(desk: Desk, Given(named): Given<Named>) -> Answer {
    desk.node.scene.check_is_whole()?;
    let (scene, about) = (&desk.node.scene, desk.node.scene.snapshot(&named.snapshot).await?);
    let object =
        json!({ "snapshot": about.snapshot, "comment": desk.comment(named.comment.as_deref())? });
    let (receipt, _turn) =
        (desk.begin(Role::Admin, "snapshot.delete", object).await?, scene.turn.lock().await);
    scene.delete_snapshot(&about, &receipt).await?;
    answer(about)
}

pub(super) async fn restore(desk: Desk, Given(named): Given<Named>) -> Answer {
    desk.node.scene.check_is_whole()?;
    if !named.without.is_empty() {
        return Err(Failure::bad("only a replay takes `without`"));
    }
    begin(&desk, "snapshot.restore", &named, Job::Restore).await
}

pub(super) async fn replay(desk: Desk, Given(named): Given<Named>) -> Answer {
    if desk.node.gateway.policies.load().written().is_none() {
        return Err(Failure::bad(
            "the policies cannot be loaded, so no write can be judged; see `aegis policy check`",
        ));
    }
    let without: Vec<_> = named
        .without
        .iter()
        .map(|it| Query { record: it.trim().into(), ..Query::default() })
        .collect();
    begin(&desk, "snapshot.replay", &named, |snapshot| Job::Replay { snapshot, without }).await
}

async fn begin(
    desk: &Desk,
    action: &'static str,
    named: &Named,
    job: impl FnOnce(String) -> Job,
) -> Answer {
    let (scene, mut without) = (&desk.node.scene, Vec::new());
    let (about, comment) =
        (scene.snapshot(&named.snapshot).await?, desk.comment(named.comment.as_deref())?);
    for record in &named.without {
        without.push(
            scene.root(&Query { record: record.trim().into(), ..Query::default() }).await?.seq,
        );
    }
    let object = json!({ "snapshot": about.snapshot, "without": Some(without).filter(|it| !it.is_empty()), "apply": named.apply, "comment": comment });
    let receipt =
        desk.begin(if named.apply { Role::Admin } else { Role::Viewer }, action, object).await?;
    Ok(run(desk, job(about.snapshot), named.apply, receipt))
}
