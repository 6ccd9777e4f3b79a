//! Lets the caller of long work stop it, without the work knowing who asks.

use std::cell::Cell;
use std::mem;

/// The work was stopped by the check given to [`with_check`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

type Check<'a> = &'a (dyn Fn() -> bool + 'a);

thread_local! {
    static CURRENT: Cell<Option<Check<'static>>> = const { Cell::new(None) };
}

/// Runs `body`, during which [`check`] on this thread asks `check`: **true means stop**.
///
/// Calls nest, and only the innermost check is asked. It may be asked thousands of times a
/// second, so a costly one should limit its own rate.
pub fn with_check<T>(check: impl Fn() -> bool, body: impl FnOnce() -> T) -> T {
    struct Restore(Option<Check<'static>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            CURRENT.set(self.0);
        }
    }

    // SAFETY: only the lifetime changes. `Restore` takes the reference out of the thread-local
    // before `check` is dropped, on return and on unwinding, and no reader keeps a copy.
    let erased = unsafe { mem::transmute::<Check<'_>, Check<'static>>(&check) };
    let _restore = Restore(CURRENT.replace(Some(erased)));
    body()
}

/// Fails if this thread's check says to stop. Without a check, it never fails.
pub fn check() -> Result<(), Interrupted> {
    match CURRENT.get() {
        Some(should_stop) if should_stop() => Err(Interrupted),
        _ => Ok(()),
    }
}
