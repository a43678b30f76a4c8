//! A write that tests whether the disk accepts a commit.

use super::WriteDb;
use crate::model::Result;

/// Adds at least `byte_count` bytes to the transaction's commit, and leaves every table unchanged.
pub fn write(db: &WriteDb, byte_count: u32) -> Result<()> {
    // No environment variable's name starts with `=`, so the row conflicts with none.
    db.execute("INSERT INTO environment VALUES ('=' || hex(zeroblob(? / 2)))", [byte_count])?;
    db.execute("DELETE FROM environment WHERE name >= '=' AND name < '>'", [])?;
    Ok(())
}
