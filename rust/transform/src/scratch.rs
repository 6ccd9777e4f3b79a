//! Working memory that each thread keeps from chunk to chunk, so that it stays in the cache.

use std::cell::RefCell;

/// Larger blocks are freed after use.
const MAX_KEPT: usize = 4 << 20;
const CACHE_LINE: usize = 64;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Lends `len` bytes of arbitrary contents. Calls may nest.
pub fn with_scratch<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut block = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
    if block.len() < len + CACHE_LINE {
        block = vec![0; len + CACHE_LINE];
    }
    let start = block.as_ptr().addr().wrapping_neg() % CACHE_LINE;
    let result = work(&mut block[start..start + len]);
    if block.len() <= MAX_KEPT {
        SPARE.with_borrow_mut(|spare| spare.push(block));
    }
    result
}
