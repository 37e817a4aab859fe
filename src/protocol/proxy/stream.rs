//! Relays a reply piece by piece.
//!
//! Where a rule can change the reply, each piece is judged before it leaves. Where none can, and in
//! shadow mode, bytes leave as they come and are judged on the side.

use std::time::Duration;

use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;

use super::frames::{Framer, Framing, read_event, write_event};
use super::reply::broken;
use crate::call::{Decision, Item, Refusal};
use crate::gateway::Exchange;
use crate::protocol::body::{Inflow, Stop};
use crate::protocol::coding::{Decoder, STEP};
use crate::protocol::media::{Media, read_reply};
use crate::protocol::problem;
use crate::upstream::{Body, BoxError};

pub(super) struct Stream {
    pub body: Inflow,
    /// `None` when the reply passes unread.
    pub reader: Option<Reader>,
    pub upstream_timeout: Duration,
    pub client_timeout: Duration,
}

pub(super) struct Reader {
    pub decoder: Option<Decoder>,
    pub framer: Framer,
    pub media: Media,
    pub max_depth: usize,
}

/// A piece for the agent, or `None` for the clean end. A channel that just closes is an abort.
type Piece = Option<Bytes>;

enum End {
    ClientGone,
    Unreadable(Stop),
    Refused(Refusal),
}

impl Stream {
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

    async fn run(mut self, mut exchange: Exchange, out: mpsc::Sender<Piece>) {
        let events =
            self.reader.as_ref().is_some_and(|reader| reader.framer.framing == Framing::Events);
        let mut sink = Sink {
            holds: exchange.filters() && self.reader.is_some(),
            out,
            patience: self.client_timeout,
            exchange: &mut exchange,
        };
        let refusal = match self.relay(&mut sink).await {
            Ok(()) => {
                let _ = sink.send(None).await;
                return exchange.complete();
            }
            Err(End::ClientGone) => return,
            Err(End::Unreadable(stop)) => return drop(sink.exchange.fail(broken(stop))),
            Err(End::Refused(refusal)) => sink.exchange.fail(refusal),
        };
        // An event stream has a way to say why it ends. Any other is aborted, so that the part
        // that came is not taken for the whole.
        let event = format!(
            "event: error\ndata: {}\n\n",
            problem::document(&refusal, Decision::Deny, None)
        );
        if events && sink.send(Some(event.into())).await.is_ok() {
            let _ = sink.send(None).await;
        }
    }

    async fn relay(&mut self, sink: &mut Sink<'_>) -> Result<(), End> {
        loop {
            let chunk = tokio::select! {
                biased;
                chunk = self.body.next(self.upstream_timeout) => chunk.map_err(End::Unreadable)?,
                () = sink.out.closed() => return Err(End::ClientGone),
            };
            if let (Some(chunk), false) = (&chunk, sink.holds) {
                sink.send(Some(chunk.clone())).await?;
            }
            let read = match &mut self.reader {
                Some(reader) => reader.read(chunk.as_deref(), sink).await,
                None => Ok(()),
            };
            match read {
                Err(End::Unreadable(_)) if !sink.holds => {
                    self.reader = None;
                    let _ = sink.exchange.receive(Item { unscanned: true, ..Item::default() });
                }
                other => other?,
            }
            if chunk.is_none() {
                return Ok(());
            }
        }
    }
}

impl Reader {
    /// Takes a chunk, or `None` at the end.
    async fn read(&mut self, chunk: Option<&[u8]>, sink: &mut Sink<'_>) -> Result<(), End> {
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

    async fn drain(&mut self, sink: &mut Sink<'_>) -> Result<(), End> {
        while let Some(piece) = self.framer.pop().map_err(End::Unreadable)? {
            self.judge(piece, sink).await?;
        }
        Ok(())
    }

    async fn judge(&mut self, piece: Bytes, sink: &mut Sink<'_>) -> Result<(), End> {
        let event = self.framer.framing == Framing::Events;
        let item = match self.framer.framing {
            Framing::Events => read_event(&piece, self.max_depth),
            Framing::Whole => read_reply(piece.clone(), self.media, self.max_depth),
            Framing::Lines | Framing::Text => {
                read_reply(piece.clone(), Media::Text, self.max_depth)
            }
        };
        let piece = match sink.exchange.receive(item).map_err(End::Refused)? {
            None => piece,
            Some(sanitized) if event => write_event(&piece, &sanitized),
            Some(sanitized) => {
                sanitized.parts.first().map(|part| part.raw().clone()).unwrap_or_default()
            }
        };
        if sink.holds { sink.send(Some(piece)).await } else { Ok(()) }
    }
}

struct Sink<'a> {
    out: mpsc::Sender<Piece>,
    patience: Duration,
    /// Pieces are judged before they leave.
    holds: bool,
    exchange: &'a mut Exchange,
}

impl Sink<'_> {
    async fn send(&mut self, piece: Piece) -> Result<(), End> {
        self.out.send_timeout(piece, self.patience).await.or(Err(End::ClientGone))
    }
}
