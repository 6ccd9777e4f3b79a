//! Which of a folder's files are those of a model's ranks, as far as their names tell.

use std::collections::BTreeMap;
use std::ops::Range;

const SUFFIXES: [&str; 4] = [".pt", ".pth", ".bin", ".ckpt"];
/// Words in the names of the files that trainers put beside the weights.
const TRAINING_STATE: [&str; 6] = ["optim", "extra", "rng", "random", "sched", "data"];

/// Files whose names differ only in one number.
pub struct Family<'a> {
    before: &'a str,
    after: &'a str,
    /// Each file's number and name, in the order of the numbers.
    pub files: Vec<(usize, &'a str)>,
    /// Whether the names call that number a rank or a shard.
    pub names_ranks: bool,
    pub world_size: Option<usize>,
}

impl<'a> Family<'a> {
    /// The one family that is likeliest to hold the weights, unless several are as likely.
    pub fn of_weights(names: &'a [String]) -> Option<Self> {
        let mut families = BTreeMap::<_, Self>::new();
        for name in names {
            if name.starts_with('.') || !SUFFIXES.iter().any(|suffix| name.ends_with(suffix)) {
                continue;
            }
            let of_rank = digits_after(name, "rank").or_else(|| digits_after(name, "shard"));
            let Some(digits) = of_rank.clone().or_else(|| last_digits(name)) else {
                continue;
            };
            let Ok(number) = name[digits.clone()].parse() else {
                continue;
            };
            let (before, after) = (&name[..digits.start], &name[digits.end..]);
            let family = families.entry((before, after)).or_insert_with(|| Self {
                before,
                after,
                files: Vec::new(),
                names_ranks: of_rank.is_some(),
                world_size: digits_after(name, "world_size").and_then(|at| name[at].parse().ok()),
            });
            family.files.push((number, name));
        }
        let mut families: Vec<_> = families.into_values().collect();
        families.sort_by_key(Self::likelihood);
        let mut best = families.pop()?;
        best.files.sort_unstable();
        let is_tied = (families.last()).is_some_and(|next| next.likelihood() == best.likelihood());
        (!is_tied && (best.names_ranks || best.files[0].0 == 0)).then_some(best)
    }

    fn likelihood(&self) -> (bool, bool, bool) {
        let says = |word: &str| self.before.contains(word) || self.after.contains(word);
        let is_training_state = TRAINING_STATE.into_iter().any(says);
        (!is_training_state, self.names_ranks, says("model"))
    }

    /// What a rank's file would be called.
    pub fn name_of(&self, rank: usize) -> String {
        let Self { before, after, .. } = self;
        let digits = |(_, name): &(usize, &str)| name.len() - before.len() - after.len();
        let width = self.files.iter().map(digits).min().unwrap_or(1);
        format!("{before}{rank:0width$}{after}")
    }
}

/// Where the number is that follows the last `word` which has one, as in `rank_3` or `Rank3`.
fn digits_after(name: &str, word: &str) -> Option<Range<usize>> {
    let lower = name.to_ascii_lowercase();
    lower.rmatch_indices(word).find_map(|(at, _)| {
        let rest = lower[at + word.len()..].trim_start_matches(['_', '-', '=', '.']);
        let (start, len) = (name.len() - rest.len(), leading_digits(rest.bytes()));
        (len > 0).then_some(start..start + len)
    })
}

fn last_digits(name: &str) -> Option<Range<usize>> {
    let end = name.rfind(|at: char| at.is_ascii_digit())? + 1;
    Some(end - leading_digits(name[..end].bytes().rev())..end)
}

fn leading_digits(bytes: impl Iterator<Item = u8>) -> usize {
    bytes.take_while(u8::is_ascii_digit).count()
}
