//! The tokens that the config names, of agents and of operators.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use arc_swap::ArcSwap;

use crate::call::{Lifetime, Name};
use crate::config::{Config, FIRST_OPERATOR, Secret};
use crate::segment::sha256;
use crate::source::Problem;

/// Tokens are looked up by their digest, so the time taken says nothing about them.
pub(super) type Digest = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Agent(Name),
    Operator(Name),
}

#[derive(Debug)]
pub(super) struct Tokens {
    secrets: Vec<(Holder, Secret)>,
    /// The first start makes it, and it may be deleted so that only named operators are left.
    admin_token: PathBuf,
    known: ArcSwap<HashMap<Digest, (Holder, Arc<Lifetime>)>>,
}

impl Tokens {
    pub fn new(config: &Config, admin_token: PathBuf) -> Self {
        let agents = config
            .agents
            .iter()
            .filter(|_| !config.is_hub)
            .map(|(name, it)| (Holder::Agent(name.clone()), &it.token));
        let operators =
            config.operators.iter().map(|(name, it)| (Holder::Operator(name.clone()), &it.token));
        let secrets =
            agents.chain(operators).filter_map(|(holder, secret)| Some((holder, secret.clone()?)));
        Self { secrets: secrets.collect(), admin_token, known: ArcSwap::default() }
    }

    pub fn holder(&self, digest: &Digest) -> Option<(Holder, Arc<Lifetime>)> {
        self.known.load().get(digest).cloned()
    }

    /// A token whose file is gone or invalid, or that two share, stops working.
    pub fn reread(&self) -> Vec<Problem> {
        let (mut known, mut shared, mut problems) = (HashMap::new(), Vec::new(), Vec::new());
        let before = self.known.load();
        let first =
            (Holder::Operator(FIRST_OPERATOR.into()), Secret::File(self.admin_token.clone()));
        for (holder, secret) in
            self.secrets.iter().chain(self.admin_token.exists().then_some(&first))
        {
            match secret.read().map(|token| sha256(&[token.as_bytes()])) {
                Err(problem) => {
                    let own = before
                        .iter()
                        .filter(|(_, (owner, _))| owner == holder && secret.is_out_of_reach());
                    known.extend(own.map(|(digest, owner)| (*digest, owner.clone())));
                    problems.push(problem);
                }
                Ok(digest) => {
                    let same = before.get(&digest).filter(|(owner, _)| owner == holder).cloned();
                    if let Some((other, _)) = known
                        .insert(digest, same.unwrap_or_else(|| (holder.clone(), Arc::default())))
                    {
                        let [
                            Holder::Agent(a) | Holder::Operator(a),
                            Holder::Agent(b) | Holder::Operator(b),
                        ] = [&other, holder];
                        problems
                            .push(Problem::error(format!("`{a}` and `{b}` have the same token")));
                        shared.push(digest);
                    }
                }
            }
        }
        known.retain(|digest, _| !shared.contains(digest));
        let gone = before.iter().filter(|(digest, (holder, _))| {
            known.get(*digest).is_none_or(|(now, _)| now != holder)
        });
        gone.for_each(|(_, (_, lifetime))| lifetime.end());
        self.known.store(Arc::new(known));
        problems
    }
}
