//! Processes ticks, timers and holds when they are due, and when another process writes to the wakeup pipe.

use crate::{
    engine::{runs::launch, timers, transaction::WriteTx},
    model::{Duration, Effect, Result, Timestamp},
    services::{Services, clock, wakeup_pipe::WakeupPipe},
};
use parking_lot::Mutex;
use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};

/// The monotonic clock stops while the host is suspended, so the wall clock is read at least this often.
/// The same pass finds the work of a command that was killed before it notified the daemon.
const MAX_SLEEP_DURATION: Duration = Duration::from_seconds(1);

/// The state through which commits control the scheduler's next pass.
#[derive(Default)]
pub(crate) struct SchedulerTimer {
    /// The earliest wakeup time that a commit has requested since the last pass started.
    due_at: Mutex<Option<Timestamp>>,
    due_at_changed: Notify,
    /// Set when the database may contain running attempts that have no task.
    should_recover_attempts: AtomicBool,
}

impl SchedulerTimer {
    /// Makes the next pass start no later than `wakeup_at`.
    pub fn schedule_wakeup(&self, wakeup_at: Timestamp) {
        let mut due_at = self.due_at.lock();
        if due_at.is_none_or(|due_at| wakeup_at < due_at) {
            *due_at = Some(wakeup_at);
            self.due_at_changed.notify_one();
        }
    }

    /// Makes the next pass launch a task for each running attempt that has none.
    pub fn request_attempt_recovery(&self) {
        self.should_recover_attempts.store(true, Ordering::SeqCst);
    }

    async fn wait_until_due(&self) {
        let deadline = Instant::now() + MAX_SLEEP_DURATION.to_std();
        loop {
            let due_at = *self.due_at.lock();
            let sleep_duration = match due_at {
                Some(due_at) => (due_at - clock::now()).min(MAX_SLEEP_DURATION),
                None => MAX_SLEEP_DURATION,
            };
            if sleep_duration <= Duration::ZERO {
                return;
            }
            tokio::select! {
                () = sleep_until(deadline.min(Instant::now() + sleep_duration.to_std())) => return,
                () = self.due_at_changed.notified() => {}
            }
        }
    }
}

pub(crate) async fn run_scheduler_loop(
    services: Arc<Services>,
    timer: Arc<SchedulerTimer>,
    mut wakeup_pipe: WakeupPipe,
) {
    let mut last_error = None;
    loop {
        let pass_error = run_once(&services, &timer).await.err();
        if let Some(error) = &pass_error
            && pass_error != last_error
        {
            tracing::error!("cannot process due work, retrying: {error}");
        }
        last_error = pass_error;

        tokio::select! {
            () = timer.wait_until_due() => {}
            () = wakeup_pipe.wait_for_notification() => {}
        }
    }
}

async fn run_once(services: &Services, timer: &SchedulerTimer) -> Result<()> {
    *timer.due_at.lock() = None;

    // Recovery has its own transaction, so that an error in `process_due_batch` cannot roll it back.
    if timer.should_recover_attempts.swap(false, Ordering::SeqCst)
        && let Err(error) = services.write(launch::recover_attempts).await
    {
        timer.request_attempt_recovery();
        return Err(error);
    }
    services.write(process_due_batch).await
}

/// Processes one batch of due work, and schedules the wakeup for the next.
fn process_due_batch(tx: &mut WriteTx<'_>) -> Result<()> {
    timers::process_due_work(tx)?;
    if let Some(due_at) = timers::find_next_due_time(tx)? {
        tx.effects.push(Effect::WakeAt(due_at));
    }
    Ok(())
}
