//! How commands reach the admin API: on another machine, on this one, or with no gateway running.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::runtime::Runtime;

use super::progress::Progress;
use super::{ConfigFile, Failure, usage};
pub(super) use crate::approval::printable;
use crate::config::{Secret, Whereabouts};
use crate::identity::is_loopback;
use crate::keys::{DataFolder, Layout};
use crate::server::{Server, Unattended};
use crate::source::Problem;
use crate::upstream::{self, Body, Client, boxed, full, tls::Roots};

const TOKEN_VARIABLE: &str = "AEGIS_OPERATOR_TOKEN";
/// For a gateway that is starting or stopping, or for another command.
const PATIENCE: Duration = Duration::from_secs(10);
/// Compacting, or reading a long trace, takes a while.
const TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(clap::Args)]
#[command(next_help_heading = "Reaching the gateway")]
pub(super) struct Reach {
    #[command(flatten)]
    pub config: ConfigFile,
    /// The admin listener of a gateway elsewhere, such as https://aegis.internal:7071
    #[arg(long, value_name = "URL", env = "AEGIS_SERVER", value_parser = server)]
    pub server: Option<url::Url>,
    /// Your operator token; left out, $AEGIS_OPERATOR_TOKEN or else the data folder's admin.token
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// The authorities to trust for an https:// server
    #[arg(long, value_name = "FILE", requires = "server")]
    ca_file: Option<PathBuf>,
}

fn server(text: &str) -> Result<url::Url, &'static str> {
    let text = if text.contains("://") {
        text.trim().to_owned()
    } else {
        format!("http://{}", text.trim())
    };
    (url::Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https")))
        .ok_or("expected a URL that starts with http:// or https://")
}

pub(super) struct Admin {
    link: Link,
    token: String,
    runtime: Runtime,
}

enum Link {
    Http(Box<Client>, String),
    Unattended(Unattended),
}

/// One object of a listing. Its numbers stay as they were written.
pub(super) struct Row(BTreeMap<String, Box<RawValue>>);

impl Reach {
    pub fn connect(&self) -> Result<Admin, Failure> {
        self.reach(false)
    }

    /// For what is needed to set a gateway up, before its first start.
    pub fn connect_or_create(&self) -> Result<Admin, Failure> {
        self.reach(true)
    }

    fn reach(&self, may_create: bool) -> Result<Admin, Failure> {
        let runtime = Server::runtime()?;
        let given = (self.token_file.clone().map(Secret::File)).or_else(|| {
            std::env::var_os(TOKEN_VARIABLE).map(|_| Secret::Env(TOKEN_VARIABLE.into()))
        });
        let place = || Whereabouts::read(&self.config.config);
        let first = || Secret::File(Layout(place().data_dir).admin_token());
        let (link, token) = match (&self.server, given) {
            (None, given) => {
                (self.local(&place(), may_create, &runtime)?, given.unwrap_or_else(first))
            }
            (Some(url), Some(given)) => {
                (http(url, Roots::of(url, self.ca_file.as_deref()))?, given)
            }
            // This folder's token is not for another machine to see.
            (Some(url), None) if is_loopback(url.authority()) && self.config.config.is_file() => {
                (http(url, Roots::of(url, self.ca_file.as_deref()))?, first())
            }
            _ => {
                return Err(usage(format!(
                    "--server needs your operator token, in --token-file or ${TOKEN_VARIABLE}"
                )));
            }
        };
        Ok(Admin { link, token: token.read()?, runtime })
    }

    /// A running gateway is reached even if the config has a mistake in it by now.
    fn local(
        &self,
        place: &Whereabouts,
        may_create: bool,
        runtime: &Runtime,
    ) -> Result<Link, Failure> {
        let (layout, started) = (Layout(place.data_dir.clone()), Instant::now());
        match self.config.load() {
            Err(failure) if place.is_doubtful || layout.running_gateway().is_none() => {
                return Err(failure);
            }
            Err(_) => note(&format!(
                "the config cannot be read; reaching the gateway that runs from {}",
                layout.0.display()
            )),
            Ok(_) => {}
        }
        loop {
            if let Some([_, admin]) =
                layout.running_gateway().filter(|_| self.config.config.is_file())
            {
                let own = place.admin_certificate.as_deref();
                let (scheme, roots) =
                    own.map_or(("http", Roots::None), |file| ("https", Roots::Own(file)));
                return Ok(http(
                    &server(&format!("{scheme}://{admin}")).map_err(Problem::error)?,
                    roots,
                )?);
            }
            let (config, folder) = (self.config.load()?, layout.0.display());
            // A copy of the config must not pass for the gateway that runs from the original.
            if !may_create && !layout.keys().exists() {
                let problem = Problem::error(format!(
                    "no gateway has ever run from {folder}, so nothing was done"
                ));
                return Err(problem.help("reach one that runs elsewhere with --server").into());
            }
            if config.postgres.is_some() && !(layout.is_in_use() && started.elapsed() <= PATIENCE) {
                let problem = Problem::error(format!(
                    "no gateway is running from {folder}, and its state is a fleet's"
                ));
                return Err(problem.help("reach the hub with --server").into());
            }
            match DataFolder::open(&layout.0, crate::services::master(&config)?.as_deref(), None) {
                Err(_) if layout.is_in_use() && started.elapsed() <= PATIENCE => {
                    std::thread::sleep(Duration::from_millis(20))
                }
                data => {
                    let node = runtime.block_on(Unattended::open(&config, data?))?;
                    note(&format!(
                        "no gateway is running from {folder}; this concerns only that folder"
                    ));
                    return Ok(Link::Unattended(node));
                }
            }
        }
    }
}

fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "note: {text}");
}

fn http(url: &url::Url, roots: Roots<'_>) -> Result<Link, Problem> {
    let base = url.as_str().trim_end_matches('/').to_owned();
    Ok(Link::Http(upstream::client(roots, PATIENCE)?.into(), base))
}

impl Admin {
    pub fn get(&self, path: &str) -> Result<Bytes, Failure> {
        self.call(Method::GET, path, &Value::Null)
    }

    pub fn call(&self, method: Method, path: &str, body: &Value) -> Result<Bytes, Failure> {
        let (mut whole, _progress) = (Vec::new(), Progress::start("waiting for the gateway"));
        self.stream(method, path, body, &mut |piece| Ok(whole.write_all(piece)?))?;
        Ok(whole.into())
    }

    pub fn post(&self, path: &str, body: &impl serde::Serialize) -> Result<Bytes, Failure> {
        self.call(Method::POST, path, &serde_json::json!(body))
    }

    /// Starts a job, shows its progress, and gives its result.
    pub fn job(&self, path: &str, body: &impl serde::Serialize) -> Result<Bytes, Failure> {
        let (mut rest, mut last, bar) = (Vec::new(), None, Progress::start("working"));
        let streamed = self.stream(Method::POST, path, &serde_json::json!(body), &mut |piece| {
            rest.extend(piece);
            while let Some(end) =
                memchr::memchr(b'\n', piece).and_then(|_| memchr::memchr(b'\n', &rest))
            {
                let line = Row::of(rest.drain(..=end).as_slice())?;
                if let Ok(progress) = Row::of(line.raw("progress").as_bytes()) {
                    let [done, total] =
                        ["done", "total"].map(|it| progress.raw(it).parse().unwrap_or_default());
                    bar.tell(&progress.text("stage"), done, total);
                }
                last = Some(line);
            }
            Ok(())
        });
        match last.as_ref().map(|line| (line.raw("result"), Row::of(line.raw("error").as_bytes())))
        {
            Some((_, Ok(error))) if error.raw("status") == "400" => {
                Err(usage(error.text("detail")))
            }
            Some((_, Ok(error))) => Err(Problem::error(error.text("detail")).into()),
            Some((result, _)) if result != "null" => Ok(result.to_owned().into()),
            None if let Err(failure) = streamed => Err(failure),
            _ => Err(Problem::error("the gateway stopped before it had finished")
                .help("what was being applied goes on at its next start")
                .into()),
        }
    }

    /// Hands on the pieces of a reply that is a success.
    pub fn stream(
        &self,
        method: Method,
        path: &str,
        body: &Value,
        take: &mut dyn FnMut(&[u8]) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        self.runtime.block_on(async {
            let sent = tokio::time::timeout(TIMEOUT, self.send(method, path, body)).await;
            let (head, mut body) =
                sent.map_err(|_| Problem::error("the gateway did not answer"))??.into_parts();
            let mut refusal = Vec::new();
            while let Some(frame) = body.frame().await {
                let piece = frame
                    .map_err(|_| Problem::error("the gateway's reply broke off"))?
                    .into_data()
                    .unwrap_or_default();
                if head.status.is_success() { take(&piece)? } else { refusal.extend(piece) }
            }
            let detail = serde_json::from_slice::<Value>(&refusal).ok();
            let detail = detail
                .as_ref()
                .filter(|it| it.get("decision").is_none())
                .and_then(|it| it.get("detail")?.as_str());
            match (head.status, detail.map(printable)) {
                (status, _) if status.is_success() => Ok(()),
                (StatusCode::BAD_REQUEST, Some(detail)) => Err(usage(detail)),
                (_, Some(detail)) => Err(Problem::error(detail).into()),
                (status, None) => {
                    let problem = Problem::error(format!("the server answered {status}"));
                    Err(problem.help("--server takes the address of `admin_listen`").into())
                }
            }
        })
    }

    async fn send(
        &self,
        method: Method,
        path: &str,
        body: &Value,
    ) -> Result<Response<Body>, Problem> {
        let base = if let Link::Http(_, base) = &self.link { base } else { "" };
        let request = Request::builder().method(method).uri([base, path].concat());
        let body = full(if body.is_null() { String::new() } else { body.to_string() });
        let request = request.header(AUTHORIZATION, format!("Bearer {}", self.token)).body(body);
        let request =
            request.map_err(|error| Problem::error(format!("cannot make the request: {error}")))?;
        match &self.link {
            Link::Unattended(node) => Ok(node.serve(request).await),
            Link::Http(client, base) => {
                client.request(request).await.map(|reply| reply.map(boxed)).map_err(|error| {
                    let cause = upstream::root_cause(&error).replace(
                        "received corrupt message of type InvalidContentType",
                        "it does not speak TLS",
                    );
                    Problem::error(format!("cannot reach the gateway at {base}: {cause}"))
                })
            }
        }
    }
}

impl Row {
    pub fn of(json: &[u8]) -> Result<Self, Failure> {
        serde_json::from_slice(json).map(Self).map_err(unreadable)
    }

    /// A field as text for a terminal. A list's elements are joined, and null is empty.
    pub fn text(&self, name: &str) -> String {
        let raw = self.raw(name);
        printable(&match serde_json::from_str(raw).unwrap_or_default() {
            Value::Null => String::new(),
            Value::String(text) => text,
            Value::Array(list) => {
                list.iter().filter_map(Value::as_str).collect::<Vec<_>>().join(", ")
            }
            _ => raw.to_owned(),
        })
    }

    /// A string exactly as it is.
    pub fn string(&self, name: &str) -> String {
        serde_json::from_str(self.raw(name)).unwrap_or_default()
    }

    /// A text, or a list of texts, as whole lines for a terminal.
    pub fn lines(&self, name: &str) -> String {
        let all = serde_json::from_str(self.raw(name))
            .unwrap_or_else(|_| Vec::from_iter(self.string(name).lines().map(String::from)));
        all.iter().map(|line: &String| printable(line) + "\n").collect()
    }

    /// Such as `1,200 items`.
    pub fn counted(&self, name: &str, noun: &str) -> String {
        crate::incident::counted(self.raw(name).parse().unwrap_or_default(), noun)
    }

    pub fn raw(&self, name: &str) -> &str {
        self.0.get(name).map_or("null", |raw| raw.get())
    }

    /// To the second.
    pub fn time(&self, name: &str) -> String {
        format!("{:.19}Z", self.text(name))
    }
}

pub(super) fn parse<T: serde::de::DeserializeOwned>(reply: &[u8]) -> Result<T, Failure> {
    serde_json::from_slice(reply).map_err(unreadable)
}

pub(super) fn rows(listing: &[u8]) -> Result<Vec<Row>, Failure> {
    serde_json::from_slice::<Vec<_>>(listing)
        .map(|rows| rows.into_iter().map(Row).collect())
        .map_err(unreadable)
}

/// Prints a listing as one JSON object a line, or as a table. `empty` stands in for a table without rows.
pub(super) fn print<const N: usize>(
    listing: &[u8],
    json: bool,
    (headings, empty): ([&str; N], &str),
    cells: impl Fn(&Row) -> [String; N],
    out: &mut dyn Write,
) -> Result<(), Failure> {
    if json {
        let objects: Vec<&RawValue> = serde_json::from_slice(listing).map_err(unreadable)?;
        return Ok(objects.iter().try_for_each(|object| writeln!(out, "{object}"))?);
    }
    match Vec::from_iter(rows(listing)?.iter().map(cells)) {
        rows if rows.is_empty() => Ok(writeln!(out, "{empty}")?),
        rows => Ok(table(headings, rows, out)?),
    }
}

pub(super) fn table<const N: usize>(
    headings: [&str; N],
    rows: Vec<[String; N]>,
    out: &mut dyn Write,
) -> std::io::Result<()> {
    let table: Vec<_> = [headings.map(str::to_owned)].into_iter().chain(rows).collect();
    let width = |column| {
        table.iter().filter_map(|row| row.get(column)).map(|it: &String| it.chars().count()).max()
    };
    let widths: Vec<_> = (0..N).filter_map(width).collect();
    for row in &table {
        let line: String =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
        writeln!(out, "{}", line.trim_end())?;
    }
    Ok(())
}

/// The query string of those that are given.
pub(super) fn query(fields: &Value) -> String {
    let mut query = url::form_urlencoded::Serializer::new(String::new());
    for (name, value) in
        fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null())
    {
        query.append_pair(name, &value.as_str().map_or_else(|| value.to_string(), str::to_owned));
    }
    query.finish()
}

fn unreadable(error: serde_json::Error) -> Failure {
    Problem::error(format!("the gateway's reply cannot be read: {error}")).into()
}
