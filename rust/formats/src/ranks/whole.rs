//! Makes one tensor of the shards that all ranks saved of it.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::leaf::{Outline, Shard};
use super::placement::{Runs, Sharding, len_of};
use crate::error::{corrupt, over_limit};
use crate::tensor::{Chunk, Joined};
use crate::{ErrorKind, Layout, Result, Storage, Tensor};

/// The shards of one checkpoint may fall into this many pieces more than there are shards.
const MOST_FURTHER_PIECES: usize = 1 << 19;

type Region = Vec<Range<usize>>;

#[derive(Default)]
pub struct Joiner {
    further_pieces: usize,
}

impl Joiner {
    pub fn join(&mut self, name: &str, outline: &Outline, shards: &[Shard]) -> Result<Tensor> {
        let layout = Layout::row_major(outline.shape.clone())?;
        // For each box of indices, the first piece that holds it and the replicas yet to compare.
        let mut boxes = IndexMap::<Region, (usize, Tensor, Vec<Tensor>)>::new();
        for (shard, held) in shards.iter().zip(held_by(name, outline, shards)?) {
            for (region, piece) in self.pieces(&shard.tensor, &held)? {
                let Some((first_rank, first, replicas)) = boxes.get_mut(&region) else {
                    boxes.insert(region, (shard.rank, piece, Vec::new()));
                    continue;
                };
                match first.agrees_unread(&piece) {
                    Some(true) => {}
                    None => replicas.push(piece),
                    Some(false) => {
                        return Err(corrupt!(
                            "the replicas of tensor {name:?} differ between ranks {first_rank} and {}; \
                             the files may be of different saves",
                            shard.rank
                        ));
                    }
                }
            }
        }
        let chunks = boxes.into_iter();
        let chunks = chunks.map(|(region, (_, view, replicas))| Chunk::of(region, view, replicas));
        let joined = Joined::new(name, outline.dtype, layout.clone(), chunks.collect())?;
        Tensor::new(outline.dtype, layout, Storage::Joined(Arc::new(joined)))
    }

    /// Cuts a shard into views that are each one box of the whole tensor.
    fn pieces(&mut self, shard: &Tensor, held: &[Runs]) -> Result<Vec<(Region, Tensor)>> {
        if shard.layout().numel() == 0 {
            return Ok(Vec::new());
        }
        let count = held.iter().map(Vec::len).fold(1, usize::saturating_mul);
        self.further_pieces = self.further_pieces.saturating_add(count - 1);
        if self.further_pieces > MOST_FURTHER_PIECES {
            return Err(over_limit!(
                "the strided shards have more than the limit of {MOST_FURTHER_PIECES} pieces"
            ));
        }
        let mut pieces = vec![(Region::new(), shard.clone())];
        for (dimension, runs) in held.iter().enumerate() {
            for (region, piece) in std::mem::take(&mut pieces) {
                let mut start = 0;
                for run in runs {
                    let layout = piece.layout().narrow(dimension, start, run.len(), 1)?;
                    let region = region.iter().chain([run]).cloned().collect();
                    pieces.push((region, piece.view(piece.dtype(), layout)?));
                    start += run.len();
                }
            }
        }
        Ok(pieces)
    }
}

/// For each shard, its indices in each dimension.
fn held_by(name: &str, outline: &Outline, shards: &[Shard]) -> Result<Vec<Vec<Runs>>> {
    let (dtype, shape) = (outline.dtype, &outline.shape);
    let held = match &outline.sharding {
        Some(sharding) => held_on_mesh(name, sharding, shape, shards)?,
        None => shards.iter().map(held_from_offsets).collect(),
    };
    let is_misfit = |(shard, held): &(&Shard, &Vec<Runs>)| {
        !fits(shard, held) || (shard.tensor.dtype() != dtype && shard.tensor.layout().numel() > 0)
    };
    match shards.iter().zip(&held).find(is_misfit) {
        Some((Shard { tensor, rank, .. }, held)) => Err(corrupt!(
            "rank {rank} holds {} of shape {:?} of the {dtype} tensor {name:?} of shape {shape:?}, \
             where its place calls for {:?}",
            tensor.dtype(),
            tensor.layout().shape(),
            held.iter().map(len_of).collect::<Vec<_>>()
        )),
        None => Ok(held),
    }
}

fn held_from_offsets(shard: &Shard) -> Vec<Runs> {
    let runs = |(&start, &len): (&usize, &usize)| {
        Vec::from_iter((len > 0).then_some(start..start.saturating_add(len)))
    };
    let lens = shard.tensor.layout().shape();
    let held = shard.place.iter().zip(lens).map(runs);
    held.collect()
}

fn held_on_mesh(
    name: &str,
    sharding: &Sharding,
    shape: &[usize],
    shards: &[Shard],
) -> Result<Vec<Vec<Runs>>> {
    let places: HashSet<_> = shards.iter().map(|shard| &shard.place).collect();
    let mesh = &sharding.mesh;
    if places.len() < mesh.iter().copied().fold(1, usize::saturating_mul) {
        return Err(ErrorKind::Incomplete(format!(
            "the checkpoint is incomplete: a rank is missing, since the files hold only {} of the \
             places on the mesh {mesh:?} of tensor {name:?}",
            places.len()
        ))
        .into());
    }
    let held_under = |sharding: &Sharding| -> Result<Vec<_>> {
        let places = shards.iter().map(|shard| &shard.place);
        places.map(|place| sharding.runs(shape, place)).collect()
    };
    if let Some(reordered) = sharding.reordered() {
        let held = held_under(&reordered)?;
        if (shards.iter().zip(&held)).all(|(shard, held)| fits(shard, held)) {
            return Ok(held);
        }
    }
    held_under(sharding)
}

/// An empty shard may have any shape.
fn fits(shard: &Shard, held: &[Runs]) -> bool {
    let layout = shard.tensor.layout();
    if layout.numel() == 0 {
        return held.iter().any(Vec::is_empty);
    }
    held.iter().map(len_of).eq(layout.shape().iter().copied())
}
