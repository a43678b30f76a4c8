//! Supervises the daemon's tasks. If one fails, the daemon must exit, so that its service manager restarts it.

use crate::{
    model::Error,
    store::{convert_panic, failpoint},
};
use futures_util::FutureExt;
use std::panic::AssertUnwindSafe;
use tokio::sync::watch;

/// Holds the first failure of a supervised task. Aborting a task is not a failure.
#[derive(Clone, Default)]
pub struct TaskMonitor {
    first_failure: watch::Sender<Option<Error>>,
}

impl TaskMonitor {
    /// Wraps a `task` that may return, and reports its panic under `name`.
    pub fn supervise_task<F>(&self, name: &'static str, task: F) -> impl Future<Output = ()> + use<F>
    where
        F: Future<Output = ()>,
    {
        let monitor = self.clone();
        AssertUnwindSafe(task).catch_unwind().map(move |result| {
            if let Err(payload) = result {
                monitor.report_failure(convert_panic(name, &*payload));
            }
        })
    }

    /// Wraps a `task` that must run until it is aborted, and reports its panic or its return.
    /// `name` is also a failpoint, reached when the task starts.
    pub fn supervise_loop<F>(&self, name: &'static str, task: F) -> impl Future<Output = ()> + use<F>
    where
        F: Future<Output = ()>,
    {
        let monitor = self.clone();
        self.supervise_task(name, async move {
            failpoint::evaluate(name);
            task.await;
            monitor.report_failure(Error::internal(format!("{name} returned unexpectedly")));
        })
    }

    pub(crate) fn report_failure(&self, error: Error) {
        tracing::error!("shutting down: {error}");
        self.first_failure.send_modify(|first_failure| {
            first_failure.get_or_insert(error);
        });
    }

    pub fn failure(&self) -> Option<Error> {
        self.first_failure.borrow().clone()
    }

    pub async fn wait_for_failure(&self) {
        self.first_failure.subscribe().wait_for(Option::is_some).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn return_is_a_failure_only_for_a_loop() {
        let monitor = TaskMonitor::default();
        monitor.supervise_task("attempt", async {}).await;
        assert_eq!(monitor.failure(), None);
        monitor.supervise_loop("scheduler", async {}).await;
        assert_eq!(monitor.failure(), Some(Error::internal("scheduler returned unexpectedly")));
    }
}
