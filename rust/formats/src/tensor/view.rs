use std::ops::Range;

use tensorkeep_kernels::{DType, byteswap, cast, conjugate, negate};

use super::gather::Gather;
use super::layout::{boxes, row_major_strides};
use super::overflow::watched_cast;
use super::{Layout, Pass, Storage};
use crate::Result;
use crate::error::{corrupt, invalid, over_limit};

/// A block this small is still in the cache when its checksum and its cast get to it.
const CACHED_BLOCK: usize = 512 << 10;
/// Every block of a transposed view reads a little of each row, so it wants few, large blocks.
const SCATTERED_BLOCK: usize = 16 << 20;
const MOST_EXPANSION: usize = 1 << 30;

/// A view that lies inside its storage.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    layout: Layout,
    storage: Storage,
    /// The values are the conjugates of those stored.
    pub conj: bool,
    /// The values are the negatives of those stored.
    pub neg: bool,
    pub big_endian: bool,
}

impl Tensor {
    pub fn new(dtype: DType, layout: Layout, storage: Storage) -> Result<Self> {
        let end = (layout.extent().end * dtype.size()) as u64;
        match storage.size() {
            Some(size) if end > size => Err(corrupt!(
                "a view of shape {:?} lies outside its storage: it ends at byte {end} of {size}",
                layout.shape()
            )),
            _ => Ok(Self {
                dtype,
                layout,
                storage,
                conj: false,
                neg: false,
                big_endian: false,
            }),
        }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The size of the values as `dtype`.
    pub fn size_as(&self, dtype: DType) -> usize {
        self.layout.numel() * dtype.size()
    }

    /// Another view of the same storage.
    pub fn view(&self, dtype: DType, layout: Layout) -> Result<Self> {
        let Self {
            conj,
            neg,
            big_endian,
            ..
        } = *self;
        Ok(Self {
            conj,
            neg,
            big_endian,
            ..Self::new(dtype, layout, self.storage.clone())?
        })
    }

    /// Whether the values are one run of the storage, byte for byte.
    pub fn is_verbatim(&self) -> bool {
        self.layout.is_row_major() && !self.conj && !self.neg && !self.big_endian
    }

    /// The values in place, if they are in memory just as [`read`](Self::read) would give them.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        let (extent, width) = (self.layout.extent(), self.dtype.size());
        match &self.storage {
            Storage::Memory(memory) if self.is_verbatim() => memory
                .as_slice()
                .get(extent.start * width..extent.end * width),
            _ => None,
        }
    }

    /// Whether it is large, and stored in another order than it is read in.
    pub(super) fn is_scattered(&self) -> bool {
        let in_order =
            self.layout.is_row_major() || self.layout.strides().is_sorted_by(|a, b| a >= b);
        !in_order && self.size_as(self.dtype) > CACHED_BLOCK
    }

    /// How many bytes are best read at a time.
    pub fn block_size(&self) -> usize {
        if self.is_scattered() {
            SCATTERED_BLOCK
        } else {
            CACHED_BLOCK
        }
    }

    /// Fails if the values cannot be read as `dtype`, or if zero strides make a few bytes of a
    /// file into absurdly many.
    pub fn check_readable(&self, dtype: DType) -> Result<()> {
        if dtype != self.dtype {
            cast(self.dtype, &[], dtype, &mut [])?;
        }
        let (size, stored) = (
            self.size_as(self.dtype),
            self.layout.extent().len() * self.dtype.size(),
        );
        match self.storage {
            Storage::Absent => Err(invalid!("a meta tensor has no data")),
            Storage::Record(_) if size > stored + MOST_EXPANSION => Err(over_limit!(
                "a view of shape {:?} expands {stored} stored bytes into {size}; the limit is 1 GiB more",
                self.layout.shape()
            )),
            _ => Ok(()),
        }
    }

    /// Fills `dst` with row-major, little-endian values as `dtype`, from position `first` on.
    pub fn read(&self, pass: &Pass, first: usize, dtype: DType, dst: &mut [u8]) -> Result<()> {
        let (width, count) = (self.dtype.size(), dst.len() / dtype.size());
        if !dst.len().is_multiple_of(dtype.size())
            || first.saturating_add(count) > self.layout.numel()
        {
            return Err(invalid!(
                "the destination does not fit a tensor of shape {:?}",
                self.layout.shape()
            ));
        }
        if dtype == self.dtype {
            return self.read_uncast(pass, first, dst);
        }
        if let Some(bytes) = self.as_bytes() {
            return watched_cast(
                self.dtype,
                &bytes[first * width..][..count * width],
                dtype,
                dst,
            );
        }
        let step = self.block_size() / width;
        let mut scratch = vec![0; count.min(step) * width];
        for (index, block) in dst.chunks_mut(step * dtype.size()).enumerate() {
            let uncast = &mut scratch[..block.len() / dtype.size() * width];
            self.read_uncast(pass, first + index * step, uncast)?;
            watched_cast(self.dtype, uncast, dtype, block)?;
        }
        Ok(())
    }

    fn read_uncast(&self, pass: &Pass, first: usize, dst: &mut [u8]) -> Result<()> {
        let (shape, width) = (self.layout.shape(), self.dtype.size());
        if dst.is_empty() {
            return Ok(());
        }
        if self.layout.is_row_major() {
            self.storage
                .read(pass, ((self.layout.offset() + first) * width) as u64, dst)?;
            self.decode(dst);
            return Ok(());
        }
        let dst_strides = row_major_strides(shape);
        for (position, region) in boxes(shape, first..first + dst.len() / width) {
            self.gather(
                pass,
                &region,
                &mut dst[(position - first) * width..],
                &dst_strides,
            )?;
        }
        self.decode(dst);
        Ok(())
    }

    /// Copies the stored bytes of a box of indices to a strided destination.
    pub(super) fn gather(
        &self,
        pass: &Pass,
        region: &[Range<usize>],
        dst: &mut [u8],
        dst_strides: &[usize],
    ) -> Result<()> {
        Gather {
            storage: &self.storage,
            pass,
            width: self.dtype.size(),
            dst_strides,
        }
        .read(self.layout.select(region), dst)
    }

    /// Turns stored bytes into values.
    pub(super) fn decode(&self, bytes: &mut [u8]) {
        if self.big_endian {
            byteswap(bytes, self.dtype.swap_width());
        }
        if self.conj {
            conjugate(self.dtype, bytes);
        }
        if self.neg {
            negate(self.dtype, bytes);
        }
    }
}
