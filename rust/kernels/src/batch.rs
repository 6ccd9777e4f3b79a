//! Many copies as one job.

use crate::stores::Stores;
use crate::{Interrupted, pool};

/// One huge page, so that two threads seldom wait for the same page fault.
const CHUNK: usize = 2 << 20;

/// Copies each source to its destination on all threads. Whether the cache is bypassed depends on
/// the total, which a copy of each one alone would not know.
///
/// # Panics
/// If the lengths of a pair differ.
pub fn copy_all(pairs: Vec<(&[u8], &mut [u8])>) -> Result<(), Interrupted> {
    let stores = Stores::for_output(pairs.iter().map(|(src, _)| src.len()).sum());
    let chunks = pairs.into_iter().flat_map(|(src, dst)| {
        assert_eq!(src.len(), dst.len(), "a copy needs slices of one length");
        src.chunks(CHUNK).zip(dst.chunks_mut(CHUNK))
    });
    pool::try_for_each(chunks, |(src, dst)| {
        stores.copy(src, dst);
        Ok(())
    })
}
