//! The Merkle tree of RFC 6962: growing it, proving against it, and checking proofs.

use std::collections::BTreeMap;

use ring::digest;

pub type Hash = [u8; 32];

pub fn node_hash(left: &Hash, right: &Hash) -> Hash {
    let mut context = digest::Context::new(&digest::SHA256);
    [&[1][..], left, right].into_iter().for_each(|piece| context.update(piece));
    context.finish().as_ref().try_into().unwrap_or_default()
}

/// The roots of the complete subtrees that make up a tree, largest first: all that is needed to
/// add a leaf or to compute the root.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frontier {
    size: u64,
    peaks: Vec<Hash>,
}

impl Frontier {
    pub fn resume(size: u64, peaks: Vec<Hash>) -> Option<Self> {
        (peaks.len() == size.count_ones() as usize).then_some(Self { size, peaks })
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn peaks(&self) -> &[Hash] {
        &self.peaks
    }

    pub fn push(&mut self, leaf: Hash) {
        self.push_watching(leaf, |_, _, _| {});
    }

    /// Calls `joined` with the height and the halves of each subtree that the leaf completes.
    pub fn push_watching(&mut self, leaf: Hash, mut joined: impl FnMut(u32, &Hash, &Hash)) {
        let mut right = leaf;
        for height in 1..=self.size.trailing_ones() {
            let left = self.peaks.pop().unwrap_or_default();
            joined(height, &left, &right);
            right = node_hash(&left, &right);
        }
        self.peaks.push(right);
        self.size += 1;
    }

    pub fn root(&self) -> Hash {
        fold(&self.peaks).unwrap_or_else(|| {
            digest::digest(&digest::SHA256, &[]).as_ref().try_into().unwrap_or_default()
        })
    }
}

fn fold(peaks: &[Hash]) -> Option<Hash> {
    peaks.iter().rev().copied().reduce(|right, left| node_hash(&left, &right))
}

/// Collects the proofs about some leaves while the leaves go by, in logarithmic memory for each.
#[derive(Debug)]
pub struct Prover {
    tree: Frontier,
    watched: BTreeMap<u64, Watched>,
}

#[derive(Debug, Default)]
struct Watched {
    /// The leaf's siblings so far, from the bottom up.
    siblings: Vec<Hash>,
    /// The largest complete subtree that ends with the leaf.
    ending: Hash,
}

impl Prover {
    /// `tree` has the leaves that will not go by, which must all come before these.
    pub fn new(indices: &[u64], tree: Frontier) -> Self {
        Self { tree, watched: indices.iter().map(|index| (*index, Watched::default())).collect() }
    }

    pub fn push(&mut self, leaf: Hash) {
        let newest = self.tree.size;
        self.tree.push_watching(leaf, |height, left, right| {
            for (index, watched) in self.watched.range_mut(newest >> height << height..=newest) {
                watched.siblings.push(if index >> (height - 1) & 1 == 0 { *right } else { *left });
            }
        });
        if let Some(watched) = self.watched.get_mut(&newest) {
            watched.ending = self.tree.peaks.last().copied().unwrap_or_default();
        }
    }

    /// The proof that a leaf is in the tree as it now stands.
    pub fn inclusion(&self, index: u64) -> Option<Vec<Hash>> {
        let siblings = &self.watched.get(&index).filter(|_| index < self.tree.size)?.siblings;
        let larger = (self.tree.size >> siblings.len() >> 1).count_ones() as usize;
        let (before, from_own) = self.tree.peaks.split_at_checked(larger)?;
        let after = fold(from_own.get(1..)?);
        Some(siblings.iter().copied().chain(after).chain(before.iter().rev().copied()).collect())
    }

    /// The proof that the tree as it now stands extends the one that ended with a leaf.
    pub fn consistency(&self, index: u64) -> Option<Vec<Hash>> {
        let (path, old_size) = (self.inclusion(index)?, index + 1);
        if old_size == self.tree.size {
            return Some(Vec::new());
        }
        let start = Some(self.watched.get(&index)?.ending).filter(|_| !old_size.is_power_of_two());
        Some(
            start
                .into_iter()
                .chain(path.into_iter().skip(old_size.trailing_zeros() as usize))
                .collect(),
        )
    }
}

/// Checks that `leaf` is at `index` in the tree of `size` leaves that has `root`.
pub fn verify_inclusion(index: u64, size: u64, leaf: &Hash, proof: &[Hash], root: &[u8]) -> bool {
    index < size && climb(index, size - 1, leaf, proof).is_some_and(|(_, top)| top == root)
}

/// Checks that the tree `new`, a size and a root, has the tree `old` as its prefix. An empty tree
/// is the prefix of any, so a proof from it shows nothing and is refused.
pub fn verify_consistency(old: (u64, &[u8]), new: (u64, &[u8]), proof: &[Hash]) -> bool {
    let ((old_size, old_root), (new_size, new_root)) = (old, new);
    if old_size == 0 || old_size >= new_size {
        return old_size != 0 && old == new && proof.is_empty();
    }
    let start = match old_size.is_power_of_two() {
        true => old_root.try_into().ok().map(|root| (root, proof)),
        false => proof.split_first(),
    };
    let height = old_size.trailing_zeros();
    start
        .and_then(|(start, path)| {
            climb((old_size - 1) >> height, (new_size - 1) >> height, start, path)
        })
        .is_some_and(|(prefix, top)| prefix == old_root && top == new_root)
}

/// Walks from the node at `index`, on a level whose last node is `last`, up to the root. Gives the
/// root of the tree that ends with that node, and the root of the whole.
fn climb(mut index: u64, mut last: u64, start: &Hash, path: &[Hash]) -> Option<(Hash, Hash)> {
    let (mut prefix, mut top, mut path) = (*start, *start, path.iter());
    while last > 0 {
        if index & 1 == 1 {
            let left = path.next()?;
            (prefix, top) = (node_hash(left, &prefix), node_hash(left, &top));
        } else if index < last {
            top = node_hash(&top, path.next()?);
        }
        (index, last) = (index >> 1, last >> 1);
    }
    path.next().is_none().then_some((prefix, top))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The recursive definition in RFC 6962, section 2.1.
    fn defined_root(leaves: &[Hash]) -> Hash {
        if let [leaf] = leaves {
            return *leaf;
        }
        let (left, right) = leaves.split_at(leaves.len().next_power_of_two() / 2);
        node_hash(&defined_root(left), &defined_root(right))
    }

    #[test]
    fn every_proof_in_small_trees_holds_and_fits_no_other_claim() {
        let leaves: Vec<Hash> = (0..34).map(|n| [n; 32]).collect();
        for index in 0..leaves.len() {
            let mut prover = Prover::new(&[0, index as u64, 20], Frontier::default());
            let old = (index as u64 + 1, &defined_root(&leaves[..=index])[..]);
            for size in 1..=leaves.len() {
                prover.push(leaves[size - 1]);
                let root = defined_root(&leaves[..size]);
                assert_eq!(prover.tree.root(), root);
                let Some(proof) = prover.inclusion(index as u64) else {
                    assert!(index >= size);
                    continue;
                };
                let (at, size) = (index as u64, size as u64);
                assert!(verify_inclusion(at, size, &leaves[index], &proof, &root));
                assert!(!verify_inclusion(at, size, &[99; 32], &proof, &root));
                let proof = prover.consistency(at).unwrap();
                assert!(verify_consistency(old, (size, &root), &proof));
                assert!(!verify_consistency((old.0, &[99; 32]), (size, &root), &proof));
            }
        }
    }
}
