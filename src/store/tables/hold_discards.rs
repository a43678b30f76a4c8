//! The `hold_discards` table: requests to discard a trigger's holds.

use crate::{
    model::{Dispatch, DispatchId, DispatchReason, Name, Result, Timestamp},
    store::{Db, WriteDb},
};

#[derive(Clone, Debug)]
pub struct HoldDiscard {
    pub id: i64,
    pub trigger: Name,
    /// `None` matches every reason.
    pub reason: Option<DispatchReason>,
    /// Holds with a greater id are not discarded.
    pub last_dispatch_id: DispatchId,
    pub detail: String,
    pub due_at: Timestamp,
}

record!(HoldDiscard, "hold_discards", id, trigger, reason, last_dispatch_id, detail, due_at);

pub fn insert(db: &WriteDb, discard: &HoldDiscard) -> Result<()> {
    db.insert_record(discard).map(drop)
}

/// Returns the request with the earliest `due_at` that applies to `hold`.
pub fn find_for_hold(db: &Db, hold: &Dispatch) -> Result<Option<HoldDiscard>> {
    let clauses = "INDEXED BY hold_discards_by_trigger
                   WHERE trigger = ? AND last_dispatch_id >= ? AND (reason IS NULL OR reason = ?) ORDER BY due_at LIMIT 1";
    db.find_record(clauses, (&hold.trigger, hold.id, hold.decision.reason))
}

pub fn find_first_due(db: &Db, now: Timestamp) -> Result<Option<HoldDiscard>> {
    db.find_record("WHERE due_at <= ? ORDER BY due_at LIMIT 1", [now])
}

pub fn find_next_due_time(db: &Db) -> Result<Option<Timestamp>> {
    db.query_value("SELECT min(due_at) FROM hold_discards", [])
}

/// Returns up to `limit` holds that `discard` applies to.
pub fn list_hold_ids(db: &Db, discard: &HoldDiscard, limit: u32) -> Result<Vec<DispatchId>> {
    let HoldDiscard { trigger, reason, last_dispatch_id, .. } = discard;
    let select_sql =
        "SELECT id FROM dispatches INDEXED BY holds_by_trigger WHERE outcome = 'waiting' AND trigger = ? AND id <= ?";
    match reason {
        Some(reason) => {
            db.query_values(&format!("{select_sql} AND reason = ? LIMIT ?"), (trigger, last_dispatch_id, reason, limit))
        }
        None => db.query_values(&format!("{select_sql} LIMIT ?"), (trigger, last_dispatch_id, limit)),
    }
}

pub fn delete(db: &WriteDb, id: i64) -> Result<()> {
    db.execute("DELETE FROM hold_discards WHERE id = ?", [id]).map(drop)
}

pub fn delete_not_yet_due(db: &WriteDb, trigger: &Name, now: Timestamp) -> Result<()> {
    db.execute("DELETE FROM hold_discards WHERE trigger = ? AND due_at > ?", (trigger, now)).map(drop)
}
