//! `[upstreams.*.oauth]`.

use std::path::PathBuf;

use serde::Deserialize;
use toml::Spanned;

use super::value::{List, WebUrl};
use super::{Origin, Secret};
use crate::source::Problem;

#[derive(Clone, Debug)]
pub struct OAuth {
    pub token_url: url::Url,
    pub ca_file: Option<PathBuf>,
    pub client_id: String,
    pub client_secret: Option<Secret>,
    pub client_auth: ClientAuth,
    /// Without one, the grant is `client_credentials`.
    pub refresh_token: Option<Secret>,
    /// `scope`, `audience` and `resource`, as far as they are given.
    pub parameters: Vec<(&'static str, String)>,
}

/// Where the client's secret goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ClientAuth {
    #[default]
    Basic,
    Post,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OAuthFile {
    token_url: WebUrl,
    ca_file: Option<Spanned<String>>,
    client_id: String,
    client_secret_file: Option<String>,
    client_secret_env: Option<Spanned<String>>,
    client_auth: Option<ClientAuth>,
    refresh_token_file: Option<String>,
    refresh_token_env: Option<Spanned<String>>,
    #[serde(default)]
    scope: List<String>,
    audience: Option<String>,
    resource: Option<String>,
}

impl OAuth {
    pub(super) fn compile(file: Spanned<OAuthFile>, origin: &Origin<'_>) -> Result<Self, Problem> {
        let (span, file) = (file.span(), file.into_inner());
        let client_secret =
            origin.secret("client_secret", file.client_secret_file, file.client_secret_env)?;
        let refresh_token =
            origin.secret("refresh_token", file.refresh_token_file, file.refresh_token_env)?;
        if client_secret.is_none() && (refresh_token.is_none() || file.client_auth.is_some()) {
            let message = "this needs `client_secret_file` or `client_secret_env`";
            return Err(origin.source.error(span, message));
        }
        let scope = Some(file.scope.0.join(" "));
        let given = [("scope", scope), ("audience", file.audience), ("resource", file.resource)];
        Ok(Self {
            ca_file: origin.ca_file(file.ca_file, &file.token_url.0)?,
            token_url: file.token_url.0,
            client_id: file.client_id.trim().to_owned(),
            client_secret,
            client_auth: file.client_auth.unwrap_or_default(),
            refresh_token,
            parameters: (given.into_iter())
                .filter_map(|(name, value)| Some((name, value?.trim().to_owned())))
                .filter(|(_, value)| !value.is_empty())
                .collect(),
        })
    }
}
