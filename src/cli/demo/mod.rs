//! `aegis demo`: the starter folder, a real gateway and real requests. All that it prints is read
//! back from the replies and the trace.

mod tool;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{Method, Request};
use http_body_util::BodyExt;
use serde_json::Value;

use super::{Failure, init};
use crate::config::{Config, Endpoint};
use crate::keys::{Keys, Layout};
use crate::server::Server;
use crate::source::Problem;
use crate::trace::{Stored, Verifier};
use crate::upstream::{self, BoxError, Client, tls::Roots};

const REFUNDS: &str = "/pay/refunds";
const NOTE: &str = "/v1/memory/profile/customer-7";

pub(super) fn run(out: &mut dyn Write) -> Result<(), Failure> {
    let folder = tempfile::tempdir().map_err(failed)?;
    let token = init::write(folder.path())?;
    let runtime = Server::runtime()?;
    let (tool, refunds) = runtime.block_on(tool::start()).map_err(failed)?;
    let mut config = Config::load(&folder.path().join("aegis.toml"))?;
    config.listen.set_port(0);
    config.admin_listen.set_port(0);
    for upstream in config.upstreams.values_mut() {
        if let Endpoint::Remote(remote) = &mut upstream.endpoint {
            remote.url = format!("http://{tool}").parse().map_err(failed)?;
        }
    }
    let layout = Layout(config.data_dir.clone());
    let server = Server::start(config, runtime).map_err(Failure::Problems)?;
    writeln!(out, "Aegis is on {}, in front of a payment API on {tool}.", server.listen)?;

    let client = upstream::client(Roots::None, Duration::from_secs(5))?;
    let mut agent = Agent { server: &server, client, token, layout: &layout, out };
    agent.step("A small refund", Method::POST, REFUNDS, r#"{"amount": 40, "to": "cus_7"}"#)?;
    agent.step("A bad refund", Method::POST, REFUNDS, r#"{"amount": 9000, "to": "cus_7"}"#)?;
    agent.step(
        "The same, with the amount as a string",
        Method::POST,
        REFUNDS,
        r#"{"amount": "9000", "to": "cus_7"}"#,
    )?;
    agent.step(
        "A memory write with an email address",
        Method::PUT,
        NOTE,
        r#"{"value": "Prefers mail to ana@example.com"}"#,
    )?;
    writeln!(
        agent.out,
        "   stored: {}",
        agent
            .send(Method::GET, NOTE, "")
            .map_err(failed)?
            .body
            .get("value")
            .unwrap_or(&Value::Null)
    )?;
    agent.step(
        "A rule on trial, in shadow mode",
        Method::POST,
        REFUNDS,
        r#"{"amount": 250, "to": "cus_7"}"#,
    )?;
    server.stop(std::future::pending());
    writeln!(out, "\nThe payment API got {} of the 4 refunds.", refunds.load(SeqCst))?;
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
    record: String,
    body: Value,
}

impl Agent<'_> {
    fn step(
        &mut self,
        title: &str,
        method: Method,
        path: &str,
        body: &'static str,
    ) -> Result<(), Failure> {
        writeln!(self.out, "\n{title}\n   {method} {path} {body}")?;
        let reply = self.send(method, path, body).map_err(failed)?;
        let record = self.record(&reply.record)?;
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

    fn send(&self, method: Method, path: &str, body: &'static str) -> Result<Reply, BoxError> {
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.server.listen));
        let request = request
            .header(AUTHORIZATION, format!("Bearer {}", self.token))
            .header(CONTENT_TYPE, "application/json");
        self.server.runtime.block_on(async {
            let (head, body) =
                self.client.request(request.body(upstream::full(body))?).await?.into_parts();
            let record = head
                .headers
                .get("aegis-record")
                .ok_or("the call could not be recorded")?
                .to_str()?
                .to_owned();
            Ok(Reply {
                status: head.status.as_u16(),
                record,
                body: serde_json::from_slice(&body.collect().await?.to_bytes())?,
            })
        })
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
    let verifier = Verifier::of(stored.origin(), &Keys::load(&layout.keys())?.signing);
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
    Ok(writeln!(out, "\nNext: `aegis init DIR` writes this setup for you to edit.")?)
}

fn failed(error: impl std::fmt::Display) -> Failure {
    Problem::error(format!("the demo failed: {error}")).into()
}
