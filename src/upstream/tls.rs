//! TLS settings for both sides, on ring.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig};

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
    /// Only the first certificate in this file, under any name: that of a listener of our own.
    Own(&'a Path),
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
    let store = match roots {
        Roots::None | Roots::Own(_) => Arc::new(RootCertStore::empty()),
        Roots::System if SYSTEM.is_empty() => {
            let problem = Problem::error(
                "this system has no trusted certificates, so no HTTPS server can be checked",
            );
            return Err(problem.help("install the ca-certificates package, or set `ca_file`"));
        }
        Roots::System => SYSTEM.clone(),
        Roots::File(path) => authorities(path)?,
    };
    let builder = ClientConfig::builder_with_provider(provider());
    let builder =
        builder.with_safe_default_protocol_versions().map_err(|e| Problem::error(e.to_string()))?;
    let Roots::Own(path) = roots else {
        return Ok(builder.with_root_certificates(store).with_no_client_auth());
    };
    let pinned = Pinned(certificates(path)?, provider().signature_verification_algorithms);
    Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(pinned)).with_no_client_auth())
}

/// A command reaches its own gateway by an address that the certificate need not name.
#[derive(Debug)]
struct Pinned(Vec<CertificateDer<'static>>, WebPkiSupportedAlgorithms);

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        given: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let is_own = self.0.first().is_some_and(|own| own == given);
        is_own
            .then(ServerCertVerified::assertion)
            .ok_or(rustls::CertificateError::UnknownIssuer.into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signed, &self.1)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signed, &self.1)
    }

    fn supported_verify_schemes(&self) -> Vec<rustls::SignatureScheme> {
        self.1.supported_schemes()
    }
}

pub fn server_config(
    Tls { cert_file, key_file, client_ca_file }: &Tls,
) -> Result<ServerConfig, Problem> {
    let key = PrivateKeyDer::from_pem_slice(pem(key_file)?.as_bytes())
        .map_err(|_| unusable(key_file, &"it holds no unencrypted PEM private key"))?;
    let chain = certificates(cert_file)?;
    let clients = match client_ca_file {
        // An agent without a certificate can still send a token.
        Some(path) => WebPkiClientVerifier::builder_with_provider(authorities(path)?, provider())
            .allow_unauthenticated()
            .build()
            .map_err(|error| unusable(path, &error))?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_client_cert_verifier(clients).with_single_cert(chain, key))
        .map_err(|error| unusable(cert_file, &error))?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // A resumed session would outlive the certificate that it was made with.
    if client_ca_file.is_some() {
        (config.session_storage, config.send_tls13_tickets) =
            (Arc::new(NoServerSessionStorage {}), 0);
    }
    Ok(config)
}

/// The SPIFFE id of a verified client certificate, which must have no other URI.
pub fn spiffe_id(connection: &rustls::ServerConnection) -> Option<Arc<str>> {
    let certificate =
        webpki::EndEntityCert::try_from(connection.peer_certificates()?.first()?).ok()?;
    let mut uris = certificate.valid_uri_names();
    uris.next().filter(|uri| uri.starts_with("spiffe://") && uris.next().is_none()).map(Arc::from)
}

fn authorities(path: &Path) -> Result<Arc<RootCertStore>, Problem> {
    let mut store = RootCertStore::empty();
    let added = certificates(path)?.into_iter().try_for_each(|ca| store.add(ca));
    added.map(|()| store.into()).map_err(|error| unusable(path, &error))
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
