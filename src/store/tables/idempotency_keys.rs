//! The `idempotency_keys` table: the responses to write requests that had an idempotency key.

use crate::{
    model::{Result, Timestamp},
    store::{Db, WriteDb},
};

/// Returns the request hash and the encrypted response for `key_hash`, unless the row has expired.
pub fn find(db: &Db, key_hash: &[u8], now: Timestamp) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
    db.query_row(
        "SELECT request_hash, ciphertext FROM idempotency_keys WHERE key_hash = ? AND expires_at > ?",
        (key_hash, now),
        |row| row.try_into(),
    )
}

pub fn insert(
    db: &WriteDb,
    key_hash: &[u8],
    request_hash: &[u8],
    ciphertext: &[u8],
    expires_at: Timestamp,
) -> Result<()> {
    db.execute("REPLACE INTO idempotency_keys VALUES (?, ?, ?, ?)", (key_hash, request_hash, ciphertext, expires_at))
        .map(drop)
}
