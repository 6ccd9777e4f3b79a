//! Lists a tar's files. The library's own walk would read a long name of any size into memory.

use ::tar::{EntryType, Header, PaxExtensions};
use indexmap::IndexMap;
use tensorkeep_kernels::interrupt;

use crate::error::{corrupt, over_limit, unsupported};
use crate::source::Span;
use crate::{Error, Result};

const BLOCK: u64 = 512;
const MOST_EXTENSION: u64 = 1 << 20;
const MOST_MEMBERS: usize = 1 << 20;
const CHECKSUM: std::ops::Range<usize> = 148..156;

pub struct TarListing {
    /// By name, without a leading `./`. Of two with one name, the later counts.
    pub files: IndexMap<String, Span>,
    /// Why the listing ended before the tar's end marker, if it did.
    pub fault: Option<Error>,
}

/// What the headers before a member's own say about it.
#[derive(Default)]
struct Extensions {
    name: Option<String>,
    link: Option<String>,
    size: Option<u64>,
    is_sparse: bool,
}

fn name_from(bytes: &[u8]) -> String {
    let name = String::from_utf8_lossy(bytes);
    (name.trim_end_matches('\0').trim_start_matches("./")).into()
}

fn damaged(error: std::io::Error) -> Error {
    Error::from_decoder(error, "the tar")
}

impl Extensions {
    fn add(&mut self, kind: EntryType, data: &Span) -> Result<()> {
        if data.size() > MOST_EXTENSION {
            return Err(over_limit!(
                "a header of the tar has {} bytes; the limit is {MOST_EXTENSION}",
                data.size()
            ));
        }
        let data = data.read_all()?;
        match kind {
            EntryType::GNULongName => self.name = Some(name_from(&data)),
            EntryType::GNULongLink => self.link = Some(name_from(&data)),
            _ => {
                for field in PaxExtensions::new(&data) {
                    let field = field.map_err(damaged)?;
                    match field.key_bytes() {
                        b"path" => self.name = Some(name_from(field.value_bytes())),
                        b"linkpath" => self.link = Some(name_from(field.value_bytes())),
                        b"size" => self.size = field.value().ok().and_then(|it| it.parse().ok()),
                        key => self.is_sparse |= key.starts_with(b"GNU.sparse."),
                    }
                }
            }
        }
        Ok(())
    }
}

impl TarListing {
    pub fn read(source: &Span) -> Self {
        let mut files = IndexMap::new();
        let fault = list(source, &mut files).err();
        Self { files, fault }
    }
}

fn list(source: &Span, files: &mut IndexMap<String, Span>) -> Result<()> {
    let (mut offset, mut pending) = (0, Extensions::default());
    loop {
        interrupt::check()?;
        let block: [u8; BLOCK as usize] = source.read_array(offset)?;
        if block == [0; BLOCK as usize] {
            return Ok(());
        }
        let header = checked_header(&block, offset)?;
        let (kind, size) = (header.entry_type(), header.entry_size().map_err(damaged)?);
        let extends = kind.is_gnu_longname() || kind.is_gnu_longlink();
        let extends = extends || kind.is_pax_local_extensions();
        let size = pending.size.filter(|_| !extends).unwrap_or(size);
        let data = source.slice(offset + BLOCK, size)?;
        offset += BLOCK + size.next_multiple_of(BLOCK);
        if extends {
            pending.add(kind, &data)?;
            continue;
        }
        let own = std::mem::take(&mut pending);
        let name = own.name.unwrap_or_else(|| name_from(&header.path_bytes()));
        if own.is_sparse || kind.is_gnu_sparse() {
            return Err(unsupported!(
                "the tar's member {name:?} is a sparse file; extract the tar first"
            ));
        }
        if files.len() == MOST_MEMBERS {
            return Err(over_limit!(
                "the tar is past the limit of {MOST_MEMBERS} files"
            ));
        }
        if kind.is_hard_link() {
            let link = own
                .link
                .or_else(|| Some(name_from(&header.link_name_bytes()?)));
            let target = link.and_then(|link| files.get(&link)).cloned();
            let lost = || corrupt!("the tar's member {name:?} links to a file that it lacks");
            files.insert(name.clone(), target.ok_or_else(lost)?);
        } else if (kind.is_file() || kind.is_contiguous()) && !name.ends_with('/') {
            files.insert(name, data);
        }
    }
}

fn checked_header(block: &[u8], offset: u64) -> Result<&Header> {
    let header = Header::from_byte_slice(block);
    // The checksum counts its own field as spaces.
    let summed = |(at, &byte): (usize, &u8)| if CHECKSUM.contains(&at) { b' ' } else { byte };
    let sum: u32 = block.iter().enumerate().map(summed).map(u32::from).sum();
    match header.cksum() {
        Ok(expected) if expected == sum => Ok(header),
        _ => Err(corrupt!(
            "the tar is damaged: the header at byte {offset} does not match its checksum"
        )),
    }
}
