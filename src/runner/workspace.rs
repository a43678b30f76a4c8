//! Syncs a run's workspace, and detects that its unsynced files may have been lost.

use super::{epoch::Epoch, version::ProtocolVersion};
use crate::{
    compile::StepAction,
    engine::transaction::ReadTx,
    model::{Name, Result, Run},
    store::attempts,
};
use rustix::fs::{Mode, OFlags};
use std::{
    fs::{self, File},
    io,
    path::Path,
};

/// For a workspace with more entries, one sync of the filesystem is used instead of one `fsync` for each entry.
const MAX_FSYNC_ENTRY_COUNT: usize = 64;

/// The durability of the files that the commands before a run's current step wrote.
#[derive(Clone, Debug, PartialEq)]
pub enum WorkspaceState {
    Synced,
    Unsynced,
    /// The command of `step` ran in another epoch, and its files were never synced.
    Lost {
        step: Name,
    },
}

pub fn read_state(tx: &ReadTx<'_>, run: &Run, current_epoch: &Epoch) -> Result<WorkspaceState> {
    let workflow = tx.get_run_workflow(run)?;
    let mut state = WorkspaceState::Synced;
    for (step_index, stored_epoch) in attempts::list_unsynced_steps(tx, run.id, run.step_index)? {
        let step = workflow.get_step(step_index)?;
        if !matches!(step.action, StepAction::Run(_)) {
            continue;
        }
        let epoch = Epoch::parse(&stored_epoch);
        // Version 1 recorded no syncs, and the runs that it left waiting must continue after any reboot.
        if epoch.version() != ProtocolVersion::V1 && !epoch.is_intact_in(current_epoch) {
            return Ok(WorkspaceState::Lost { step: step.name.clone() });
        }
        state = WorkspaceState::Unsynced;
    }
    Ok(state)
}

/// Makes the contents of `workspace` durable, if it exists. Blocks the calling thread.
pub fn sync(workspace: &Path) -> io::Result<()> {
    if !workspace.try_exists()? {
        return Ok(());
    }
    // The directory entries on the path to `workspace` are in its parent, in `runs/` and in the home.
    let ancestors = workspace.ancestors().skip(1).take(3).map(File::open).collect::<io::Result<Vec<_>>>()?;
    let Ok(Some(entries)) = open_entries(workspace) else {
        return match ancestors.first() {
            Some(parent) => sync_filesystem(parent),
            None => Ok(()),
        };
    };
    for file in entries.iter().chain(&ancestors) {
        file.sync_all()?;
    }
    Ok(())
}

/// Opens `root` and every file and directory under it. Returns `None` above [`MAX_FSYNC_ENTRY_COUNT`].
fn open_entries(root: &Path) -> io::Result<Option<Vec<File>>> {
    // A background process may replace an entry by a symlink or a named pipe after it was listed.
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let open_entry = |path: &Path| rustix::fs::open(path, flags, Mode::empty()).map(File::from);
    let mut files = vec![open_entry(root)?];
    let mut directories = vec![root.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory)? {
            if files.len() >= MAX_FSYNC_ENTRY_COUNT {
                return Ok(None);
            }
            let entry = entry?;
            let file_type = entry.file_type()?;
            if file_type.is_dir() {
                directories.push(entry.path());
            }
            if file_type.is_dir() || file_type.is_file() {
                files.push(open_entry(&entry.path())?);
            }
        }
    }
    Ok(Some(files))
}

#[cfg(target_os = "linux")]
fn sync_filesystem(directory: &File) -> io::Result<()> {
    Ok(rustix::fs::syncfs(directory)?)
}

#[cfg(not(target_os = "linux"))]
fn sync_filesystem(directory: &File) -> io::Result<()> {
    rustix::fs::sync();
    directory.sync_all()
}
