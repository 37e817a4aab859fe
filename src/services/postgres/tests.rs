use std::time::Duration;

use super::*;
use crate::config::Secret;
use crate::keys::Keys;
use crate::state::{Sort, Store, Turns, contract};

async fn open() -> Arc<Postgres> {
    let url = Secret::Env("AEGIS_TEST_POSTGRES".into());
    let settings =
        config::Postgres { url, ca_file: None, pool: 8, timeout: Duration::from_secs(60) };
    let database = Database::new(&settings).unwrap();
    database.migrate(false).await.unwrap();
    Postgres::new(database, Keys::throwaway().unwrap().into()).into()
}

#[tokio::test]
#[ignore = "it needs an empty database in AEGIS_TEST_POSTGRES; tests/interop/run gives it one"]
async fn postgres_keeps_the_contract() {
    let store = open().await;
    contract::a_batch_is_all_or_nothing(&*store).await;
    contract::a_counter_never_passes_its_limit(&*store).await;
    contract::scans_are_ordered_and_skip_what_is_gone(&*store).await;
    contract::compaction_keeps_values_and_revisions(&*store).await;
    let other = open().await;
    contract::everything_is_still_there(&*other).await;

    let turns = [store, other].map(|it| Turns::new(it as Arc<dyn Store>, Sort::Memory));
    let inside = tokio::sync::Mutex::new(());
    let each = turns.iter().cycle().take(40).map(async |turns| {
        let _turn = turns.take(["a", "b"].into()).await.unwrap();
        let _alone = inside.try_lock().unwrap();
        tokio::time::sleep(Duration::from_millis(2)).await;
    });
    futures_util::future::join_all(each).await;
}
