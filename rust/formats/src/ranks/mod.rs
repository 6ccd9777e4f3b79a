//! A file a rank: each holds the same tree, with that rank's shards of its `DTensor`s or
//! `ShardedTensor`s. It opens as that tree with whole tensors.

mod files;
mod leaf;
mod names;
mod placement;
mod tree;
mod whole;

pub(crate) use self::files::{RankFile, RankFiles, missing_rank};
pub(crate) use self::leaf::dense;
use self::names::Family;
use self::tree::Tree;
use crate::error::corrupt;
use crate::open::Found;
use crate::source::Folder;
use crate::{Contents, ErrorKind, Format, Result};

/// Gives the names of the files too. `None` if the folder holds no such files.
pub(crate) fn read(
    contents: &mut Contents,
    folder: &mut Folder,
    names: &[String],
) -> Result<Option<(Found, Vec<String>)>> {
    let Some(family) = Family::of_weights(names) else {
        return Ok(None);
    };
    let mut files = RankFiles::new(folder);
    match join(contents, &mut files, &family) {
        // Files that are only numbered may as well be the steps of a run.
        Err(error) if !family.names_ranks && error.is_damage() => Ok(None),
        Ok(Some(found)) => Ok(Some((found, files.finish(contents)?))),
        other => other.map(|_| None),
    }
}

fn join(contents: &mut Contents, files: &mut RankFiles, family: &Family) -> Result<Option<Found>> {
    let Some(((first_rank, first_name), others)) = family.files.split_first() else {
        return Ok(None);
    };
    let first = match files.read(contents, first_name) {
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported(_)) => return Ok(None),
        first => first?,
    };
    if family.world_size.is_none() && !leaf::has_sharded_tensors(&first.contents.graph) {
        return Ok(None);
    }
    check_complete(family, family.world_size)?;
    let mut tree = Tree::new(first, *first_rank)?;
    check_complete(family, tree.least_world_size())?;
    files.open_together(others.iter().map(|(_, name)| *name))?;
    for (rank, name) in others {
        tree.add(&files.read(contents, name)?, *rank)?;
    }
    let root = tree.into_contents(contents)?;
    Ok(Some(Found::new(Format::Ranks, root)))
}

/// Fails unless the files are those of the ranks from 0 on, and at least `least` of them.
fn check_complete(family: &Family, least: Option<usize>) -> Result<()> {
    for (expected, &(rank, name)) in family.files.iter().enumerate() {
        if rank > expected {
            return Err(missing_rank(expected, &family.name_of(expected)));
        }
        if rank < expected || family.world_size.is_some_and(|size| rank >= size) {
            return Err(corrupt!(
                "{name:?} is a file too many, probably from another save"
            ));
        }
    }
    let count = family.files.len();
    if least.is_some_and(|least| count < least) {
        return Err(missing_rank(count, &family.name_of(count)));
    }
    Ok(())
}
