//! The `schedules` table: the cursor and next due time of each schedule.

use crate::{
    model::{Name, Result, Timestamp},
    store::{Db, WriteDb},
};

#[derive(Clone, Debug)]
pub struct ScheduleCursor {
    pub name: Name,
    pub timing_spec: String,
    pub anchor_at: Timestamp,
    pub cursor_at: Timestamp,
    pub due_at: Option<Timestamp>,
    /// The cursor before a backward jump of the clock reset it.
    pub pre_rewind_cursor_at: Option<Timestamp>,
}

record!(ScheduleCursor, "schedules", name, timing_spec, anchor_at, cursor_at, due_at, pre_rewind_cursor_at);

pub fn save(db: &WriteDb, schedule_cursor: &ScheduleCursor) -> Result<()> {
    let ScheduleCursor { name, timing_spec, anchor_at, cursor_at, due_at, pre_rewind_cursor_at } = schedule_cursor;
    let sql = "INSERT INTO schedules VALUES (?1, ?2, ?3, ?4, ?5, ?6)
               ON CONFLICT DO UPDATE SET timing_spec = ?2, anchor_at = ?3, cursor_at = ?4, due_at = ?5,
               pre_rewind_cursor_at = ?6";
    db.execute(sql, (name, timing_spec, anchor_at, cursor_at, due_at, pre_rewind_cursor_at)).map(drop)
}

pub fn find(db: &Db, name: &Name) -> Result<Option<ScheduleCursor>> {
    db.find_record("WHERE name = ?", [name])
}

pub fn clear_due_time(db: &WriteDb, name: &Name) -> Result<()> {
    db.execute("UPDATE schedules SET due_at = NULL WHERE name = ?", [name]).map(drop)
}

pub fn postpone(db: &WriteDb, name: &Name, due_at: Timestamp) -> Result<()> {
    db.execute("UPDATE schedules SET due_at = ? WHERE name = ?", (due_at, name)).map(drop)
}

pub fn list_due_names(db: &Db, now: Timestamp, limit: u32) -> Result<Vec<Name>> {
    db.query_values("SELECT name FROM schedules WHERE due_at <= ? ORDER BY due_at LIMIT ?", (now, limit))
}

/// Resets to `now` each cursor that is later than `threshold`, and makes its schedule due.
pub fn rewind_cursors(db: &WriteDb, threshold: Timestamp, now: Timestamp) -> Result<()> {
    let sql = "UPDATE schedules INDEXED BY schedules_by_cursor
               SET pre_rewind_cursor_at = max(cursor_at, coalesce(pre_rewind_cursor_at, cursor_at)), cursor_at = ?2,
               due_at = ?2
               WHERE due_at IS NOT NULL AND cursor_at > ?1";
    db.execute(sql, (threshold, now)).map(drop)
}

pub fn find_next_due_time(db: &Db) -> Result<Option<Timestamp>> {
    db.query_value("SELECT min(due_at) FROM schedules WHERE due_at IS NOT NULL", [])
}
