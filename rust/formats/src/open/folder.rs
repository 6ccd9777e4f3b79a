//! Which checkpoint a folder stands for, and which others it holds.

use std::collections::HashSet;

use tensorkeep_store::publish::is_marker;
use tensorkeep_store::{Kind, Listed, Location};

use super::{Found, foreign};
use crate::error::unsupported;
use crate::source::Folder;
use crate::table::has_known_suffix;
use crate::{
    Checkpoint, Contents, Error, ErrorKind, Result, dcp, gguf, ranks, safetensors, sharded, torch,
    zero,
};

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
/// Files with these names count only if their content is a checkpoint's, or is lost.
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
    let is_saving = names.iter().any(|name| is_marker(name));
    if candidates.is_empty() {
        for name in visible(names) {
            if has_known_suffix(name) || folder.has(&format!("{name}/data.pkl"))? {
                candidates.push(name);
            }
        }
        let is_shard = |name: &&str| name.contains("-of-0");
        if is_saving {
            candidates.retain(|name| !is_shard(name) && *name != dcp::LIGHTNING_EXTRAS);
        } else if let Some(shard) = candidates.iter().copied().find(is_shard) {
            let cause =
                format!("the folder has shards such as {shard:?}, but their index.json is missing");
            return Err(ErrorKind::Incomplete(cause).into());
        }
    }
    if let [only] = candidates[..] {
        return Ok(only.into());
    }
    if let Some(adapter) = only_adapter(folder, names, &candidates)? {
        return Ok(adapter);
    }
    if candidates.is_empty() && !is_saving && !folder.has(zero::LATEST)? {
        candidates = last_resorts(folder)?;
    }
    Err(match candidates[..] {
        [only] => return Ok(only.into()),
        [] if is_saving => {
            let cause =
                "the folder holds no checkpoint yet: its save has not finished, or was stopped";
            ErrorKind::Conflict(cause.into()).into()
        }
        [] if names.is_empty() => unsupported!("the folder is empty"),
        [] => unsupported!("the folder holds no checkpoint"),
        _ => unsupported!(
            "the folder holds several checkpoints; name one of {:?}",
            &candidates[..candidates.len().min(8)]
        ),
    })
}

/// The files that count in a folder with no other checkpoint: GGUF models, each by its first file,
/// or else `.npz` files. Beside subfolders, as in a run's folder, those are more likely to be data.
fn last_resorts(folder: &Folder) -> Result<Vec<&str>> {
    let entries = folder.entries()?.iter();
    let (subfolders, files): (Vec<_>, Vec<_>) = entries
        .filter(|entry| !entry.name.starts_with('.'))
        .partition(|entry| entry.kind == Kind::Folder);
    let names = || files.iter().map(|file| file.name.as_str());
    let models: Vec<_> = names().filter(|name| gguf::starts_model(name)).collect();
    if models.is_empty() && subfolders.is_empty() {
        return Ok(names().filter(|name| name.ends_with(".npz")).collect());
    }
    Ok(models)
}

/// The checkpoint that the files of several ranks make, with their relative paths. A folder stands
/// for it only if it has no main file.
pub fn read_joined(
    contents: &mut Contents,
    folder: &mut Folder,
    names: &[String],
) -> Result<Option<(Found, Vec<String>)>> {
    match zero::read(contents, folder, names)? {
        None => ranks::read(contents, folder, names),
        found => Ok(found),
    }
}

/// PEFT puts the default adapter in the folder itself, and one with a name in a subfolder.
fn only_adapter(folder: &Folder, names: &[String], candidates: &[&str]) -> Result<Option<String>> {
    let adapter_under = |prefix: &str| {
        let paths = ADAPTERS.iter().map(|name| format!("{prefix}{name}"));
        let mut found =
            paths.filter_map(|path| folder.has(&path).map(|has| has.then_some(path)).transpose());
        found.next()
    };
    let mut others = candidates
        .iter()
        .filter(|name| !ADAPTERS.contains(name) && !is_training_state(name));
    if let Some(adapter) = adapter_under("").transpose()? {
        let is_weights = |name: &&str| name.contains(".safetensors") || name.contains("model");
        return Ok((!others.any(is_weights)).then_some(adapter));
    }
    let mut named = visible(names).filter_map(|name| adapter_under(&format!("{name}/")));
    let first = named.next().transpose()?;
    Ok(first.filter(|_| named.next().is_none() && others.next().is_none()))
}

/// Fails if opening `folder` would give something else than a save that commits the file `commit`.
pub fn check_not_shadowed(folder: &Location, commit: &str) -> Result<()> {
    // In a bucket, a file and a folder can have one name, and readers take the file.
    if folder.kind()? == Some(Kind::File) {
        let cause = format!("{folder} is a file, and this save needs a folder; remove it first");
        return Err(ErrorKind::Shadowed(cause).into());
    }
    let folder = Folder::new(folder.clone());
    let mut names = match folder.names() {
        Err(error) if error.is_absence() => return Ok(()),
        names => names?,
    };
    let preferred = if let Some(replaced) = commit.strip_suffix(sharded::INDEX_SUFFIX) {
        names.retain(|name| name != replaced && name != commit);
        names.push(commit.into());
        if dcp::matches(&names) {
            Some("distributed checkpoint".into())
        } else if folder.has("data.pkl")? {
            Some("data.pkl".into())
        } else {
            main_file(&folder, &names)
                .ok()
                .filter(|name| name != commit)
        }
    } else {
        // Only this file is merged over a distributed checkpoint.
        names.into_iter().find(|name| name == dcp::LIGHTNING_EXTRAS)
    };
    preferred.map_or(Ok(()), |preferred| {
        let folder = folder.location();
        let cause = format!("readers of {folder} would prefer its {preferred}; remove that first");
        Err(Error::from(ErrorKind::Shadowed(cause)))
    })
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
    /// The checkpoints in a folder and below it, by relative path; none if it is no folder.
    ///
    /// A set of shards or a distributed checkpoint counts as one, and so do the ranks' files that
    /// opening the folder joins. Hidden names, which unfinished saves have, and links to folders
    /// are passed over.
    pub fn all_in(location: &Location) -> Result<Vec<(String, Standing)>> {
        let (mut found, mut main, mut joined) = (Vec::new(), None, HashSet::new());
        let mut pending =
            Vec::from_iter((location.kind()? == Some(Kind::Folder)).then(String::new));
        while let Some(under) = pending.pop() {
            let mut folder = Folder::new(location.join(&under));
            let names = match folder.names() {
                Err(_) if !under.is_empty() => {
                    // Opening it will say what is wrong.
                    found.push((under, Standing::Checkpoint));
                    continue;
                }
                names => names?,
            };
            let (is_distributed, is_unzipped) = (dcp::matches(&names), folder.has("data.pkl")?);
            let is_one = is_distributed || is_unzipped;
            if under.is_empty() {
                main = is_one
                    .then(String::new)
                    .or_else(|| main_file(&folder, &names).ok());
                if main.is_none()
                    && let Ok(Some((_, files))) =
                        read_joined(&mut Contents::default(), &mut folder, &names)
                {
                    main = Some(String::new());
                    joined.extend(files);
                }
            }
            // Many a folder of data has a `data.pkl`, but not torch's `version` beside it.
            if is_distributed || (is_unzipped && (under.is_empty() || folder.has("version")?)) {
                found.push((under.clone(), Standing::Checkpoint));
            }
            let mut parts = HashSet::new();
            parts.extend(is_distributed.then(|| "meta.pt".to_owned()));
            for index in visible(&names).filter(|name| name.ends_with(sharded::INDEX_SUFFIX)) {
                let shards = folder.open(index).and_then(|at| sharded::shard_names(&at));
                parts.extend(shards.unwrap_or_default());
            }
            for Listed { name, kind, .. } in folder.entries()? {
                let relative = if under.is_empty() {
                    name.clone()
                } else {
                    format!("{under}/{name}")
                };
                if name.starts_with('.') || parts.contains(name) || joined.contains(&relative) {
                    continue;
                } else if *kind == Kind::Folder {
                    pending.push(relative);
                } else if let Some(standing) = standing_of(folder.location(), name) {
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

fn standing_of(folder: &Location, name: &str) -> Option<Standing> {
    let unpacked = name.strip_suffix(".gz").unwrap_or(name);
    let (is_index, is_rare) = (
        name.ends_with(sharded::INDEX_SUFFIX),
        ends_with_any(unpacked, &RARER_SUFFIXES),
    );
    if !(is_index || is_rare || has_known_suffix(unpacked)) {
        return None;
    }
    // Reading a pipe could wait for ever.
    if matches!(
        folder.join(name).kind(),
        Ok(Some(Kind::Folder | Kind::Special))
    ) {
        return None;
    }
    let file = Folder::new(folder.clone()).open(name);
    let Ok(head) = file.and_then(|file| file.read_prefix(512)) else {
        return Some(Standing::Checkpoint);
    };
    if safetensors::matches(&head) || torch::has_signature(&head) {
        return Some(Standing::Checkpoint);
    }
    // No sound file of any kind is empty, all zeros, or only the start of a zip's signature.
    let is_wiped = head.iter().all(|&byte| byte == 0) || b"PK\x03".starts_with(&head);
    if is_rare && (is_wiped || foreign::placeholder(&head).is_some()) {
        return Some(Standing::Ruined);
    }
    if is_rare && (unpacked == name || unpacked.ends_with(".pkl")) {
        return None;
    }
    let file_name = name.strip_suffix(sharded::INDEX_SUFFIX).unwrap_or(unpacked);
    let is_certain = ends_with_any(file_name, &[".safetensors", ".tk"])
        || is_training_state(file_name)
        || MODELS.contains(&name)
        || ADAPTERS.contains(&name)
        || file_name.starts_with("pytorch_model");
    let is_likely = is_certain || !ends_with_any(unpacked, &[".bin", sharded::INDEX_SUFFIX]);
    Some(match head[..] {
        [] | [0x80, 2..=5, ..] | [0x1f, 0x8b, ..] if is_likely => Standing::Checkpoint,
        _ if is_index && is_certain => Standing::Ruined,
        _ if is_index && sharded::matches(&head) => Standing::Checkpoint,
        _ if foreign::other_kind(&head).is_some() => Standing::Foreign,
        _ if is_certain || (is_likely && (is_wiped || foreign::placeholder(&head).is_some())) => {
            Standing::Ruined
        }
        _ => Standing::Foreign,
    })
}
