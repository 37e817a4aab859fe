//! TLS settings for both sides, on ring.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::config::Tls;
use crate::source::{Problem, read_text};

/// What a client trusts.
#[derive(Clone, Copy, Debug)]
pub enum Roots<'a> {
    /// Nothing: the URL is plain HTTP.
    None,
    System,
    /// Only the authorities in this file.
    File(&'a Path),
}

impl<'a> Roots<'a> {
    pub fn of(url: &url::Url, ca_file: Option<&'a Path>) -> Self {
        if url.scheme() == "https" { ca_file.map_or(Self::System, Self::File) } else { Self::None }
    }
}

pub fn client_config(roots: Roots<'_>) -> Result<ClientConfig, Problem> {
    static SYSTEM: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(store)
    });
    let mut store = RootCertStore::empty();
    let store = match roots {
        Roots::None => Arc::new(store),
        Roots::System if SYSTEM.is_empty() => {
            let problem = Problem::error(
                "this system has no trusted certificates, so no HTTPS server can be checked",
            );
            return Err(problem.help("install the ca-certificates package, or set `ca_file`"));
        }
        Roots::System => SYSTEM.clone(),
        Roots::File(path) => {
            certificates(path)?
                .into_iter()
                .try_for_each(|ca| store.add(ca))
                .map_err(|e| unusable(path, &e))?;
            Arc::new(store)
        }
    };
    let builder = ClientConfig::builder_with_provider(provider());
    let builder =
        builder.with_safe_default_protocol_versions().map_err(|e| Problem::error(e.to_string()))?;
    Ok(builder.with_root_certificates(store).with_no_client_auth())
}

pub fn server_config(Tls { cert_file, key_file }: &Tls) -> Result<ServerConfig, Problem> {
    let key = PrivateKeyDer::from_pem_slice(pem(key_file)?.as_bytes())
        .map_err(|_| unusable(key_file, &"it holds no unencrypted PEM private key"))?;
    let chain = certificates(cert_file)?;
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
        .map_err(|error| unusable(cert_file, &error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(config)
}

#[allow(
    deprecated,
    reason = "rustls steers users to aws-lc for post-quantum key exchange; ring is our one provider"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Problem> {
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem(path)?.as_bytes()).collect();
    all.ok()
        .filter(|all| !all.is_empty())
        .ok_or_else(|| unusable(path, &"it holds no PEM certificate"))
}

fn pem(path: &Path) -> Result<String, Problem> {
    let text = read_text(path).map_err(|error| unusable(path, &error))?;
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect())
}

fn unusable(path: &Path, cause: &dyn std::fmt::Display) -> Problem {
    Problem::error(format!("cannot use {}: {cause}", path.display()))
}
