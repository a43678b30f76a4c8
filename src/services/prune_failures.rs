//! The paths that the last pass could not prune, stored in the home so that a client process can report them.

use crate::{
    model::{ErrorContext, Result},
    store::Home,
};
use serde::{Deserialize, Serialize};
use std::{
    fmt::Display,
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

const MAX_EXAMPLE_COUNT: usize = 20;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PruneFailures {
    pub path_count: usize,
    /// The first [`MAX_EXAMPLE_COUNT`] failures.
    pub examples: Vec<PruneFailure>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PruneFailure {
    pub path: String,
    pub error: String,
}

impl PruneFailures {
    pub(crate) fn record(&mut self, path: &Path, error: impl Display) {
        self.path_count += 1;
        if self.examples.len() < MAX_EXAMPLE_COUNT {
            self.examples.push(PruneFailure { path: path.display().to_string(), error: error.to_string() });
        }
    }
}

fn get_failures_path(home: &Home) -> PathBuf {
    home.path().join("prune-failures.json")
}

/// Returns the paths that the last pass could not prune.
pub fn read_failures(home: &Home) -> Result<PruneFailures> {
    let path = get_failures_path(home);
    match fs::read(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(PruneFailures::default()),
        read_result => {
            let bytes = read_result.with_context(|| path.display())?;
            serde_json::from_slice(&bytes).with_context(|| path.display())
        }
    }
}

/// Logs and stores `failures`, unless they equal those of the previous pass.
pub(crate) fn write_failures(home: &Home, failures: &PruneFailures) -> Result<()> {
    if read_failures(home).is_ok_and(|previous_failures| previous_failures == *failures) {
        return Ok(());
    }
    for failure in &failures.examples {
        tracing::warn!("could not prune {}: {}", failure.path, failure.error);
    }
    let path = get_failures_path(home);
    if failures.path_count == 0 {
        return fs::remove_file(&path).with_context(|| path.display());
    }
    Home::write_file_atomically(&path, &serde_json::to_vec(failures)?)
}
