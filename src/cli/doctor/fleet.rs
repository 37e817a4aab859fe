//! The servers that a fleet shares, what wraps the keys, and the bundle.

use super::{Chart, Status};
use crate::config::{Config, Master};
use crate::keys::Wrapper;
use crate::policy::{PolicySet, Signed};
use crate::server::fetch_bundle;
use crate::services::{self, Database, Objects, Redis, Replication};
use crate::source::Problem;

impl Chart {
    pub(super) async fn fleet(&mut self, config: &Config) {
        let wraps =
            |master: Box<dyn Wrapper>| master.unwrap(&master.wrap(&[0; 32])?).map(|_| master);
        let master = services::master(config).and_then(|it| it.map(wraps).transpose());
        match (&master, &config.master) {
            (Err(problem), _) => self.problem(
                "keys",
                problem,
                "mend [keys]; Vault must let this login encrypt and decrypt with the key",
            ),
            (_, Some(Master::Vault(_))) => self.ok("keys", "Vault wraps and unwraps"),
            _ => {}
        }
        if let Err(problem) = self.postgres(config, master.ok().flatten().as_deref()).await {
            self.problem("postgres", &problem, "start it, or mend its URL and [keys]");
        }
        if let Some(settings) = &config.redis {
            match async { Redis::new(settings).map_err(|it| it.brief())?.ping().await }.await {
                Ok(()) => self.ok("redis", "it answers"),
                Err(cause) => self.add(Status::Fail, "redis", cause, "start it, or mend its URL"),
            }
        }
        for place in config.objects.trace.iter().chain(&config.objects.blobs) {
            if place.is_missing() {
                let fix = "mount it; for a bucket, write s3://BUCKET/PREFIX";
                self.add(
                    Status::Warn,
                    "objects",
                    format!("the folder {place} is not there, so a start will make it"),
                    fix,
                );
                continue;
            }
            match async {
                Objects::new(place, &config.objects).map_err(|it| it.brief())?.probe().await
            }
            .await
            {
                Ok(()) => self.ok("objects", format!("{place} can be read")),
                Err(cause) => self.add(
                    Status::Fail,
                    "objects",
                    format!("{place}: {cause}"),
                    "make the bucket, or mend `endpoint` or the credentials",
                ),
            }
        }
        if config.postgres.is_some() && config.objects.trace.is_none() {
            self.add(
                Status::Warn,
                "objects",
                "the trace is not shipped, so no hub can follow an incident through this gateway",
                "set `object_store.trace`",
            );
        }
        if let Some(source) = &config.bundle {
            let bundle =
                fetch_bundle(config, source).await.and_then(|text| Signed::open(&text, source));
            let first = |all: Vec<Problem>| {
                all.iter().find(|it| !it.is_warning()).map(Problem::brief).unwrap_or_default()
            };
            match bundle
                .and_then(|it| Ok((it.serial, PolicySet::of(config, it.written).map_err(first)?)))
            {
                Ok((serial, set)) => self.ok(
                    "bundle",
                    format!("serial {serial} is signed, and has the version {}; a gateway takes it unless it has had a later serial", set.version()),
                ),
                Err(cause) => self.add(
                    Status::Fail,
                    "bundle",
                    cause,
                    "publish one with `aegis policy bundle`, or mend [bundle]",
                ),
            }
        }
    }

    async fn postgres(
        &mut self,
        config: &Config,
        master: Option<&dyn Wrapper>,
    ) -> Result<(), Problem> {
        let Some(database) = config.postgres.as_ref().map(Database::new).transpose()? else {
            return Ok(());
        };
        let Replication { fsync, synchronous_commit, is_synchronous, standbys, has_pgvector } =
            database.examine().await?;
        self.ok("postgres", "it answers");
        if let Some((founding, master)) = database.founding().await?.zip(master) {
            founding.keys.rewrapped(master, master)?;
            self.ok("postgres", "its keys open with this master");
        }
        if !fsync {
            self.add(
                Status::Fail,
                "postgres",
                "`fsync` is off, so a power cut loses acknowledged writes",
                "turn it on",
            );
        }
        if !has_pgvector && config.has_vectors() {
            self.add(
                Status::Fail,
                "postgres",
                "the vector tier needs pgvector, which the server lacks",
                "install it",
            );
        }
        const FIX: &str = "set `synchronous_standby_names`, and `synchronous_commit = on`; a managed server may replicate below that";
        match (is_synchronous && synchronous_commit != "local", standbys) {
            (true, 0) => self.add(Status::Fail, "postgres", "a commit waits for a standby, and none is connected", "start one"),
            (true, _) => self.ok("postgres", "a commit waits for a standby"),
            (false, 0) => self.add(Status::Warn, "postgres", "no standby has each commit, so losing the server loses budgets, used approvals and writes", FIX),
            (false, _) => self.add(Status::Warn, "postgres", "its standbys are not synchronous, so after a failover an approval or a budget can be used twice", FIX),
        }
        Ok(())
    }
}
