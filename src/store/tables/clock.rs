//! The recorded state of the wall clock.

use crate::{
    model::{Result, Timestamp},
    store::{Db, WriteDb},
};

/// `schema.sql` documents the fields.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClockState {
    pub observed_at: Timestamp,
    pub trusted_at: Timestamp,
    pub high_water_at: Timestamp,
    pub first_jump_at: Option<Timestamp>,
    pub last_jump_at: Option<Timestamp>,
}

record!(ClockState, "clock", observed_at, trusted_at, high_water_at, first_jump_at, last_jump_at);

pub fn find(db: &Db) -> Result<Option<ClockState>> {
    db.find_record("", [])
}

/// Returns the creation time of the oldest user, which is the home's first use, or `None` if there is no user.
pub fn find_first_use_time(db: &Db) -> Result<Option<Timestamp>> {
    db.query_value("SELECT min(created_at) FROM users", [])
}

pub fn save(db: &WriteDb, state: &ClockState) -> Result<()> {
    let ClockState { observed_at, trusted_at, high_water_at, first_jump_at, last_jump_at } = state;
    let values = (observed_at, trusted_at, high_water_at, first_jump_at, last_jump_at);
    db.execute("REPLACE INTO clock VALUES (1, ?, ?, ?, ?, ?)", values).map(drop)
}

/// Restarts, from `now`, every timer that was set at `since` or later.
pub fn restart_timers(db: &WriteDb, since: Timestamp, now: Timestamp) -> Result<()> {
    let statements = [
        "UPDATE runs SET due_at = due_at - (coalesce(attempts.ended_at, attempts.started_at) - ?2) FROM attempts
         WHERE due_at >= ?1 AND attempts.run_id = runs.id AND attempts.step_index = runs.step_index
         AND attempts.attempt_number = runs.attempt_count
         AND coalesce(attempts.ended_at, attempts.started_at) >= ?1",
        "UPDATE dispatches SET due_at = due_at - (updated_at - ?2) WHERE due_at >= ?1 AND updated_at >= ?1",
        "UPDATE gates SET expires_at = expires_at - (created_at - ?2) WHERE state = 'pending' AND created_at >= ?1",
        "UPDATE deduplication_keys SET expires_at = expires_at - (received_at - ?2) FROM events
         WHERE expires_at >= ?1 AND events.id = deduplication_keys.first_event_id AND received_at >= ?1",
        "UPDATE ci_polls SET next_poll_at = ?2 WHERE next_poll_at >= ?1",
        "UPDATE outbox SET due_at = ?2 WHERE state = 'queued' AND due_at >= ?1",
    ];
    for sql in statements {
        db.execute(sql, (since, now))?;
    }
    Ok(())
}
