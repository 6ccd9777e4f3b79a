//! One private thread pool, which still works in a forked child.

mod helpers;

use std::any::Any;
use std::cell::Cell;
use std::iter::Fuse;
use std::num::NonZero;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, thread};

use crate::environment::requested_threads;
use crate::interrupt::{self, Interrupted};
use helpers::Helpers;

/// The most threads that can be asked for.
pub const MAX_THREADS: usize = 1024;

/// The work is bound by memory and disks, which fewer threads than this already saturate.
const MAX_DEFAULT_THREADS: usize = 32;

/// Zero until first needed. Not a `OnceLock`, which a fork could leave locked.
static NUM_THREADS: AtomicUsize = AtomicUsize::new(0);

/// How many threads work on a job, the caller's included.
pub fn num_threads() -> usize {
    if NUM_THREADS.load(Ordering::Relaxed) == 0 {
        let count = requested_threads().ok().flatten().unwrap_or_else(|| {
            thread::available_parallelism()
                .map_or(1, NonZero::get)
                .min(MAX_DEFAULT_THREADS)
        });
        // Losing the race means that a count is already set.
        let _ = NUM_THREADS.compare_exchange(0, count, Ordering::Relaxed, Ordering::Relaxed);
    }
    NUM_THREADS.load(Ordering::Relaxed)
}

/// Sets [`num_threads`] for later jobs, within 1 to [`MAX_THREADS`].
pub fn set_num_threads(count: usize) {
    NUM_THREADS.store(count.clamp(1, MAX_THREADS), Ordering::Relaxed);
}

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// How many threads work on background jobs while nobody waits for them, the caller's included.
pub fn background_threads() -> usize {
    (num_threads() / 4).max(1)
}

/// Says whether this thread's jobs run beside the program's own work, and so must keep to
/// [`background_threads`].
pub fn set_background(is_background: bool) {
    IS_BACKGROUND.set(is_background);
}

/// Runs `wait`, during which background jobs may use every thread, even those under way.
pub fn hurrying<T>(wait: impl FnOnce() -> T) -> T {
    let _hurry = Helpers::of_this_process().hurry();
    wait()
}

/// Runs `work` on every item, on the calling thread and on whichever helpers are free.
///
/// - Items are claimed in order, and a claimed item runs at once, so `work` may wait for earlier
///   items. It must not wait for later ones, since the caller may be the only thread.
/// - The caller runs the first item, and calls [`interrupt::check`] before each later one.
/// - The first error stops further claims, and is returned once running items have ended. From
///   then on [`interrupt::check`] fails on the helpers, which ends their nested jobs early.
/// - Calls may nest, and may come from many threads at once.
/// - A panic in `work` or in the iterator resumes on the caller.
pub fn try_for_each<I, E>(items: I, work: impl Fn(I::Item) -> Result<(), E> + Sync) -> Result<(), E>
where
    I: Iterator + Send,
    I::Item: Send,
    E: From<Interrupted> + Send,
{
    let mut items = items.fuse();
    let Some(first) = items.next() else {
        return Ok(());
    };
    let wanted = items
        .size_hint()
        .1
        .unwrap_or(usize::MAX)
        .min(num_threads() - 1);
    if wanted == 0 {
        work(first)?;
        return items.try_for_each(|item| {
            interrupt::check()?;
            work(item)
        });
    }

    let job = Job {
        items: Mutex::new(items),
        failure: Mutex::new(None),
        stopped: AtomicBool::new(false),
    };
    let helpers = Helpers::of_this_process();
    // The check can run a signal handler, which can fork: the child must then touch no lock.
    let check = || {
        let outcome = interrupt::check();
        if outcome.is_err() && !helpers.are_inherited() {
            job.fail(Failure::Error(Interrupted.into()));
        }
    };
    let help = || {
        job.attempt(|| {
            interrupt::with_check(
                || job.is_stopped(),
                || std::iter::from_fn(|| job.claim()).try_for_each(&work),
            )
        });
    };
    let lead = || {
        job.attempt(|| {
            work(first)?;
            loop {
                check();
                if helpers.are_inherited() {
                    return Ok(());
                }
                match job.claim() {
                    Some(item) => work(item)?,
                    None => return Ok(()),
                }
            }
        });
    };
    let while_waiting = || {
        if !job.is_stopped() {
            check();
        }
    };
    helpers.share(wanted, &help, lead, &while_waiting);

    if helpers.are_inherited() {
        // The items that helpers held stayed in the parent, and the iterator may be half advanced.
        mem::forget(job);
        return Err(Interrupted.into());
    }
    match job
        .failure
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner)
    {
        None => Ok(()),
        Some(Failure::Error(error)) => Err(error),
        Some(Failure::Panic(payload)) => panic::resume_unwind(payload),
    }
}

enum Failure<E> {
    Error(E),
    Panic(Box<dyn Any + Send>),
}

struct Job<I, E> {
    items: Mutex<Fuse<I>>,
    failure: Mutex<Option<Failure<E>>>,
    stopped: AtomicBool,
}

impl<I: Iterator, E> Job<I, E> {
    fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Acquire)
    }

    fn claim(&self) -> Option<I::Item> {
        // Poison means that the iterator panicked, which its own thread reports.
        let mut items = self.items.lock().ok()?;
        if self.is_stopped() {
            None
        } else {
            items.next()
        }
    }

    fn attempt(&self, body: impl FnOnce() -> Result<(), E>) {
        match panic::catch_unwind(AssertUnwindSafe(body)) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.fail(Failure::Error(error)),
            Err(payload) => self.fail(Failure::Panic(payload)),
        }
    }

    /// Keeps the first error, unless a panic follows: a bug must not hide behind an error.
    fn fail(&self, failure: Failure<E>) {
        let mut kept = lock(&self.failure);
        if matches!(
            (&*kept, &failure),
            (None, _) | (Some(Failure::Error(_)), Failure::Panic(_))
        ) {
            *kept = Some(failure);
        }
        self.stopped.store(true, Ordering::Release);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
