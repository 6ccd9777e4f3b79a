//! Gathers output of unknown size into the aligned blocks that a [`Sink`] likes.

use std::mem;
use std::sync::{Mutex, MutexGuard, PoisonError};

use tensorkeep_buffer::BufferMut;

use crate::Result;
use crate::output::Sink;

/// A block, after its offset in the file.
pub type Full = (u64, BufferMut);

/// Writes full blocks, on any thread, and keeps their memory for the next ones.
pub struct Drain<'a> {
    sink: &'a dyn Sink,
    spare: Mutex<Vec<BufferMut>>,
}

impl<'a> Drain<'a> {
    pub fn new(sink: &'a dyn Sink) -> Self {
        Self {
            sink,
            spare: Mutex::default(),
        }
    }

    fn spare(&self) -> MutexGuard<'_, Vec<BufferMut>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn empty_block(&self) -> Result<BufferMut> {
        let spare = self.spare().pop();
        Ok(spare.map_or_else(|| BufferMut::for_overwrite(self.sink.block_size()), Ok)?)
    }

    pub fn write(&self, blocks: Vec<Full>) -> Result<()> {
        for (offset, block) in blocks {
            self.sink.write_at(offset, &block)?;
            self.spare().push(block);
        }
        Ok(())
    }
}

pub struct Blocks<'a> {
    drain: &'a Drain<'a>,
    current: BufferMut,
    start: u64,
    used: usize,
    full: Vec<Full>,
}

impl<'a> Blocks<'a> {
    pub fn new(drain: &'a Drain<'a>) -> Result<Self> {
        Ok(Self {
            drain,
            current: drain.empty_block()?,
            start: 0,
            used: 0,
            full: Vec::new(),
        })
    }

    pub fn size(&self) -> u64 {
        self.start + self.used as u64
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.current.len() - self.used));
            self.current[self.used..][..part.len()].copy_from_slice(part);
            (self.used, bytes) = (self.used + part.len(), rest);
            if self.used == self.current.len() {
                let block = mem::replace(&mut self.current, self.drain.empty_block()?);
                self.full.push((self.start, block));
                (self.start, self.used) = (self.size(), 0);
            }
        }
        Ok(())
    }

    /// The blocks that are ready for the drain, which need not hold up the next append.
    pub fn take_full(&mut self) -> Vec<Full> {
        mem::take(&mut self.full)
    }

    pub fn finish(&mut self) -> Result<()> {
        self.drain.write(self.take_full())?;
        self.drain
            .sink
            .write_at(self.start, &self.current[..self.used])
    }
}
