//! Buffers laid end to end, so that they share huge pages that none of them would fill.
//!
//! Freeing part of a huge page splits it, which costs more than filling it did. So a page becomes
//! idle with its last part, and the cache gets the slab with its last part. Idle pages are unmapped
//! before any others are handed out, or a few long-lived parts would pile up whole slabs.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use crate::ALIGNMENT;
use crate::anonymous::{HUGE_PAGE, Pages};
use crate::cache;
use crate::fork::PerProcess;

/// From here on, rounding up to whole huge pages wastes next to nothing.
const FULL: usize = 64 << 20;
/// Smaller buffers are not worth the page that they would keep alive.
const LEAST_PART: usize = 64 << 10;

/// Pages that no part lies in any more, each listed once, by its slab and its index there.
static IDLE: PerProcess<Vec<(Weak<Slab>, usize)>> = PerProcess::new();

struct Slab {
    pages: Pages,
    /// How many parts lie in each huge page.
    users: Vec<AtomicUsize>,
    is_unmapped: Vec<AtomicBool>,
}

/// Bytes of a slab that no other part overlaps.
pub(crate) struct Part {
    slab: Arc<Slab>,
    bytes: Range<usize>,
}

fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / HUGE_PAGE..bytes.end.div_ceil(HUGE_PAGE)
}

fn bytes_of(page: usize) -> Range<usize> {
    page * HUGE_PAGE..(page + 1) * HUGE_PAGE
}

/// Returns the idle pages of all slabs to the system.
pub(crate) fn unmap_idle() {
    let idle = std::mem::take(&mut *IDLE.lock());
    for (slab, page) in idle {
        if let Some(slab) = slab.upgrade() {
            // SAFETY: no part lies in an idle page.
            unsafe { slab.unmap(page) };
        }
    }
}

/// A part for each length that gains by one, if there is the memory.
pub(crate) fn pack(lens: &[usize]) -> Vec<Option<Part>> {
    let mut parts: Vec<_> = lens.iter().map(|_| None).collect();
    let suits = |len| cfg!(target_os = "linux") && (LEAST_PART..FULL).contains(&len);
    let mut waiting = parts.iter_mut().zip(lens).filter(|&(_, &len)| suits(len));
    loop {
        let (mut members, mut size) = (Vec::new(), 0);
        while size < FULL
            && let Some((part, len)) = waiting.next()
        {
            members.push((part, size..size + len));
            size += len.next_multiple_of(ALIGNMENT);
        }
        let is_worthwhile = members.len() > 1 && size >= HUGE_PAGE;
        let Some(pages) = is_worthwhile.then(|| Pages::recycled(size)).flatten() else {
            return parts;
        };
        let mut users = vec![0; pages.len().div_ceil(HUGE_PAGE)];
        for page in members.iter().flat_map(|(_, bytes)| pages_of(bytes)) {
            users[page] += 1;
        }
        let slab = Arc::new(Slab {
            pages,
            is_unmapped: users.iter().map(|_| AtomicBool::new(false)).collect(),
            users: users.into_iter().map(AtomicUsize::new).collect(),
        });
        for (part, bytes) in members {
            let slab = slab.clone();
            *part = Some(Part { slab, bytes });
        }
    }
}

impl Slab {
    /// # Safety
    /// No part lies in the page.
    unsafe fn unmap(&self, page: usize) {
        if !self.is_unmapped[page].swap(true, Ordering::AcqRel) {
            // SAFETY: the flag lets this happen once, and makes `drop` abandon the pages.
            unsafe { self.pages.unmap(bytes_of(page)) };
        }
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        IDLE.lock().retain(|(slab, _)| slab.strong_count() > 0);
        if self.is_unmapped.iter_mut().any(|flag| *flag.get_mut()) {
            for page in 0..self.users.len() {
                // SAFETY: every part keeps its slab alive, so none is left.
                unsafe { self.unmap(page) };
            }
            self.pages.abandon();
        }
    }
}

impl Part {
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.slab.pages.as_ptr().wrapping_add(self.bytes.start)
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        let Slab { pages, users, .. } = &*self.slab;
        let mut any_idle = false;
        for page in pages_of(&self.bytes) {
            if users[page].fetch_sub(1, Ordering::AcqRel) == 1 {
                // SAFETY: the last part in this page is gone, and a slab gets no new parts.
                unsafe { pages.discard(bytes_of(page)) };
                IDLE.lock().push((Arc::downgrade(&self.slab), page));
                any_idle = true;
            }
        }
        if any_idle && cache::is_address_space_limited() {
            cache::release_cached();
        }
    }
}
