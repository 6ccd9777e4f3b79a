//! State that survives `fork`.
//!
//! A child inherits every lock as it was, without the thread that would release it. So a lock that
//! outlives one call is a [`PerProcess`], and a value that is set once is a [`OnceBox`], which has
//! no lock.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use once_cell::race::OnceBox;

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

/// A mutex that a forked child never finds locked.
///
/// The child gets a new mutex and leaks the old one, which a thread that it lacks may hold.
pub struct PerProcess<T> {
    current: AtomicPtr<Instance<T>>,
    inherits: bool,
    value: PhantomData<Mutex<T>>,
}

struct Instance<T> {
    generation: u64,
    value: Mutex<T>,
}

impl<T> Instance<T> {
    fn lock(&self) -> MutexGuard<'_, T> {
        self.value.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Default> PerProcess<T> {
    /// A child starts with the default value.
    pub const fn new() -> Self {
        Self {
            current: AtomicPtr::new(std::ptr::null_mut()),
            inherits: false,
            value: PhantomData,
        }
    }

    /// A child keeps its parent's value, unless that was locked at the fork.
    pub const fn inheriting() -> Self {
        let mut this = Self::new();
        this.inherits = true;
        this
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        let generation = generation();
        loop {
            let seen = self.current.load(SeqCst);
            // SAFETY: a published instance is not freed while `self` is borrowed.
            let known = unsafe { seen.as_ref() };
            if let Some(instance) = known.filter(|known| known.generation == generation) {
                return instance.lock();
            }
            let fresh = Box::into_raw(Box::new(Instance {
                generation,
                value: Mutex::default(),
            }));
            // SAFETY: it is freed below only after this guard, and otherwise it is published.
            let mut value = unsafe { &*fresh }.lock();
            let published = self.current.compare_exchange(seen, fresh, SeqCst, SeqCst);
            if published.is_ok() {
                let parents = known.filter(|_| self.inherits);
                if let Some(mut old) = parents.and_then(|old| old.value.try_lock().ok()) {
                    std::mem::swap(&mut *value, &mut *old);
                }
                return value;
            }
            drop(value);
            // SAFETY: another thread won, so `fresh` was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        Self::inheriting()
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.current.get_mut();
        // SAFETY: the pointer is null or comes from a box, and nothing borrows `self` now.
        let instance = (!current.is_null()).then(|| unsafe { Box::from_raw(current) });
        // A value that was locked at a fork may be half changed.
        std::mem::forget(instance.filter(|instance| instance.value.try_lock().is_err()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds_in_a_child(check: impl FnOnce() -> bool) -> bool {
        let mut status = 0;
        // SAFETY: the child only runs the check and exits, and the alarm ends it if it hangs.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(30);
                libc::_exit(i32::from(!check()));
            }
            libc::waitpid(child, &raw mut status, 0);
        }
        status == 0
    }

    #[test]
    fn a_child_inherits_only_a_value_that_was_unlocked() {
        let (kept, renewed) = (PerProcess::<u8>::inheriting(), PerProcess::<u8>::new());
        (*kept.lock(), *renewed.lock()) = (7, 7);
        assert!(holds_in_a_child(
            || (*kept.lock(), *renewed.lock()) == (7, 0)
        ));
        let _held = kept.lock();
        assert!(holds_in_a_child(|| *kept.lock() == 0));
    }
}
