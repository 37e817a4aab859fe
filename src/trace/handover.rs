//! Passing a trace on to another signing key, or after a restore to another origin.
//!
//! The tree goes on, so a later checkpoint covers every earlier record, and a `seq` stays unique.

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::signature::Ed25519KeyPair;
use serde::{Deserialize, Serialize};

use super::note::{Checkpoint, Verifier};
use super::number::{LOG, base_of, number_in};
use super::read::{Fault, Stored};
use crate::keys::Keys;

/// One key's word that another goes on from its last checkpoint.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handover {
    pub from: Verifier,
    pub to: Verifier,
    pub size: u64,
    /// As a signed note.
    pub checkpoint: String,
    signature: String,
}

impl Handover {
    pub(super) fn sign(
        from: Verifier,
        to: Verifier,
        at: &Checkpoint,
        key: &Ed25519KeyPair,
    ) -> Self {
        let (size, checkpoint) = (at.size, from.note(at));
        let unsigned = Self { from, to, size, checkpoint, signature: String::new() };
        Self {
            signature: BASE64_STANDARD.encode(key.sign(unsigned.statement().as_bytes())),
            ..unsigned
        }
    }

    /// The checkpoint that it goes on from, if all of it is signed.
    pub(super) fn opened(&self) -> Option<Checkpoint> {
        let signature = BASE64_STANDARD.decode(&self.signature).ok()?;
        let at = self.from.open(&self.checkpoint).ok().filter(|at| at.size == self.size)?;
        self.from.has_signed(&self.statement(), &signature).then_some(at)
    }

    /// No checkpoint reads like this, since an origin has no space.
    fn statement(&self) -> String {
        format!("aegis handover 1\n{}\n{}", self.to, self.checkpoint)
    }
}

/// Each key that has signed a trace, the oldest first. `trusted` must be one of them: it vouches
/// for those after it, and its own checkpoints cover the records of those before.
pub fn signers(handovers: &[Handover], trusted: &Verifier) -> Result<Vec<Verifier>, Fault> {
    let mut all = vec![handovers.first().map_or(trusted, |first| &first.from).clone()];
    for handover in handovers {
        if all.last() != Some(&handover.from) || handover.opened().is_none() {
            return Err(Fault::at(handover.size, "the key before it did not hand the trace over"));
        }
        all.push(handover.to.clone());
    }
    let foreign =
        || Fault::Other(format!("the key of {} has never signed this trace", trusted.origin));
    all.contains(trusted).then_some(all).ok_or_else(foreign)
}

/// The origin under which a record was written.
pub(super) fn origin_of<'a>(seq: u64, handovers: &'a [Handover], newest: &'a str) -> &'a str {
    handovers.iter().find(|handover| seq < handover.size).map_or(newest, |it| &it.from.origin)
}

impl Stored {
    /// The one of these keys that signs the trace now.
    pub fn signer<'a>(&self, keys: &'a Keys) -> (Verifier, &'a Ed25519KeyPair) {
        let mut own = keys.all_signing().map(|key| (Verifier::of(self.origin(), key), key));
        let found = own.find(|(it, _)| self.handovers().last().is_none_or(|last| last.to == *it));
        found.unwrap_or_else(|| (Verifier::of(self.origin(), keys.signing()), keys.signing()))
    }

    /// Reads `SEQ`, or `ORIGIN:SEQ` of this log.
    pub fn seq_of(&self, id: &str) -> Result<u64, String> {
        let number = number_in(id.trim()).ok_or("a record is named by SEQ or ORIGIN:SEQ")?;
        let seq =
            number.checked_sub(base_of(self.origin())).filter(|it| *it < LOG).unwrap_or(number);
        let own = origin_of(seq, self.handovers(), self.origin());
        match id.trim().rsplit_once(':') {
            Some((given, _)) if given != own => {
                Err(format!("that record is of another log; this one is {own}"))
            }
            _ => Ok(seq),
        }
    }
}
