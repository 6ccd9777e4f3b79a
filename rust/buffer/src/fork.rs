//! Global state that survives `fork`.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

static GENERATION: AtomicU64 = AtomicU64::new(0);
static FORKS: AtomicU64 = AtomicU64::new(0);

/// A number that differs between a process and each of its forked descendants.
pub fn generation() -> u64 {
    watch();
    GENERATION.load(SeqCst)
}

/// A number that changes, in parent and child, just before each fork and again just after it.
pub fn epoch() -> u64 {
    watch();
    FORKS.load(SeqCst)
}

fn watch() {
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, SeqCst);
    }
    extern "C" fn in_child() {
        count_fork();
        GENERATION.fetch_add(1, SeqCst);
    }
    // Not a `Once`, which a fork could leave locked. Registering twice does no harm.
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.load(SeqCst) {
        // SAFETY: the handlers only touch atomics, which is allowed during a fork.
        unsafe { libc::pthread_atfork(Some(count_fork), Some(count_fork), Some(in_child)) };
        WATCHING.store(true, SeqCst);
    }
}

/// A `static` mutex whose value starts afresh in a forked child.
///
/// The inherited value is leaked: its lock may be held by a thread that the child does not have.
pub struct PerProcess<T> {
    current: AtomicPtr<Instance<T>>,
    value: PhantomData<Mutex<T>>,
}

struct Instance<T> {
    generation: u64,
    value: Mutex<T>,
}

impl<T: Default> PerProcess<T> {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Self {
        Self {
            current: AtomicPtr::new(std::ptr::null_mut()),
            value: PhantomData,
        }
    }

    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        let generation = generation();
        loop {
            let seen = self.current.load(SeqCst);
            // SAFETY: a published instance is never freed.
            if let Some(instance) = unsafe { seen.as_ref() }
                && instance.generation == generation
            {
                return instance
                    .value
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
            }
            let fresh = Box::into_raw(Box::new(Instance {
                generation,
                value: Mutex::default(),
            }));
            if self
                .current
                .compare_exchange(seen, fresh, SeqCst, SeqCst)
                .is_err()
            {
                // SAFETY: another thread won, so `fresh` was never published.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
