//! Checksums that are computed while the data is read for its real purpose.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use crc32fast::Hasher;
use tensorkeep_kernels::crc32;

use super::Record;
use super::block_crcs::BlockCrcs;
use super::wanted::read_ahead_of_records;
use crate::{Error, ErrorKind, Result, schedule};

const BLOCK: u64 = 512 << 10;
/// A record's adjacent pieces are merged only once it has so many.
const FEW_PIECES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verify {
    Never,
    /// Checks the records that were read whole.
    WholeRecords,
    /// Checks every record that was touched, and reads the rest of it to do so. The rest of a
    /// record that several joined tensors share is read only until it has been found sound.
    Always,
}

/// One operation's reads, in any order and from any thread. What was read may be trusted only
/// after [`finish`](Self::finish).
pub struct Pass {
    verify: Verify,
    touched: Mutex<BTreeMap<u64, Touched>>,
}

struct Touched {
    record: Arc<Record>,
    bytes_read: u64,
    pieces: Vec<Piece>,
    /// Whether its reads are checked against a CRC for each block.
    by_blocks: bool,
    /// The length and CRC of the blocks that were read in part, by their start.
    partial_blocks: BTreeMap<u64, (u64, u32)>,
}

struct Piece {
    offset: u64,
    len: u64,
    crc: Option<u32>,
}

impl Pass {
    pub fn new(verify: Verify) -> Self {
        Self {
            verify,
            touched: Mutex::default(),
        }
    }

    pub(crate) fn read(&self, record: &Arc<Record>, offset: u64, dst: &mut [u8]) -> Result<()> {
        record.read_at(offset, dst)?;
        if let Some(table) = record.block_crcs().filter(|_| self.verify != Verify::Never) {
            return self.check_blocks(record, table, offset, dst);
        }
        let len = dst.len() as u64;
        let crc = (self.verify != Verify::Never && record.crc().is_some()).then(|| crc32(dst));
        self.update(record, |touched| {
            touched.bytes_read += len;
            // Past this many, the pieces are tiny, and reading again beats keeping track of them.
            if crc.is_some() && (touched.pieces.len() as u64) < 1024 + record.size() / 16384 {
                touched.add(Piece { offset, len, crc });
            }
        });
        Ok(())
    }

    /// Checks the whole blocks among `bytes` now, and leaves the others for the end.
    fn check_blocks(
        &self,
        record: &Arc<Record>,
        table: &BlockCrcs,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        let mut partial = Vec::new();
        for (start, most, crc) in table.overlapping(offset..offset + bytes.len() as u64) {
            let len = most.min(record.size() - start);
            match start
                .checked_sub(offset)
                .and_then(|at| bytes.get(at as usize..(at + len) as usize))
            {
                Some(block) => record.check_against(Some(crc), crc32(block))?,
                None => partial.push((start, (len, crc))),
            }
        }
        self.update(record, |touched| {
            touched.by_blocks = true;
            touched.partial_blocks.extend(partial);
        });
        Ok(())
    }

    /// Counts a record as used although nothing was read from it, as when it is mapped.
    pub(crate) fn touch(&self, record: &Arc<Record>) {
        self.update(record, |_| {});
    }

    fn update(&self, record: &Arc<Record>, change: impl FnOnce(&mut Touched)) {
        let untouched = || Touched {
            record: record.clone(),
            bytes_read: 0,
            pieces: Vec::new(),
            by_blocks: false,
            partial_blocks: BTreeMap::new(),
        };
        change(
            self.touched
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .entry(record.id())
                .or_insert_with(untouched),
        );
    }

    /// Checks the checksums, and that no file changed meanwhile.
    pub fn finish(&self) -> Result<()> {
        let touched =
            std::mem::take(&mut *self.touched.lock().unwrap_or_else(PoisonError::into_inner));
        let touched: Vec<_> = touched.into_values().collect();
        let moved_time = self.check_unchanged(&touched)?;
        match (self.check_crcs(touched), moved_time) {
            (Err(error), Some(modified)) if error.is_damage() => Err(modified),
            (outcome, _) => outcome,
        }
    }

    /// Whether the record's one CRC is to be checked.
    fn checks_whole(
        &self,
        Touched {
            record, bytes_read, ..
        }: &Touched,
    ) -> bool {
        let is_whole = *bytes_read >= record.used_size();
        let is_known_sound = || matches!(record.last_check(), Some(Ok(())));
        match self.verify {
            Verify::Never => false,
            Verify::WholeRecords => record.crc().is_some() && is_whole,
            Verify::Always => record.crc().is_some() && (is_whole || !is_known_sound()),
        }
    }

    /// Some mounts move a file's time without a write. Where checksums will tell, that is no error
    /// yet, and it is returned for the case that they fail.
    fn check_unchanged(&self, touched: &[Touched]) -> Result<Option<Error>> {
        let (mut unchanged, mut moved_time) = (HashSet::new(), None);
        for touched @ Touched {
            record, by_blocks, ..
        } in touched
        {
            let (span, source) = (record.span()?, record.span()?.source());
            let identity = Arc::as_ptr(source).cast::<()>();
            if unchanged.contains(&identity) {
                continue;
            }
            let Err(error) = source.check_unchanged() else {
                unchanged.insert(identity);
                continue;
            };
            let error = error.in_file(span.name()).in_storage(record.storage_id());
            let is_checked = *by_blocks || source.checks_itself() || self.checks_whole(touched);
            if !(is_checked
                && matches!(
                    error.kind(),
                    ErrorKind::Modified {
                        only_its_time: true
                    }
                ))
            {
                return Err(error);
            }
            moved_time = Some(error);
        }
        Ok(moved_time)
    }

    fn check_crcs(&self, mut touched: Vec<Touched>) -> Result<()> {
        check_partial_blocks(&touched)?;
        touched.retain(|touched| !touched.by_blocks && self.checks_whole(touched));
        touched.iter_mut().for_each(Touched::tile);

        let concurrent = touched.iter().all(|touched| touched.record.is_concurrent());
        let unread = touched
            .iter_mut()
            .flat_map(|Touched { record, pieces, .. }| {
                let record = &*record;
                pieces
                    .iter_mut()
                    .filter(|piece| piece.crc.is_none())
                    .map(move |piece| (record, piece))
            });
        let unread: Vec<_> = unread.collect();
        let _ahead = read_ahead_of_records(
            unread
                .iter()
                .map(|(record, piece)| (&***record, piece.offset..piece.offset + piece.len)),
        )?;
        schedule::run(unread.into_iter(), concurrent, |(record, piece)| {
            let mut block = vec![0; piece.len as usize];
            record.read_at(piece.offset, &mut block)?;
            piece.crc = Some(crc32(&block));
            Ok(())
        })?;
        touched.iter().try_for_each(Touched::check)
    }
}

fn check_partial_blocks(touched: &[Touched]) -> Result<()> {
    let concurrent = touched.iter().all(|touched| touched.record.is_concurrent());
    let blocks = touched.iter().flat_map(|touched| {
        touched
            .partial_blocks
            .iter()
            .map(|block| (&touched.record, block))
    });
    let blocks: Vec<_> = blocks.collect();
    let ranges = blocks.iter();
    let _ahead = read_ahead_of_records(
        ranges.map(|&(record, (&start, &(len, _)))| (&**record, start..start + len)),
    )?;
    schedule::run(
        blocks.into_iter(),
        concurrent,
        |(record, (&start, &(len, crc)))| {
            let (mut hasher, mut part) = (Hasher::new(), vec![0; len.min(BLOCK) as usize]);
            for offset in (start..start + len).step_by(BLOCK as usize) {
                part.truncate((start + len - offset) as usize);
                record.read_at(offset, &mut part)?;
                hasher.update(&part);
            }
            record.check_against(Some(crc), hasher.finalize())
        },
    )
}

impl Piece {
    fn hasher(&self) -> Hasher {
        Hasher::new_with_initial_len(self.crc.unwrap_or_default(), self.len)
    }

    /// Takes in `later` if that lies within this piece or right after it. Both must have been read.
    fn absorb(&mut self, later: &Self) -> bool {
        let end = self.offset + self.len;
        if later.offset != end {
            return later.offset + later.len <= end;
        }
        let mut both = self.hasher();
        both.combine(&later.hasher());
        (self.len, self.crc) = (self.len + later.len, Some(both.finalize()));
        true
    }
}

impl Touched {
    /// Merges adjacent pieces before the list grows, so that its size follows the number of gaps.
    fn add(&mut self, piece: Piece) {
        let pieces = &mut self.pieces;
        if pieces.len() >= FEW_PIECES && pieces.len() == pieces.capacity() {
            pieces.sort_unstable_by_key(|piece| piece.offset);
            pieces.dedup_by(|later, kept| kept.absorb(later));
            // Leaves room enough that sorting stays rare when little could be merged.
            pieces.reserve(pieces.len());
        }
        pieces.push(piece);
    }

    /// Makes the pieces cover the record exactly: drops overlaps, and adds unread pieces in the gaps.
    fn tile(&mut self) {
        self.pieces.sort_unstable_by_key(|piece| piece.offset);
        let end = Piece {
            offset: self.record.size(),
            len: 0,
            crc: Some(0),
        };
        let mut covered = 0;
        for piece in std::mem::take(&mut self.pieces).into_iter().chain([end]) {
            while covered < piece.offset {
                let len = BLOCK.min(piece.offset - covered);
                self.pieces.push(Piece {
                    offset: covered,
                    len,
                    crc: None,
                });
                covered += len;
            }
            if piece.offset == covered && piece.len > 0 {
                covered += piece.len;
                self.pieces.push(piece);
            }
        }
    }

    fn check(&self) -> Result<()> {
        let mut whole = Hasher::new();
        for piece in &self.pieces {
            whole.combine(&piece.hasher());
        }
        self.record.check(whole.finalize())
    }
}
