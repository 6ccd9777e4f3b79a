//! Puts the state dict together, with the names, order and dtypes that DeepSpeed gives it.

use std::sync::Arc;

use indexmap::IndexMap;
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Id, Node};

use super::flat::Flat;
use super::states::{ModelState, OptimizerState};
use crate::error::corrupt;
use crate::tensor::{Chunk, Dimensions, Joined};
use crate::{Contents, Error, Layout, Result, Storage, Tensor};

type Weights = IndexMap<String, Tensor>;

/// `fragments` are each rank's frozen parameters, and `ranks` has at least one state.
pub fn state_dict(
    contents: &mut Contents,
    model: &ModelState,
    fragments: &[Weights],
    ranks: &[OptimizerState],
) -> Result<Id> {
    let mut weights = Weights::new();
    for (name, buffer) in &model.buffers {
        let is_cast = buffer.dtype().is_float() && buffer.dtype().is_castable();
        let dtype = if is_cast {
            DType::Float32
        } else {
            buffer.dtype()
        };
        weights.insert(name.clone(), copy_as(name, buffer, dtype)?);
    }
    for (name, shape) in &model.outline.frozen {
        let parts = fragments.iter().map(|of_rank| of_rank.get(name));
        let parts = parts.collect::<Option<Vec<_>>>();
        let parts = parts.ok_or_else(|| corrupt!("the frozen parameter {name:?} is missing"))?;
        let weight = match parts[..] {
            [whole] if !ranks[0].is_stage_3 => copy_as(name, whole, whole.dtype())?,
            _ => {
                let parts = parts.into_iter().map(|part| Flat::new([part]));
                interleaved(name, shape, &parts.collect::<Result<Vec<_>>>()?, 0)?.0
            }
        };
        weights.insert(name.clone(), weight);
    }
    if ranks[0].is_stage_3 {
        add_by_parameter(&mut weights, model, ranks)?;
    } else {
        add_by_group(&mut weights, model, ranks)?;
    }

    let mut leaves: IndexMap<_, _> = (weights.into_iter())
        .map(|(name, weight)| (name, contents.add(weight)))
        .collect();
    for (name, first_name) in &model.ties {
        if let Some(&leaf) = leaves.get(first_name) {
            leaves.insert(name.clone(), leaf);
        }
    }
    let graph = &mut contents.graph;
    let entries = leaves
        .iter()
        .map(|(name, &leaf)| (graph.add_str(name), leaf));
    let dict = Node::Dict(entries.collect());
    Ok(graph.add(dict))
}

/// A row-major tensor with a storage of its own, whatever else the view's storage holds.
fn copy_as(name: &str, view: &Tensor, dtype: DType) -> Result<Tensor> {
    let shape = view.layout().shape();
    let (region, layout) = (
        shape.iter().map(|&len| 0..len),
        Layout::row_major(shape.into())?,
    );
    let chunk = Chunk::of(region.collect(), view.clone(), Vec::new());
    let joined = Joined::new(name, dtype, layout.clone(), vec![chunk])?;
    Tensor::new(dtype, layout, Storage::Joined(Arc::new(joined)))
}

fn numel(shape: &Dimensions) -> Result<usize> {
    Ok(Layout::row_major(shape.clone())?.numel())
}

fn misfit(what: &str, listed: usize, held: usize) -> Error {
    corrupt!(
        "the model's state calls for {listed} {what}, but the optimizer's files hold {held}; \
         they may be of different saves"
    )
}

/// Stages 1 and 2 lay a group's parameters end to end, and give each rank one stretch of that.
fn add_by_group(weights: &mut Weights, model: &ModelState, ranks: &[OptimizerState]) -> Result<()> {
    let (groups, first) = (&model.outline.groups, &ranks[0]);
    if groups.len() != first.partitions.len() {
        return Err(misfit("groups", groups.len(), first.partitions.len()));
    }
    for (index, group) in groups.iter().enumerate() {
        let flat = Flat::new(ranks.iter().map(|rank| &rank.partitions[index]))?;
        let paddings = match first.paddings.as_ref().map(|all| all.get(index)) {
            None => vec![0; group.len()],
            Some(Some(paddings)) if paddings.len() == group.len() => paddings.clone(),
            Some(other) => return Err(misfit("paddings", group.len(), other.map_or(0, Vec::len))),
        };
        let (mut ranges, mut end) = (Vec::new(), 0_usize);
        for ((_, shape), padding) in group.iter().zip(paddings) {
            let range = end..end.saturating_add(numel(shape)?);
            end = range.end.saturating_add(padding);
            ranges.push(range);
        }
        // A group is padded to a multiple of twice the ranks, and some versions save that padding.
        let alignment = 2 * ranks.len();
        if end.div_ceil(alignment) != flat.len().div_ceil(alignment) {
            return Err(misfit("elements in a group", end, flat.len()));
        }
        for ((name, shape), range) in group.iter().zip(ranges) {
            let mut pieces = Vec::new();
            flat.cut(range, &mut pieces)?;
            weights.insert(name.clone(), flat.parameter(name, shape, pieces)?);
        }
    }
    Ok(())
}

/// Stage 3 gives each rank an equal share of every parameter, and lays a rank's shares end to end.
fn add_by_parameter(
    weights: &mut Weights,
    model: &ModelState,
    ranks: &[OptimizerState],
) -> Result<()> {
    let flats = ranks.iter().map(|rank| Flat::new(&rank.partitions));
    let flats = flats.collect::<Result<Vec<_>>>()?;
    let (parameters, mut listed) = (model.outline.groups.iter().flatten(), 0_usize);
    for (_, shape) in parameters.clone() {
        listed = listed.saturating_add(numel(shape)?.div_ceil(ranks.len()));
    }
    if let Some(flat) = flats.iter().find(|flat| flat.len() != listed) {
        return Err(misfit("elements on each rank", listed, flat.len()));
    }
    let mut start = 0;
    for (name, shape) in parameters {
        let (weight, share) = interleaved(name, shape, &flats, start)?;
        weights.insert(name.clone(), weight);
        start += share;
    }
    Ok(())
}

/// The parameter whose shares begin at `start` on each rank, and the length of a share.
fn interleaved(
    name: &str,
    shape: &Dimensions,
    ranks: &[Flat],
    start: usize,
) -> Result<(Tensor, usize)> {
    let (mut left, mut pieces) = (numel(shape)?, Vec::new());
    let share = left.div_ceil(ranks.len());
    for rank in ranks {
        // The last shares end in padding, or are nothing else.
        let len = share.min(left);
        rank.cut(start..start + len, &mut pieces)?;
        left -= len;
    }
    Ok((ranks[0].parameter(name, shape, pieces)?, share))
}
