//! A storage of a delta: each block is read from the base, checked, changed and checked again.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use tensorkeep_buffer::BufferMut;
use tensorkeep_buffer::fork::PerProcess;
use tensorkeep_kernels::Kernels;
use tensorkeep_store::Location;
use tensorkeep_transform::delta::{self, Elements, fingerprint};
use tensorkeep_transform::{Decoder, FRAME_HEADER_SIZE};

use super::index::Block;
use super::position_of;
use crate::error::{corrupt, invalid};
use crate::source::{ByteSource, ChunkCache, Span};
use crate::tensor::Pass;
use crate::tensor::wanted::Wanted;
use crate::{Error, Layout, Result, Tensor, Verify};

/// How much of a patch's codes is kept from its check, so that it need not be read again.
const MAX_KEPT: usize = 96 << 20;
/// The base and the codes are read in turns, so they are downloaded in bands of this many blocks.
const BAND: usize = 4;

/// The codes of all of a file's blocks.
pub struct Codes {
    pub stream: Span,
    decoder: Decoder,
    seed: u64,
    kept: PerProcess<Kept>,
}

#[derive(Default)]
struct Kept {
    size: usize,
    by_number: HashMap<usize, Arc<[u8]>>,
}

/// A segment.
pub struct Part {
    pub start: u64,
    pub elements: Elements,
    pub old: Old,
}

pub enum Old {
    Nothing,
    Unopened,
    In(Location, Tensor),
}

/// A block, with its place in the storage and in the stream of codes.
pub struct Placed {
    pub part: Arc<Part>,
    pub bytes: Range<u64>,
    pub number: usize,
    pub stored: Range<u64>,
    pub block: Block,
}

#[derive(Clone)]
pub struct DeltaRecord {
    pub(super) codes: Arc<Codes>,
    blocks: Arc<[Placed]>,
    cache: ChunkCache,
    id: u64,
    is_distant: bool,
    is_concurrent: bool,
}

pub fn other_base(base: &Location) -> Error {
    corrupt!(
        "its base {base} does not hold the values that it was made from: that is another checkpoint now, or damaged"
    )
}

impl Codes {
    pub fn new(stream: Span, decoder: Decoder, seed: u64) -> Self {
        Self {
            stream,
            decoder,
            seed,
            kept: PerProcess::inheriting(),
        }
    }

    pub fn fingerprint(&self, bytes: &[u8]) -> u64 {
        fingerprint(self.seed, bytes)
    }

    pub fn is_concurrent(&self) -> bool {
        self.decoder.is_concurrent() && self.stream.source().is_concurrent()
    }

    pub fn is_kept(&self, placed: &Placed) -> bool {
        self.kept.lock().by_number.contains_key(&placed.number)
    }

    /// The block's code, checked and decrypted.
    pub fn of(&self, placed: &Placed) -> Result<Arc<[u8]>> {
        if placed.stored.is_empty() {
            return Ok(Arc::default());
        }
        if let Some(code) = self.kept.lock().by_number.get(&placed.number) {
            return Ok(code.clone());
        }
        let read = || {
            let (start, size) = (placed.stored.start, placed.block.stored_size.into());
            let stored = self.stream.slice(start, size)?.read_all()?;
            let frame = self.decoder.frame(position_of(placed.number), &stored)?;
            if frame.size() != stored.len() {
                return Err(corrupt!(
                    "block {} is not the one that the index lists",
                    placed.number
                ));
            }
            let mut code = vec![0; frame.decoded_len as usize];
            (self.decoder).decode(&frame, &stored[FRAME_HEADER_SIZE..], &mut code)?;
            Ok(code.into())
        };
        read().map_err(|error| error.in_file(self.stream.name()))
    }

    pub fn check_and_keep(&self, placed: &Placed) -> Result<()> {
        let code = self.of(placed)?;
        let Kept { size, by_number } = &mut *self.kept.lock();
        if *size + code.len() <= MAX_KEPT {
            *size += code.len();
            by_number.insert(placed.number, code);
        }
        Ok(())
    }

    /// Turns the block's old bytes into its new ones.
    pub fn apply(&self, placed: &Placed, code: &[u8], bytes: &mut [u8]) -> Result<()> {
        delta::apply(Kernels::best(), placed.part.elements, code, bytes)?;
        if self.fingerprint(bytes) != placed.block.new {
            let number = placed.number;
            return Err(corrupt!(
                "block {number} does not give the values that were saved"
            ));
        }
        Ok(())
    }
}

impl Placed {
    pub fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }

    /// Which of the old tensor's row-major values the block was.
    fn elements_in(&self, old: &Tensor) -> Range<usize> {
        let first = (self.bytes.start - self.part.start) as usize / old.dtype().size();
        first..first + self.len() / old.dtype().size()
    }
}

impl DeltaRecord {
    pub(super) fn new(codes: Arc<Codes>, blocks: Vec<Placed>, cache: &ChunkCache) -> Self {
        let mut olds = blocks.iter().filter_map(|placed| match &placed.part.old {
            Old::In(_, old) => Some(old.storage()),
            _ => None,
        });
        Self {
            is_concurrent: codes.is_concurrent() && olds.clone().all(|old| old.is_concurrent()),
            is_distant: codes.stream.source().is_distant() || olds.any(|old| old.is_distant()),
            id: ChunkCache::new_stream_id(),
            blocks: blocks.into(),
            cache: cache.clone(),
            codes,
        }
    }

    pub(crate) fn file_name(&self) -> &Arc<str> {
        self.codes.stream.name()
    }

    /// The blocks that hold any of `bytes`.
    pub(super) fn blocks_in(&self, bytes: &Range<u64>) -> &[Placed] {
        let first = (self.blocks).partition_point(|placed| placed.bytes.end <= bytes.start);
        let end = (self.blocks).partition_point(|placed| placed.bytes.start < bytes.end);
        self.blocks.get(first..end).unwrap_or_default()
    }

    /// Adds what a read of `bytes` needs, of this file and of its bases.
    pub(crate) fn want(&self, wanted: &mut Wanted, bytes: &Range<u64>) -> Result<()> {
        let same_part = |a: &Placed, b: &Placed| Arc::ptr_eq(&a.part, &b.part);
        let parts = self.blocks_in(bytes).chunk_by(same_part);
        for band in parts.flat_map(|part| part.chunks(BAND)) {
            let (first, last) = (&band[0], &band[band.len() - 1]);
            wanted.whole(
                self.codes
                    .stream
                    .extent(first.stored.start..last.stored.end),
            );
            if let Old::In(_, old) = &first.part.old
                && old.layout().is_row_major()
            {
                let (start, end) = (first.elements_in(old).start, last.elements_in(old).end);
                let run = Layout::run(old.layout().offset() + start, end - start)?;
                wanted.view(old.storage(), &run, old.dtype().size())?;
            }
        }
        Ok(())
    }

    fn decode(&self, placed: &Placed, dst: &mut [u8]) -> Result<()> {
        let code = self.codes.of(placed)?;
        match &placed.part.old {
            Old::In(base, old) if delta::needs_old(&code) => {
                // The fingerprint covers what is read, so the base's own checksums are not needed.
                let pass = Pass::new(Verify::Never);
                old.read(&pass, placed.elements_in(old).start, old.dtype(), dst)?;
                if self.codes.fingerprint(dst) != placed.block.old {
                    pass.finish()?;
                    return Err(other_base(base));
                }
            }
            Old::Unopened => return Err(invalid!("a delta cannot be read without its base")),
            _ => {}
        }
        if code.is_empty() {
            return Ok(());
        }
        self.codes.apply(placed, &code, dst)
    }

    fn cached(&self, placed: &Placed) -> Result<Arc<BufferMut>> {
        let id = (self.id, placed.number as u32);
        if let Some(block) = self.cache.get(id) {
            return Ok(block);
        }
        let mut block = BufferMut::for_overwrite(placed.len())?;
        self.decode(placed, &mut block)?;
        let block = Arc::new(block);
        self.cache.keep(id, block.clone());
        Ok(block)
    }
}

impl ByteSource for DeltaRecord {
    fn size(&self) -> u64 {
        self.blocks.last().map_or(0, |placed| placed.bytes.end)
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        let wanted = offset..offset + dst.len() as u64;
        for placed in self.blocks_in(&wanted) {
            let (start, end) = (
                placed.bytes.start.max(offset),
                placed.bytes.end.min(wanted.end),
            );
            let part = &mut dst[(start - offset) as usize..(end - offset) as usize];
            if part.len() == placed.len() {
                self.decode(placed, part)?;
            } else {
                let skipped = (start - placed.bytes.start) as usize;
                part.copy_from_slice(&self.cached(placed)?[skipped..][..part.len()]);
            }
        }
        Ok(())
    }

    fn check_unchanged(&self) -> Result<()> {
        self.codes.stream.source().check_unchanged()
    }

    fn is_concurrent(&self) -> bool {
        self.is_concurrent
    }

    fn is_distant(&self) -> bool {
        self.is_distant
    }

    fn checks_itself(&self) -> bool {
        true
    }
}
