//! Checking a JWT. `jsonwebtoken` reads the token and its claims, and ring checks the signature.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, DecodingKeyKind, Validation};
use ring::signature::{self as ring_signature, RsaPublicKeyComponents, UnparsedPublicKey};
use serde::de::DeserializeOwned;

/// How far ahead of ours the issuer's clock may be, in seconds. An expiry gets no such grace.
const SKEW: u64 = 60;

/// The claims of a token that `key` has signed with `algorithm`, and that is valid now.
/// The error ends a sentence about the token.
pub(super) fn verify<T: DeserializeOwned>(
    token: &[u8],
    (key, algorithm): (&DecodingKey, Algorithm),
    issuer: Option<&str>,
    audience: &str,
) -> Result<T, &'static str> {
    static PROVIDER: CryptoProvider = CryptoProvider {
        signer_factory: |_, _| Err(ErrorKind::InvalidAlgorithm.into()),
        verifier_factory: |algorithm, key| Ok(Box::new(Ring(*algorithm, key.clone()))),
        key_utils: KeyUtils::new_unimplemented(),
    };
    let _installed_before = PROVIDER.install_default();

    let mut rules = Validation::new(algorithm);
    rules.set_audience(&[audience]);
    rules.set_required_spec_claims(&["exp", "aud"]);
    rules.iss = issuer.map(|issuer| [issuer.to_owned()].into());
    rules.required_spec_claims.extend(issuer.map(|_| "iss".to_owned()));
    (rules.validate_nbf, rules.leeway, rules.reject_tokens_expiring_in_less_than) =
        (true, SKEW, SKEW);
    let checked = jsonwebtoken::decode(token, key, &rules);
    checked.map(|token| token.claims).map_err(|error| match error.kind() {
        ErrorKind::ExpiredSignature => "has expired",
        ErrorKind::ImmatureSignature => "is not valid yet",
        ErrorKind::InvalidAudience => "is for another audience",
        ErrorKind::InvalidIssuer => "is from another issuer",
        ErrorKind::InvalidAlgorithm => "is signed with another algorithm",
        ErrorKind::InvalidSignature => WRONG_SIGNATURE,
        ErrorKind::MissingRequiredClaim(_) => "lacks `iss`, `aud` or `exp`",
        _ => "is malformed",
    })
}

pub(super) const WRONG_SIGNATURE: &str = "has a wrong signature";

struct Ring(Algorithm, DecodingKey);

impl JwtVerifier for Ring {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}

impl signature::Verifier<Vec<u8>> for Ring {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> Result<(), signature::Error> {
        let Self(algorithm, key) = self;
        let rsa = |parameters| match key.kind() {
            DecodingKeyKind::RsaModulusExponent { n, e } => {
                // Some issuers write the modulus with a leading zero.
                let n = n.strip_prefix(&[0]).unwrap_or(n);
                RsaPublicKeyComponents { n, e: &e[..] }
                    .verify(parameters, message, signature)
                    .is_ok()
            }
            DecodingKeyKind::SecretOrDer(_) => false,
        };
        let point = |curve| {
            let point = key.try_get_as_bytes().unwrap_or_default();
            UnparsedPublicKey::new(curve, point).verify(message, signature).is_ok()
        };
        let valid = match algorithm {
            _ if key.family() != algorithm.family() || key.family() == AlgorithmFamily::Hmac => {
                false
            }
            Algorithm::RS256 => rsa(&ring_signature::RSA_PKCS1_2048_8192_SHA256),
            Algorithm::RS384 => rsa(&ring_signature::RSA_PKCS1_2048_8192_SHA384),
            Algorithm::RS512 => rsa(&ring_signature::RSA_PKCS1_2048_8192_SHA512),
            Algorithm::PS256 => rsa(&ring_signature::RSA_PSS_2048_8192_SHA256),
            Algorithm::PS384 => rsa(&ring_signature::RSA_PSS_2048_8192_SHA384),
            Algorithm::PS512 => rsa(&ring_signature::RSA_PSS_2048_8192_SHA512),
            Algorithm::ES256 => point(&ring_signature::ECDSA_P256_SHA256_FIXED),
            Algorithm::ES384 => point(&ring_signature::ECDSA_P384_SHA384_FIXED),
            Algorithm::EdDSA => point(&ring_signature::ED25519),
            _ => false,
        };
        valid.then_some(()).ok_or_else(signature::Error::new)
    }
}
