//! Instants and durations, in whole milliseconds. Nothing here reads a clock.

use super::{Error, Result};
use std::{fmt, ops, str::FromStr, time::Duration as StdDuration};

/// An instant: milliseconds since the Unix epoch. Written in RFC 3339, UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub const fn from_seconds(seconds: i64) -> Self {
        Self(seconds.saturating_mul(1000))
    }

    pub const fn as_seconds(self) -> i64 {
        self.0.div_euclid(1000)
    }

    pub fn to_jiff(self) -> jiff::Timestamp {
        let bound = if self.0 < 0 { jiff::Timestamp::MIN } else { jiff::Timestamp::MAX };
        jiff::Timestamp::from_millisecond(self.0).unwrap_or(bound)
    }
}

impl From<jiff::Timestamp> for Timestamp {
    fn from(instant: jiff::Timestamp) -> Self {
        Self(instant.as_millisecond())
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_jiff().fmt(f)
    }
}

/// Parses the unambiguous formats that senders use: RFC 3339 and its variants
/// (`+0700`, a space, a trailing `UTC`), RFC 2822, and epoch seconds or milliseconds.
impl FromStr for Timestamp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        /// Epoch seconds from 1973 to 5138; a value 1,000 times as large is parsed as milliseconds.
        const EPOCH_SECONDS_RANGE: ops::Range<f64> = 1e8..1e11;
        let text = text.trim();
        let instant = match text.parse::<f64>() {
            Ok(number) if EPOCH_SECONDS_RANGE.contains(&number) => Some(Self((number * 1000.0).round() as i64)),
            Ok(number) => EPOCH_SECONDS_RANGE.contains(&(number / 1000.0)).then_some(Self(number as i64)),
            Err(_) => {
                let normalized = text.to_uppercase().replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
                let parse_rfc_2822 = || jiff::fmt::rfc2822::parse(text).map(|zoned| zoned.timestamp());
                normalized.parse().or_else(|_| parse_rfc_2822()).ok().map(Self::from)
            }
        };
        instant.ok_or_else(|| {
            Error::invalid(format!(
                "{:?} is not a time with a zone, in a supported format",
                super::text::truncate_text(text, 60)
            ))
            .with_hint("write it as 2027-01-31T09:00:00Z, or with an offset such as +01:00")
        })
    }
}

impl_string_serde!(Timestamp, { "type": "string", "format": "date-time" });

/// A duration, written `5s`, `10m`, `12h` or `7d`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Duration(pub i64);

impl Duration {
    pub const ZERO: Self = Self(0);
    /// Longer than any database will live, and short enough to add to a date.
    pub const FOREVER: Self = Self::from_days(1000 * 365);

    pub const fn from_seconds(count: i64) -> Self {
        Self(count.saturating_mul(1000))
    }

    pub const fn from_minutes(count: i64) -> Self {
        Self::from_seconds(count * 60)
    }

    pub const fn from_hours(count: i64) -> Self {
        Self::from_minutes(count * 60)
    }

    pub const fn from_days(count: i64) -> Self {
        Self::from_hours(count * 24)
    }

    /// Zero when negative.
    pub fn to_std(self) -> StdDuration {
        StdDuration::from_millis(self.0.max(0).unsigned_abs())
    }

    /// Formats the two largest units only: "12m 10s".
    pub fn format_approximate(self) -> String {
        let rounded = if self >= Self::from_seconds(1) { Self(self.0 / 1000 * 1000) } else { self };
        rounded.to_string().split(' ').take(2).collect::<Vec<_>>().join(" ")
    }

    /// The delay after `failure_count` consecutive failures: `self`, doubled each time, up to `limit`.
    pub fn compute_backoff(self, failure_count: u32, limit: Self) -> Self {
        Self(self.0.saturating_mul(1 << failure_count.saturating_sub(1).min(30))).min(limit)
    }
}

impl fmt::Display for Duration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self >= Self::FOREVER {
            return f.write_str("forever");
        }
        let mut remaining_millis = self.0.max(0);
        let mut parts = Vec::new();
        for (unit, unit_millis) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
            if remaining_millis >= unit_millis {
                parts.push(format!("{}{unit}", remaining_millis / unit_millis));
                remaining_millis %= unit_millis;
            }
        }
        f.write_str(&if parts.is_empty() { "0s".into() } else { parts.join(" ") })
    }
}

impl FromStr for Duration {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let build_error = |cause: &str| {
            Error::invalid(format!("{text:?} is not a duration{cause}")).with_hint("write it as 5s, 10m, 12h or 7d")
        };
        let lowercase = text.trim().to_lowercase();
        if text.split(|character: char| !character.is_alphabetic()).any(|unit| unit == "M") {
            return Err(build_error(": M could mean minutes or months"));
        }
        match lowercase.as_str() {
            "forever" => Ok(Self::FOREVER),
            _ => {
                let duration = humantime::parse_duration(&lowercase).map_err(|_| build_error(""))?;
                Ok(Self(duration.as_millis().try_into().unwrap_or(i64::MAX)).min(Self::FOREVER))
            }
        }
    }
}

impl_string_serde!(Duration, { "type": "string", "format": "duration-text", "examples": ["10m"] });

impl ops::Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.0))
    }
}

impl ops::Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.0))
    }
}

impl ops::Sub for Timestamp {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration(self.0.saturating_sub(earlier.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamp_formats_parse_to_the_same_instant() {
        for text in [
            "2027-01-05T09:00:00Z",
            "2027-01-05t09:00:00z",
            "2027-01-05 09:00:00 UTC",
            "2027-01-05T16:00:00.000+0700",
            "2027-01-05 04:00:00 -0500",
            "Tue, 05 Jan 2027 09:00:00 GMT",
            "1799139600",
            "1799139600000",
        ] {
            assert_eq!(text.parse::<Timestamp>().unwrap().to_string(), "2027-01-05T09:00:00Z", "{text}");
        }
        for ambiguous in ["2027-01-05 09:00", "01/05/2027", "20270105", "NaN"] {
            assert!(ambiguous.parse::<Timestamp>().is_err(), "{ambiguous}");
        }
    }

    #[test]
    fn durations_round_trip() {
        for text in ["0s", "250ms", "1m 30s", "12h", "7d", "forever"] {
            assert_eq!(text.parse::<Duration>().unwrap().to_string(), text);
        }
        assert_eq!("12H".parse(), Ok(Duration::from_hours(12)));
        assert!("5M".parse::<Duration>().unwrap_err().message.contains("minutes or months"));
        assert!("5".parse::<Duration>().is_err());
    }
}
