use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use tensorkeep_kernels::DType;
use tensorkeep_pickle::Node;

use super::{DTYPES, METADATA_KEY, MOST_HEADER};
use crate::error::{corrupt, over_limit, unsupported};
use crate::open::Found;
use crate::source::Span;
use crate::tensor::Record;
use crate::{Contents, Format, Layout, Metadata, Result, Tensor};

#[derive(Deserialize)]
struct Described {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// A plausible length, then the start of a JSON object.
pub(crate) fn matches(head: &[u8]) -> bool {
    matches!(head, [_, _, _, _, _, 0, 0, 0, json @ ..] if json.trim_ascii_start().starts_with(b"{"))
}

pub(crate) fn read(contents: &mut Contents, source: &Span) -> Result<Found> {
    let (tensors, metadata, data_order) = read_tensors(source)?;
    contents.lists_metadata = metadata.is_some();
    contents.metadata.extend(metadata.unwrap_or_default());
    contents.data_order = data_order;
    let entries = tensors
        .into_iter()
        .map(|(name, tensor)| (contents.graph.add_str(&name), contents.add(tensor)))
        .collect();
    Ok(Found::new(
        Format::Safetensors,
        contents.graph.add(Node::Dict(entries)),
    ))
}

/// The tensors in the header's order, the metadata, and the tensors' indices in the data's order.
type Header = (IndexMap<String, Tensor>, Option<Metadata>, Vec<usize>);

pub(crate) fn read_tensors(source: &Span) -> Result<Header> {
    let header_size = u64::from_le_bytes(source.read_array(0)?);
    if header_size > MOST_HEADER {
        return Err(over_limit!(
            "the safetensors header declares {header_size} bytes; the limit is {MOST_HEADER}"
        ));
    }
    let (json, data) = (
        source.slice(8, header_size)?.read_all()?,
        source.skip(8 + header_size)?,
    );
    let header: IndexMap<String, &RawValue> = serde_json::from_slice(&json)
        .map_err(|error| corrupt!("the safetensors header is malformed: {error}"))?;

    let (mut tensors, mut metadata, mut ranges) =
        (IndexMap::with_capacity(header.len()), None, Vec::new());
    for (name, json) in &header {
        let malformed = |error| corrupt!("the header entry {name:?} is malformed: {error}");
        if name == METADATA_KEY {
            metadata = serde_json::from_str(json.get()).map_err(malformed)?;
        } else {
            let described: Described = serde_json::from_str(json.get()).map_err(malformed)?;
            ranges.push((described.data_offsets, tensors.len(), name));
            tensors.insert(name.clone(), tensor(name, described, &data)?);
        }
    }
    ranges.sort_unstable();
    let data_order = ranges.iter().map(|&(_, index, _)| index).collect();
    let mut covered = 0;
    for ((start, end), _, name) in ranges {
        if start != covered {
            let fault = if start < covered {
                "overlaps another"
            } else {
                "follows a gap"
            };
            return Err(corrupt!("the data of tensor {name:?} {fault}"));
        }
        covered = end;
    }
    match data.size() - covered {
        0 => Ok((tensors, metadata, data_order)),
        extra => Err(corrupt!("{extra} trailing bytes belong to no tensor")),
    }
}

fn tensor(name: &str, described: Described, data: &Span) -> Result<Tensor> {
    let Described {
        dtype: code,
        mut shape,
        data_offsets: (start, end),
    } = described;
    let Some(&(_, dtype)) = DTYPES.iter().find(|(known, _)| *known == code) else {
        return Err(unsupported!(
            "tensor {name:?} has the dtype {code:?}, which torch and NumPy lack"
        ));
    };
    if dtype == DType::Float4E2M1FnX2 {
        match shape.last_mut() {
            Some(last) if last.is_multiple_of(2) => *last /= 2,
            _ => {
                return Err(unsupported!(
                    "the F4 tensor {name:?} has shape {shape:?}, whose rows are not whole bytes"
                ));
            }
        }
    }
    let layout = Layout::row_major(shape.into())?;
    let size = (layout.numel() * dtype.size()) as u64;
    if end.checked_sub(start) != Some(size) {
        return Err(corrupt!(
            "tensor {name:?} needs {size} bytes for its shape, but spans {start} to {end}"
        ));
    }
    if end > data.size() {
        return Err(corrupt!(
            "the file is truncated: tensor {name:?} ends {} bytes past its end",
            end - data.size()
        ));
    }
    Tensor::new(
        dtype,
        layout,
        Record::new(name, data.slice(start, size)?, None).into(),
    )
}
