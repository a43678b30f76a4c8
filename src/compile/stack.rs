//! Runs recursive library code on a stack that is large enough for it.

use crate::model::{Error, Result};

/// This size reserves address space only: a page uses memory after its first access.
const LARGE_STACK_BYTES: usize = 256 << 20;

/// The stack that [`call_with_stack`] uses.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum StackKind {
    /// The stack of the calling thread.
    Current,
    /// A new thread's stack of [`LARGE_STACK_BYTES`].
    Large,
}

/// Calls `function` on the stack that `stack_kind` selects.
pub(super) fn call_with_stack<T: Send>(stack_kind: StackKind, function: impl FnOnce() -> T + Send) -> Result<T> {
    if stack_kind == StackKind::Current {
        return Ok(function());
    }
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(LARGE_STACK_BYTES).spawn_scoped(scope, function);
        let thread = thread.map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}
