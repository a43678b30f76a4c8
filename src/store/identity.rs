//! Detects that the database file was deleted or replaced. SQLite continues to commit to an unlinked file.

use crate::model::{Error, Result};
use std::{io, os::unix::fs::MetadataExt, path::PathBuf};

/// The file that the database's path named when this process opened it.
#[derive(Clone, Debug)]
pub struct DatabaseIdentity {
    path: PathBuf,
    device: u64,
    inode: u64,
}

impl DatabaseIdentity {
    /// Reads the device and inode of `path`. A connection to `path` must be open, which prevents reuse of the inode
    /// number.
    pub fn read(path: PathBuf) -> Result<Self> {
        let metadata = path.metadata()?;
        Ok(Self { path, device: metadata.dev(), inode: metadata.ino() })
    }

    /// Fails if `path` no longer refers to the same file. Costs one `stat` call. The error contains no path, because
    /// webhook senders receive it.
    pub fn verify(&self) -> Result<()> {
        let change = match self.path.metadata() {
            Ok(metadata) if metadata.dev() == self.device && metadata.ino() == self.inode => return Ok(()),
            Ok(_) => "was replaced".to_owned(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => "was deleted or moved".to_owned(),
            Err(error) => format!("became inaccessible ({error})"),
        };
        Err(Error::unavailable(format!("the database file {change} while this process had it open"))
            .with_hint("move the original file back, or restart this process to use the home as it is now"))
    }
}
