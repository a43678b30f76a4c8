//! The `deduplication_keys` table: the fingerprints of accepted deliveries.

use crate::{
    model::{Duration, EventId, Result, Timestamp},
    store::{Db, WriteDb},
};
use sha2::{Digest, Sha256};

/// The hash that identifies duplicates of a delivery.
#[derive(Clone, Copy, Debug)]
pub struct Fingerprint {
    pub hash: [u8; 16],
    /// The deduplication window, or `None` if the fingerprint never expires.
    window: Option<Duration>,
}

impl Fingerprint {
    /// Fingerprints an `id` that is unique within `scope`. The fingerprint never expires.
    pub fn from_id(scope: impl std::fmt::Display, id: impl AsRef<[u8]>) -> Self {
        let digest = Sha256::new().chain_update(format!("{scope}\0")).chain_update(id).finalize();
        Self { hash: std::array::from_fn(|index| digest[index]), window: None }
    }

    /// The deduplication window, or `None` if the fingerprint never expires.
    pub fn window(&self) -> Option<Duration> {
        self.window
    }

    /// Fingerprints `content` that has no id. It is a duplicate only within `window` of its first delivery.
    pub fn from_content(scope: impl std::fmt::Display, content: &[u8], window: Duration) -> Self {
        Self {
            window: (window < Duration::FOREVER).then_some(window),
            ..Self::from_id(format_args!("content of {scope}"), content)
        }
    }
}

/// Returns the first event id and the event count of the delivery with `fingerprint`, unless it has expired.
pub fn find(db: &Db, fingerprint: &Fingerprint, now: Timestamp) -> Result<Option<(EventId, u32)>> {
    let sql = "SELECT first_event_id, event_count FROM deduplication_keys
               WHERE hash = ? AND (expires_at IS NULL OR expires_at > ?)";
    db.query_row(sql, (fingerprint.hash, now), |row| row.try_into())
}

pub fn insert(
    db: &WriteDb,
    fingerprint: &Fingerprint,
    first_event_id: EventId,
    event_count: u32,
    now: Timestamp,
) -> Result<()> {
    let expires_at = fingerprint.window.map(|window| now + window);
    db.execute(
        "REPLACE INTO deduplication_keys VALUES (?, ?, ?, ?)",
        (fingerprint.hash, first_event_id, event_count, expires_at),
    )
    .map(drop)
}
