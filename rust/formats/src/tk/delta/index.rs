//! All of a delta but its blocks' codes.

use std::io::Read;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use tensorkeep_kernels::DType;
use tensorkeep_transform::delta::{BLOCK_SIZE, Elements};

use super::super::most_parsed;
use crate::error::{corrupt, over_limit};
use crate::{Error, Metadata, Result};

const COMPRESSION_LEVEL: i32 = 3;

#[derive(Deserialize, Serialize)]
pub struct Outline {
    /// Of the fingerprints. It is random in an encrypted file, so that nobody can forge a base.
    pub seed: u64,
    pub metadata: Metadata,
    pub storages: Vec<Vec<Segment>>,
}

/// A run of a storage's bytes.
#[derive(Clone, Deserialize, Serialize)]
pub struct Segment {
    pub dtype: String,
    pub size: u64,
    pub row_len: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<Reference>,
}

/// The old bytes of a segment are the first row-major values of this view of a tensor of the base.
#[derive(Clone, Deserialize, Serialize)]
pub struct Reference {
    pub name: u64,
    /// The start and the length in each dimension, if it is not all of the tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub region: Option<Vec<(usize, usize)>>,
    /// The order of its dimensions, if that is not the tensor's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<Vec<usize>>,
}

#[derive(Clone, Copy, Default)]
pub struct Block {
    /// The size of its frame, or 0 if it has not changed.
    pub stored_size: u32,
    pub new: u64,
    /// 0 in a segment that has no base.
    pub old: u64,
}

pub struct Index {
    pub outline: Outline,
    pub pickle: Vec<u8>,
    /// Those of all segments, in order.
    pub blocks: Vec<Block>,
}

impl Segment {
    pub fn dtype(&self) -> Result<DType> {
        let dtype = DType::from_name(&self.dtype);
        let dtype = dtype.filter(|dtype| self.size.is_multiple_of(dtype.size() as u64));
        dtype.ok_or_else(|| corrupt!("{} bytes cannot be of {:?}", self.size, self.dtype))
    }

    pub fn elements(&self) -> Result<Elements> {
        Ok(Elements::new(self.dtype()?, self.row_len))
    }

    /// The bytes of each of its blocks, counted from its own start.
    pub fn blocks(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let size = self.size;
        let starts = (0..size).step_by(BLOCK_SIZE);
        starts.map(move |start| start..size.min(start.saturating_add(BLOCK_SIZE as u64)))
    }
}

impl Index {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(&self.outline).map_err(std::io::Error::from)?;
        let changed = self.blocks.iter().filter(|block| block.stored_size > 0);
        let parts: [Vec<u8>; 5] = [
            json,
            self.pickle.clone(),
            (self.blocks.iter().flat_map(|b| b.stored_size.to_le_bytes())).collect(),
            (self.blocks.iter().flat_map(|b| b.new.to_le_bytes())).collect(),
            changed.flat_map(|block| block.old.to_le_bytes()).collect(),
        ];
        let sizes = parts
            .each_ref()
            .map(|part| (part.len() as u64).to_le_bytes());
        let plain = [sizes.as_flattened(), &parts.concat()].concat();
        let packed = zstd::bulk::compress(&plain, COMPRESSION_LEVEL)?;
        super::super::writer::check_parsable("index", plain.len() as u64, packed.len() as u64)?;
        Ok(packed)
    }

    pub fn parse(packed: &[u8]) -> Result<Self> {
        let (mut plain, limit) = (Vec::new(), most_parsed(packed.len() as u64));
        let read = zstd::Decoder::with_buffer(packed)?
            .take(limit + 1)
            .read_to_end(&mut plain);
        if read.map_err(|error| Error::from_decoder(error, "the index"))? as u64 > limit {
            return Err(over_limit!(
                "the index expands past the limit of {limit} bytes"
            ));
        }
        let malformed = || corrupt!("the index is malformed");
        let [json, pickle, sizes, new, old] = split(&plain).ok_or_else(malformed)?;
        Ok(Self {
            outline: serde_json::from_slice(json)
                .map_err(|error| corrupt!("the index is malformed: {error}"))?,
            pickle: pickle.into(),
            blocks: blocks_of(sizes, new, old).ok_or_else(malformed)?,
        })
    }
}

fn split(plain: &[u8]) -> Option<[&[u8]; 5]> {
    let (sizes, mut rest) = plain.split_first_chunk::<40>()?;
    let mut parts = [&[][..]; 5];
    for (part, size) in parts.iter_mut().zip(sizes.as_chunks().0) {
        *part = rest.split_off(..usize::try_from(u64::from_le_bytes(*size)).ok()?)?;
    }
    Some(parts)
}

fn blocks_of(sizes: &[u8], new: &[u8], old: &[u8]) -> Option<Vec<Block>> {
    let [mut new, mut old] =
        [new, old].map(|bytes| bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes));
    let block = |size: &[u8; 4]| {
        let (stored_size, new) = (u32::from_le_bytes(*size), new.next()?);
        let old = if stored_size > 0 { old.next()? } else { new };
        Some(Block {
            stored_size,
            new,
            old,
        })
    };
    sizes.as_chunks().0.iter().map(block).collect()
}
