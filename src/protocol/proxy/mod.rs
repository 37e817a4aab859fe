//! `/{upstream}/...` for HTTP upstreams: a request becomes a call, and is then sent on.

mod local;
mod routes;

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Method, Response};
use tokio_util::sync::CancellationToken;

use super::body::Inflow;
use super::path::Path;
use super::relay::{self, Answer, Plain, Terms, headers};
use super::{Front, Inbound, media};
use crate::call::{
    Action, Call, Code, Item, Mode, Name, Part, Place, Refusal, Resource, Subject, Tool,
};
use crate::config;
use crate::gateway::{Exchange, Handled, Sent, Target};
use crate::keys::Keys;
use crate::source::Problem;
use crate::state::Store;
use crate::trace::Receipt;
use crate::upstream::{Body, Upstream};
pub(super) use local::Calls;
use routes::Matched;
pub use routes::Routes;

#[derive(Debug)]
pub(super) struct Proxy {
    /// `None` if its tools run in the agent's own process.
    pub upstream: Option<Upstream>,
    name: Name,
    /// The action of a request that is no declared tool.
    any_action: Name,
    routes: Routes,
    mode: Option<Mode>,
    allow_encoded_slashes: bool,
    terms: Terms,
}

/// A request on its way to the upstream, as it came unless sanitizing changes it.
struct Forwarding<'a> {
    front: &'a Front,
    proxy: &'a Proxy,
    mode: Mode,
    head: Parts,
    path: Path,
    body: Inflow,
    /// `None` on an open upstream.
    matched: Option<Matched<'a>>,
    /// The body as it was judged, after decompression.
    judged_body: Option<Bytes>,
    hung_up: CancellationToken,
    /// Takes the place of the upstream, if there is none.
    runner: Option<local::Runner>,
}

impl Proxy {
    pub fn new(
        name: &Name,
        config: &config::Upstream,
        remote: Option<&config::Remote>,
        store: &Arc<dyn Store>,
        keys: &Arc<Keys>,
    ) -> Result<Self, Problem> {
        Ok(Self {
            upstream: remote
                .map(|it| Upstream::new(name, it, config.timeout, store, keys))
                .transpose()?,
            name: name.clone(),
            any_action: format!("{name}.*").into(),
            routes: Routes::new(config.tools.iter().map(|(name, tool)| (name.clone(), tool))),
            mode: config.mode,
            allow_encoded_slashes: config.allow_encoded_slashes,
            terms: Terms::of(config),
        })
    }

    pub fn serve<'a>(
        &'a self,
        front: &'a Arc<Front>,
        inbound: Inbound,
    ) -> BoxFuture<'a, Handled<Response<Body>>> {
        match self.upstream {
            Some(_) => self.serve_remote(front, inbound),
            None => Box::pin(local::begin(self, front, inbound)),
        }
    }

    pub fn serve_remote<'a>(
        &'a self,
        front: &'a Front,
        inbound: Inbound,
    ) -> BoxFuture<'a, Handled<Response<Body>>> {
        Box::pin(self.pass(front, inbound, None))
    }

    async fn pass(
        &self,
        front: &Front,
        inbound: Inbound,
        runner: Option<local::Runner>,
    ) -> Handled<Response<Body>> {
        let mode = front.mode(&inbound, self.mode);
        let Inbound { arrival, caller, mut head, path, body, hung_up } = inbound;
        headers::drop_named_by_connection(&mut head.headers);
        if let Some(link) = &arrival.link {
            link.pass_on(&mut head.headers);
        }
        let mut request = Forwarding {
            front,
            proxy: self,
            mode,
            head,
            path,
            body,
            matched: None,
            judged_body: None,
            hung_up,
            runner,
        };
        let (item, flaw) = match request.read().await {
            Ok(item) => (item, None),
            Err(flaw) => (request.unread(), Some(flaw)),
        };

        let (action, tool) = match &request.matched {
            Some(Matched { name, tool, .. }) => (tool.action.clone(), Tool::named((*name).clone())),
            None => (self.any_action.clone(), request.undeclared_tool()),
        };
        let subject = Subject {
            caller,
            action: Action::Tool(action),
            resource: Resource::Upstream(self.name.clone()),
            tool,
            // A request that was cut off cannot be passed on, even in shadow mode.
            mode: if request.body.is_broken() { Mode::Enforce } else { mode },
        };
        front.gateway.handle(arrival, Call { subject, items: vec![item], flaw }, request).await
    }
}

impl Forwarding<'_> {
    async fn read(&mut self) -> Result<Item, Refusal> {
        let limits = &self.front.config.http;
        self.path.check(self.proxy.allow_encoded_slashes)?;
        self.matched = self.proxy.routes.find(&self.head.method, &self.path)?;
        headers::refuse_overrides(&self.head.headers)?;
        let mut item = Item::default();
        match &self.matched {
            Some(matched) => item.parts = matched.parameters(&self.path)?,
            None => item.parts.push(Part::path(self.path.normal().into(), None)?),
        }
        if let Some(query) = self.head.uri.query() {
            item.parts.push(Part::form(
                Place::Query,
                query.to_owned().into(),
                limits.max_json_depth,
            )?);
        }
        let tool = self.matched.as_ref().map(|matched| matched.tool);
        let has_fields = tool.is_some_and(|tool| tool.fields_in_body);
        if tool.is_some_and(|tool| tool.opaque) {
            item.unscanned = true;
        } else if !self.body.is_complete() {
            let body = self.body.read_request(&self.head.headers, limits).await?;
            if !body.is_empty() {
                let read = media::read_request(
                    body.clone(),
                    &self.head.headers,
                    has_fields,
                    limits.max_json_depth,
                )?;
                item.unscanned = read.unscanned;
                item.parts.extend(read.parts);
                self.judged_body = Some(body);
            }
        }
        if item.arguments().any(|arguments| arguments.root.get("_method").is_some()) {
            return Err(Refusal::new(
                Code::Ambiguous,
                "`_method` would change the request's method after it is judged",
            ));
        }
        tool.map_or(Ok(()), |tool| tool.refuse_ambiguity(&item))?;
        Ok(item)
    }

    /// As much as has come of a request that could not be read, for its hash.
    fn unread(&self) -> Item {
        let target = self
            .head
            .uri
            .path_and_query()
            .map(|target| target.as_str().to_owned())
            .unwrap_or_default();
        let parts = vec![
            Part::binary(Place::Path, target.into()),
            Part::binary(Place::Body, self.body.read_so_far().clone()),
        ];
        Item { parts, unscanned: true, ..Item::default() }
    }

    /// `POST /path` for rules, and its template for the record.
    fn undeclared_tool(&self) -> Tool {
        const KNOWN: [Method; 7] = [
            Method::GET,
            Method::POST,
            Method::PUT,
            Method::PATCH,
            Method::DELETE,
            Method::HEAD,
            Method::OPTIONS,
        ];
        // Some servers take `post` for `POST`, so rules see it in capitals.
        let method = self.head.method.as_str().to_ascii_uppercase();
        let name = |method: &str, path: String| {
            format!("{method} {}", if path.is_empty() { "/" } else { &path }).into()
        };
        let known = KNOWN.iter().any(|known| *known == *method);
        Tool {
            judged: name(&method, self.path.normal()),
            recorded: name(if known { &method } else { "OTHER" }, self.path.template()),
        }
    }

    fn outgoing_path(&self, changed: Option<&Item>) -> Result<String, Refusal> {
        let parts = changed.iter().flat_map(|item| &item.parts);
        let mut values = parts.filter(|part| part.place == Place::Path).map(text);
        let path = match &self.matched {
            Some(matched) => matched.path(&self.path, values),
            None => values.next().map_or_else(|| self.path.normal(), str::to_owned),
        };
        let unchanged = || match &self.matched {
            Some(matched) => matched.path(&self.path, std::iter::empty()),
            None => self.path.normal(),
        };
        if changed.is_none() || path == unchanged() {
            return Ok(if self.mode == Mode::Shadow { self.path.as_sent() } else { path });
        }
        // An opened value is anyone's text, and must not lead the request to another tool.
        let again = Path::normalise(&path);
        again.check(self.proxy.allow_encoded_slashes)?;
        let tool = self.proxy.routes.find(&self.head.method, &again).ok().flatten();
        let same = tool.map(|tool| tool.name) == self.matched.as_ref().map(|tool| tool.name)
            && again.segments.len() == self.path.segments.len();
        let reason = "with its handles opened, the path would be that of another tool";
        same.then_some(path).ok_or_else(|| Refusal::new(Code::Ambiguous, reason))
    }
}

impl Target for Forwarding<'_> {
    type Answer = Answer<Plain>;
    type Reply = Response<Body>;

    fn sent(&self) -> Sent<'_> {
        let is_read = self.matched.as_ref().is_none_or(|matched| !matched.tool.opaque);
        let body = is_read.then(|| self.judged_body.clone().unwrap_or_default());
        let method = self.matched.is_none().then(|| ("method", self.head.method.as_str().into()));
        Sent { settings: Vec::from_iter(method), ..Sent::new(&self.head, body, &self.hung_up) }
    }

    async fn forward(
        self: Box<Self>,
        items: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Answer<Plain>, Refusal> {
        let item = items.and_then(|mut items| items.pop());
        let changed =
            |place| item.iter().flat_map(|item| &item.parts).find(|part| part.place == place);
        let path = match self.outgoing_path(item.as_ref()) {
            Err(_) if self.mode == Mode::Shadow => self.path.as_sent(),
            path => path?,
        };
        let query = changed(Place::Query).map(text).or(self.head.uri.query());
        let body = changed(Place::Body)
            .map(Part::raw)
            .filter(|body| Some(*body) != self.judged_body.as_ref())
            .cloned();
        drop(self.judged_body);
        let mut request = relay::request(
            self.head.method,
            self.head.headers,
            self.body,
            body,
            self.mode,
            self.front,
        );
        exchange.introduce(request.headers_mut())?;
        let response = match (exchange.first_reply().await?, &self.proxy.upstream, self.runner) {
            (Some(response), ..) => response,
            (_, Some(upstream), _) => upstream.send(request, &path, query, receipt).await?,
            (_, _, runner) => {
                Box::pin(local::run(runner, request, self.proxy.terms.timeout, exchange)).await?
            }
        };
        let terms = Terms {
            opaque: self.matched.is_some_and(|matched| matched.tool.opaque),
            ..self.proxy.terms.clone()
        };
        let sieve = Plain::new(self.front, response.headers());
        relay::inspect(response, terms, sieve, self.front, exchange).await
    }

    fn deliver(answer: Answer<Plain>, exchange: Exchange) -> Response<Body> {
        answer.deliver(exchange)
    }
}

fn text(part: &Part) -> &str {
    std::str::from_utf8(part.raw()).unwrap_or_default()
}
