//! Detecting a filesystem that has no free inodes.

use crate::{
    model::{Error, ErrorKind},
    store::Home,
};

pub(crate) const NO_FREE_INODES_MESSAGE: &str = "the home's filesystem has no free inodes, so no command can start";
pub(crate) const FREE_INODES_HINT: &str = "delete files on that filesystem, or shorten `retention`";

/// Adds a hint to `error` if the filesystem of `home` has no free inodes. SQLite creates files when it opens a
/// database, and its error does not name this cause.
pub(super) fn add_inode_hint(home: &Home, error: Error) -> Error {
    // `f_files` is 0 on a filesystem that allocates inodes dynamically, such as Btrfs.
    let is_exhausted = rustix::fs::statvfs(home.path()).is_ok_and(|stats| stats.f_files > 0 && stats.f_favail == 0);
    if is_exhausted && error.kind == ErrorKind::Unavailable {
        return error.with_hint(format!("{NO_FREE_INODES_MESSAGE}; {FREE_INODES_HINT}"));
    }
    error
}
