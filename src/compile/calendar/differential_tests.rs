//! Differential tests: compares seeded random expressions with `croner` near offset transitions.

use super::{
    Calendar, Zone,
    tests::{build_cron_calendar, iterate_ticks, parse_utc},
    zone::SECONDS_PER_DAY,
};
use crate::model::{Duration, ScheduleDef, Timestamp};
use chrono::TimeZone;
use croner::parser::{CronParser, FixedTimeRule};
use fastrand::Rng;
use jiff::tz::TimeZoneDatabase;

/// Zones with transitions of 30 minutes, one hour and two hours, at midnight, and twice within weeks.
const ZONES: [&str; 10] = [
    "UTC",
    "America/New_York",
    "Europe/London",
    "Australia/Lord_Howe",
    "Antarctica/Troll",
    "America/Santiago",
    "America/Havana",
    "Africa/Casablanca",
    "Pacific/Chatham",
    "Asia/Kathmandu",
];

struct TestCase {
    expression: String,
    calendar: Calendar,
    after: Timestamp,
}

fn generate_field(rng: &mut Rng, min_value: u8, max_value: u8, wildcard_weight: u8) -> String {
    let start = rng.u8(min_value..=max_value);
    let end = rng.u8(start..=max_value);
    match rng.u8(..5 + wildcard_weight) {
        0 => start.to_string(),
        1 => format!("{start},{end}"),
        2 => format!("{start}-{end}"),
        3 => format!("{start}-{end}/{}", rng.u8(1..=4)),
        4 => format!("*/{}", rng.u8(1..=max_value.min(20))),
        _ => "*".into(),
    }
}

/// Generates a valid expression, its calendar, and a start time near an offset transition of its zone.
fn generate_test_case(rng: &mut Rng) -> TestCase {
    // Transitions occur at night, so half of the cases use only the hours 0 to 3.
    let last_hour = if rng.bool() { 3 } else { 23 };
    let ranges = [(0, 59, 1), (0, last_hour, 1), (1, 31, 12), (1, 12, 20), (0, 7, 10)];
    let expression = ranges
        .map(|(min_value, max_value, wildcard_weight)| generate_field(rng, min_value, max_value, wildcard_weight))
        .join(" ");
    if Calendar::new(&ScheduleDef { cron: Some(expression.clone()), ..Default::default() }, Timestamp(0)).is_err() {
        return generate_test_case(rng);
    }
    // Both implementations use the compiled rules, so the result is independent of the host's tzdata version.
    let zone = Zone::from_database(ZONES[rng.usize(..ZONES.len())], &TimeZoneDatabase::none()).unwrap();
    let start = parse_utc("2020-01-01T00:00").as_seconds() + rng.i64(0..10 * 365 * SECONDS_PER_DAY);
    let transition = zone.find_transition(start, start + 365 * SECONDS_PER_DAY).unwrap_or(start);
    let lead_seconds = [600, 3 * 3600, 2 * SECONDS_PER_DAY][rng.usize(..3)];
    let calendar = Calendar { zone, ..build_cron_calendar(&expression, "UTC") };
    let after = Timestamp::from_seconds(transition - rng.i64(-lead_seconds / 3..lead_seconds));
    TestCase { expression, calendar, after }
}

/// Describes how `croner` differs from Debian's cron for `expression`, if it does. `tests.rs` covers those cases.
fn find_known_difference(expression: &str) -> Option<&'static str> {
    let fields: Vec<_> = expression.split(' ').collect();
    let time_fields = [fields[0], fields[1]];
    let day_fields = [fields[2], fields[4]];
    if day_fields.iter().any(|day| day.starts_with("*/")) && !day_fields.contains(&"*") {
        return Some("a day field like */2 counts as restricted, so either day field may match");
    }
    let is_fixed_time = time_fields.iter().all(|field| !field.starts_with('*'));
    (is_fixed_time && time_fields.iter().any(|field| field.contains('/')))
        .then_some("a stepped range of minutes or hours is treated as a wildcard at offset transitions")
}

#[test]
fn ticks_match_croner_except_for_known_differences() {
    let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
    let mut rng = Rng::with_seed(1);
    let cases = std::iter::repeat_with(|| generate_test_case(&mut rng));
    for TestCase { expression, calendar, after } in
        cases.filter(|case| find_known_difference(&case.expression).is_none()).take(3000)
    {
        let tz: chrono_tz::Tz = calendar.zone().name().parse().unwrap();
        let expected = parser.parse(&expression).unwrap().iter_after(tz.timestamp_millis_opt(after.0).unwrap());
        let expected: Vec<_> = expected.take(12).map(|tick| Timestamp(tick.timestamp_millis()).to_string()).collect();
        let actual: Vec<_> = iterate_ticks(&calendar, after).take(12).map(|tick| tick.to_string()).collect();
        assert_eq!(actual, expected, "{expression} in {tz} after {after}");
    }
}

#[test]
fn count_ticks_matches_iteration() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..300 {
        let TestCase { expression, calendar, after } = generate_test_case(&mut rng);
        let until = after + Duration::from_seconds(rng.i64(0..4 * SECONDS_PER_DAY));
        let expected = (1..).zip(iterate_ticks(&calendar, after).take_while(|tick| *tick <= until)).last();
        assert_eq!(
            calendar.count_ticks(after, until),
            expected,
            "{expression} in {} after {after}",
            calendar.zone().name()
        );
    }
}
