//! torch's distributed checkpoints: a folder of items, and the metadata that locates them.

mod files;
mod item;
mod metadata;
mod notes;
mod replicas;
mod single;
mod subclasses;
mod tree;

use std::sync::Arc;

use tensorkeep_pickle::{Id, Node};

pub use self::files::DcpFiles;
use self::files::{METADATA, rank_of_items};
use self::item::Items;
pub use self::metadata::Place;
use self::metadata::{Saved, SavedValue};
pub use self::single::{ItemReader, check_tiling};
use crate::error::corrupt;
use crate::open::{Found, read_file};
use crate::source::Folder;
use crate::tensor::{Chunk, Joined};
use crate::{Contents, ErrorKind, Format, Layout, Result, Storage, Tensor};

/// Where Lightning keeps everything but model and optimizer state.
pub(crate) const LIGHTNING_EXTRAS: &str = "meta.pt";

fn is_rank_metadata(name: &str) -> bool {
    name.starts_with("__") && name.ends_with(".metadata")
}

/// Whether a folder with these names is a distributed checkpoint, sound or not. The items of a save
/// that has not finished do not make it one.
pub(crate) fn matches(names: &[String]) -> bool {
    let is_saving = names
        .iter()
        .any(|name| tensorkeep_store::publish::is_marker(name));
    let is_ours = |name: &String| {
        name == METADATA || is_rank_metadata(name) || (!is_saving && name.ends_with(".distcp"))
    };
    names.iter().any(is_ours)
}

pub(crate) fn read(contents: &mut Contents, mut folder: Folder, names: &[String]) -> Result<Found> {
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
        let wrapped = saved
            .values
            .iter()
            .filter(|(_, values)| subclasses::looks_like_one(&mut folder, &values[0]));
        saved
            .notes
            .subclasses
            .extend(wrapped.map(|(name, _)| name.clone()));
    }
    let mut items = Items::new(folder, contents);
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

/// The coordinator's file or, after a save without collectives, every rank's.
fn metadata_files(names: &[String]) -> Result<Vec<&str>> {
    let has = |wanted: &str| {
        names
            .binary_search_by(|name| name.as_str().cmp(wanted))
            .is_ok()
    };
    if has(".metadata") {
        return Ok(vec![".metadata"]);
    }
    let mut files: Vec<_> = names
        .iter()
        .map(String::as_str)
        .filter(|name| is_rank_metadata(name))
        .collect();
    files.sort_by_key(|name| (name.len(), *name));
    if files.is_empty() {
        return Err(ErrorKind::Incomplete(
            "the distributed checkpoint is incomplete: .metadata is missing, so its save may not have finished".into()
        ).into());
    }
    let ranks = names.iter().filter_map(|name| rank_of_items(name));
    match (0..files.len())
        .chain(ranks)
        .map(|rank| format!("__{rank}.metadata"))
        .find(|name| !has(name))
    {
        Some(missing) => Err(corrupt!(
            "the distributed checkpoint is incomplete: {missing} is missing"
        )),
        None => Ok(files),
    }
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
        chunks.push(Chunk::new(region, move || item.read_tensor(size)));
    }
    let joined = Joined::new(name, dtype, layout.clone(), chunks)?;
    Ok(contents.add(Tensor::new(
        dtype,
        layout,
        Storage::Joined(Arc::new(joined)),
    )?))
}
