//! Reads a strided view, and little else, from its storage.

use tensorkeep_kernels::{copy_strided, interrupt};

use super::{Layout, Pass, Storage};
use crate::Result;

/// Unwanted bytes up to this many are read through: that is cheaper than another call.
const GAP_READ_THROUGH: usize = 128;
const MOST_SCRATCH: usize = 1 << 20;

pub(super) struct Gather<'a> {
    pub storage: &'a Storage,
    pub pass: &'a Pass,
    pub width: usize,
    pub dst_strides: &'a [usize],
}

impl Gather<'_> {
    pub fn read(&self, mut layout: Layout, dst: &mut [u8]) -> Result<()> {
        if layout.numel() == 0 {
            return Ok(());
        }
        if let Storage::Memory(memory) = self.storage {
            self.scatter(
                &layout,
                &memory.as_slice()[layout.offset * self.width..],
                dst,
            );
            return Ok(());
        }
        self.read_parts(&mut layout, dst, &mut Vec::new())
    }

    fn scatter(&self, layout: &Layout, src: &[u8], dst: &mut [u8]) {
        copy_strided(
            &layout.shape,
            self.width,
            src,
            &layout.strides,
            dst,
            self.dst_strides,
        );
    }

    /// Halves the view along its widest stride until each part is worth one read.
    fn read_parts(&self, layout: &mut Layout, dst: &mut [u8], scratch: &mut Vec<u8>) -> Result<()> {
        let (start, len) = (
            (layout.offset * self.width) as u64,
            layout.extent().len() * self.width,
        );
        let varying = || (0..layout.shape.len()).filter(|&dimension| layout.shape[dimension] > 1);
        if layout.is_row_major()
            && varying().all(|index| layout.strides[index] == self.dst_strides[index])
        {
            return self.storage.read(self.pass, start, &mut dst[..len]);
        }
        let outermost = varying().max_by_key(|&dimension| layout.strides[dimension]);
        let worth_one_read =
            len <= MOST_SCRATCH && layout.widest_gap() * self.width <= GAP_READ_THROUGH;
        let Some(dimension) = outermost.filter(|_| !worth_one_read) else {
            scratch.resize(len, 0);
            self.storage.read(self.pass, start, scratch)?;
            self.scatter(layout, scratch, dst);
            return Ok(());
        };
        if len > MOST_SCRATCH {
            interrupt::check()?;
        }
        let (whole, offset) = (layout.shape[dimension], layout.offset);
        let half = whole / 2;
        layout.shape[dimension] = half;
        self.read_parts(layout, dst, scratch)?;
        layout.shape[dimension] = whole - half;
        layout.offset += half * layout.strides[dimension];
        self.read_parts(
            layout,
            &mut dst[half * self.dst_strides[dimension] * self.width..],
            scratch,
        )?;
        (layout.shape[dimension], layout.offset) = (whole, offset);
        Ok(())
    }
}
