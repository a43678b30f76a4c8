//! Time zones: UTC offsets, offset transitions and conversion between instants and local times.
//!
//! Rules come from the host's database, which system updates keep current. The rules compiled into `chrono-tz` become
//! outdated, so they are only a fallback. In the `calendar` module, an instant is seconds since the epoch, and a local
//! time is an instant plus the zone's offset.

use crate::model::{Error, Result, Timestamp, text};
use chrono::{Offset, TimeZone as _};
use chrono_tz::{TZ_VARIANTS, Tz, TzOffset};
use jiff::tz::{TimeZone, TimeZoneDatabase};
use std::{
    collections::HashMap,
    fs::File,
    io::{BufRead, BufReader},
    path::PathBuf,
    sync::LazyLock,
};

/// One day exceeds every UTC offset, and is shorter than the interval between two transitions of one zone.
pub(super) const SECONDS_PER_DAY: i64 = 86_400;

static ZONES_BY_LOWERCASE_NAME: LazyLock<HashMap<String, Tz>> =
    LazyLock::new(|| TZ_VARIANTS.iter().map(|tz| (tz.name().to_ascii_lowercase(), *tz)).collect());

/// An IANA time zone.
#[derive(Clone, Debug)]
pub struct Zone {
    name: &'static str,
    rules: ZoneRules,
}

#[derive(Clone, Debug)]
enum ZoneRules {
    Host(TimeZone),
    Compiled(Tz),
}

impl Zone {
    /// Looks up `name`, ignoring case. jiff caches the rules, and reloads them when the database changes.
    pub fn from_name(name: &str) -> Result<Self> {
        Self::from_database(name, jiff::tz::db())
    }

    pub(super) fn from_database(name: &str, database: &TimeZoneDatabase) -> Result<Self> {
        let tz = *ZONES_BY_LOWERCASE_NAME
            .get(&name.trim().to_ascii_lowercase())
            .ok_or_else(|| build_unknown_zone_error(name))?;
        Ok(Self { name: tz.name(), rules: database.get(tz.name()).map_or(ZoneRules::Compiled(tz), ZoneRules::Host) })
    }

    /// Returns the host's zone, or UTC if that zone has no IANA name.
    pub fn from_host() -> Self {
        let host_zone = TimeZone::system().iana_name().and_then(|name| Self::from_name(name).ok());
        host_zone.unwrap_or(Self { name: "UTC", rules: ZoneRules::Compiled(Tz::UTC) })
    }

    pub fn name(&self) -> &str {
        self.name
    }

    /// Formats `time` as "Tue 2027-01-05 09:00 CET", with seconds if they are nonzero.
    pub fn format_time(&self, time: Timestamp) -> String {
        let local_time = to_civil_datetime(self.to_local_seconds(time.as_seconds()));
        let format = if local_time.second() == 0 { "%a %F %H:%M" } else { "%a %F %T" };
        let abbreviation = match &self.rules {
            ZoneRules::Host(rules) => rules.to_offset_info(time.to_jiff()).abbreviation().to_owned(),
            ZoneRules::Compiled(tz) => get_compiled_offset(*tz, time).to_string(),
        };
        format!("{} {abbreviation}", local_time.strftime(format))
    }

    /// Formats `time` as "2027-01-05 09:00:00", for a table column whose times are all in this zone.
    pub fn format_time_without_zone(&self, time: Timestamp) -> String {
        to_civil_datetime(self.to_local_seconds(time.as_seconds())).strftime("%F %T").to_string()
    }

    pub(super) fn compute_offset(&self, instant: i64) -> i64 {
        let time = Timestamp::from_seconds(instant);
        match &self.rules {
            ZoneRules::Host(rules) => rules.to_offset(time.to_jiff()).seconds().into(),
            ZoneRules::Compiled(tz) => get_compiled_offset(*tz, time).fix().local_minus_utc().into(),
        }
    }

    pub(super) fn to_local_seconds(&self, instant: i64) -> i64 {
        instant + self.compute_offset(instant)
    }

    /// Returns the first instant in `(after, until]` at which the UTC offset changes.
    pub(super) fn find_transition(&self, after: i64, until: i64) -> Option<i64> {
        let offset = self.compute_offset(after);
        let mut day_ranges =
            (after..until).step_by(SECONDS_PER_DAY as usize).map(|start| (start, until.min(start + SECONDS_PER_DAY)));
        let (mut lower_bound, mut upper_bound) = day_ranges.find(|(_, end)| self.compute_offset(*end) != offset)?;
        while upper_bound - lower_bound > 1 {
            let midpoint = lower_bound.midpoint(upper_bound);
            if self.compute_offset(midpoint) == offset {
                lower_bound = midpoint;
            } else {
                upper_bound = midpoint;
            }
        }
        Some(upper_bound)
    }

    /// Returns the first instant whose local time is at least `local_time`: the first occurrence of an ambiguous time,
    /// or the end of the gap for a skipped time.
    pub(super) fn resolve_local_time(&self, local_time: i64) -> i64 {
        let mut search_start = local_time - SECONDS_PER_DAY;
        loop {
            let instant = search_start.max(local_time - self.compute_offset(search_start));
            match self.find_transition(search_start, instant) {
                Some(transition) => search_start = transition,
                None => return instant,
            }
        }
    }
}

/// Converts `local_time` to a date and a time of day.
pub(super) fn to_civil_datetime(local_time: i64) -> jiff::civil::DateTime {
    TimeZone::UTC.to_datetime(Timestamp::from_seconds(local_time).to_jiff())
}

fn get_compiled_offset(tz: Tz, time: Timestamp) -> TzOffset {
    tz.offset_from_utc_datetime(&chrono::DateTime::from_timestamp_millis(time.0).unwrap_or_default().naive_utc())
}

/// Builds an error that suggests the zone with the same city as `name`, or else the most similar zone name.
fn build_unknown_zone_error(name: &str) -> Error {
    let name = text::truncate_text(name.trim(), 60);
    let error =
        Error::invalid(format!("{name:?} is not a time zone")).with_hint("use an IANA name, such as Europe/Berlin");
    let extract_city = |name: &str| name.rsplit('/').next().unwrap_or(name).replace(' ', "_").to_ascii_lowercase();
    let names = TZ_VARIANTS.iter().map(|tz| tz.name());
    match names.clone().find(|zone_name| extract_city(zone_name) == extract_city(&name)) {
        Some(zone_name) => error.with_suggestion(zone_name, [zone_name]),
        None => error.with_suggestion(&name, names),
    }
}

/// Returns the version of the host's time zone database, such as "2026c".
pub fn read_tzdata_version() -> Option<String> {
    const DEFAULT_ZONEINFO_DIRECTORIES: [&str; 3] = ["/usr/share/zoneinfo", "/usr/share/lib/zoneinfo", "/etc/zoneinfo"];
    let mut directories =
        std::env::var_os("TZDIR").map(PathBuf::from).into_iter().chain(DEFAULT_ZONEINFO_DIRECTORIES.map(PathBuf::from));
    read_version_from_directory(&directories.find(|directory| directory.is_dir())?)
}

/// Reads the version from the first line of `tzdata.zi` (Linux) or `+VERSION` (macOS) in `directory`.
pub(super) fn read_version_from_directory(directory: &std::path::Path) -> Option<String> {
    [("tzdata.zi", "# version "), ("+VERSION", "")].into_iter().find_map(|(file_name, prefix)| {
        let line = BufReader::new(File::open(directory.join(file_name)).ok()?).lines().next()?.ok()?;
        Some(line.strip_prefix(prefix)?.trim().to_owned())
    })
}
