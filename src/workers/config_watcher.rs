//! Applies the definitions file at startup and after each change to it.

use crate::{
    model::{Definitions, EditAction, Error, ErrorContext, ErrorKind, Result, text},
    operations::{
        definitions::{
            apply::{Apply, ApplyResponse},
            file::{self, DefinitionsFile},
        },
        local_files,
        operation::RequestContext,
    },
    services::{Services, daemon_info::DaemonInfo, open_writers::WriterDetector},
    store::definitions,
};
use parking_lot::Mutex;
use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

/// A change is applied after the file has been unchanged for this long, so that a partial write is not applied.
/// The file is polled, because change events are not reported on every filesystem or for every kind of replacement.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(200);
/// How long startup waits for a writer to close a file that has never been applied.
const FIRST_APPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// If an earlier version is active, how long a writer may have the file open before that is reported as an error.
const REAPPLY_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_LOGGED_CHANGE_COUNT: usize = 20;

/// File metadata that differs after every write or replacement.
#[derive(Clone, Copy, PartialEq)]
struct FileSignature {
    inode: u64,
    size: u64,
    ctime_seconds: i64,
    ctime_nanoseconds: i64,
}

pub struct ConfigWatcher {
    services: Arc<Services>,
    pub path: PathBuf,
    /// The error that prevents the file's current content from being applied.
    pub last_error: Option<Error>,
    /// The file's signature at the last attempt to apply it.
    attempted_signature: Option<FileSignature>,
    /// The catalog's stamp at that attempt.
    attempted_catalog_stamp: Option<i64>,
    /// Shared with the blocking task that reads the file.
    writer_detector: Arc<Mutex<WriterDetector>>,
}

impl ConfigWatcher {
    /// Applies the file at `path`. If that fails and an earlier version is active, the error is stored in
    /// `last_error` instead of being returned.
    pub async fn open(services: &Arc<Services>, path: &Path) -> Result<(Self, ApplyResponse)> {
        let path = file::normalize_path(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut watcher = Self {
            services: services.clone(),
            writer_detector: Arc::new(Mutex::new(WriterDetector::new(&path))),
            path,
            last_error: None,
            attempted_signature: None,
            attempted_catalog_stamp: None,
        };

        let timeout = if watcher.has_been_applied() { REAPPLY_TIMEOUT } else { FIRST_APPLY_TIMEOUT };
        let response = watcher.run_once(timeout).await;
        match &watcher.last_error {
            Some(error) if !watcher.has_been_applied() => Err(error.clone()),
            _ => Ok((watcher, response)),
        }
    }

    /// Calls `on_reload` after each reload, and keeps `daemon_info.file_error` current in `serve.json`.
    pub async fn run_reload_loop(mut self, mut daemon_info: DaemonInfo, on_reload: impl Fn(ApplyResponse)) {
        let mut previous_signature = self.attempted_signature;
        loop {
            tokio::time::sleep(DEBOUNCE_INTERVAL).await;
            self.writer_detector.lock().refresh();
            let signature = read_file_signature(&self.path);
            if signature != previous_signature {
                previous_signature = signature;
                continue;
            }
            if signature == self.attempted_signature && !self.should_retry() {
                continue;
            }

            on_reload(self.run_once(REAPPLY_TIMEOUT).await);
            let file_error = self.last_error.as_ref().map(Error::to_string);
            if file_error != daemon_info.file_error {
                daemon_info.file_error = file_error;
                if let Err(error) = self.write_daemon_info(&daemon_info) {
                    tracing::warn!("`status` will be out of date: {error}");
                }
            }
        }
    }

    fn write_daemon_info(&self, daemon_info: &DaemonInfo) -> Result<()> {
        self.services.verify_database()?;
        daemon_info.write(&self.services.home)
    }

    /// Whether the unchanged file may apply now. The cause of `last_error` can be outside the file, such as a
    /// secret that was not set.
    fn should_retry(&self) -> bool {
        let Some(error) = &self.last_error else { return false };
        error.kind == ErrorKind::Unavailable || self.read_catalog_stamp() != self.attempted_catalog_stamp
    }

    /// Applies the file and logs the result. After an error it sets `last_error` and returns an empty response.
    async fn run_once(&mut self, writer_timeout: Duration) -> ApplyResponse {
        let response = match self.apply_file(writer_timeout).await {
            Ok(response) => response,
            Err(error) => {
                if self.last_error.as_ref() != Some(&error) && self.has_been_applied() {
                    tracing::error!("the last valid definitions stay active: {error}");
                }
                self.last_error = Some(error);
                return ApplyResponse::default();
            }
        };
        let had_error = self.last_error.take().is_some();

        for warning in &response.warnings {
            tracing::warn!("{warning}");
        }
        let changes: Vec<_> = response.changes.iter().filter(|change| change.action != EditAction::Unchanged).collect();
        if !changes.is_empty() || had_error {
            let descriptions = changes
                .iter()
                .take(MAX_LOGGED_CHANGE_COUNT)
                .map(|change| format!("{} {} {}", change.action, change.kind, change.name));
            let summary = text::format_list(descriptions);
            tracing::info!(changes = changes.len(), "applied {}: {summary}", self.path.display());
        }
        response
    }

    async fn apply_file(&mut self, writer_timeout: Duration) -> Result<ApplyResponse> {
        let file = self.read_when_closed(writer_timeout).await?;
        if file.definitions == Definitions::default() {
            return Err(Error::invalid(format!("{} is empty", self.path.display()))
                .with_hint("`flowtrig init` writes an example file"));
        }
        let context = RequestContext::from_local_account(self.services.clone(), None).await?;
        context
            .call(Apply { prune: true, ..file.to_apply_request() })
            .await
            .map_err(|error| file.add_error_location(error))
    }

    /// Reads the file once no process is writing it. After `timeout` it returns an `Unavailable` error, which
    /// [`Self::run_reload_loop`] retries.
    async fn read_when_closed(&mut self, timeout: Duration) -> Result<DefinitionsFile> {
        let started_at = Instant::now();
        loop {
            self.attempted_signature = read_file_signature(&self.path);
            self.attempted_catalog_stamp = self.read_catalog_stamp();

            let path = self.path.clone();
            let writer_detector = self.writer_detector.clone();
            let task = tokio::task::spawn_blocking(move || read_file_if_complete(&path, &mut writer_detector.lock()));
            if let Some(file) = task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))? {
                return Ok(file);
            }

            if started_at.elapsed() > timeout {
                return Err(Error::unavailable(format!("{} is open for writing", self.path.display()))
                    .with_hint("the file can be applied once the program that is writing it has closed it"));
            }
            self.wait_until_unchanged(started_at + timeout).await;
        }
    }

    /// Waits until the file has been unchanged for [`DEBOUNCE_INTERVAL`], or until `deadline`. A script may close
    /// the file and then append to it.
    async fn wait_until_unchanged(&self, deadline: Instant) {
        loop {
            let signature = read_file_signature(&self.path);
            tokio::time::sleep(DEBOUNCE_INTERVAL).await;
            if read_file_signature(&self.path) == signature || Instant::now() > deadline {
                return;
            }
        }
    }

    fn has_been_applied(&self) -> bool {
        self.services.read(|tx| definitions::exists_for_file(tx, &self.path.to_string_lossy())).unwrap_or(false)
    }

    fn read_catalog_stamp(&self) -> Option<i64> {
        self.services.read(|tx| Ok(tx.catalog.meta.stamp)).ok()
    }
}

/// Returns `None` if there is no file at `path`.
fn read_file_signature(path: &Path) -> Option<FileSignature> {
    let metadata = path.metadata().ok()?;
    Some(FileSignature {
        inode: metadata.ino(),
        size: metadata.len(),
        ctime_seconds: metadata.ctime(),
        ctime_nanoseconds: metadata.ctime_nsec(),
    })
}

/// Returns `None` if the content may be incomplete: a writer has the file open, or changed it during the read.
fn read_file_if_complete(path: &Path, writer_detector: &mut WriterDetector) -> Result<Option<DefinitionsFile>> {
    let signature = read_file_signature(path);
    let text = local_files::read_text(path)?;
    // The order matters: a writer that was suspended during the read either still has the file open, or has since
    // changed its signature.
    if writer_detector.has_writer() || (path.is_file() && read_file_signature(path) != signature) {
        return Ok(None);
    }
    DefinitionsFile::parse(path, text).map(Some)
}
