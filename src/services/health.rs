//! Checks that this process can store a delivery, by committing a probe write on demand.

use super::Services;
use crate::{
    model::{Error, Result},
    store::probe,
};
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

/// A probe's result is reused for this long, so the request rate does not affect the cost.
const RESULT_TTL: Duration = Duration::from_secs(1);
/// The delivery timeout of Slack, which is the shortest of all senders.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// A full disk may accept one page and reject a delivery, so the probe after a failure exceeds a typical delivery.
const RECOVERY_PROBE_BYTES: u32 = 256 << 10;

pub struct HealthCheck {
    services: Arc<Services>,
    latest_probe: Mutex<Option<Probe>>,
}

#[derive(Clone)]
struct Probe {
    started_at: Instant,
    /// [`Services::failed_commit_count`] when the probe started.
    failed_commit_count: u64,
    /// `None` while the probe is in progress.
    result: watch::Receiver<Option<Result<()>>>,
}

impl HealthCheck {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, latest_probe: Mutex::default() }
    }

    /// Returns the reason that a delivery cannot be stored now. The error does not contain the home's path.
    pub async fn check(&self) -> Result<()> {
        let mut probe = self.get_or_start_probe();
        let wait_result = timeout_at(probe.started_at + PROBE_TIMEOUT, probe.result.wait_for(Option::is_some)).await;
        let probe_result = match wait_result {
            Ok(Ok(probe_result)) => probe_result.clone(),
            Ok(Err(_)) | Err(_) => None,
        };
        let result = probe_result.unwrap_or_else(|| {
            let message = format!("a write to the database did not commit within {}s", PROBE_TIMEOUT.as_secs());
            Err(Error::unavailable(message).with_hint("another process has it locked, or the disk is overloaded"))
        });
        result.map_err(|error| {
            let message = error.message.replace(&*self.services.home.path().to_string_lossy(), "$FLOWTRIG_HOME");
            Error { message, ..error }
        })
    }

    /// Returns the latest probe if it is reusable, and otherwise starts one. At most one is in progress at a time.
    fn get_or_start_probe(&self) -> Probe {
        let mut latest_probe = self.latest_probe.lock();
        let failed_commit_count = self.services.failed_commit_count();
        let mut is_recovering = failed_commit_count > 0;
        if let Some(probe) = &*latest_probe {
            is_recovering = failed_commit_count != probe.failed_commit_count;
            let is_expired = probe.started_at.elapsed() > RESULT_TTL;
            let is_reusable = match &*probe.result.borrow() {
                None => true,
                Some(Ok(())) => !is_expired && !is_recovering,
                Some(Err(_)) => !is_expired,
            };
            if is_reusable {
                return probe.clone();
            }
        }

        let byte_count = if is_recovering { RECOVERY_PROBE_BYTES } else { 0 };
        let (sender, result) = watch::channel(None);
        let services = self.services.clone();
        tokio::spawn(async move { sender.send_replace(Some(run_probe(&services, byte_count).await)) });
        latest_probe.insert(Probe { started_at: Instant::now(), failed_commit_count, result }).clone()
    }
}

async fn run_probe(services: &Services, byte_count: u32) -> Result<()> {
    // Every delivery is verified with secrets that the cipher decrypts.
    services.get_or_open_cipher()?;
    services.write(move |tx| probe::write(tx.db, byte_count)).await
}
