//! Whom an incident's calls reached, as CSV.

use std::collections::BTreeMap;

use super::scope::Fate;
use super::{Error, Scene, Scope};
use crate::clock::Time;
use crate::evidence::{CAPTURE, Captured, MAX_RECIPIENTS};

impl Scene {
    /// Also gives how many calls were sent and are not captured, or only in part. Each has a row without a recipient.
    pub async fn recipients(&self, scope: &Scope) -> Result<(String, usize), Error> {
        let sent = scope.steps.iter().filter(|step| !step.writes && step.fate != Fate::Stopped);
        let mut found: BTreeMap<_, Option<Vec<String>>> =
            sent.clone().map(|step| (step.seq, None)).collect();
        self.gateway.evidence.flush().await;
        let mut pages = self.store.pages(CAPTURE, Time::now());
        while let Some(page) = pages.next().await? {
            for (_, entry) in page {
                for Captured { seq, recipients, .. } in entry.parse::<Vec<_>>()? {
                    found.entry(seq).and_modify(|slot| *slot = Some(recipients));
                }
            }
        }
        let mut missing = found.values().filter(|it| it.is_none()).count();
        if missing > 0 && missing == found.len() && self.gateway.config.incidents.capture.is_none()
        {
            return Err(Error::Absent(
                "recipients are kept only with `capture = true` in `[incidents]`".into(),
            ));
        }
        let mut csv = String::from("recipient,record,time,agent,action,outcome\r\n");
        for step in sent {
            let outcome = if step.fate == Fate::Done { "sent" } else { "unknown" };
            let mut all = found.remove(&step.seq).flatten().unwrap_or(vec![String::new()]);
            if all.len() >= MAX_RECIPIENTS {
                all.push(String::new());
                missing += 1;
            }
            for recipient in all {
                let row = [
                    &*recipient,
                    &step.seq.to_string(),
                    &step.time.to_string(),
                    &step.agent_id,
                    &step.action,
                    outcome,
                ];
                csv.extend([&*row.map(cell).join(","), "\r\n"]);
            }
        }
        Ok((csv, missing))
    }
}

/// Text that a spreadsheet or a terminal shows, and does not run.
fn cell(text: &str) -> String {
    let text = crate::approval::printable(text);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
    let text = if is_formula { format!("'{text}") } else { text };
    // Some spreadsheets split at a semicolon, and would take what follows for a cell.
    match text.contains([',', '"', ';']) {
        true => format!("\"{}\"", text.replace('"', "\"\"")),
        false => text,
    }
}
