//! Decides which tensor of the base each part of a new storage is compared with.

use std::cmp::Reverse;
use std::collections::HashMap;

use tensorkeep_kernels::DType;

use super::base::Base;
use super::index::{Reference, Segment};
use crate::Placed;
use crate::output::Piece;

/// What a tree's tensors are matched against.
pub struct Counterparts<'a> {
    pub base: &'a Base,
    /// For a tensor that is a box of the base's: where that box starts, by the hash of its name.
    pub origins: HashMap<u64, Vec<usize>>,
}

/// A tensor in a storage, with the hashes of its names.
pub type View<'a> = (&'a Placed, &'a [u64]);

impl Counterparts<'_> {
    /// Covers the storage. Each tensor gets segments of its own, unless it overlaps an earlier one.
    pub fn segments_of(&self, storage: &Piece, mut views: Vec<View>) -> Vec<Segment> {
        let own_dtype = match storage {
            Piece::Tensor(_, dtype) => *dtype,
            Piece::Bytes(_) => DType::UInt8,
        };
        views.retain(|(placed, _)| {
            let (layout, size) = (&placed.layout, placed.dtype.size());
            let is_dense = layout.is_gapless() && layout.extent().len() == layout.numel();
            is_dense && layout.numel() > 0 && size.is_multiple_of(own_dtype.size())
        });
        let mut matched: Vec<_> = (views.into_iter())
            .map(|(placed, names)| {
                let start = (placed.layout.offset() * placed.dtype.size()) as u64;
                (
                    start,
                    placed,
                    names.iter().find_map(|&name| self.refer(placed, name)),
                )
            })
            .collect();
        matched.sort_by_key(|(start, placed, found)| {
            (*start, Reverse(size_of(placed)), found.is_none())
        });
        let (mut segments, mut covered) = (Vec::new(), 0);
        let mut add = |dtype: DType, size, row_len, base| {
            let dtype = dtype.name().into();
            segments.extend((size > 0).then_some(Segment {
                dtype,
                size,
                row_len,
                base,
            }));
        };
        for (start, placed, found) in matched {
            if start >= covered {
                let (reference, shared) = found.unzip();
                let (size, shared) = (size_of(placed), shared.unwrap_or(0));
                let last = stored_order(placed).pop();
                let row_len = last.map_or(1, |dimension| placed.layout.shape()[dimension]);
                add(own_dtype, start - covered, 1, None);
                add(placed.dtype, shared, row_len, reference);
                add(placed.dtype, size - shared, row_len, None);
                covered = start + size;
            }
        }
        add(own_dtype, storage.size() - covered, 1, None);
        segments
    }

    /// The counterpart, and how many bytes it covers: a tensor may have grown or been reshaped.
    fn refer(&self, placed: &Placed, name: u64) -> Option<(Reference, u64)> {
        let (shape, is_row_major) = (placed.layout.shape(), placed.layout.is_row_major());
        let region = self.origins.get(&name).map(|origin| {
            let lens = shape.iter().copied();
            origin.iter().copied().zip(lens).collect()
        });
        let reference = Reference {
            name,
            region,
            order: (!is_row_major).then(|| stored_order(placed)),
        };
        let old = self.base.view(&reference)?;
        let size = old.size_as(old.dtype()) as u64;
        let is_usable = old.dtype() == placed.dtype && old.check_readable(old.dtype()).is_ok();
        is_usable.then(|| (reference, size.min(size_of(placed))))
    }
}

fn size_of(placed: &Placed) -> u64 {
    (placed.layout.numel() * placed.dtype.size()) as u64
}

/// The dimensions, from the one that takes the longest steps through the storage.
fn stored_order(placed: &Placed) -> Vec<usize> {
    let strides = placed.layout.strides();
    let mut order: Vec<_> = (0..strides.len()).collect();
    order.sort_by_key(|&dimension| Reverse(strides[dimension]));
    order
}
