//! Tensors of wrapper subclasses, such as torchao's. The metadata describes one as it does a dense
//! tensor, but each of its items is a pickled object that holds other tensors.

use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;

use indexmap::IndexMap;
use tensorkeep_pickle::{Id, Node};
use tensorkeep_transform::descriptor;

use super::item::Items;
use super::metadata::{Place, SavedValue};
use super::single::check_tiling;
use crate::source::Folder;
use crate::{Contents, Result};

/// An item's pickle comes first in its zip, and names the function that rebuilds it at once.
const HEAD_SIZE: u64 = 320;
const REBUILDS_DENSE: &[u8] = b"\n_rebuild_tensor";

/// The names of such tensors. torch's own metadata does not tell, so this looks at their items.
///
/// Where every read is a request, one item answers for all of its dtype, shape and stored length.
pub fn find(folder: &mut Folder, values: &IndexMap<String, Vec<SavedValue>>) -> Vec<String> {
    let (is_local, mut answers) = (folder.location().store().is_local(), HashMap::new());
    let mut is_one = |value: &SavedValue| {
        let SavedValue::Tensor { dtype, chunks, .. } = value else {
            return false;
        };
        chunks.first().is_some_and(|(region, place)| {
            if is_local || !place.transforms.is_empty() {
                return looks_like_one(folder, place);
            }
            let shape: Vec<_> = region.iter().map(Range::len).collect();
            *answers
                .entry((dtype.name(), shape, place.length))
                .or_insert_with(|| looks_like_one(folder, place))
        })
    };
    let found = values.iter().filter(|(_, values)| is_one(&values[0]));
    found.map(|(name, _)| name.clone()).collect()
}

fn looks_like_one(folder: &mut Folder, place: &Place) -> bool {
    head(folder, place).is_some_and(|head| {
        let mut windows = head.windows(REBUILDS_DENSE.len());
        head.starts_with(b"PK\x03\x04") && !windows.any(|window| window == REBUILDS_DENSE)
    })
}

fn head(folder: &mut Folder, place: &Place) -> Option<Vec<u8>> {
    let file = folder.open(&place.file).ok()?;
    let item = file.slice(place.offset, place.length).ok()?;
    match &place.transforms[..] {
        [] => item.read_prefix(HEAD_SIZE).ok(),
        [only] if descriptor::without_minor(only) == descriptor::ZSTD => {
            let (decoder, mut head) = (zstd::Decoder::new(item.reader()).ok()?, Vec::new());
            decoder.take(HEAD_SIZE).read_to_end(&mut head).ok()?;
            Some(head)
        }
        _ => None,
    }
}

/// The saved object. Only its class can join shards, so those become a dict by their offsets.
pub fn read(
    contents: &mut Contents,
    items: &mut Items,
    name: &str,
    shape: &[usize],
    chunks: &[(Vec<Range<usize>>, Place)],
) -> Result<Id> {
    let corner =
        |region: &[Range<usize>]| -> Vec<_> { region.iter().map(|range| range.start).collect() };
    let mut chunks: Vec<_> = chunks.iter().collect();
    chunks.sort_by_cached_key(|(region, _)| corner(region));
    chunks.dedup_by_key(|(region, _)| region);
    let regions = chunks.iter().map(|(region, _)| region.clone());
    check_tiling(name, shape, regions.collect())?;
    let mut shards = Vec::new();
    for (region, place) in &chunks {
        // No subclass stores more than eight bytes for a value.
        let size = region
            .iter()
            .map(|range| range.len() as u64)
            .fold(8, u64::saturating_mul);
        let shard = items
            .locate(name, place.clone())?
            .read_object(contents, size)?;
        if chunks.len() == 1 {
            return Ok(shard);
        }
        let graph = &mut contents.graph;
        let offsets = corner(region).into_iter();
        let offsets: Vec<_> = offsets.map(|start| graph.add_int(start as i64)).collect();
        shards.push((graph.add_tuple(offsets), shard));
    }
    Ok(contents.graph.add(Node::Dict(shards)))
}
