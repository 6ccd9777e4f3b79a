//! Memory that is filled again and again, so that its pages are faulted in only once.

use std::sync::{Arc, OnceLock};

use crate::anonymous::{HUGE_PAGE, map_anonymous};
use crate::mapping::Mapping;
use crate::{AllocError, Buffer};

/// On Linux a forked child sees zeros in its place. Were the pages shared with the child, the next
/// fill would have to fault and copy every one of them.
#[derive(Default)]
pub struct Arena(Option<Arc<Block>>);

struct Block {
    pin: OnceLock<Option<Box<dyn Send + Sync>>>,
    memory: Buffer,
}

impl Arena {
    /// Lends `len` writable bytes that nothing else refers to. The memory of the last loan is used
    /// again if it is large enough and no buffer over it is left.
    pub fn lend(&mut self, len: usize) -> Result<Buffer, AllocError> {
        let fits = |block: &mut Arc<Block>| {
            Arc::get_mut(block).is_some_and(|block| block.memory.len() >= len)
        };
        self.0.take_if(|block| !fits(block));
        let block = match &self.0 {
            Some(block) => block,
            None => {
                let mapping = map(len)?;
                // SAFETY: the mapping is writable, and the buffer owns it.
                let memory =
                    unsafe { Buffer::from_foreign(mapping.as_ptr(), mapping.len(), true, mapping) };
                let pin = OnceLock::new();
                self.0.insert(Arc::new(Block { pin, memory }))
            }
        };
        // SAFETY: the block has at least `len` writable bytes, and the buffer keeps it alive.
        Ok(unsafe { Buffer::from_foreign(block.memory.as_ptr(), len, true, Arc::clone(block)) })
    }

    /// Has `write` overwrite `len` bytes, and lends them out, read-only.
    pub fn fill<E: From<AllocError>>(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<Buffer, E> {
        let memory = self.lend(len)?;
        // SAFETY: nothing else refers to the bytes.
        write(unsafe { memory.as_mut_slice() }.unwrap_or_default())?;
        Ok(memory.into_read_only())
    }

    /// Whether the memory of the last loan is pinned. `pin` is tried once for each new block of
    /// memory, and what it gives lives as long as that block.
    pub fn pin_with<P: Send + Sync + 'static>(
        &mut self,
        pin: impl FnOnce(&Buffer) -> Option<P>,
    ) -> bool {
        self.0.as_ref().is_some_and(|block| {
            let boxed = || Some(Box::new(pin(&block.memory)?) as Box<dyn Send + Sync>);
            block.pin.get_or_init(boxed).is_some()
        })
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
