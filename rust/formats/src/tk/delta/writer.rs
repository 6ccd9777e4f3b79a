//! Compares and codes on all threads. Only the append to the output takes turns.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use tensorkeep_buffer::BufferMut;
use tensorkeep_kernels::{DType, Kernels, crc32};
use tensorkeep_pickle::Id;
use tensorkeep_transform::delta::{self, BLOCK_SIZE, fingerprint};
use tensorkeep_transform::{Encoder, Pipeline, Position, random_bytes};

use super::super::blocks::{Blocks, Drain};
use super::super::container::Container;
use super::super::{INDEX, MANIFEST, Manifest, context};
use super::base::Base;
use super::index::{Block, Index, Outline, Segment};
use super::segments::Counterparts;
use super::unmatched::Unmatched;
use super::{BLOCKS, VERSION, for_codes, names, position_of};
use crate::output::{Draft, Order, Piece, Sink};
use crate::schedule::{InOrder, run_lanes};
use crate::tensor::Pass;
use crate::tensor::wanted::read_ahead_side_by_side;
use crate::torch::Lowered;
use crate::{Contents, Metadata, Progress, Result, Tensor, Verify};

/// How many blocks are coded before their output goes to a sink that only the caller may use.
const ROUND_LEN: usize = 64;

pub struct DeltaOptions {
    pub base: Arc<Base>,
    /// How a reader gets from the delta's folder to the base.
    pub base_name: String,
    /// For tensors that are boxes of the base's, by their dotted names: where each box starts.
    pub origins: HashMap<String, Vec<usize>>,
}

pub struct DeltaDraft {
    pipeline: Pipeline,
    base_name: String,
    metadata: Metadata,
    pickle: Vec<u8>,
    storages: Vec<Piece>,
    /// The segments of each storage, with the base's view for those that have one.
    segments: Vec<Vec<(Segment, Option<Tensor>)>>,
}

/// The delta that holds the value `root`, with its real floating-point tensors cast to `cast`.
pub fn draft(
    contents: Contents,
    root: Id,
    cast: Option<DType>,
    pipeline: Pipeline,
    options: DeltaOptions,
) -> Result<DeltaDraft> {
    draft_unmatched(Unmatched::new(contents, root, cast)?, pipeline, options)
}

/// Matches each tensor with its counterpart in the base.
pub fn draft_unmatched(
    tree: Unmatched,
    pipeline: Pipeline,
    options: DeltaOptions,
) -> Result<DeltaDraft> {
    let base = &*options.base;
    let (metadata, names) = (tree.metadata, tree.names);
    let Lowered {
        pickle,
        storages,
        placements,
    } = tree.lowered;
    let mut views = vec![Vec::new(); storages.len()];
    for (row, placed) in &placements {
        views[placed.storage].push((placed, &names[*row][..]));
    }
    let origins = options.origins.into_iter();
    let origins = origins.map(|(name, origin)| (names::hash_of(&name), origin));
    let counterparts = Counterparts {
        base,
        origins: origins.collect(),
    };
    let with_old = |segment: Segment| {
        let old = segment.base.as_ref().and_then(|old| base.view(old));
        (segment, old)
    };
    let segments = storages.iter().zip(views).map(|(storage, views)| {
        let segments = counterparts.segments_of(storage, views);
        segments.into_iter().map(with_old).collect()
    });
    Ok(DeltaDraft {
        segments: segments.collect(),
        pipeline,
        base_name: options.base_name,
        metadata,
        pickle,
        storages,
    })
}

/// One block.
struct Task<'a> {
    storage: &'a Piece,
    /// Where the segment starts in the storage.
    start: u64,
    segment: &'a Segment,
    old: Option<&'a Tensor>,
    bytes: Range<u64>,
}

/// What the lanes of one write share.
struct Coding<'a> {
    pass: &'a Pass,
    encoder: &'a Encoder,
    seed: u64,
}

impl Task<'_> {
    fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }

    /// The block's entry in the index, and its frame.
    fn encode(
        &self,
        number: usize,
        coding: &Coding,
        scratch: &mut [u8],
    ) -> Result<(Block, Vec<u8>)> {
        let (for_old, for_new) = scratch[..2 * self.len()].split_at_mut(self.len());
        let offset = (self.start + self.bytes.start) as usize;
        let new = match self.storage.as_bytes() {
            Some(bytes) => &bytes[offset..][..self.len()],
            None => self
                .storage
                .read(coding.pass, offset, for_new)
                .map(|()| &*for_new)?,
        };
        if let Some(old) = self.old {
            let first = self.bytes.start as usize / old.dtype().size();
            old.read(coding.pass, first, old.dtype(), for_old)?;
        }
        let old = self.old.map(|_| &*for_old);
        let code = delta::encode(Kernels::best(), self.segment.elements()?, old, new)?;
        let (mut block, mut frame) = (Block::default(), Vec::new());
        block.new = fingerprint(coding.seed, new);
        if !code.is_empty() {
            frame = framed(coding.encoder, position_of(number), &code)?;
            block.stored_size = frame.len() as u32;
            block.old = old.map_or(0, |old| fingerprint(coding.seed, old));
        }
        Ok((block, frame))
    }
}

fn framed(encoder: &Encoder, position: Position, code: &[u8]) -> Result<Vec<u8>> {
    let mut frame = vec![0; encoder.max_run_len(code.len())];
    let (_, len) = encoder.encode(position, false, code, &mut frame)?;
    frame.truncate(len);
    Ok(frame)
}

impl DeltaDraft {
    fn tasks(&self) -> Vec<Task<'_>> {
        let mut tasks = Vec::new();
        for (storage, segments) in self.storages.iter().zip(&self.segments) {
            let mut start = 0;
            for (segment, old) in segments {
                tasks.extend(segment.blocks().map(|bytes| Task {
                    storage,
                    start,
                    segment,
                    old: old.as_ref(),
                    bytes,
                }));
                start += segment.size;
            }
        }
        tasks
    }

    /// The new tensors, and the old ones.
    fn sources(&self) -> [Vec<&Tensor>; 2] {
        let old = self.segments.iter().flatten().flat_map(|(_, old)| old);
        let new = self.storages.iter().filter_map(Piece::as_tensor);
        [new.collect(), old.collect()]
    }

    fn index(&self, seed: u64, blocks: Vec<Block>) -> Index {
        let bare =
            |segments: &Vec<(Segment, _)>| segments.iter().map(|(it, _)| it.clone()).collect();
        Index {
            outline: Outline {
                seed,
                metadata: self.metadata.clone(),
                storages: self.segments.iter().map(bare).collect(),
            },
            pickle: self.pickle.clone(),
            blocks,
        }
    }
}

impl Draft for DeltaDraft {
    fn pieces_mut(&mut self) -> Option<Vec<&mut Piece>> {
        Some(self.storages.iter_mut().collect())
    }

    fn work(&self) -> u64 {
        self.storages.iter().map(Piece::size).sum()
    }

    fn write(&self, sink: &dyn Sink, progress: &Progress) -> Result<()> {
        let manifest = Manifest::new(VERSION, &self.pipeline, Some(&self.base_name))?.to_bytes();
        let seed = self
            .pipeline
            .is_encrypted()
            .then(random_bytes)
            .transpose()?;
        let coding = &Coding {
            // The new file vouches for what it holds, so its sources are always checked.
            pass: &Pass::new(Verify::Always),
            encoder: &Encoder::new(
                &for_codes(&self.pipeline)?,
                &context(&manifest, BLOCKS),
                None,
            )?,
            seed: seed.map_or(0, u64::from_le_bytes),
        };
        let (tasks, sources) = (&self.tasks(), self.sources());
        let concurrent = self.pipeline.is_concurrent()
            && (sources.iter().flatten()).all(|tensor| tensor.storage().is_concurrent());
        sink.estimate(self.work() + self.work() / 64);
        let ahead = read_ahead_side_by_side(&sources)?;

        let drain = &Drain::new(sink);
        let mut zip = Container::new(Blocks::new(drain)?);
        zip.add_entry(MANIFEST, &manifest)?;
        zip.open_entry(BLOCKS)?;
        let opening = framed(coding.encoder, Position::default(), &[0])?;
        zip.append(&opening, crc32(&opening))?;
        let line = &InOrder::new((zip, Vec::with_capacity(tasks.len())));
        // A sink that only the caller may use gets the output between rounds of parallel work.
        let is_callers = sink.order() == Order::SequentialOnCaller;
        let round_len = if is_callers {
            ROUND_LEN
        } else {
            tasks.len().max(1)
        };
        let held_back = &Mutex::new(Vec::new());
        let held_back = || held_back.lock().unwrap_or_else(PoisonError::into_inner);
        for (first, round) in (0..).step_by(round_len).zip(tasks.chunks(round_len)) {
            run_lanes(round.len(), 6 * BLOCK_SIZE, concurrent, || {
                let mut scratch = BufferMut::for_overwrite(2 * BLOCK_SIZE)?;
                Ok(move |index: usize| {
                    let (number, task) = (first + index, &round[index]);
                    let ticket = line.ticket(number);
                    let (block, frame) = task.encode(number, coding, &mut scratch)?;
                    let crc = crc32(&frame);
                    ticket.take_turn(|(zip, blocks)| {
                        blocks.push(block);
                        zip.append(&frame, crc)?;
                        if is_callers {
                            held_back().extend(zip.blocks.take_full());
                        }
                        drain.write(zip.blocks.take_full())
                    })?;
                    progress.advance(task.len() as u64);
                    Ok(())
                })
            })?;
            let full = std::mem::take(&mut *held_back());
            drain.write(full)?;
        }
        drop(ahead);
        coding.pass.finish()?;

        line.ticket(tasks.len()).take_turn(|(zip, blocks)| {
            zip.close_entry(BLOCKS)?;
            let index = self.index(coding.seed, std::mem::take(blocks)).to_bytes()?;
            let stored = self.pipeline.encode(&index, &context(&manifest, INDEX))?;
            zip.add_entry(INDEX, stored.as_slice())?;
            zip.finish()
        })
    }
}
