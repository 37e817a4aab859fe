//! The running gateway: its parts are started, serve, and are stopped in order.

mod activity;
mod admin;
mod backup;
mod bundle;
mod detach;
mod fleet;
mod housekeeping;
mod listener;
mod memory;
mod moving;
mod node;
mod notify;
mod reload;
mod upkeep;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use admin::Unattended;
pub use backup::{Restoring, check as check_backup};
pub use bundle::fetch as fetch_bundle;
pub use moving::move_in;

use crate::config::Config;
use crate::identity::{Client, Identity};
use crate::keys::Layout;
use crate::policy::{PolicySet, Stamp};
use crate::protocol::Front;
use crate::source::Problem;
use crate::telemetry::{Exporting, Exports, Telemetry};
use crate::upstream::boxed;
use detach::Detachable;
use listener::{Certificates, Listener};
use node::Node;

pub struct Server {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub runtime: Runtime,
    serving: Arc<Serving>,
    exporting: Option<Exporting>,
    membership: Arc<fleet::Membership>,
}

/// What the listeners and the background work share.
struct Serving {
    node: Arc<Node>,
    /// A hub has none.
    front: Option<Arc<Front>>,
    certificates: Vec<Arc<Certificates>>,
    /// Calls outlive a client that hangs up, so connections alone do not bound them.
    calls: Arc<Semaphore>,
    /// Connections of agents, and calls.
    tasks: TaskTracker,
}

impl Server {
    pub fn runtime() -> Result<Runtime, Problem> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        // A batch of records is cut when the runtime looks up from its tasks. Doing that less often
        // than the usual 61 makes the batches of a busy gateway larger.
        builder.event_interval(512);
        // Policies and JSON are walked by recursion. A stack costs only as much as is used.
        let runtime = builder.enable_all().thread_name("aegis").thread_stack_size(8 << 20).build();
        runtime.map_err(|error| Problem::error(format!("cannot start the runtime: {error}")))
    }

    /// Returns once both listeners accept connections.
    pub fn start(config: Config, runtime: Runtime) -> Result<Self, Vec<Problem>> {
        let stamp = Stamp::take(&config.policies);
        let policies = match config.bundle {
            // Nothing is served before the bundle has taken its place.
            Some(_) => PolicySet::compile(&config, &[])?,
            None => PolicySet::load(&config)?,
        };
        Self::start_with(Arc::new(config), policies, stamp, runtime)
            .map_err(|problem| vec![problem])
    }

    fn start_with(
        config: Arc<Config>,
        policies: PolicySet,
        stamp: Stamp,
        runtime: Runtime,
    ) -> Result<Self, Problem> {
        let inside = runtime.enter();
        let identity =
            Identity::new(config.clone(), Layout(config.data_dir.clone()).admin_token())?;
        identity.reread().into_iter().next().map_or(Ok(()), Err)?;
        let channels = notify::channels(&config)?;
        let ground = runtime.block_on(crate::fleet::open(&config))?;
        let agents = (!config.is_hub)
            .then(|| Listener::bind(config.listen, config.tls.as_ref(), config.http))
            .transpose()?;
        let admin = Listener::bind(config.admin_listen, config.admin_tls.as_ref(), config.http)?;
        let (listen, admin_listen) = (agents.as_ref().unwrap_or(&admin).address, admin.address);
        let telemetry = Telemetry::start(&config.telemetry)?;
        let exports = Exports::new(&config.telemetry)?;
        let mut node =
            runtime.block_on(Node::open(config, ground, identity, policies, telemetry))?;
        let bundles = runtime.block_on(bundle::Follower::start(&node))?;
        let front = agents
            .as_ref()
            .map(|_| Front::new(node.gateway.clone(), node.identity.clone(), node.store.clone()))
            .transpose()?;
        node.data.announce(listen, admin_listen)?;
        let node = Arc::new(node);
        bundles.map(|it| runtime.spawn(it.follow(node.clone())));
        let membership = runtime.block_on(fleet::Membership::start(&node))?;
        let serving = Arc::new(Serving {
            front: front.map(Arc::new),
            certificates: agents
                .iter()
                .chain([&admin])
                .filter_map(|it| it.certificates.clone())
                .collect(),
            calls: Arc::new(Semaphore::new(node.config.http.max_connections)),
            tasks: TaskTracker::new(),
            node: node.clone(),
        });

        let exporting =
            exports.map(|it| it.start(serving.clone(), node.data.layout.trace())).transpose()?;
        runtime.block_on(housekeeping::start(&node));
        upkeep::start(&serving, stamp, runtime.handle())?;
        memory::start(&node);
        let slack = notify::start(&node, channels);
        let router = admin::router(&serving, slack);
        runtime.spawn(admin.serve(
            TaskTracker::new(),
            CancellationToken::new(),
            move |request, _| admin::serve(router.clone(), request.map(axum::body::Body::new)),
        ));
        if let Some((agents, front)) = agents.zip(serving.front.clone()) {
            let (tasks, draining, own) =
                (serving.tasks.clone(), node.gateway.draining.clone(), serving.clone());
            runtime.spawn(agents.serve(tasks, draining, move |request, client| {
                own.clone().serve(front.clone(), request, client)
            }));
        }
        let policy_version = node.gateway.policies.load().version().to_string();
        let origin = &node.gateway.trace.verifier().origin;
        tracing::info!(%listen, %admin_listen, policy_version, origin, "listening");
        drop(inside);
        Ok(Self { listen, admin_listen, runtime, serving, exporting, membership })
    }

    /// Reads the secrets of the channels that approvers and the SOC are told by.
    pub fn check_channels(config: &Config) -> Result<(), Problem> {
        notify::channels(config).map(drop)
    }

    /// Returns once no agent has had a connection for `period`.
    pub async fn idle_for(&self, period: Duration) {
        let mut since = Instant::now();
        while since.elapsed() < period {
            tokio::time::sleep(period.min(Duration::from_secs(1)) / 10).await;
            since = if self.serving.tasks.is_empty() { since } else { Instant::now() };
        }
    }

    /// Stops accepting and lets calls finish, until the drain timeout or `hurry`. A call that is
    /// cut off gets the outcome `unknown`.
    pub fn stop(self, hurry: impl Future<Output = ()>) {
        let Self { runtime, serving, exporting, membership, .. } = self;
        let Serving { node, front, tasks, .. } = &*serving;
        tracing::info!("draining");
        node.gateway.draining.cancel();
        tasks.close();
        runtime.block_on(async {
            tokio::select! {
                () = tasks.wait() => {}
                () = hurry => {}
                () = tokio::time::sleep(node.config.http.drain_timeout) => tracing::warn!("the drain timed out"),
            }
            let front = futures_util::future::OptionFuture::from(front.as_ref().map(|it| it.close()));
            let closed = async { tokio::join!(memory::stop(node), node.gateway.evidence.flush(), node.gateway.limits.close(), front) };
            let _ = tokio::time::timeout(Duration::from_secs(3), closed).await;
        });
        runtime.shutdown_timeout(Duration::from_secs(1));
        membership.close();
        exporting.into_iter().for_each(Exporting::close);
        tracing::info!("stopped");
    }
}

impl Serving {
    async fn serve(
        self: Arc<Self>,
        front: Arc<Front>,
        request: listener::Request,
        client: Client,
    ) -> listener::Response {
        let place = self.calls.clone().acquire_owned().await;
        let (tasks, hung_up) = (self.tasks.clone(), CancellationToken::new());
        let _on_drop = hung_up.clone().drop_guard();
        let call = Box::pin(async move {
            let _place = place;
            front.serve(request.map(boxed), &client, hung_up).await
        });
        Detachable::new(call, tasks).await
    }
}
