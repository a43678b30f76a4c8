//! Parses user-entered dates and times as local times of a zone.

use super::{
    Zone,
    zone::{SECONDS_PER_DAY, to_civil_datetime},
};
use crate::model::{Error, Result, Timestamp, text};
use jiff::civil::{Date, Time};

/// The direction in which to search for a time of day that has no date.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SearchDirection {
    /// The latest occurrence at or before now.
    Past,
    /// The first occurrence after now.
    Future,
}

impl Zone {
    /// Parses an instant, or a local time in this zone: `2027-01-05 09:00`, `2027-01-05`, `09:00` or `9am`. An
    /// ambiguous local time resolves to its first occurrence, and a skipped one to the end of the gap.
    pub fn parse_time(&self, text: &str, now: Timestamp, direction: SearchDirection) -> Result<Timestamp> {
        let text = text.trim();
        if let Ok(instant) = text.parse() {
            return Ok(instant);
        }

        let resolve_on_day = |epoch_day: i64, time: Time| {
            Timestamp::from_seconds(
                self.resolve_local_time(epoch_day * SECONDS_PER_DAY + time.duration_since(Time::midnight()).as_secs()),
            )
        };
        if let Some(time) = parse_time_of_day(text) {
            let today = self.to_local_seconds(now.as_seconds()).div_euclid(SECONDS_PER_DAY);
            let nearest_instant = match direction {
                SearchDirection::Past => (0..)
                    .map(|day_offset| resolve_on_day(today - day_offset, time))
                    .take(3)
                    .find(|instant| *instant <= now),
                SearchDirection::Future => {
                    (today..).map(|day| resolve_on_day(day, time)).take(3).find(|instant| *instant > now)
                }
            };
            return nearest_instant.ok_or_else(|| build_parse_error(text));
        }

        let (date_text, time_text) = text.split_once([' ', 'T', 't']).unwrap_or((text, "00:00"));
        let date = date_text.parse::<Date>().map_err(|_| build_parse_error(text))?;
        let time = parse_time_of_day(time_text).ok_or_else(|| build_parse_error(text))?;
        Ok(resolve_on_day(date.duration_since(to_civil_datetime(0).date()).as_secs() / SECONDS_PER_DAY, time))
    }
}

/// Parses `09:00`, `9:00`, `09:00:30`, `9am` or `9:30 PM`.
pub(super) fn parse_time_of_day(text: &str) -> Option<Time> {
    let text = text.trim().to_ascii_uppercase();
    ["%H:%M", "%H:%M:%S", "%I:%M %p", "%I %p"].into_iter().find_map(|format| Time::strptime(format, &text).ok())
}

fn build_parse_error(text: &str) -> Error {
    let parts = text.split(['/', '.', '-', ' ', 'T']).take(3);
    let numbers: Vec<_> = parts.map_while(|part| part.parse::<u16>().ok()).collect();
    let is_invalid_date = text.get(..10).is_some_and(|date| date.parse::<Date>().is_err());
    let last_word = text.rsplit_once(' ').map_or("", |(_, suffix)| suffix);
    let cause = match numbers[..] {
        [1..=12, 1..=12, _] => "is ambiguous: the day or the month could come first",
        [1000..=9999, 1..=12, 29..=31] if is_invalid_date => "is on a day that does not exist",
        _ if text.contains(':') && last_word.len() > 2 && last_word.starts_with(char::is_uppercase) => {
            "ends in a zone's name, which only a schedule's `tz` takes"
        }
        _ => "is not a time",
    };
    Error::invalid(format!("{:?} {cause}", text::truncate_text(text, 60)))
        .with_hint("write it as 2027-01-31 09:00, 09:00 or 2027-01-31T09:00:00Z")
}
