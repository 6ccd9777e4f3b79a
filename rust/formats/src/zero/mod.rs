//! DeepSpeed's ZeRO checkpoints. They open as the state dict of their master weights, which lie
//! in flat partitions in the ranks' optimizer files.

mod flat;
mod names;
mod states;
mod weights;

pub(crate) use self::names::LATEST;
use self::names::{Names, refusal};
use self::states::{ModelState, OptimizerState};
use crate::error::{corrupt, unsupported};
use crate::open::Found;
use crate::ranks::{RankFiles, missing_rank};
use crate::source::Folder;
use crate::{Contents, Format, Result};

/// Where offloading to NVMe puts the partitions, in place of the optimizer files.
const OFFLOADED: &str = "offloaded_tensors";

/// Reads a tag's folder, or the folder whose file `latest` names one. Gives the relative paths of
/// the files too. `None` if it is neither.
pub(crate) fn read(
    contents: &mut Contents,
    folder: &mut Folder,
    names: &[String],
) -> Result<Option<(Found, Vec<String>)>> {
    if names::matches(names) {
        return read_tag(contents, folder, names).map(Some);
    }
    let Some(tag) = names::latest_tag(folder)? else {
        return Ok(None);
    };
    let mut inner = Folder::new(folder.location().join(&tag));
    let inside = match inner.names() {
        Err(error) if error.is_absence() => Vec::new(),
        inside => inside?,
    };
    if !names::matches(&inside) {
        // Other programs write a file of that name too.
        let is_deepspeeds = tag.starts_with("global_step") || folder.has("zero_to_fp32.py")?;
        if inside.is_empty() && is_deepspeeds {
            return Err(unsupported!(
                "DeepSpeed's folder {tag:?}, which the file \"latest\" names, is missing or empty"
            ));
        }
        return Ok(None);
    }
    let (found, files) = read_tag(contents, &mut inner, &inside)?;
    let paths = files.iter().map(|name| format!("{tag}/{name}"));
    Ok(Some((found, paths.collect())))
}

fn read_tag(
    contents: &mut Contents,
    folder: &mut Folder,
    all: &[String],
) -> Result<(Found, Vec<String>)> {
    let names = Names::new(all)?;
    if all.iter().any(|name| name == OFFLOADED) {
        return Err(refusal("partitions offloaded to NVMe", OFFLOADED));
    }
    let mut files = RankFiles::new(folder);
    let model_name = Names::model(names.has_model_per_rank().then_some(0));
    let model = ModelState::new(&files.read(contents, &model_name)?)?;
    files.open_together(names.optimizers.iter().map(|(_, name)| *name))?;
    let ranks = read_optimizers(contents, &mut files, &names)?;
    let first_name = names.optimizer(0);
    if ranks[0].is_stage_3 != names.has_model_per_rank() {
        return Err(of_different_saves(&model_name, &first_name, "the stage"));
    }

    let mut fragments = vec![model.frozen.clone()];
    if ranks[0].is_stage_3 {
        let others: Vec<_> = (1..ranks.len())
            .map(|rank| Names::model(Some(rank)))
            .collect();
        files.open_together(others.iter().map(String::as_str))?;
        for name in &others {
            let other = ModelState::new(&files.read(contents, name)?)?;
            if other.outline != model.outline {
                return Err(of_different_saves(
                    &model_name,
                    name,
                    "the step or the parameters",
                ));
            }
            fragments.push(other.frozen);
        }
    }
    let root = weights::state_dict(contents, &model, &fragments, &ranks)?;
    Ok((Found::new(Format::Zero, root), files.finish(contents)?))
}

/// The state of every rank, of which there is at least one.
fn read_optimizers(
    contents: &mut Contents,
    files: &mut RankFiles,
    names: &Names,
) -> Result<Vec<OptimizerState>> {
    let mut ranks = Vec::<OptimizerState>::new();
    for &(rank, name) in &names.optimizers {
        if ranks.first().is_some_and(|first| rank >= first.world_size) || rank < ranks.len() {
            return Err(corrupt!(
                "{name:?} is a file too many, probably from another save"
            ));
        } else if rank > ranks.len() {
            break;
        }
        let state = OptimizerState::new(&files.read(contents, name)?, rank)?;
        if let Some(what) = ranks.first().and_then(|first| first.difference(&state)) {
            return Err(of_different_saves(&names.optimizer(0), name, what));
        }
        ranks.push(state);
    }
    match ranks.first() {
        Some(first) if ranks.len() == first.world_size => Ok(ranks),
        _ => Err(missing_rank(ranks.len(), &names.optimizer(ranks.len()))),
    }
}

fn of_different_saves(a: &str, b: &str, what: &str) -> crate::Error {
    corrupt!("{a:?} and {b:?} are of different saves: they differ in {what}")
}
