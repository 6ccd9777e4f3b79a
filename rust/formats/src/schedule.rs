//! How bulk work is spread over the thread pool, and watched.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use tensorkeep_kernels::{Interrupted, interrupt, pool};

use crate::{Error, ErrorKind, Result};

/// What all threads' scratch blocks may add up to.
const SCRATCH_BUDGET: usize = 96 << 20;

/// Bytes done and to do, for another thread to display.
#[derive(Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
}

impl Progress {
    pub fn done(&self) -> u64 {
        self.done.load(Ordering::Relaxed)
    }

    pub fn total(&self) -> u64 {
        self.total.load(Ordering::Relaxed)
    }

    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Ordering::Relaxed);
    }

    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Ordering::Relaxed);
    }
}

/// Runs tasks on the pool, or in order on this thread when a source cannot take concurrent reads.
pub fn run<T: Send>(
    mut tasks: impl Iterator<Item = T> + Send,
    concurrent: bool,
    work: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    if concurrent {
        return pool::try_for_each(tasks, work);
    }
    tasks.try_for_each(|task| {
        interrupt::check()?;
        work(task)
    })
}

/// Runs tasks `0..count`, claimed in order, on as many threads as can each afford `scratch` bytes.
/// `start_lane` makes one thread's worker, which owns that scratch.
pub fn run_lanes<W: FnMut(usize) -> Result<()>>(
    count: usize,
    scratch: usize,
    concurrent: bool,
    start_lane: impl Fn() -> Result<W> + Sync,
) -> Result<()> {
    let affordable = if concurrent {
        (SCRATCH_BUDGET / scratch.max(1)).max(1)
    } else {
        1
    };
    let (next, failure) = (AtomicUsize::new(0), Mutex::new(None::<Error>));
    let run_lane = || -> Result<()> {
        let mut work = start_lane()?;
        loop {
            interrupt::check()?;
            match next.fetch_add(1, Ordering::Relaxed) {
                index if index < count => work(index)?,
                _ => return Ok(()),
            }
        }
    };
    let outcome = pool::try_for_each(0..affordable.min(pool::num_threads()).min(count), |_| {
        run_lane().map_err(|error| {
            next.store(count, Ordering::Relaxed);
            // A lane that stopped because another failed must not hide that failure.
            let mut failure = failure.lock().unwrap_or_else(PoisonError::into_inner);
            if failure
                .as_ref()
                .is_none_or(|first| matches!(first.kind(), ErrorKind::Interrupted))
            {
                *failure = Some(error);
            }
            Interrupted
        })
    });
    match failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
        Some(error) => Err(error),
        None => Ok(outcome?),
    }
}

/// State that the tasks of [`run_lanes`] each use once, in the order of their numbers.
pub type InOrder<S> = tensorkeep_transform::InOrder<S, Error>;
