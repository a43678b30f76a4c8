//! The period during which unsynced writes to the home cannot be lost.

use super::{files, process, version::ProtocolVersion};
use crate::{model::Result, store::Home};
use std::{fmt, path::Path};

/// One boot of the host, and one mount of the home's filesystem. Column `attempts.epoch` stores its `Display` form.
#[derive(Clone, Debug, PartialEq)]
pub struct Epoch {
    boot_id: String,
    /// Absent for an attempt of [`ProtocolVersion::V1`], which stored the boot id alone.
    filesystem_id: Option<String>,
}

impl Epoch {
    pub fn read_current(home: &Home) -> Result<Self> {
        // Either directory may be a mount point or a symlink, and may not exist.
        let mut filesystem_ids = Vec::new();
        for directory in [files::get_state_directory(home), home.runs_directory()] {
            filesystem_ids.push(read_filesystem_id(if directory.exists() { &directory } else { home.path() })?);
        }
        filesystem_ids.dedup();
        Ok(Self { boot_id: process::read_boot_id()?, filesystem_id: Some(filesystem_ids.join("+")) })
    }

    pub fn parse(text: &str) -> Self {
        match text.split_once('/') {
            Some((boot_id, filesystem_id)) => {
                Self { boot_id: boot_id.into(), filesystem_id: Some(filesystem_id.into()) }
            }
            None => Self { boot_id: text.into(), filesystem_id: None },
        }
    }

    /// The version of the daemon that began an attempt in this epoch.
    pub fn version(&self) -> ProtocolVersion {
        if self.filesystem_id.is_some() { ProtocolVersion::V2 } else { ProtocolVersion::V1 }
    }

    pub fn is_same_boot(&self, other: &Self) -> bool {
        self.boot_id == other.boot_id
    }

    /// Whether the unsynced writes of this epoch are still present in `current_epoch`.
    pub fn is_intact_in(&self, current_epoch: &Self) -> bool {
        self.is_same_boot(current_epoch)
            && (self.filesystem_id.is_none() || self.filesystem_id == current_epoch.filesystem_id)
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.filesystem_id {
            Some(filesystem_id) => write!(f, "{}/{filesystem_id}", self.boot_id),
            None => f.write_str(&self.boot_id),
        }
    }
}

/// Returns an id that changes when the filesystem of `directory` is unmounted and mounted again.
///
/// ext4, XFS and F2FS create a sysfs directory for each superblock, whose inode number is not reused and is the same
/// in every mount namespace. For other filesystems the mount id is used, which also changes with the mount namespace.
#[cfg(target_os = "linux")]
fn read_filesystem_id(directory: &Path) -> Result<String> {
    use crate::model::ErrorContext;
    use rustix::fs::{AtFlags, CWD, StatxFlags, major, minor, statx};
    use std::{fs, os::unix::fs::MetadataExt};

    /// Since Linux 6.8. An older kernel returns the reusable id of `MNT_ID`.
    const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);

    let device = directory.metadata().with_context(|| directory.display())?.dev();
    if let Ok(device_path) = fs::read_link(format!("/sys/dev/block/{}:{}", major(device), minor(device)))
        && let Some(device_name) = device_path.file_name()
    {
        for filesystem_type in ["ext4", "xfs", "f2fs"] {
            if let Ok(superblock) = Path::new("/sys/fs").join(filesystem_type).join(device_name).metadata() {
                return Ok(format!("s{:x}", superblock.ino()));
            }
        }
    }
    Ok(match statx(CWD, directory, AtFlags::empty(), MNT_ID_UNIQUE | StatxFlags::MNT_ID) {
        Ok(status) => format!("m{:x}", status.stx_mnt_id),
        Err(_) => format!("d{device:x}"),
    })
}

/// Other systems have no mount id, so the device number is used.
#[cfg(not(target_os = "linux"))]
fn read_filesystem_id(directory: &Path) -> Result<String> {
    use std::os::unix::fs::MetadataExt;
    Ok(format!("d{:x}", directory.metadata()?.dev()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_forms_match_golden_values() {
        let current_epoch = Epoch::parse("boot-b/s2");
        for (text, expected_version, expected_intact) in [
            ("boot-b", ProtocolVersion::V1, true),
            ("boot-a", ProtocolVersion::V1, false),
            ("boot-b/s2", ProtocolVersion::V2, true),
            ("boot-b/s1", ProtocolVersion::V2, false),
            ("boot-a/s2", ProtocolVersion::V2, false),
        ] {
            let epoch = Epoch::parse(text);
            assert_eq!(epoch.to_string(), text);
            assert_eq!(epoch.version(), expected_version, "{text}");
            assert_eq!(epoch.is_intact_in(&current_epoch), expected_intact, "{text}");
        }
    }
}
