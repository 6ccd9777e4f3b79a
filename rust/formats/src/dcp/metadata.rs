//! Reads `.metadata`, a pickle of torch's dataclasses, without building any of them.

use std::ops::Range;

use foldhash::{HashMap, HashMapExt};
use indexmap::IndexMap;
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{self as pickle, Graph, Id};

use super::notes::{self, Notes};
use super::seal::unsealed;
use crate::error::{corrupt, over_limit};
use crate::tensor::Dimensions;
use crate::torch::{count, dimensions, dtype};
use crate::{Error, Result};

/// Where an item's bytes are, and what they were passed through, in order of application.
#[derive(Clone)]
pub struct Place {
    pub file: String,
    pub offset: u64,
    pub length: u64,
    pub transforms: Vec<String>,
}

pub enum SavedValue {
    Tensor {
        dtype: DType,
        shape: Dimensions,
        chunks: Vec<(Vec<Range<usize>>, Place)>,
    },
    Object(Place),
}

impl SavedValue {
    pub fn places(&self) -> Vec<&Place> {
        match self {
            Self::Tensor { chunks, .. } => chunks.iter().map(|(_, place)| place).collect(),
            Self::Object(place) => vec![place],
        }
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Step {
    Key(String),
    Position(usize),
}

impl Step {
    /// The memory that it takes.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + if let Step::Key(key) = self {
                key.len()
            } else {
                0
            }
    }
}

#[derive(Default)]
pub struct Saved {
    /// What each metadata file says of each name.
    pub values: IndexMap<String, Vec<SavedValue>>,
    /// Where each flat name sits in the nested state.
    pub paths: HashMap<String, Vec<Step>>,
    pub notes: Notes,
    /// Whether torch wrote any of the metadata, which then has no notes.
    pub is_foreign: bool,
}

pub fn malformed(what: &str) -> Error {
    corrupt!("the metadata is malformed: {what} cannot be read")
}

/// The files that a metadata file places items in.
pub fn files_in(bytes: &[u8]) -> Result<std::collections::HashSet<String>> {
    let mut graph = Graph::default();
    let (root, _) = pickle::read(&mut graph, unsealed(bytes)?)?;
    let table = graph
        .attribute(root, "storage_data")
        .and_then(|table| graph.entries(table));
    let file = |&(_, place): &(Id, Id)| {
        Some(text(&graph, graph.attribute(place, "relative_path")?)?.into())
    };
    let files = table.and_then(|table| table.iter().map(file).collect());
    files.ok_or_else(|| malformed("storage_data"))
}

type Places<'a> = HashMap<(&'a str, Option<Dimensions>), Id>;

impl Saved {
    /// Merges one metadata file in. `tree` is the graph that the values will be added to.
    pub fn add(&mut self, bytes: &[u8], tree: &mut Graph) -> Result<()> {
        let pickled = unsealed(bytes)?;
        self.is_foreign |= pickled.len() == bytes.len();
        let mut graph = Graph::default();
        let (root, _) = pickle::read(&mut graph, pickled)?;
        let graph = &graph;
        let table = |name| {
            graph
                .attribute(root, name)
                .and_then(|table| graph.entries(table))
        };
        let locations = table("storage_data").ok_or_else(|| malformed("storage_data"))?;
        let mut places = Places::with_capacity(locations.len());
        for &(index, place) in locations {
            let name = graph
                .attribute(index, "fqn")
                .and_then(|name| text(graph, name));
            let offset = graph
                .attribute(index, "offset")
                .and_then(|offset| dimensions(graph, offset));
            places.insert(
                (
                    name.ok_or_else(|| malformed("the name of an item"))?,
                    offset,
                ),
                place,
            );
        }
        for &(name, described) in
            table("state_dict_metadata").ok_or_else(|| malformed("state_dict_metadata"))?
        {
            let name = text(graph, name).ok_or_else(|| malformed("the name of a value"))?;
            let value = value(graph, name, described, &mut places)?;
            self.values.entry(name.into()).or_default().push(value);
        }
        for &(name, steps) in table("planner_data").unwrap_or_default() {
            if let (Some(name), Some(path)) = (text(graph, name), path(graph, steps)?) {
                self.paths.insert(name.into(), path);
            }
        }
        match graph.attribute(root, notes::ATTRIBUTE) {
            Some(notes) => self.notes.add(graph, notes, tree),
            None => Ok(()),
        }
    }
}

/// `None` if a step is neither a key nor a position.
pub fn path(graph: &Graph, id: Id) -> Result<Option<Vec<Step>>> {
    let step = |&step: &Id| {
        text(graph, step)
            .map(|key| Step::Key(key.into()))
            .or(count(graph, step).map(Step::Position))
    };
    let steps = graph.sequence(id).unwrap_or_default();
    if steps.len() > 256 {
        return Err(over_limit!(
            "a value is nested {} deep; the limit is 256",
            steps.len()
        ));
    }
    Ok(steps.iter().map(step).collect())
}

/// Strings are copied for each use, so one shared and huge one must not get that far.
pub fn text(graph: &Graph, id: Id) -> Option<&str> {
    graph.str(id).filter(|text| text.len() <= 4096)
}

fn value<'a>(
    graph: &'a Graph,
    name: &'a str,
    described: Id,
    places: &mut Places<'a>,
) -> Result<SavedValue> {
    let mut locate = |offset: Option<Dimensions>| {
        let found = places.remove(&(name, offset));
        found
            .map(|id| {
                place(graph, id).ok_or_else(|| malformed(&format!("the location of {name:?}")))
            })
            .transpose()
    };
    let Some(listed) = graph.attribute(described, "chunks") else {
        return locate(None)?
            .map(SavedValue::Object)
            .ok_or_else(|| corrupt!("the metadata does not say where {name:?} is"));
    };
    let unreadable = || malformed(&format!("the description of {name:?}"));
    let counts = |object, field| {
        graph
            .attribute(object, field)
            .and_then(|id| dimensions(graph, id))
            .ok_or_else(unreadable)
    };
    // The state of the properties is a tuple, and was a dict in early files.
    let properties = graph
        .attribute(described, "properties")
        .and_then(|id| graph.object(id)?.state);
    let kind = properties.and_then(|state| {
        graph
            .get(state, "dtype")
            .or_else(|| graph.sequence(state)?.first().copied())
    });
    let mut chunks = Vec::new();
    for &chunk in graph.sequence(listed).ok_or_else(unreadable)? {
        let (offsets, sizes) = (counts(chunk, "offsets")?, counts(chunk, "sizes")?);
        if offsets.len() != sizes.len() {
            return Err(unreadable());
        }
        let region: Vec<_> = offsets
            .iter()
            .zip(sizes)
            .map(|(&start, len)| start..start.saturating_add(len))
            .collect();
        // A chunk that is stored nowhere shows up as a gap, unless it is a replica.
        if !region.iter().any(Range::is_empty) {
            chunks.extend(locate(Some(offsets))?.map(|place| (region, place)));
        }
    }
    Ok(SavedValue::Tensor {
        dtype: dtype(graph, kind.ok_or_else(unreadable)?)?,
        shape: counts(described, "size")?,
        chunks,
    })
}

fn place(graph: &Graph, id: Id) -> Option<Place> {
    let number = |field| Some(count(graph, graph.attribute(id, field)?)? as u64);
    let descriptors = graph
        .attribute(id, "transform_descriptors")
        .and_then(|list| graph.sequence(list))
        .unwrap_or_default();
    Some(Place {
        file: text(graph, graph.attribute(id, "relative_path")?)?.into(),
        offset: number("offset")?,
        length: number("length")?,
        transforms: (descriptors.len() <= 16)
            .then_some(descriptors)?
            .iter()
            .map(|&id| text(graph, id).map(String::from))
            .collect::<Option<_>>()?,
    })
}
