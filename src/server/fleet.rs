//! The background work of a gateway that ships its trace or is one of a fleet: keeping up with the
//! others, saying how it is, and sealing its log when it stops.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Server;
use super::node::{Node, Storage};
use crate::clock::Time;
use crate::fleet::{About, State};
use crate::services::Health;
use crate::source::Problem;
use crate::sync::lock;
use crate::trace::{Event, LOG};

/// Half of what a suspension may take, so that calls seldom have to look themselves.
const LOOK_EVERY: Duration = Duration::from_millis(500);
const AGREEMENT: Duration = Duration::from_secs(5);
/// Of a stop.
const LAST_SHIPMENT: Duration = Duration::from_secs(10);

pub(super) struct Membership {
    node: Arc<Node>,
    started: Time,
    /// See [`About::shipped_as_of`] and [`About::skew`].
    known: Mutex<(Time, i64)>,
}

impl Membership {
    /// A fleet's log is registered before it has a call.
    pub async fn start(node: &Arc<Node>) -> Result<Arc<Self>, Problem> {
        let own =
            Arc::new(Self { node: node.clone(), started: Time::now(), known: Mutex::default() });
        let (is_fleet, ships) = (node.gateway.peers.exist(), node.shipper.is_some());
        if is_fleet {
            node.gateway.catch_up().await.map_err(|error| {
                Problem::error(format!("cannot read the fleet's state: {error}"))
            })?;
            own.report(false).await?;
            own.every(
                LOOK_EVERY,
                |own| async move { drop(own.node.gateway.look_for_changes().await) },
            );
            // It goes on while a shipment hangs, so that the hub knows what is not shipped.
            own.every(node.config.objects.ship_every, |own| async move {
                drop(own.report(false).await)
            });
        }
        if ships {
            let shipping = own.clone();
            tokio::spawn(async move { shipping.keep_shipping().await });
            own.every(LOOK_EVERY / 2, |own| async move { own.watch_lag() });
        }
        if let Some(redis) = node.redis.clone() {
            own.every(LOOK_EVERY * 4, move |_| {
                let redis = redis.clone();
                async move { drop(redis.ping().await) }
            });
        }
        if node.scene.hub.is_some() {
            own.oversee().await;
            own.every(node.config.objects.ship_every, |own| async move { own.oversee().await });
        }
        Ok(own)
    }

    fn every<F: Future<Output = ()> + Send>(
        self: &Arc<Self>,
        pause: Duration,
        work: impl Fn(Arc<Self>) -> F + Send + 'static,
    ) {
        let own = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(pause).await;
                work(own.clone()).await;
            }
        });
    }

    async fn keep_shipping(&self) {
        let (gateway, every) = (&self.node.gateway, self.node.config.objects.ship_every);
        loop {
            let is_awaited =
                tokio::time::timeout(every, gateway.peers.is_awaited.notified()).await.is_ok();
            if self.ship().await && is_awaited {
                let _ = self.report(false).await;
            }
        }
    }

    /// Gives whether all has arrived.
    async fn ship(&self) -> bool {
        let (Node { shipper, storage, gateway, .. }, mut began) = (&*self.node, Time::default());
        if let Storage::Postgres(postgres) = storage {
            let before = Time::now();
            if let Ok(now) = postgres.database.now().await {
                began = now;
                // Two clocks that agree are right, as after a pause of this machine.
                let wall = Time::by_the_wall();
                if self.node.horizon.is_doubted()
                    && wall.since(now).max(now.since(wall)) < AGREEMENT
                {
                    self.node.horizon.trust();
                }
                lock(&self.known).1 = before.micros().midpoint(Time::now().micros()) - now.micros();
            }
        }
        let Some(shipper) = shipper else { return false };
        // An outcome reaches the disk just after its call's reply has left.
        tokio::time::sleep(Duration::from_millis(25)).await;
        let has_arrived = shipper.ship(&gateway.trace).await;
        if has_arrived {
            let (as_of, _) = &mut *lock(&self.known);
            *as_of = began.max(*as_of);
        }
        has_arrived
    }

    fn watch_lag(&self) {
        let (trace, metrics) =
            (&self.node.gateway.trace, &self.node.gateway.telemetry.metrics.fleet);
        if let Some(shipper) = &self.node.shipper {
            shipper.watch(trace);
            metrics.ship_lag.set(shipper.lag(trace).as_secs_f64());
            metrics.unshipped.set(trace.size().saturating_sub(shipper.shipped()).cast_signed());
        }
    }

    async fn oversee(&self) {
        let (gateway, Some(hub)) = (&self.node.gateway, &self.node.scene.hub) else { return };
        // Whoever asks the hub is told of a database that is down.
        let _ = tokio::join!(hub.round(&gateway.trace), gateway.limits.reload_counters());
        let (members, metrics) = (hub.members(), &gateway.telemetry.metrics.fleet);
        for (name, state) in
            [("running", State::Running), ("sealed", State::Sealed), ("lost", State::Lost)]
        {
            metrics
                .logs
                .get_or_create(&[("state", name)])
                .set(members.iter().filter(|it| it.state == state).count() as i64);
        }
        for fault in ["fork", "cut", "damaged"] {
            metrics
                .faults
                .get_or_create(&[("fault", fault)])
                .set(members.iter().filter(|it| it.fault == Some(fault)).count() as i64);
        }
    }

    async fn report(&self, is_sealed: bool) -> Result<(), Problem> {
        let (Node { config, gateway, shipper, storage, .. }, (shipped_as_of, skew)) =
            (&*self.node, *lock(&self.known));
        let Storage::Postgres(postgres) = storage else { return Ok(()) };
        let about = About {
            name: rustix::system::uname().nodename().to_string_lossy().into(),
            is_hub: config.is_hub,
            version: env!("CARGO_PKG_VERSION").into(),
            mode: config.mode,
            policy_version: gateway.policies.load().version().clone(),
            started: self.started,
            problems: if is_sealed { Vec::new() } else { self.node.problems() },
            shipped: shipper.as_ref().map(|it| it.shipped()),
            records: gateway.trace.size(),
            shipped_as_of,
            is_sealed,
            every: config.objects.ship_every,
            skew,
        };
        postgres.report(gateway.trace.base() / LOG, &about).await
    }

    /// Closes the node, and ships the rest. The runtime has ended, so no call can add a record.
    pub fn close(&self) {
        let is_alone = self.node.shipper.is_none() && !self.node.gateway.peers.exist();
        if !is_alone {
            self.node.gateway.summarise_refusals(true);
            self.node.gateway.trace.record_gap(true);
            self.node.gateway.trace.event(Event::Sealed);
        }
        self.node.close();
        let Some(runtime) = (!is_alone).then(Server::runtime).and_then(Result::ok) else { return };
        runtime.block_on(async {
            let has_arrived = tokio::time::timeout(LAST_SHIPMENT, self.ship()).await == Ok(true);
            if !has_arrived && self.node.shipper.is_some() {
                tracing::error!("the end of the trace is not shipped; keep the data folder, and start the gateway on it again");
            }
            if let Err(problem) = self.report(true).await {
                tracing::error!(problem = problem.brief(), "cannot seal the log, so the hub will take it for lost");
            }
        });
        runtime.shutdown_background();
    }
}

impl Node {
    /// Each server that this gateway uses, by the name of its part of the config.
    pub fn services(&self) -> Vec<(&'static str, &Health)> {
        let postgres = if let Storage::Postgres(it) = &self.storage {
            Some(&it.database.health)
        } else {
            None
        };
        let all = [
            ("postgres", postgres),
            ("redis", self.redis.as_ref().map(|it| &it.health)),
            ("object_store.trace", self.shipper.as_ref().map(|it| &it.objects.health)),
            ("object_store.blobs", self.blobs.as_ref().map(|it| &it.health)),
        ];
        all.into_iter().filter_map(|(name, health)| Some((name, health?))).collect()
    }

    fn problems(&self) -> Vec<String> {
        let (trace, metrics) = (&self.gateway.trace, &self.gateway.telemetry.metrics);
        let own = [
            (!trace.is_writable(), "its trace cannot be written"),
            (trace.holds_back(), "it refuses calls until its trace is shipped"),
            (metrics.trace_damaged.get() > 0, "its own copy of the trace is damaged"),
            (
                metrics.policy_stale.get() > 0,
                "its newest policies were refused, or cannot be fetched",
            ),
        ];
        let down = self
            .services()
            .into_iter()
            .filter(|(_, it)| it.is_down())
            .map(|(name, _)| format!("it cannot reach {name}"));
        own.into_iter()
            .filter(|(is_so, _)| *is_so)
            .map(|(_, text)| text.into())
            .chain(down)
            .collect()
    }
}
