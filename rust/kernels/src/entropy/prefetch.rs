//! A decoder computes far more than it reads, which leaves time to fetch what is needed afterwards.

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

/// The bytes that 64 bfloat16 weights take in memory, and about those that they take in a stream.
const GROUP: usize = 128;
const CODED_GROUP: usize = 88;

/// A prefetch never faults, so the memory need not exist.
pub struct Prefetcher {
    next: *const u8,
    beyond: *const u8,
}

impl Prefetcher {
    /// Fetches `next` from its end, and the bytes beyond `code`, where a stream has its next chunk.
    pub fn new(next: &[u8], code: &[u8]) -> Self {
        Self {
            next: next.as_ptr_range().end,
            beyond: code.as_ptr_range().end,
        }
    }

    /// Fetches the share of one group of symbols.
    #[inline]
    #[target_feature(enable = "sse")]
    pub fn step(&mut self) {
        for _ in 0..2 {
            self.next = self.next.wrapping_sub(GROUP / 2);
            _mm_prefetch::<_MM_HINT_T1>(self.next.cast());
            _mm_prefetch::<_MM_HINT_T1>(self.beyond.cast());
            self.beyond = self.beyond.wrapping_add(CODED_GROUP / 2);
        }
    }
}
