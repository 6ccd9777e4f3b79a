//! Keeps what checkpoints decoded last, within a limit for each and a limit for all together.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensorkeep_buffer::fork::PerProcess;

#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub count: usize,
    pub bytes: usize,
}

impl Limit {
    /// Uses up the room for one value, if there is any.
    fn take(&mut self, bytes: usize) -> bool {
        let fits = self.count > 0 && bytes <= self.bytes;
        if fits {
            (self.count, self.bytes) = (self.count - 1, self.bytes - bytes);
        }
        fits
    }
}

struct Kept<T> {
    owner: usize,
    bytes: usize,
    value: T,
}

/// The values of all checkpoints, newest first.
pub(super) struct Shelf<T> {
    kept: PerProcess<VecDeque<Kept<T>>>,
    for_each: Limit,
    for_all: Limit,
}

impl<T> Shelf<T> {
    pub const fn new(for_each: Limit, for_all: Limit) -> Self {
        Self {
            kept: PerProcess::inheriting(),
            for_each,
            for_all,
        }
    }
}

/// One checkpoint's share of a shelf. Its values go when it does.
pub(super) struct Recent<T: 'static> {
    shelf: &'static Shelf<T>,
    is_used: AtomicBool,
}

impl<T> Recent<T> {
    /// It must stay where it is, since its address tells it from the others.
    pub fn on(shelf: &'static Shelf<T>) -> Arc<Self> {
        let is_used = AtomicBool::new(false);
        Arc::new(Self { shelf, is_used })
    }

    fn owner(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    pub fn find<U>(&self, pick: impl Fn(&T) -> Option<U>) -> Option<U> {
        let kept = self.shelf.kept.lock();
        kept.iter().find_map(|kept| pick(&kept.value))
    }

    /// `bytes` is the memory that the value holds.
    pub fn keep(&self, value: T, bytes: usize) {
        self.is_used.store(true, Relaxed);
        let (owner, mut kept) = (self.owner(), self.shelf.kept.lock());
        kept.push_front(Kept {
            owner,
            bytes,
            value,
        });
        let (mut own, mut all) = (self.shelf.for_each, self.shelf.for_all);
        kept.retain(|kept| (kept.owner != owner || own.take(kept.bytes)) && all.take(kept.bytes));
    }
}

impl<T> Drop for Recent<T> {
    fn drop(&mut self) {
        if *self.is_used.get_mut() {
            let owner = self.owner();
            self.shelf.kept.lock().retain(|kept| kept.owner != owner);
        }
    }
}
