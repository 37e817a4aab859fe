//! The gateway's own requests to a store, each under the record that needs it.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_TYPE};
use http::{HeaderValue, Request, Response};
use serde_json::Value as Json;

use crate::call::{Code, Executed, Part, Refusal};
use crate::json::Rules;
use crate::protocol::body::{Budget, Inflow};
use crate::protocol::mcp::Conversation;
use crate::stores::{Adapter, Collection, Errand, PAGE, Row, Wanted};
use crate::trace::Receipt;
use crate::upstream::{Body, Upstream, full};

/// Of one reply. The MCP memory server has only all of its graph to give.
pub(in crate::protocol) const MAX_REPLY: usize = 64 << 20;
/// Of the values in a store, which others may have written.
pub(super) const MAX_DEPTH: usize = 120;

pub enum Line<'a> {
    Http(&'a Upstream),
    Mcp(Conversation<'a>),
}

pub enum Setback {
    Refused(Refusal),
    /// The store has refused the read, as it would the call.
    Store(Box<Response<Bytes>>),
}

impl From<Refusal> for Setback {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<crate::state::Error> for Setback {
    fn from(error: crate::state::Error) -> Self {
        Refusal::from(error).executed(Executed::No).into()
    }
}

impl From<Setback> for Refusal {
    fn from(setback: Setback) -> Self {
        match setback {
            Setback::Refused(refusal) => refusal,
            Setback::Store(reply) => failed(&format!("it answered {}", reply.status().as_u16())),
        }
    }
}

pub(super) fn failed(cause: &str) -> Refusal {
    Refusal::new(Code::UpstreamFailed, format!("the gateway cannot use the store: {cause}"))
}

/// `None` if it breaks off, stalls or is too large.
pub async fn whole(response: Response<Body>, timeout: Duration) -> Option<Response<Bytes>> {
    let (head, body) = response.into_parts();
    let body =
        Inflow::reply(body, &Budget::new(MAX_REPLY)).read_whole(None, MAX_REPLY, timeout).await;
    Some(Response::from_parts(head, body.ok()?))
}

/// Is given each page of items.
pub(super) type Visit<'v> = &'v mut (dyn FnMut(&[Row<'_>]) -> Result<(), Refusal> + Send);

impl Line<'_> {
    pub(super) async fn ask(&self, errand: &Errand, receipt: &Receipt) -> Result<Bytes, Setback> {
        let upstream = match self {
            Self::Mcp(conversation) => {
                let answer = conversation.call(&errand.path, &errand.body, receipt).await;
                return Ok(answer.map_err(|it| it.executed(Executed::No))?);
            }
            Self::Http(upstream) => upstream,
        };
        let mut request = Request::new(full(errand.body.clone()));
        *request.method_mut() = errand.method.clone();
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let sent = upstream.send(request, &errand.path, errand.query.as_deref(), receipt).await;
        let reply =
            whole(sent.map_err(|refusal| refusal.executed(Executed::No))?, upstream.timeout).await;
        let reply = reply.ok_or_else(|| failed("its reply broke off or is over 64 MiB"))?;
        match reply.status().as_u16() {
            200..300 => Ok(reply.into_body()),
            400..500 => Err(Setback::Store(reply.into())),
            status => Err(failed(&format!("it answered {status}")).into()),
        }
    }

    /// Reads one page, and gives where the next starts. A collection that is not there has no items.
    pub(super) async fn page(
        &self,
        (adapter, collection): (&dyn Adapter, &Collection),
        wanted: Wanted<'_>,
        vectors: bool,
        receipt: &Receipt,
        visit: Visit<'_>,
    ) -> Result<Option<Json>, Setback> {
        let mut next = None;
        for errand in adapter.fetch(collection, wanted, vectors) {
            let reply = match self.ask(&errand, receipt).await {
                Err(Setback::Store(reply)) if reply.status() == 404 => continue,
                reply => Part::json(reply?, Rules::strict(MAX_DEPTH)).ok(),
            };
            let root = reply.as_ref().and_then(Part::arguments).map(|it| it.root);
            let read = root.and_then(|root| Some((root, adapter.rows(errand.form, root)?)));
            let (root, rows) =
                read.ok_or_else(|| failed("its reply is not of the form that it should have"))?;
            visit(&rows)?;
            if let Wanted::Matching(_, start) = wanted {
                next = adapter.next(root, rows.len(), start);
            }
        }
        Ok(next)
    }

    pub(super) async fn keys(
        &self,
        store: (&dyn Adapter, &Collection),
        keys: &[&str],
        vectors: bool,
        receipt: &Receipt,
        visit: Visit<'_>,
    ) -> Result<(), Setback> {
        for keys in keys.chunks(if store.0.is_serial() { usize::MAX } else { PAGE }) {
            self.page(store, Wanted::Keys(keys), vectors, receipt, visit).await?;
        }
        Ok(())
    }
}
