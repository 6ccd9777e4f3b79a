//! Parts of segments, and the pool that packs small ones together to save descriptors.
//!
//! A slot of the pool is handed out once and never again, so no process can find another's data in
//! it. A segment is freed when its last slot is.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use super::{Access, Segment, reserve};
use crate::fork::{self, PerProcess};
use crate::{ALIGNMENT, Buffer};

/// The largest slot and the segment's size, for each class of the pool.
const CLASSES: [(usize, usize); 2] = [(64 << 10, 4 << 20), (Region::LARGEST_POOLED, 64 << 20)];

/// The segment being filled, and how much of it is handed out.
#[derive(Default)]
struct Cursor {
    segment: Weak<Segment>,
    used: usize,
    /// Set once a slot is sent. A process that sends and drops storages one by one would otherwise
    /// start a segment for each, and cost the receiver as many descriptors.
    kept: Option<Arc<Segment>>,
}

/// By access and class.
static POOL: PerProcess<[[Cursor; CLASSES.len()]; 2]> = PerProcess::new();

/// Lets go of the segments that are kept only to be filled further.
pub fn release_pool() {
    for cursor in POOL.lock().as_flattened_mut() {
        cursor.kept = None;
    }
}

/// A range of a segment.
pub struct Region {
    segment: Arc<Segment>,
    range: Range<usize>,
    pooled: bool,
    published: AtomicBool,
    fork_epoch: u64,
}

impl Region {
    pub const LARGEST_POOLED: usize = 1 << 20;

    /// `len` zero bytes, reserved: a slot of the pool, or a whole segment if that is too large.
    pub fn new(len: usize, access: Access) -> io::Result<Self> {
        let Some(class) = CLASSES.iter().position(|(largest, _)| len <= *largest) else {
            return Segment::new(len, access).map(Self::whole);
        };
        let (capacity, padded) = (CLASSES[class].1, len.max(1).next_multiple_of(ALIGNMENT));
        let mut pool = POOL.lock();
        let cursor = &mut pool[access as usize][class];
        let fits = cursor.used + padded <= capacity;
        let segment = match cursor.segment.upgrade().filter(|_| fits) {
            Some(segment) => segment,
            None => {
                let segment = Arc::new(Segment::unreserved(capacity, access)?);
                *cursor = Cursor {
                    segment: Arc::downgrade(&segment),
                    ..Cursor::default()
                };
                segment
            }
        };
        let range = cursor.used..cursor.used + len;
        cursor.used += padded;
        drop(pool);
        reserve::allocate(segment.file(), range.clone())?;
        Ok(Self::unpublished(segment, range, true))
    }

    /// All of a segment that this process has just made.
    pub fn whole(segment: Segment) -> Self {
        let range = 0..segment.buffer().len();
        Self::unpublished(Arc::new(segment), range, false)
    }

    /// A range of a segment that others may hold, or `None` if it is out of bounds.
    pub fn received(segment: Arc<Segment>, range: Range<usize>) -> Option<Self> {
        segment.buffer().slice(range.clone())?;
        let region = Self::unpublished(segment, range, false);
        region.publish();
        Some(region)
    }

    fn unpublished(segment: Arc<Segment>, range: Range<usize>, pooled: bool) -> Self {
        Self {
            segment,
            range,
            pooled,
            published: AtomicBool::new(false),
            fork_epoch: fork::epoch(),
        }
    }

    /// The memory, which keeps the region alive.
    pub fn buffer(self: &Arc<Self>) -> Buffer {
        self.segment
            .buffer()
            .slice(self.range.clone())
            .unwrap_or_default()
            .with_guard(Arc::clone(self))
    }

    pub fn segment(&self) -> &Arc<Segment> {
        &self.segment
    }

    /// Records that another process may get hold of the region.
    pub fn publish(&self) {
        if !self.published.swap(true, SeqCst) && self.pooled {
            for cursor in POOL.lock().as_flattened_mut() {
                if cursor.segment.as_ptr() == Arc::as_ptr(&self.segment) {
                    cursor.kept = Some(Arc::clone(&self.segment));
                }
            }
        }
    }

    /// Whether no other process can hold it: it was not published, and there was no fork since.
    pub fn is_private(&self) -> bool {
        !self.published.load(SeqCst) && self.fork_epoch == fork::epoch()
    }
}

impl Drop for Region {
    /// Gives a slot's pages back early, so that one survivor does not keep a whole segment's.
    fn drop(&mut self) {
        #[cfg(target_os = "linux")]
        if self.pooled && self.range.len() >= rustix::param::page_size() && self.is_private() {
            use rustix::fs::{FallocateFlags, fallocate};
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(
                self.segment.fd(),
                punch,
                self.range.start as u64,
                self.range.len() as u64,
            );
        }
    }
}
