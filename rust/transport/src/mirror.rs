//! A value that two processes keep equal by sending what changed.

use std::io;

use crate::byte_diff;
use crate::wire::{self, Reader, malformed};

/// A list of byte strings. Each is compared with its own previous version.
#[derive(Default)]
pub struct Mirror {
    pieces: Vec<Vec<u8>>,
}

impl Mirror {
    /// Stores `pieces`, where `None` is known to be unchanged, and returns the delta for the
    /// other side. The first delta is complete in itself, so any mirror can apply it.
    pub fn update(&mut self, pieces: &[Option<&[u8]>]) -> io::Result<Vec<u8>> {
        let mut out = Vec::new();
        wire::put(&mut out, &[pieces.len()]);
        for (index, piece) in pieces.iter().enumerate() {
            let old = self.pieces.get(index).map(Vec::as_slice);
            if let Some(new) = *piece
                && old != Some(new)
            {
                wire::put(&mut out, &[index]);
                byte_diff::encode(old.unwrap_or_default(), new, &mut out);
            }
        }
        self.apply(&out)?;
        Ok(out)
    }

    pub fn apply(&mut self, delta: &[u8]) -> io::Result<()> {
        let mut reader = Reader(delta);
        let count = reader.word()?;
        // Every new piece takes room in the delta.
        if count > self.pieces.len() + delta.len() {
            return Err(malformed());
        }
        self.pieces.resize(count, Vec::new());
        while !reader.0.is_empty() {
            let piece = self.pieces.get_mut(reader.word()?).ok_or_else(malformed)?;
            byte_diff::apply(piece, &mut reader)?;
        }
        Ok(())
    }

    pub fn pieces(&self) -> &[Vec<u8>] {
        &self.pieces
    }
}
