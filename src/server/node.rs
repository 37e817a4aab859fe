//! A data folder with all that is kept in it opened. A gateway serves from it, and so does a
//! command that finds none running.

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio_util::sync::CancellationToken;

use crate::approval::Approvals;
use crate::clock::Time;
use crate::config::Config;
use crate::dlp::Scanner;
use crate::gateway::{Gateway, Held, Refusals};
use crate::handles::Vault;
use crate::identity::Identity;
use crate::keys::DataFolder;
use crate::limits::{Limits, Rebuild, Replies};
use crate::memory::Memory;
use crate::policy::PolicySet;
use crate::session::{Sessions, Suspensions};
use crate::source::Problem;
use crate::state::{Embedded, Store};
use crate::stores::Register;
use crate::telemetry::Telemetry;
use crate::trace::{Checked, Trace};

pub(super) struct Node {
    pub config: Arc<Config>,
    pub data: DataFolder,
    pub identity: Arc<Identity>,
    pub gateway: Arc<Gateway>,
    pub store: Arc<dyn Store>,
    embedded: Arc<Embedded>,
}

impl Node {
    pub async fn open(
        config: Arc<Config>,
        data: DataFolder,
        identity: Identity,
        policies: PolicySet,
        telemetry: Telemetry,
    ) -> Result<Self, Problem> {
        let unreadable = |error| Problem::error(format!("cannot read the journal: {error}"));
        let (scanner, keys, checked) =
            (Scanner::new(&config.dlp)?, data.keys.clone(), Checked::read(&data)?);
        let (embedded, torn) =
            Embedded::open(&data, config.trace, checked.last_write, checked.size())?;
        let embedded = Arc::new(embedded);
        let store: Arc<dyn Store> = embedded.clone();
        let limits = Arc::new(Limits::new(config.clone(), keys.clone()));
        let approvals = Approvals::open(store.clone(), limits.clone()).await.map_err(unreadable)?;
        limits.restore(&rebuild(&config, &data, &approvals))?;
        identity.issued.load(&*store).await.map_err(unreadable)?;
        let gateway = Gateway {
            config: config.clone(),
            policies: ArcSwap::from_pointee(policies),
            scanner,
            vault: Vault::new(store.clone(), keys.clone(), config.handles),
            memory: Memory::new(config.clone(), keys.clone(), store.clone(), data.layout.blobs()),
            register: Register::new(store.clone(), keys.clone()),
            sessions: Sessions::open(store.clone(), config.sessions.retention)
                .await
                .map_err(unreadable)?,
            suspensions: Suspensions::open(store.clone()).await.map_err(unreadable)?,
            approvals,
            held: Held::new(&config),
            limits,
            replies: Replies(store.clone()),
            refusals: Refusals::default(),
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
        Ok(Self {
            config,
            data,
            identity: identity.into(),
            gateway: gateway.into(),
            store,
            embedded,
        })
    }

    pub fn save_ledger(&self) -> Result<(), Problem> {
        rebuild(&self.config, &self.data, &self.gateway.approvals).save()
    }

    pub fn forget_expired(&self, now: Time) {
        self.gateway.approvals.forget_expired(now);
        self.gateway.limits.forget_expired(now);
        self.gateway.memory.forget_expired(now);
        self.identity.issued.forget_expired(now);
    }

    /// Writes what is waiting, and stops the writers.
    pub fn close(&self) {
        self.embedded.close();
        self.gateway.summarise_refusals(true);
        self.gateway.trace.close();
        if let Some(spans) = &self.gateway.telemetry.spans {
            spans.close();
        }
    }
}

fn rebuild<'a>(config: &'a Config, data: &'a DataFolder, approvals: &Approvals) -> Rebuild<'a> {
    Rebuild {
        config,
        data,
        oldest_approval: approvals.list().first().map(|approval| approval.created),
    }
}
