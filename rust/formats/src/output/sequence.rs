//! A file as a run of literal bytes and tensors, filled block by block on all threads.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crc32fast::Hasher;
use tensorkeep_buffer::BufferMut;
use tensorkeep_kernels::{DType, crc32};

use super::{Draft, Order, Sink};
use crate::schedule::{InOrder, run_lanes};
use crate::tensor::Pass;
use crate::tensor::block_crcs::SMALLEST_BLOCK;
use crate::tensor::wanted::read_ahead;
use crate::{Progress, Result, Tensor, Verify};

/// What is copied and then checksummed at a time, so that the second step finds it in the cache.
const STEP: u64 = SMALLEST_BLOCK;
/// Enough for any element, and what torch gives its records.
const ALIGNMENT: u64 = 64;

#[derive(Clone)]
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

    /// Its bytes in place, if they are in memory just as they are to be written.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Piece::Bytes(bytes) => Some(bytes),
            Piece::Tensor(tensor, dtype) => tensor.as_bytes().filter(|_| tensor.dtype() == *dtype),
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
    /// Where a table of the CRCs of its blocks goes, and the size of a block.
    block_table: Option<(u64, u64)>,
    /// Whether the next piece's CRC covers this one too.
    is_prefix: bool,
}

/// The CRC of a run of a piece, which ends `end` bytes into it and lies within one step.
struct Share<'a> {
    placed: &'a Placed,
    end: u64,
    crc: Hasher,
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
            block_table: None,
            is_prefix: false,
        });
        PieceId(self.pieces.len() - 1)
    }

    /// Appends two pieces that have one CRC, which must be asked for.
    pub(crate) fn push_with_prefix(&mut self, prefix: Vec<u8>, piece: Piece) -> PieceId {
        if !prefix.is_empty() {
            let prefix = self.push(Piece::Bytes(prefix));
            if piece.size() == 0 {
                return prefix;
            }
            self.pieces[prefix.0].is_prefix = true;
        }
        self.push(piece)
    }

    /// Appends the four bytes of an earlier piece's CRC-32, which is worked out during the write.
    pub fn put_crc_of(&mut self, piece: PieceId) {
        self.pieces[piece.0].crc_offsets.push(self.size);
        self.put(&[0; 4]);
    }

    /// Appends the CRC-32 of each block of an earlier piece that has a CRC of its own.
    /// `block_size` is a multiple of [`SMALLEST_BLOCK`].
    pub(crate) fn put_block_crcs_of(&mut self, piece: PieceId, block_size: u64) {
        let placed = &mut self.pieces[piece.0];
        placed.block_table = Some((self.size, block_size));
        let count = placed.piece.size().div_ceil(block_size);
        self.put(&vec![0; 4 * count as usize]);
    }

    /// Appends a whole file at the next aligned offset, which it returns.
    pub fn append(&mut self, file: Sequence) -> u64 {
        let start = self.size.next_multiple_of(ALIGNMENT);
        self.put(&[0; ALIGNMENT as usize][..(start - self.size) as usize]);
        for mut placed in file.pieces {
            let table = placed.block_table.as_mut().map(|(offset, _)| offset);
            let offsets = placed
                .crc_offsets
                .iter_mut()
                .chain(table)
                .chain([&mut placed.start]);
            offsets.for_each(|offset| *offset += start);
            self.pieces.push(placed);
        }
        (self.size, self.last_is_literal) = (start + file.size, false);
        start
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.pieces
            .iter()
            .filter_map(|placed| placed.piece.as_tensor())
    }

    /// Fills a block, and gives the CRCs of its shares of the pieces that need one.
    fn fill(&self, pass: &Pass, start: u64, block: &mut [u8]) -> Result<Vec<Share<'_>>> {
        let end = start + block.len() as u64;
        let first = self
            .pieces
            .partition_point(|placed| placed.start + placed.piece.size() <= start);
        let mut shares = Vec::new();
        for placed in self.pieces[first..]
            .iter()
            .take_while(|placed| placed.start < end)
        {
            let piece = &placed.piece;
            let (mut at, to) = (
                start.saturating_sub(placed.start),
                piece.size().min(end - placed.start),
            );
            let mut rest = &mut block[(placed.start + at - start) as usize..][..(to - at) as usize];
            let in_order = piece
                .as_tensor()
                .is_none_or(|tensor| tensor.layout().is_row_major());
            if !in_order {
                piece.read(pass, at as usize, rest)?;
            }
            while at < to {
                let next = to.min((at + 1).next_multiple_of(STEP));
                let part;
                (part, rest) = rest.split_at_mut((next - at) as usize);
                if in_order {
                    piece.read(pass, at as usize, part)?;
                }
                if placed.is_prefix || !placed.crc_offsets.is_empty() {
                    let crc = Hasher::new_with_initial_len(crc32(part), part.len() as u64);
                    shares.push(Share {
                        placed,
                        end: next,
                        crc,
                    });
                }
                at = next;
            }
        }
        Ok(shares)
    }
}

impl From<Piece> for Sequence {
    fn from(piece: Piece) -> Self {
        let mut sequence = Self::default();
        sequence.push(piece);
        sequence
    }
}

/// Joins the CRCs of shares, which arrive in order, and puts the results in their places.
#[derive(Default)]
struct Checksums {
    of_piece: Hasher,
    of_block: Hasher,
    pending: BinaryHeap<Reverse<(u64, u8)>>,
}

impl Checksums {
    fn complete(&mut self, shares: &[Share], start: u64, block: &mut [u8]) {
        for &Share {
            placed,
            end,
            ref crc,
        } in shares
        {
            let ends_piece = end == placed.piece.size() && !placed.is_prefix;
            self.of_piece.combine(crc);
            if let Some((table, block_size)) = placed.block_table {
                self.of_block.combine(crc);
                if ends_piece || end.is_multiple_of(block_size) {
                    let crc = std::mem::take(&mut self.of_block).finalize();
                    self.place(table + 4 * ((end - 1) / block_size), crc);
                }
            }
            if ends_piece {
                let crc = std::mem::take(&mut self.of_piece).finalize();
                placed
                    .crc_offsets
                    .iter()
                    .for_each(|&offset| self.place(offset, crc));
            }
        }
        let end = start + block.len() as u64;
        while let Some(&Reverse((offset, byte))) = self.pending.peek().filter(|next| next.0.0 < end)
        {
            block[(offset - start) as usize] = byte;
            self.pending.pop();
        }
    }

    fn place(&mut self, offset: u64, crc: u32) {
        self.pending
            .extend((offset..).zip(crc.to_le_bytes()).map(Reverse));
    }
}

impl Draft for Sequence {
    fn pieces_mut(&mut self) -> Option<Vec<&mut Piece>> {
        let pieces = self.pieces.iter_mut().map(|placed| &mut placed.piece);
        Some(pieces.collect())
    }

    fn work(&self) -> u64 {
        self.size
    }

    fn write(&self, sink: &dyn Sink, progress: &Progress) -> Result<()> {
        sink.reserve(self.size)?;
        let ahead = read_ahead(self.tensors())?;
        let block_size = self
            .tensors()
            .map(Tensor::block_size)
            .fold(sink.block_size(), usize::max);
        let concurrent = sink.order() != Order::SequentialOnCaller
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
                    let in_any_order = sink.order() == Order::Any;
                    ticket.take_turn(|checksums| {
                        checksums.complete(&shares, start, block);
                        if in_any_order {
                            Ok(())
                        } else {
                            sink.write_at(start, block)
                        }
                    })?;
                    if in_any_order {
                        sink.write_at(start, block)?;
                    }
                    progress.advance(block.len() as u64);
                    Ok(())
                })
            },
        )?;
        drop(ahead);
        pass.finish()
    }
}
