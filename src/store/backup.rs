//! Backup files: a compact copy of the database, with the home's key in an extra table.

use super::{Db, WriteDb};
use crate::model::{Error, Result};
use std::{fs::File, path::Path};

/// The name prefix of a backup file that is still being written.
pub(super) const TEMPORARY_PREFIX: &str = ".flowtrig-backup-";

/// Writes one snapshot of `db` to `path`, atomically and synced. Returns its size in bytes.
pub fn write(db: &Db, key: &[u8], path: &Path) -> Result<u64> {
    let directory = path.parent().unwrap_or(path);
    let temporary_file = tempfile::NamedTempFile::with_prefix_in(TEMPORARY_PREFIX, directory)?;
    let temporary_path =
        temporary_file.path().to_str().ok_or_else(|| Error::invalid("the backup path is not valid UTF-8"))?;
    db.run_statement("VACUUM INTO ?", [temporary_path])?;

    let backup_db = Db::open_unchecked(temporary_file.path())?;
    backup_db.execute_batch("CREATE TABLE backup_key (key BLOB NOT NULL) STRICT")?;
    backup_db.run_statement("INSERT INTO backup_key VALUES (?)", [key])?;
    drop(backup_db);

    temporary_file.as_file().sync_all()?;
    let file = temporary_file.persist(path).map_err(|error| error.error)?;
    File::open(directory)?.sync_all()?;
    Ok(file.metadata()?.len())
}

/// Whether the file at `path` is a backup. Opens it read-only, so a file of any type is left unchanged.
pub fn is_backup(path: &Path) -> bool {
    let open_result = rusqlite::Connection::open_with_flags(path, rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY);
    open_result.is_ok_and(|connection| connection.prepare("SELECT key FROM backup_key").is_ok())
}

/// Converts a copy of a backup into a database, and returns its key.
pub fn take_key(db: &WriteDb) -> Result<Vec<u8>> {
    let key = db
        .query_value("SELECT key FROM backup_key", [])?
        .ok_or_else(|| Error::refused("the backup contains no key"))?;
    db.execute_batch("DROP TABLE backup_key; PRAGMA journal_mode = WAL")?;
    Ok(key)
}
