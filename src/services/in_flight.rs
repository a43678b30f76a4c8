//! Counts the outbox messages that this process is sending, so that a shutdown can wait for their responses.

use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct InFlightSends {
    state: watch::Sender<InFlightState>,
}

#[derive(Default)]
struct InFlightState {
    send_count: usize,
    is_closed: bool,
}

/// Held from before a message is claimed until its result is committed.
pub(crate) struct SendPermit<'a> {
    sends: &'a InFlightSends,
}

impl InFlightSends {
    /// Returns `None` during a shutdown, which leaves the message queued.
    pub fn try_acquire(&self) -> Option<SendPermit<'_>> {
        let is_acquired = self.state.send_if_modified(|state| {
            if !state.is_closed {
                state.send_count += 1;
            }
            !state.is_closed
        });
        is_acquired.then(|| SendPermit { sends: self })
    }

    pub fn is_closed(&self) -> bool {
        self.state.borrow().is_closed
    }

    /// Rejects new sends, and returns the number in flight.
    pub fn close(&self) -> usize {
        self.state.send_modify(|state| state.is_closed = true);
        self.state.borrow().send_count
    }

    pub fn reopen(&self) {
        self.state.send_modify(|state| state.is_closed = false);
    }

    pub async fn wait_until_drained(&self) {
        self.state.subscribe().wait_for(|state| state.send_count == 0).await.ok();
    }
}

impl Drop for SendPermit<'_> {
    fn drop(&mut self) {
        self.sends.state.send_modify(|state| state.send_count -= 1);
    }
}
