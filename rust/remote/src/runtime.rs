//! Runs requests for callers that block.
//!
//! The threads start with the first request. A forked child starts its own, and never touches its
//! parent's runtime, tasks or connections, whose locks may have been held at the fork.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use rustix::io::Errno;
use tensorkeep_buffer::fork::{self, PerProcess};
use tensorkeep_kernels::{interrupt, pool};
use tensorkeep_store::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Runtime};
use tokio::task::AbortHandle;

/// How long a caller waits before it looks for an interrupt.
pub const POLL: Duration = Duration::from_millis(20);
const MAX_THREADS: usize = 8;

fn runtime() -> Result<&'static Runtime> {
    static RUNTIME: PerProcess<Option<&'static Runtime>> = PerProcess::new();
    let mut slot = RUNTIME.lock();
    if let Some(runtime) = *slot {
        return Ok(runtime);
    }
    let runtime = Builder::new_multi_thread()
        .worker_threads(pool::num_threads().min(MAX_THREADS))
        .thread_name("tensorkeep-net")
        .enable_all()
        .build()?;
    Ok(slot.insert(Box::leak(Box::new(runtime))))
}

/// A value that is shared with the runtime's threads. A forked child leaks it.
pub struct Local<T> {
    generation: u64,
    value: Option<T>,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self {
            generation: fork::generation(),
            value: Some(value),
        }
    }

    /// Fails in a child that a signal handler forked in the middle of the work.
    pub fn get(&self) -> Result<&T> {
        let is_own = self.generation == fork::generation();
        let value = self.value.as_ref().filter(|_| is_own);
        value.ok_or_else(|| ErrorKind::Interrupted.into())
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.get().is_err() {
            std::mem::forget(self.value.take());
        }
    }
}

/// Dropping it stops the work.
pub struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Result<Local<Task>> {
    Ok(Local::new(Task(runtime()?.spawn(work).abort_handle())))
}

/// Starts work that goes on by itself.
pub fn detach(work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    runtime()?.spawn(work);
    Ok(())
}

/// Waits for `work`, and stops it on an interrupt.
pub fn wait_for<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    let receiver = Local::new(receiver);
    let _task = spawn(async move { _ = sender.send(work.await) })?;
    loop {
        match receiver.get()?.recv_timeout(POLL) {
            Ok(outcome) => return Ok(outcome),
            Err(RecvTimeoutError::Timeout) => interrupt::check()?,
            Err(RecvTimeoutError::Disconnected) => return Err(lost_task()),
        }
    }
}

/// For a task that ended without a result, which takes a panic in a library.
pub fn lost_task() -> Error {
    Error::os(Errno::IO, "the request failed inside the HTTP client")
}
