//! How far long work has come, on standard error: a bar on a terminal, and otherwise a line now and then.

use std::cell::Cell;
use std::io::{IsTerminal, Write};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const LINE_EVERY: Duration = Duration::from_secs(1);

/// It is gone from the terminal once it is dropped.
pub(super) struct Progress {
    bar: ProgressBar,
    shown: Cell<Instant>,
}

impl Progress {
    /// Until it is told a total, it shows the time that has passed.
    pub fn start(what: &'static str) -> Self {
        let bar =
            ProgressBar::new_spinner().with_message(what).with_finish(ProgressFinish::AndClear);
        let progress = Self { bar, shown: Instant::now().into() };
        progress.style("{spinner} {msg} {elapsed}");
        if std::io::stderr().is_terminal() {
            progress.bar.enable_steady_tick(Duration::from_millis(150));
        }
        progress
    }

    pub fn tell(&self, stage: &str, done: u64, total: u64) {
        self.style(if total > 1 {
            "{bar:30} {human_pos} of {human_len} {msg}, {eta} left"
        } else {
            "{spinner} {msg} {elapsed}"
        });
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
        self.bar.set_message(stage.to_owned());
        if !std::io::stderr().is_terminal() && self.shown.get().elapsed() > LINE_EVERY {
            let line = if total > 1 {
                format!("{done} of {total} {stage}")
            } else {
                format!("{stage} ...")
            };
            let _ = writeln!(std::io::stderr(), "{line}");
            self.shown.set(Instant::now());
        }
    }

    fn style(&self, template: &str) {
        ProgressStyle::with_template(template)
            .into_iter()
            .for_each(|style| self.bar.set_style(style));
    }
}
