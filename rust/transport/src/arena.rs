//! Which slots of a worker's shared memory are in use.
//!
//! A segment is cut into slots of one size. Each new segment about doubles the slots of its size,
//! so a caller that keeps every batch costs few mappings.

use std::collections::BTreeMap;

use tensorkeep_buffer::Buffer;

use crate::wire::ArenaSpan;

const SMALLEST_SEGMENT: usize = 256 << 10;
/// The largest segment, unless a single slot is larger.
const MAX_SEGMENT: usize = 64 << 20;
/// A segment that stays unused for this many replies is given back to the system.
const IDLE_REPLIES: u64 = 64;

struct Slots {
    memory: Buffer,
    size: usize,
    free: Vec<usize>,
    busy: usize,
    last_used: u64,
}

#[derive(Default)]
pub struct Arena {
    segments: BTreeMap<usize, Slots>,
    next_id: usize,
    replies: u64,
}

impl Arena {
    /// Takes a free slot that holds `len` bytes without wasting more than half of itself.
    pub fn take(&mut self, len: usize) -> Option<(ArenaSpan, Buffer)> {
        let (&segment, slots) = self
            .segments
            .iter_mut()
            .filter(|(_, slots)| !slots.free.is_empty() && suits(slots.size, len))
            .min_by_key(|(_, slots)| slots.size)?;
        let offset = slots.free.pop()?;
        slots.busy += 1;
        slots.last_used = self.replies;
        Some((
            ArenaSpan {
                segment,
                offset,
                len,
            },
            slots.memory.slice(offset..offset + len)?,
        ))
    }

    /// The length of the segment to add when no slot is free for `len` bytes.
    pub fn growth_for(&self, len: usize) -> usize {
        let size = slot_size(len);
        let similar = self
            .segments
            .values()
            .filter(|slots| suits(slots.size, len));
        let busy: usize = similar.map(|slots| slots.busy).sum();
        size * busy
            .clamp(SMALLEST_SEGMENT / size, MAX_SEGMENT / size)
            .max(1)
    }

    /// Cuts `memory` into slots for `len` bytes, and returns the segment's id.
    pub fn add(&mut self, memory: Buffer, len: usize) -> usize {
        let size = slot_size(len);
        let free = (0..memory.len() / size)
            .rev()
            .map(|slot| slot * size)
            .collect();
        let slots = Slots {
            memory,
            size,
            free,
            busy: 0,
            last_used: self.replies,
        };
        self.next_id += 1;
        self.segments.insert(self.next_id, slots);
        self.next_id
    }

    pub fn remove(&mut self, segment: usize) {
        self.segments.remove(&segment);
    }

    /// A slot that is not `reusable` stays as it is until its segment is dropped.
    pub fn release(&mut self, segment: usize, offset: usize, reusable: bool) {
        if let Some(slots) = self.segments.get_mut(&segment) {
            slots.busy = slots.busy.saturating_sub(1);
            slots.free.extend(reusable.then_some(offset));
        }
    }

    /// Counts one reply, and returns the segments dropped for being idle or used up.
    pub fn tick(&mut self) -> Vec<usize> {
        self.replies += 1;
        let now = self.replies;
        let is_spare = |_: &usize, slots: &mut Slots| {
            slots.busy == 0 && (slots.free.is_empty() || now - slots.last_used > IDLE_REPLIES)
        };
        self.segments
            .extract_if(.., is_spare)
            .map(|(id, _)| id)
            .collect()
    }
}

fn suits(size: usize, len: usize) -> bool {
    size >= len && size / 2 <= slot_size(len)
}

/// Eight sizes to each doubling, so that batches of varying length share slots.
fn slot_size(len: usize) -> usize {
    let len = len.max(1);
    len.next_multiple_of(((1 << len.ilog2()) / 8).max(4096))
}
