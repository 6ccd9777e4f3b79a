//! Applies a delta to memory that holds its base, without reading the base's file.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use tensorkeep_store::distant::ReadAhead;
use tensorkeep_transform::delta::fingerprint;

use super::record::{Codes, Old, Placed};
use crate::error::invalid;
use crate::schedule::run;
use crate::{Result, Storage, Tensor};

/// A tensor of a delta, and memory that stands for its row-major bytes from `start` on.
pub struct Patch<'a, Memory> {
    pub tensor: &'a Tensor,
    pub start: u64,
    pub memory: Memory,
}

/// What a patch's memory holds. Of its blocks, the last of these decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Result,
    /// Or, after a patch that was cut short, the result in some blocks and the base in the others.
    Base,
    Neither,
    /// The tensor is not whole blocks of the delta, so nothing can be said.
    Unknown,
}

impl<'a, Memory: AsRef<[u8]>> Patch<'a, Memory> {
    /// The blocks that make up the memory exactly, if any do.
    fn blocks(&self) -> Option<(&'a Codes, &'a [Placed])> {
        let Storage::Record(record) = self.tensor.storage() else {
            return None;
        };
        let (delta, len) = (record.delta()?, self.memory.as_ref().len() as u64);
        let start = (self.tensor.layout().offset() * self.tensor.dtype().size()) as u64;
        let bytes = start + self.start..start + self.start + len;
        let blocks = delta.blocks_in(&bytes);
        let is_exact = len == 0 || (blocks.first()?.bytes.start..blocks.last()?.bytes.end) == bytes;
        let blocks = if len == 0 { &[] } else { blocks };
        (is_exact && self.tensor.is_verbatim()).then_some((&*delta.codes, blocks))
    }
}

/// A fingerprint of the values that a tensor of a delta has, from the index alone.
pub fn result_of(tensor: &Tensor) -> u64 {
    let Storage::Record(record) = tensor.storage() else {
        return 0;
    };
    let (extent, width) = (tensor.layout().extent(), tensor.dtype().size());
    let bytes = (extent.start * width) as u64..(extent.end * width) as u64;
    let blocks = record
        .delta()
        .map_or(&[][..], |delta| delta.blocks_in(&bytes));
    let each: Vec<_> = blocks.iter().map(|it| it.block.new.to_le_bytes()).collect();
    fingerprint(0, each.as_flattened())
}

fn held_in(codes: &Codes, placed: &Placed, bytes: &[u8]) -> Holds {
    match codes.fingerprint(bytes) {
        found if found == placed.block.new => Holds::Result,
        found if found == placed.block.old || matches!(placed.part.old, Old::Nothing) => {
            Holds::Base
        }
        _ => Holds::Neither,
    }
}

fn download<'a>(blocks: impl Iterator<Item = (&'a Codes, &'a Placed)>) -> Result<ReadAhead> {
    let unread = blocks.filter(|(codes, placed)| !codes.is_kept(placed));
    let extents = unread.filter_map(|(codes, placed)| codes.stream.extent(placed.stored.clone()));
    ReadAhead::new(extents.collect())
}

/// Says what each memory holds, and checks the codes that it needs. It writes nothing.
pub fn check_patch(patches: &[Patch<&[u8]>]) -> Result<Vec<Holds>> {
    const IN_ORDER: [Holds; 4] = [Holds::Result, Holds::Base, Holds::Neither, Holds::Unknown];
    let verdicts: Vec<_> = patches.iter().map(|_| AtomicU8::new(0)).collect();
    let mut jobs = Vec::new();
    for (patch, verdict) in patches.iter().zip(&verdicts) {
        let (mut rest, found) = (patch.memory, patch.blocks());
        if found.is_none() {
            verdict.store(Holds::Unknown as u8, Relaxed);
        }
        for (codes, placed) in found
            .iter()
            .flat_map(|&(codes, all)| all.iter().map(move |it| (codes, it)))
        {
            let bytes;
            (bytes, rest) = rest.split_at(placed.len());
            jobs.push((codes, placed, bytes, verdict));
        }
    }
    jobs.sort_by_key(|(_, placed, ..)| placed.number);
    let concurrent = jobs.iter().all(|(codes, ..)| codes.is_concurrent());
    let _ahead = download(jobs.iter().map(|&(codes, placed, ..)| (codes, placed)))?;
    run(
        jobs.into_iter(),
        concurrent,
        |(codes, placed, bytes, verdict)| {
            let held = held_in(codes, placed, bytes);
            verdict.fetch_max(held as u8, Relaxed);
            match held {
                Holds::Base => codes.check_and_keep(placed),
                _ => Ok(()),
            }
        },
    )?;
    let verdicts = verdicts.into_iter().map(AtomicU8::into_inner);
    Ok(verdicts.map(|worst| IN_ORDER[usize::from(worst)]).collect())
}

/// Changes the blocks that still hold the base. Each is either changed whole or left as it was.
pub fn apply_patch(patches: Vec<Patch<&mut [u8]>>) -> Result<()> {
    let mut jobs = Vec::new();
    for patch in patches {
        let found = patch.blocks();
        let (codes, blocks) = found.ok_or_else(|| invalid!("the tensor cannot be patched"))?;
        let mut rest = patch.memory;
        for placed in blocks {
            let bytes;
            (bytes, rest) = rest.split_at_mut(placed.len());
            jobs.extend((!placed.stored.is_empty()).then_some((codes, placed, bytes)));
        }
    }
    jobs.sort_by_key(|(_, placed, _)| placed.number);
    let concurrent = jobs.iter().all(|(codes, ..)| codes.is_concurrent());
    let _ahead = download(jobs.iter().map(|&(codes, placed, _)| (codes, placed)))?;
    run(jobs.into_iter(), concurrent, |(codes, placed, bytes)| {
        let applied = match held_in(codes, placed, bytes) {
            Holds::Result => Ok(()),
            Holds::Base => codes.apply(placed, &codes.of(placed)?, bytes),
            _ => Err(invalid!("the destination was written to during the patch")),
        };
        applied.map_err(|error| error.in_file(codes.stream.name()))
    })
}
