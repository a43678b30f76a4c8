//! The process-wide memory budget for large payloads.
//!
//! Code that parses or loads a large payload holds a [`Reservation`], and waits for it if the budget is in use.
//! A holder never waits for a second reservation or for the network. Small payloads need none: they are
//! processed without an await point, so the thread count bounds them.

use crate::model::{Error, Result};
use std::cell::Cell;
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::{Semaphore, SemaphorePermit},
};

/// A received body of more than this size needs a reservation.
pub const LARGE_BODY_BYTES: usize = 256 << 10;
/// A read that loads more than this much stored data needs a reservation.
const LARGE_READ_BYTES: usize = 1 << 20;
const BUDGET_BYTES: usize = 96 << 20;
/// Covers the tree that a provider builds, and limits the number of concurrent reservations.
const MIN_RESERVATION_BYTES: usize = 16 << 20;
/// The size of a `JsonDocument` with the maximum number of values, without its text.
const MAX_INDEX_BYTES: usize = 40 << 20;

static BUDGET: Semaphore = Semaphore::const_new(BUDGET_BYTES);

thread_local! {
    static READ_ALLOWANCE: Cell<ReadAllowance> = const { Cell::new(ReadAllowance::Unlimited) };
}

/// How many more bytes the current thread may load.
#[derive(Clone, Copy, PartialEq)]
enum ReadAllowance {
    Unlimited,
    Remaining(usize),
    Exceeded,
}

/// A part of the budget, which is released on drop. The default is empty.
#[derive(Default)]
#[must_use]
pub struct Reservation(Option<SemaphorePermit<'static>>);

impl Reservation {
    async fn acquire(byte_count: usize) -> Self {
        let byte_count = byte_count.clamp(MIN_RESERVATION_BYTES, BUDGET_BYTES);
        // The semaphore is never closed.
        Self(BUDGET.acquire_many(byte_count as u32).await.ok())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }
}

/// Reserves the memory to parse, compress and store a request body of `body_size` bytes. Waits if the budget is in use.
pub async fn reserve_for_body(body_size: usize) -> Reservation {
    if body_size <= LARGE_BODY_BYTES {
        return Reservation::default();
    }
    // Four copies: the body, its compressed form, and SQLite's parameter and record.
    Reservation::acquire(4 * body_size + (6 * body_size).min(MAX_INDEX_BYTES)).await
}

/// Calls `read`, which loads stored payloads or step outputs and has no side effects.
///
/// If they exceed [`LARGE_READ_BYTES`], that call fails before it loads them. `read` is then called again with the
/// whole budget reserved. Keep the reservation until the loaded data has been dropped.
pub async fn read_within_budget<T>(read: impl Fn() -> Result<T>) -> Result<(T, Reservation)> {
    {
        let _scope = AllowanceScope(READ_ALLOWANCE.replace(ReadAllowance::Remaining(LARGE_READ_BYTES)));
        let result = read();
        if READ_ALLOWANCE.get() != ReadAllowance::Exceeded {
            return Ok((result?, Reservation::default()));
        }
    }
    let reservation = Reservation::acquire(BUDGET_BYTES).await;
    Ok((run_blocking(&read)?, reservation))
}

/// Calls `function`, which may block, after moving this thread's other tasks to another worker thread.
pub fn run_blocking<T>(function: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(function),
        _ => function(),
    }
}

/// Restores the previous allowance on drop, also after a panic.
struct AllowanceScope(ReadAllowance);

impl Drop for AllowanceScope {
    fn drop(&mut self) {
        READ_ALLOWANCE.set(self.0);
    }
}

/// Returns the number of bytes that [`charge_read`] still accepts, or `None` if there is no limit.
pub(super) fn get_read_allowance() -> Option<usize> {
    match READ_ALLOWANCE.get() {
        ReadAllowance::Unlimited => None,
        ReadAllowance::Remaining(byte_count) => Some(byte_count),
        ReadAllowance::Exceeded => Some(0),
    }
}

/// Subtracts `byte_count` from the read allowance, before that many bytes are loaded. Fails only during the first call
/// that [`read_within_budget`] makes.
pub(super) fn charge_read(byte_count: usize) -> Result<()> {
    let Some(allowance) = get_read_allowance() else { return Ok(()) };
    if byte_count > allowance || READ_ALLOWANCE.get() == ReadAllowance::Exceeded {
        READ_ALLOWANCE.set(ReadAllowance::Exceeded);
        return Err(Error::unavailable("the read needs a memory reservation"));
    }
    READ_ALLOWANCE.set(ReadAllowance::Remaining(allowance - byte_count));
    Ok(())
}

/// Makes glibc return large blocks to the kernel when they are freed.
///
/// By default it raises its mmap threshold to the largest block freed so far, up to 32 MiB. Each thread's arena
/// then retains the payloads that it has handled.
pub fn configure_allocator() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes no pointers and locks the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 512 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 << 20);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;

    #[tokio::test]
    async fn large_read_waits_for_the_budget_and_small_read_does_not() {
        let body_reservation = reserve_for_body(LARGE_BODY_BYTES + 1).await;
        let (_, reservation) = read_within_budget(|| charge_read(LARGE_READ_BYTES)).now_or_never().unwrap().unwrap();
        assert!(reservation.is_empty());

        let mut large_read =
            Box::pin(read_within_budget(|| charge_read(LARGE_READ_BYTES).and_then(|()| charge_read(1))));
        assert!(large_read.as_mut().now_or_never().is_none());
        drop(body_reservation);
        assert!(!large_read.await.unwrap().1.is_empty());
    }
}
