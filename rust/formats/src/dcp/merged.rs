//! The metadata as one pickle, for a caller that builds torch's own objects from it.

use foldhash::{HashMap, HashSet};
use tensorkeep_kernels::crc32;
use tensorkeep_pickle::{self as pickle, Graph, Id, Node};
use tensorkeep_store::Location;

use super::files::{METADATA, metadata_files, rank_metadata_name, unless_unfinished};
use super::metadata::malformed;
use super::seal::unsealed;
use crate::source::{Folder, Span};
use crate::tensor::Dimensions;
use crate::torch::dimensions;
use crate::{Error, ErrorKind, Result};

pub struct MergedMetadata {
    pub pickled: Vec<u8>,
    /// The file that it came from, or the first of several.
    pub file: String,
    /// Equal for all ranks that have read the same save.
    pub fingerprint: u32,
}

impl MergedMetadata {
    /// After a save without collectives it merges every rank's file. Where they differ, `rank`'s wins.
    pub fn read(folder: &Location, rank: usize) -> Result<Self> {
        let files = match read_files(folder) {
            // A commit may have come between the listing and the reading.
            Err(error) if matches!(error.kind(), ErrorKind::Incomplete(_)) => read_files(folder),
            files => files,
        };
        let mut files = files.map_err(|error| error.in_file(folder))?;
        let fingerprint = fingerprint(&files);
        let own = rank_metadata_name(rank);
        files.sort_by_key(|file| file.name != own);
        let file = folder.join(&files[0].name).to_string();
        let pickled = match files.len() {
            1 => files.remove(0).pickled,
            _ => merge(&files).map_err(|error| error.in_file(folder))?,
        };
        Ok(Self {
            pickled,
            file,
            fingerprint,
        })
    }
}

/// Fails if the folder's checkpoint is no longer the one with this fingerprint.
pub fn check_not_replaced(folder: &Location, expected: u32) -> Result<()> {
    match read_files(folder) {
        Ok(files) if fingerprint(&files) == expected => Ok(()),
        _ => {
            let cause = "it was replaced or removed while it was being loaded; load it again";
            Err(Error::from(ErrorKind::Conflict(cause.into())).in_file(folder))
        }
    }
}

struct MetadataFile {
    name: String,
    pickled: Vec<u8>,
}

fn read_files(location: &Location) -> Result<Vec<MetadataFile>> {
    let mut folder = Folder::new(location.clone());
    let names = folder.names()?;
    // A bucket lists a missing folder as empty.
    if names.is_empty() && location.stat()?.is_none() {
        location
            .join(METADATA)
            .open(tensorkeep_store::Hold::Always)?;
    }
    let pickle_in = |file: &Span| {
        let mut bytes = file.read_all()?;
        bytes.truncate(unsealed(&bytes)?.len());
        Result::Ok(bytes)
    };
    let read = |name: &str| {
        let file = folder.open(name)?;
        Ok(MetadataFile {
            name: name.into(),
            pickled: pickle_in(&file).map_err(|error| error.in_file(file.name()))?,
        })
    };
    let files = metadata_files(&names).and_then(|names| names.into_iter().map(read).collect());
    files.map_err(|error| unless_unfinished(error, &names))
}

fn fingerprint(files: &[MetadataFile]) -> u32 {
    let crcs = files.iter().map(|file| crc32(&file.pickled).to_le_bytes());
    crc32(&crcs.flatten().collect::<Vec<_>>())
}

/// Adds to the first file's tables what the others have and it lacks.
fn merge(files: &[MetadataFile]) -> Result<Vec<u8>> {
    let mut graph = Graph::default();
    let read = |file: &MetadataFile| Ok(pickle::read(&mut graph, &file.pickled)?.0);
    let roots = files.iter().map(read).collect::<Result<Vec<_>>>()?;
    let chunks = merged_chunks(&graph, &roots);
    for (list, chunks) in chunks {
        graph[list] = Node::List(chunks.into());
    }
    for name in ["state_dict_metadata", "storage_data", "planner_data"] {
        let mut seen = HashSet::default();
        let all = roots.iter().filter_map(|&root| table(&graph, root, name));
        let is_new = |&(key, _): &(Id, Id)| key_of(&graph, key).is_none_or(|key| seen.insert(key));
        let rows = all.flatten().copied().filter(is_new).collect();
        drop(seen);
        match graph.attribute(roots[0], name) {
            Some(first) if matches!(graph[first], Node::Dict(_)) => graph[first] = Node::Dict(rows),
            _ if name == "planner_data" => {}
            _ => return Err(malformed(name)),
        }
    }
    Ok(pickle::write(&graph, roots[0])?)
}

fn table<'a>(graph: &'a Graph, root: Id, name: &str) -> Option<&'a [(Id, Id)]> {
    graph.entries(graph.attribute(root, name)?)
}

fn counts(graph: &Graph, object: Id, field: &str) -> Option<Dimensions> {
    dimensions(graph, graph.attribute(object, field)?)
}

/// A table's key is a value's name, or an index that has a name and the offsets of a chunk.
fn key_of(graph: &Graph, key: Id) -> Option<(&str, Option<Dimensions>)> {
    let name = graph.str(graph.attribute(key, "fqn").unwrap_or(key))?;
    Some((name, counts(graph, key, "offset")))
}

/// For each tensor, the list of chunks in its first description, and all the chunks that it has.
fn merged_chunks(graph: &Graph, roots: &[Id]) -> Vec<(Id, Vec<Id>)> {
    let (mut by_name, mut seen) = (HashMap::default(), HashSet::default());
    let tables = roots
        .iter()
        .filter_map(|&root| table(graph, root, "state_dict_metadata"));
    for &(name, described) in tables.flatten() {
        let (name, size) = (graph.str(name), counts(graph, described, "size"));
        let list = graph.attribute(described, "chunks");
        let (first_size, _, chunks) = by_name
            .entry(name)
            .or_insert_with(|| (size.clone(), list, Vec::new()));
        if *first_size == size {
            let listed = list.and_then(|list| graph.sequence(list));
            let is_new = |&&chunk: &&Id| seen.insert((name, counts(graph, chunk, "offsets")));
            chunks.extend(listed.unwrap_or_default().iter().filter(is_new));
        }
    }
    let is_list = |list: &Id| matches!(graph[*list], Node::List(_));
    let merged = by_name.into_values();
    merged
        .filter_map(|(_, list, chunks)| Some((list.filter(is_list)?, chunks)))
        .collect()
}
