use std::collections::HashMap;

use indexmap::IndexMap;
use serde_json::Value;
use tensorkeep_pickle::{Id, Node};

use super::index::Index;
use crate::error::{corrupt, over_limit, unsupported};
use crate::open::{Found, read_file};
use crate::source::{Folder, Span};
use crate::{Contents, Format, Result};

const MOST_INDEX: u64 = 256 << 20;

fn read_index(source: &Span) -> Result<Index> {
    if source.size() > MOST_INDEX {
        return Err(over_limit!(
            "a JSON file of {} bytes is past the limit for an index",
            source.size()
        ));
    }
    Index::parse(&source.read_all()?)
}

/// The files that an index refers to.
pub(crate) fn shard_names(index: &Span) -> Result<Vec<String>> {
    Ok(read_index(index)?.weight_map.into_values().collect())
}

pub(crate) fn read(
    contents: &mut Contents,
    source: &Span,
    beside: Option<Folder>,
) -> Result<Found> {
    let index = read_index(source)?;
    let mut folder = beside.ok_or_else(|| {
        unsupported!("it is the index of a sharded set, which opens only by its path")
    })?;

    folder.open_together(index.weight_map.values().map(|file| &**file))?;
    let mut shards = IndexMap::<&str, HashMap<String, Id>>::new();
    let mut entries = Vec::with_capacity(index.weight_map.len());
    for (name, file) in &index.weight_map {
        if !shards.contains_key(&**file) {
            shards.insert(file, read_shard(contents, &folder.open(file)?)?);
        }
        let value = shards[&**file].get(name);
        let value = value.ok_or_else(|| {
            corrupt!("the index places tensor {name:?} in {file:?}, which does not hold it")
        })?;
        entries.push((contents.graph.add_str(name), *value));
    }
    // Loaders that read whole shards get these too, so they must not vanish here.
    for shard in shards.values() {
        let mut unlisted: Vec<_> = shard
            .iter()
            .filter(|(name, _)| !index.weight_map.contains_key(*name))
            .collect();
        unlisted.sort_by_key(|&(name, _)| name);
        entries.extend(
            unlisted
                .into_iter()
                .map(|(name, &value)| (contents.graph.add_str(name), value)),
        );
    }
    for (key, value) in index.metadata.into_iter().flatten() {
        if let Value::String(text) = value {
            contents.metadata.insert(key, text);
        }
    }
    Ok(Found::new(
        Format::Sharded,
        contents.graph.add(Node::Dict(entries)),
    ))
}

fn read_shard(contents: &mut Contents, shard: &Span) -> Result<HashMap<String, Id>> {
    let found = read_file(contents, shard, None).map_err(|error| error.in_file(shard.name()))?;
    let graph = &contents.graph;
    let named = |&(key, value): &(Id, Id)| Some((graph.str(key)?.to_owned(), value));
    let entries = graph
        .entries(found.root)
        .and_then(|entries| entries.iter().map(named).collect());
    entries
        .ok_or_else(|| corrupt!("the shard is not a dict of named tensors").in_file(shard.name()))
}
