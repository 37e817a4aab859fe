//! Vault's transit engine as the master of the keys. It is asked at a start and for a rewrap.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::config::{self, Login};
use crate::keys::Wrapper;
use crate::source::Problem;
use crate::upstream::{self, Client, full, tls::Roots};

const TIMEOUT: Duration = Duration::from_secs(10);

pub(super) struct Vault(pub config::Vault);

impl Wrapper for Vault {
    fn wrap(&self, secret: &[u8; 32]) -> Result<String, Problem> {
        self.transit(
            "encrypt",
            &json!({ "plaintext": BASE64_STANDARD.encode(secret) }),
            "/data/ciphertext",
        )
    }

    fn unwrap(&self, wrapped: &str) -> Result<[u8; 32], Problem> {
        if !wrapped.starts_with("vault:") {
            let problem = Problem::error("a master key wraps these keys, and not Vault");
            return Err(problem.help("`aegis keys rewrap --from FILE` changes that"));
        }
        let plain =
            self.transit("decrypt", &json!({ "ciphertext": wrapped }), "/data/plaintext")?;
        let secret = BASE64_STANDARD.decode(plain).ok().and_then(|it| it.try_into().ok());
        secret.ok_or_else(|| self.failure("what it gave is no key"))
    }
}

impl Vault {
    /// It has a thread and a runtime of its own, since keys are opened in and outside of others.
    fn transit(&self, operation: &str, body: &Value, wanted: &str) -> Result<String, Problem> {
        let config::Vault { url, ca_file, mount, key, login, .. } = &self.0;
        let ask = async {
            let client = upstream::client(Roots::of(url, ca_file.as_deref()), TIMEOUT)?;
            let token = match login {
                Login::Token(token) => token.read()?,
                Login::Kubernetes { mount, role, jwt } => {
                    let (path, body) = (
                        format!("auth/{mount}/login"),
                        json!({ "role": role, "jwt": jwt.read()? }),
                    );
                    self.post(&client, (&path, None), &body, "/auth/client_token").await?
                }
            };
            self.post(&client, (&format!("{mount}/{operation}/{key}"), Some(&token)), body, wanted)
                .await
        };
        let run = || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            runtime.map_err(|error| self.failure(&error.to_string()))?.block_on(ask)
        };
        std::thread::scope(|scope| scope.spawn(run).join())
            .map_err(|_| self.failure("its client failed"))?
    }

    async fn post(
        &self,
        client: &Client,
        (path, token): (&str, Option<&str>),
        body: &Value,
        wanted: &str,
    ) -> Result<String, Problem> {
        let mut request =
            http::Request::post(format!("{}/v1/{path}", self.0.url.as_str().trim_end_matches('/')));
        for (name, value) in
            [("x-vault-token", token), ("x-vault-namespace", self.0.namespace.as_deref())]
        {
            if let Some(value) = value {
                request = request.header(name, value.trim());
            }
        }
        let request =
            request.body(full(body.to_string())).map_err(|it| self.failure(&it.to_string()))?;
        let reply = upstream::fetch(client, request, TIMEOUT, 1 << 20)
            .await
            .map_err(|it| self.failure(&it))?;
        let answer: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let text = |pointer| answer.pointer(pointer).and_then(Value::as_str);
        text(wanted).filter(|_| reply.status().is_success()).map(str::to_owned).ok_or_else(|| {
            let said = text("/errors/0")
                .unwrap_or_default()
                .split_whitespace()
                .collect::<Vec<_>>()
                .join(" ");
            self.failure(&format!("it answered {} to {path}: {said:.200}", reply.status().as_u16()))
        })
    }

    fn failure(&self, cause: &str) -> Problem {
        Problem::error(format!(
            "cannot use Vault at {}: {cause}",
            self.0.url.origin().ascii_serialization()
        ))
    }
}
