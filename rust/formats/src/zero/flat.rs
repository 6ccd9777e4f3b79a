//! Flat partitions laid end to end, and the parameters that are cut out of them.

use std::ops::Range;
use std::sync::Arc;

use crate::error::corrupt;
use crate::tensor::{Chunk, Dimensions, Joined};
use crate::{Layout, Result, Storage, Tensor};

#[derive(Default)]
pub struct Flat {
    /// Each partition, with the position at which it ends.
    partitions: Vec<(Tensor, usize)>,
}

impl Flat {
    pub fn new<'a>(partitions: impl IntoIterator<Item = &'a Tensor>) -> Result<Self> {
        let mut flat = Self::default();
        for partition in partitions {
            let layout = partition.layout();
            if !layout.is_row_major() || partition.storage().size().is_none() {
                return Err(corrupt!("a partition is not a contiguous tensor with data"));
            }
            let end = flat.len().saturating_add(layout.numel());
            flat.partitions.push((partition.clone(), end));
        }
        Ok(flat)
    }

    pub fn len(&self) -> usize {
        self.partitions.last().map_or(0, |(_, end)| *end)
    }

    /// Appends views of the elements in `range`, as far as there are any.
    pub fn cut(&self, range: Range<usize>, pieces: &mut Vec<Tensor>) -> Result<()> {
        let first = (self.partitions).partition_point(|(_, end)| *end <= range.start);
        let mut at = range.start;
        for (partition, end) in &self.partitions[first..] {
            if at >= range.end {
                break;
            }
            let layout = partition.layout();
            let (skipped, len) = (layout.numel() - (end - at), range.end.min(*end) - at);
            let run = Layout::run(layout.offset() + skipped, len)?;
            pieces.push(partition.view(partition.dtype(), run)?);
            at += len;
        }
        Ok(())
    }

    /// The tensor whose row-major values are these pieces of this and other such vectors.
    pub fn parameter(&self, name: &str, shape: &Dimensions, pieces: Vec<Tensor>) -> Result<Tensor> {
        let layout = Layout::row_major(shape.clone())?;
        let Some((first, _)) = self.partitions.first() else {
            return Err(corrupt!("no partition holds the parameter {name:?}"));
        };
        let (dtype, mut start, mut chunks) = (first.dtype(), 0_usize, Vec::new());
        for piece in pieces {
            if piece.dtype() != dtype {
                return Err(corrupt!("the partitions of {name:?} have different dtypes"));
            }
            let end = start.saturating_add(piece.layout().numel());
            chunks.push(Chunk::of(
                std::iter::once(start..end).collect(),
                piece,
                Vec::new(),
            ));
            start = end;
        }
        let joined = Joined::new(name, dtype, Layout::run(0, layout.numel())?, chunks)?;
        Tensor::new(dtype, layout, Storage::Joined(Arc::new(joined)))
    }
}
