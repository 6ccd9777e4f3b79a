//! What our writers add to `.metadata`, in an attribute that torch ignores: the keys and the empty
//! dicts that flattening loses, and the names of the tensors that are wrapper subclasses.

use foldhash::{HashMap, HashSet};
use tensorkeep_pickle::{Construction, Graph, Id, Node, Object};

use super::metadata::{Step, malformed, path, text};
use crate::Result;
use crate::torch::count;

pub const ATTRIBUTE: &str = "tensorkeep";
const DEEPEST_KEY: usize = 16;

#[derive(Default)]
pub struct Notes {
    /// The key that the last step of a path is the text of.
    pub keys: HashMap<Vec<Step>, Id>,
    pub counters: HashSet<Vec<Step>>,
    /// Each empty dict's path, after the number of values that come before it.
    pub empty_dicts: Vec<(usize, Vec<Step>)>,
    pub subclasses: HashSet<String>,
}

impl Notes {
    /// Merges in the `notes` of a metadata file. The keys are copied into `tree`.
    pub fn add(&mut self, graph: &Graph, notes: Id, tree: &mut Graph) -> Result<()> {
        let unreadable = || malformed("a note on the saved structure");
        let rows = |name| {
            let table = graph.get(notes, name).and_then(|id| graph.sequence(id));
            table.unwrap_or_default().iter().copied()
        };
        // Many rows may share one long path, and each gets a copy of it.
        let mut bytes_left = (64 << 20) + 1024 * graph.len();
        let mut steps = |id| {
            let steps = path(graph, id)?.ok_or_else(unreadable)?;
            let size = steps.iter().map(Step::size).sum();
            bytes_left = bytes_left.checked_sub(size).ok_or_else(unreadable)?;
            Result::Ok(steps)
        };
        let pair = |row| match graph.sequence(row) {
            Some(&[first, second]) => Ok((first, second)),
            _ => Err(unreadable()),
        };
        let mut copier = KeyCopier {
            from: graph,
            into: tree,
            copies: HashMap::default(),
        };
        for row in rows("keys") {
            let (place, key) = pair(row)?;
            let key = copier.copy(key, 0).ok_or_else(unreadable)?;
            self.keys.insert(steps(place)?, key);
        }
        for place in rows("counters") {
            self.counters.insert(steps(place)?);
        }
        for row in rows("empty_dicts") {
            let (place, values_before) = pair(row)?;
            let values_before = count(graph, values_before).ok_or_else(unreadable)?;
            self.empty_dicts.push((values_before, steps(place)?));
        }
        for name in rows("subclasses") {
            let name = text(graph, name).ok_or_else(unreadable)?;
            if !self.subclasses.contains(name) {
                self.subclasses.insert(name.into());
            }
        }
        Ok(())
    }

    /// Sorts the empty dicts, and drops those in whose place another rank saved a value.
    pub fn fit_among<'a>(&mut self, values: impl Iterator<Item = &'a Vec<Step>>) {
        if !self.empty_dicts.is_empty() {
            let taken: HashSet<_> = values.map(Vec::as_slice).collect();
            let is_free = |path: &[Step]| !(1..=path.len()).any(|end| taken.contains(&path[..end]));
            self.empty_dicts.retain(|(_, path)| is_free(path));
            self.empty_dicts.sort_by_key(|(before, _)| *before);
        }
    }
}

/// Copies plain data only. The metadata is not authenticated, so it must not name any class.
struct KeyCopier<'a> {
    from: &'a Graph,
    into: &'a mut Graph,
    copies: HashMap<Id, Id>,
}

impl KeyCopier<'_> {
    fn copy(&mut self, id: Id, depth: usize) -> Option<Id> {
        if let Some(&copy) = self.copies.get(&id) {
            return Some(copy);
        }
        let from = self.from;
        let copy = match &from[id] {
            _ if depth > DEEPEST_KEY => return None,
            Node::None => Id::NONE,
            Node::Bool(value) => Id::bool(*value),
            Node::Tuple(items) => {
                let items = items.iter().map(|&item| self.copy(item, depth + 1));
                let items = items.collect::<Option<Vec<_>>>()?;
                self.into.add_tuple(items)
            }
            // This is how protocol 2 spells bytes.
            Node::Object(call) => match from.global(call.callable)? {
                (module @ "_codecs", name @ "encode")
                | (module @ "__builtin__", name @ "bytes") => {
                    let args = self.copy(call.args, depth + 1)?;
                    let callable = self.into.add_global(module, name);
                    self.into
                        .add(Object::new(Construction::Call, callable, args))
                }
                _ => return None,
            },
            scalar @ (Node::Int(_)
            | Node::BigInt(_)
            | Node::Float(_)
            | Node::Str(_)
            | Node::SurrogateStr(_)
            | Node::Bytes(_)) => self.into.add(scalar.clone()),
            _ => return None,
        };
        self.copies.insert(id, copy);
        Some(copy)
    }
}
