//! A key that signs JWTs. tests/interop has those of real issuers and libraries.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING as ES256, EcdsaKeyPair, KeyPair};
use serde_json::{Value, json};

pub struct Signer(EcdsaKeyPair, &'static str);

impl Signer {
    pub fn new(id: &'static str) -> Self {
        let pkcs8 = EcdsaKeyPair::generate_pkcs8(&ES256, &SystemRandom::new()).unwrap();
        Self(EcdsaKeyPair::from_pkcs8(&ES256, pkcs8.as_ref(), &SystemRandom::new()).unwrap(), id)
    }

    pub fn jwks(&self) -> String {
        let [x, y] = [1..33, 33..65].map(|half| BASE64.encode(&self.0.public_key().as_ref()[half]));
        let unusable = json!({"kty": "oct", "k": "c2VjcmV0"});
        json!({"keys": [unusable, {"kty": "EC", "crv": "P-256", "kid": self.1, "x": x, "y": y}]})
            .to_string()
    }

    /// A valid token, but for `claims`. One that is null is left out.
    pub fn token(&self, claims: Value) -> String {
        self.token_as("ES256", claims)
    }

    pub fn token_as(&self, algorithm: &str, claims: Value) -> String {
        let mut all =
            json!({"iss": "idp", "aud": "aegis", "sub": "sa:billing", "exp": now() + 600});
        all.as_object_mut().unwrap().extend(claims.as_object().unwrap().clone());
        all.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let signed = [json!({"alg": algorithm, "kid": self.1}), all]
            .map(|json| BASE64.encode(json.to_string()))
            .join(".");
        let signature = self.0.sign(&SystemRandom::new(), signed.as_bytes()).unwrap();
        format!(
            "{signed}.{}",
            if algorithm == "none" { String::new() } else { BASE64.encode(signature) }
        )
    }
}

pub fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}
