use std::sync::Arc;

use compact_str::CompactString;
use rawzip::{CompressionMethod, ZipLocator};
use smallvec::SmallVec;
use tensorkeep_store::distant::Extent;

use super::{LOCAL_HEADER_SIZE, LOCAL_SIGNATURE};
use crate::error::{corrupt, over_limit, unsupported};
use crate::source::{Codec, Decoded, Span, Spills};
use crate::tensor::Record;
use crate::tensor::block_crcs::{self, BlockCrcs};
use crate::wrapping::Member;
use crate::{ByName, Error, Result};

/// Deflate cannot pack more than 1032 bytes into one.
const MOST_INFLATION: u64 = 1040;
/// For records that are parsed rather than streamed: this much, or `MOST_PARSED_INFLATION` times.
const ALWAYS_PARSED: u64 = 16 << 20;
const MOST_PARSED_INFLATION: u64 = 100;

/// The most that writers put into a local header to align its payload.
const USUAL_EXTRA: u64 = 128;

/// A zip's central directory. Names are looked up in lower case, with forward slashes.
pub struct ZipReader {
    listing: Arc<Listing>,
    /// `None` marks a name that occurs twice.
    by_name: ByName<Option<usize>>,
    has_crcs: bool,
    directory_offset: u64,
}

/// What the records share, so that each can find its bytes when it is first read.
struct Listing {
    source: Span,
    entries: Vec<ZipEntry>,
    spills: Spills,
}

struct ZipEntry {
    raw_name: SmallVec<[u8; 32]>,
    header_offset: u64,
    stored_size: u64,
    size: u64,
    crc: u32,
    method: CompressionMethod,
    encrypted: bool,
    block_crcs: Option<Arc<BlockCrcs>>,
}

struct ZipSource<'a>(&'a Span);

impl rawzip::ReaderAt for ZipSource<'_> {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> std::io::Result<usize> {
        self.0.read_some_at(buf, offset)
    }
}

fn zip_error(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::IO(cause) => Error::from_decoder(cause, "the zip directory"),
        rawzip::ErrorKind::MissingEndOfCentralDirectory => {
            corrupt!("the zip is truncated or incomplete: the directory at its end is missing")
        }
        cause => corrupt!("the zip directory is damaged or truncated: {cause}"),
    }
}

impl ZipReader {
    pub fn open(source: &Span, spills: &Spills) -> Result<Self> {
        // The end record is nearly always last, so a small buffer spares reading tensor data.
        let located =
            ZipLocator::new().locate_in_reader(ZipSource(source), &mut [0; 1024], source.size());
        let archive = located.map_err(|(_, error)| zip_error(error))?;
        let directory_size = source.size().saturating_sub(archive.directory_offset());
        let mut buffer = vec![0; directory_size.clamp(1024, 256 << 10) as usize];
        let (mut listed, mut entries) = (archive.entries(&mut buffer), Vec::new());
        while let Some(entry) = listed.next_entry().map_err(zip_error)? {
            let table = entry
                .extra_fields()
                .find(|(id, _)| id.as_u16() == block_crcs::EXTRA_FIELD);
            let table = table
                .and_then(|(_, field)| BlockCrcs::parse(field, entry.uncompressed_size_hint()));
            entries.push(ZipEntry {
                block_crcs: table.map(Arc::new),
                raw_name: entry.file_path().as_bytes().into(),
                header_offset: entry.local_header_offset(),
                stored_size: entry.compressed_size_hint(),
                size: entry.uncompressed_size_hint(),
                crc: entry.crc32(),
                method: entry.compression_method(),
                encrypted: entry.flags().is_encrypted(),
            });
        }
        // Writers without zip64 let the count wrap.
        if entries.len() as u16 != archive.entries_hint() as u16 && archive.entries_hint() != 0xffff
        {
            return Err(corrupt!(
                "the zip directory is damaged: it lists {} of {} entries",
                entries.len(),
                archive.entries_hint()
            ));
        }
        if entries
            .iter()
            .map(|entry| entry.stored_size)
            .fold(0, u64::saturating_add)
            > source.size()
        {
            return Err(corrupt!(
                "the zip is truncated or its entries overlap: they are larger than the file"
            ));
        }
        let mut by_name = ByName::with_capacity_and_hasher(entries.len(), <_>::default());
        for (index, entry) in entries.iter().enumerate() {
            by_name
                .entry(entry.key())
                .and_modify(|slot| *slot = None)
                .or_insert(Some(index));
        }
        let has_crcs = entries.iter().any(|entry| entry.crc != 0);
        Ok(Self {
            listing: Arc::new(Listing {
                source: source.clone(),
                entries,
                spills: spills.clone(),
            }),
            by_name,
            has_crcs,
            directory_offset: archive.directory_offset(),
        })
    }

    /// The names as they are looked up.
    pub fn keys(&self) -> impl ExactSizeIterator<Item = &str> {
        self.by_name.keys().map(CompactString::as_str)
    }

    pub fn directory_offset(&self) -> u64 {
        self.directory_offset
    }

    /// The files in the directory's order, under their names as they are written.
    pub fn members(&self) -> impl Iterator<Item = Result<Member>> {
        let member = |entry: &ZipEntry| {
            let (is_deflated, payload) =
                (entry.is_deflated()?, entry.payload(&self.listing.source)?);
            let name = entry.name().into_string();
            Ok((!name.ends_with('/')).then(|| Member {
                name,
                deflated: is_deflated.then(|| payload.clone()),
                span: entry.decoded(payload, is_deflated, &self.listing.spills),
                crc: self.has_crcs.then_some(entry.crc),
            }))
        };
        self.listing
            .entries
            .iter()
            .map(member)
            .filter_map(Result::transpose)
    }

    /// What reading each entry's header and its first `len` stored bytes would download.
    pub fn starts_of_members(&self, len: u64) -> Vec<Extent> {
        let start =
            |entry: &ZipEntry| entry.extent(&self.listing.source, len.min(entry.stored_size));
        self.listing.entries.iter().filter_map(start).collect()
    }

    /// The first few names, for a message.
    pub fn sample_names(&self) -> Vec<CompactString> {
        let names = self.listing.entries.iter().map(ZipEntry::name);
        names
            .filter(|name| !name.ends_with('/') && !name.starts_with("__MACOSX"))
            .take(8)
            .collect()
    }

    /// Holds the names that `selected` picks against their local headers. No CRC covers a name,
    /// so damage to one would otherwise make an optional record vanish in silence.
    pub fn check_names(&self, selected: impl Fn(&str) -> bool) -> Result<()> {
        let picked = self
            .by_name
            .iter()
            .filter(|(key, _)| selected(key))
            .filter_map(|(_, index)| *index);
        picked.into_iter().try_for_each(|index| {
            self.listing.entries[index]
                .payload(&self.listing.source)
                .map(drop)
        })
    }

    fn position(&self, key: &str) -> Result<Option<usize>> {
        match self.by_name.get(key) {
            Some(None) => Err(corrupt!("the zip has two entries named {key:?}")),
            found => Ok(found.copied().flatten()),
        }
    }

    pub fn record(&self, key: &str) -> Result<Option<Record>> {
        self.position(key)?
            .map(|index| self.record_at(index))
            .transpose()
    }

    /// The checked bytes of a record that is to be parsed.
    pub fn read(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let Some(index) = self.position(key)? else {
            return Ok(None);
        };
        let (entry, record) = (&self.listing.entries[index], self.record_at(index)?);
        if entry.size > ALWAYS_PARSED.max(entry.stored_size.saturating_mul(MOST_PARSED_INFLATION)) {
            return Err(over_limit!(
                "{key:?} inflates from {} to {} bytes; the limit is {MOST_PARSED_INFLATION} times",
                entry.stored_size,
                entry.size
            ));
        }
        record.read_all().map(Some)
    }

    fn record_at(&self, index: usize) -> Result<Record> {
        let entry = &self.listing.entries[index];
        let (name, size) = (entry.name(), entry.size);
        let is_deflated = entry.is_deflated()?;
        let (crc, block_crcs) = (self.has_crcs.then_some(entry.crc), entry.block_crcs.clone());
        let (source, listing) = (&self.listing.source, self.listing.clone());
        let container = (source, entry.extent(source, entry.stored_size));
        Ok(Record::deferred(name, size, crc, container, move || {
            let entry = &listing.entries[index];
            Ok(entry.decoded(
                entry.payload(&listing.source)?,
                is_deflated,
                &listing.spills,
            ))
        })
        .with_block_crcs(block_crcs))
    }
}

impl ZipEntry {
    fn name(&self) -> CompactString {
        str::from_utf8(&self.raw_name).map_or_else(
            |_| CompactString::from_utf8_lossy(&self.raw_name),
            CompactString::new,
        )
    }

    fn key(&self) -> CompactString {
        let mut key = self.name();
        key.make_ascii_lowercase();
        if key.contains('\\') {
            key.replace('\\', "/").into()
        } else {
            key
        }
    }

    /// Fails if it is stored in any other way than as it is or deflated.
    fn is_deflated(&self) -> Result<bool> {
        let size = self.size;
        Ok(match self.method {
            _ if self.encrypted => {
                return Err(unsupported!(
                    "zip entry {:?} is protected by a password",
                    self.name()
                ));
            }
            CompressionMethod::STORE if size == self.stored_size => false,
            CompressionMethod::DEFLATE
                if size <= self.stored_size.saturating_mul(MOST_INFLATION) =>
            {
                true
            }
            CompressionMethod::STORE | CompressionMethod::DEFLATE => {
                return Err(corrupt!(
                    "zip entry {:?} cannot hold {size} bytes in {}",
                    self.name(),
                    self.stored_size
                ));
            }
            method => {
                return Err(unsupported!(
                    "zip entry {:?} is compressed with method {method}; extract the zip first",
                    self.name()
                ));
            }
        })
    }

    fn decoded(&self, payload: Span, is_deflated: bool, spills: &Spills) -> Span {
        if is_deflated {
            Decoded::with_size(payload, Codec::Deflate, self.size, spills)
        } else {
            payload
        }
    }

    /// About where its header and the first `len` stored bytes lie, in a distant file.
    fn extent(&self, source: &Span, len: u64) -> Option<Extent> {
        let most = LOCAL_HEADER_SIZE + self.raw_name.len() as u64 + USUAL_EXTRA + len;
        source.extent(self.header_offset..self.header_offset.saturating_add(most))
    }

    fn payload(&self, source: &Span) -> Result<Span> {
        let mut header = vec![0; LOCAL_HEADER_SIZE as usize + self.raw_name.len()];
        source.read_at(self.header_offset, &mut header)?;
        let (fixed, name) = header.split_at(LOCAL_HEADER_SIZE as usize);
        let field = |at: usize| usize::from(u16::from_le_bytes([fixed[at], fixed[at + 1]]));
        if !fixed.starts_with(LOCAL_SIGNATURE) || field(26) != name.len() || *name != *self.raw_name
        {
            return Err(
                corrupt!("the header of zip entry {:?} is damaged", self.name())
                    .in_file(source.name()),
            );
        }
        source.slice(
            self.header_offset + (header.len() + field(28)) as u64,
            self.stored_size,
        )
    }
}
