//! The header of a `.npy` file: a version, a length, and a Python dict as text.

use super::MAGIC;
use super::descr::{Item, shape_of};
use super::literal::{self, Value};
use crate::error::{corrupt, invalid, over_limit, unsupported};
use crate::{Layout, Result};

const MOST_TEXT: u64 = 1 << 20;
/// Of the data that follows.
const ALIGNMENT: usize = 64;

pub struct Header {
    /// As it is written.
    pub descr: String,
    pub item: Item,
    pub layout: Layout,
    pub is_fortran: bool,
}

fn truncated() -> crate::Error {
    corrupt!("the .npy header is truncated")
}

/// Where the text starts and ends, from the first bytes of the file.
pub fn text_range(head: &[u8]) -> Result<(usize, usize)> {
    let (start, len) = match *head.get(MAGIC.len()..).unwrap_or_default() {
        [1, 0, a, b, ..] => (10, u32::from_le_bytes([a, b, 0, 0])),
        [2 | 3, 0, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d])),
        [major, minor, _, _, _, _, ..] => {
            return Err(unsupported!(
                "it is a .npy file of version {major}.{minor}; only 1.0, 2.0 and 3.0 are read"
            ));
        }
        _ => return Err(truncated()),
    };
    if u64::from(len) > MOST_TEXT {
        return Err(over_limit!(
            "the .npy header declares {len} bytes; the limit is {MOST_TEXT}"
        ));
    }
    Ok((start, start + len as usize))
}

impl Header {
    /// `bytes` are the start of the file.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (start, end) = text_range(bytes)?;
        let encoded = bytes.get(start..end).ok_or_else(truncated)?;
        let malformed = || {
            let start = encoded[..encoded.len().min(100)].trim_ascii();
            corrupt!("the .npy header is malformed: {}", start.escape_ascii())
        };
        let text: String = match bytes[MAGIC.len()] {
            3 => str::from_utf8(encoded).map_err(|_| malformed())?.into(),
            _ => encoded.iter().copied().map(char::from).collect(),
        };
        let Some(Value::Dict(fields)) = literal::parse(&text).map(|dict| dict.value) else {
            return Err(malformed());
        };
        let field = |name: &str| {
            let mut pairs = fields.as_chunks().0.iter();
            let pair = pairs.find(|[key, _]| matches!(key.value, Value::Str(key) if key == name));
            let value = pair.filter(|_| fields.len() == 6).map(|[_, value]| value);
            value.ok_or_else(malformed)
        };
        let (descr, shape) = (field("descr")?, field("shape")?);
        let Value::Bool(is_fortran) = field("fortran_order")?.value else {
            return Err(malformed());
        };
        let item = Item::parse(descr).ok_or_else(|| {
            let start: String = descr.source.chars().take(100).collect();
            unsupported!("the array has the dtype {start}, which is unknown")
        })?;
        Ok(Self {
            descr: descr.source.into(),
            item,
            layout: layout_of(shape_of(shape).ok_or_else(malformed)?, is_fortran)?,
            is_fortran,
        })
    }
}

fn layout_of(mut shape: Vec<usize>, is_fortran: bool) -> Result<Layout> {
    if !is_fortran {
        return Layout::row_major(shape.into());
    }
    let reversed: Vec<_> = (0..shape.len()).rev().map(Some).collect();
    shape.reverse();
    Layout::row_major(shape.into())?.arrange(&reversed)
}

/// The header of a row-major array, in the earliest version that can hold it.
pub fn encode(descr: &str, shape: &[usize]) -> Result<Vec<u8>> {
    let lengths: Vec<_> = shape.iter().map(usize::to_string).collect();
    let lengths = lengths.join(", ") + if shape.len() == 1 { "," } else { "" };
    let text = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': ({lengths}), }}");
    let (version, length_size) = match text.len() + ALIGNMENT {
        size if size as u64 > MOST_TEXT => {
            return Err(invalid!("a .npy header cannot hold so many fields"));
        }
        _ if !text.is_ascii() => (3, 4),
        ..=0xffff => (1, 2),
        _ => (2, 4),
    };
    let start = MAGIC.len() + 2 + length_size;
    let end = (start + text.len() + 1).next_multiple_of(ALIGNMENT);
    let length = &((end - start) as u32).to_le_bytes()[..length_size];
    let mut header = [MAGIC, &[version, 0], length, text.as_bytes()].concat();
    header.resize(end - 1, b' ');
    header.push(b'\n');
    Ok(header)
}
