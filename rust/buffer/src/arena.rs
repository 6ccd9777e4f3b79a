//! Memory that is filled again and again, so that its pages are faulted in only once.

use std::sync::Arc;

use crate::anonymous::{HUGE_PAGE, map_anonymous};
use crate::mapping::Mapping;
use crate::{AllocError, Buffer};

/// On Linux a forked child sees zeros in its place. Were the pages shared with the child, the next
/// fill would have to fault and copy every one of them.
#[derive(Default)]
pub struct Arena(Option<Arc<Mapping>>);

impl Arena {
    /// Has `write` overwrite `len` bytes, and lends them out, read-only. The last fill's memory is
    /// used again if it is large enough and no buffer over it is left.
    pub fn fill<E: From<AllocError>>(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        let fits = |mapping: &mut Arc<Mapping>| {
            Arc::get_mut(mapping).is_some_and(|mapping| mapping.len() >= len)
        };
        self.0.take_if(|mapping| !fits(mapping));
        let mapping = match &self.0 {
            Some(mapping) => mapping,
            None => self.0.insert(Arc::new(map(len)?)),
        };
        // SAFETY: the mapping has `len` initialised bytes, and nothing else refers to it.
        write(unsafe { std::slice::from_raw_parts_mut(mapping.as_ptr(), len) })?;
        // SAFETY: the buffer keeps the mapping alive, and while it does no fill writes to it.
        Ok(unsafe { Buffer::from_foreign(mapping.as_ptr(), len, false, Arc::clone(mapping)) })
    }
}

/// Leaves room to grow, which takes no memory until it is touched.
fn map(len: usize) -> Result<Mapping, AllocError> {
    let mapping = len
        .checked_add(len / 16 + 1)
        .and_then(|padded| padded.checked_next_multiple_of(HUGE_PAGE))
        .and_then(map_anonymous)
        .ok_or(AllocError { size: len })?;
    #[cfg(target_os = "linux")]
    for advice in [
        rustix::mm::Advice::LinuxHugepage,
        rustix::mm::Advice::LinuxWipeOnFork,
    ] {
        // SAFETY: this process keeps the contents. A refusal costs only speed.
        let _ = unsafe { mapping.advise(advice) };
    }
    Ok(mapping)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(arena: &mut Arena, len: usize, byte: u8) -> Buffer {
        let write = |bytes: &mut [u8]| {
            bytes.fill(byte);
            Ok::<_, AllocError>(())
        };
        arena.fill(len, write).unwrap()
    }

    #[test]
    fn memory_is_reused_only_once_it_is_returned() {
        let mut arena = Arena::default();
        let (first, second) = (filled(&mut arena, 9, 1), filled(&mut arena, 9, 2));
        assert_eq!(first.as_slice(), [1; 9]);
        drop(second);
        let peek = |bytes: &mut [u8]| {
            assert_eq!(bytes, [2; 8]);
            Ok::<_, AllocError>(())
        };
        arena.fill(8, peek).unwrap();
        assert_eq!(filled(&mut arena, 3 << 20, 3).as_slice(), vec![3; 3 << 20]);
    }
}
