use std::collections::HashSet;
use std::sync::Arc;

use indexmap::IndexMap;
use tensorkeep_store::publish::{FileSet, Publication, TAG_LEN};
use tensorkeep_store::{Kind, Location};

use super::INDEX_SUFFIX;
use super::index::Index;
use crate::error::invalid;
use crate::output::Draft;
use crate::{ErrorKind, Progress, Result};

pub struct Shard<'a> {
    pub names: Vec<String>,
    pub draft: &'a dyn Draft,
}

/// Replaces the file `target`, or the set that stands for it, with a set of shards.
pub fn save(
    target: &Location,
    shards: &[Shard],
    total_size: u64,
    durable: bool,
    progress: &Progress,
) -> Result<()> {
    let (folder, set) = (target.parent(), Arc::new(ShardNames::of(target)?));
    let replaces_a_file = target.kind()? == Some(Kind::File);
    // In a bucket, a folder can hide behind a file of the same name.
    if replaces_a_file && !target.store().is_local() && !target.list()?.is_empty() {
        let cause = format!("readers would prefer the folder {target}/; remove that first");
        return Err(ErrorKind::Shadowed(cause).into());
    }
    let mut publication = Publication::begin(&folder, set.clone(), durable)?;
    let tag = (!publication.is_first()).then(|| publication.tag().to_owned());
    let name = |number| set.shard_name(tag.as_deref(), number, shards.len());
    let files: Vec<_> = (1..=shards.len()).map(name).collect();

    shards
        .iter()
        .for_each(|shard| progress.expect(shard.draft.work()));
    let model = if replaces_a_file {
        target.clone()
    } else {
        folder.join(&set.index)
    };
    for (shard, file) in shards.iter().zip(&files) {
        publication.write(file, Some(model.path()), |sink| {
            shard.draft.write(sink, progress)
        })?;
    }

    let placed = (shards.iter().zip(&files))
        .flat_map(|(shard, file)| shard.names.iter().map(|name| (name.clone(), file.clone())));
    let index = Index {
        metadata: Some(IndexMap::from([("total_size".into(), total_size.into())])),
        weight_map: placed.collect(),
    };
    let json = format!("{:#}\n", serde_json::json!(index));
    publication.commit(json.as_bytes(), &files.into_iter().collect())?;
    // Readers prefer one file to a set, so the old one must go for the save to count.
    if replaces_a_file {
        target.remove()?;
        if durable {
            folder.sync_folder()?;
        }
    }
    Ok(())
}

/// The files of the set that stands for one file, such as `model.safetensors`.
struct ShardNames {
    index: String,
    stem: String,
    suffix: String,
    /// What the old index lists. Other software may have named those shards in any way.
    listed_before: HashSet<String>,
}

impl ShardNames {
    fn of(target: &Location) -> Result<Self> {
        let name = target.name();
        let name = name.ok_or_else(|| invalid!("an index cannot name shards after {target}"))?;
        let (stem, suffix) = name.split_at(name.rfind('.').unwrap_or(name.len()));
        let old_index = target.with_suffix(INDEX_SUFFIX).read().ok().flatten();
        let mut listed_before = old_index
            .and_then(|index| listed_in(&index).ok())
            .unwrap_or_default();
        listed_before.retain(|file| !file.ends_with(INDEX_SUFFIX));
        Ok(Self {
            index: format!("{name}{INDEX_SUFFIX}"),
            stem: stem.into(),
            suffix: suffix.into(),
            listed_before,
        })
    }

    fn shard_name(&self, tag: Option<&str>, number: usize, count: usize) -> String {
        let Self { stem, suffix, .. } = self;
        let tag = tag.map_or(String::new(), |tag| format!("-{tag}"));
        format!("{stem}{tag}-{number:05}-of-{count:05}{suffix}")
    }

    fn is_shard_name(&self, name: &str) -> Option<bool> {
        let middle = name.strip_prefix(&self.stem)?.strip_suffix(&self.suffix)?;
        let is_count =
            |text: &str| text.len() >= 5 && text.bytes().all(|digit| digit.is_ascii_digit());
        let is_tag = |text: &str| {
            text.len() == TAG_LEN && text.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        Some(match middle.split('-').collect::<Vec<_>>()[..] {
            ["", number, "of", count] => is_count(number) && is_count(count),
            ["", tag, number, "of", count] => is_tag(tag) && is_count(number) && is_count(count),
            _ => false,
        })
    }
}

fn listed_in(index: &[u8]) -> Result<HashSet<String>> {
    Ok(Index::parse(index)?.weight_map.into_values().collect())
}

impl FileSet for ShardNames {
    fn commit_name(&self) -> &str {
        &self.index
    }

    fn is_part(&self, name: &str) -> bool {
        self.listed_before.contains(name) || self.is_shard_name(name) == Some(true)
    }

    fn parts_in(&self, commit: &[u8]) -> Result<HashSet<String>> {
        listed_in(commit)
    }

    fn needed_by_others(
        &self,
        folder: &Location,
        names: &[String],
        _: bool,
    ) -> Result<HashSet<String>> {
        let mut needed = HashSet::new();
        for name in names
            .iter()
            .filter(|name| name.ends_with(INDEX_SUFFIX) && **name != self.index)
        {
            match folder.join(name).read() {
                Err(error) if error.is_a_folder() => {}
                index => needed.extend(
                    index?
                        .and_then(|index| listed_in(&index).ok())
                        .unwrap_or_default(),
                ),
            }
        }
        Ok(needed)
    }
}
