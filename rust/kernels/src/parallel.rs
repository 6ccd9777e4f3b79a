//! The kernels over the [`pool`]: in chunks, interruptible, and inline when the data is small.
//!
//! After an interrupt the destination is partly written.

use crate::cast::element_count;
use crate::stores::Stores;
use crate::{CastError, DType, Interrupted, Kernels, pool};

/// Up to this many bytes, waking a thread costs more than it saves.
const SMALLEST_CHUNK: usize = 512 << 10;

/// One huge page, so that two threads seldom wait for the same page fault.
const LARGEST_CHUNK: usize = 2 << 20;

/// A fill copies from this many bytes of repeats, which stay in the cache.
const FILL_BLOCK: usize = 64 << 10;

/// How many elements of `width` bytes a task writes, out of `count`.
fn chunk_len(count: usize, width: usize) -> usize {
    let share = (count * width / (4 * pool::num_threads())).next_power_of_two();
    share.clamp(SMALLEST_CHUNK, LARGEST_CHUNK).div_ceil(width)
}

/// [`cast`](crate::cast()) on all threads.
pub fn cast(from: DType, src: &[u8], to: DType, dst: &mut [u8]) -> Result<(), CastError> {
    cast_with(Stores::for_output(dst.len()), from, src, to, dst)
}

/// [`cast`] into untouched pages. Clearing one brings it into the cache, so the stores go there.
pub fn cast_to_fresh(from: DType, src: &[u8], to: DType, dst: &mut [u8]) -> Result<(), CastError> {
    cast_with(Stores::Cached, from, src, to, dst)
}

fn cast_with(
    stores: Stores,
    from: DType,
    src: &[u8],
    to: DType,
    dst: &mut [u8],
) -> Result<(), CastError> {
    let chunk = chunk_len(element_count(from, src, to, dst)?, to.size());
    let chunks = src
        .chunks(chunk * from.size())
        .zip(dst.chunks_mut(chunk * to.size()));
    pool::try_for_each(chunks, |(src, dst)| {
        Kernels::best().cast_accepted(from, src, to, dst, stores);
        Ok(())
    })
}

/// Copies `src` to `dst` on all threads.
///
/// # Panics
/// If the lengths differ.
pub fn copy(src: &[u8], dst: &mut [u8]) -> Result<(), Interrupted> {
    assert_eq!(src.len(), dst.len(), "a copy needs slices of one length");
    let (chunk, stores) = (chunk_len(dst.len(), 1), Stores::for_output(dst.len()));
    pool::try_for_each(
        src.chunks(chunk).zip(dst.chunks_mut(chunk)),
        |(src, dst)| {
            stores.copy(src, dst);
            Ok(())
        },
    )
}

/// [`byteswap`](crate::byteswap) on all threads.
pub fn byteswap(data: &mut [u8], width: usize) -> Result<(), Interrupted> {
    if width < 2 {
        return Ok(());
    }
    let chunk = chunk_len(data.len() / width, width) * width;
    pool::try_for_each(data.chunks_mut(chunk), |data| {
        crate::byteswap(data, width);
        Ok(())
    })
}

/// Repeats the bytes of `element` over `dst` on all threads. The last repeat may be cut short.
///
/// # Panics
/// If `element` is empty.
pub fn fill(dst: &mut [u8], element: &[u8]) -> Result<(), Interrupted> {
    assert!(!element.is_empty(), "a fill needs an element");
    let chunk = chunk_len(dst.len() / element.len(), element.len()) * element.len();
    let stores = Stores::for_output(dst.len());
    let block = element.repeat(dst.len().clamp(1, FILL_BLOCK).div_ceil(element.len()));
    pool::try_for_each(dst.chunks_mut(chunk), |dst| {
        for piece in dst.chunks_mut(block.len()) {
            stores.copy(&block[..piece.len()], piece);
        }
        Ok(())
    })
}
