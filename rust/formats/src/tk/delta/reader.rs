//! Opens a delta. Its storages become records that are worked out as they are read.

use std::sync::Arc;

use tensorkeep_buffer::Buffer;
use tensorkeep_transform::{Decoder, FRAME_HEADER_SIZE};

use super::super::context;
use super::super::reader::{Opened, stored};
use super::base::Base;
use super::index::{Block, Index, Segment};
use super::record::{Codes, DeltaRecord, Old, Part, Placed};
use super::{BLOCKS, for_codes};
use crate::error::corrupt;
use crate::open::Found;
use crate::source::{ChunkCache, Span};
use crate::tensor::Record;
use crate::torch::{Archive, read_archive};
use crate::{Contents, Format, Result};

/// `base` is `None` if it is not to be opened. The tensors can then be patched in, but not read.
pub(crate) fn read(contents: &mut Contents, file: Opened, base: Option<&Base>) -> Result<Found> {
    let index = Index::parse(file.index.as_slice())?;
    let stream = stored(&file.zip, BLOCKS)?.span()?.clone();
    let head = stream.read_prefix((Decoder::MAX_HEADER_SIZE + FRAME_HEADER_SIZE) as u64)?;
    let pipeline = for_codes(&file.pipeline)?;
    let decoder = Decoder::new(&pipeline, &context(&file.manifest, BLOCKS), &head)?;
    let opening = decoder.frame(Default::default(), &head[decoder.header_size()..])?;
    let mut layout = Laying {
        next_offset: (decoder.header_size() + opening.size()) as u64,
        codes: Arc::new(Codes::new(stream, decoder, index.outline.seed)),
        blocks: index.blocks.into_iter().enumerate(),
        cache: contents.chunks.clone(),
        base,
    };
    let storages = index.outline.storages.iter().enumerate();
    let storages = storages.map(|(key, segments)| layout.record(key, segments).map(Some));
    let mut records = Records {
        storages: storages.collect::<Result<_>>()?,
        pickle: Some(index.pickle),
    };
    if layout.blocks.len() > 0 || layout.next_offset != layout.codes.stream.size() {
        return Err(corrupt!(
            "the index does not list the blocks that the file has"
        ));
    }
    contents.metadata.extend(index.outline.metadata);
    if let Some(base) = base {
        contents.bases.clone_from(&base.chain);
        contents.files.extend_from_slice(base.files());
    }
    let root = read_archive(contents, &mut records)?.root;
    Ok(Found::new(Format::Tk, root))
}

/// Deals the index's blocks out to the segments.
struct Laying<'a> {
    codes: Arc<Codes>,
    blocks: std::iter::Enumerate<std::vec::IntoIter<Block>>,
    next_offset: u64,
    cache: ChunkCache,
    base: Option<&'a Base>,
}

impl Laying<'_> {
    fn record(&mut self, key: usize, segments: &[Segment]) -> Result<Record> {
        let (mut placed, mut start) = (Vec::new(), 0);
        for segment in segments {
            let part = Arc::new(Part {
                start,
                elements: segment.elements()?,
                old: self.old_of(segment)?,
            });
            for bytes in segment.blocks() {
                let next = self.blocks.next();
                let is_sound =
                    |(_, block): &(_, Block)| block.stored_size > 0 || segment.base.is_some();
                let (number, block) = (next.filter(is_sound))
                    .ok_or_else(|| corrupt!("the index lacks a block of storage {key}"))?;
                let stored = self.next_offset..self.next_offset + u64::from(block.stored_size);
                self.next_offset = stored.end;
                placed.push(Placed {
                    part: part.clone(),
                    bytes: start + bytes.start..start + bytes.end,
                    number,
                    stored,
                    block,
                });
            }
            start += segment.size;
        }
        let record = DeltaRecord::new(self.codes.clone(), placed, &self.cache);
        Ok(Record::of_delta(format!("data/{key}"), record))
    }

    fn old_of(&self, segment: &Segment) -> Result<Old> {
        let (Some(reference), base) = (&segment.base, self.base) else {
            return Ok(Old::Nothing);
        };
        let Some(base) = base else {
            return Ok(Old::Unopened);
        };
        let dtype = segment.dtype()?;
        match base.view(reference) {
            Some(old) if old.dtype() == dtype && old.size_as(dtype) as u64 >= segment.size => {
                Ok(Old::In(base.location.clone(), old))
            }
            _ => Err(super::record::other_base(&base.location)),
        }
    }
}

/// The records under the names that they have in torch's zip.
struct Records {
    pickle: Option<Vec<u8>>,
    storages: Vec<Option<Record>>,
}

impl Archive for Records {
    fn record(&mut self, name: &str) -> Result<Option<Record>> {
        let in_memory = |bytes| Record::new(name, Span::new(Buffer::from(bytes), name), None);
        Ok(match name.strip_prefix("data/").map(str::parse::<usize>) {
            Some(Ok(key)) => self.storages.get_mut(key).and_then(Option::take),
            _ if name == "data.pkl" => self.pickle.take().map(in_memory),
            _ => None,
        })
    }
}
