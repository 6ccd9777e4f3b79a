//! What an `.npz` has no place for: the nesting of a tree, and metadata.
//!
//! The outline is a pickle of the pair (metadata, tree), with each array's name as a persistent id.
//! It lies just before the zip's directory, which does not list it, so NumPy sees only the arrays.
//! The zip's comment points to it. Once another program has moved the directory, it is ignored.

use indexmap::IndexMap;
use tensorkeep_kernels::crc32;
use tensorkeep_pickle::{self as pickle, Id, Node};

use crate::error::corrupt;
use crate::source::Span;
use crate::tensor::Record;
use crate::{Contents, Metadata, Result};

const LABEL: &str = "tensorkeep outline 1";

/// The comment for an outline that ends at the offset `end`. Its length is always the same.
pub fn comment(outline: &[u8], end: u64) -> String {
    let (size, crc) = (outline.len(), crc32(outline));
    format!("{LABEL} {end:016x} {size:016x} {crc:08x}")
}

fn find(zip: &Span, directory_offset: u64) -> Result<Option<Vec<u8>>> {
    let len = comment(&[], 0).len() as u64;
    let tail = zip.skip(zip.size().saturating_sub(len))?.read_all()?;
    let parse = || {
        let numbers = str::from_utf8(&tail).ok()?.strip_prefix(LABEL)?;
        let mut numbers = numbers.split(' ').skip(1);
        let mut next = || u64::from_str_radix(numbers.next()?, 16).ok();
        Some((next()?, next()?, next()? as u32))
    };
    let Some((end, size, crc)) = parse().filter(|&(end, ..)| end == directory_offset) else {
        return Ok(None);
    };
    let outline = zip.slice(end.saturating_sub(size), size)?;
    (Record::new("outline", outline, Some(crc)).read_all()).map(Some)
}

/// The tree of an `.npz` with these arrays: that of its outline, or else a dict of them.
pub(crate) fn npz_root(
    contents: &mut Contents,
    zip: &Span,
    directory_offset: u64,
    arrays: &IndexMap<String, Id>,
) -> Result<Id> {
    let graph = &mut contents.graph;
    let Some(outline) = find(zip, directory_offset)? else {
        let named = |(name, &array): (&String, &Id)| (graph.add_str(name), array);
        let entries = arrays.iter().map(named).collect();
        return Ok(graph.add(Node::Dict(entries)));
    };
    let malformed = || corrupt!("the outline of the tree does not fit the arrays");
    let start = graph.len();
    let (pair, _) = pickle::read(graph, &outline)?;
    contents.pickled_size += outline.len() as u64;
    for id in graph.ids_from(start) {
        if let Node::Persistent(name) = graph[id] {
            let array = graph.str(name).and_then(|name| arrays.get(name));
            graph[id] = match array.map(|&array| &graph[array]) {
                Some(array @ (Node::External(_) | Node::Object(_))) => array.clone(),
                _ => return Err(malformed()),
            };
        }
    }
    let Some(&[metadata, root]) = graph.sequence(pair) else {
        return Err(malformed());
    };
    let metadata = graph.str(metadata).ok_or_else(malformed)?;
    let metadata: Metadata = serde_json::from_str(metadata).map_err(|_| malformed())?;
    contents.metadata.extend(metadata);
    Ok(root)
}
