//! `POST /v1/reveal`: gives a text or JSON back with its handles opened, as far as rules permit.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, Method, Response};
use tokio_util::sync::CancellationToken;

use super::media::{self, Media};
use super::{Front, Inbound, native};
use crate::call::{Action, Call, Code, Item, Mode, Part, Refusal, Resource, Subject, Tool};
use crate::gateway::{Exchange, Handled, Sent, Target};
use crate::json::{self, Rules};
use crate::trace::Receipt;
use crate::upstream::{Body, full};

pub(super) async fn serve(front: &Front, mut inbound: Inbound) -> Handled<Response<Body>> {
    if inbound.head.method != Method::POST {
        let refusal = Refusal::new(Code::MethodNotAllowed, "this route takes POST");
        return native::refuse(front, inbound, refusal, "POST").await;
    }
    let (item, flaw) = match read(front, &mut inbound).await {
        Ok(part) => (Item::of(part), None),
        Err(flaw) => (Item::default(), Some(flaw)),
    };
    let subject = Subject {
        // Even shadow mode has nowhere to pass a bad request.
        mode: if flaw.is_some() { Mode::Enforce } else { front.mode(&inbound, None) },
        caller: inbound.caller.clone(),
        action: Action::Reveal,
        resource: Resource::Upstream(Resource::APPLICATION.into()),
        tool: Tool::named(Action::Reveal.name().into()),
    };
    let answer = Answer { item: item.clone(), head: &inbound.head, hung_up: &inbound.hung_up };
    front.gateway.handle(inbound.arrival, Call { subject, items: vec![item], flaw }, answer).await
}

async fn read(front: &Front, inbound: &mut Inbound) -> Result<Part, Refusal> {
    let (headers, limits) = (&inbound.head.headers, &front.config.http);
    if inbound.head.uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(Refusal::new(Code::Malformed, "this route takes no query"));
    }
    let body = inbound.body.read_request(headers, limits).await?;
    let not_text = || Refusal::new(Code::Malformed, "the body must be JSON or UTF-8 text");
    let opens = json::opens_container(media::as_text(&body).ok_or_else(not_text)?);
    let as_json = || Part::json(body.clone(), Rules::strict(limits.max_json_depth));
    match Media::of(headers) {
        Media::Json => as_json(),
        Media::Text => Ok(Part::text(body)),
        _ => {
            Ok(opens.then(as_json).and_then(Result::ok).unwrap_or_else(|| Part::text(body.clone())))
        }
    }
}

/// The request's own content.
struct Answer<'a> {
    item: Item,
    head: &'a Parts,
    hung_up: &'a CancellationToken,
}

impl Target for Answer<'_> {
    type Answer = Response<Body>;
    type Reply = Response<Body>;

    fn sent(&self) -> Sent<'_> {
        Sent::new(self.head, None, self.hung_up)
    }

    async fn forward(
        self: Box<Self>,
        opened: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        if receipt.is_waiver() {
            let reason = "the trace cannot be written, and no value is revealed without a record";
            return Err(Refusal::new(Code::TraceUnavailable, reason));
        }
        exchange.answered(200);
        let item = opened.and_then(|mut items| items.pop()).unwrap_or(self.item);
        let is_json = item.arguments().next().is_some();
        let body = item.parts.first().map_or_else(Bytes::new, |part| part.raw().clone());
        let mut response = Response::new(full(body));
        let (headers, counts) = (response.headers_mut(), exchange.request().handles);
        let label = if is_json { "application/json" } else { "text/plain; charset=utf-8" };
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(label));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        headers.insert("aegis-handles-opened", counts.opened.into());
        headers.insert("aegis-handles-closed", counts.closed.into());
        Ok(response)
    }

    fn deliver(answer: Response<Body>, exchange: Exchange) -> Response<Body> {
        exchange.complete();
        answer
    }
}
