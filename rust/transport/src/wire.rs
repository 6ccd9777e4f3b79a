//! The words that messages are made of. Both ends are one build on one machine.

use std::io;

/// `id, len`, with the descriptor.
pub const NEW_SEGMENT: usize = 0;
/// `id`: no later reply lies in this segment.
pub const DROPPED_SEGMENT: usize = 1;
/// `count`, then for each part its `ArenaSpan` or `INLINE, len, bytes`.
pub const REPLY: usize = 2;
/// The `ArenaSpan` of a `REPLY` that is too long for the socket.
pub const SPILLED_REPLY: usize = 3;
pub const INLINE: usize = usize::MAX;

pub const WORD: usize = size_of::<usize>();

/// Where some bytes lie in an arena.
#[derive(Clone, Copy)]
pub struct ArenaSpan {
    pub segment: usize,
    pub offset: usize,
    pub len: usize,
}

impl ArenaSpan {
    pub fn words(self) -> [usize; 3] {
        [self.segment, self.offset, self.len]
    }
}

pub fn put(out: &mut Vec<u8>, words: &[usize]) {
    out.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
}

pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "a loader message is malformed")
}

pub struct Reader<'a>(pub &'a [u8]);

impl<'a> Reader<'a> {
    pub fn word(&mut self) -> io::Result<usize> {
        let (word, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(usize::from_ne_bytes(*word))
    }

    pub fn bytes(&mut self, len: usize) -> io::Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(malformed)
    }

    /// The rest of a place whose segment has been read.
    pub fn place_in(&mut self, segment: usize) -> io::Result<ArenaSpan> {
        Ok(ArenaSpan {
            segment,
            offset: self.word()?,
            len: self.word()?,
        })
    }
}
