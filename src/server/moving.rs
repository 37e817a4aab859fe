//! Moving a lone gateway's state into an empty database, as the start of a fleet.
//!
//! No gateway joins until all of it is there and the journal is out of use. So a move that was cut
//! short is simply run again.

use std::fs::{self, File};
use std::sync::Arc;

use super::Node;
use crate::clock::Time;
use crate::config::{Config, ObjectStore, Tier};
use crate::fleet::About;
use crate::keys::{DataFolder, KeyFiles, Layout, make_folder};
use crate::memory::Version;
use crate::segment::sync_parent;
use crate::services::{self, Database, Founding, Objects, Postgres};
use crate::source::Problem;
use crate::state::{Change, Condition, Error, Operation, Shared, Store};
use crate::trace::{Event, Stored};

/// Gives how many entries and blobs it moved.
pub async fn move_in(config: &Config) -> Result<(usize, usize), Problem> {
    let settings = config
        .postgres
        .as_ref()
        .ok_or_else(|| Problem::error("the config has no [postgres] to move to"))?;
    let (layout, database) = (Layout(config.data_dir.clone()), Database::new(settings)?);
    let nothing =
        || Problem::error(format!("{} has no state of its own to move", layout.0.display()));
    let origin = Stored::open(layout.trace()).map_err(|_| nothing())?.origin().to_owned();
    let has_journal = layout.has_journal();
    let data = DataFolder::open(&layout.0, services::master(config)?.as_deref(), None)?;
    database.migrate(config.has_vectors()).await?;
    let own = Founding { origin, keys: KeyFiles::read(&layout.keys())?, is_ready: false };
    let found =
        if has_journal { Some(database.found(&own).await?) } else { database.founding().await? };
    match found.filter(|it| it.origin == own.origin && !it.is_ready) {
        Some(_) => {}
        None if has_journal => {
            let problem = Problem::error("the database is already a fleet's, with keys of its own");
            return Err(
                problem.help("one gateway's state can start a fleet; name an empty database")
            );
        }
        None => return Err(nothing()),
    }
    let (mut moved, mut _held) = ((0, 0), None);
    if has_journal {
        let objects = ObjectStore { trace: None, blobs: None, ..config.objects.clone() };
        let alone = Config { postgres: None, redis: None, objects, ..config.clone() };
        let node = _held.insert(Node::open_unattended(&alone, data).await?);
        let copied = copy(node, config, &database).await;
        node.close();
        moved = copied?;
    }
    let set_aside = || {
        make_folder(&layout.moved())?;
        for part in
            ["journal", "index", "blobs"].into_iter().filter(|it| layout.0.join(it).exists())
        {
            fs::rename(layout.0.join(part), layout.moved().join(part))?;
        }
        sync_parent(&layout.moved())
    };
    set_aside()
        .map_err(|error| Problem::error(format!("cannot set the journal aside: {error}")))?;
    database.amend(&Founding { is_ready: true, ..own }).await.map(|()| moved)
}

async fn copy(
    node: &Node,
    config: &Config,
    database: &Arc<Database>,
) -> Result<(usize, usize), Problem> {
    let (gateway, postgres) =
        (&node.gateway, Postgres::new(database.clone(), node.gateway.keys.clone()));
    let receipt =
        gateway.trace.commit_event(Event::Moved).await.map_err(|it| Problem::error(it.reason))?;
    database.clear().await?;
    let entries = async {
        let (mut pages, mut count) = (node.store.pages("", Time::now()), 0);
        while let Some(page) = pages.next().await? {
            let versions = page.iter().filter(|(key, _)| key.starts_with(Version::PREFIX));
            let versions: Vec<_> =
                versions.map(|(_, it)| Version::decode(&it.value)).collect::<Result<_, _>>()?;
            let is_searched = |it: &&Version| matches!(config.memory.get(&it.namespace), Some(it) if matches!(it.tier, Tier::Vector { .. }));
            for version in versions.iter().filter(is_searched) {
                let keep = gateway.memory.current_numbers(&version.hash).await?;
                postgres
                    .put_vectors(Vec::from_iter(
                        gateway.memory.vector_row(version).filter(|it| keep.contains(&it.number)),
                    ))
                    .await?;
            }
            count += page.len();
            let put = |(key, entry): (_, crate::state::Entry)| Change {
                key,
                condition: Condition::None,
                operation: Operation::Put { value: entry.value, expires: entry.expires },
            };
            postgres.commit(page.into_iter().map(put).collect(), &receipt, Time::now()).await?;
        }
        let approvals = Vec::from_iter(gateway.approvals.list().iter().map(|it| it.id.to_string()));
        let mut ledger = gateway.limits.as_entries(&approvals)?;
        while !ledger.is_empty() {
            postgres
                .commit(ledger.split_off(ledger.len().saturating_sub(1000)), &receipt, Time::now())
                .await?;
        }
        Ok::<_, Error>(count)
    };
    let entries = entries.await.map_err(|error| {
        Problem::error(format!("cannot copy the state: {error}"))
            .help("the node is as it was; run this again")
    })?;
    let files = node.data.layout.blobs().read_dir().into_iter().flatten().flatten();
    let files =
        Vec::from_iter(files.filter(|it| it.file_name().to_string_lossy().starts_with("h1-")));
    if !files.is_empty() {
        let place = config.objects.blobs.as_ref().ok_or_else(|| {
            Problem::error("there are blobs, and the config has no `object_store.blobs`")
        })?;
        let objects = Objects::new(place, &config.objects)?;
        for file in &files {
            let failed =
                |cause| Problem::error(format!("cannot copy {}: {cause}", file.path().display()));
            let content = File::open(file.path()).map_err(|it| failed(it.to_string()))?;
            objects.upload(&file.file_name().to_string_lossy(), content).await.map_err(failed)?;
        }
    }
    // The hub has to know that it lacks this log, until a gateway on this folder has shipped it.
    let about = About {
        name: "the gateway that was moved".into(),
        records: gateway.trace.size(),
        shipped: Some(0),
        is_sealed: true,
        ..About::default()
    };
    postgres.report(0, &about).await.map(|()| (entries, files.len()))
}
