//! Reads the messages of a reply, as a client does.

use bytes::Bytes;
use http::Response;
use http_body_util::BodyExt;

use crate::protocol::body::Budget;
use crate::protocol::media::Media;
use crate::protocol::relay::frames::{Framer, Framing, event_data, event_fields};
use crate::upstream::Body;

pub struct Messages {
    body: Option<Body>,
    framer: Framer,
    /// The id of the last event that had one, from which the stream can be resumed.
    pub last_event: Option<Bytes>,
}

impl Messages {
    pub fn new(response: Response<Body>, limit: usize) -> Self {
        let framing = if Media::of(response.headers()) == Media::Events {
            Framing::Events
        } else {
            Framing::Whole
        };
        Self {
            body: Some(response.into_body()),
            framer: Framer::new(framing, limit, Budget::new(limit).lease()),
            last_event: None,
        }
    }

    /// `None` when the reply ends or breaks.
    pub async fn next(&mut self) -> Option<Bytes> {
        loop {
            let message = match self.framer.pop().ok()? {
                Some(event) => {
                    let id = event_fields(&event).find_map(|field| field.strip_prefix(b"id:"));
                    self.last_event =
                        id.map(|id| event.slice_ref(id.trim_ascii())).or(self.last_event.take());
                    event_data(&event)
                }
                None => match self.body.as_mut()?.frame().await.transpose().ok()? {
                    Some(frame) => {
                        self.framer.push(&frame.into_data().unwrap_or_default());
                        continue;
                    }
                    None => self
                        .body
                        .take()
                        .filter(|_| self.framer.framing == Framing::Whole)
                        .map(|_| self.framer.finish())?,
                },
            };
            if !message.trim_ascii().is_empty() {
                return Some(message);
            }
        }
    }

    /// The response to the request with this id. Whatever comes before it is passed over.
    pub async fn answer(mut self, id: &str) -> Option<serde_json::Value> {
        loop {
            let message: serde_json::Value = serde_json::from_slice(&self.next().await?).ok()?;
            if message.get("method").is_none()
                && message.get("id").is_none_or(|given| given == id || given.is_null())
            {
                return Some(message);
            }
        }
    }
}
