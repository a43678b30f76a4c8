//! The `secrets` table: encrypted secrets by owner and name.

use crate::{
    model::{Error, Name, Result, SecretOwner, Timestamp},
    store::{Db, SecretCipher, WriteDb, encoding::encode_secret_associated_data},
};

pub fn set(
    db: &WriteDb,
    cipher: &SecretCipher,
    owner: &SecretOwner,
    name: &str,
    value: &str,
    now: Timestamp,
) -> Result<()> {
    let ciphertext = cipher.encrypt(&encode_secret_associated_data(owner, name), value.as_bytes())?;
    db.execute("REPLACE INTO secrets VALUES (?, ?, ?, ?)", (owner.to_string(), name, ciphertext, now)).map(drop)
}

/// Returns the decrypted value of the secret, and its `updated_at`.
pub fn find(db: &Db, cipher: &SecretCipher, owner: &SecretOwner, name: &str) -> Result<Option<(String, Timestamp)>> {
    let sql = "SELECT ciphertext, updated_at FROM secrets WHERE owner = ? AND name = ?";
    let Some((ciphertext, updated_at)) =
        db.query_row(sql, (owner.to_string(), name), |row| <(Vec<u8>, _)>::try_from(row))?
    else {
        return Ok(None);
    };
    let value = String::from_utf8(cipher.decrypt(&encode_secret_associated_data(owner, name), &ciphertext)?)
        .map_err(Error::unavailable)?;
    Ok(Some((value, updated_at)))
}

pub fn exists(db: &Db, owner: &SecretOwner, name: &str) -> Result<bool> {
    Ok(db
        .query_value::<bool>("SELECT 1 FROM secrets WHERE owner = ? AND name = ?", (owner.to_string(), name))?
        .is_some())
}

pub fn has_any(db: &Db) -> Result<bool> {
    Ok(db.query_value::<bool>("SELECT 1 FROM secrets LIMIT 1", [])?.is_some())
}

pub fn list_names(db: &Db, owner: &SecretOwner) -> Result<Vec<(Name, Timestamp)>> {
    db.query_rows("SELECT name, updated_at FROM secrets WHERE owner = ?", [owner.to_string()], |row| row.try_into())
}

pub fn delete(db: &WriteDb, owner: &SecretOwner, name: &str) -> Result<bool> {
    Ok(db.execute("DELETE FROM secrets WHERE owner = ? AND name = ?", (owner.to_string(), name))? > 0)
}

pub fn delete_by_owner(db: &WriteDb, owner: &SecretOwner) -> Result<()> {
    db.execute("DELETE FROM secrets WHERE owner = ?", [owner.to_string()]).map(drop)
}

/// Fails unless `cipher` decrypts every stored secret.
pub fn verify_decryption(db: &Db, cipher: &SecretCipher) -> Result<()> {
    let rows = db.query_rows("SELECT owner || '/' || name, ciphertext FROM secrets", [], |row| {
        <(String, Vec<u8>)>::try_from(row)
    })?;
    for (associated_data, ciphertext) in rows {
        cipher.decrypt(associated_data.as_bytes(), &ciphertext)?;
    }
    Ok(())
}
