use std::cmp::Reverse;

use serde_json::{Map, json};
use tensorkeep_kernels::DType;
use tensorkeep_pickle::Id;

use super::{DTYPES, METADATA_KEY, MOST_HEADER};
use crate::error::invalid;
use crate::output::{Piece, Sequence, check_growth};
use crate::{Contents, Entry, Metadata, Result, Storage, Tensor};

/// As [`draft`], for a dict of tensors by name.
pub fn draft_dict(contents: &Contents, dict: Id, cast: Option<DType>) -> Result<Sequence> {
    let named = |&(key, value): &(Id, Id)| {
        Some((
            contents.graph.str(key)?.into(),
            contents.entry(value)?.clone(),
        ))
    };
    let entries = contents
        .graph
        .entries(dict)
        .and_then(|entries| entries.iter().map(named).collect());
    let entries: Vec<_> = entries
        .ok_or_else(|| invalid!("safetensors holds only tensors, under names that are text"))?;
    let is_listed = contents.lists_metadata || !contents.metadata.is_empty();
    lay_out(&entries, is_listed.then_some(&contents.metadata), cast)
}

/// The file that holds these tensors, with the real floating-point ones cast to `cast`.
///
/// The header keeps the given order. The data is widest first, which aligns every tensor.
pub fn draft(
    entries: &[(String, Entry)],
    metadata: &Metadata,
    cast: Option<DType>,
) -> Result<Sequence> {
    lay_out(entries, (!metadata.is_empty()).then_some(metadata), cast)
}

fn lay_out(
    entries: &[(String, Entry)],
    metadata: Option<&Metadata>,
    cast: Option<DType>,
) -> Result<Sequence> {
    let tensors: Vec<_> = entries
        .iter()
        .map(|(_, entry)| (&entry.tensor, entry.dtype_after(cast)))
        .collect();
    let mut order: Vec<_> = (0..tensors.len()).collect();
    order.sort_by_key(|&index| Reverse(tensors[index].1.size()));
    let (mut offsets, mut end) = (vec![[0; 2]; tensors.len()], 0_u64);
    for &index in &order {
        let (tensor, dtype) = tensors[index];
        offsets[index] = [end, end.saturating_add(tensor.size_as(dtype) as u64)];
        end = offsets[index][1];
    }
    check_growth(tensors.iter().copied())?;

    let mut header = Map::new();
    if let Some(metadata) = metadata {
        header.insert(METADATA_KEY.into(), json!(metadata));
    }
    for (((name, _), &(tensor, dtype)), offsets) in entries.iter().zip(&tensors).zip(offsets) {
        let (code, shape) = describe(name, tensor, dtype)?;
        let described = json!({"dtype": code, "shape": shape, "data_offsets": offsets});
        if name == METADATA_KEY || header.insert(name.clone(), described).is_some() {
            return Err(invalid!(
                "safetensors cannot hold a tensor named {name:?}: the name is taken"
            ));
        }
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    if header.len() as u64 > MOST_HEADER {
        return Err(invalid!(
            "safetensors cannot hold a header of {} bytes; write shards",
            header.len()
        ));
    }

    let mut file = Sequence::default();
    file.put(&(header.len() as u64).to_le_bytes());
    file.put(&header);
    for (tensor, dtype) in order.into_iter().map(|index| tensors[index]) {
        file.push(Piece::tensor(tensor.clone(), dtype)?);
    }
    Ok(file)
}

fn describe(name: &str, tensor: &Tensor, dtype: DType) -> Result<(&'static str, Vec<usize>)> {
    let refuse = |what: &str| invalid!("safetensors cannot hold {name:?}: it {what}");
    if matches!(tensor.storage(), Storage::Absent) {
        return Err(refuse("is a meta tensor, which has no data"));
    }
    let known = DTYPES.iter().find(|&&(_, known)| known == dtype);
    let (code, _) =
        known.ok_or_else(|| refuse(&format!("has the dtype {dtype}, which the format lacks")))?;
    let mut shape = tensor.layout().shape().to_vec();
    if dtype == DType::Float4E2M1FnX2 {
        *shape
            .last_mut()
            .ok_or_else(|| refuse("is a packed pair with no dimension"))? *= 2;
    }
    Ok((code, shape))
}
