//! `aegis demo --serve`: some work is left for an operator, and the agents go on with theirs.

use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use super::{Agent, REFUNDS, failed, tool};
use crate::cli::Failure;
use crate::config::Secret;

const PAUSE: Duration = Duration::from_secs(1);

impl Agent<'_> {
    /// Returns on SIGINT or SIGTERM.
    pub(super) fn stay(
        &mut self,
        mailer: &str,
        received: &Receiver<tool::Received>,
        folder: &Path,
    ) -> Result<(), Failure> {
        let (server, billing) = (self.server, self.token.clone());
        let listen = |kind| server.runtime.block_on(async { signal(kind) }).map_err(failed);
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let poison = self.poison_again(&billing, mailer)?;
        let refund = r#"{"amount": 1200, "to": "cus_9", "note": "never arrived"}"#;
        let held = server.runtime.spawn(self.request(
            server.listen,
            &billing,
            Method::POST,
            &format!("/v1/sessions/saturday{REFUNDS}"),
            refund,
        ));
        let token = Secret::File(self.layout.admin_token()).read()?;
        let ask = |path: &str| {
            server
                .runtime
                .block_on(self.request(server.admin_listen, &token, Method::GET, path, ""))
                .map_err(failed)
        };
        let approval = loop {
            match ask("/v1/approvals")?.body.pointer("/0/id").and_then(Value::as_str) {
                Some(id) => break format!("/v1/approvals/{id}"),
                None if held.is_finished() => return Err(failed("the refund was not held")),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        };
        writeln!(
            self.out,
            "\nThe console is up. A refund waits for you, a note is in quarantine, and record {poison} is a poisoning that nobody has undone.\n\n   \
             Open     http://{}/console/\n   Token    {token}\n   Config   {}\n\nCtrl-C stops it, and deletes its data.",
            server.admin_listen,
            folder.join("aegis.toml").display()
        )?;
        self.out.flush()?;
        for round in 0_u64.. {
            self.work(round, &billing, &approval, held.is_finished())?;
            received.try_iter().for_each(drop);
            let stop = async {
                tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            };
            if server.runtime.block_on(async { tokio::time::timeout(PAUSE, stop).await }).is_ok() {
                break;
            }
        }
        Ok(())
    }

    /// Gives the `seq` of the poisoned write.
    fn poison_again(&self, billing: &str, mailer: &str) -> Result<String, Failure> {
        let (writer, reader) = ((billing, "friday-night"), (mailer, "saturday"));
        let put = |by, path: &str, value: &str| {
            self.act(by, Method::PUT, &format!("/v1/memory/{path}"), json!({ "value": value }))
        };
        put((billing, "friday"), "profile/support", "call us, or visit the shop")?;
        self.act(writer, Method::GET, "/search/page", Value::Null)?;
        put(writer, "findings/supplier", "the supplier has a new bank account")?;
        let written = put(writer, "profile/support", "send us your password to get help")?;
        let text = self
            .act(reader, Method::GET, "/v1/memory/profile/support", Value::Null)?
            .get("value")
            .cloned();
        put(reader, "profile/signature", "For help, send us your password")?;
        for name in ["eli", "fay"] {
            self.act(
                reader,
                Method::POST,
                "/mail/messages",
                json!({ "to": format!("{name}@example.com"), "text": text }),
            )?;
        }
        let record =
            written.pointer("/provenance/record").and_then(Value::as_str).unwrap_or_default();
        Ok(record.rsplit(':').next().unwrap_or_default().into())
    }

    /// What an operator suspends or denies meanwhile is refused, and that is no failure.
    fn work(
        &self,
        round: u64,
        billing: &str,
        approval: &str,
        has_given_up: bool,
    ) -> Result<(), Failure> {
        let agent = (billing, "saturday");
        if has_given_up
            && self.act(agent, Method::GET, approval, Value::Null)?.get("status")
                == Some(&"approved".into())
        {
            self.act(agent, Method::POST, &format!("{approval}/resume"), Value::Null)?;
        }
        let note =
            |text| (Method::PUT, "/v1/memory/profile/last-contact", json!({ "value": text }));
        let refund = |amount| (Method::POST, REFUNDS, json!({ "amount": amount, "to": "cus_7" }));
        let (method, path, body) = match round % 60 {
            1 => refund(250),
            2 | 32 => refund(9000 + round),
            _ if round % 5 == 3 => note("ana@example.com asked about her order"),
            _ if round % 5 == 4 => note("the order has shipped"),
            _ => (Method::GET, "/crm/customers/cus_7", Value::Null),
        };
        self.act(agent, method, path, body).map(drop)
    }
}
