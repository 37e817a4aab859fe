//! The time that the gateway believes. It moves as time really passes, so a step of the wall clock
//! opens no window, revives nothing and deletes nothing early.
//!
//! A step forward while the gateway was stopped looks like a long stop. Then calls go on from the wall
//! clock's time, and only deleting stays behind.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use crate::clock::{self, Time};
use crate::gateway::Gateway;
use crate::segment::write_durably;
use crate::sync::lock;
use crate::trace::Event;

/// A smaller step is made up for little by little.
const SLACK: Duration = Duration::from_secs(300);
/// By one part in so many of the time that passes.
const SLEW: u32 = 100;
const LONGEST_STOP: Duration = Duration::from_secs(7 * 24 * 3600);
/// A clock that nobody has set right after so long is right.
const BELIEVED_AFTER: Duration = Duration::from_secs(24 * 3600);
const FORMAT: &str = "aegis-clock 1";
const SAVE_EVERY: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub(in crate::server) struct Horizon {
    file: PathBuf,
    opened: Duration,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    belief: Belief,
    /// The uptimes at which it held, and at which it was last saved.
    moved: Duration,
    saved: Option<Duration>,
    /// What calls go by, while it is in doubt whether the last stop was so long.
    since_start: Option<Belief>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Belief {
    trusted: Time,
    /// For how long the clock has been in doubt, if it is.
    doubted: Option<Duration>,
}

impl Belief {
    fn of(trusted: Time) -> Self {
        Self { trusted, doubted: None }
    }

    fn parse(text: &str) -> Option<Self> {
        let (trusted, doubted) = text.strip_prefix(FORMAT)?.trim().split_once(' ')?;
        Some(Self {
            trusted: trusted.parse().ok()?,
            doubted: doubted.parse().ok().map(Duration::from_secs),
        })
    }

    fn spell(self) -> String {
        let doubted = self.doubted.map_or("-".into(), |it| it.as_secs().to_string());
        format!("{FORMAT} {} {doubted}\n", self.trusted)
    }

    fn after(self, elapsed: Duration, wall: Time) -> Self {
        let (trusted, doubted) =
            (self.trusted.after(elapsed), self.doubted.unwrap_or_default() + elapsed);
        match wall.since(trusted).max(trusted.since(wall)) {
            // Two clocks are never read at quite the same moment.
            off if off < Duration::from_millis(1) => Self::of(trusted),
            off if off <= SLACK => {
                Self::of(wall.clamp(trusted.before(elapsed / SLEW), trusted.after(elapsed / SLEW)))
            }
            _ if doubted < BELIEVED_AFTER => Self { trusted, doubted: Some(doubted) },
            _ => Self::of(wall),
        }
    }

    fn after_a_stop(self, wall: Time) -> Self {
        let longest = if self.doubted.is_some() { SLACK } else { LONGEST_STOP };
        match (self.trusted..self.trusted.after(longest)).contains(&wall) {
            true => Self::of(wall),
            false => self.after(Duration::ZERO, wall),
        }
    }
}

impl State {
    fn steer(&mut self) {
        self.since_start.take_if(|_| self.belief.doubted.is_none());
        clock::steer(self.since_start.unwrap_or(self.belief).trusted, self.moved);
    }
}

impl Horizon {
    /// `last` is the time of the trace's newest record, which is later than the file's.
    pub fn open(file: PathBuf, last: Option<Time>) -> Self {
        let saved = std::fs::read_to_string(&file).ok().and_then(|text| Belief::parse(&text));
        let (wall, opened) = (Time::by_the_wall(), clock::uptime());
        let before = saved.map_or(Belief::of(last.map_or(wall, |last| last.max(wall))), |saved| {
            let since = saved.trusted..saved.trusted.after(2 * SAVE_EVERY);
            Belief {
                trusted: last.filter(|last| since.contains(last)).unwrap_or(saved.trusted),
                ..saved
            }
        });
        let belief = before.after_a_stop(wall);
        let since_start = (belief.trusted < wall).then_some(Belief::of(wall));
        let mut state = State { belief, moved: opened, saved: None, since_start };
        state.steer();
        Self { file, opened, state: state.into() }
    }

    pub fn now(&self) -> Time {
        let State { belief, moved, .. } = *lock(&self.state);
        belief.trusted.after(clock::uptime().saturating_sub(moved)).min(Time::now())
    }

    pub fn is_doubted(&self) -> bool {
        lock(&self.state).belief.doubted.is_some()
    }

    pub fn uptime(&self) -> Duration {
        clock::uptime().saturating_sub(self.opened)
    }

    pub fn trust(&self) {
        let (state, belief) = (&mut *lock(&self.state), Belief::of(Time::by_the_wall()));
        *state = State { belief, moved: clock::uptime(), saved: None, since_start: None };
        state.steer();
    }

    /// Looks at the clock, and tells of a jump. It may block.
    pub fn advance(&self, gateway: &Gateway) {
        let (mut state, gauge) = (lock(&self.state), &gateway.telemetry.metrics.disk.clock_doubted);
        let (wall, moved) = (Time::by_the_wall(), clock::uptime());
        let elapsed = moved.saturating_sub(state.moved);
        let (belief, since_start) = (
            state.belief.after(elapsed, wall),
            state.since_start.map(|it| it.after(elapsed, wall)),
        );
        *state = State { belief, moved, since_start, ..*state };
        state.steer();
        let is_doubted = belief.doubted.is_some();
        let has_changed = gauge.set(is_doubted.into()) != i64::from(is_doubted);
        if has_changed && is_doubted {
            tracing::warn!(trusted = %belief.trusted, %wall, "the clock has jumped, and is not followed; if it is right, run `aegis compact --trust-clock`");
            gateway.trace.event(Event::ClockJumped { trusted: belief.trusted });
        }
        if has_changed || state.saved.is_none_or(|at| moved.saturating_sub(at) > SAVE_EVERY) {
            state.saved = Some(moved);
            drop(state);
            // Without it, the next start believes an older time, or the clock.
            let _ = write_durably(&self.file, belief.spell().as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn at(hours: i64) -> Time {
        Time::from_micros(hours * 3_600_000_000)
    }

    #[test]
    fn a_jump_is_doubted_until_it_is_undone_or_has_stood_for_a_day() {
        for step in [1000, -1000] {
            let jumped = Belief::of(at(0)).after(HOUR, at(step + 1));
            assert_eq!(jumped, Belief { trusted: at(1), doubted: Some(HOUR) });
            assert_eq!(jumped.after(HOUR, at(2)), Belief::of(at(2)));
            assert_eq!(jumped.after(HOUR * 22, at(step + 23)).trusted, at(23));
            assert_eq!(jumped.after(HOUR * 23, at(step + 24)), Belief::of(at(step + 24)));
        }
    }

    #[test]
    fn a_small_step_is_made_up_for_slowly() {
        let ahead = |hours| at(hours).after(Duration::from_secs(60));
        let later = Belief::of(at(0)).after(HOUR, ahead(1));
        assert_eq!(later, Belief::of(at(1).after(Duration::from_secs(36))));
        assert_eq!(later.after(HOUR, ahead(2)), Belief::of(ahead(2)));
    }

    #[test]
    fn a_start_is_never_before_the_last_stop() {
        let stopped = Belief::of(at(0));
        assert_eq!(stopped.after_a_stop(at(0).before(SLACK / 2)), stopped);
        assert_eq!(stopped.after_a_stop(at(-24)).trusted, at(0));
        assert_eq!(stopped.after_a_stop(at(24)), Belief::of(at(24)));
    }
}
