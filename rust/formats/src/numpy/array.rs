//! Reads one array. Numbers stay in the file, and other items are read now.

use std::sync::Arc;

use tensorkeep_pickle::{Construction, Id, Items, Node, Object};

use super::MAGIC;
use super::descr::Item;
use super::header::{Header, text_range};
use crate::error::corrupt;
use crate::open::Found;
use crate::source::Span;
use crate::tensor::Record;
use crate::wrapping::Member;
use crate::{Contents, Format, Result, Tensor, torch};

/// A call of this, with the descr's text, the shape, the order and the bytes, is a NumPy array.
const OTHER_ARRAY: (&str, &str) = ("numpy", "<npy>");

pub(crate) fn matches(head: &[u8]) -> bool {
    head.starts_with(MAGIC)
}

/// More may follow the array, since `np.save` can write to one file several times.
pub(crate) fn read(contents: &mut Contents, source: &Span) -> Result<Found> {
    let (_, start) = text_range(&source.read_prefix(16)?)?;
    let header = Header::parse(&source.read_prefix(start as u64)?)?;
    let rest = source.skip(start as u64)?;
    let (root, size) = match data_size(&header) {
        None => {
            let pickle = torch::read_pickles(contents, &rest)?;
            (pickle.root, pickle.end.unwrap_or(rest.size()))
        }
        Some(size) => {
            let data = Record::new("array", rest.slice(0, size)?, None);
            (add_array(contents, header, data)?, size)
        }
    };
    Ok(Found {
        end: Some(start as u64 + size),
        ..Found::new(Format::Npy, root)
    })
}

/// Reads a file in an archive. `head` is its start.
pub(crate) fn read_member(contents: &mut Contents, member: &Member, head: &[u8]) -> Result<Id> {
    let (_, start) = text_range(head)?;
    let header_bytes = match head.get(..start) {
        Some(bytes) => bytes.to_vec(),
        None => member.head(start as u64)?,
    };
    let header = Header::parse(&header_bytes)?;
    let data = member.record_after(&header_bytes)?;
    if !matches!(header.item, Item::Number { .. }) {
        contents.nesting.budget.spend(data.size())?;
    }
    match data_size(&header) {
        None => {
            let pickle = Arc::<[u8]>::from(data.read_all()?);
            let pickle = Span::new(pickle, member.span.name().clone());
            Ok(torch::read_pickles(contents, &pickle)?.root)
        }
        Some(size) if size == data.size() => add_array(contents, header, data),
        Some(size) => Err(corrupt!(
            "the array needs {size} bytes for its shape, but has {}",
            data.size()
        )),
    }
}

/// `None` for a pickled array.
fn data_size(header: &Header) -> Option<u64> {
    Some((header.item.size()?).saturating_mul(header.layout.numel() as u64))
}

fn add_array(contents: &mut Contents, header: Header, data: Record) -> Result<Id> {
    if let Item::Number { dtype, big_endian } = header.item {
        if data.size() == 0 {
            // No later read will check the header's checksum.
            data.read_all()?;
        }
        let mut tensor = Tensor::new(dtype, header.layout, data.into())?;
        tensor.big_endian = big_endian;
        return Ok(contents.add(tensor));
    }
    contents.pickled_size += data.size() + header.descr.len() as u64;
    let graph = &mut contents.graph;
    let lengths = header.layout.shape().iter();
    let shape: Items = lengths.map(|&len| graph.add_int(len as i64)).collect();
    let args = vec![
        graph.add_str(&header.descr),
        graph.add_tuple(shape),
        Id::bool(header.is_fortran),
        graph.add(Node::Bytes(data.read_all()?.into())),
    ];
    let (callable, args) = (
        graph.add_global(OTHER_ARRAY.0, OTHER_ARRAY.1),
        graph.add_tuple(args),
    );
    Ok(graph.add(Object::new(Construction::Call, callable, args)))
}
