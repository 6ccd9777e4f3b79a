use std::collections::HashSet;
use std::path::Path;

use indexmap::IndexMap;

use super::index::Index;
use super::{INDEX_SUFFIX, index_path};
use crate::error::invalid;
use crate::output::{Disk, Draft, Sequence, Staged, folder_of};
use crate::{Error, Progress, Result};

pub struct Shard<'a> {
    pub names: Vec<String>,
    pub draft: &'a dyn Draft,
}

/// Replaces the file `target`, or the set that stands for it, with a set of shards.
///
/// Shards get names that are not in use, and renaming the index commits them all at once.
pub fn save(
    disk: &dyn Disk,
    target: &Path,
    shards: &[Shard],
    total_size: u64,
    durable: bool,
    progress: &Progress,
) -> Result<()> {
    let folder = folder_of(target);
    let in_folder = |error| Error::from(error).in_file(folder.display());
    let name = target.file_name().and_then(|name| name.to_str());
    let name = name.ok_or_else(|| invalid!("an index cannot name shards after {target:?}"))?;
    let existing: HashSet<String> = disk.list(folder).map_err(in_folder)?.into_iter().collect();
    let files = fresh_names(name, shards.len(), &existing);
    let old_files = listed_shards(disk, target, &existing);

    let placed = shards
        .iter()
        .zip(&files)
        .flat_map(|(shard, file)| shard.names.iter().map(|name| (name.clone(), file.clone())));
    let index = Index {
        metadata: Some(IndexMap::from([("total_size".into(), total_size.into())])),
        weight_map: placed.collect(),
    };
    let mut json = Sequence::default();
    json.put(format!("{:#}\n", serde_json::json!(index)).as_bytes());

    shards
        .iter()
        .for_each(|shard| progress.expect(shard.draft.work()));
    let stage = |(shard, file): (&Shard, &String)| {
        Staged::write(disk, &folder.join(file), shard.draft, durable, progress)
    };
    let staged = shards
        .iter()
        .zip(&files)
        .map(stage)
        .collect::<Result<Vec<_>>>()?;
    // Renaming over a link, not through it: an index lists the files beside its own name.
    let index = Staged::write(
        disk,
        &index_path(target),
        &json,
        durable,
        &Progress::default(),
    )?;

    let sync = || {
        if durable {
            disk.sync_folder(folder).map_err(in_folder)
        } else {
            Ok(())
        }
    };
    let remove = |files: &[String]| {
        files
            .iter()
            .for_each(|file| _ = disk.remove(&folder.join(file)))
    };
    let publish = || {
        staged.into_iter().try_for_each(Staged::rename)?;
        sync()?;
        index.rename()
    };
    publish().inspect_err(|_| remove(&files))?;
    sync()?;
    // Readers prefer one file to a set, so the old one must go for the save to count.
    if existing.contains(name) {
        disk.remove(target).map_err(in_folder)?;
        sync()?;
    }
    remove(
        &old_files
            .into_iter()
            .filter(|file| !files.contains(file))
            .collect::<Vec<_>>(),
    );
    Ok(())
}

fn fresh_names(name: &str, count: usize, existing: &HashSet<String>) -> Vec<String> {
    let (stem, suffix) = name.split_at(name.rfind('.').unwrap_or(name.len()));
    let generation = |number: usize| -> Vec<String> {
        let tag = if number == 1 {
            String::new()
        } else {
            format!("-v{number}")
        };
        (1..=count)
            .map(|shard| format!("{stem}{tag}-{shard:05}-of-{count:05}{suffix}"))
            .collect()
    };
    (1..)
        .map(generation)
        .find(|files| !files.iter().any(|file| existing.contains(file)))
        .unwrap_or_default()
}

/// The files of this folder that the old index lists, and no other index does.
fn listed_shards(disk: &dyn Disk, target: &Path, existing: &HashSet<String>) -> HashSet<String> {
    let (mut ours, mut others) = (HashSet::new(), HashSet::new());
    for name in existing.iter().filter(|name| name.ends_with(INDEX_SUFFIX)) {
        let path = target.with_file_name(name);
        if let Ok(Ok(index)) = disk.read(&path).map(|bytes| Index::parse(&bytes)) {
            let listed = if path == index_path(target) {
                &mut ours
            } else {
                &mut others
            };
            listed.extend(
                index
                    .weight_map
                    .into_values()
                    .filter(|file| existing.contains(file) && !file.ends_with(INDEX_SUFFIX)),
            );
        }
    }
    &ours - &others
}
