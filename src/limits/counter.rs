//! One sliding window. It does no I/O and reads no clock.
//!
//! Charges are kept in buckets, each of which leaves the window with its newest charge. So no span
//! of the window's length ever holds more than the limit, and room comes back at most a 64th of
//! the window late.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::clock::Time;

const BUCKETS: u32 = 64;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Counter {
    buckets: VecDeque<Bucket>,
    pub used: Use,
    /// Calls under way.
    pub running: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Use {
    pub calls: u64,
    /// In billionths.
    pub cost: u128,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Bucket {
    first: Time,
    last: Time,
    used: Use,
}

impl Use {
    pub fn plus(self, other: Self) -> Self {
        Self { calls: self.calls + other.calls, cost: self.cost + other.cost }
    }

    fn minus(self, other: Self) -> Self {
        Self {
            calls: self.calls.saturating_sub(other.calls),
            cost: self.cost.saturating_sub(other.cost),
        }
    }
}

impl Counter {
    pub fn slide(&mut self, per: Duration, now: Time) {
        while let Some(old) = self.buckets.pop_front_if(|bucket| bucket.last.after(per) <= now) {
            self.used = self.used.minus(old.used);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.used == Use::default() && self.running == 0
    }

    /// Gives the start of the bucket, by which [`Self::correct`] finds it.
    pub fn add(&mut self, amount: Use, per: Duration, time: Time) -> Time {
        self.used = self.used.plus(amount);
        match self.buckets.back_mut().filter(|newest| time < newest.first.after(per / BUCKETS)) {
            Some(newest) => {
                (newest.last, newest.used) = (newest.last.max(time), newest.used.plus(amount));
                newest.first
            }
            None => {
                self.buckets.push_back(Bucket { first: time, last: time, used: amount });
                time
            }
        }
    }

    /// Replaces what was reserved. If that has left the window, only an excess is charged, as of now.
    pub fn correct(
        &mut self,
        bucket: Time,
        [reserved, settled]: [Use; 2],
        per: Duration,
        now: Time,
    ) {
        self.slide(per, now);
        let excess = settled.minus(reserved);
        if let Some(bucket) = self.buckets.iter_mut().rfind(|it| it.first == bucket) {
            bucket.used = bucket.used.minus(reserved).plus(settled);
            self.used = self.used.minus(reserved).plus(settled);
        } else if excess != Use::default() {
            self.add(excess, per, now);
        }
    }

    /// How long until what is used `fits`. `None` if it never will.
    pub fn wait(&self, fits: impl Fn(Use) -> bool, per: Duration, now: Time) -> Option<Duration> {
        let mut left = self.used;
        let freeing = self.buckets.iter().find(|bucket| {
            left = left.minus(bucket.used);
            fits(left)
        });
        freeing.map(|bucket| bucket.last.after(per).since(now))
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    const PER: Duration = Duration::from_secs(64);
    const ONE: Use = Use { calls: 1, cost: 5 };

    fn at(millis: i64) -> Time {
        Time::from_micros(millis * 1000)
    }

    #[test]
    fn no_span_of_the_window_holds_more_than_the_limit_and_the_wait_is_exact() {
        let (mut random, mut counter) = (rand::rngs::StdRng::seed_from_u64(5), Counter::default());
        let (mut now, mut admitted, mut promised) = (0, Vec::new(), None);
        for _ in 0..20_000 {
            now += random.random_range(0..400);
            counter.slide(PER, at(now));
            let fits = counter.used.calls < 50;
            assert!(promised.is_none_or(|time| fits == (at(now) >= time)));
            promised = (!fits).then(|| {
                at(now).after(counter.wait(|left| left.calls < 50, PER, at(now)).unwrap())
            });
            if fits {
                counter.add(ONE, PER, at(now));
                admitted.push(now);
            }
        }
        assert!(admitted.windows(51).all(|run| run[50] - run[0] >= 64_000));
        assert!(admitted.len() as i64 >= now / 66_000 * 50);
    }

    #[test]
    fn a_call_that_outlasts_the_window_is_still_charged_its_excess() {
        let mut counter = Counter::default();
        let bucket = counter.add(ONE, PER, at(0));
        counter.correct(bucket, [ONE, Use { calls: 1, cost: 12 }], PER, at(70_000));
        assert_eq!(counter.used, Use { calls: 0, cost: 7 });
    }

    #[test]
    fn a_clock_that_steps_back_frees_nothing() {
        let mut counter = Counter::default();
        counter.add(ONE, PER, at(100_000));
        counter.add(ONE, PER, at(0));
        counter.slide(PER, at(150_000));
        assert_eq!(counter.used.calls, 2);
    }
}
