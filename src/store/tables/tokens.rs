//! The `tokens` table: API tokens, sign-in links and sessions. Only the hash of each secret is stored.

use crate::{
    model::{Name, Result, Token, TokenPurpose},
    store::{Db, WriteDb},
};
use sha2::{Digest, Sha256};

record!(Token, "tokens", name, user_name, scope, run_id, created_at, expires_at);

/// Hashes `secret`. It has 256 random bits, so it needs no salt or key stretching.
fn hash_secret(secret: &str) -> [u8; 32] {
    Sha256::digest(secret).into()
}

pub fn insert(db: &WriteDb, secret: &str, purpose: TokenPurpose, token: &Token) -> Result<()> {
    let sql = "INSERT INTO tokens (hash, purpose, name, user_name, scope, run_id, created_at, expires_at)
         VALUES (?, ?, ?, ?, ?, ?, ?, ?)";
    db.execute(
        sql,
        (
            hash_secret(secret),
            purpose,
            &token.name,
            &token.user_name,
            token.scope,
            token.run_id,
            token.created_at,
            token.expires_at,
        ),
    )
    .map(drop)
}

pub fn find(db: &Db, secret: &str, purpose: TokenPurpose) -> Result<Option<Token>> {
    db.find_record("WHERE hash = ? AND purpose = ?", (hash_secret(secret), purpose))
}

/// Returns the bearer tokens, newest first.
pub fn list_api_tokens(db: &Db) -> Result<Vec<Token>> {
    db.select_records("WHERE purpose = 'api' ORDER BY created_at DESC", [])
}

pub fn revoke(db: &WriteDb, user_name: &Name, name: &Name) -> Result<bool> {
    Ok(db.execute("DELETE FROM tokens WHERE purpose = 'api' AND user_name = ? AND name = ?", [user_name, name])? > 0)
}

pub fn delete(db: &WriteDb, secret: &str) -> Result<()> {
    db.execute("DELETE FROM tokens WHERE hash = ?", [hash_secret(secret)]).map(drop)
}

pub fn delete_by_user(db: &WriteDb, user_name: &Name) -> Result<()> {
    db.execute("DELETE FROM tokens WHERE user_name = ?", [user_name]).map(drop)
}

/// Deletes the sessions and sign-in links of `user_name`.
pub fn delete_sessions_by_user(db: &WriteDb, user_name: &Name) -> Result<()> {
    db.execute("DELETE FROM tokens WHERE user_name = ? AND purpose <> 'api'", [user_name]).map(drop)
}
