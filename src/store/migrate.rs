//! The database's format, and the migrations between formats.
//!
//! `rusqlite_migration` requires an older `rusqlite` than this crate uses, so migrations are implemented here.

use super::{Db, failpoint};
use crate::model::{Error, Result};

/// The version of `schema.sql`, stored in `user_version`.
pub const FORMAT_VERSION: u32 = MIGRATIONS.len() as u32 + 1;
/// The script at index N converts format N + 1 to format N + 2. A released script never changes.
const MIGRATIONS: [&str; 1] = [include_str!("../../migrations/2.sql")];
/// "ftrg", stored in `application_id`.
const APPLICATION_ID: u32 = 0x6674_7267;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DatabaseFormat {
    Empty,
    Older(u32),
    Current,
}

/// Reads the format of `db` without writing. Fails if the database is newer or belongs to another program.
pub(super) fn read_format(db: &Db) -> Result<DatabaseFormat> {
    let sql = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
               FROM pragma_application_id, pragma_user_version";
    match db.connection.query_row(sql, [], |row| <(u32, u32, u32)>::try_from(row))? {
        (0, 0, 0) => Ok(DatabaseFormat::Empty),
        (APPLICATION_ID, FORMAT_VERSION, _) => Ok(DatabaseFormat::Current),
        (APPLICATION_ID, version @ 1..FORMAT_VERSION, _) => Ok(DatabaseFormat::Older(version)),
        (APPLICATION_ID, version @ FORMAT_VERSION.., _) => Err(Error::refused(format!(
            "the database has format {version}, from a newer flowtrig; this version reads format {FORMAT_VERSION}"
        ))
        .with_hint("upgrade flowtrig; nothing was changed")),
        _ => Err(Error::refused("the file is not a flowtrig database")
            .with_hint("choose another --home; nothing was changed")),
    }
}

/// Converts a database of `format` to the current format in one transaction. No other connection may be open.
pub(super) fn upgrade(db: &Db, format: DatabaseFormat) -> Result<()> {
    let scripts = match format {
        DatabaseFormat::Current => return Ok(()),
        DatabaseFormat::Older(version) => &MIGRATIONS[version as usize - 1..],
        DatabaseFormat::Empty => {
            db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")?;
            &[include_str!("../../schema.sql")]
        }
    };
    // A migration sorts whole tables, which may not fit in memory.
    db.execute_batch("PRAGMA temp_store = FILE; BEGIN IMMEDIATE")?;
    for script in scripts {
        db.execute_batch(script).inspect_err(|_| db.rollback())?;
    }
    db.execute_batch(&format!("PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION}"))?;
    failpoint::evaluate_if(format != DatabaseFormat::Empty, "migration-commit");
    db.execute_batch("COMMIT; PRAGMA temp_store = MEMORY")
}
