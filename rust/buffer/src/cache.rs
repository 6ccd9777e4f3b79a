//! Freed large buffers, kept because faulting pages in costs more than filling them.
//!
//! The system may take cached pages back whenever it needs memory. The cache is bounded twice: by
//! [`LIMIT`], and so that cached and live buffers together never exceed the most that were live.
//! A process whose address space is limited keeps nothing.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rustix::process::{Resource, getrlimit};

use crate::fork::PerProcess;
use crate::mapping::Mapping;
use crate::slab;

const LIMIT: usize = 2 << 30;

static CACHE: PerProcess<Cache> = PerProcess::new();
static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK_IN_USE: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
struct Cache {
    oldest_first: VecDeque<Mapping>,
    bytes: usize,
}

impl Cache {
    fn remove(&mut self, index: usize) -> Option<Mapping> {
        let mapping = self.oldest_first.remove(index)?;
        self.bytes -= mapping.len();
        Some(mapping)
    }
}

/// Returns every cached buffer to the system.
pub fn release_cached() {
    slab::unmap_idle();
    shrink_to(0);
    PEAK_IN_USE.store(IN_USE.load(Relaxed), Relaxed);
}

/// The size of the freed buffers that are kept for reuse.
pub fn cached_bytes() -> usize {
    CACHE.lock().bytes
}

pub(crate) fn count_in_use(len: usize) {
    PEAK_IN_USE.fetch_max(IN_USE.fetch_add(len, Relaxed) + len, Relaxed);
}

pub(crate) fn count_freed(len: usize) {
    IN_USE.fetch_sub(len, Relaxed);
}

/// Evicts enough that `len` more bytes set a new peak only if live buffers alone do.
pub(crate) fn make_room(len: usize) {
    slab::unmap_idle();
    shrink_to(
        PEAK_IN_USE
            .load(Relaxed)
            .saturating_sub(IN_USE.load(Relaxed))
            .saturating_sub(len),
    );
}

/// The smallest cached mapping whose length is in `lengths`; of equals, the latest freed.
pub(crate) fn take(lengths: RangeInclusive<usize>) -> Option<Mapping> {
    let mapping = {
        let mut cache = CACHE.lock();
        let candidates = cache
            .oldest_first
            .iter()
            .map(Mapping::len)
            .enumerate()
            .rev();
        let (index, _) = candidates
            .filter(|(_, len)| lengths.contains(len))
            .min_by_key(|(_, len)| *len)?;
        cache.remove(index)?
    };
    // Or they would count toward the peak.
    slab::unmap_idle();
    revive(&mapping).is_ok().then_some(mapping)
}

/// Whether mappings count against a limit. The system never takes them back to stay under one, so
/// what we kept would make other libraries' allocations fail.
pub(crate) fn is_address_space_limited() -> bool {
    [Resource::As, Resource::Data]
        .into_iter()
        .any(|resource| getrlimit(resource).current.is_some())
}

/// Takes a mapping that is no longer in use.
pub(crate) fn give(mapping: Mapping) {
    count_freed(mapping.len());
    if is_address_space_limited() {
        return release_cached();
    }
    if mapping.len() > LIMIT || retire(&mapping).is_err() {
        return;
    }
    let mut cache = CACHE.lock();
    cache.bytes += mapping.len();
    cache.oldest_first.push_back(mapping);
    drop(cache);
    shrink_to(LIMIT);
}

fn shrink_to(bytes: usize) {
    let mut cache = CACHE.lock();
    let evicted: Vec<_> = std::iter::from_fn(|| {
        if cache.bytes > bytes {
            cache.remove(0)
        } else {
            None
        }
    })
    .collect();
    // Unmapping is slow, so other threads do not wait for it.
    drop(cache);
    drop(evicted);
}

/// Lets the system reclaim the pages, and hides them from forked children, whose cache starts empty.
#[cfg(target_os = "linux")]
fn retire(mapping: &Mapping) -> std::io::Result<()> {
    use rustix::mm::Advice;
    // SAFETY: nothing refers to a mapping that is no longer in use.
    unsafe {
        mapping
            .advise(Advice::LinuxFree)
            .and_then(|()| mapping.advise(Advice::LinuxDontFork))
    }
}

#[cfg(target_os = "linux")]
fn revive(mapping: &Mapping) -> std::io::Result<()> {
    // SAFETY: this advice keeps the contents.
    unsafe { mapping.advise(rustix::mm::Advice::LinuxDoFork) }
}

/// Nothing is cached where the system could not take it back.
#[cfg(not(target_os = "linux"))]
fn retire(_: &Mapping) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
fn revive(_: &Mapping) -> std::io::Result<()> {
    Ok(())
}
