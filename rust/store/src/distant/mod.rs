//! Files for which every read is a request over a network.
//!
//! Readers ask for small ranges, one after another. A [`ReadAhead`] is told what they will ask for,
//! and has it downloaded in large pieces, many at a time. A read that nobody announced is served by
//! [`unplanned`], which guesses what comes next.

mod piece;
mod read_ahead;
mod unplanned;

use std::ops::Range;
use std::sync::{Arc, Weak};

use tensorkeep_buffer::fork::PerProcess;

use self::piece::Piece;
pub use self::piece::{Chunk, Download, Filling};
use self::read_ahead::Plan;
pub use self::read_ahead::{MERGED_GAP, ReadAhead};
use crate::{ByteSource, Result, corrupt};

/// Downloads ranges of one version of a file.
pub trait Fetch: Send + Sync {
    /// Returns at once, and passes the bytes to `filling` as they arrive. A download that
    /// `is_awaited` does not queue behind the others.
    fn start(&self, range: Range<u64>, is_awaited: bool, filling: Filling) -> Result<Download>;
}

/// A range of a distant file.
pub type Extent = (DistantFile, Range<u64>);

#[derive(Clone)]
pub struct DistantFile(Arc<Shared>);

struct Shared {
    size: u64,
    fetch: Box<dyn Fetch>,
    plans: PerProcess<Vec<Weak<Plan>>>,
}

impl DistantFile {
    /// How much of a file's start is worth fetching with the request that opens it.
    pub const HEAD_SIZE: u64 = unplanned::END_SIZE;

    /// `head` is the start of the file, as far as it is known.
    pub fn new(size: u64, head: Vec<u8>, fetch: impl Fetch + 'static) -> Self {
        let file = Self(Arc::new(Shared {
            size,
            fetch: Box::new(fetch),
            plans: PerProcess::new(),
        }));
        if !head.is_empty() {
            unplanned::keep(&file, Piece::complete(head));
        }
        file
    }

    /// Tells the files that are open apart.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    fn download(&self, range: Range<u64>, is_awaited: bool) -> Result<Arc<Piece>> {
        Piece::download(&*self.0.fetch, range, is_awaited)
    }

    fn plans(&self) -> Vec<Arc<Plan>> {
        let mut plans = self.0.plans.lock();
        plans.retain(|plan| plan.strong_count() > 0);
        plans.iter().filter_map(Weak::upgrade).collect()
    }

    /// A piece that has the first byte of `wanted`.
    fn piece_for(&self, wanted: Range<u64>) -> Result<Arc<Piece>> {
        for plan in self.plans() {
            if let Some(piece) = plan.piece_for(self, &wanted)? {
                return Ok(piece);
            }
        }
        unplanned::piece_for(self, wanted)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        unplanned::forget(std::ptr::from_ref(self).addr());
    }
}

impl ByteSource for DistantFile {
    fn size(&self) -> u64 {
        self.0.size
    }

    fn read_at(&self, mut offset: u64, mut dst: &mut [u8]) -> Result<()> {
        let end = offset.saturating_add(dst.len() as u64);
        if end > self.size() {
            return Err(corrupt!("the data is truncated at byte {}", self.size()));
        }
        while offset < end {
            let count = self.piece_for(offset..end)?.copy_out(offset, dst)?;
            (offset, dst) = (offset + count as u64, &mut dst[count..]);
        }
        Ok(())
    }

    fn is_distant(&self) -> bool {
        true
    }

    fn extent(&self, range: Range<u64>) -> Option<Extent> {
        Some((self.clone(), range))
    }
}
