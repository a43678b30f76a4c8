//! The `daemon_calls` table: provider calls that a command delegates to the daemon. A row exists only while its command
//! waits for the response.

use crate::{
    model::{Name, Result, Timestamp},
    store::{Db, WriteDb},
};

/// A call that has no response yet.
pub struct PendingDaemonCall {
    pub id: i64,
    pub source: Name,
    /// The call as JSON.
    pub request: String,
}

pub fn insert(db: &WriteDb, source: &Name, request: &str, now: Timestamp, expires_at: Timestamp) -> Result<i64> {
    db.execute("DELETE FROM daemon_calls WHERE expires_at < ?", [now])?;
    db.execute(
        "INSERT INTO daemon_calls (source, request, expires_at) VALUES (?, ?, ?)",
        (source, request, expires_at),
    )?;
    Ok(db.last_insert_id())
}

/// Returns the unexpired calls that have no response, oldest first.
pub fn list_pending(db: &Db, now: Timestamp) -> Result<Vec<PendingDaemonCall>> {
    db.query_rows(
        "SELECT id, source, request FROM daemon_calls WHERE response IS NULL AND expires_at > ? ORDER BY id",
        [now],
        |row| Ok(PendingDaemonCall { id: row.get(0)?, source: row.get(1)?, request: row.get(2)? }),
    )
}

pub fn set_response(db: &WriteDb, id: i64, response: &str) -> Result<()> {
    db.execute("UPDATE daemon_calls SET response = ? WHERE id = ?", (response, id)).map(drop)
}

pub fn find_response(db: &Db, id: i64) -> Result<Option<String>> {
    db.query_value("SELECT response FROM daemon_calls WHERE id = ?", [id])
}

pub fn delete(db: &WriteDb, id: i64) -> Result<()> {
    db.execute("DELETE FROM daemon_calls WHERE id = ?", [id]).map(drop)
}
