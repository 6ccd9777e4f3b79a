use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use compact_str::CompactString;
use tensorkeep_buffer::fork::OnceBox;
use tensorkeep_kernels::crc32;
use tensorkeep_store::distant::Extent;

use super::block_crcs::BlockCrcs;
use super::storage::next_id;
use crate::source::Span;
use crate::tk::delta::DeltaRecord;
use crate::{Error, ErrorKind, Result};

type Locate = Box<dyn Fn() -> Result<Span> + Send + Sync>;

const UNCHECKED: u64 = u64::MAX;

enum Place {
    Known(Span),
    /// The extent is about where it lies, with its headers, if that is in a distant file.
    Deferred(OnceBox<Span>, Locate, Option<Box<Extent>>),
}

/// A run of bytes in a file, with its checksum if the file has one.
pub struct Record {
    id: u64,
    /// The joined storage that this is a chunk of, or 0.
    whole: AtomicU64,
    /// How many of its bytes joined tensors use, if they hold views of it.
    claimed: AtomicU64,
    /// What its bytes gave when they were last checked, or `UNCHECKED`.
    last_crc: AtomicU64,
    name: CompactString,
    size: u64,
    crc: Option<u32>,
    block_crcs: Option<Arc<BlockCrcs>>,
    concurrent: bool,
    place: Place,
    /// The source of its span, if it is a storage of a delta.
    delta: Option<Box<DeltaRecord>>,
}

impl Record {
    pub fn new(name: impl Into<CompactString>, span: Span, crc: Option<u32>) -> Self {
        let (size, concurrent) = (span.size(), span.source().is_concurrent());
        Self {
            id: next_id(),
            whole: AtomicU64::new(0),
            claimed: AtomicU64::new(0),
            last_crc: AtomicU64::new(UNCHECKED),
            name: name.into(),
            size,
            crc,
            block_crcs: None,
            concurrent,
            place: Place::Known(span),
            delta: None,
        }
    }

    pub(crate) fn of_delta(name: impl Into<CompactString>, delta: DeltaRecord) -> Self {
        let span = Span::new(delta.clone(), delta.file_name().clone());
        Self {
            delta: Some(Box::new(delta)),
            ..Self::new(name, span, None)
        }
    }

    pub(crate) fn delta(&self) -> Option<&DeltaRecord> {
        self.delta.as_deref()
    }

    /// A record inside `container` whose place takes a read to find, which opening should not pay for.
    pub fn deferred(
        name: CompactString,
        size: u64,
        crc: Option<u32>,
        (container, extent): (&Span, Option<Extent>),
        locate: impl Fn() -> Result<Span> + Send + Sync + 'static,
    ) -> Self {
        let concurrent = container.source().is_concurrent();
        Self {
            id: next_id(),
            whole: AtomicU64::new(0),
            claimed: AtomicU64::new(0),
            last_crc: AtomicU64::new(UNCHECKED),
            name,
            size,
            crc,
            block_crcs: None,
            concurrent,
            delta: None,
            place: Place::Deferred(OnceBox::new(), Box::new(locate), extent.map(Box::new)),
        }
    }

    pub(crate) fn concurrent_only_if(mut self, condition: bool) -> Self {
        self.concurrent &= condition;
        self
    }

    pub(crate) fn with_block_crcs(self, block_crcs: Option<Arc<BlockCrcs>>) -> Self {
        Self { block_crcs, ..self }
    }

    pub(super) fn block_crcs(&self) -> Option<&BlockCrcs> {
        self.block_crcs.as_deref()
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub(super) fn belongs_to(&self, joined: u64) {
        _ = self.whole.compare_exchange(0, joined, Relaxed, Relaxed);
    }

    /// Notes that a joined tensor uses this many of its bytes. The first to do so owns it.
    pub(super) fn claim(&self, joined: u64, bytes: u64) {
        self.belongs_to(joined);
        let add = |claimed: u64| Some(claimed.saturating_add(bytes).min(self.size));
        _ = self.claimed.fetch_update(Relaxed, Relaxed, add);
    }

    pub(crate) fn is_claimed(&self) -> bool {
        self.claimed.load(Relaxed) > 0
    }

    /// Its size without the padding that no tensor uses. Reading this much counts as reading it whole.
    pub(super) fn used_size(&self) -> u64 {
        match self.claimed.load(Relaxed) {
            0 => self.size,
            claimed => claimed,
        }
    }

    /// The outcome of its last check, if joined tensors share it. That spares each a read of all of it.
    pub(super) fn last_check(&self) -> Option<Result<()>> {
        let found = u32::try_from(self.last_crc.load(Relaxed)).ok();
        found
            .filter(|_| self.is_claimed())
            .map(|found| self.check_against(self.crc, found))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The storage that errors are blamed on.
    pub(super) fn storage_id(&self) -> u64 {
        match self.whole.load(Relaxed) {
            0 => self.id,
            joined => joined,
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn crc(&self) -> Option<u32> {
        self.crc
    }

    pub fn is_concurrent(&self) -> bool {
        self.concurrent
    }

    pub(super) fn is_distant(&self) -> bool {
        match &self.place {
            Place::Known(span) => span.source().is_distant(),
            Place::Deferred(.., extent) => extent.is_some(),
        }
    }

    /// Whether [`span`](Self::span) takes no read.
    pub(super) fn is_open(&self) -> bool {
        !matches!(&self.place, Place::Deferred(span, ..) if span.get().is_none())
    }

    /// What opening it and reading all of it downloads.
    pub(crate) fn whole_extent(&self) -> Option<Extent> {
        match &self.place {
            Place::Known(span) => span.extent(0..span.size()),
            Place::Deferred(.., extent) => extent.as_deref().cloned(),
        }
    }

    pub fn span(&self) -> Result<&Span> {
        match &self.place {
            Place::Known(span) => Ok(span),
            Place::Deferred(span, locate, _) => span
                .get_or_try_init(|| locate().map(Box::new))
                .map_err(|error| error.in_storage(self.storage_id())),
        }
    }

    /// Reads without checking; a [`Pass`](super::Pass) does both.
    pub(super) fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.span()?
            .read_at(offset, dst)
            .map_err(|error| error.in_storage(self.storage_id()))
    }

    pub(crate) fn check(&self, found: u32) -> Result<()> {
        self.last_crc.store(found.into(), Relaxed);
        self.check_against(self.crc, found)
    }

    pub(super) fn check_against(&self, expected: Option<u32>, found: u32) -> Result<()> {
        match expected {
            Some(expected) if expected != found => {
                let error = Error::from(ErrorKind::Checksum {
                    record: format!("record {:?}", self.name),
                    expected,
                    found,
                });
                Err(error
                    .in_file(self.span()?.name())
                    .in_storage(self.storage_id()))
            }
            _ => Ok(()),
        }
    }

    /// All of the bytes, checked.
    pub fn read_all(&self) -> Result<Vec<u8>> {
        let bytes = self.span()?.read_all()?;
        self.check(crc32(&bytes))?;
        Ok(bytes)
    }
}
