use std::collections::HashSet;
use std::io::ErrorKind::{IsADirectory, NotFound};
use std::path::Path;

use indexmap::IndexMap;

use super::index::Index;
use super::{INDEX_SUFFIX, index_path};
use crate::error::invalid;
use crate::output::{Disk, Draft, Sequence, Staged, folder_of};
use crate::{Error, Progress, Result};

const MOST_OPEN: usize = 32;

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
    let model = if existing.contains(name) {
        target.to_owned()
    } else {
        index_path(target)
    };
    let mut staged = Vec::new();
    for (shard, file) in shards.iter().zip(&files) {
        let mut file = Staged::write_like(
            disk,
            &folder.join(file),
            &model,
            shard.draft,
            durable,
            progress,
        )?;
        if staged.len() >= MOST_OPEN {
            file.close()?;
        }
        staged.push(file);
    }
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
    let renamed = staged.into_iter().try_for_each(Staged::rename);
    renamed
        .and_then(|()| sync())
        .inspect_err(|_| remove(&files))?;
    // A rename that reports an error may have happened, so from here on the new shards stay.
    index.rename()?;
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
        let parsed = match disk.read(&path) {
            Ok(bytes) => Index::parse(&bytes),
            Err(error) if matches!(error.kind(), NotFound | IsADirectory) => continue,
            // It may list any of them.
            Err(_) => return HashSet::new(),
        };
        if let Ok(index) = parsed {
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
