//! A data folder with all that is kept in it opened. A gateway serves from it, and so does a
//! command that finds none running.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use super::admin::Visits;
use super::housekeeping::{Horizon, Space};
use crate::approval::Approvals;
use crate::clock::Time;
use crate::config::Config;
use crate::dlp::Scanner;
use crate::evidence::Evidence;
use crate::fleet::{Ground, Hub, Shipper};
use crate::gateway::{Gateway, Held, Peers, Refusals, Shares};
use crate::handles::Vault;
use crate::identity::Identity;
use crate::incident::Scene;
use crate::keys::DataFolder;
use crate::limits::{Limits, Rebuild, Replies};
use crate::memory::{Memory, Places};
use crate::policy::PolicySet;
use crate::rollout::Tallies;
use crate::services::{Objects, Postgres, Redis};
use crate::session::{Containments, Sessions, Suspensions};
use crate::source::Problem;
use crate::state::{Embedded, Ledger, Store};
use crate::stores::Register;
use crate::telemetry::{Telemetry, Timed};
use crate::trace::{Checked, Trace};

const DAY: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Node {
    pub config: Arc<Config>,
    pub data: DataFolder,
    pub identity: Arc<Identity>,
    pub gateway: Arc<Gateway>,
    pub store: Arc<dyn Store>,
    pub scene: Arc<Scene>,
    pub storage: Storage,
    pub shipper: Option<Shipper>,
    pub redis: Option<Arc<Redis>>,
    pub blobs: Option<Arc<Objects>>,
    pub tally: Arc<Tallies>,
    pub visits: Visits,
    /// Set once the older part of the trace has been checked.
    pub verified: OnceLock<Result<(), String>>,
    pub space: Space,
    /// Keeps the gateway's time, and gives the one that deleting by age goes by.
    pub horizon: Horizon,
}

pub(super) enum Storage {
    Embedded(Arc<Embedded>),
    Postgres(Arc<Postgres>),
}

impl Node {
    /// For a command. No call is decided, and a broken policy must not stand between an operator
    /// and the kill switch.
    pub async fn open_unattended(config: &Config, data: DataFolder) -> Result<Self, Problem> {
        let bare = || PolicySet::compile(&config.pinned().unwrap_or_else(|_| config.clone()), &[]);
        let policies = PolicySet::load(config).or_else(|_| bare());
        let policies = policies.map_err(|problems| {
            Problem::error(problems.iter().map(Problem::brief).collect::<String>())
        })?;
        let config = Arc::new(config.clone());
        let identity = Identity::new(config.clone(), data.layout.admin_token())?;
        Self::open(
            config,
            Ground { data, database: None },
            identity,
            policies,
            Telemetry::without_spans(),
        )
        .await
    }

    pub async fn open(
        config: Arc<Config>,
        Ground { data, database }: Ground,
        identity: Identity,
        policies: PolicySet,
        telemetry: Telemetry,
    ) -> Result<Self, Problem> {
        let unreadable = |error| Problem::error(format!("cannot read the stored state: {error}"));
        let space = Space::open(&data.layout, config.trace);
        let (scanner, keys, checked) =
            (Scanner::new(&config.dlp)?, data.keys.clone(), Checked::read(&data)?);
        let horizon = Horizon::open(data.layout.clock(), checked.last_time);
        let (storage, torn) = match database {
            Some(database) => (Storage::Postgres(Postgres::new(database, keys.clone()).into()), 0),
            None => {
                let (embedded, torn) =
                    Embedded::open(&data, config.trace, checked.last_write, checked.size())?;
                (Storage::Embedded(embedded.into()), torn)
            }
        };
        let store: Arc<dyn Store> = Arc::new(match &storage {
            Storage::Embedded(store) => Timed::new(store.clone(), &telemetry.metrics),
            Storage::Postgres(store) => Timed::new(store.clone(), &telemetry.metrics),
        });
        let redis = config.redis.as_ref().map(Redis::new).transpose()?.map(Arc::new);
        let blobs = config
            .objects
            .blobs
            .as_ref()
            .map(|it| Objects::new(it, &config.objects))
            .transpose()?
            .map(Arc::new);
        let limits = Arc::new(Limits::new(config.clone(), keys.clone(), store.clone()));
        let approvals = Approvals::open(store.clone(), limits.clone()).await.map_err(unreadable)?;
        if store.shared().is_none() {
            limits.restore(&rebuild(&config, &data, &approvals, &horizon))?;
        }
        identity.issued.load(&*store).await.map_err(unreadable)?;
        let ledger = Arc::new(Ledger::open(
            data.layout.erasures(),
            config.incidents.ledger_file.as_deref(),
            keys.clone(),
        )?);
        let gateway = Gateway {
            config: config.clone(),
            policies: ArcSwap::from_pointee(policies),
            candidate: Default::default(),
            scanner,
            vault: Vault::new(store.clone(), keys.clone(), config.handles),
            memory: Memory::new(
                config.clone(),
                keys.clone(),
                store.clone(),
                Places { blobs: data.layout.blobs(), objects: blobs.clone(), redis: redis.clone() },
                ledger.clone(),
                telemetry.metrics.clone(),
            ),
            register: Register::new(store.clone(), keys.clone()),
            sessions: Sessions::open(store.clone(), config.sessions.retention)
                .await
                .map_err(unreadable)?,
            suspensions: Suspensions::open(store.clone()).await.map_err(unreadable)?,
            containments: Containments::open(store.clone()).await.map_err(unreadable)?,
            evidence: Evidence::new(
                store.clone(),
                config.incidents.clone(),
                telemetry.metrics.clone(),
            )
            .into(),
            approvals,
            held: Held::new(&config),
            shares: Shares::new(&config),
            limits,
            replies: Replies(store.clone()),
            refusals: Refusals::default(),
            peers: Peers::new(store.clone(), identity.issued.clone()),
            keys,
            trace: Trace::open(checked, config.trace)?,
            telemetry,
            draining: CancellationToken::new(),
        };
        if torn > 0 {
            gateway.trace.torn_tail_cut("journal", torn);
        }
        data.finish_setup()?;
        // The first start has just made the admin token.
        identity.reread();
        let (identity, gateway) = (Arc::new(identity), Arc::new(gateway));
        let shipper = Shipper::new(&config.objects, data.layout.trace(), &gateway.trace)?;
        let hub = match (&storage, config.objects.trace.as_ref().filter(|_| config.is_hub)) {
            (Storage::Postgres(postgres), Some(place)) => {
                let (objects, verifier) =
                    (Objects::new(place, &config.objects)?, gateway.trace.verifier().clone());
                Some(Hub::new(postgres.clone(), objects, data.layout.mirrors(), verifier).into())
            }
            _ => None,
        };
        let scene = Arc::new(Scene::new(
            gateway.clone(),
            store.clone(),
            identity.clone(),
            ledger,
            data.layout.clone(),
            hub,
        ));
        let (tally, (visits, verified)) = (Tallies::new(scene.clone()).into(), Default::default());
        Ok(Self {
            config,
            data,
            identity,
            gateway,
            store,
            scene,
            storage,
            shipper,
            redis,
            blobs,
            tally,
            visits,
            verified,
            space,
            horizon,
        })
    }

    pub fn save_counters(&self, file: PathBuf) -> Result<(), Problem> {
        match self.storage {
            Storage::Embedded(_) => {
                rebuild(&self.config, &self.data, &self.gateway.approvals, &self.horizon).save(file)
            }
            Storage::Postgres(_) => Ok(()),
        }
    }

    pub fn embedded(&self) -> Option<&Embedded> {
        if let Storage::Embedded(store) = &self.storage { Some(store) } else { None }
    }

    pub fn forget_expired(&self, now: Time) {
        self.gateway.approvals.forget_expired(now);
        self.gateway.limits.forget_expired(now);
        self.gateway.memory.forget_expired(now);
        self.identity.issued.forget_expired(now);
    }

    /// Writes what is waiting, and stops the writers.
    pub fn close(&self) {
        self.embedded().inspect(|it| it.close());
        self.gateway.summarise_refusals(true);
        self.gateway.trace.close();
        if let Some(spans) = &self.gateway.telemetry.spans {
            spans.close();
        }
    }
}

fn rebuild<'a>(
    config: &'a Config,
    data: &'a DataFolder,
    approvals: &Approvals,
    horizon: &Horizon,
) -> Rebuild<'a> {
    Rebuild {
        config,
        data,
        now: horizon.now(),
        // Approvals that seem to have expired may count again once the clock is set right.
        oldest_approval: match horizon.is_doubted() {
            true => Some(horizon.now().before(2 * config.approvals.expire + DAY)),
            false => approvals.list().first().map(|approval| approval.created),
        },
    }
}
