//! Proofs that can be checked with only the public key.
//!
//! An inclusion proof is a C2SP `tlog-proof` file. A consistency proof has the form of a C2SP
//! `tlog-witness` request: the old size, the hashes, an empty line and the new checkpoint.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::merkle::{self, Hash, Prover};
use super::note::{self, Checkpoint, Verifier};
use super::read::{Fault, Stored, check_prefix};
use crate::segment::leaf_hash;

const INCLUSION: &str = "c2sp.org/tlog-proof@v1";

#[derive(Debug)]
pub struct Proof {
    claim: Claim,
    hashes: Vec<Hash>,
    note: String,
}

#[derive(Clone, Copy, Debug)]
enum Claim {
    Includes(u64),
    Extends(u64),
}

impl Proof {
    pub fn inclusion(stored: &Stored, verifier: &Verifier, seq: u64) -> Result<Self, Fault> {
        let (prover, note, size) = watch(stored, verifier, seq, |_| {})?;
        let hashes = prover.inclusion().ok_or_else(|| {
            Fault::Other(format!("there is no record {seq}; the trace holds {size}"))
        })?;
        Ok(Self { claim: Claim::Includes(seq), hashes, note })
    }

    pub fn consistency(
        stored: &Stored,
        verifier: &Verifier,
        old: &Checkpoint,
    ) -> Result<Self, Fault> {
        let empty = || Fault::Other("every log extends an empty checkpoint".into());
        let mut prefix = merkle::Frontier::default();
        let last = old.size.checked_sub(1).ok_or_else(empty)?;
        let (prover, note, _) = watch(stored, verifier, last, |leaf| prefix.push(leaf))?;
        check_prefix(&prefix, old)?;
        Ok(Self {
            claim: Claim::Extends(old.size),
            hashes: prover.consistency().ok_or_else(empty)?,
            note,
        })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut lines = text.trim().lines().map(str::trim);
        let claim = match lines.next()? {
            INCLUSION => Claim::Includes(lines.next()?.strip_prefix("index ")?.parse().ok()?),
            line => Claim::Extends(line.strip_prefix("old ")?.parse().ok()?),
        };
        let hashes = lines.by_ref().take_while(|line| !line.is_empty()).map(note::hash);
        let hashes = hashes.collect::<Option<_>>()?;
        Some(Self { claim, hashes, note: lines.flat_map(|line| [line, "\n"]).collect() })
    }

    /// Checks that the proof places `record`, as its stored bytes, in a signed tree. Gives its `seq`.
    pub fn check_record(&self, verifier: &Verifier, record: &[u8]) -> Result<u64, Fault> {
        let Claim::Includes(seq) = self.claim else {
            return Err(Fault::Other("this proof is about a checkpoint, not a record".into()));
        };
        let Checkpoint { size, root, .. } = self.checkpoint(verifier)?;
        let holds = merkle::verify_inclusion(seq, size, &leaf_hash(record), &self.hashes, &root);
        holds.then_some(seq).ok_or_else(|| {
            Fault::at(
                seq,
                "it does not match its proof; the file must hold its line exactly as listed",
            )
        })
    }

    /// Checks that the proof's checkpoint extends `old`, and gives it.
    pub fn check_extends(
        &self,
        verifier: &Verifier,
        old: &Checkpoint,
    ) -> Result<Checkpoint, Fault> {
        let new = self.checkpoint(verifier)?;
        let holds = matches!(self.claim, Claim::Extends(size) if size == old.size)
            && merkle::verify_consistency(
                (old.size, &old.root),
                (new.size, &new.root),
                &self.hashes,
            );
        let failure = "the proof does not lead from the saved checkpoint to its own";
        holds.then_some(new).ok_or_else(|| Fault::Other(failure.into()))
    }

    fn checkpoint(&self, verifier: &Verifier) -> Result<Checkpoint, Fault> {
        let opened = verifier.open(&self.note);
        opened.map_err(|error| Fault::Other(format!("the proof's checkpoint is bad: {error}")))
    }
}

impl std::fmt::Display for Proof {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.claim {
            Claim::Includes(seq) => writeln!(f, "{INCLUSION}\nindex {seq}")?,
            Claim::Extends(size) => writeln!(f, "old {size}")?,
        }
        self.hashes.iter().try_for_each(|hash| writeln!(f, "{}", BASE64_STANDARD.encode(hash)))?;
        write!(f, "\n{}", self.note)
    }
}

/// Runs a prover for the leaf `seq` over the whole trace. `up_to` sees the leaves up to that one.
fn watch(
    stored: &Stored,
    verifier: &Verifier,
    seq: u64,
    mut up_to: impl FnMut(Hash),
) -> Result<(Prover, String, u64), Fault> {
    let (mut walk, mut prover) = (stored.walk()?, Prover::new(seq));
    while walk.advance()? {
        for record in walk.records() {
            prover.push(record.hash);
            if record.seq <= seq {
                up_to(record.hash);
            }
        }
    }
    Ok((prover, walk.publish(verifier)?, walk.checkpoint().size))
}
