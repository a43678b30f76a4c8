//! The pool of read connections, and the runtime on which a read may be slow.

use crate::{model::Result, store::Db};
use parking_lot::Mutex;
use std::cell::Cell;
use tokio::runtime::{Builder, Runtime};

/// How many slow reads can be in progress before they delay other requests on their runtime.
const MAX_BLOCKING_THREAD_COUNT: usize = 16;
const MAX_WORKER_THREAD_COUNT: usize = 4;
/// Each connection has a page cache, so idle connections above this count are closed.
const MAX_IDLE_CONNECTION_COUNT: usize = 8;

thread_local! {
    static IS_REQUEST_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Builds the runtime for the API, MCP and the pages, whose reads can take any time.
///
/// Hooks, timers and attempts run on another runtime, where reads are short and run inline. A read
/// occupies its thread, so the thread limits also bound the number of connections.
pub fn build_request_runtime() -> Result<Runtime> {
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = Builder::new_multi_thread()
        .worker_threads(core_count.min(MAX_WORKER_THREAD_COUNT))
        .max_blocking_threads(MAX_BLOCKING_THREAD_COUNT)
        .thread_name("request")
        .on_thread_start(|| IS_REQUEST_THREAD.set(true))
        .enable_all()
        .build()?;
    Ok(runtime)
}

pub(super) struct ReaderPool {
    idle_connections: Mutex<Vec<Db>>,
}

impl ReaderPool {
    pub fn new(first_connection: Db) -> Self {
        Self { idle_connections: Mutex::new(vec![first_connection]) }
    }

    /// Calls `read` with an idle connection, or else with one from `open`.
    /// On the request runtime, the calling thread's other tasks move to another thread meanwhile.
    pub fn with_connection<T>(
        &self,
        open: impl FnOnce() -> Result<Db>,
        read: impl FnOnce(&Db) -> Result<T>,
    ) -> Result<T> {
        let mut callbacks = Some((open, read));
        let mut result = None;
        // The argument is a trait object, so that `block_in_place` is compiled once, not for each `read`.
        run_read_on_current_thread(&mut || {
            if let Some((open, read)) = callbacks.take() {
                result = Some(self.run_with_connection(open, read));
            }
        });
        result.expect("`run_read_on_current_thread` calls its argument exactly once")
    }

    fn run_with_connection<T>(
        &self,
        open: impl FnOnce() -> Result<Db>,
        read: impl FnOnce(&Db) -> Result<T>,
    ) -> Result<T> {
        let idle_connection = self.idle_connections.lock().pop();
        let db = match idle_connection {
            Some(db) => db,
            None => open()?,
        };
        let result = read(&db);
        let mut idle_connections = self.idle_connections.lock();
        if idle_connections.len() < MAX_IDLE_CONNECTION_COUNT {
            idle_connections.push(db);
        }
        result
    }
}

fn run_read_on_current_thread(function: &mut dyn FnMut()) {
    if IS_REQUEST_THREAD.get() { tokio::task::block_in_place(function) } else { function() }
}
