//! Agents' JWTs and client certificates.

use std::io::{Read, Write};
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, SanType};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::harness::*;

fn prepare(source: &str, policies: &[&str]) -> Gateway {
    let issuer = format!(
        r#"issuers.idp = {{ issuer = "idp", audience = "aegis", agents."sa:billing" = "billing", {source} }}"#
    );
    Gateway::prepare(&issuer, policies)
}

fn with_file(more: &str, policies: &[&str]) -> (Gateway, Signer) {
    let (mut gateway, signer) =
        (prepare(&format!("jwks_file = \"keys.json\"{more}"), policies), Signer::new("1"));
    gateway.write("keys.json", signer.jwks());
    gateway.run();
    (gateway, signer)
}

fn call(gateway: &Gateway, token: &str) -> Reply {
    gateway.request_with(token, "GET /web/a").send()
}

#[test]
fn only_a_valid_jwt_is_an_agent() {
    let (gateway, signer) = with_file("", &[PERMIT_ALL]);
    for (token, why) in [
        (signer.token(json!({"exp": now() - 2})), "has expired"),
        (signer.token(json!({"exp": null})), "lacks"),
        (signer.token(json!({"nbf": now() + 300})), "not valid yet"),
        (signer.token(json!({"aud": "other"})), "another audience"),
        (signer.token(json!({"aud": null})), "lacks"),
        (signer.token(json!({"iss": "other"})), "no issuer"),
        (signer.token(json!({"sub": "billing"})), "none of its `agents`"),
        (signer.token_as("none", json!({})), "`algorithms`"),
        (signer.token_as("HS256", json!({})), "`algorithms`"),
        (signer.token_as("ES384", json!({})), "`algorithms`"),
        (signer.token_as("RS256", json!({})), "does not list"),
        (Signer::new("1").token(json!({})), "wrong signature"),
    ] {
        call(&gateway, &token).refused(401, why);
    }
    assert!(gateway.tool.seen().is_empty());
    let record = gateway
        .decision_of(&call(&gateway, &signer.token(json!({"aud": ["x", "aegis"]}))).expect(200));
    assert_eq!([&record["agent_id"], &record["credential"]], ["billing", "jwt:idp"]);
    assert!(!gateway.tool.last().headers.contains_key("authorization"));

    let brief = signer.token(json!({"exp": now() + 2}));
    eventually("a token that was checked before expires", || {
        (call(&gateway, &brief).status == 401).then_some(())
    });
}

#[test]
fn claims_give_groups_a_user_and_a_session() {
    let rule = r#"permit (principal in Group::"payers", action, resource) when { principal in Group::"finance" && context has user && context.user == "ana" };"#;
    let mapping = r#", groups_claim = "scope", groups."pay:write" = "payers", user_claim = "/act.for/id", session_claim = "sid""#;
    let (gateway, signer) = with_file(mapping, &[rule]);
    let token =
        |scope| signer.token(json!({"scope": scope, "act.for": {"id": "ana"}, "sid": "run-7"}));
    for scope in [json!("read pay:write"), json!(["read", "pay:write"])] {
        assert_eq!(
            gateway.decision_of(&call(&gateway, &token(scope)).expect(200))["groups"],
            json!(["payers"])
        );
    }
    call(&gateway, &token(json!(["payers"]))).expect(403);
    gateway
        .request_with(&token(json!("pay:write")), "GET /v1/sessions/run-8/web/a")
        .send()
        .coded(403, "out_of_scope");
}

#[test]
fn keys_rotate_in_a_file_and_a_bad_edit_keeps_the_last() {
    let ((gateway, old), new) = (with_file("", &[PERMIT_ALL]), Signer::new("2"));
    let token = old.token(json!({}));
    call(&gateway, &token).expect(200);
    gateway.write("keys.json", "{");
    eventually("the edit is seen", || gateway.logs().contains("no JWK set").then_some(()));
    call(&gateway, &token).expect(200);
    gateway.write("keys.json", new.jwks());
    eventually("the new key is taken", || {
        (call(&gateway, &new.token(json!({}))).status == 200).then_some(())
    });
    call(&gateway, &token).expect(401);
}

#[test]
fn keys_rotate_at_a_url_and_stay_while_it_is_down() {
    let (issuer, old, new) = (Tool::start(), Signer::new("1"), Signer::new("2"));
    issuer.answers(500, JSON, "{}");
    let mut gateway = prepare(
        &format!(
            "jwks_url = \"http://{}/keys\", jwks_token_file = \"billing.token\"",
            issuer.address
        ),
        &[PERMIT_ALL],
    );
    gateway.run();
    call(&gateway, &old.token(json!({}))).coded(503, "issuer_unavailable");
    issuer.answers(200, JSON, old.jwks());
    call(&gateway, &old.token(json!({}))).expect(200);
    assert_eq!(issuer.last().headers["authorization"], format!("Bearer {TOKEN}"));

    issuer.answers(500, JSON, "{}");
    let before = issuer.seen().len();
    assert_eq!(
        count(&at_once(30, |_| gateway.request_with(&new.token(json!({})), "GET /web/a")), 401),
        30
    );
    assert!(issuer.seen().len() < before + 10);
    call(&gateway, &old.token(json!({}))).expect(200);
    issuer.answers(200, JSON, new.jwks());
    call(&gateway, &new.token(json!({}))).expect(200);
}

fn authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// The reply's first line, or nothing if the handshake fails.
fn over_tls(
    gateway: &Gateway,
    issuer: &CertifiedIssuer<'_, KeyPair>,
    ids: &[&str],
    headers: &str,
) -> String {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(gateway.path("cert.pem")).unwrap()).unwrap();
    let config =
        rustls::ClientConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
    let (config, key) =
        (config.unwrap().with_root_certificates(roots), KeyPair::generate().unwrap());
    let mut params = CertificateParams::default();
    params.subject_alt_names = ids.iter().map(|id| SanType::URI(id.parse().unwrap())).collect();
    let chain = vec![params.signed_by(&key, issuer).unwrap().into()];
    let config = match ids {
        [] => config.with_no_client_auth(),
        _ => config
            .with_client_auth_cert(chain, PrivateKeyDer::try_from(key.serialize_der()).unwrap())
            .unwrap(),
    };
    let connection =
        rustls::ClientConnection::new(Arc::new(config), "127.0.0.1".try_into().unwrap());
    let mut stream = rustls::StreamOwned::new(
        connection.unwrap(),
        std::net::TcpStream::connect(&gateway.address).unwrap(),
    );
    let mut reply = String::new();
    let request = format!("GET /web/a HTTP/1.1\r\nhost: a\r\nconnection: close\r\n{headers}\r\n");
    let _ = stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut reply));
    reply.split(' ').nth(1).unwrap_or_default().to_owned()
}

#[test]
fn a_client_certificate_names_its_agent_and_its_authority_rotates() {
    const ID: &str = "spiffe://example.org/billing";
    let settings = format!(
        r#"tls = {{ cert_file = "cert.pem", key_file = "key.pem", client_ca_file = "ca.pem" }}
        agents.billing.spiffe_id = "{ID}"{PEOPLE}"#
    );
    let (mut gateway, (certificate, key), ours, foreign) =
        (Gateway::prepare(&settings, &[PERMIT_ALL]), certificate(), authority(), authority());
    [("cert.pem", certificate), ("key.pem", key), ("ca.pem", ours.pem())]
        .iter()
        .for_each(|(name, pem)| gateway.write(name, pem));
    gateway.run();
    let other = "x-api-key: other-token\r\n";
    let unknown = "spiffe://example.org/else";
    for (ids, headers, status) in [
        (&[ID][..], "", "200"),
        (&[unknown], "", "401"),
        (&[ID, unknown], "", "401"),
        (&[ID], other, "401"),
        (&[], "", "401"),
        (&[], other, "200"),
    ] {
        assert_eq!(over_tls(&gateway, &ours, ids, headers), status, "{ids:?} {headers}");
    }
    gateway.record_with(json!({"agent_id": "billing", "credential": "spiffe"}));
    assert_eq!(over_tls(&gateway, &foreign, &[ID], ""), "");
    gateway.write("ca.pem", foreign.pem());
    eventually("the new bundle is taken", || {
        (over_tls(&gateway, &foreign, &[ID], "") == "200").then_some(())
    });
}
