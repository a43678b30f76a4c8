//! Detects that a process has a file open for writing, in which case its content may be incomplete.
//!
//! Two methods complement each other. `/proc` shows a descriptor whenever it was opened, but only in
//! processes that this account may inspect. inotify reports every account, but only since the watch was added.

use rustix::{
    fd::OwnedFd,
    fs::{
        Mode,
        inotify::{self, CreateFlags, ReadFlags, WatchFlags},
    },
};
use std::{
    fs,
    mem::MaybeUninit,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

const ACCESS_EVENTS: WatchFlags = WatchFlags::OPEN.union(WatchFlags::MODIFY).union(WatchFlags::CLOSE);
const REPLACEMENT_EVENTS: WatchFlags = WatchFlags::MOVE.union(WatchFlags::DELETE);

pub(crate) struct WriterDetector {
    path: PathBuf,
    /// `None` if the account has exhausted its inotify instances.
    inotify: Option<OwnedFd>,
    /// `path` with its symbolic links resolved.
    target: PathBuf,
    /// Reports a new file from its creation, before it has a watch of its own.
    directory_watch: Option<i32>,
    /// Reports writes through another name, such as a bind mount's.
    file_watch: Option<i32>,
    activity: FileActivity,
    /// The `/proc/PID/fd/N` of the last writer found, which saves a scan while it stays open.
    last_descriptor: Option<PathBuf>,
}

/// What inotify has reported for the current file.
#[derive(Default)]
struct FileActivity {
    open_count: u32,
    has_unclosed_write: bool,
}

impl FileActivity {
    fn record_event(&mut self, event: ReadFlags) {
        if event.contains(ReadFlags::OPEN) {
            self.open_count = self.open_count.saturating_add(1);
        } else if event.contains(ReadFlags::MODIFY) {
            // `truncate` and `utimensat` modify a file that is not open, and no close follows.
            self.has_unclosed_write = self.open_count > 0;
        } else if event.intersects(ReadFlags::CLOSE_WRITE | ReadFlags::CLOSE_NOWRITE) {
            self.open_count = self.open_count.saturating_sub(1);
            if self.open_count == 0 || event.contains(ReadFlags::CLOSE_WRITE) {
                self.has_unclosed_write = false;
            }
        } else if !event.contains(ReadFlags::IGNORED) {
            // The name now refers to another file, or events were lost.
            *self = Self::default();
        }
    }
}

impl WriterDetector {
    pub fn new(path: &Path) -> Self {
        let init_result = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .inspect_err(|error| tracing::warn!("cannot watch {} with inotify: {error}", path.display()));
        let mut detector = Self {
            path: path.to_owned(),
            inotify: init_result.ok(),
            target: PathBuf::new(),
            directory_watch: None,
            file_watch: None,
            activity: FileActivity::default(),
            last_descriptor: None,
        };
        detector.refresh();
        detector
    }

    /// Consumes pending events, and moves the watches if `path` now names another file. Call it periodically.
    pub fn refresh(&mut self) {
        self.read_events();
        let Ok(target) = self.path.canonicalize() else { return };
        if target != self.target {
            self.activity = FileActivity::default();
            self.target = target;
        }
        let Some(inotify) = &self.inotify else { return };
        let directory = self.target.parent().unwrap_or(&self.target);
        let directory_events = ACCESS_EVENTS | REPLACEMENT_EVENTS | WatchFlags::EXCL_UNLINK;
        update_watch(inotify, &mut self.directory_watch, directory, directory_events);
        update_watch(inotify, &mut self.file_watch, &self.target, ACCESS_EVENTS);
    }

    /// This method may scan every process's descriptors, so call it only when the file has changed.
    pub fn has_writer(&mut self) -> bool {
        self.refresh();
        // A pipe has a writer until it has been read.
        if !self.target.is_file() {
            return false;
        }
        if self.activity.has_unclosed_write {
            return true;
        }
        let open_descriptor = self.last_descriptor.take().filter(|descriptor| is_writing(descriptor, &self.target));
        self.last_descriptor = open_descriptor.or_else(|| find_writing_descriptor(&self.target));
        self.last_descriptor.is_some()
    }

    fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let file_name = self.target.file_name().map(OsStrExt::as_bytes);
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let watch = Some(event.wd());
            let matches_file_name = event.file_name().map(|name| name.to_bytes()) == file_name;
            if watch == self.file_watch
                || (watch == self.directory_watch && matches_file_name)
                || event.events().contains(ReadFlags::QUEUE_OVERFLOW)
            {
                self.activity.record_event(event.events());
            }
        }
    }
}

/// Adding a watch for an inode that has one returns the same descriptor.
fn update_watch(inotify: &OwnedFd, watch: &mut Option<i32>, path: &Path, events: WatchFlags) {
    let new_watch = inotify::add_watch(inotify, path, events).ok();
    if let Some(previous_watch) = *watch
        && new_watch != Some(previous_watch)
    {
        inotify::remove_watch(inotify, previous_watch).ok();
    }
    *watch = new_watch;
}

fn find_writing_descriptor(target: &Path) -> Option<PathBuf> {
    let list_entries = |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten();
    list_entries("/proc".into())
        .filter(|entry| entry.file_name().as_bytes().iter().all(u8::is_ascii_digit))
        .flat_map(|process| list_entries(process.path().join("fd")))
        .map(|descriptor| descriptor.path())
        .find(|descriptor| is_writing(descriptor, target))
}

/// Whether `descriptor`, a `/proc/PID/fd/N` link, has `target` open for writing.
fn is_writing(descriptor: &Path, target: &Path) -> bool {
    // Names are compared first, because `stat` on an unrelated file blocks if its network filesystem is down.
    if !fs::read_link(descriptor).is_ok_and(|link| link.file_name() == target.file_name()) {
        return false;
    }
    let read_identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    // The link's permission bits mirror the descriptor's access mode.
    let is_writable = descriptor.symlink_metadata().is_ok_and(|link| link.mode() & Mode::WUSR.bits() != 0);
    is_writable && read_identity(descriptor).is_some_and(|identity| Some(identity) == read_identity(target))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{fs::File, io::Write};

    /// Asserts on inotify's state alone, which is all that is known about another account's process.
    #[test]
    fn inotify_tracks_writes_in_place_and_to_a_recreated_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("flowtrig.toml");
        fs::write(&path, "").unwrap();
        let mut detector = WriterDetector::new(&path);
        let mut has_unclosed_write = || {
            detector.refresh();
            detector.activity.has_unclosed_write
        };
        for is_recreated in [false, true] {
            if is_recreated {
                fs::remove_file(&path).unwrap();
            }
            let mut writer = File::create(&path).unwrap();
            writer.write_all(b"partial").unwrap();
            assert!(has_unclosed_write());
            fs::read(&path).unwrap();
            assert!(has_unclosed_write());
            fs::write(directory.path().join("replacement"), "complete").unwrap();
            assert!(has_unclosed_write());
            fs::rename(directory.path().join("replacement"), &path).unwrap();
            assert!(!has_unclosed_write());
        }
    }
}
