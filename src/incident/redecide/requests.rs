//! The recorded calls of agents, each with its captured arguments.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::clock::Time;
use crate::evidence::{CAPTURE, Captured};
use crate::incident::records::{self, Grounds, Seen};
use crate::incident::{Error, Scene};
use crate::state::Pages;
use crate::trace::{Held, LOG, Logs, Stored};

const BATCH: usize = 256;
/// Calls that were captured together are under the `seq` of the first, which is at most so far back.
const SPREAD: u64 = 1 << 16;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub agent: Option<String>,
    pub action: Option<String>,
}

pub struct Recorded {
    pub seen: Seen,
    pub grounds: Grounds,
    pub captured: Option<Captured>,
}

pub struct Requests<'a> {
    scene: &'a Scene,
    batches: mpsc::Receiver<Result<Vec<Recorded>, Error>>,
    progress: &'a mpsc::Sender<Value>,
    /// How many records each log has, by the number of its first.
    sizes: BTreeMap<u64, u64>,
    /// The first record that was given of the log that is being read.
    start: Option<u64>,
    pages: Option<Pages<'a>>,
    ahead: BTreeMap<u64, Captured>,
    read_to: u64,
}

impl Scene {
    pub async fn requests<'a>(
        &'a self,
        selection: Selection,
        progress: &'a mpsc::Sender<Value>,
    ) -> Requests<'a> {
        self.gateway.evidence.flush().await;
        let ((found, batches), end) = (mpsc::channel(4), self.gateway.trace.size());
        let (folder, hub) = (self.layout.trace(), self.hub.clone());
        let mut sizes = BTreeMap::from_iter(
            hub.iter().flat_map(|it| it.folders()).map(|(_, base, size)| (base, size)),
        );
        sizes.insert(self.gateway.trace.base(), end);
        let ends = sizes.clone();
        tokio::task::spawn_blocking(move || {
            let logs = Stored::open(folder).map(|own| crate::incident::logs(own, hub.as_deref()));
            let rest = logs.map_err(Error::from).and_then(|it| selection.read(&it, &ends, &found));
            let _ = found.blocking_send(rest);
        });
        Requests {
            scene: self,
            batches,
            progress,
            sizes,
            start: None,
            pages: None,
            ahead: BTreeMap::new(),
            read_to: 0,
        }
    }

    pub async fn captured(&self, seq: u64) -> Result<Option<Captured>, Error> {
        self.gateway.evidence.flush().await;
        let (mark, end) = (format!(r#""seq":{seq},"#), place(seq + 1));
        for back in [512, SPREAD] {
            let mut pages =
                self.store.pages(CAPTURE, Time::now()).after(place(seq.saturating_sub(back)));
            while let Some(page) =
                pages.next().await?.filter(|it| it.first().is_some_and(|it| it.0 < end))
            {
                for (_, entry) in page {
                    if memchr::memmem::find(&entry.value, mark.as_bytes()).is_some()
                        && let Some(own) =
                            entry.parse::<Vec<Captured>>()?.into_iter().find(|it| it.seq == seq)
                    {
                        return Ok(Some(own));
                    }
                }
            }
        }
        Ok(None)
    }
}

fn place(seq: u64) -> String {
    format!("{CAPTURE}{seq:020}")
}

impl Requests<'_> {
    pub async fn next(&mut self) -> Result<Option<Vec<Recorded>>, Error> {
        let Some(mut batch) = self.batches.recv().await.transpose()? else { return Ok(None) };
        let (first, last) =
            (batch.first().map(|it| it.seen.seq), batch.last().map(|it| it.seen.seq));
        let Some((first, last)) = first.zip(last) else { return Ok(Some(batch)) };
        if self.start.take_if(|start| *start / LOG != first / LOG).is_some() {
            (self.pages, self.read_to, self.ahead) = Default::default();
        }
        let (start, store) = (*self.start.get_or_insert(first), &*self.scene.store);
        let pages = (self.pages).get_or_insert_with(|| {
            store.pages(CAPTURE, Time::now()).after(place(first.saturating_sub(SPREAD)))
        });
        while self.read_to <= last {
            let page = pages.next().await?.unwrap_or_default();
            let newest = page.last().and_then(|(key, _)| key.split('/').nth(1)?.parse().ok());
            self.read_to = newest.unwrap_or(u64::MAX);
            for (_, entry) in page {
                let all = entry.parse::<Vec<Captured>>()?.into_iter();
                self.ahead.extend(all.filter(|it| it.seq >= first).map(|it| (it.seq, it)));
            }
        }
        batch.iter_mut().for_each(|it| it.captured = self.ahead.remove(&it.seen.seq));
        self.ahead = self.ahead.split_off(&last);
        let total =
            self.sizes.get(&(start - start % LOG)).map_or(0, |it| it.saturating_sub(start % LOG));
        let progress = json!({ "stage": "records", "done": last - start, "total": total });
        match self.progress.try_send(json!({ "progress": progress })) {
            Err(mpsc::error::TrySendError::Closed(_)) => Err(given_up()),
            _ => Ok(Some(batch)),
        }
    }
}

impl Selection {
    /// Sends all batches but the last. Each is of one log.
    fn read(
        &self,
        logs: &Logs,
        sizes: &BTreeMap<u64, u64>,
        out: &mpsc::Sender<Result<Vec<Recorded>, Error>>,
    ) -> Result<Vec<Recorded>, Error> {
        let send = |batch: &mut Vec<_>| {
            out.blocking_send(Ok(std::mem::take(batch))).map_err(|_| given_up())
        };
        let mut batch = Vec::new();
        for Held { stored, base, .. } in logs.all() {
            send(&mut batch)?;
            let (first, end) =
                (stored.first_to_keep(self.since, None)?, sizes.get(base).copied().unwrap_or(0));
            records::each_of((stored.walk_from(first)?, *base), (0, end), |record| {
                let seen = if record.kind == b"decision" { record.parse()? } else { return Ok(()) };
                if self.has(&seen) {
                    batch.push(Recorded { seen, grounds: record.grounds()?, captured: None });
                }
                if batch.len() == BATCH { send(&mut batch) } else { Ok(()) }
            })?;
        }
        Ok(batch)
    }

    fn has(&self, seen: &Seen) -> bool {
        let is = |wanted: &Option<String>, found: Option<&str>| {
            wanted.as_deref().is_none_or(|it| found == Some(it.trim()))
        };
        let upstream = self.action.as_deref().and_then(|it| it.trim().strip_suffix('*'));
        seen.is_call()
            && is(&self.agent, seen.agent_id.as_deref())
            && (is(&self.action, Some(&seen.action))
                || upstream.is_some_and(|it| seen.action.starts_with(it)))
            && self.since.is_none_or(|since| seen.time >= since)
            && self.until.is_none_or(|until| seen.time < until)
    }
}

fn given_up() -> Error {
    Error::Failed("nobody waits for the result any more".into())
}
