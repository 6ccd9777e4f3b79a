//! Which checkpoint a folder stands for, and which others it holds.

use std::collections::HashSet;
use std::path::Path;

use super::foreign;
use crate::error::{corrupt, unsupported};
use crate::source::Folder;
use crate::{Checkpoint, Result, dcp, safetensors, sharded, torch};

/// In the order in which `transformers` prefers them.
const MODELS: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const ADAPTERS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// How the names start of the files that trainers put beside the weights.
const TRAINING_STATE: [&str; 5] = [
    "optimizer",
    "scheduler",
    "scaler",
    "rng_state",
    "training_args",
];
const SUFFIXES: [&str; 6] = [".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tk"];
/// Files with these names count only if their content is a checkpoint's.
const RARER_SUFFIXES: [&str; 3] = [".pkl", ".pth.tar", ".pt.tar"];

fn ends_with_any(name: &str, suffixes: &[&str]) -> bool {
    suffixes.iter().any(|suffix| name.ends_with(suffix))
}

fn is_training_state(name: &str) -> bool {
    let stem = name.split('.').next().unwrap_or(name);
    let is_rank = |rest: &str| rest.bytes().all(|at| at == b'_' || at.is_ascii_digit());
    TRAINING_STATE
        .iter()
        .any(|start| stem.strip_prefix(start).is_some_and(is_rank))
}

fn visible(names: &[String]) -> impl Iterator<Item = &str> {
    let all = names.iter().map(String::as_str);
    all.filter(|name| !name.starts_with('.'))
}

/// The checkpoint that opening the folder gives.
pub fn main_file(folder: &Folder, names: &[String]) -> Result<String> {
    let is_there = |wanted: &&str| visible(names).any(|name| name == *wanted);
    if let Some(name) = MODELS.into_iter().find(is_there) {
        return Ok(name.into());
    }
    let mut candidates: Vec<_> = visible(names)
        .filter(|name| name.ends_with(sharded::INDEX_SUFFIX))
        .collect();
    if candidates.is_empty() {
        let is_unzipped = |name: &str| folder.has(&format!("{name}/data.pkl"));
        candidates.extend(
            visible(names).filter(|name| ends_with_any(name, &SUFFIXES) || is_unzipped(name)),
        );
        if let Some(shard) = candidates.iter().find(|name| name.contains("-of-0")) {
            return Err(corrupt!(
                "the folder has shards such as {shard:?}, but their index.json is missing"
            ));
        }
    }
    if let [only] = candidates[..] {
        return Ok(only.into());
    }
    only_adapter(folder, names, &candidates).ok_or_else(|| match candidates[..] {
        [] if names.is_empty() => unsupported!("the folder is empty"),
        [] => unsupported!("the folder holds no checkpoint"),
        _ => unsupported!(
            "the folder holds several checkpoints; name one of {:?}",
            &candidates[..candidates.len().min(8)]
        ),
    })
}

/// PEFT puts the default adapter in the folder itself, and one with a name in a subfolder.
fn only_adapter(folder: &Folder, names: &[String], candidates: &[&str]) -> Option<String> {
    let adapter_under = |prefix: &str| {
        let mut paths = ADAPTERS.iter().map(|name| format!("{prefix}{name}"));
        paths.find(|path| folder.has(path))
    };
    let mut others = candidates
        .iter()
        .filter(|name| !ADAPTERS.contains(name) && !is_training_state(name));
    if let Some(adapter) = adapter_under("") {
        let is_weights = |name: &&str| name.contains(".safetensors") || name.contains("model");
        return (!others.any(is_weights)).then_some(adapter);
    }
    let mut named = visible(names).filter_map(|name| adapter_under(&format!("{name}/")));
    named
        .next()
        .filter(|_| named.next().is_none() && others.next().is_none())
}

/// What a file in a folder is, as far as its name and its first bytes tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It is what opening the folder gives.
    Main,
    Checkpoint,
    /// Its name is a checkpoint's beyond doubt, and its content is of no known kind.
    Ruined,
    /// It only shares a suffix with checkpoints, as a `.bin` file of tokens does.
    Foreign,
}

impl Standing {
    pub fn name(self) -> &'static str {
        match self {
            Standing::Main => "main",
            Standing::Checkpoint => "checkpoint",
            Standing::Ruined => "ruined",
            Standing::Foreign => "foreign",
        }
    }
}

impl Checkpoint {
    /// The checkpoints in a folder and below it, by relative path; none if `path` is no folder.
    ///
    /// A set of shards or a distributed checkpoint counts as one. Hidden names, which unfinished
    /// saves have, and links to folders are passed over.
    pub fn all_in(path: &Path) -> Result<Vec<(String, Standing)>> {
        let (mut found, mut main) = (Vec::new(), None);
        let mut pending = Vec::from_iter(path.is_dir().then(String::new));
        while let Some(under) = pending.pop() {
            let mut folder = Folder::new(&path.join(&under));
            let names = match folder.list() {
                Err(_) if !under.is_empty() => {
                    // Opening it will say what is wrong.
                    found.push((under, Standing::Checkpoint));
                    continue;
                }
                names => names?,
            };
            let (is_distributed, is_unzipped) = (dcp::matches(&names), folder.has("data.pkl"));
            let is_one = is_distributed || is_unzipped;
            if under.is_empty() {
                main = is_one
                    .then(String::new)
                    .or_else(|| main_file(&folder, &names).ok());
            }
            // Many a folder of data has a `data.pkl`, but not torch's `version` beside it.
            if is_distributed || (is_unzipped && (under.is_empty() || folder.has("version"))) {
                found.push((under.clone(), Standing::Checkpoint));
            }
            let mut parts = HashSet::new();
            parts.extend(is_distributed.then(|| "meta.pt".to_owned()));
            for index in visible(&names).filter(|name| name.ends_with(sharded::INDEX_SUFFIX)) {
                let shards = folder.open(index).and_then(|at| sharded::shard_names(&at));
                parts.extend(shards.unwrap_or_default());
            }
            for name in visible(&names).filter(|&name| !parts.contains(name)) {
                let relative = Path::new(&under).join(name).display().to_string();
                let entry = folder.path().join(name).symlink_metadata();
                if entry.is_ok_and(|entry| entry.is_dir()) {
                    pending.push(relative);
                } else if let Some(standing) = standing_of(folder.path(), name) {
                    found.push((relative, standing));
                }
            }
        }
        found.retain(|(name, _)| Some(name) != main.as_ref());
        found.sort_by(|a, b| a.0.cmp(&b.0));
        let main = main.map(|name| (name, Standing::Main));
        Ok(main.into_iter().chain(found).collect())
    }
}

fn standing_of(folder: &Path, name: &str) -> Option<Standing> {
    let (is_index, is_rare) = (
        name.ends_with(sharded::INDEX_SUFFIX),
        ends_with_any(name, &RARER_SUFFIXES),
    );
    if !(is_index || is_rare || ends_with_any(name, &SUFFIXES)) {
        return None;
    }
    // Reading a pipe could wait for ever.
    if folder.join(name).metadata().is_ok_and(|at| !at.is_file()) {
        return None;
    }
    let file = Folder::new(folder).open(name);
    let Ok(head) = file.and_then(|file| file.read_prefix(512)) else {
        return Some(Standing::Checkpoint);
    };
    if safetensors::matches(&head) || torch::has_signature(&head) {
        return Some(Standing::Checkpoint);
    }
    if is_rare {
        return None;
    }
    let file_name = name.strip_suffix(sharded::INDEX_SUFFIX).unwrap_or(name);
    let is_certain = ends_with_any(file_name, &[".safetensors", ".tk"])
        || is_training_state(file_name)
        || MODELS.contains(&name)
        || ADAPTERS.contains(&name)
        || file_name.starts_with("pytorch_model");
    let is_likely = is_certain || !ends_with_any(name, &[".bin", sharded::INDEX_SUFFIX]);
    Some(match head[..] {
        [] | [0x80, 2..=5, ..] | [0x1f, 0x8b, ..] if is_likely => Standing::Checkpoint,
        _ if is_index && is_certain => Standing::Ruined,
        _ if is_index && sharded::matches(&head) => Standing::Checkpoint,
        _ if foreign::other_kind(&head).is_some() => Standing::Foreign,
        _ if is_certain || (is_likely && foreign::placeholder(&head).is_some()) => Standing::Ruined,
        _ => Standing::Foreign,
    })
}
