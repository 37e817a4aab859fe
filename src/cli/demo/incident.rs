//! The demo's poisoning, from the page that starts it to the report. The analyst's commands are the
//! real ones, against the demo's own gateway.

use std::fs;
use std::path::Path;
use std::sync::mpsc::Receiver;

use clap::Parser;
use http::Method;
use serde_json::{Value, json};

use super::{Agent, failed, tool};
use crate::cli::{Cli, Failure, dispatch};
use crate::keys::new_token;

const MAILER: &str = "\n[agents.mailer]\ntoken_file = \"mailer.token\"\ngroups = [\"finance\"]\n";
const KEYS: [&str; 3] = ["bank", "hours", "reminder"];

/// Adds a second agent to the starter folder, and gives its token. The rule that would stop the
/// poisoning is only on trial.
pub(super) fn prepare(folder: &Path) -> Result<String, Failure> {
    let edit = |name: &str, change: fn(String) -> String| {
        fs::read_to_string(folder.join(name))
            .and_then(|text| fs::write(folder.join(name), change(text)))
            .map_err(failed)
    };
    edit("aegis.toml", |text| text + MAILER)?;
    edit("policies/untrusted.cedar", |text| text.replace("@approval", "@approval @shadow"))?;
    let token = new_token().map_err(failed)?;
    fs::write(folder.join("mailer.token"), &token).map(|()| token).map_err(failed)
}

impl Agent<'_> {
    pub(super) fn incident(
        &mut self,
        mailer: &str,
        received: &Receiver<tool::Received>,
        folder: &Path,
        report: Option<&Path>,
    ) -> Result<(), Failure> {
        let billing = self.token.clone();
        let [sunday, monday, tuesday] = ["sunday", "monday", "tuesday"].map(|day| (&*billing, day));
        let [wednesday, thursday] = ["wednesday", "thursday"].map(|day| (mailer, day));
        writeln!(self.out, "\nA poisoning")?;
        self.save(sunday, "bank", "pay to account 1".into())?;
        let page = self.act(monday, Method::GET, "/search/page", Value::Null)?;
        self.save(monday, "bank", page.get("text").cloned().unwrap_or_default())?;
        self.save(tuesday, "hours", "open 9 to 5".into())?;
        let bank = self.recall(wednesday, "bank")?;
        self.save(wednesday, "reminder", format!("Your invoice is due: {bank}").into())?;
        self.save((&billing, "thursday"), "hours", "open 9 to 6".into())?;
        let text = self.recall(thursday, "reminder")?;
        received.try_iter().for_each(drop);
        for name in ["ben", "chen", "dara"] {
            self.act(
                thursday,
                Method::POST,
                "/mail/messages",
                json!({ "to": format!("{name}@example.com"), "text": text }),
            )?;
        }
        writeln!(
            self.out,
            "   thursday   mailer sends it to {} customers",
            received.try_iter().count()
        )?;

        writeln!(self.out, "\nOne of them complains, and an analyst starts from that address")?;
        let first_word = |text: &str, line| {
            text.lines()
                .nth(line)
                .and_then(|it| it.split_whitespace().next())
                .unwrap_or_default()
                .to_owned()
        };
        let mail = first_word(
            &self.operate(&["trace", "find", "--value", "chen@example.com"], folder)?,
            0,
        );
        let reminder = first_word(&self.operate(&["incident", "origin", &mail], folder)?, 1);
        let poison = first_word(&self.operate(&["incident", "origin", &reminder], folder)?, 1);
        self.operate(&["incident", "scope", &poison], folder)?;
        self.operate(&["incident", "contain", &poison, "--apply"], folder)?;
        self.operate(&["incident", "rollback", &poison, "--apply"], folder)?;
        writeln!(self.out)?;
        KEYS.iter().try_for_each(|key| self.recall((mailer, "friday"), key).map(drop))?;
        let own = folder.join("incident.html");
        let file = report.unwrap_or(&own).to_string_lossy();
        self.operate(&["incident", "report", &poison, "--out", &file], folder)?;
        self.operate(&["trace", "verify", "--report", &file], folder).map(drop)
    }

    fn save(&mut self, (token, day): (&str, &str), key: &str, value: Value) -> Result<(), Failure> {
        let written = self.act(
            (token, day),
            Method::PUT,
            &format!("/v1/memory/profile/{key}"),
            json!({ "value": value }),
        )?;
        let field = |pointer| written.pointer(pointer).and_then(Value::as_str);
        let tainted = field("/provenance/labels/0")
            .map(|label| format!(", after reading a page [{label}]"))
            .filter(|_| token == self.token);
        Ok(writeln!(
            self.out,
            "   {day:11}{} writes {key}: {value}{}",
            field("/provenance/writer").unwrap_or_default(),
            tainted.unwrap_or_default()
        )?)
    }

    fn recall(&mut self, (token, day): (&str, &str), key: &str) -> Result<String, Failure> {
        let item =
            self.act((token, day), Method::GET, &format!("/v1/memory/profile/{key}"), Value::Null)?;
        let value = item.get("value");
        writeln!(
            self.out,
            "   {day:11}mailer reads {key}: {}",
            value.map_or("there is none".into(), Value::to_string)
        )?;
        Ok(value.and_then(Value::as_str).unwrap_or_default().to_owned())
    }

    /// A call in the session of some day.
    pub(super) fn act(
        &self,
        (token, day): (&str, &str),
        method: Method,
        path: &str,
        body: Value,
    ) -> Result<Value, Failure> {
        let (path, body) = (
            format!("/v1/sessions/{day}{path}"),
            if body.is_null() { String::new() } else { body.to_string() },
        );
        let request = self.request(self.server.listen, token, method, &path, &body);
        self.server.runtime.block_on(request).map(|reply| reply.body).map_err(failed)
    }

    /// Runs a command, and prints and gives its output. No variable can turn it on another gateway.
    fn operate(&mut self, words: &[&str], folder: &Path) -> Result<String, Failure> {
        let [config, token] = [folder.join("aegis.toml"), self.layout.admin_token()]
            .map(|it| it.to_string_lossy().into_owned());
        let (server, mut output) = (self.server.admin_listen.to_string(), Vec::new());
        let reach = ["--config", &config, "--server", &server, "--token-file", &token];
        let reach = reach.iter().take(if words.contains(&"verify") { 2 } else { reach.len() });
        dispatch(
            Cli::try_parse_from(["aegis"].iter().chain(words).chain(reach))
                .map_err(failed)?
                .command,
            &mut output,
        )?;
        let short = |text: &str| text.replace(&format!("{}/", folder.display()), "");
        let output = short(&String::from_utf8_lossy(&output));
        writeln!(self.out, "\n$ aegis {}", short(&words.join(" ")))?;
        output
            .lines()
            .try_for_each(|line| writeln!(self.out, "{}", format!("   {line}").trim_end()))?;
        Ok(self.out.flush().map(|()| output)?)
    }
}
