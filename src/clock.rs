//! The gateway's time, and durations as people write them.
//!
//! Code that decides takes a [`Time`] as an argument, so a past decision can be made again.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// An instant, in microseconds since 1970. It is written as RFC 3339 in UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Time(i64);

/// The gateway's time less the machine's uptime, or zero while it is the wall clock's.
static STEADY: AtomicI64 = AtomicI64::new(0);

/// How long the machine has been up, asleep or not. Nobody can set this.
pub fn uptime() -> Duration {
    #[cfg(target_os = "linux")]
    let since_boot = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let since_boot = clock_gettime(ClockId::Monotonic);
    since_boot.try_into().unwrap_or_default()
}

/// Has [`Time::now`] run on from a time that held at some uptime.
pub fn steer(time: Time, uptime: Duration) {
    STEADY.store(time.before(uptime).0, Relaxed);
}

impl Time {
    /// In a gateway this does not follow a step of the wall clock.
    pub fn now() -> Self {
        match STEADY.load(Relaxed) {
            0 => Self::by_the_wall(),
            booted => Self(booted).after(uptime()),
        }
    }

    /// For what another machine checks against its own clock.
    pub fn by_the_wall() -> Self {
        Self(Timestamp::now().as_microsecond())
    }

    pub fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    pub fn micros(self) -> i64 {
        self.0
    }

    pub fn after(self, duration: Duration) -> Self {
        let micros = i64::try_from(duration.as_micros()).unwrap_or(i64::MAX);
        Self(self.0.saturating_add(micros))
    }

    pub fn before(self, duration: Duration) -> Self {
        let micros = i64::try_from(duration.as_micros()).unwrap_or(i64::MAX);
        Self(self.0.saturating_sub(micros))
    }

    /// Zero if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
    }

    /// RFC 3339 with milliseconds, the finest that Cedar's `datetime` takes.
    pub fn to_millis_string(self) -> String {
        format!("{:.3}", self.timestamp())
    }

    fn timestamp(self) -> Timestamp {
        let nearest = if self.0 < 0 { Timestamp::MIN } else { Timestamp::MAX };
        Timestamp::from_microsecond(self.0).unwrap_or(nearest)
    }
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + Duration::from_micros(time.0.max(0).unsigned_abs())
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.6}", self.timestamp())
    }
}

impl FromStr for Time {
    type Err = jiff::Error;

    /// Reads RFC 3339. A date or time without an offset is taken as UTC.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let stamp = text.parse::<Timestamp>().or_else(|_| {
            let civil = text.parse::<jiff::civil::DateTime>()?;
            jiff::tz::Offset::UTC.to_timestamp(civil)
        })?;
        Ok(Self(stamp.as_microsecond()))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[derive(Debug, thiserror::Error)]
#[error(
    "expected a duration above zero and under 100 years, such as \"500ms\", \"30s\", \"1h\" or \"7d\""
)]
pub struct NotADuration;

/// Reads `90s`, `1h 30m`, `7 days` or `PT1H`. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration, NotADuration> {
    let text = text.trim();
    // A bare "M" could be months, so only the other units may be capitals.
    let lowered: String =
        text.chars().map(|c| if c == 'M' { c } else { c.to_ascii_lowercase() }).collect();
    let span: jiff::Span = text.parse().or_else(|_| lowered.parse()).map_err(|_| NotADuration)?;
    let signed = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
    let duration = signed.ok().and_then(|signed| Duration::try_from(signed).ok());
    duration.filter(|d| !d.is_zero() && *d < LONGEST).ok_or(NotADuration)
}

/// A time, or an age.
pub fn moment(text: &str) -> Result<Time, &'static str> {
    (text.trim().parse().ok().or_else(|| Some(Time::now().before(parse_duration(text).ok()?))))
        .ok_or("expected a date such as 2026-01-31, a time such as 2026-01-31T09:00:00Z, or an age such as 15m")
}

/// The same, left for the gateway to read by its own time.
pub fn moment_as_given(text: &str) -> Result<String, &'static str> {
    moment(text).map(|_| text.to_owned())
}

/// A duration as [`parse_duration`] reads it, in its two largest units and rounded up.
pub fn spell(duration: Duration) -> String {
    if duration < Duration::from_secs(1) {
        return format!("{}ms", duration.as_micros().div_ceil(1000));
    }
    let seconds = whole_seconds(duration);
    let (large, small, names) = match seconds {
        ..60 => return format!("{seconds}s"),
        60..3600 => (60, 1, ["m", "s"]),
        3600..86_400 => (3600, 60, ["h", "m"]),
        _ => (86_400, 3600, ["d", "h"]),
    };
    let rounded = seconds.next_multiple_of(small);
    match (rounded / large, rounded % large / small) {
        (count, 0) => format!("{count}{}", names[0]),
        (count, rest) => format!("{count}{} {rest}{}", names[0], names[1]),
    }
}

/// Rounded up.
pub fn whole_seconds(duration: Duration) -> u64 {
    duration.as_secs() + u64::from(duration.subsec_nanos() > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_in_their_usual_spellings() {
        for text in ["1h", " 1 hour ", "60m", "1H", "3600s", "PT1H", "0.5h"] {
            let seconds = if text == "0.5h" { 1800 } else { 3600 };
            assert_eq!(parse_duration(text).unwrap().as_secs(), seconds, "{text}");
        }
        assert_eq!(parse_duration("7d").unwrap().as_secs(), 7 * 86_400);
    }

    #[test]
    fn unclear_durations_are_refused() {
        for text in ["", "5", "0s", "-1h", "1M", "1 month", "soon", "99999d"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_survive_being_written_and_read() {
        let time = Time::from_micros(1_798_156_800_000_003);
        assert_eq!(time.to_string(), "2026-12-25T00:00:00.000003Z");
        assert_eq!(time.to_string().parse::<Time>().unwrap(), time);
        assert_eq!("2026-12-25".parse::<Time>().unwrap().micros(), time.micros() - 3);
    }
}
