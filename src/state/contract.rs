//! What every store must do.

use futures_util::future::join_all;

use super::*;
use crate::keys::DataFolder;

fn at(micros: i64) -> Time {
    Time::from_micros(micros)
}

fn put(key: &str, value: &'static str, condition: Condition, expires: Option<Time>) -> Change {
    Change {
        key: key.into(),
        condition,
        operation: Operation::Put { value: value.into(), expires },
    }
}

fn unconditional(key: &str, operation: Operation) -> Change {
    Change { key: key.into(), condition: Condition::None, operation }
}

async fn commit(store: &dyn Store, changes: Vec<Change>) -> Result<(), Error> {
    store.commit(changes, &Receipt::for_test(0), at(10)).await
}

async fn get(store: &dyn Store, key: &str, now: i64) -> Option<Entry> {
    store.get_many(vec![key.into()], at(now)).await.unwrap().remove(0)
}

pub async fn a_batch_is_all_or_nothing(store: &dyn Store) {
    commit(store, vec![put("a/1", "one", Condition::Is(None), None)]).await.unwrap();
    let stale = vec![
        put("a/2", "two", Condition::None, None),
        put("a/1", "new", Condition::Is(None), None),
    ];
    assert_eq!(commit(store, stale).await, Err(Error::Conflict));
    assert_eq!(get(store, "a/2", 10).await, None);

    let seen = Condition::Is(Some(get(store, "a/1", 10).await.unwrap().revision));
    let racers =
        join_all((0..20).map(|_| commit(store, vec![put("a/1", "won", seen, None)]))).await;
    assert_eq!(racers.iter().filter(|result| result.is_ok()).count(), 1);
}

pub async fn a_counter_never_passes_its_limit(store: &dyn Store) {
    let add =
        |amount| vec![unconditional("count", Operation::Add { amount, limit: 50, expires: None })];
    let results = join_all((0..200).map(|_| commit(store, add(1)))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 50);
    assert_eq!(commit(store, add(-51)).await, Err(Error::Limit));
    commit(store, add(-8)).await.unwrap();
}

pub async fn scans_are_ordered_and_skip_what_is_gone(store: &dyn Store) {
    let mut changes: Vec<_> =
        ["s/c", "s/a", "s/b", "s/d", "t/a"].map(|key| put(key, "v", Condition::None, None)).into();
    changes.extend([
        put("s/aa", "v", Condition::None, Some(at(20))),
        unconditional("s/b", Operation::Delete),
    ]);
    commit(store, changes).await.unwrap();
    let scan = async |after: &str, limit, now| {
        let found = store.scan("s/".into(), after.into(), limit, at(now)).await.unwrap();
        found.into_iter().map(|(key, _)| key).collect::<Vec<_>>()
    };
    assert_eq!(scan("", 9, 19).await, ["s/a", "s/aa", "s/c", "s/d"]);
    assert_eq!(scan("s/a", 1, 20).await, ["s/c"]);
    assert_eq!(get(store, "s/aa", 20).await, None);
    assert_eq!(store.purge(at(19)).await.unwrap().entries, 0);
    assert_eq!(store.purge(at(20)).await.unwrap().entries, 1);
}

pub async fn compaction_keeps_values_and_revisions(store: &dyn Store) {
    let before = get(store, "a/1", 30).await;
    let writes =
        join_all((0..50).map(|_| commit(store, vec![put("c", "v", Condition::None, None)])));
    tokio::join!(store.compact(), writes).0.unwrap();
    assert_eq!(get(store, "a/1", 30).await, before);
    assert_eq!(get(store, "s/aa", 19).await, None);
}

pub async fn everything_is_still_there(store: &dyn Store) {
    assert_eq!(get(store, "a/1", 30).await.unwrap().value, "won");
    assert_eq!(get(store, "count", 30).await.unwrap().value, "42");
    assert_eq!(get(store, "s/b", 30).await, None);
    assert_eq!(get(store, "s/aa", 30).await, None);
}

#[tokio::test]
async fn the_embedded_store_keeps_the_contract() {
    let dir = tempfile::tempdir().unwrap();
    let data = DataFolder::open(dir.path(), None, None).unwrap();
    let settings = crate::config::Trace { segment_size: 600, ..Default::default() };
    let open = || Embedded::open(&data, settings, None, 1).unwrap().0;
    let store = open();
    a_batch_is_all_or_nothing(&store).await;
    a_counter_never_passes_its_limit(&store).await;
    scans_are_ordered_and_skip_what_is_gone(&store).await;
    assert!(data.layout.journal().segments().unwrap().len() > 2);
    compaction_keeps_values_and_revisions(&store).await;
    store.close();
    assert!(!data.layout.journal().file(2).exists());
    for delete_index in [false, true] {
        if delete_index {
            std::fs::remove_dir_all(data.layout.index()).unwrap();
        }
        let store = open();
        everything_is_still_there(&store).await;
        store.close();
    }
}
