//! The `users` table: the name and role of each user.

use crate::{
    model::{Error, Name, Result, Role, User},
    store::{Db, WriteDb},
};

record!(User, "users", name, role, created_at);

pub fn insert(db: &WriteDb, user: &User) -> Result<()> {
    db.insert_record(user).map(drop)
}

pub fn find(db: &Db, name: &Name) -> Result<Option<User>> {
    db.find_record("WHERE name = ?", [name])
}

pub fn get(db: &Db, name: &Name) -> Result<User> {
    match find(db, name)? {
        Some(user) => Ok(user),
        None => Err(Error::from_unknown_name("user", name, list_all(db)?.iter().map(|user| &user.name))),
    }
}

/// Returns all users, oldest first.
pub fn list_all(db: &Db) -> Result<Vec<User>> {
    db.select_records("ORDER BY rowid", [])
}

pub fn find_first_admin(db: &Db) -> Result<Option<User>> {
    db.find_record("WHERE role = 'admin' ORDER BY rowid LIMIT 1", [])
}

pub fn set_role(db: &WriteDb, name: &Name, role: Role) -> Result<()> {
    db.execute("UPDATE users SET role = ? WHERE name = ?", (role, name)).map(drop)
}

pub fn delete(db: &WriteDb, name: &Name) -> Result<()> {
    db.execute("DELETE FROM users WHERE name = ?", [name]).map(drop)
}
