//! Turns the headers of a model's files into a dict of tensors.

use std::sync::Arc;

use indexmap::IndexMap;
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Id, Node};

use super::header::{Described, Header};
use super::types::TensorType;
use super::{quantized, split};
use crate::error::{corrupt, unsupported};
use crate::open::Found;
use crate::source::{Folder, Span};
use crate::tensor::Record;
use crate::{Contents, Format, Layout, Result, Tensor};

/// The magic, and a small version in either byte order.
pub(crate) fn matches(head: &[u8]) -> bool {
    let version = head.strip_prefix(b"GGUF");
    matches!(
        version,
        Some([1..=255, 0, 0, 0, ..] | [0, 0, 0, 1..=255, ..])
    )
}

pub(crate) fn read(
    contents: &mut Contents,
    source: &Span,
    beside: Option<Folder>,
) -> Result<Found> {
    let (header, mut tensors) = (Header::read(source)?, IndexMap::new());
    let others = split::other_files(source, &header, beside)?;
    add_tensors(contents, source, &header, &mut tensors)?;
    for (file, header) in &others {
        contents.files.push(file.name().to_string());
        add_tensors(contents, file, header, &mut tensors)
            .map_err(|error| error.in_file(file.name()))?;
    }
    let graph = &mut contents.graph;
    let named = |(name, value): (&str, Id)| (graph.add_str(name), value);
    let entries = tensors.into_iter().map(named).collect();
    let root = graph.add(Node::Dict(entries));
    contents.typed_metadata = Some(Arc::new(header.metadata));
    Ok(Found::new(Format::Gguf, root))
}

fn add_tensors<'a>(
    contents: &mut Contents,
    source: &Span,
    header: &'a Header,
    tensors: &mut IndexMap<&'a str, Id>,
) -> Result<()> {
    let mut ranges = Vec::with_capacity(header.tensors.len());
    for described in &header.tensors {
        let (name, offset) = (&*described.name, described.offset);
        let (dtype, layout, scheme) = stored_form(described, header.big_endian)?;
        let size = (layout.numel() * dtype.size()) as u64;
        let data = data_of(source, header, described, size)?;
        let mut tensor = Tensor::new(dtype, layout, Record::new(name, data, None).into())?;
        tensor.big_endian = header.big_endian;
        let mut value = contents.add(tensor);
        if let Some(scheme) = scheme {
            value = quantized::add(&mut contents.graph, value, scheme, &described.shape);
        }
        if tensors.insert(name, value).is_some() {
            return Err(corrupt!("two tensors are named {name:?}"));
        }
        ranges.extend((size > 0).then(|| (offset, offset + size, name)));
    }
    ranges.sort_unstable();
    match ranges.windows(2).find(|pair| pair[1].0 < pair[0].1) {
        Some([(.., first), (.., second)]) => Err(corrupt!(
            "the data of tensor {second:?} overlaps that of {first:?}"
        )),
        _ => Ok(()),
    }
}

/// A quantized tensor is stored as rows of bytes, and has the name of its scheme.
fn stored_form(
    described: &Described,
    big_endian: bool,
) -> Result<(DType, Layout, Option<&'static str>)> {
    let (tensor, code) = (&described.name, described.type_code);
    let layout = Layout::row_major(described.shape.clone())?;
    match TensorType::from_code(code) {
        None => Err(unsupported!(
            "tensor {tensor:?} has the GGUF type {code}, which is unknown or was withdrawn"
        )),
        Some(TensorType::Plain(dtype)) => Ok((dtype, layout, None)),
        // Writers disagree on which fields of a block they swap.
        Some(TensorType::Blocks { name, .. }) if big_endian => Err(unsupported!(
            "tensor {tensor:?} is quantized as {name} in a big-endian GGUF file; \
             convert the file to little-endian first"
        )),
        Some(TensorType::Blocks { name, values, size }) => {
            let mut shape = described.shape.clone();
            let row = shape.last_mut().filter(|row| row.is_multiple_of(values));
            let row = row.ok_or_else(|| {
                corrupt!("the rows of tensor {tensor:?} are not whole {name} blocks of {values}")
            })?;
            *row = *row / values * size;
            Ok((DType::UInt8, Layout::row_major(shape)?, Some(name)))
        }
    }
}

fn data_of(source: &Span, header: &Header, described: &Described, size: u64) -> Result<Span> {
    let (name, alignment) = (&described.name, header.alignment);
    if !described.offset.is_multiple_of(alignment) {
        return Err(corrupt!(
            "the data of tensor {name:?} is not aligned to {alignment} bytes"
        ));
    }
    let start = header.data_start.saturating_add(described.offset);
    match start.saturating_add(size).saturating_sub(source.size()) {
        _ if size == 0 => source.slice(0, 0),
        0 => source.slice(start, size),
        lacking => Err(corrupt!(
            "the file is truncated: tensor {name:?} ends {lacking} bytes past its end"
        )),
    }
}
