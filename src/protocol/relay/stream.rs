//! Relays a reply piece by piece.
//!
//! Where a rule can change the reply, each piece is judged before it leaves. Where none can, and in
//! shadow mode, bytes leave as they come and are judged on the side.

use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;

use super::frames::{Framer, Framing};
use super::reply::broken;
use super::{Sieve, Terms};
use crate::call::{Item, Refusal};
use crate::gateway::Exchange;
use crate::protocol::body::{Inflow, Stop};
use crate::protocol::coding::{Decoder, STEP};
use crate::protocol::media::Media;
use crate::upstream::{Body, BoxError};

pub struct Stream<S> {
    pub(super) body: Inflow,
    /// `None` when the reply passes unread.
    pub(super) reader: Option<Reader>,
    pub(super) sieve: S,
    pub(super) terms: Terms,
    pub(super) client_timeout: Duration,
}

pub(super) struct Reader {
    pub decoder: Option<Decoder>,
    pub framer: Framer,
    pub media: Media,
}

/// A piece for the agent, or `None` for the clean end. A channel that just closes is an abort.
type Piece = Option<Bytes>;

enum End {
    ClientGone,
    Unreadable(Stop),
    Refused(Refusal),
}

impl<S: Sieve> Stream<S> {
    pub fn start(self, exchange: Exchange) -> Body {
        let (out, pieces) = mpsc::channel(1);
        tokio::spawn(self.run(exchange, out));
        let frames = futures_util::stream::try_unfold(pieces, |mut pieces| async {
            let Some(piece) = pieces.recv().await else {
                // Give the server a turn to write out what came before the error.
                tokio::task::yield_now().await;
                return Err(BoxError::from("the reply was cut short"));
            };
            Ok(piece.map(|bytes| (Frame::data(bytes), pieces)))
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn run(self, mut exchange: Exchange, out: mpsc::Sender<Piece>) {
        let Self { body, reader, sieve, terms, client_timeout } = self;
        let events = reader.as_ref().is_some_and(|reader| reader.framer.framing == Framing::Events);
        let holds = sieve.holds(&exchange) && reader.is_some();
        let suspended = exchange.suspended();
        let mut sink =
            Sink { holds, out, patience: client_timeout, sieve, exchange: &mut exchange };
        let relayed = tokio::select! {
            biased;
            refusal = suspended => Err(End::Refused(refusal)),
            relayed = sink.relay(body, reader, &terms) => relayed,
        };
        let refusal = match relayed {
            Ok(()) => {
                sink.exchange.settle(true);
                let _ = sink.send(None).await;
                return exchange.complete();
            }
            Err(End::ClientGone) => return,
            Err(End::Unreadable(stop)) => sink.exchange.fail(broken(stop)),
            Err(End::Refused(refusal)) => sink.exchange.fail(refusal),
        };
        // An event stream may have a way to say why it ends. Any other is aborted, so that the
        // part that came is not taken for the whole.
        if let Some(event) = sink.sieve.farewell(&refusal).filter(|_| events && holds)
            && sink.send(Some(event.into())).await.is_ok()
        {
            let _ = sink.send(None).await;
        }
    }
}

impl<S: Sieve> Sink<'_, S> {
    async fn relay(
        &mut self,
        mut body: Inflow,
        mut reader: Option<Reader>,
        terms: &Terms,
    ) -> Result<(), End> {
        let (sink, until) = (self, terms.until.clone().unwrap_or_default());
        loop {
            let chunk = tokio::select! {
                biased;
                () = until.cancelled() => return Ok(()),
                chunk = body.next(terms.stream_timeout) => chunk.map_err(End::Unreadable)?,
                () = sink.out.closed() => return Err(End::ClientGone),
            };
            if let (Some(chunk), false) = (&chunk, sink.holds) {
                sink.send(Some(chunk.clone())).await?;
            }
            let read = match &mut reader {
                Some(reader) => reader.read(chunk.as_deref(), sink).await,
                None => Ok(()),
            };
            match read {
                Err(End::Unreadable(_)) if !sink.holds => {
                    reader = None;
                    let _ =
                        sink.exchange.receive(Item { unscanned: true, ..Item::default() }).await;
                }
                other => other?,
            }
            if chunk.is_none() {
                let rest = sink.sieve.finish(sink.exchange).await;
                return sink.pass(rest).await;
            }
        }
    }
}

impl Reader {
    /// Takes a chunk, or `None` at the end.
    async fn read(
        &mut self,
        chunk: Option<&[u8]>,
        sink: &mut Sink<'_, impl Sieve>,
    ) -> Result<(), End> {
        let Some(chunk) = chunk else {
            let rest =
                self.decoder.take().map(Decoder::finish).transpose().map_err(End::Unreadable)?;
            self.framer.push(&rest.unwrap_or_default());
            self.drain(sink).await?;
            let last = self.framer.finish();
            return if last.is_empty() { Ok(()) } else { self.judge(last, sink).await };
        };
        for step in chunk.chunks(if self.decoder.is_some() { STEP } else { 64 * STEP }) {
            match &mut self.decoder {
                Some(decoder) => self.framer.push(&decoder.step(step).map_err(End::Unreadable)?),
                None => self.framer.push(step),
            }
            self.drain(sink).await?;
        }
        Ok(())
    }

    async fn drain(&mut self, sink: &mut Sink<'_, impl Sieve>) -> Result<(), End> {
        while let Some(piece) = self.framer.pop().map_err(End::Unreadable)? {
            self.judge(piece, sink).await?;
        }
        Ok(())
    }

    async fn judge(&mut self, piece: Bytes, sink: &mut Sink<'_, impl Sieve>) -> Result<(), End> {
        let sifted = sink.sieve.sift(piece.clone(), self.media, sink.exchange).await;
        sink.pass(sifted.map(|changed| changed.unwrap_or(piece))).await
    }
}

struct Sink<'a, S> {
    sieve: S,
    out: mpsc::Sender<Piece>,
    patience: Duration,
    /// Pieces are judged before they leave.
    holds: bool,
    exchange: &'a mut Exchange,
}

impl<S> Sink<'_, S> {
    /// Sends what has been judged, unless it has left already.
    async fn pass(&mut self, judged: Result<Bytes, Refusal>) -> Result<(), End> {
        match judged {
            _ if !self.holds => Ok(()),
            Ok(bytes) if bytes.is_empty() => Ok(()),
            Ok(bytes) => self.send(Some(bytes)).await,
            Err(refusal) => Err(End::Refused(refusal)),
        }
    }

    async fn send(&mut self, piece: Piece) -> Result<(), End> {
        self.out.send_timeout(piece, self.patience).await.or(Err(End::ClientGone))
    }
}
