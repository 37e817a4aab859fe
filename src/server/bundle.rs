//! Following a signed bundle in place of the policy folder.
//!
//! `bundle/NAME` holds the last good one. A fleet shares that, so a new pod starts while the source is
//! down, and cannot be given a bundle that the fleet has left behind.

use std::sync::Arc;
use std::time::Duration;

use http::header::AUTHORIZATION;

use super::{Node, reload};
use crate::clock::Time;
use crate::config::{BundleSource, Config, Feed};
use crate::policy::{PolicySet, Signed};
use crate::services::Objects;
use crate::source::{Problem, decode};
use crate::state::{Change, Error};
use crate::sync::blocking;
use crate::trace::Event;
use crate::upstream::{self, full, tls::Roots};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BYTES: usize = 32 << 20;

pub(super) struct Follower {
    source: BundleSource,
    /// The one in force, and its text.
    current: Option<(u64, String)>,
    /// Why the source's was last not taken. It is said once.
    complaint: Option<String>,
    /// The last text that was refused, which need not be compiled again.
    refused: Option<String>,
}

impl Follower {
    pub async fn start(node: &Node) -> Result<Option<Self>, Problem> {
        let Some(source) = node.config.bundle.clone() else { return Ok(None) };
        let mut own = Self { source, current: None, complaint: None, refused: None };
        own.look(node).await;
        match (&own.current, &own.complaint) {
            (None, why) => Err(Problem::error(format!(
                "there is no good bundle to start with: {}",
                why.as_deref().unwrap_or_default()
            ))),
            _ => Ok(Some(own)),
        }
    }

    pub async fn follow(mut self, node: Arc<Node>) {
        loop {
            // A fleet must not ask all at once.
            tokio::time::sleep(self.source.every.mul_f64(rand::random_range(0.8..1.0))).await;
            self.look(&node).await;
        }
    }

    async fn look(&mut self, node: &Node) {
        while self.look_once(node).await == Err(Error::Conflict) {}
    }

    /// It fails if another gateway has kept a bundle meanwhile.
    async fn look_once(&mut self, node: &Node) -> Result<(), Error> {
        let mut is_overtaken = false;
        let key = format!("bundle/{}", self.source.name);
        let kept = node
            .store
            .get_many(vec![key.clone()], Time::now())
            .await
            .map(|mut it| it.pop().flatten());
        let mut least = self.current.as_ref().map(|(serial, _)| *serial);
        let text = kept.iter().flatten().find_map(|entry| entry.parse::<String>().ok());
        if let Some((bundle, text)) = text
            .filter(|it| !self.is_current(it))
            .and_then(|it| Some((Signed::open(&it, &self.source).ok()?, it)))
        {
            let is_newer = Some(bundle.serial) > least;
            least = least.max(Some(bundle.serial));
            if is_newer
                && let Ok(policies) = blocking(|| PolicySet::of(&node.config, bundle.written)).await
            {
                reload::apply(node, Ok(policies)).await;
                node.gateway.trace.event(self.taken(bundle.serial));
                self.current = Some((bundle.serial, text));
            }
        }
        let taken = async {
            let text = fetch(&node.config, &self.source)
                .await
                .map_err(|it| (None, format!("it cannot be fetched: {it}")))?;
            if self.is_current(&text) {
                return Ok(None);
            } else if self.refused.as_ref() == Some(&text) {
                return Err((None, self.complaint.clone().unwrap_or_default()));
            }
            let (serial, policies) =
                self.check(node, &text, least).await.map_err(|why| (Some(text.clone()), why))?;
            let event = self.taken(serial);
            let stored = async {
                let receipt =
                    node.gateway.trace.commit_event(event).await.or(Err(Error::Unavailable))?;
                let change = Change::put(key, &text, None)?.when(kept?.map(|it| it.revision));
                node.store.write(change, &receipt).await
            };
            let stored = stored.await;
            is_overtaken = stored == Err(Error::Conflict);
            stored.map_err(|error| (None, format!("it cannot be kept: {error}")))?;
            Ok(Some((serial, text, policies)))
        };
        match taken.await {
            Err(_) if is_overtaken => return Err(Error::Conflict),
            Ok(new) => {
                if let Some((serial, text, policies)) = new {
                    reload::apply(node, Ok(policies)).await;
                    self.current = Some((serial, text));
                }
                (self.complaint, self.refused) = (None, None);
            }
            Err((text, why)) => {
                if self.complaint.as_ref() != Some(&why) || text.is_some() {
                    tracing::error!(
                        why,
                        "the bundle is not taken; the last good one stays in force"
                    );
                    self.refused = text;
                    if self.refused.is_some() {
                        node.gateway.telemetry.metrics.reloaded(false);
                        let refused = why.split(": ").next().map(str::to_owned);
                        node.gateway.trace.event(Event::Bundle {
                            name: self.source.name.clone(),
                            serial: None,
                            refused,
                        });
                    }
                }
                self.complaint = Some(why);
            }
        }
        node.gateway.telemetry.metrics.policy_stale.set(self.complaint.is_some().into());
        Ok(())
    }

    fn taken(&self, serial: u64) -> Event {
        Event::Bundle { name: self.source.name.clone(), serial: Some(serial), refused: None }
    }

    fn is_current(&self, text: &str) -> bool {
        self.current.as_ref().is_some_and(|(_, own)| own == text)
    }

    /// What follows a colon in the error may quote a policy.
    async fn check(
        &self,
        node: &Node,
        text: &str,
        least: Option<u64>,
    ) -> Result<(u64, PolicySet), String> {
        let Signed { serial, written, .. } = Signed::open(text, &self.source)?;
        let policies = blocking(|| PolicySet::of(&node.config, written)).await.map_err(|all| {
            let first = all.iter().find(|it| !it.is_warning()).map(Problem::brief);
            format!("its policies do not fit this config: {}", first.unwrap_or_default())
        })?;
        match least.filter(|least| serial <= *least) {
            Some(least) => {
                Err(format!("its serial {serial} is not after {least}, which has been in force"))
            }
            None => Ok((serial, policies)),
        }
    }
}

pub async fn fetch(config: &Config, source: &BundleSource) -> Result<String, String> {
    let bytes = match &source.from {
        Feed::Object(place, _) if place.is_missing() => return Err("it is not there".into()),
        Feed::Object(place, name) => {
            let objects = Objects::new(place, &config.objects).map_err(|it| it.brief())?;
            objects.get(name).await?.ok_or("it is not there")?
        }
        Feed::Web { url, ca_file, token } => {
            let client = upstream::client(Roots::of(url, ca_file.as_deref()), TIMEOUT)
                .map_err(|it| it.brief())?;
            let token = token.as_ref().map(|it| it.read()).transpose().map_err(|it| it.brief())?;
            let request = token.iter().fold(http::Request::get(url.as_str()), |it, token| {
                it.header(AUTHORIZATION, format!("Bearer {token}"))
            });
            let reply = upstream::fetch(
                &client,
                request.body(full("")).map_err(|it| it.to_string())?,
                TIMEOUT,
                MAX_BYTES,
            )
            .await?;
            if !reply.status().is_success() {
                return Err(format!("the server answered {}", reply.status().as_u16()));
            }
            reply.into_body()
        }
    };
    decode(&bytes)
        .map(|text| text.replace("\r\n", "\n").trim().to_owned())
        .map_err(|it| it.to_string())
}
