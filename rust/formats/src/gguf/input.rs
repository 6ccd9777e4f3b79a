//! Reads a header of unknown length from the front, in the file's byte order.

use tensorkeep_kernels::interrupt;

use crate::Result;
use crate::error::{corrupt, over_limit};
use crate::source::Span;

const MOST_HEADER: u64 = 100_000_000;
const FIRST_READ: usize = 16 << 10;
const LONGEST_READ: usize = 256 << 10;

pub struct Input<'a> {
    source: &'a Span,
    pub big_endian: bool,
    /// A part of the file, which starts at `start` and has been used up to `used`.
    window: Vec<u8>,
    start: u64,
    used: usize,
}

impl<'a> Input<'a> {
    pub fn new(source: &'a Span) -> Self {
        Self {
            source,
            big_endian: false,
            window: Vec::new(),
            start: 0,
            used: 0,
        }
    }

    pub fn position(&self) -> u64 {
        self.start + self.used as u64
    }

    /// Fails unless the header can go on for `size` more bytes.
    pub fn expect(&self, size: u64) -> Result<()> {
        let end = self.position().saturating_add(size);
        if end > self.source.size() {
            return Err(corrupt!(
                "the GGUF header is truncated or damaged: it reaches byte {end} of {}",
                self.source.size()
            ));
        }
        if end > MOST_HEADER {
            return Err(over_limit!(
                "the GGUF header is past the limit of {MOST_HEADER} bytes"
            ));
        }
        Ok(())
    }

    #[inline]
    fn take(&mut self, size: u64) -> Result<&[u8]> {
        if size > (self.window.len() - self.used) as u64 {
            self.move_window(size)?;
        }
        let first = self.used;
        self.used += size as usize;
        Ok(&self.window[first..self.used])
    }

    #[cold]
    fn move_window(&mut self, size: u64) -> Result<()> {
        self.expect(size)?;
        interrupt::check()?;
        let step = (2 * self.window.len()).clamp(FIRST_READ, LONGEST_READ);
        self.window.drain(..self.used);
        (self.start, self.used) = (self.position(), 0);
        let kept = self.window.len();
        let len = size.max(step as u64).min(self.source.size() - self.start);
        self.window.resize(kept.max(len as usize), 0);
        (self.source).read_at(self.start + kept as u64, &mut self.window[kept..])
    }

    /// The bytes of a number, least significant first.
    #[inline]
    pub fn number<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        if self.big_endian {
            bytes.reverse();
        }
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.number().map(u32::from_le_bytes)
    }

    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.number().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn string(&mut self) -> Result<&[u8]> {
        let size = self.u64()?;
        self.take(size)
    }

    /// A key or a tensor's name.
    pub fn name(&mut self) -> Result<String> {
        let bytes = self.string()?;
        let name = str::from_utf8(bytes).map_err(|_| {
            let start = bytes[..bytes.len().min(64)].escape_ascii();
            corrupt!("the name \"{start}\" in the GGUF header is not UTF-8")
        })?;
        Ok(name.into())
    }
}
