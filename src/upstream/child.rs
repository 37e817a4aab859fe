//! A server that runs as a child process and exchanges lines over stdio.

use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{self, ChildStdout};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::config::Command;
use crate::trace::Receipt;

/// How long a server gets to leave after its input closes, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(1);

/// The running process. Dropping it kills the process and all that it started.
#[derive(Debug)]
pub struct Child {
    process: process::Child,
    group: Option<Pid>,
    stdout: Lines<BufReader<ChildStdout>>,
    writer: AbortOnDropHandle<()>,
}

/// The way in to a [`Child`].
#[derive(Clone, Debug)]
pub struct Input(mpsc::Sender<Bytes>);

/// Starts a server in a process group of its own, since `npx` and the like run it as their child.
pub fn spawn(
    command: &Command,
    longest_line: usize,
    _recorded: &Receipt,
) -> Result<(Input, Child), String> {
    let mut process = process::Command::new(&command.program)
        .args(&command.arguments)
        .env_clear()
        .envs(command.environment().map_err(|problem| problem.to_string())?)
        .current_dir(&command.cwd)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(if command.heard { Stdio::inherit() } else { Stdio::null() })
        .spawn()
        .map_err(|error| {
            format!("{} in {}: {error}", command.program.display(), command.cwd.display())
        })?;
    let (mut stdin, stdout) =
        process.stdin.take().zip(process.stdout.take()).ok_or("it has no pipes")?;
    let (input, mut lines) = mpsc::channel::<Bytes>(16);
    let writer = tokio::spawn(async move {
        while let Some(line) = lines.recv().await
            && stdin.write_all(&line).await.is_ok()
        {}
    });
    let group = process.id().and_then(|id| Pid::from_raw(id.cast_signed()));
    let stdout = Lines::new(BufReader::new(stdout), longest_line);
    Ok((Input(input), Child { process, group, stdout, writer: AbortOnDropHandle::new(writer) }))
}

impl Input {
    /// Gives false if the server has gone, or does not read within `patience`.
    pub async fn send(&self, json: &[u8], patience: Duration, _recorded: &Receipt) -> bool {
        self.0.send_timeout(as_line(json), patience).await.is_ok()
    }

    /// For the transport's own messages, which hold nothing of an agent's: a cancellation, or the
    /// refusal of a request that cannot be routed.
    pub fn send_notice(&self, json: &serde_json::Value) {
        let _ = self.0.try_send(as_line(json.to_string().as_bytes()));
    }
}

/// Valid JSON has line breaks only between its tokens, where a space means the same.
pub fn as_line(json: &[u8]) -> Bytes {
    let json = json.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(json).trim_ascii();
    json.iter()
        .map(|&byte| if matches!(byte, b'\n' | b'\r') { b' ' } else { byte })
        .chain([b'\n'])
        .collect()
}

impl Child {
    /// `None` once the server has closed its output or exited.
    pub async fn line(&mut self) -> Option<Line> {
        tokio::select! {
            biased;
            line = self.stdout.next() => line,
            // Something that it started may hold the pipe open.
            _ = self.process.wait() => timeout(GRACE / 10, self.stdout.next()).await.ok().flatten(),
        }
    }

    /// Closes the server's input, then asks it to leave, and says how it ended.
    pub async fn stop(mut self) -> String {
        self.writer.abort();
        let mut status = timeout(GRACE, self.process.wait()).await;
        if status.is_err() {
            self.signal(Signal::TERM);
            status = timeout(GRACE, self.process.wait()).await;
        }
        status.ok().and_then(Result::ok).map_or("killed".into(), |status| status.to_string())
    }

    fn signal(&self, signal: Signal) {
        let _ = self.group.map(|group| kill_process_group(group, signal));
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
    }
}

#[derive(Debug)]
pub enum Line {
    Whole(Bytes),
    /// It was over the limit, and has been passed over.
    Oversized,
}

/// Reads lines of a bounded length, and passes over blank ones. It is safe to cancel.
#[derive(Debug)]
pub struct Lines<R> {
    reader: R,
    line: Vec<u8>,
    longest: usize,
    skipping: bool,
}

impl<R: AsyncBufRead + Unpin> Lines<R> {
    pub fn new(reader: R, longest: usize) -> Self {
        Self { reader, line: Vec::new(), longest, skipping: false }
    }

    pub async fn next(&mut self) -> Option<Line> {
        loop {
            let available = self.reader.fill_buf().await.ok()?;
            let (end, at_end) = (memchr::memchr(b'\n', available), available.is_empty());
            let taken = end.map_or(available.len(), |end| end + 1);
            if !self.skipping {
                self.line.extend(available.iter().take(taken));
            }
            self.reader.consume(taken);
            if self.line.len() > self.longest + 2 {
                (self.line, self.skipping) = (Vec::new(), end.is_none());
                return Some(Line::Oversized);
            }
            if end.is_some() || at_end {
                let line = Bytes::from(std::mem::take(&mut self.line));
                self.skipping = false;
                match line.trim_ascii() {
                    [] if at_end => return None,
                    [] => {}
                    text => return Some(Line::Whole(line.slice_ref(text))),
                }
            }
        }
    }
}
