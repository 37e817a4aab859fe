//! The time that deleting goes by. When the clock jumps forward it stays behind, and moves on only
//! as time really passes, so that nothing is deleted early.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::clock::Time;
use crate::gateway::Gateway;
use crate::segment::write_durably;
use crate::sync::lock;
use crate::trace::Event;

/// How far the clock may run ahead while the gateway runs, and while it does not.
const SLACK: [Duration; 2] = [Duration::from_secs(300), Duration::from_secs(7 * 24 * 3600)];
/// A clock that nobody has set back after so long is right.
const BELIEVED_AFTER: Duration = Duration::from_secs(24 * 3600);
const SAVE_EVERY: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(in crate::server) struct Horizon {
    file: PathBuf,
    opened: Instant,
    /// With when it was last moved, and last saved.
    state: Mutex<(Belief, Instant, Option<Instant>)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Belief {
    trusted: Time,
    /// For how long the clock has been in doubt, if it is.
    doubted: Option<Duration>,
}

impl Belief {
    fn after(self, elapsed: Duration, now: Time, slack: Duration) -> Self {
        let (trusted, doubted) =
            (self.trusted.after(elapsed), self.doubted.unwrap_or_default() + elapsed);
        match now > trusted.after(if self.doubted.is_some() { SLACK[0] } else { slack })
            && doubted < BELIEVED_AFTER
        {
            true => Self { trusted, doubted: Some(doubted) },
            false => Self { trusted: now, doubted: None },
        }
    }
}

impl Horizon {
    pub fn open(file: PathBuf) -> Self {
        let saved =
            std::fs::read(&file).ok().and_then(|json| serde_json::from_slice::<Belief>(&json).ok());
        let (now, opened) = (Time::now(), Instant::now());
        let belief = saved.map_or(Belief { trusted: now, doubted: None }, |it| {
            it.after(Duration::ZERO, now, SLACK[1])
        });
        Self { file, opened, state: Mutex::new((belief, opened, None)) }
    }

    pub fn now(&self) -> Time {
        let (belief, moved, _) = *lock(&self.state);
        belief.after(moved.elapsed(), Time::now(), SLACK[0]).trusted
    }

    pub fn is_paused(&self) -> bool {
        lock(&self.state).0.doubted.is_some()
    }

    pub fn uptime(&self) -> Duration {
        self.opened.elapsed()
    }

    pub fn trust(&self) {
        *lock(&self.state) = (Belief { trusted: Time::now(), doubted: None }, Instant::now(), None);
    }

    /// Looks at the clock, and tells of a jump.
    pub fn advance(&self, gateway: &Gateway) {
        let ((belief, moved, saved), paused) =
            (&mut *lock(&self.state), &gateway.telemetry.metrics.disk.deletion_paused);
        (*belief, *moved) = (belief.after(moved.elapsed(), Time::now(), SLACK[0]), Instant::now());
        let is_new = paused.set(belief.doubted.is_some().into()) == 0 && belief.doubted.is_some();
        if is_new {
            tracing::warn!(trusted = %belief.trusted, "the clock has jumped forward, so deleting by age is paused; `aegis compact --trust-clock` ends that");
            gateway.trace.event(Event::ClockJumped { trusted: belief.trusted });
        }
        if is_new || saved.is_none_or(|at| at.elapsed() > SAVE_EVERY) {
            // Without it, the next start believes an older time, or the clock.
            let _ = write_durably(&self.file, &serde_json::to_vec(belief).unwrap_or_default());
            *saved = Some(*moved);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_is_doubted_until_it_is_undone_or_has_stood_for_a_day() {
        let (hour, start) = (Duration::from_secs(3600), Time::from_micros(0));
        let jumped = Belief { trusted: start, doubted: None }.after(
            hour,
            start.after(hour * 1000),
            SLACK[0],
        );
        assert_eq!((jumped.trusted, jumped.doubted), (start.after(hour), Some(hour)));
        assert_eq!(jumped.after(hour, start.after(hour * 2), SLACK[0]).doubted, None);
        assert_eq!(
            jumped.after(hour * 22, start.after(hour * 1022), SLACK[0]).trusted,
            start.after(hour * 23)
        );
        assert_eq!(
            jumped.after(hour * 23, start.after(hour * 1023), SLACK[0]).trusted,
            start.after(hour * 1023)
        );
    }
}
