//! Passes a judged message on to its server.

use std::time::Duration;

use http::header::ORIGIN;
use http::{Method, Response};

use super::message::{self, Message};
use super::request::Passage;
use super::sieve::Returns;
use super::{Link, mirror};
use crate::call::{Code, Executed, Item, Mode, Refusal};
use crate::gateway::{Exchange, Sent, Target};
use crate::json::Rules;
use crate::protocol::Inbound;
use crate::protocol::relay::{self, Answer, Terms};
use crate::trace::Receipt;
use crate::upstream::Body;

/// A stream that only listens is silent for as long as nothing happens.
const LISTENING: Duration = Duration::from_secs(365 * 24 * 3600);

impl Target for Passage<'_> {
    type Answer = Answer<Returns>;
    type Reply = Response<Body>;

    fn sent(&self) -> Sent<'_> {
        let (Inbound { head, hung_up, .. }, subject) = (&self.inbound, &self.subject);
        let tool =
            subject.action.name().ends_with(".*").then(|| ("tool", subject.tool.judged.clone()));
        let body = (!self.has_binary).then(|| self.judged.clone());
        Sent {
            settings: tool
                .into_iter()
                .chain(self.unknown_params.clone().map(|json| ("params", json)))
                .collect(),
            session: self.named_session.as_deref(),
            ..Sent::new(head, body, hung_up)
        }
    }

    async fn forward(
        self,
        changed: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Self::Answer, Refusal> {
        let conversation = self.conversation();
        let Self {
            front,
            server,
            inbound,
            subject,
            session,
            addressee,
            mut asked,
            judged,
            spans,
            ..
        } = self;
        let Inbound { arrival, mut head, body, hung_up, .. } = inbound;
        if let Some((_, asked)) = asked.as_mut().filter(|_| exchange.has_opened()) {
            asked.origin.opened = exchange.opened();
        }
        let changed = changed.map(|items| {
            let rules = Rules::strict(front.config.http.max_json_depth);
            let edits =
                spans.iter().zip(&items).flat_map(|(spans, item)| spans.edits(item)).collect();
            let after = Message::parse(message::splice(&judged, edits), rules)?;
            mirror::follow(&mut head.headers, &Message::parse(judged.clone(), rules)?, &after);
            Ok::<_, Refusal>(after.raw().clone())
        });
        drop(judged);
        // We have checked the origin, and the server would check it against its own address.
        head.headers.remove(ORIGIN);
        if let Some(link) = &arrival.link {
            link.pass_on(&mut head.headers);
        }
        let (method, caller) = (head.method.clone(), &subject.caller);
        let mut request = relay::request(
            head.method,
            head.headers,
            body,
            changed.transpose()?,
            subject.mode,
            front,
        );
        exchange.introduce(request.headers_mut())?;
        if let Some((session, (id, asked))) = session.as_ref().zip(asked.as_ref()) {
            server.remember(caller, Some(session), id, asked).or_else(|refusal| {
                if subject.mode == Mode::Shadow { Ok(()) } else { Err(refusal) }
            })?;
        }
        let send = async {
            match &server.link {
                Link::Remote { upstream, query } => {
                    upstream.send(request, "", query.as_deref(), receipt).await
                }
                Link::Stdio(bridge) => bridge.send(request, caller, receipt).await,
            }
        };
        // Without sessions, hanging up is how a client cancels.
        let cancelled =
            || Refusal::new(Code::Cancelled, "the client hung up").executed(Executed::Unknown);
        let response = if addressee.modern {
            hung_up.run_until_cancelled(send).await.ok_or_else(cancelled)?
        } else {
            send.await
        }?;

        exchange.answered(response.status().as_u16());
        let issued = mirror::session(response.headers());
        match (&session, &issued) {
            (None, Some(id)) if response.status().is_success() => {
                front
                    .claims
                    .grant(
                        server.claim("session", caller, id),
                        subject.tool.clone().into(),
                        receipt,
                    )
                    .await?;
            }
            (Some(id), _) if method == Method::DELETE && response.status().is_success() => {
                front.claims.release(server.claim("session", caller, id), receipt).await?
            }
            _ => {}
        }
        let listens = method == Method::GET || &*subject.tool.judged == "subscriptions/listen";
        let terms = match listens {
            true => Terms {
                stream_timeout: LISTENING,
                until: Some(front.gateway.draining.clone()),
                ..server.terms.clone()
            },
            false => server.terms.clone(),
        };
        let returns = Returns::new(
            front,
            server,
            &response,
            session.or(issued),
            conversation,
            asked,
            addressee,
        );
        relay::inspect(response, terms, returns, front, exchange).await
    }

    fn deliver(answer: Self::Answer, exchange: Exchange) -> Response<Body> {
        answer.deliver(exchange)
    }
}
