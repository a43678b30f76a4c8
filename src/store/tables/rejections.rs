//! The `rejections` table: the most recent rejected deliveries of each source, without their bodies.

use crate::{
    model::{ErrorKind, Name, Result, Timestamp},
    store::{Db, WriteDb},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_REJECTION_COUNT: u32 = 20;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Rejection {
    pub source: Name,
    #[serde(rename = "time")]
    pub rejected_at: Timestamp,
    pub kind: ErrorKind,
    pub cause: String,
}

record!(Rejection, "rejections", source, rejected_at, kind, cause);

pub fn insert(db: &WriteDb, rejection: &Rejection) -> Result<()> {
    db.insert_record(rejection)?;
    let sql = "DELETE FROM rejections WHERE id IN (SELECT id FROM rejections WHERE source = ? ORDER BY id DESC LIMIT -1 OFFSET ?)";
    db.execute(sql, (&rejection.source, MAX_REJECTION_COUNT)).map(drop)
}

/// Returns the rejections of `source`, newest first.
pub fn list_by_source(db: &Db, source: &Name) -> Result<Vec<Rejection>> {
    db.select_records("WHERE source = ? ORDER BY id DESC", [source])
}
