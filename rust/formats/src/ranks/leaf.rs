//! What one rank's pickle says of a tensor: a plain one, a `DTensor` or a `ShardedTensor`.

use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Graph, Id};

use super::placement::{Cut, Sharding};
use crate::error::{corrupt, unsupported};
use crate::tensor::Dimensions;
use crate::torch::{RETYPE, count, dimensions, dtype};
use crate::{Contents, Entry, Result, Tensor};

/// No real mesh has more dimensions, nor a rank more shards of one tensor.
const MOST_MESH_DIMENSIONS: usize = 64;
const MOST_LOCAL_SHARDS: usize = 1 << 12;

/// What all ranks must say alike of a tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Outline {
    pub dtype: DType,
    pub shape: Dimensions,
    /// Only of a `DTensor`.
    pub sharding: Option<Sharding>,
}

pub struct Shard {
    pub tensor: Tensor,
    /// A `DTensor`'s coordinate on its mesh. For others, the first index in each dimension.
    pub place: Dimensions,
    /// The rank whose file it is in.
    pub rank: usize,
}

pub struct Leaf {
    pub outline: Outline,
    pub shards: Vec<Shard>,
    pub requires_grad: bool,
    pub location: Option<Box<str>>,
    /// The rank that saved it, and a number of ranks that the job had at least, if it records them.
    pub saved_by: Option<usize>,
    pub least_world_size: Option<usize>,
}

#[derive(Clone, Copy)]
enum Class {
    DTensor,
    ShardedTensor,
}

fn class_of(graph: &Graph, id: Id) -> Option<Class> {
    match graph.global(id)? {
        (module, _) if !module.starts_with("torch.distributed.") => None,
        (_, "DTensor") => Some(Class::DTensor),
        (_, "ShardedTensor") => Some(Class::ShardedTensor),
        _ => None,
    }
}

pub fn has_sharded_tensors(graph: &Graph) -> bool {
    graph.ids_from(0).any(|id| class_of(graph, id).is_some())
}

/// An attribute, whether the object keeps it in its dict or in a slot.
fn field(graph: &Graph, object: Id, name: &str) -> Option<Id> {
    field_in(graph, graph.object(object)?.state?, name)
}

fn field_in(graph: &Graph, state: Id, name: &str) -> Option<Id> {
    let tables = graph
        .sequence(state)
        .unwrap_or(std::slice::from_ref(&state));
    let entries = |&table: &Id| graph.entries(table).unwrap_or_default().iter().take(64);
    let mut fields = tables.iter().take(2).flat_map(entries);
    Some(fields.find(|(key, _)| graph.str(*key) == Some(name))?.1)
}

/// The function that a call names, and its arguments.
fn call(graph: &Graph, id: Id) -> Option<((&str, &str), &[Id])> {
    let call = graph.object(id)?;
    Some((graph.global(call.callable)?, graph.sequence(call.args)?))
}

/// The values of a tensor or a parameter that has data, whatever attributes it has.
pub fn dense(contents: &Contents, id: Id) -> Option<&Entry> {
    let inner = match call(&contents.graph, id) {
        Some((RETYPE, &[inner, ..])) => inner,
        Some(((_, name), &[inner, ..])) if name.starts_with("_rebuild_parameter") => inner,
        _ => id,
    };
    let entry = contents.entry(inner)?;
    entry.tensor.storage().size().map(|_| entry)
}

/// Reads the tensors of one rank's file.
pub struct Leaves<'a> {
    pub contents: &'a Contents,
    pub rank: usize,
}

impl Leaves<'_> {
    /// `None` if the value is no tensor. `name` is only called for an error.
    pub fn get(&self, id: Id, name: &dyn Fn() -> String) -> Result<Option<Leaf>> {
        let graph = &self.contents.graph;
        if let Some(entry) = self.contents.entry(id) {
            return Ok(Some(self.plain(entry)));
        }
        let Some((RETYPE, &[inner, class, state])) = call(graph, id) else {
            return Ok(None);
        };
        let Some(class) = class_of(graph, class) else {
            return Ok(None);
        };
        let malformed = || {
            let name = name();
            corrupt!("the description of the sharded tensor {name:?} is malformed")
        };
        let Some((_, &[_, kind, shape, .., requires_grad])) = call(graph, inner) else {
            return Err(malformed());
        };
        let mut leaf = Leaf {
            outline: Outline {
                dtype: dtype(graph, kind)?,
                shape: dimensions(graph, shape).ok_or_else(malformed)?,
                sharding: None,
            },
            shards: Vec::new(),
            requires_grad: requires_grad == Id::TRUE,
            location: None,
            saved_by: None,
            least_world_size: None,
        };
        let locals = match class {
            Class::DTensor => {
                let spec = field_in(graph, state, "_spec").ok_or_else(malformed)?;
                refuse_other_placements(graph, spec, name)?;
                self.of_dtensor(&mut leaf, state, spec)
            }
            Class::ShardedTensor => self.of_sharded_tensor(&mut leaf, state),
        };
        for (local, place) in locals.ok_or_else(malformed)? {
            let entry = dense(self.contents, local).ok_or_else(|| {
                let name = name();
                unsupported!("the shards of {name:?} are no plain tensors with data")
            })?;
            leaf.location.clone_from(&entry.location);
            leaf.shards.push(self.shard(entry, place));
        }
        Ok(Some(leaf))
    }

    fn shard(&self, entry: &Entry, place: Dimensions) -> Shard {
        Shard {
            tensor: entry.tensor.clone(),
            place,
            rank: self.rank,
        }
    }

    /// Every rank holds all of a plain tensor.
    fn plain(&self, entry: &Entry) -> Leaf {
        let shape = entry.tensor.layout().shape();
        Leaf {
            outline: Outline {
                dtype: entry.tensor.dtype(),
                shape: shape.into(),
                sharding: None,
            },
            shards: vec![self.shard(entry, shape.iter().map(|_| 0).collect())],
            requires_grad: entry.requires_grad,
            location: entry.location.clone(),
            saved_by: None,
            least_world_size: None,
        }
    }

    /// Completes the leaf, and gives the local tensor with its place, unless it is off the mesh.
    fn of_dtensor(&self, leaf: &mut Leaf, state: Id, spec: Id) -> Option<Vec<(Id, Dimensions)>> {
        let graph = &self.contents.graph;
        let mesh = field(graph, spec, "mesh")?;
        let sizes = self.mesh_shape(mesh).filter(|sizes| !sizes.contains(&0))?;
        let cuts = cuts(graph, spec, sizes.len(), leaf.outline.shape.len())?;
        let ranks = field(graph, mesh, "_flatten_rank_map")
            .or_else(|| field(graph, mesh, "_flatten_mesh_list"));
        let last_rank = ranks.and_then(|ranks| count(graph, *graph.sequence(ranks)?.last()?));
        leaf.least_world_size = last_rank.map(|last| last + 1);
        leaf.saved_by = field(graph, mesh, "_rank").and_then(|rank| count(graph, rank));
        let mut locals = Vec::new();
        let coordinate = field(graph, mesh, "_coordinate_on_dim")?;
        if coordinate != Id::NONE {
            let place = dimensions(graph, coordinate)?;
            if place.len() != sizes.len() || place.iter().zip(&sizes).any(|(at, len)| at >= len) {
                return None;
            }
            locals.push((field_in(graph, state, "_local_tensor")?, place));
        }
        leaf.outline.sharding = Some(Sharding { mesh: sizes, cuts });
        Some(locals)
    }

    /// Up to torch 2.9 a mesh has a tensor of ranks. Later ones have a layout, in either of two forms.
    fn mesh_shape(&self, mesh: Id) -> Option<Dimensions> {
        let graph = &self.contents.graph;
        if let Some(ranks) = field(graph, mesh, "mesh") {
            return Some(self.contents.entry(ranks)?.tensor.layout().shape().into());
        }
        let layout = field(graph, mesh, "_layout")?;
        let axes = field(graph, layout, "axes").or_else(|| field(graph, layout, "shape"))?;
        let size = |&axis: &Id| {
            let factors = field(graph, axis, "shape").unwrap_or(axis);
            count(graph, factors).or_else(|| {
                let factors = dimensions(graph, factors)?;
                factors.into_iter().try_fold(1, usize::checked_mul)
            })
        };
        let axes = graph.sequence(axes).unwrap_or(std::slice::from_ref(&axes));
        (axes.len() <= MOST_MESH_DIMENSIONS).then(|| axes.iter().map(size).collect())?
    }

    /// Completes the leaf, and gives the local tensors with their places.
    fn of_sharded_tensor(&self, leaf: &mut Leaf, state: Id) -> Option<Vec<(Id, Dimensions)>> {
        let graph = &self.contents.graph;
        let &[shards, _, group, ..] = graph.sequence(state)? else {
            return None;
        };
        let number = |name| count(graph, field(graph, group, name)?);
        leaf.saved_by = number("global_rank");
        leaf.least_world_size = number("global_world_size");
        let local = |&shard: &Id| {
            let offsets = field(graph, field(graph, shard, "metadata")?, "shard_offsets")?;
            let place = dimensions(graph, offsets)?;
            let local = field(graph, shard, "tensor")?;
            (place.len() == leaf.outline.shape.len()).then_some((local, place))
        };
        let shards = graph.sequence(shards)?;
        (shards.len() <= MOST_LOCAL_SHARDS).then(|| shards.iter().map(local).collect())?
    }
}

fn placements(graph: &Graph, spec: Id) -> Option<&[Id]> {
    let placements = graph.sequence(field(graph, spec, "placements")?)?;
    (placements.len() <= MOST_MESH_DIMENSIONS).then_some(placements)
}

fn class_name(graph: &Graph, object: Id) -> Option<&str> {
    let (_, name) = graph.global(graph.object(object)?.callable)?;
    Some(name.trim_start_matches('_'))
}

fn refuse_other_placements(graph: &Graph, spec: Id, name: &dyn Fn() -> String) -> Result<()> {
    let placements = placements(graph, spec).unwrap_or_default().iter();
    let mut classes = placements.filter_map(|&placement| class_name(graph, placement));
    match classes.find(|class| !matches!(*class, "Replicate" | "Shard" | "StridedShard")) {
        Some(class) => Err(unsupported!(
            "the DTensor {:?} has the placement {class:?}, which is not joined; \
             redistribute it to Shard or Replicate before saving",
            name()
        )),
        None => Ok(()),
    }
}

fn cuts(graph: &Graph, spec: Id, mesh_dimensions: usize, ndim: usize) -> Option<Vec<Cut>> {
    let placements = placements(graph, spec).filter(|all| all.len() == mesh_dimensions)?;
    let mut cuts = Vec::new();
    for (mesh_dimension, &placement) in placements.iter().enumerate() {
        let parts = match class_name(graph, placement)? {
            "Replicate" => continue,
            "Shard" => 1,
            _ => count(graph, field(graph, placement, "split_factor")?).filter(|&n| n > 0)?,
        };
        let signed = graph.int(field(graph, placement, "dim")?)?;
        let dimension = usize::try_from(if signed < 0 {
            signed + ndim as i64
        } else {
            signed
        });
        cuts.push(Cut {
            mesh_dimension,
            dimension: dimension.ok().filter(|&dimension| dimension < ndim)?,
            parts,
        });
    }
    // A spec may list, for each dimension of the tensor, the order in which the mesh cuts it.
    let listed = field(graph, spec, "shard_order").and_then(|order| graph.sequence(order));
    let mut order = Vec::new();
    for &entry in listed.unwrap_or_default().iter().take(ndim) {
        let fields = graph.object(entry).map_or(entry, |named| named.args);
        order.extend(dimensions(graph, *graph.sequence(fields)?.get(1)?)?);
    }
    if cuts.iter().all(|cut| cut.parts == 1) {
        cuts.sort_by_key(|cut| order.iter().position(|&at| at == cut.mesh_dimension));
    }
    Some(cuts)
}
