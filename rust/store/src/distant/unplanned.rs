//! Serves the reads that nobody announced, such as those that open a file.
//!
//! A read fetches a little more than it needs. One that goes on from an earlier piece fetches twice
//! as much as that had, so a stream soon runs on large pieces, several at a time. All files share
//! one small cache.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use tensorkeep_buffer::fork::PerProcess;

use super::piece::Piece;
use super::{DistantFile, MERGED_GAP};
use crate::{ByteSource, Result};

/// Formats keep their structure at the start and the end of a file, which are fetched this far.
pub const END_SIZE: u64 = 128 << 10;
const MIN_PIECE: u64 = 16 << 10;
const MAX_PIECE: u64 = 2 << 20;
/// How many pieces are under way for a stream or a long read.
const STREAM_DEPTH: usize = 8;
const MAX_CACHED_BYTES: u64 = 40 << 20;
const MAX_CACHED_PIECES: usize = 512;

/// Each piece after its file's id. The one that was used last comes first.
static CACHE: PerProcess<VecDeque<(usize, Arc<Piece>)>> = PerProcess::new();

pub fn keep(file: &DistantFile, piece: Arc<Piece>) {
    let (mut cache, mut total) = (CACHE.lock(), 0);
    cache.truncate(MAX_CACHED_PIECES - 1);
    cache.push_front((file.id(), piece));
    cache.retain(|(_, piece)| {
        total += piece.len();
        total <= MAX_CACHED_BYTES
    });
}

pub fn forget(file_id: usize) {
    CACHE.lock().retain(|(id, _)| *id != file_id);
}

/// A failed piece is passed over, so that a later call tries again.
pub fn find(file: &DistantFile, fits: impl Fn(&Range<u64>) -> bool) -> Option<Arc<Piece>> {
    let mut cache = CACHE.lock();
    let index = (cache.iter())
        .position(|(id, piece)| *id == file.id() && fits(&piece.range) && !piece.has_failed())?;
    let (id, piece) = cache.remove(index)?;
    cache.push_front((id, piece.clone()));
    Some(piece)
}

fn cached_or_new(file: &DistantFile, offset: u64, range: Range<u64>) -> Result<Arc<Piece>> {
    if let Some(piece) = find(file, |held| held.contains(&offset)) {
        return Ok(piece);
    }
    let piece = file.download(range.start..range.end.min(file.size()), true)?;
    keep(file, piece.clone());
    Ok(piece)
}

/// A piece that has the first byte of `wanted`.
pub fn piece_for(file: &DistantFile, wanted: Range<u64>) -> Result<Arc<Piece>> {
    let start = wanted.start;
    let earlier = find(file, |held| {
        (held.end..held.end + MERGED_GAP).contains(&start)
    });
    let grown = earlier.map_or(MIN_PIECE, |earlier| 2 * earlier.len());
    let len = if start == 0 { END_SIZE } else { grown };
    let len = len.max(wanted.end - start + MIN_PIECE).min(MAX_PIECE);
    let tail = file.size().saturating_sub(END_SIZE);
    let piece = cached_or_new(file, start, start.min(tail)..start + len)?;
    // Only a reader that has come through a piece of the full size is taken to go on.
    let is_stream = piece.len() == MAX_PIECE && grown >= 2 * MAX_PIECE;
    let horizon = if is_stream { file.size() } else { wanted.end };
    let mut next = piece.range.end;
    for _ in 1..STREAM_DEPTH {
        if next < horizon {
            let end = (horizon + MIN_PIECE).min(next + MAX_PIECE);
            next = cached_or_new(file, next, next..end)?.range.end;
        }
    }
    Ok(piece)
}
