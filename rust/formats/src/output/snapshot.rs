//! Frees a draft from the memory and files that it was made from.

use tensorkeep_buffer::{ALIGNMENT, Arena};
use tensorkeep_kernels::copy_all;

use super::{Draft, Piece};
use crate::error::invalid;
use crate::{Layout, Result, Storage, Tensor, Verify, bulk};

/// Copies the draft's tensors into `arena`, and makes the draft read them from there.
pub fn snapshot(draft: &mut dyn Draft, arena: &mut Arena) -> Result<()> {
    let pieces = draft.pieces_mut();
    let pieces = pieces.ok_or_else(|| invalid!("this kind of file cannot be written later"))?;
    let mut tensors: Vec<_> = pieces
        .into_iter()
        .filter_map(|piece| match piece {
            Piece::Tensor(tensor, dtype) => Some((&mut **tensor, *dtype)),
            Piece::Bytes(_) => None,
        })
        .collect();
    let slot = |size: usize| size.next_multiple_of(ALIGNMENT);
    let total = tensors.iter().fold(0_usize, |total, (tensor, dtype)| {
        total.saturating_add(slot(tensor.size_as(*dtype)))
    });

    let memory = arena.fill(total, |mut free| {
        let (mut verbatim, mut converted) = (Vec::new(), Vec::new());
        for (tensor, dtype) in &tensors {
            let (size, own) = (tensor.size_as(*dtype), tensor.dtype());
            let (taken, rest) = free.split_at_mut(slot(size));
            match tensor.as_bytes().filter(|_| own == *dtype) {
                Some(bytes) => verbatim.push((bytes, &mut taken[..size])),
                None => converted.push(((&**tensor, *dtype), &mut taken[..size])),
            }
            free = rest;
        }
        copy_all(verbatim)?;
        bulk::read_into(converted, Verify::Always)
    })?;

    let mut start = 0;
    for (tensor, dtype) in &mut tensors {
        let layout = Layout::row_major(tensor.layout().shape().into())?;
        let layout = layout.with_offset(start / dtype.size());
        start += slot(tensor.size_as(*dtype));
        **tensor = Tensor::new(*dtype, layout, Storage::Memory(memory.clone()))?;
    }
    Ok(())
}
