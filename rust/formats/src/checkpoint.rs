//! What every format opens as.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use indexmap::IndexMap;
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Graph, Id, Node};

use crate::source::{ChunkCache, Spills};
use crate::wrapping::Nesting;
use crate::{Access, Format, Storage, Tensor};

pub type Metadata = IndexMap<String, String>;

/// Metadata whose values are numbers, text and lists of them, as a dict in a graph of its own.
pub struct TypedMetadata {
    pub graph: Graph,
    pub table: Id,
}

/// What kind of object a view is in the saved tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Tensor,
    TypedStorage,
    UntypedStorage,
}

/// A row of the tensor table.
#[derive(Clone)]
pub struct Entry {
    pub tensor: Tensor,
    pub role: Role,
    pub requires_grad: bool,
    /// The device that it was saved from, such as `cuda:0`. `None` is the CPU.
    pub location: Option<Box<str>>,
    /// It is a part of another tensor, such as the scales of a quantized one, and is never cast.
    pub fixed_dtype: bool,
}

impl Entry {
    /// A request for a dtype applies to real floating-point tensors only.
    pub fn dtype_after(&self, cast: Option<DType>) -> DType {
        let dtype = self.tensor.dtype();
        let applies = dtype.is_float()
            && dtype.is_castable()
            && self.role == Role::Tensor
            && !self.fixed_dtype;
        cast.filter(|_| applies).unwrap_or(dtype)
    }
}

impl From<Tensor> for Entry {
    fn from(tensor: Tensor) -> Self {
        Self {
            tensor,
            role: Role::Tensor,
            requires_grad: false,
            location: None,
            fixed_dtype: false,
        }
    }
}

/// Values, and the table that their [`Node::External`] leaves index.
#[derive(Clone, Default)]
pub struct Contents {
    pub graph: Graph,
    pub entries: Vec<Entry>,
    pub metadata: Metadata,
    /// What a GGUF file has in place of `metadata`.
    pub typed_metadata: Option<Arc<TypedMetadata>>,
    /// Whether a safetensors header has an entry for the metadata even if that is empty.
    pub lists_metadata: bool,
    /// A safetensors file's entries, by index, in the order of their data.
    pub data_order: Vec<usize>,
    /// The size of the pickles that the graph came from, which bounds what it may expand into.
    pub pickled_size: u64,
    /// The descriptors of a `.tk` file's stages.
    pub transforms: Vec<String>,
    /// Whether a torch zip in it has no record of its byte order, and is read as little-endian.
    pub assumes_byte_order: bool,
    /// The name that a delta has for its base.
    pub recorded_base: Option<String>,
    /// Where a delta's base was found, then that one's base, and so on.
    pub bases: Vec<String>,
    /// The files that were opened by their own names, those of the bases included.
    pub(crate) files: Vec<String>,
    pub(crate) spills: Spills,
    pub(crate) chunks: ChunkCache,
    pub(crate) access: Access,
    pub(crate) nesting: Nesting,
    /// Whether this is a file inside a pickle, which may not hold another.
    pub(crate) is_embedded: bool,
}

impl Contents {
    /// Adds a row, and gives the leaf that stands for it.
    pub fn leaf(&mut self, entry: impl Into<Entry>) -> Node {
        self.entries.push(entry.into());
        Node::External(self.entries.len() - 1)
    }

    pub fn add(&mut self, entry: impl Into<Entry>) -> Id {
        let leaf = self.leaf(entry);
        self.graph.add(leaf)
    }

    pub fn entry(&self, id: Id) -> Option<&Entry> {
        match self.graph[id] {
            Node::External(index) => self.entries.get(index),
            _ => None,
        }
    }
}

pub struct Checkpoint {
    pub format: Format,
    pub contents: Contents,
    pub root: Id,
    /// Where the checkpoint ends in its source, for the formats that more data may follow.
    pub end: Option<u64>,
}

impl Checkpoint {
    /// Each storage that has data, once.
    pub fn storages(&self) -> Vec<&Storage> {
        let mut seen = HashSet::new();
        let all = self
            .contents
            .entries
            .iter()
            .map(|entry| entry.tensor.storage());
        all.filter(|storage| storage.id().is_some_and(|id| seen.insert(id)))
            .collect()
    }

    /// The rows of the table that the tree refers to, in order.
    pub fn leaves(&self) -> Vec<usize> {
        if self.contents.entries.is_empty() {
            return Vec::new();
        }
        let graph = &self.contents.graph;
        let (mut seen, mut pending, mut rows) =
            (vec![false; graph.len()], vec![self.root], Vec::new());
        while let Some(id) = pending.pop() {
            match &graph[id] {
                _ if std::mem::replace(&mut seen[id.index()], true) => {}
                Node::External(row) => rows.push(*row),
                node => node.for_each_child(|child| pending.push(child)),
            }
        }
        rows.sort_unstable();
        rows.dedup();
        rows
    }

    /// The classes and functions that the file names, as module and name.
    pub fn globals(&self) -> BTreeSet<(&str, &str)> {
        let graph = &self.contents.graph;
        graph
            .ids_from(0)
            .filter_map(|id| graph.global(id))
            .collect()
    }
}
