//! SIGTERM and SIGINT, for the commands that do the daemon's work.

use flowtrig::model::Result;
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
    low_level::emulate_default_handler,
};
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
};

pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn install() -> Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    /// Returns the signal's number.
    pub async fn receive(&mut self) -> i32 {
        tokio::select! {
            _ = self.terminate.recv() => SIGTERM,
            _ = self.interrupt.recv() => SIGINT,
        }
    }
}

/// Runs `work`. A signal sets `cancellation`, and terminates the process once `work` has returned.
/// A second signal, or one that arrives after `work`, terminates it immediately.
pub async fn defer_termination<T>(
    cancellation: &watch::Sender<bool>,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut signals = StopSignals::install()?;
    let terminates_immediately = Arc::new(AtomicBool::new(false));
    for number in [SIGTERM, SIGINT] {
        // Handlers run in the order of registration, so the first signal only sets the flag.
        flag::register_conditional_default(number, terminates_immediately.clone())?;
        flag::register(number, terminates_immediately.clone())?;
    }
    let mut work = std::pin::pin!(work);
    let result = tokio::select! {
        biased;
        number = signals.receive() => {
            cancellation.send_replace(true);
            let result = work.await;
            emulate_default_handler(number)?;
            result
        }
        result = &mut work => result,
    };
    terminates_immediately.store(true, Ordering::SeqCst);
    result
}
