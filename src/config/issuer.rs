//! `[issuers.*]`: whose JWTs are taken, and what their claims mean.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use jsonwebtoken::{Algorithm, AlgorithmFamily};
use serde::Deserialize;
use toml::Spanned;

use super::value::{Identifier, List, Period, WebUrl};
use super::{Agent, Origin, Role, Secret};
use crate::call::Name;
use crate::source::Problem;

#[derive(Clone, Debug)]
pub struct Issuer {
    pub issuer: String,
    pub audience: String,
    pub algorithms: Vec<Algorithm>,
    pub jwks: Jwks,
    pub name_claim: String,
    pub groups_claim: String,
    /// Our groups, by the values of that claim. Any other value gives none.
    pub groups: BTreeMap<String, Name>,
    pub holders: Holders,
}

#[derive(Clone, Debug)]
pub enum Jwks {
    File(PathBuf),
    Url { url: url::Url, ca_file: Option<PathBuf>, token: Option<Secret>, refresh: Duration },
}

/// Whose tokens an issuer's are. They are never both.
#[derive(Clone, Debug)]
pub enum Holders {
    Agents {
        /// By the values of the name claim.
        agents: BTreeMap<String, Name>,
        user_claim: Option<String>,
        session_claim: Option<String>,
    },
    /// By the values of the groups claim.
    Operators { roles: BTreeMap<String, Role> },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct IssuerFile {
    issuer: String,
    audience: String,
    algorithms: Option<Spanned<List<Algorithm>>>,
    jwks_file: Option<String>,
    jwks_url: Option<WebUrl>,
    jwks_token_file: Option<String>,
    ca_file: Option<Spanned<String>>,
    refresh: Option<Period>,
    name_claim: Option<String>,
    groups_claim: Option<String>,
    #[serde(default)]
    groups: BTreeMap<String, Identifier>,
    #[serde(default)]
    agents: BTreeMap<String, Spanned<Identifier>>,
    user_claim: Option<String>,
    session_claim: Option<String>,
    #[serde(default)]
    roles: BTreeMap<String, Role>,
}

impl IssuerFile {
    /// `taken` are the issuers and audiences so far.
    pub fn compile(
        self,
        name: &Spanned<Identifier>,
        known: &BTreeMap<Name, Agent>,
        taken: &mut BTreeSet<(String, String)>,
        origin: &Origin<'_>,
    ) -> Result<Issuer, Problem> {
        let complain = |message| Err(origin.source.error(name.span(), message));
        let trim = |text: String| text.trim().to_owned();
        let (issuer, audience) = (trim(self.issuer), trim(self.audience));
        if issuer.is_empty() || audience.is_empty() {
            return complain("`issuer` and `audience` may not be empty");
        } else if !taken.insert((issuer.clone(), audience.clone())) {
            return complain("another issuer has this `issuer` and `audience`");
        } else if self.groups_claim.is_some() && self.groups.is_empty() && self.roles.is_empty() {
            return complain("`groups_claim` needs `groups`, which says what its values mean here");
        }
        let algorithms = self.algorithms.map(|given| {
            let list = &given.get_ref().0;
            let fit =
                !list.is_empty() && list.iter().all(|it| it.family() != AlgorithmFamily::Hmac);
            let message = "name at least one algorithm, and only those with a public key";
            fit.then(|| list.clone()).ok_or_else(|| origin.source.error(given.span(), message))
        });
        let for_url =
            self.ca_file.is_some() || self.jwks_token_file.is_some() || self.refresh.is_some();
        let jwks = match (self.jwks_file, self.jwks_url) {
            (Some(_), None) if for_url => {
                return complain("`ca_file`, `jwks_token_file` and `refresh` are for a `jwks_url`");
            }
            (Some(file), None) => Jwks::File(origin.path(&file)),
            (None, Some(WebUrl(url))) => Jwks::Url {
                ca_file: origin.ca_file(self.ca_file, &url)?,
                url,
                token: origin.secret("jwks_token", self.jwks_token_file, None)?,
                refresh: self.refresh.map_or(Duration::from_secs(300), |period| period.0),
            },
            _ => return complain("an issuer has either a `jwks_file` or a `jwks_url`"),
        };
        let (user_claim, session_claim) = (self.user_claim.map(trim), self.session_claim.map(trim));
        let holders = match (self.agents.is_empty(), self.roles.is_empty()) {
            (false, true) => {
                let agent =
                    |(value, agent)| Ok((trim(value), origin.known(&agent, known, "agents")?));
                let agents = self.agents.into_iter().map(agent).collect::<Result<_, Problem>>()?;
                Holders::Agents { agents, user_claim, session_claim }
            }
            (true, false) if user_claim.is_none() && session_claim.is_none() => {
                Holders::Operators { roles: self.roles }
            }
            (true, false) => return complain("`user_claim` and `session_claim` are for agents"),
            _ => {
                return complain(
                    "an issuer has either `agents`, which maps names to agents, or `roles`, which maps groups to operators' roles",
                );
            }
        };
        Ok(Issuer {
            issuer,
            audience,
            algorithms: algorithms.unwrap_or(Ok(vec![Algorithm::RS256, Algorithm::ES256]))?,
            jwks,
            name_claim: self.name_claim.map_or("sub".into(), trim),
            groups_claim: self.groups_claim.map_or("groups".into(), trim),
            groups: self.groups.into_iter().map(|(value, group)| (value, group.0)).collect(),
            holders,
        })
    }
}
