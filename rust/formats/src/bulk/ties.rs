//! Which tensors are names for the same stored elements.

use std::collections::HashMap;

use crate::{Storage, Tensor};

/// For each tensor, the position of the first one that has the same elements, in whatever shape
/// or order. Nothing is read.
pub fn first_of_ties<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<usize> {
    let mut firsts = HashMap::new();
    let first_of = |(position, tensor): (usize, &Tensor)| {
        let address = match tensor.storage() {
            _ if tensor.layout().numel() == 0 => return position,
            Storage::Absent => return position,
            Storage::Memory(memory) => memory.as_ptr().addr(),
            Storage::Record(_) | Storage::Joined(_) => 0,
        };
        let place = (tensor.storage().id(), address, tensor.layout().offset());
        let meaning = (tensor.dtype(), tensor.conj, tensor.neg);
        *(firsts.entry((place, meaning, runs_of(tensor)))).or_insert(position)
    };
    tensors.into_iter().enumerate().map(first_of).collect()
}

/// The strides and lengths from the innermost on, with dimensions joined where they can be.
fn runs_of(tensor: &Tensor) -> Vec<(usize, usize)> {
    let (strides, shape) = (tensor.layout().strides(), tensor.layout().shape());
    let dimensions = strides.iter().copied().zip(shape.iter().copied());
    let mut runs: Vec<_> = dimensions.filter(|&(_, len)| len > 1).collect();
    runs.sort_unstable();
    runs.dedup_by(|outer, inner| {
        let continues = inner.0.checked_mul(inner.1) == Some(outer.0);
        inner.1 *= if continues { outer.1 } else { 1 };
        continues
    });
    runs
}
