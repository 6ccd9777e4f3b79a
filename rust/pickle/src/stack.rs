//! Keeps recursion over nested values from overflowing a thread's stack.

use crate::ErrorKind;

/// Room for one more level, and for the Python code that a level may call.
const RESERVE: usize = 40 << 10;
/// Ordinary trees end above this depth, and never pay for a look at the stack.
const UNCHECKED_DEPTH: usize = 12;

/// Fails if this thread has too little stack left to go below `depth`.
#[inline]
pub fn check_stack(depth: usize) -> Result<(), ErrorKind> {
    if depth > UNCHECKED_DEPTH && stacker::remaining_stack().is_some_and(|left| left < RESERVE) {
        return Err(ErrorKind::Limit(
            "nesting that this thread's stack can hold",
        ));
    }
    Ok(())
}
