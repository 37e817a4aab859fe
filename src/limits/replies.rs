//! The reply to a call that runs once, kept for its repeats under `reply/RECORD`.

use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::state::{Change, Error, Store};
use crate::trace::Receipt;

const LARGEST: usize = 256 << 10;
/// A reply outlasts its claim, since a repeat that came just in time reads it a moment later.
const GRACE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Replies(pub Arc<dyn Store>);

/// As the upstream gave it, so that a repeat is judged by the rules of its own time.
#[derive(Serialize, Deserialize)]
pub struct KeptReply {
    /// Of the caller and the arguments. No other call may have this reply.
    pub digest: String,
    /// The handles that were opened for the call.
    pub opened: Arc<[String]>,
    pub status: u16,
    pub headers: Vec<(String, String)>,
    /// In base64.
    body: String,
}

impl KeptReply {
    /// `None` if it is too large to keep.
    pub fn new(
        digest: String,
        opened: Arc<[String]>,
        head: &http::response::Parts,
        body: &[u8],
    ) -> Option<Self> {
        let headers = ["content-type", "location"].into_iter().filter_map(|name| {
            Some((name.to_owned(), head.headers.get(name)?.to_str().ok()?.to_owned()))
        });
        let body = (body.len() <= LARGEST).then(|| BASE64_STANDARD.encode(body))?;
        Some(Self {
            digest,
            opened,
            status: head.status.as_u16(),
            headers: headers.collect(),
            body,
        })
    }

    pub fn body(&self) -> Vec<u8> {
        BASE64_STANDARD.decode(&self.body).unwrap_or_default()
    }
}

impl Replies {
    pub async fn keep(
        &self,
        reply: &KeptReply,
        expires: Time,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        self.0
            .write(Change::put(key(receipt.id()), reply, Some(expires.after(GRACE)))?, receipt)
            .await
    }

    pub async fn of(&self, record: &str) -> Result<Option<KeptReply>, Error> {
        self.0.read(key(record)).await
    }
}

fn key(record: &str) -> String {
    ["reply/", record].concat()
}

impl std::fmt::Debug for KeptReply {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KeptReply").field("status", &self.status).finish_non_exhaustive()
    }
}
