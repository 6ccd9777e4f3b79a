//! Items whose bytes are worked out as they are written: a whole file, or a tensor's row-major values.

use std::sync::{Mutex, PoisonError};

use tensorkeep_kernels::DType;

use super::draft_item;
use crate::error::invalid;
use crate::output::{Draft, Order, Piece, Sequence, Sink};
use crate::source::{ByteSource, Span};
use crate::tensor::{Pass, Record};
use crate::{Contents, Layout, Progress, Result, Storage, Tensor, Verify};

/// The item whose tensor has the bytes of `file`. The file's tensors are read here, for their
/// checksums, and again when the item is written.
pub fn draft_embedded(file: &mut dyn Draft) -> Result<Sequence> {
    let pieces = file.pieces_mut();
    let pieces = pieces.ok_or_else(|| invalid!("this kind of file cannot be made an item"))?;
    let mut layout = Pieces::default();
    for piece in pieces {
        let copy = match piece {
            Piece::Bytes(bytes) => Piece::Bytes(vec![0; bytes.len()]),
            Piece::Tensor(tensor, dtype) => Piece::Tensor(tensor.clone(), *dtype),
        };
        layout.placed.push((layout.size, copy));
        layout.size += piece.size();
    }
    let sink = KeepLiterals(Mutex::new(layout));
    file.write(&sink, &Progress::default())?;
    let source = sink.0.into_inner().unwrap_or_else(PoisonError::into_inner);
    let layout = Layout::row_major([source.size as usize][..].into())?;
    let record = Record::new("", Span::new(source, "an embedded file"), None);
    let tensor = Tensor::new(DType::UInt8, layout, Storage::Record(record.into()))?;
    let mut contents = Contents::default();
    let root = contents.add(tensor);
    draft_item(contents, root, None)
}

/// A row-major tensor with these values, of which a slice is quick to read. It copies nothing.
pub fn row_major(values: Piece) -> Result<Tensor> {
    let Piece::Tensor(tensor, dtype) = &values else {
        return Err(invalid!("the item is no dense tensor"));
    };
    if tensor.is_verbatim() && tensor.dtype() == *dtype {
        return Ok((**tensor).clone());
    }
    let (layout, dtype) = (Layout::row_major(tensor.layout().shape().into())?, *dtype);
    let source = Pieces {
        size: values.size(),
        placed: vec![(0, values)],
    };
    let record = Record::new("", Span::new(source, "a tensor"), None);
    Tensor::new(dtype, layout, Storage::Record(record.into()))
}

/// A file's pieces, each with its offset.
#[derive(Default)]
struct Pieces {
    placed: Vec<(u64, Piece)>,
    size: u64,
}

/// The bytes that a piece and a block of the file have in common.
struct Overlap {
    piece: usize,
    in_piece: usize,
    in_block: std::ops::Range<usize>,
}

impl Pieces {
    fn overlaps(&self, offset: u64, len: usize) -> Vec<Overlap> {
        let end = offset + len as u64;
        let ends_before = |(start, piece): &(u64, Piece)| start + piece.size() <= offset;
        let first = self.placed.partition_point(ends_before);
        let from_first = self.placed.iter().enumerate().skip(first);
        let overlap = |(index, (start, piece)): (usize, &(u64, Piece))| {
            let (from, to) = (offset.max(*start), end.min(start + piece.size()));
            Overlap {
                piece: index,
                in_piece: (from - start) as usize,
                in_block: (from - offset) as usize..(to - offset) as usize,
            }
        };
        let touched = from_first.take_while(|(_, (start, _))| *start < end);
        touched.map(overlap).collect()
    }
}

impl ByteSource for Pieces {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        let pass = Pass::new(Verify::Never);
        for overlap in self.overlaps(offset, dst.len()) {
            let (piece, dst) = (&self.placed[overlap.piece].1, &mut dst[overlap.in_block]);
            let width = match piece {
                Piece::Bytes(_) => 1,
                Piece::Tensor(_, dtype) => dtype.size(),
            };
            let skipped = overlap.in_piece % width;
            if skipped == 0 && dst.len().is_multiple_of(width) {
                piece.read(&pass, overlap.in_piece, dst)?;
            } else {
                let mut elements = vec![0; (skipped + dst.len()).next_multiple_of(width)];
                piece.read(&pass, overlap.in_piece - skipped, &mut elements)?;
                dst.copy_from_slice(&elements[skipped..][..dst.len()]);
            }
        }
        Ok(())
    }

    fn is_concurrent(&self) -> bool {
        let mut tensors = self.placed.iter().filter_map(|(_, it)| it.as_tensor());
        tensors.all(|tensor| tensor.storage().is_concurrent())
    }
}

/// Keeps what is written outside the tensors, which includes their checksums.
struct KeepLiterals(Mutex<Pieces>);

impl Sink for KeepLiterals {
    fn order(&self) -> Order {
        Order::Any
    }

    fn write_at(&self, offset: u64, block: &[u8]) -> Result<()> {
        let mut pieces = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for overlap in pieces.overlaps(offset, block.len()) {
            if let Piece::Bytes(bytes) = &mut pieces.placed[overlap.piece].1 {
                let written = &block[overlap.in_block];
                bytes[overlap.in_piece..][..written.len()].copy_from_slice(written);
            }
        }
        Ok(())
    }
}
