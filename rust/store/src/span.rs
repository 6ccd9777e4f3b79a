use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use crate::distant::Extent;
use crate::{ByteSource, Result, corrupt, over_limit};

/// A range of a source, with the name that errors give it.
#[derive(Clone)]
pub struct Span {
    source: Arc<dyn ByteSource>,
    name: Arc<str>,
    start: u64,
    size: u64,
}

impl Span {
    pub fn new(source: impl ByteSource + 'static, name: impl Into<Arc<str>>) -> Self {
        Self {
            size: source.size(),
            source: Arc::new(source),
            name: name.into(),
            start: 0,
        }
    }

    pub fn source(&self) -> &Arc<dyn ByteSource> {
        &self.source
    }

    pub fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// The offset in the source.
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    fn check(&self, offset: u64, size: u64) -> Result<()> {
        match offset.checked_add(size) {
            Some(end) if end <= self.size => Ok(()),
            _ => Err(corrupt!(
                "the file is truncated: {size} bytes are needed at offset {offset}, and it has {}",
                self.size
            )
            .in_file(&self.name)),
        }
    }

    pub fn slice(&self, offset: u64, size: u64) -> Result<Span> {
        self.check(offset, size)?;
        Ok(Span {
            start: self.start + offset,
            size,
            ..self.clone()
        })
    }

    pub fn skip(&self, offset: u64) -> Result<Span> {
        self.slice(offset, self.size.saturating_sub(offset))
    }

    pub fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.check(offset, dst.len() as u64)?;
        self.source
            .read_at(self.start + offset, dst)
            .map_err(|error| error.in_file(&self.name))
    }

    /// What a read of `range`, as far as it lies in the span, would download.
    pub fn extent(&self, range: Range<u64>) -> Option<Extent> {
        let (start, end) = (range.start, range.end.min(self.size));
        (start < end).then(|| self.source.extent(self.start + start..self.start + end))?
    }

    pub fn read_array<const N: usize>(&self, offset: u64) -> Result<[u8; N]> {
        let mut array = [0; N];
        self.read_at(offset, &mut array)?;
        Ok(array)
    }

    /// The first `limit` bytes, or all of them if there are fewer.
    pub fn read_prefix(&self, limit: u64) -> Result<Vec<u8>> {
        let len = limit.min(self.size) as usize;
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(len)
            .map_err(|_| over_limit!("{len} bytes of structure do not fit in memory"))?;
        bytes.resize(len, 0);
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        self.read_prefix(u64::MAX)
    }

    pub fn reader(&self) -> SpanReader {
        SpanReader {
            span: self.clone(),
            position: 0,
        }
    }

    /// Reads as much of `buf` as the span has from `offset` on.
    pub fn read_some_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = self.size.saturating_sub(offset).min(buf.len() as u64) as usize;
        if len > 0 {
            Span::read_at(self, offset, &mut buf[..len])?;
        }
        Ok(len)
    }
}

pub struct SpanReader {
    span: Span,
    position: u64,
}

impl Read for SpanReader {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        let len = self.span.read_some_at(buf, self.position)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl io::Seek for SpanReader {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        let position = match to {
            io::SeekFrom::Start(offset) => Some(offset),
            io::SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
            io::SeekFrom::End(delta) => self.span.size.checked_add_signed(delta),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
