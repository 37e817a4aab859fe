//! Proofs that can be checked with only the public key.
//!
//! An inclusion proof is a C2SP `tlog-proof` file. A consistency proof has the form of a C2SP
//! `tlog-witness` request: the old size, the hashes, an empty line and the new checkpoint.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::merkle::{self, Hash, Prover};
use super::note::{self, Checkpoint, Verifier};
use super::read::{Fault, Stored, Walk, check_prefix};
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
        Ok(Self::inclusions(stored, verifier, &[seq])?.swap_remove(0))
    }

    /// One for each record, all under one checkpoint.
    pub fn inclusions(
        stored: &Stored,
        verifier: &Verifier,
        seqs: &[u64],
    ) -> Result<Vec<Self>, Fault> {
        let (prover, walk) = watch(stored, seqs, |_, _| {})?;
        let (note, size) = (walk.publish(verifier)?, walk.checkpoint().size);
        let prove = |seq: &u64| {
            let absent =
                || Fault::Other(format!("there is no record {seq}; the trace holds {size}"));
            let hashes = prover.inclusion(*seq).ok_or_else(absent)?;
            Ok(Self { claim: Claim::Includes(*seq), hashes, note: note.clone() })
        };
        seqs.iter().map(prove).collect()
    }

    pub fn consistency(
        stored: &Stored,
        verifier: &Verifier,
        old: &Checkpoint,
    ) -> Result<Self, Fault> {
        let empty = || Fault::Other("every log extends an empty checkpoint".into());
        let last = old.size.checked_sub(1).ok_or_else(empty)?;
        let mut prefix = stored.walk_to(last)?.tree().clone();
        let (prover, walk) = watch(stored, &[last], |seq, leaf| {
            if seq <= last {
                prefix.push(leaf);
            }
        })?;
        check_prefix(&prefix, old)?;
        let hashes = prover.consistency(last).ok_or_else(empty)?;
        Ok(Self { claim: Claim::Extends(old.size), hashes, note: walk.publish(verifier)? })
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

    pub fn origin(&self) -> &str {
        self.note.lines().next().unwrap_or_default()
    }

    pub fn is_signed_by(&self, verifier: &Verifier) -> bool {
        self.checkpoint(verifier).is_ok()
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

/// Runs a prover for these leaves to the end of the trace. `visit` sees each leaf on the way.
fn watch(
    stored: &Stored,
    seqs: &[u64],
    mut visit: impl FnMut(u64, Hash),
) -> Result<(Prover, Walk), Fault> {
    let mut walk = stored.walk_to(seqs.iter().copied().min().unwrap_or(u64::MAX))?;
    let mut prover = Prover::new(seqs, walk.tree().clone());
    while walk.advance()? {
        for record in walk.records() {
            prover.push(record.hash);
            visit(record.seq, record.hash);
        }
    }
    Ok((prover, walk))
}
