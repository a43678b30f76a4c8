//! The `chat_identities` table, which maps a chat provider's user ids to flowtrig users.

use crate::{
    model::{Name, Result},
    store::{Db, WriteDb},
};

pub fn link(db: &WriteDb, source: &Name, external_user_id: &str, user_name: &Name) -> Result<()> {
    db.execute("INSERT INTO chat_identities VALUES (?, ?, ?)", (source, external_user_id, user_name)).map(drop)
}

pub fn unlink(db: &WriteDb, source: &Name, external_user_id: &str) -> Result<()> {
    db.execute("DELETE FROM chat_identities WHERE source = ? AND external_user_id = ?", (source, external_user_id))
        .map(drop)
}

pub fn find_user_name(db: &Db, source: &Name, external_user_id: &str) -> Result<Option<Name>> {
    db.query_value(
        "SELECT user_name FROM chat_identities WHERE source = ? AND external_user_id = ?",
        (source, external_user_id),
    )
}

/// Returns the source and the external user id of each identity of `user_name`.
pub fn list_by_user(db: &Db, user_name: &Name) -> Result<Vec<(Name, String)>> {
    db.query_rows(
        "SELECT source, external_user_id FROM chat_identities WHERE user_name = ?
             ORDER BY source, external_user_id",
        [user_name],
        |row| row.try_into(),
    )
}
