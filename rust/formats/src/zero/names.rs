//! What the names of DeepSpeed's files say.

use crate::Result;
use crate::error::{corrupt, unsupported};
use crate::source::Folder;

pub const LATEST: &str = "latest";
const LONGEST_TAG: u64 = 1024;
const MODEL_SUFFIX: &str = "_mp_rank_00_model_states.pt";
const OPTIMIZER_SUFFIX: &str = "_mp_rank_00_optim_states.pt";
const PREFIX: &str = "zero_pp_rank_";
const BF16_PREFIX: &str = "bf16_zero_pp_rank_";
/// The one model file of stages 1 and 2.
const SHARED_MODEL: &str = "mp_rank_00_model_states.pt";

/// Whether a file's name is a sign of some layout.
type Shows = fn(&str) -> bool;

fn is_deepspeeds(name: &str) -> bool {
    let is_state = name.ends_with("model_states.pt") || name.ends_with("_optim_states.pt");
    is_state && !name.starts_with('.') && (name.contains("mp_rank_") || name.starts_with("layer_"))
}

pub fn matches(names: &[String]) -> bool {
    names.iter().any(|name| is_deepspeeds(name))
}

/// The subfolder that the file `latest` names, if there is such a file.
pub fn latest_tag(folder: &mut Folder) -> Result<Option<String>> {
    if !folder.has(LATEST)? {
        return Ok(None);
    }
    let text = String::from_utf8(folder.open(LATEST)?.read_prefix(LONGEST_TAG)?);
    // People edit this file to go back a step. An editor may add a byte order mark, and a shell's
    // completion a slash.
    let text = text.as_deref().unwrap_or_default();
    let tag = text.trim_start_matches('\u{feff}').trim();
    let tag = tag.trim_start_matches("./").trim_end_matches('/');
    let is_inside = |part| !matches!(part, "" | "." | "..");
    Ok((tag.split('/').all(is_inside) && !tag.contains(char::is_control)).then(|| tag.into()))
}

fn rank_in(name: &str, suffix: &str) -> Option<usize> {
    let rest = name.strip_prefix(BF16_PREFIX).or(name.strip_prefix(PREFIX));
    rest?.strip_suffix(suffix)?.parse().ok()
}

/// The rank whose optimizer file this record was written to. torch names a zip's folder after its file.
pub fn rank_of_record(record: &str) -> Option<usize> {
    let (stem, _) = record.split_once('/')?;
    rank_in(&format!("{stem}.pt"), OPTIMIZER_SUFFIX)
}

/// The files of one tag's folder.
pub struct Names<'a> {
    all: &'a [String],
    /// Each optimizer file's rank and name, in the order of the ranks.
    pub optimizers: Vec<(usize, &'a str)>,
}

impl<'a> Names<'a> {
    /// Refuses the layouts that are not handled.
    pub fn new(all: &'a [String]) -> Result<Self> {
        let ours = || all.iter().filter(|name| is_deepspeeds(name));
        let refused: [(&str, Shows); 3] = [
            ("experts", |name| {
                name.contains("expert_") || name.starts_with("expp_")
            }),
            ("pipeline parallelism", |name| name.starts_with("layer_")),
            ("tensor parallelism", |name| !name.contains("mp_rank_00_")),
        ];
        for (layout, shows) in refused {
            if let Some(name) = ours().find(|name| shows(name)) {
                return Err(refusal(layout, name));
            }
        }
        let ranked = |name: &'a String| Some((rank_in(name, OPTIMIZER_SUFFIX)?, name.as_str()));
        let mut optimizers: Vec<_> = all.iter().filter_map(ranked).collect();
        optimizers.sort_unstable();
        let is_bf16 = |(_, name): &&(usize, &str)| name.starts_with(BF16_PREFIX);
        let plain = optimizers.iter().find(|file| !is_bf16(file));
        if let (Some((_, a)), Some((_, b))) = (optimizers.iter().find(is_bf16), plain) {
            return Err(corrupt!("{a:?} and {b:?} are of different saves"));
        }
        Ok(Self { all, optimizers })
    }

    /// Whether each rank has a model file, as in stage 3.
    pub fn has_model_per_rank(&self) -> bool {
        let mut names = self.all.iter();
        names.any(|name| rank_in(name, MODEL_SUFFIX).is_some())
    }

    pub fn optimizer(&self, rank: usize) -> String {
        let is_bf16 =
            (self.optimizers.first()).is_some_and(|(_, name)| name.starts_with(BF16_PREFIX));
        let prefix = if is_bf16 { BF16_PREFIX } else { PREFIX };
        format!("{prefix}{rank}{OPTIMIZER_SUFFIX}")
    }

    /// A rank's model file, or else the one that all share.
    pub fn model(rank: Option<usize>) -> String {
        rank.map_or(SHARED_MODEL.into(), |rank| {
            format!("{PREFIX}{rank}{MODEL_SUFFIX}")
        })
    }
}

/// `file` is the one that shows the layout.
pub fn refusal(layout: &str, file: &str) -> crate::Error {
    unsupported!(
        "it is a DeepSpeed checkpoint with {layout}, as {file:?} shows, which is not consolidated; \
         its files open one by one"
    )
}
