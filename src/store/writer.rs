//! The group-commit writer: one thread that applies all pending write requests in one transaction with one sync.

use super::{
    DatabaseIdentity, Home, WriteDb, catch_panic,
    connection::{BUSY_RETRY_INTERVAL, BUSY_TIMEOUT, build_busy_error},
    failpoint,
};
use crate::model::{Effect, Error, Result};
use std::{
    cell::Cell,
    fs::{File, TryLockError},
    sync::{Arc, mpsc},
    thread::JoinHandle,
    time::{Duration, Instant},
};
use tokio::sync::oneshot;

/// A batch accepts no more requests after this duration, which bounds the latency of its first request.
const MAX_BATCH_DURATION: Duration = Duration::from_millis(10);
/// The maximum number of requests that share a savepoint.
const MAX_SAVEPOINT_GROUP_SIZE: usize = 64;
/// The idle time after which the writer truncates an oversized write-ahead log.
const IDLE_CHECKPOINT_DELAY: Duration = Duration::from_millis(600);

/// Callbacks that the writer thread invokes for every commit.
pub trait CommitObserver: Send + Sync + 'static {
    /// Applies the last change of the batch. The daemon starts queued runs here, which avoids a second sync.
    fn before_commit(&self, db: &WriteDb, effects: &mut Vec<Effect>) -> Result<()>;
    /// Called after a successful commit, before any request receives its result.
    fn on_commit(&self, effects: Vec<Effect>);
    /// Called after a failed commit, which may still have reached the disk.
    fn on_commit_failure(&self);
    /// Called if the writer thread panics. Every later request fails.
    fn on_termination(&self, _error: Error) {}
}

trait WriteRequest: Send {
    fn apply(&mut self, db: &WriteDb, effects: &mut Vec<Effect>) -> Result<()>;
    /// Whether the request can be applied again after a rollback.
    fn is_repeatable(&self) -> bool;
    /// Sends the caller the value of the last `apply`, or the error in `outcome`.
    fn send_result(self: Box<Self>, outcome: Result<()>);
}

struct ClosureWriteRequest<T, F> {
    change: Option<F>,
    clone_change: Option<fn(&F) -> F>,
    value: Option<T>,
    result_sender: oneshot::Sender<Result<T>>,
}

impl<T: Send, F: FnOnce(&WriteDb, &mut Vec<Effect>) -> Result<T> + Send> WriteRequest for ClosureWriteRequest<T, F> {
    fn apply(&mut self, db: &WriteDb, effects: &mut Vec<Effect>) -> Result<()> {
        let change = match self.clone_change {
            Some(clone_change) => self.change.as_ref().map(clone_change),
            None => self.change.take(),
        };
        self.value = match change {
            Some(change) => Some(change(db, effects)?),
            None => None,
        };
        Ok(())
    }

    fn is_repeatable(&self) -> bool {
        self.clone_change.is_some()
    }

    fn send_result(self: Box<Self>, outcome: Result<()>) {
        let Self { value, result_sender, .. } = *self;
        let result = match (outcome, value) {
            (Err(error), _) => Err(error),
            (Ok(()), Some(value)) => Ok(value),
            (Ok(()), None) => return,
        };
        result_sender.send(result).ok();
    }
}

pub struct Writer {
    request_sender: Option<mpsc::Sender<Box<dyn WriteRequest>>>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// Starts the writer thread. A request succeeds only if the database path still refers to the file `identity` after
    /// the commit.
    pub fn start(home: &Home, identity: DatabaseIdentity, observer: Arc<dyn CommitObserver>) -> Result<Self> {
        // Verify first, because `open_database` would create lock files in a home whose files were deleted.
        identity.verify()?;
        let db = home.open_database()?;
        let fairness_lock = home.open_lock_file("write.lock")?;
        let mut batcher = Batcher { db: WriteDb(db), fairness_lock, identity, is_detached: Cell::new(false), observer };
        let (request_sender, request_receiver) = mpsc::channel();
        let thread = std::thread::Builder::new().name("writer".into()).spawn(move || {
            let result = catch_panic("the writer thread", || {
                batcher.run_commit_loop(&request_receiver);
                Ok(())
            });
            if let Err(error) = result {
                batcher.observer.on_termination(error);
            }
        })?;
        Ok(Self { request_sender: Some(request_sender), thread: Some(thread) })
    }

    /// Queues `change`. The future resolves once it is synced to disk. If `change` fails, only it is rolled back.
    ///
    /// Consecutive changes that have a `clone_change` function share a savepoint, which avoids copying each modified
    /// page once per change. If one of them fails, all are rolled back and applied again individually.
    pub fn submit<T, F>(
        &self,
        change: F,
        clone_change: Option<fn(&F) -> F>,
    ) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&WriteDb, &mut Vec<Effect>) -> Result<T> + Send + 'static,
    {
        let (result_sender, result_receiver) = oneshot::channel();
        let request = Box::new(ClosureWriteRequest { change: Some(change), clone_change, value: None, result_sender });
        if let Some(request_sender) = &self.request_sender {
            request_sender.send(request).ok();
        }
        async { result_receiver.await.unwrap_or_else(|_| Err(Error::internal("the writer thread has terminated"))) }
    }
}

/// Joins the writer thread, so that the connection is closed cleanly.
impl Drop for Writer {
    fn drop(&mut self) {
        self.request_sender = None;
        if let Some(thread) = self.thread.take().filter(|thread| thread.thread().id() != std::thread::current().id()) {
            thread.join().ok();
        }
    }
}

/// Calls `change` in a savepoint. If it fails or panics, rolls it back and removes the `effects` that it added.
fn run_in_savepoint<T>(
    db: &WriteDb,
    effects: &mut Vec<Effect>,
    change: impl FnOnce(&WriteDb, &mut Vec<Effect>) -> Result<T>,
) -> Result<T> {
    let initial_effect_count = effects.len();
    let apply_change = || catch_panic("transaction", || change(db, effects));
    let result = db.with_savepoint(apply_change, Result::is_ok).flatten();
    if result.is_err() {
        effects.truncate(initial_effect_count);
    }
    result
}

struct Batcher {
    db: WriteDb,
    fairness_lock: File,
    identity: DatabaseIdentity,
    /// Whether the last verification of `identity` failed.
    is_detached: Cell<bool>,
    observer: Arc<dyn CommitObserver>,
}

impl Batcher {
    /// Commits batches until the sender of `request_receiver` is dropped.
    fn run_commit_loop(&mut self, request_receiver: &mpsc::Receiver<Box<dyn WriteRequest>>) {
        let mut deferred_request = None;
        loop {
            let receive_result = match deferred_request.take() {
                Some(request) => Ok(request),
                None => request_receiver.recv_timeout(IDLE_CHECKPOINT_DELAY),
            };
            match receive_result {
                Ok(request) => deferred_request = self.commit_batch(request, request_receiver),
                Err(mpsc::RecvTimeoutError::Timeout) => drop(self.db.0.truncate_wal()),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Applies `first_request` and the pending requests of `request_receiver` in one transaction, and sends their
    /// results. Returns a request that was received but not applied, which must start the next batch.
    fn commit_batch(
        &self,
        first_request: Box<dyn WriteRequest>,
        request_receiver: &mpsc::Receiver<Box<dyn WriteRequest>>,
    ) -> Option<Box<dyn WriteRequest>> {
        let mut next_request = Some(first_request);
        let mut effects = Vec::new();
        let mut applied_requests = Vec::new();
        let begin_result = self.begin_transaction();
        let started_at = Instant::now();

        while let Some(request) = next_request.take().or_else(|| request_receiver.try_recv().ok()) {
            let mut group = vec![request];
            while group[0].is_repeatable() && group.len() < MAX_SAVEPOINT_GROUP_SIZE && next_request.is_none() {
                match request_receiver.try_recv() {
                    Ok(request) if request.is_repeatable() => group.push(request),
                    Ok(request) => next_request = Some(request),
                    Err(_) => break,
                }
            }
            let apply_results = self.apply_group(&mut group, &mut effects);
            applied_requests.extend(group.into_iter().zip(apply_results));
            if begin_result.is_ok() && (!self.db.is_in_transaction() || started_at.elapsed() > MAX_BATCH_DURATION) {
                break;
            }
        }

        let commit_result = begin_result.and_then(|()| self.commit_transaction(&mut effects));
        match &commit_result {
            Ok(()) => self.observer.on_commit(effects),
            Err(_) => {
                self.db.rollback();
                self.observer.on_commit_failure();
            }
        }

        for (request, apply_result) in applied_requests {
            request.send_result(apply_result.and_then(|()| commit_result.clone()));
        }
        next_request
    }

    /// Applies `group` in one savepoint or, if that fails, each request in its own. Returns one result per request.
    fn apply_group(&self, group: &mut [Box<dyn WriteRequest>], effects: &mut Vec<Effect>) -> Vec<Result<()>> {
        match self.apply_in_savepoint(group, effects) {
            Err(_) if group.len() > 1 => {
                group.chunks_mut(1).map(|single_request| self.apply_in_savepoint(single_request, effects)).collect()
            }
            result => vec![result; group.len()],
        }
    }

    /// Applies `requests` atomically. If no transaction is open, applies nothing and returns `Ok`, so that the
    /// requests receive the error of the batch.
    fn apply_in_savepoint(&self, requests: &mut [Box<dyn WriteRequest>], effects: &mut Vec<Effect>) -> Result<()> {
        if !self.db.is_in_transaction() {
            return Ok(());
        }
        run_in_savepoint(&self.db, effects, |db, effects| {
            for request in requests {
                request.apply(db, effects)?;
            }
            Ok(())
        })
    }

    /// Begins a write transaction. SQLite's write lock is not fair, so a busy daemon could starve a client command. A
    /// writer therefore holds `fairness_lock` while it waits, which blocks the daemon's next transaction.
    fn begin_transaction(&self) -> Result<()> {
        if self.is_detached.get() {
            self.verify_identity()?;
        }
        let started_at = Instant::now();
        loop {
            match self.fairness_lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if started_at.elapsed() < BUSY_TIMEOUT => {
                    std::thread::sleep(BUSY_RETRY_INTERVAL)
                }
                Err(TryLockError::WouldBlock) => return Err(build_busy_error()),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
        let begin_result = self.db.execute("BEGIN IMMEDIATE", []);
        self.fairness_lock.unlock()?;
        begin_result.map(drop)
    }

    fn commit_transaction(&self, effects: &mut Vec<Effect>) -> Result<()> {
        if self.db.is_in_transaction()
            && let Err(error) =
                run_in_savepoint(&self.db, effects, |db, effects| self.observer.before_commit(db, effects))
        {
            tracing::error!("cannot start queued runs: {error}");
        }
        if !self.db.is_in_transaction() {
            return Err(
                Error::unavailable("the database could not be written").with_hint("free some space on its disk")
            );
        }
        let has_effects = !effects.is_empty();
        failpoint::evaluate_if(has_effects, "before-commit");
        self.db.execute("COMMIT", [])?;
        failpoint::evaluate_if(has_effects, "after-commit");
        // Verify after the commit, so that a deletion of the file at any earlier time fails the batch.
        self.verify_identity()
    }

    fn verify_identity(&self) -> Result<()> {
        let result = self.identity.verify();
        let was_detached = self.is_detached.replace(result.is_err());
        match &result {
            Err(error) if !was_detached => tracing::error!("all writes are rejected: {error}"),
            Ok(()) if was_detached => {
                tracing::info!("the database file has been restored, and writes are accepted again")
            }
            _ => {}
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct NoopObserver;

    impl CommitObserver for NoopObserver {
        fn before_commit(&self, _: &WriteDb, _: &mut Vec<Effect>) -> Result<()> {
            Ok(())
        }
        fn on_commit(&self, _: Vec<Effect>) {}
        fn on_commit_failure(&self) {}
    }

    fn start_writer(directory: &std::path::Path) -> Writer {
        let home = Home::open(Some(directory)).unwrap();
        Writer::start(&home, DatabaseIdentity::read(home.database_path()).unwrap(), Arc::new(NoopObserver)).unwrap()
    }

    #[tokio::test]
    async fn panic_in_a_transaction_is_an_internal_error_with_its_message() {
        let directory = tempfile::tempdir().unwrap();
        let writer = start_writer(directory.path());
        let result: Result<()> = writer.submit(|db, _| panic!("row {}", db.last_insert_id()), None).await;
        let error = result.unwrap_err();
        assert_eq!(error.kind, crate::model::ErrorKind::Internal);
        assert!(error.message.contains("transaction panicked: row "), "{error}");
        assert_eq!(writer.submit(|_, _| Ok(1), None).await, Ok(1));
    }

    #[tokio::test]
    async fn deletion_during_a_transaction_fails_its_commit() {
        let directory = tempfile::tempdir().unwrap();
        let writer = start_writer(directory.path());
        let path = directory.path().join("flowtrig.db");
        let change = move |db: &WriteDb, _: &mut Vec<Effect>| {
            db.execute("INSERT INTO environment VALUES ('NAME')", [])?;
            Ok(std::fs::remove_file(path)?)
        };
        let error = writer.submit(change, None).await.unwrap_err();
        assert!(error.message.contains("was deleted"), "{error}");
    }

    #[tokio::test]
    async fn failed_change_in_a_group_rolls_back_only_itself() {
        let directory = tempfile::tempdir().unwrap();
        let writer = start_writer(directory.path());
        let (unblock_sender, unblock_receiver) = mpsc::channel::<()>();
        let blocking_request = writer.submit(move |_, _| Ok(unblock_receiver.recv().is_err()), None);
        let grouped_requests = ["a", "invalid", "c"].map(|name| {
            let change = move |db: &WriteDb, _: &mut Vec<Effect>| {
                db.execute("INSERT INTO environment VALUES (?)", [name])?;
                if name == "invalid" { Err(Error::invalid("invalid name")) } else { Ok(name) }
            };
            writer.submit(change, Some(Clone::clone))
        });
        let stored_names = writer.submit(|db, _| db.query_values::<String>("SELECT name FROM environment", []), None);
        drop(unblock_sender);
        blocking_request.await.unwrap();
        assert_eq!(
            futures_util::future::join_all(grouped_requests).await,
            [Ok("a"), Err(Error::invalid("invalid name")), Ok("c")]
        );
        assert_eq!(stored_names.await.unwrap(), ["a", "c"]);
    }
}
