//! The folder of a training run, in which each step is a file or a distributed checkpoint.

use std::collections::HashMap;
use std::sync::Arc;

use tensorkeep_store::publish::{self, FileSet, NewFolder};
use tensorkeep_store::{Kind, Lease, Listed, Location};

use crate::dcp::{self, DcpFiles};
use crate::output::{self, Draft};
use crate::tk::delta;
use crate::{Error, Progress, Result};

const LOCK: &str = ".tensorkeep.lock";

/// Creates the folder and becomes its one writer.
pub fn claim(run: &Location) -> Result<Box<dyn Lease>> {
    run.make_folder()?;
    run.store().claim(&run.join(LOCK))
}

/// Removes what killed saves left, and returns what went wrong in removing.
///
/// Version 1 of the Checkpointer did not record who owns its unfinished files. Those go only if the
/// caller `is_alone`, as it is under a lock.
pub fn sweep(run: &Location, is_alone: bool) -> Result<Vec<Error>> {
    let entries = run.list()?;
    let ownerless = entries
        .iter()
        .filter(|entry| is_alone && is_ownerless_leftover(&entry.name));
    let outcomes = ownerless.map(|Listed { name, kind, .. }| match kind {
        Kind::Folder => run.join(name).remove_tree(),
        _ => run.join(name).remove(),
    });
    let errors = outcomes.filter_map(Result::err);
    Ok(errors
        .chain(publish::sweep_folders(run, &entries, &DcpFiles))
        .collect())
}

fn is_ownerless_leftover(name: &str) -> bool {
    let between = |prefix, suffix| name.strip_prefix(prefix)?.strip_suffix(suffix);
    let is_tag = |tag: &str| tag.len() == 16 && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    between(".tensorkeep-", ".tmp").is_some_and(is_tag)
        || between(".step-", ".unfinished").is_some_and(|step| step.parse::<u128>().is_ok())
}

/// What the folder holds, less the steps that are unfinished. A missing folder holds nothing.
pub fn entries(run: &Location) -> Result<Vec<Listed>> {
    let mut entries = match run.list() {
        Err(error) if error.is_not_found() => return Ok(Vec::new()),
        entries => entries?,
    };
    let unfinished = publish::unfinished_folders(run, &entries, &DcpFiles)?;
    entries.retain(|entry| !unfinished.contains(&entry.name));
    Ok(entries)
}

/// A folder of other files may share a step's name. An empty one on a disk may have been a step.
/// In a bucket it is the trace of a removed one, which some servers list for a while.
pub fn may_be_step(folder: &Location) -> Result<bool> {
    let names = folder.names()?;
    let is_ours = |name: &String| name == DcpFiles.commit_name() || DcpFiles.is_part(name);
    Ok((names.is_empty() && folder.store().is_local()) || names.iter().any(is_ours))
}

/// The step that this one is a delta of. It takes no key, and fails if it cannot tell.
pub fn base_of(step: &Location, is_folder: bool) -> Result<Option<Location>> {
    if is_folder {
        dcp::base_of(step)
    } else {
        delta::base_of(step)
    }
}

/// Saves `draft` durably as `step`, and only then removes the `obsolete` steps beside it.
///
/// Once the new step is durable the call succeeds, and returns what went wrong in removing.
pub fn commit_file(
    step: &Location,
    draft: &dyn Draft,
    obsolete: &[String],
    progress: &Progress,
) -> Result<Vec<Error>> {
    output::save(step, draft, true, progress)?;
    Ok(prune(step, obsolete))
}

/// Starts a step that is a folder. Its ranks then publish a distributed checkpoint in it.
pub fn begin_folder(step: &Location) -> Result<NewFolder> {
    // What a save on another machine left may have been too recent to remove when the run began.
    _ = sweep(&step.parent(), false);
    NewFolder::begin(step, Arc::new(DcpFiles))
}

/// As [`commit_file`], for a folder whose checkpoint is committed.
pub fn commit_folder(
    step: &Location,
    folder: NewFolder,
    obsolete: &[String],
) -> Result<Vec<Error>> {
    folder.finish()?;
    Ok(prune(step, obsolete))
}

/// Removes the steps in the order given, in which a delta comes before its base. What may be a
/// delta is durably gone before the next removal begins, and if it stays, so do the rest.
fn prune(new: &Location, obsolete: &[String]) -> Vec<Error> {
    let run = new.parent();
    let obsolete: Vec<_> = obsolete
        .iter()
        .filter(|name| Some(name.as_str()) != new.name())
        .collect();
    if obsolete.is_empty() {
        return Vec::new();
    }
    let entries = match run.confirm_lease().and_then(|()| run.list()) {
        Ok(entries) => entries,
        Err(error) => return vec![error],
    };
    let kinds: HashMap<_, _> = entries.iter().map(|it| (&it.name, it.kind)).collect();
    let (mut errors, mut is_synced) = (Vec::new(), true);
    for name in obsolete {
        let Some(&kind) = kinds.get(name) else {
            continue;
        };
        let (step, is_folder) = (run.join(name), kind == Kind::Folder);
        let removed = match is_folder {
            true => publish::remove_folder(&step, &DcpFiles),
            false => step.remove(),
        };
        let is_zip = name.ends_with(".pt");
        let removed = removed.and_then(|()| if is_zip { Ok(()) } else { run.sync_folder() });
        is_synced = !is_zip && removed.is_ok();
        if let Err(error) = removed {
            errors.push(error);
            if !is_zip && !matches!(base_of(&step, is_folder), Ok(None)) {
                break;
            }
        }
    }
    if !is_synced {
        errors.extend(run.sync_folder().err());
    }
    errors
}
