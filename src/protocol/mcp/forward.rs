//! Passes a judged message on to its server.

use std::time::Duration;

use http::header::ORIGIN;
use http::{Method, Response};

use super::message::{self, Message};
use super::request::Passage;
use super::sieve::Returns;
use super::{Conversation, memory, mirror};
use crate::call::{Code, Executed, Item, Mode, Refusal};
use crate::gateway::{Exchange, Preparation, Sent, Target};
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

    async fn prepare(&mut self, preparation: &mut Preparation<'_>) -> Result<(), Refusal> {
        self.planned
            .as_mut()
            .map_or(Ok(()), |planned| planned.prepare(preparation, &self.front.gateway))
    }

    async fn forward(
        self: Box<Self>,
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
            mut planned,
            ..
        } = *self;
        let Inbound { arrival, mut head, body, hung_up, .. } = inbound;
        if let Some((_, asked)) = asked.as_mut().filter(|_| exchange.has_opened()) {
            asked.origin.opened = exchange.opened();
        }
        let rules = Rules::strict(front.config.http.max_json_depth);
        let changed = changed.map(|items| {
            let own = items.iter().skip(items.len().saturating_sub(spans.len()));
            let mut edits: Vec<_> =
                spans.iter().zip(own).flat_map(|(spans, item)| spans.edits(item)).collect();
            edits.extend(planned.iter().flat_map(|planned| planned.edits(&items, &judged)));
            let after = Message::parse(message::splice(&judged, edits), rules)?;
            mirror::follow(&mut head.headers, &Message::parse(judged.clone(), rules)?, &after);
            if let Some(planned) = &mut planned {
                planned.revise(memory::plan(&after, &after.method().unwrap_or_default())?)?;
            }
            Ok::<_, Refusal>(after.raw().clone())
        });
        let stored = planned.map(|planned| {
            let request = Message::parse(judged.clone(), rules)?;
            Ok::<_, Refusal>((
                planned,
                Conversation::of(server, &subject.caller, conversation.clone(), &request),
            ))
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
        // Without sessions, hanging up is how a client cancels.
        let cancelled =
            || Refusal::new(Code::Cancelled, "the client hung up").executed(Executed::Unknown);
        let response = match stored.transpose()? {
            Some((planned, own)) => {
                Box::pin(own.pass(&planned, request, &front.gateway, exchange)).await
            }
            None if addressee.modern => hung_up
                .run_until_cancelled(server.send(request, caller, receipt))
                .await
                .ok_or_else(cancelled)?,
            None => server.send(request, caller, receipt).await,
        }?;

        exchange.answered(response.status().as_u16());
        let issued = mirror::session(response.headers());
        let claimed = match (&session, &issued) {
            (None, Some(id)) if response.status().is_success() => {
                let claim = server.claim("session", caller, id);
                front.claims.grant(claim, subject.tool.clone().into(), receipt).await
            }
            (Some(id), _) if method == Method::DELETE && response.status().is_success() => {
                front.claims.release(server.claim("session", caller, id), receipt).await
            }
            _ => Ok(()),
        };
        exchange.unless_shadow(claimed.map_err(Refusal::from))?;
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
