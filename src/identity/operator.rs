//! The people and programs on the admin port.

use std::collections::BTreeSet;

use http::HeaderMap;

use super::request::presented_tokens;
use super::tokens::Holder;
use super::{Identity, issuer, unknown};
use crate::call::{Code, Name, Refusal};
use crate::config::{Config, Role};
use crate::segment::sha256;

#[derive(Clone, Debug)]
pub struct Operator {
    /// From a JWT, `ISSUER:NAME`, so that it cannot pass for one of the config's.
    pub name: Name,
    pub role: Role,
    pub groups: BTreeSet<Name>,
    /// `token`, `jwt` or `slack`.
    pub via: &'static str,
}

impl Operator {
    /// One of the config's.
    pub fn named(name: &Name, via: &'static str, config: &Config) -> Option<Self> {
        let operator = config.operators.get(name)?;
        Some(Self { name: name.clone(), role: operator.role, groups: operator.groups.clone(), via })
    }
}

impl Identity {
    pub async fn operator(&self, headers: &HeaderMap) -> Result<Operator, Refusal> {
        let not_one = || unknown("the token is not that of any operator");
        let presented = presented_tokens(headers);
        let [token] = presented.as_slice() else {
            return Err(unknown(
                "this needs one operator's token, such as that in the data folder's admin.token",
            ));
        };
        let digest = sha256(&[token]);
        match self.tokens.holder(&digest).map(|(holder, _)| holder) {
            Some(Holder::Operator(name)) => {
                let first = || Operator {
                    name: name.clone(),
                    role: Role::Admin,
                    groups: BTreeSet::new(),
                    via: "token",
                };
                return Ok(Operator::named(&name, "token", &self.config).unwrap_or_else(first));
            }
            Some(Holder::Agent(_)) => return Err(not_one()),
            None => {}
        }
        let bearer =
            issuer::recognise(&self.of_operators, token, &digest).await?.ok_or_else(not_one)?;
        // A token can be for several audiences.
        match issuer::recognise(&self.of_agents, token, &digest).await {
            Err(refusal) if refusal.code == Code::Unauthenticated => {}
            Err(unsure) => return Err(unsure),
            Ok(_) => return Err(unknown("the JWT is also an agent's")),
        }
        let role = bearer.role.ok_or_else(not_one)?;
        Ok(Operator { name: bearer.name.clone(), role, groups: bearer.groups.clone(), via: "jwt" })
    }
}
