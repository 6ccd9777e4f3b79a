//! A bounds-checked cursor over the bytes of a pickle.

use crate::error::{ErrorKind, Result};

#[derive(Clone)]
pub struct Input<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8], position: usize) -> Self {
        Self { bytes, position }
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.position
    }

    /// The bytes that are not read yet.
    fn rest(&self) -> &'a [u8] {
        &self.bytes[self.position..]
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let needed = self.position.saturating_add(len);
        let taken = self
            .bytes
            .get(self.position..needed)
            .ok_or(ErrorKind::Truncated { needed })?;
        self.position = needed;
        Ok(taken)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    /// A little-endian unsigned integer of `N` bytes.
    #[inline]
    pub fn uint<const N: usize>(&mut self) -> Result<usize> {
        let mut wide = [0; 8];
        wide[..N].copy_from_slice(self.take(N)?);
        Ok(usize::try_from(u64::from_le_bytes(wide)).unwrap_or(usize::MAX))
    }

    /// Bytes that follow their `N`-byte length.
    #[inline]
    pub fn counted<const N: usize>(&mut self) -> Result<&'a [u8]> {
        let len = self.uint::<N>()?;
        self.take(len)
    }

    pub fn line(&mut self) -> Result<&'a [u8]> {
        let rest = self.rest();
        let len = rest
            .iter()
            .position(|&byte| byte == b'\n')
            .unwrap_or(rest.len());
        Ok(&self.take(len + 1)?[..len])
    }

    pub fn text_line(&mut self) -> Result<&'a str> {
        str::from_utf8(self.line()?).map_err(|_| ErrorKind::Malformed("a line is not UTF-8"))
    }
}
