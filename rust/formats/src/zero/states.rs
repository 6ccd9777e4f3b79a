//! What consolidation needs of DeepSpeed's model files and optimizer files.

use std::collections::HashSet;

use indexmap::IndexMap;
use tensorkeep_pickle::{Graph, Id, Node};

use super::names::{rank_of_record, refusal};
use crate::error::{corrupt, unsupported};
use crate::ranks::RankFile;
use crate::tensor::Dimensions;
use crate::torch::{count, dimensions};
use crate::{Contents, Result, Storage, Tensor};

/// Bounds the text that shared references can turn a small file into.
const LONGEST_NAME: usize = 4096;

/// A value under a key, unless that is `None`.
fn given(graph: &Graph, dict: Id, key: &str) -> Option<Id> {
    graph.get(dict, key).filter(|&value| value != Id::NONE)
}

fn number(graph: &Graph, dict: Id, key: &str) -> Option<usize> {
    count(graph, graph.get(dict, key)?)
}

fn text(graph: &Graph, id: Id) -> Option<&str> {
    graph.str(id).filter(|text| text.len() <= LONGEST_NAME)
}

/// A tensor, which may be saved as a parameter or have attributes.
fn tensor(contents: &Contents, id: Id) -> Option<Tensor> {
    crate::ranks::dense(contents, id).map(|entry| entry.tensor.clone())
}

/// The values of a dict by their names. A dict that is not there is empty.
fn named<T>(
    graph: &Graph,
    dict: Option<Id>,
    value: impl Fn(Id) -> Option<T>,
) -> Option<IndexMap<String, T>> {
    let entries = dict
        .map_or(Some(&[][..]), |dict| graph.entries(dict))?
        .iter();
    entries
        .map(|&(key, id)| Some((text(graph, key)?.into(), value(id)?)))
        .collect()
}

/// What is the same in the model files of all ranks of one save.
#[derive(PartialEq)]
pub struct Outline {
    /// The trained parameters, group by group, in the order of their data.
    pub groups: Vec<Vec<(String, Dimensions)>>,
    pub frozen: IndexMap<String, Dimensions>,
    world_size: Option<usize>,
    steps: Option<usize>,
}

pub struct ModelState {
    pub outline: Outline,
    pub buffers: IndexMap<String, Tensor>,
    /// Whole in stage 2, and this rank's partitions in stage 3.
    pub frozen: IndexMap<String, Tensor>,
    /// For each further name of a tied parameter, its first name.
    pub ties: IndexMap<String, String>,
}

impl ModelState {
    pub fn new(file: &RankFile) -> Result<Self> {
        let (graph, root, name) = (&file.contents.graph, file.root, &file.name);
        // Sequence parallelism counts in `mp_world_size` too, so the degrees decide where there are any.
        let degrees = given(graph, root, "checkpoint_parallel_dimensions");
        let degree = |key| degrees.and_then(|degrees| number(graph, degrees, key));
        let has_experts = ["ds_autoep_layers", "autoep_layers"]
            .into_iter()
            .filter_map(|key| graph.sequence(graph.get(root, key)?))
            .any(|layers| !layers.is_empty());
        if has_experts {
            return Err(refusal("experts", name));
        } else if degree("pp_degree") > Some(1) {
            return Err(refusal("pipeline parallelism", name));
        } else if degree("tp_degree").or(number(graph, root, "mp_world_size")) > Some(1) {
            return Err(refusal("tensor parallelism", name));
        }
        let groups = given(graph, root, "param_shapes").and_then(|id| graph.sequence(id));
        let groups = groups.ok_or_else(|| {
            unsupported!(
                "{name:?} lists no partitioned parameters, so it was saved without ZeRO or by a very \
                 old DeepSpeed; open that file, whose weights are under \"module\""
            )
        })?;
        Self::parse(file, groups)
            .ok_or_else(|| corrupt!("{name:?} is no sound model state of DeepSpeed"))
    }

    fn parse(RankFile { contents, root, .. }: &RankFile, groups: &[Id]) -> Option<Self> {
        let graph = &contents.graph;
        let get = |key| given(graph, *root, key);
        let shapes = |dict| named(graph, dict, |shape| dimensions(graph, shape));
        let (mut trained, mut seen) = (Vec::new(), HashSet::new());
        for &group in groups {
            let group = shapes(Some(group))?;
            if !group.keys().all(|name| seen.insert(name.clone())) {
                return None;
            }
            trained.push(group.into_iter().collect());
        }
        let buffer_names = graph.sequence(get("buffer_names")?)?.iter();
        let buffer_names: HashSet<_> = buffer_names
            .map(|&name| text(graph, name))
            .collect::<Option<_>>()?;
        let mut buffers = IndexMap::new();
        for &(key, value) in graph.entries(get("module")?)? {
            if let Some(name) = text(graph, key).filter(|name| buffer_names.contains(name)) {
                buffers.insert(name.into(), tensor(contents, value)?);
            }
        }
        Some(Self {
            outline: Outline {
                groups: trained,
                frozen: shapes(get("frozen_param_shapes"))?,
                world_size: number(graph, *root, "dp_world_size"),
                steps: number(graph, *root, "global_steps"),
            },
            buffers,
            frozen: named(graph, get("frozen_param_fragments"), |id| {
                tensor(contents, id)
            })?,
            ties: named(graph, get("shared_params"), |id| {
                text(graph, id).map(Into::into)
            })?,
        })
    }
}

/// How many steps an optimizer has made, in the form that it keeps that in.
enum Step {
    Number(Node),
    Tensor(Tensor),
}

pub struct OptimizerState {
    /// Whether each parameter is partitioned by itself, as in stage 3, and not each group.
    pub is_stage_3: bool,
    pub world_size: usize,
    /// This rank's master weights: one for each group, or in stage 3 for each sub-group.
    pub partitions: Vec<Tensor>,
    /// For each group, the unused elements after each of its parameters.
    pub paddings: Option<Vec<Vec<usize>>>,
    version: Option<String>,
    step: Option<Step>,
}

impl OptimizerState {
    pub fn new(file: &RankFile, rank: usize) -> Result<Self> {
        let (graph, name) = (&file.contents.graph, &file.name);
        let unsound = || corrupt!("{name:?} is no sound optimizer state of DeepSpeed");
        let state = given(graph, file.root, "optimizer_state_dict").ok_or_else(unsound)?;
        if given(graph, state, "zero_stage").is_none() {
            return Err(refusal("an optimizer other than ZeRO's", name));
        }
        let counts = given(graph, state, "partition_count").ok_or_else(unsound)?;
        let counts = graph
            .sequence(counts)
            .unwrap_or(std::slice::from_ref(&counts));
        let world_size = counts.first().and_then(|&first| count(graph, first));
        let world_size = world_size.filter(|&size| size > 0).ok_or_else(unsound)?;
        if counts
            .iter()
            .any(|&other| count(graph, other) != Some(world_size))
            || given(graph, state, "ds_zero_partition_groups").is_some()
        {
            return Err(refusal("experts", name));
        }
        let parsed = Self::parse(file, state, world_size).ok_or_else(unsound)?;
        let saver = parsed
            .partitions
            .iter()
            .find_map(|partition| match partition.storage() {
                Storage::Record(record) => rank_of_record(record.name()),
                _ => None,
            });
        match saver.filter(|&saver| saver != rank) {
            Some(saver) => Err(corrupt!(
                "{name:?} was saved by rank {saver}, not by rank {rank}"
            )),
            None => Ok(parsed),
        }
    }

    fn parse(
        RankFile { contents, root, .. }: &RankFile,
        state: Id,
        world_size: usize,
    ) -> Option<Self> {
        let graph = &contents.graph;
        let get = |key| given(graph, state, key);
        let of_stage_3 = get("fp32_flat_groups");
        let partitions = graph.sequence(of_stage_3.or(get("single_partition_of_fp32_groups"))?)?;
        let paddings = match get("param_alignment_paddings") {
            Some(groups) => Some(paddings(graph, groups)?),
            None => None,
        };
        let inner = get("base_optimizer_state").or(get("optimizer_state_dict"));
        let step = get("base_optimizer_state_step").or_else(|| {
            let &(_, first) = graph.entries(graph.get(inner?, "state")?)?.first()?;
            given(graph, first, "step").or_else(|| {
                let groups = graph.sequence(graph.get(inner?, "param_groups")?)?;
                given(graph, *groups.first()?, "step")
            })
        });
        let step = step.and_then(|step| match &graph[step] {
            number @ (Node::Int(_) | Node::Float(_)) => Some(Step::Number(number.clone())),
            _ => tensor(contents, step).map(Step::Tensor),
        });
        let version = given(graph, *root, "ds_version").and_then(|id| text(graph, id));
        Some(Self {
            is_stage_3: of_stage_3.is_some(),
            world_size,
            partitions: partitions
                .iter()
                .map(|&id| tensor(contents, id))
                .collect::<Option<_>>()?,
            paddings,
            version: version.map(Into::into),
            step,
        })
    }

    /// What shows that another rank's state is of another save, if anything does.
    pub fn difference(&self, other: &Self) -> Option<&'static str> {
        let has_other_step = match (&self.step, &other.step) {
            (Some(Step::Number(a)), Some(Step::Number(b))) => a != b,
            (Some(Step::Tensor(a)), Some(Step::Tensor(b))) => a.agrees_unread(b) == Some(false),
            _ => false,
        };
        let differences = [
            (self.is_stage_3 != other.is_stage_3, "the stage"),
            (self.world_size != other.world_size, "the number of ranks"),
            (self.version != other.version, "the version of DeepSpeed"),
            (
                self.partitions.len() != other.partitions.len(),
                "the number of groups",
            ),
            (self.paddings != other.paddings, "the padding"),
            (has_other_step, "the optimizer's step"),
        ];
        differences
            .into_iter()
            .find_map(|(differs, what)| differs.then_some(what))
    }
}

fn paddings(graph: &Graph, groups: Id) -> Option<Vec<Vec<usize>>> {
    // Each group has a list of its own. A shared one could be copied without bound.
    let mut seen = HashSet::new();
    let of_group = |&group: &Id| {
        let items = graph.sequence(group)?;
        if !seen.insert(group) && !items.is_empty() {
            return None;
        }
        items.iter().map(|&item| count(graph, item)).collect()
    };
    graph.sequence(groups)?.iter().map(of_group).collect()
}
