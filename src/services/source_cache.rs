//! The in-memory state that is kept for each source that has received a delivery.

use super::compiled_source::CompiledSource;
use crate::model::{Duration, Name, Result, Timestamp};
use parking_lot::Mutex;
use std::{collections::HashMap, sync::Arc};

pub(crate) struct VerificationSecret {
    pub value: String,
    pub expires_at: Timestamp,
}

pub(crate) struct SourceWithSecrets {
    pub source: CompiledSource,
    /// An error if the secrets could not be loaded.
    pub secrets: Result<Vec<VerificationSecret>>,
}

/// The number of a source's deliveries that were rejected since `started_at`.
#[derive(Default)]
struct RejectionWindow {
    started_at: Timestamp,
    rejection_count: u32,
}

/// Lets a valid delivery reach its write transaction without a database read.
/// That transaction checks that the cached source is still current.
#[derive(Default)]
pub(crate) struct SourceCache {
    sources: Mutex<HashMap<Name, Arc<SourceWithSecrets>>>,
    rejection_windows: Mutex<HashMap<Name, RejectionWindow>>,
}

impl SourceCache {
    /// The returned entry may be stale.
    pub fn get(&self, source_name: &str) -> Option<Arc<SourceWithSecrets>> {
        self.sources.lock().get(source_name).cloned()
    }

    pub fn insert(&self, entry: Arc<SourceWithSecrets>) {
        self.sources.lock().insert(entry.source.name.clone(), entry);
    }

    pub fn remove(&self, source_name: &Name) {
        self.sources.lock().remove(source_name);
    }

    /// Counts one rejection, and returns the count in the source's current window of length `window_duration`.
    pub fn increment_rejection_count(&self, source_name: &Name, now: Timestamp, window_duration: Duration) -> u32 {
        let mut windows = self.rejection_windows.lock();
        let window = windows.entry(source_name.clone()).or_default();
        if now - window.started_at > window_duration {
            *window = RejectionWindow { started_at: now, rejection_count: 0 };
        }
        window.rejection_count = window.rejection_count.saturating_add(1);
        window.rejection_count
    }
}
