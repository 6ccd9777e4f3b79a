//! torch's distributed checkpoints: a folder of items, and the metadata that locates them.

mod delta;
mod description;
mod embedded;
mod encoding;
mod files;
mod item;
mod merged;
mod metadata;
mod notes;
mod prefetch;
mod replicas;
mod seal;
mod single;
mod small_items;
mod subclasses;
mod tree;
mod writer;

use std::sync::Arc;

use tensorkeep_pickle::{Id, Node};

pub use self::delta::{DESCRIPTOR as DELTA_DESCRIPTOR, base_of, draft_deltas};
pub use self::description::{Described, pickled_metadata};
pub use self::embedded::{draft_embedded, row_major};
pub use self::encoding::{Encode, ItemCodec, ItemTransform};
pub use self::files::DcpFiles;
pub(crate) use self::files::matches;
use self::files::{metadata_files, unless_unfinished};
use self::item::Items;
pub use self::merged::{MergedMetadata, check_not_replaced};
pub use self::metadata::Place;
use self::metadata::{Saved, SavedValue};
pub use self::single::{ItemReader, check_tiling};
pub use self::small_items::{DenseItems, NewItem};
pub use self::writer::{RankSave, check_not_shadowed, check_vacant, draft_item};
use crate::error::corrupt;
use crate::open::{Found, read_file};
use crate::source::Folder;
use crate::tensor::{Chunk, Joined};
use crate::{Contents, ErrorKind, Format, Layout, Result, Storage, Tensor};

/// Where Lightning keeps everything but model and optimizer state.
pub(crate) const LIGHTNING_EXTRAS: &str = "meta.pt";

pub(crate) fn read(contents: &mut Contents, folder: Folder, names: &[String]) -> Result<Found> {
    read_tree(contents, folder, names).map_err(|error| unless_unfinished(error, names))
}

fn read_tree(contents: &mut Contents, mut folder: Folder, names: &[String]) -> Result<Found> {
    let mut saved = Saved::default();
    for name in metadata_files(names)? {
        let file = folder.open(name)?;
        saved
            .add(&file.read_all()?, &mut contents.graph)
            .map_err(|error| error.in_file(file.name()))?;
    }
    let extras = folder
        .has(LIGHTNING_EXTRAS)?
        .then(|| folder.open(LIGHTNING_EXTRAS))
        .transpose()?;
    if saved.is_foreign {
        let wrapped = subclasses::find(&mut folder, &saved.values);
        saved.notes.subclasses.extend(wrapped);
    }
    let mut items = Items::new(folder, contents);
    // Values other than dense tensors are read now, since the tree is made of them.
    let needed_now = saved.values.iter().flat_map(|(name, values)| {
        let is_subclass = saved.notes.subclasses.contains(name);
        let is_needed = move |value: &&SavedValue| {
            is_subclass || values.len() > 1 || matches!(value, SavedValue::Object(_))
        };
        values.iter().filter(is_needed).flat_map(SavedValue::places)
    });
    items.prefetch(needed_now)?;
    saved.notes.fit_among(saved.paths.values());
    let mut empty_dicts = saved.notes.empty_dicts.iter().peekable();
    let mut tree = tree::Tree::new(&mut contents.graph, saved.values.len(), &saved.notes);
    for (position, (name, values)) in saved.values.into_iter().enumerate() {
        while let Some((_, path)) = empty_dicts.next_if(|(before, _)| *before <= position) {
            tree.insert_empty_dict(&mut contents.graph, path);
        }
        let is_subclass = saved.notes.subclasses.contains(&name);
        let values = replicas::reconcile(&mut items, &name, values)?.into_iter();
        let leaves =
            values.map(|value| read_value(contents, &mut items, &name, value, is_subclass));
        // Where the ranks saved different values, none is dropped: they become a list.
        let leaf = match leaves.collect::<Result<Vec<_>>>()? {
            leaves if leaves.len() == 1 => leaves[0],
            leaves => contents.graph.add(Node::List(leaves.into())),
        };
        tree.insert(
            &mut contents.graph,
            &name,
            saved.paths.get(&name).map(Vec::as_slice),
            leaf,
        )?;
    }
    for (_, path) in empty_dicts {
        tree.insert_empty_dict(&mut contents.graph, path);
    }
    items.describe_base(contents);
    // Each item was held to the demand for encryption, which proves nothing if there are none.
    contents.access.admit(items.has_located_any())?;
    if let Some(file) = extras {
        let extras =
            read_file(contents, &file, None).map_err(|error| error.in_file(file.name()))?;
        let admitted = contents.access.admit(extras.format == Format::Tk);
        admitted.map_err(|error| error.in_file(file.name()))?;
        tree.update(&mut contents.graph, extras.root)
            .ok_or_else(|| corrupt!("{LIGHTNING_EXTRAS} is not a dict"))?;
    }
    Ok(Found::new(Format::Distributed, tree.root()))
}

fn read_value(
    contents: &mut Contents,
    items: &mut Items,
    name: &str,
    value: SavedValue,
    is_subclass: bool,
) -> Result<Id> {
    let (dtype, shape, saved_chunks) = match value {
        SavedValue::Object(place) => return items.locate(name, place)?.read_object(contents, 0),
        SavedValue::Tensor {
            dtype,
            shape,
            chunks,
        } => (dtype, shape, chunks),
    };
    if is_subclass && !saved_chunks.is_empty() {
        match subclasses::read(contents, items, name, &shape, &saved_chunks) {
            // As for a dense tensor, damage is an error only for those who read this one.
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Corrupt(_) | ErrorKind::Checksum { .. }
                ) => {}
            outcome => return outcome,
        }
    }
    let (layout, mut chunks) = (Layout::row_major(shape)?, Vec::new());
    for (region, place) in saved_chunks {
        let size = region
            .iter()
            .map(|range| range.len() as u64)
            .fold(dtype.size() as u64, u64::saturating_mul);
        let item = items.locate(name, place)?;
        let extent = item.extent();
        chunks.push(Chunk::new(region, move || item.read_tensor(size)).stored_in(extent));
    }
    let joined = Joined::new(name, dtype, layout.clone(), chunks)?;
    Ok(contents.add(Tensor::new(
        dtype,
        layout,
        Storage::Joined(Arc::new(joined)),
    )?))
}
