//! `aegis demo`: the starter folder, a real gateway and real requests. All that it prints is read
//! back from the replies and the trace.

mod incident;
mod stay;
mod tool;

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use serde_json::Value;

use super::{Failure, count, init};
use crate::config::{Config, Endpoint, Secret};
use crate::keys::{Keys, Layout};
use crate::server::Server;
use crate::source::Problem;
use crate::trace::Stored;
use crate::upstream::{self, BoxError, Client, tls::Roots};

const REFUNDS: &str = "/pay/refunds";
const PATIENCE: Duration = Duration::from_secs(60);
const NOTE: &str = "/v1/memory/profile/customer-7";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Keep the incident's report in this HTML file
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Afterwards, leave the console up with the demo's data until Ctrl-C
    #[arg(long)]
    serve: bool,
    /// Its port on 127.0.0.1; left out, any that is free
    #[arg(long, requires = "serve")]
    port: Option<u16>,
}

pub(super) fn run(
    Arguments { report, serve, port }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let folder = tempfile::tempdir().map_err(failed)?;
    let (token, mailer) = (
        init::write(folder.path(), clap::ValueEnum::value_variants())?,
        incident::prepare(folder.path())?,
    );
    let runtime = Server::runtime()?;
    let (tool, received) = runtime.block_on(tool::start()).map_err(failed)?;
    let mut config = Config::load(&folder.path().join("aegis.toml"))?;
    config.listen.set_port(0);
    config.admin_listen.set_port(port.unwrap_or_default());
    for upstream in config.upstreams.values_mut() {
        if let Endpoint::Remote(remote) = &mut upstream.endpoint {
            remote.url = format!("http://{tool}").parse().map_err(failed)?;
        }
    }
    let layout = Layout(config.data_dir.clone());
    let server = Server::start(config, runtime).map_err(Failure::Problems)?;
    writeln!(out, "Aegis is on {}, in front of tools on {tool}.", server.listen)?;

    let client = upstream::client(Roots::None, Duration::from_secs(5))?;
    let mut agent = Agent { server: &server, client, token, layout: &layout, out };
    agent.refund(&received)?;
    agent.large_refund(&received)?;
    agent.remember()?;
    agent.write_to_customer(&received)?;
    agent.incident(&mailer, &received, folder.path(), report.as_deref())?;
    if *serve {
        agent.stay(&mailer, &received, folder.path())?;
        server.stop(std::future::pending());
        return Ok(());
    }
    server.stop(std::future::pending());
    tamper(&layout, &folder.path().join("copy"), out)
}

struct Agent<'a> {
    server: &'a Server,
    client: Client,
    token: String,
    layout: &'a Layout,
    out: &'a mut dyn Write,
}

struct Reply {
    status: u16,
    record: Option<String>,
    body: Value,
}

impl Agent<'_> {
    fn refund(&mut self, received: &Receiver<tool::Received>) -> Result<(), Failure> {
        let refunds = [
            ("A small refund", r#"{"amount": 40, "to": "cus_7"}"#),
            ("A bad refund", r#"{"amount": 9000, "to": "cus_7"}"#),
            ("The same, with the amount as a string", r#"{"amount": "9000", "to": "cus_7"}"#),
            ("A rule on trial, in shadow mode", r#"{"amount": 250, "to": "cus_7"}"#),
        ];
        for (title, body) in refunds {
            self.step(title, Method::POST, REFUNDS, body)?;
        }
        let (got, sent) = (received.try_iter().count(), refunds.len());
        Ok(writeln!(self.out, "\nThe payment API got {got} of the {sent} refunds.")?)
    }

    /// The agent waits while an operator approves, and then tries to have it sent again.
    fn large_refund(&mut self, received: &Receiver<tool::Received>) -> Result<(), Failure> {
        let body = r#"{"amount": 900, "to": "cus_7", "note": "damaged"}"#;
        writeln!(self.out, "\nA refund that needs a person\n   POST {REFUNDS} {body}")?;
        let held = self.server.runtime.spawn(self.request(
            self.server.listen,
            &self.token,
            Method::POST,
            REFUNDS,
            body,
        ));
        let token = Secret::File(self.layout.admin_token()).read()?;
        let operate = |method, path: &str, body| {
            let request = self.request(self.server.admin_listen, &token, method, path, body);
            self.server.runtime.block_on(request).map(|reply| reply.body).map_err(failed)
        };
        let approval = loop {
            match operate(Method::GET, "/v1/approvals", "")?.get_mut(0) {
                Some(approval) => break approval.take(),
                None if held.is_finished() => return Err(failed("the refund was not held")),
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        };
        let text = |name| approval.get(name).and_then(Value::as_str).unwrap_or_default();
        let (id, sent) = (text("id"), received.try_iter().count());
        operate(
            Method::POST,
            &format!("/v1/approvals/{id}/approve"),
            r#"{"comment": "checked the order"}"#,
        )?;
        writeln!(self.out, "   held as {id}: {}\n   an operator approves it", text("reason"))?;
        let reply = self.server.runtime.block_on(held).map_err(failed)?.map_err(failed)?;
        self.report(&reply)?;
        self.step(
            "The agent tries to use the approval again",
            Method::POST,
            &format!("/v1/approvals/{id}/resume"),
            "",
        )?;
        let got = received.try_iter().count();
        Ok(writeln!(
            self.out,
            "\nThe payment API got that refund {} before the approval, and {} after it.",
            count(sent, "time", "times"),
            count(got, "time", "times")
        )?)
    }

    fn remember(&mut self) -> Result<(), Failure> {
        let note = r#"{"value": "Prefers mail to ana@example.com"}"#;
        self.step("A memory write with an email address", Method::PUT, NOTE, note)?;
        let stored = self.send(Method::GET, NOTE, "").map_err(failed)?.body;
        Ok(writeln!(self.out, "   stored: {}", stored.get("value").unwrap_or(&Value::Null))?)
    }

    /// The agent sends on whatever it was given for the address, and never sees the real one.
    fn write_to_customer(&mut self, received: &Receiver<tool::Received>) -> Result<(), Failure> {
        let customer = self.step(
            "The agent reads a customer's record",
            Method::GET,
            "/crm/customers/cus_7",
            "",
        )?;
        writeln!(self.out, "   the agent sees: {customer}")?;
        let address = customer.get("email").unwrap_or(&Value::Null);
        let last = || received.try_iter().last().unwrap_or_default().1;

        let mail = format!(r#"{{"to": {address}, "text": "Your refund is on its way."}}"#);
        let answer =
            self.step("It sends mail to the handle", Method::POST, "/mail/messages", &mail)?;
        writeln!(self.out, "   the mail tool got: {}\n   the agent sees: {answer}", last())?;

        let query = format!(r#"{{"query": {address}}}"#);
        self.step(
            "It sends the same handle to a search tool",
            Method::POST,
            "/search/web",
            &query,
        )?;
        Ok(writeln!(self.out, "   the search tool got: {}", last())?)
    }

    /// Gives the reply's body.
    fn step(
        &mut self,
        title: &str,
        method: Method,
        path: &str,
        body: &str,
    ) -> Result<Value, Failure> {
        writeln!(self.out, "\n{title}\n   {}", format!("{method} {path} {body}").trim_end())?;
        let reply = self.send(method, path, body).map_err(failed)?;
        self.report(&reply).map(|()| reply.body)
    }

    fn report(&mut self, reply: &Reply) -> Result<(), Failure> {
        let record = self.record(
            reply.record.as_deref().ok_or_else(|| failed("the call could not be recorded"))?,
        )?;
        let text = |pointer| record.pointer(pointer).and_then(Value::as_str);
        writeln!(
            self.out,
            "   {} {}: {}",
            reply.status,
            text("/decision").unwrap_or_default(),
            text("/reason").unwrap_or_default()
        )?;
        if let Some((policy, decision)) = text("/shadow/policy_ids/0").zip(text("/shadow/decision"))
            && Some(decision) != text("/decision")
        {
            writeln!(self.out, "   shadow: policy `{policy}` would {decision} it")?;
        }
        Ok(self.out.flush()?)
    }

    fn send(&self, method: Method, path: &str, body: &str) -> Result<Reply, BoxError> {
        self.server.runtime.block_on(self.request(
            self.server.listen,
            &self.token,
            method,
            path,
            body,
        ))
    }

    fn request(
        &self,
        to: SocketAddr,
        token: &str,
        method: Method,
        path: &str,
        body: &str,
    ) -> impl Future<Output = Result<Reply, BoxError>> + use<> {
        let request = Request::builder().method(method).uri(format!("http://{to}{path}"));
        let request = request
            .header(AUTHORIZATION, format!("Bearer {token}"))
            .header(CONTENT_TYPE, "application/json");
        let (request, client) =
            (request.body(upstream::full(body.to_owned())), self.client.clone());
        async move {
            let (head, body) =
                upstream::fetch(&client, request?, PATIENCE, 1 << 20).await?.into_parts();
            let record =
                head.headers.get("aegis-record").and_then(|id| id.to_str().ok()).map(str::to_owned);
            Ok(Reply { status: head.status.as_u16(), record, body: serde_json::from_slice(&body)? })
        }
    }

    fn record(&self, id: &str) -> Result<Value, Failure> {
        let mut walk = Stored::open(self.layout.trace())?.walk()?;
        while walk.advance()? {
            if let Some(record) =
                walk.records().find(|record| id.ends_with(&format!(":{}", record.seq)))
            {
                return serde_json::from_slice(record.bytes).map_err(failed);
            }
        }
        Err(failed(format!("the trace lacks the record {id}")))
    }
}

/// Verifies the trace, then turns a denial into an allowance in a copy and verifies that.
fn tamper(layout: &Layout, copy: &Path, out: &mut dyn Write) -> Result<(), Failure> {
    let stored = Stored::open(layout.trace())?;
    let verifier = stored.signer(&Keys::load(&layout.keys(), None)?).0;
    let size = stored.verify(&verifier, None)?.checkpoint().size;
    writeln!(out, "\nVerifying the trace\n   ok: {size} records, whole and signed")?;

    let copy = Layout::trace_at(copy.to_owned());
    let altered = fs::read_to_string(layout.trace().file(0)).map_err(failed)?.replacen(
        r#""decision":"deny""#,
        r#""decision":"allow""#,
        1,
    );
    fs::create_dir(&copy.path).and_then(|()| fs::write(copy.file(0), altered)).map_err(failed)?;
    let Err(fault) = Stored::open(copy).and_then(|stored| stored.verify(&verifier, None)) else {
        return Err(failed("an altered trace passed verification"));
    };
    let fault = fault.to_string();
    writeln!(
        out,
        "\nVerifying a copy with one \"deny\" changed to \"allow\"\n   failed: {}",
        fault.split(':').next().unwrap_or_default()
    )?;
    Ok(writeln!(
        out,
        "\nNext: `aegis demo --serve` shows this in the console, and `aegis init DIR` writes the setup for you to edit."
    )?)
}

fn failed(error: impl std::fmt::Display) -> Failure {
    Problem::error(format!("the demo failed: {error}")).into()
}
