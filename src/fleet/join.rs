//! Opening a data folder, alone or as one of a fleet's: with the fleet's keys, and a log of its own.

use std::sync::Arc;

use crate::config::Config;
use crate::keys::{DataFolder, Keys, Layout};
use crate::services::{self, Database, Founding};
use crate::source::Problem;
use crate::trace::{Stored, base_of, new_origin, origin_beside};

/// All that a node stands on.
pub struct Ground {
    pub data: DataFolder,
    pub database: Option<Arc<Database>>,
}

pub async fn open(config: &Config) -> Result<Ground, Problem> {
    let (layout, master) = (Layout(config.data_dir.clone()), services::master(config)?);
    let origin = Stored::open(layout.trace()).ok().map(|it| it.origin().to_owned());
    let (folder, has_journal) = (layout.0.display(), layout.has_journal());
    let Some(settings) = &config.postgres else {
        if origin.is_some_and(|it| base_of(&it) > 0) || layout.moved().exists() {
            let problem = Problem::error(format!("the state of {folder} is in a fleet's database"));
            return Err(problem.help("give the config its [postgres] again"));
        }
        return Ok(Ground {
            data: DataFolder::open(&layout.0, master.as_deref(), None)?,
            database: None,
        });
    };
    if has_journal {
        let problem =
            Problem::error(format!("{folder} has a state of its own, which the database lacks"));
        return Err(problem
            .help("move it there with `aegis fleet move`, or give the gateway a new `data_dir`"));
    }
    let database = Database::new(settings)?;
    database.migrate(config.has_vectors()).await?;
    let founding = match database.founding().await? {
        Some(founding) => founding,
        None if origin.is_some() => {
            let problem =
                Problem::error(format!("the database is empty, and {folder} belongs to a fleet"));
            return Err(problem.help("name that fleet's database, or restore it from a backup"));
        }
        None => {
            let (origin, keys) = (
                new_origin().map_err(|it| Problem::error(it.to_string()))?,
                Keys::invent(&layout.0, master.as_deref())?,
            );
            database.found(&Founding { origin, keys, is_ready: true }).await?
        }
    };
    if !founding.is_ready {
        return Err(Problem::error("a node's state is being moved into the database")
            .help("let `aegis fleet move` finish, or run it again"));
    }
    let mut data = DataFolder::open(&layout.0, master.as_deref(), Some(&founding.keys))?;
    if data.is_new {
        data.origin = Some(origin_beside(&founding.origin, database.next_number().await?));
    }
    Ok(Ground { data, database: Some(database) })
}
