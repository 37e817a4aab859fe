//! The agent behind a request, its session and its end user.

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, HeaderValue};

use super::request::{
    API_KEY, is_from_this_machine, named_session, presented_tokens, remove_headers_with, repeats,
    session_in_baggage,
};
use super::tokens::Holder;
use super::{CHAIN_HEADER, Client, Identity, Issued, issuer, unknown};
use crate::call::{Caller, Code, Credential, Name, Refusal};
use crate::clock::Time;
use crate::config::{Agent, Scope, Sessions};
use crate::segment::sha256;

impl Identity {
    /// Names the caller and takes its credentials out of the request. `session` is from the URL,
    /// and `callee` is the agent that the request is to.
    pub async fn identify(
        &self,
        request: &mut Parts,
        client: &Client,
        session: Option<String>,
        callee: Option<&Name>,
    ) -> Result<Caller, Refusal> {
        let by_token = self.by_token(request).await?;
        let mut hops = request.headers.get_all(CHAIN_HEADER).iter();
        let by_hop = match (hops.next(), hops.next()) {
            (None, _) => None,
            (Some(hop), None) => Some(self.peers.verify(hop.as_bytes(), callee, &self.config)?),
            _ => return Err(unknown("`Aegis-Chain` is given more than once")),
        };
        let by_certificate = client.spiffe_id.as_ref().and_then(|id| {
            self.config.agents.iter().find(|(_, agent)| agent.spiffe_id.as_deref() == Some(id))
        });
        let named = [by_token.as_ref(), by_hop.as_ref()].map(|caller| caller.map(|it| &it.agent));
        let named = [named[0], named[1], by_certificate.map(|(name, _)| name)];
        if named.iter().flatten().min() != named.iter().flatten().max() {
            return Err(unknown("the request carries the credentials of two agents"));
        }
        let of = |agent: &Name, credential| Caller {
            agent: agent.clone(),
            credential,
            ..Caller::default()
        };
        let caller = match (by_hop, by_token, by_certificate, &self.config.default_agent) {
            // The session and the user are as the peer says. A token beside it keeps its scope.
            (Some(hop), Some(Caller { credential, lifetime, groups, .. }), ..) => {
                return Ok(Caller { credential, lifetime, groups, ..hop });
            }
            (Some(hop), ..) => return Ok(hop),
            (_, Some(caller), ..) => caller,
            (_, _, Some((agent, _)), _) => of(agent, Credential::Certificate),
            _ if client.spiffe_id.is_some() => {
                return Err(unknown("no agent has the SPIFFE id of this client certificate"));
            }
            (.., Some(agent))
                if client.address.to_canonical().is_loopback() && is_from_this_machine(request) =>
            {
                of(agent, Credential::Static)
            }
            (.., Some(_)) => {
                return Err(unknown(
                    "no agent token was sent, and `default_agent` is only for loopback requests whose Host and Origin are loopback too",
                ));
            }
            (.., None) => {
                return Err(unknown(
                    "no agent token was sent; send it as a Bearer token, a Basic password or x-api-key",
                ));
            }
        };
        self.place(caller, &request.headers, session)
    }

    /// The caller in the session that W3C baggage names, unless the request has named one already.
    pub fn with_baggage(&self, caller: &Caller, baggage: &str) -> Option<Caller> {
        let named = self.config.agents.get(&caller.agent)?.sessions == Sessions::Named;
        let session = session_in_baggage(baggage).filter(|_| caller.session.is_none() && named)?;
        Some(Caller { session: Some(session), ..caller.clone() })
    }

    /// A token that is not known is refused, whatever else the request has.
    async fn by_token(&self, request: &mut Parts) -> Result<Option<Caller>, Refusal> {
        let (presented, mut found, mut complaint) =
            (presented_tokens(&request.headers), None, None);
        for token in &presented {
            match (self.recognise(token).await, &found) {
                (Ok(Some(caller)), None) => found = Some((caller, token)),
                (Ok(Some(caller)), Some((first, _))) if caller.agent != first.agent => {
                    return Err(unknown("the request carries the tokens of two agents"));
                }
                (Ok(Some(_)), Some((_, first))) if *first != token => {
                    return Err(unknown("the request carries two tokens; send one"));
                }
                (Ok(_), _) => {}
                (Err(refusal), _) => complaint = Some(refusal),
            }
        }
        let Some((caller, token)) = found else {
            let reason = "the token is not that of any agent; send the agent's Aegis token, not the upstream's key";
            return if presented.is_empty() {
                Ok(None)
            } else {
                Err(complaint.unwrap_or_else(|| unknown(reason)))
            };
        };
        if request.uri.path_and_query().is_some_and(|url| repeats(url.as_str().as_bytes(), token)) {
            return Err(unknown(
                "the agent's token is also in the URL, where it would reach the upstream",
            ));
        }
        remove_headers_with(&mut request.headers, token);
        request.headers.remove(AUTHORIZATION);
        request.headers.remove(API_KEY);
        Ok(Some(caller))
    }

    async fn recognise(&self, token: &[u8]) -> Result<Option<Caller>, Refusal> {
        let digest = sha256(&[token]);
        if let Some((Holder::Agent(agent), lifetime)) = self.tokens.holder(&digest) {
            return Ok(Some(Caller { agent, lifetime: Some(lifetime), ..Caller::default() }));
        }
        if token.starts_with(Issued::MARK.as_bytes()) {
            let grant = self.issued.grant(&digest, Time::now());
            let grant = grant.ok_or_else(|| unknown("the token has expired or was revoked"))?;
            let (agent, session, user) =
                (grant.agent.clone(), grant.session.clone(), grant.user.clone());
            return Ok(Some(Caller {
                agent,
                session,
                user,
                lifetime: Some(grant.lifetime.clone()),
                credential: Credential::Issued(grant),
                ..Caller::default()
            }));
        }
        Ok(issuer::recognise(&self.of_agents, token, &digest).await?.map(|bearer| Caller {
            agent: bearer.name.clone(),
            credential: Credential::Jwt(bearer.issuer.clone()),
            lifetime: Some(bearer.lifetime.clone()),
            groups: bearer.groups.clone(),
            session: bearer.session.clone(),
            user: bearer.user.clone(),
            ..Caller::default()
        }))
    }

    /// Adds the session and the end user that the request names, as far as its agent may.
    fn place(
        &self,
        caller: Caller,
        headers: &HeaderMap,
        in_url: Option<String>,
    ) -> Result<Caller, Refusal> {
        let agent = self.config.agents.get(&caller.agent);
        let agent = agent.ok_or_else(|| unknown("the token's agent is no longer in the config"))?;
        let session_is_fixed = caller.session.is_some();
        let session = match agent.sessions {
            Sessions::Standing => None,
            Sessions::Token => caller.session,
            Sessions::Named => match (caller.session, in_url.or_else(|| named_session(headers))) {
                (Some(own), Some(named)) if own != named => {
                    return Err(Refusal::new(Code::OutOfScope, "the token is for another session"));
                }
                (own, named) => own.or(named),
            },
        };
        Ok(Caller {
            session,
            session_is_fixed,
            user: self.user(agent, caller.user, headers)?,
            ..caller
        })
    }

    fn user(
        &self,
        agent: &Agent,
        own: Option<String>,
        headers: &HeaderMap,
    ) -> Result<Option<String>, Refusal> {
        let mut given = headers.get_all("aegis-user").iter().map(HeaderValue::as_bytes);
        let (name, again) =
            (given.next().map(|name| std::str::from_utf8(name).map(str::trim)), given.next());
        Err(unknown(match name {
            None | Some(Ok("")) if again.is_none() => return Ok(own),
            Some(Ok(name)) if own.as_deref() == Some(name) && again.is_none() => return Ok(own),
            _ if own.is_some() => "`Aegis-User` is not the end user that the token names",
            // Dropping the header would put all of the agent's users in one scope.
            _ if !agent.asserts_user && self.config.handles.scope == Scope::User => {
                "this agent may not send `Aegis-User`: the config does not give it `asserts_user`"
            }
            _ if !agent.asserts_user => return Ok(None),
            Some(Ok(name)) if (1..=256).contains(&name.len()) && again.is_none() => {
                return Ok(Some(name.to_owned()));
            }
            _ => "`Aegis-User` must be given once, as at most 256 bytes of UTF-8",
        }))
    }
}
