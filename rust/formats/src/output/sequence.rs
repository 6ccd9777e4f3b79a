//! A file as a run of literal bytes and tensors, filled block by block on all threads.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crc32fast::Hasher;
use tensorkeep_buffer::BufferMut;
use tensorkeep_kernels::DType;

use super::{Draft, Sink};
use crate::schedule::{InOrder, run_lanes};
use crate::tensor::Pass;
use crate::{Progress, Result, Tensor, Verify};

/// What is copied and then checksummed at a time, so that the second step finds it in the cache.
const STEP: usize = 256 << 10;

pub enum Piece {
    Bytes(Vec<u8>),
    /// The row-major values of a tensor, as a dtype.
    Tensor(Box<Tensor>, DType),
}

impl Piece {
    pub fn tensor(tensor: Tensor, dtype: DType) -> Result<Self> {
        tensor.check_readable(dtype)?;
        Ok(Piece::Tensor(Box::new(tensor), dtype))
    }

    pub fn size(&self) -> u64 {
        match self {
            Piece::Bytes(bytes) => bytes.len() as u64,
            Piece::Tensor(tensor, dtype) => tensor.size_as(*dtype) as u64,
        }
    }

    pub fn as_tensor(&self) -> Option<&Tensor> {
        match self {
            Piece::Bytes(_) => None,
            Piece::Tensor(tensor, _) => Some(tensor),
        }
    }

    /// Fills `dst` from byte `offset` on. Both must keep to whole elements.
    pub fn read(&self, pass: &Pass, offset: usize, dst: &mut [u8]) -> Result<()> {
        match self {
            Piece::Bytes(bytes) => crate::source::copy_out(bytes, offset as u64, dst),
            Piece::Tensor(tensor, dtype) => tensor.read(pass, offset / dtype.size(), *dtype, dst),
        }
    }
}

#[derive(Clone, Copy)]
pub struct PieceId(usize);

struct Placed {
    start: u64,
    piece: Piece,
    /// Where in the file the piece's CRC-32 goes: always after the piece.
    crc_offsets: Vec<u64>,
}

/// Tensors must be placed at multiples of their element size.
#[derive(Default)]
pub struct Sequence {
    pieces: Vec<Placed>,
    size: u64,
    last_is_literal: bool,
}

impl Sequence {
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Appends bytes of the file's own structure.
    pub fn put(&mut self, bytes: &[u8]) {
        match self.pieces.last_mut() {
            Some(Placed {
                piece: Piece::Bytes(last),
                ..
            }) if self.last_is_literal => {
                last.extend_from_slice(bytes);
                self.size += bytes.len() as u64;
            }
            _ => _ = self.push(Piece::Bytes(bytes.into())),
        }
        self.last_is_literal = true;
    }

    pub fn push(&mut self, piece: Piece) -> PieceId {
        let start = self.size;
        (self.size, self.last_is_literal) = (start + piece.size(), false);
        self.pieces.push(Placed {
            start,
            piece,
            crc_offsets: Vec::new(),
        });
        PieceId(self.pieces.len() - 1)
    }

    /// Appends the four bytes of an earlier piece's CRC-32, which is worked out during the write.
    pub fn put_crc_of(&mut self, piece: PieceId) {
        self.pieces[piece.0].crc_offsets.push(self.size);
        self.put(&[0; 4]);
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.pieces
            .iter()
            .filter_map(|placed| placed.piece.as_tensor())
    }

    /// Fills a block, and gives the CRC of its share of each piece that needs one.
    fn fill(&self, pass: &Pass, start: u64, block: &mut [u8]) -> Result<Vec<(&Placed, Hasher)>> {
        let end = start + block.len() as u64;
        let first = self
            .pieces
            .partition_point(|placed| placed.start + placed.piece.size() <= start);
        let mut shares = Vec::new();
        for placed in self.pieces[first..]
            .iter()
            .take_while(|placed| placed.start < end)
        {
            let (from, to) = (
                placed.start.max(start),
                (placed.start + placed.piece.size()).min(end),
            );
            let share = &mut block[(from - start) as usize..(to - start) as usize];
            let in_order = placed
                .piece
                .as_tensor()
                .is_none_or(|tensor| tensor.layout().is_row_major());
            let (step, mut hasher) = (
                if in_order { STEP } else { share.len().max(1) },
                Hasher::new(),
            );
            for (index, part) in share.chunks_mut(step).enumerate() {
                placed
                    .piece
                    .read(pass, (from - placed.start) as usize + index * step, part)?;
                if !placed.crc_offsets.is_empty() {
                    hasher.update(part);
                }
            }
            if !placed.crc_offsets.is_empty() {
                shares.push((placed, hasher));
            }
        }
        Ok(shares)
    }
}

/// Joins the CRCs of blocks, which arrive in order, and puts the results in their places.
#[derive(Default)]
struct Checksums {
    current: Hasher,
    pending: BinaryHeap<Reverse<(u64, u8)>>,
}

impl Checksums {
    fn complete(&mut self, shares: &[(&Placed, Hasher)], start: u64, block: &mut [u8]) {
        let end = start + block.len() as u64;
        for (placed, share) in shares {
            self.current.combine(share);
            if placed.start + placed.piece.size() <= end {
                let crc = std::mem::take(&mut self.current).finalize().to_le_bytes();
                self.pending.extend(
                    placed
                        .crc_offsets
                        .iter()
                        .flat_map(|&offset| (offset..).zip(crc))
                        .map(Reverse),
                );
            }
        }
        while let Some(&Reverse((offset, byte))) = self.pending.peek().filter(|next| next.0.0 < end)
        {
            block[(offset - start) as usize] = byte;
            self.pending.pop();
        }
    }
}

impl Draft for Sequence {
    fn work(&self) -> u64 {
        self.size
    }

    fn write(&self, sink: &dyn Sink, progress: &Progress) -> Result<()> {
        sink.reserve(self.size)?;
        let block_size = self
            .tensors()
            .map(Tensor::block_size)
            .fold(sink.block_size(), usize::max);
        let concurrent = sink.is_positional()
            && self
                .tensors()
                .all(|tensor| tensor.storage().is_concurrent());
        // The new file vouches for what it holds, so its sources are always checked.
        let (pass, checksums) = (
            &Pass::new(Verify::Always),
            &InOrder::new(Checksums::default()),
        );
        run_lanes(
            self.size.div_ceil(block_size as u64) as usize,
            block_size,
            concurrent,
            || {
                let mut scratch =
                    BufferMut::for_overwrite(self.size.min(block_size as u64) as usize)?;
                Ok(move |index: usize| {
                    let (ticket, start) = (checksums.ticket(index), (index * block_size) as u64);
                    let block = &mut scratch[..(self.size - start).min(block_size as u64) as usize];
                    let shares = self.fill(pass, start, block)?;
                    ticket.take_turn(|checksums| {
                        checksums.complete(&shares, start, block);
                        Ok(())
                    })?;
                    sink.write_at(start, block)?;
                    progress.advance(block.len() as u64);
                    Ok(())
                })
            },
        )?;
        pass.finish()
    }
}
