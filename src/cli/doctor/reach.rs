//! The services that the config names.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;
use url::Url;

use super::{Chart, Status};
use crate::config::{Command, Config, Endpoint, Jwks, TokenSource};
use crate::source::Problem;
use crate::telemetry;
use crate::upstream::tls::{Roots, client_config};

const PATIENCE: Duration = Duration::from_secs(5);

/// Its area, its name, its URL and the authorities to trust there.
type Service = (&'static str, String, Url, Option<PathBuf>);

impl Chart {
    pub(super) async fn services(&mut self, config: &Config) {
        let mut all = Vec::<Service>::new();
        for (name, upstream) in &config.upstreams {
            match &upstream.endpoint {
                Endpoint::Local => {}
                Endpoint::Command(command) => match find(command) {
                    Ok(program) => {
                        self.ok("upstream", format!("{name} runs {}", program.display()))
                    }
                    Err(problem) => self.add(
                        Status::Fail,
                        "upstream",
                        format!("{name}: {}", problem.brief()),
                        "install it, or mend `command`, `cwd` or `env`",
                    ),
                },
                Endpoint::Remote(remote) => {
                    all.push((
                        "upstream",
                        name.to_string(),
                        remote.url.clone(),
                        remote.ca_file.clone(),
                    ));
                    let secrets = match remote.credential.as_ref().map(|it| &it.source) {
                        Some(TokenSource::Secret(secret)) => vec![secret],
                        Some(TokenSource::OAuth(oauth)) => {
                            all.push((
                                "upstream",
                                format!("the token server of {name}"),
                                oauth.token_url.clone(),
                                oauth.ca_file.clone(),
                            ));
                            oauth.client_secret.iter().chain(&oauth.refresh_token).collect()
                        }
                        None => Vec::new(),
                    };
                    for problem in secrets.iter().filter_map(|it| it.read().err()) {
                        self.add(
                            Status::Fail,
                            "upstream",
                            format!("{name}: {}", problem.brief()),
                            "run this with the gateway's own files and variables",
                        );
                    }
                }
            }
        }
        for (name, issuer) in &config.issuers {
            if let Jwks::Url { url, ca_file, .. } = &issuer.jwks {
                all.push(("issuer", name.to_string(), url.clone(), ca_file.clone()));
            }
        }
        match telemetry::collectors(&config.telemetry) {
            Ok(none) if none.is_empty() => {
                self.ok("collector", "none is set, so nothing is exported")
            }
            Ok(some) => all.extend(
                some.into_iter().map(|(url, ca_file)| ("collector", "OTLP".into(), url, ca_file)),
            ),
            Err(problem) => {
                self.problem("collector", &problem, "mend [telemetry], or the OTEL_* variables")
            }
        }
        all.dedup_by_key(|(_, name, url, _)| (name.clone(), url.origin()));
        let results = join_all(all.iter().map(|(.., url, ca_file)| {
            tokio::time::timeout(PATIENCE, connect(url, ca_file.as_deref()))
        }))
        .await;
        for ((area, name, url, _), result) in all.into_iter().zip(results) {
            let place = format!("{name} at {}", url.origin().ascii_serialization());
            match result.unwrap_or_else(|_| {
                Err((
                    format!("no answer within {PATIENCE:?}"),
                    "let the network policy allow it, or mend its URL",
                ))
            }) {
                Ok(()) => self.ok(area, format!("{place} takes connections")),
                Err((cause, fix)) => self.add(Status::Fail, area, format!("{place}: {cause}"), fix),
            }
        }
    }
}

/// The error has its fix.
async fn connect(url: &Url, ca_file: Option<&Path>) -> Result<(), (String, &'static str)> {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let stream =
        TcpStream::connect((&*host, url.port_or_known_default().unwrap_or_default())).await;
    let stream = stream.map_err(|error| (error.to_string(), "start it, or mend its URL"))?;
    if url.scheme() == "https" {
        let untrusted = |cause: String| {
            (cause, "name its authority in `ca_file`, or see whether it speaks TLS at all")
        };
        let tls = client_config(Roots::of(url, ca_file)).map_err(|it| untrusted(it.brief()))?;
        let name = rustls::pki_types::ServerName::try_from(host)
            .map_err(|it| untrusted(it.to_string()))?;
        tokio_rustls::TlsConnector::from(Arc::new(tls))
            .connect(name, stream)
            .await
            .map_err(|it| untrusted(it.to_string()))?;
    }
    Ok(())
}

fn find(command: &Command) -> Result<PathBuf, Problem> {
    let path =
        command.environment()?.into_iter().rfind(|(name, _)| *name == "PATH").unwrap_or_default().1;
    let mut places = [command.program.clone()]
        .into_iter()
        .filter(|it| it.is_absolute())
        .chain(std::env::split_paths(&path).map(|it| it.join(&command.program)));
    let runs = |file: &PathBuf| {
        file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    match places.find(runs) {
        Some(_) if !command.cwd.is_dir() => {
            Err(Problem::error(format!("there is no folder {}", command.cwd.display())))
        }
        found => found.ok_or_else(|| {
            Problem::error(format!("there is no program {}", command.program.display()))
        }),
    }
}
