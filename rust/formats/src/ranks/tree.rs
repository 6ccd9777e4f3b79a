//! Holds each rank's tree against the first one's, and gathers the shards of its tensors.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;
use tensorkeep_pickle::{Graph, Id, Node};

use super::files::RankFile;
use super::leaf::{Leaf, Leaves, Shard};
use super::whole::Joiner;
use crate::error::{corrupt, over_limit, unsupported};
use crate::{Contents, Entry, Error, Result, Tensor};

/// The keys that lead to values: each step's key, and the step before it.
#[derive(Default)]
struct Paths(Vec<(Id, Option<usize>)>);

impl Paths {
    fn extend(&mut self, path: Option<usize>, key: Id) -> Option<usize> {
        self.0.push((key, path));
        Some(self.0.len() - 1)
    }

    /// The dotted name, for messages. Of a very long one, only the end.
    fn name(&self, graph: &Graph, path: Option<usize>) -> String {
        let steps = std::iter::successors(path, |&step| self.0[step].1).take(16);
        let mut keys: Vec<_> = steps.map(|step| key_text(graph, self.0[step].0)).collect();
        keys.reverse();
        keys.join(".")
    }
}

fn key_text(graph: &Graph, key: Id) -> String {
    match &graph[key] {
        Node::Str(text) => text.chars().take(256).collect(),
        Node::Int(number) => number.to_string(),
        _ => "?".into(),
    }
}

/// Whether ranks are expected to save different values under this key. The first rank's is kept.
fn is_of_one_rank(key: &str) -> bool {
    let is_short = key.len() < 64 && !key.contains('.');
    matches!(key, "rank" | "local_rank" | "global_rank" | "random_state")
        || (is_short && key.split('_').any(|word| word == "rng"))
}

/// The tree of the first rank, with the tensors of all ranks so far.
pub struct Tree {
    first: RankFile,
    /// By their node in the first rank's graph, with their names.
    tensors: IndexMap<Id, (String, Leaf)>,
}

impl Tree {
    pub fn new(first: RankFile, rank: usize) -> Result<Self> {
        let mut tensors = IndexMap::new();
        walk(&first, &first, rank, |id, leaf, name| {
            tensors.insert(id, (name(), leaf));
            Ok(())
        })?;
        Ok(Self { first, tensors })
    }

    pub fn least_world_size(&self) -> Option<usize> {
        let leaves = self.tensors.values();
        leaves.filter_map(|(_, leaf)| leaf.least_world_size).max()
    }

    pub fn add(&mut self, file: &RankFile, rank: usize) -> Result<()> {
        let Self { first, tensors } = self;
        walk(first, file, rank, |id, leaf, name| {
            match tensors.get_mut(&id) {
                Some((_, known)) if known.outline == leaf.outline => {
                    known.shards.extend(leaf.shards);
                    Ok(())
                }
                _ => Err(difference(
                    "the dtype, shape or sharding of",
                    &name(),
                    first,
                    file,
                )),
            }
        })
    }

    /// Gives `whole` the tree with its tensors joined, and returns its root.
    pub fn into_contents(self, whole: &mut Contents) -> Result<Id> {
        let RankFile { contents, root, .. } = self.first;
        let Contents {
            mut graph,
            mut entries,
            metadata,
            ..
        } = contents;
        let mut joiner = Joiner::default();
        // Tied tensors have the same first shard. Each is known by its position and its result.
        let mut by_first_shard = HashMap::<_, (usize, Tensor)>::new();
        for (position, (&id, (name, leaf))) in self.tensors.iter().enumerate() {
            let plain = match graph[id] {
                Node::External(row) => Some(&entries[row]),
                _ => None,
            };
            let agrees = |entry: &Entry| {
                let mut replicas = leaf.shards.iter().skip(1);
                replicas.all(|shard| entry.tensor.agrees_unread(&shard.tensor) == Some(true))
            };
            if plain.is_some_and(agrees) {
                continue;
            }
            let key = leaf.shards.first().map(identity);
            let tied = by_first_shard.get(&key);
            let tensor = match tied.filter(|(at, _)| is_tie(&self.tensors[*at].1, leaf)) {
                Some((_, tensor)) => tensor.clone(),
                None => joiner.join(name, &leaf.outline, &leaf.shards)?,
            };
            by_first_shard.insert(key, (position, tensor.clone()));
            let joined = Entry {
                requires_grad: leaf.requires_grad,
                location: leaf.location.clone(),
                ..tensor.into()
            };
            entries.push(match plain {
                Some(&Entry {
                    role, fixed_dtype, ..
                }) => Entry {
                    role,
                    fixed_dtype,
                    ..joined
                },
                None => joined,
            });
            graph[id] = Node::External(entries.len() - 1);
        }
        // The local tensors and the classes that described them are no part of the result.
        let is_used = graph.reachable_from(root);
        for id in graph.ids_from(Graph::default().len()) {
            match graph[id] {
                _ if !is_used[id.index()] => graph[id] = Node::None,
                Node::External(row) => graph[id] = whole.leaf(entries[row].clone()),
                _ => {}
            }
        }
        (whole.graph, whole.metadata) = (graph, metadata);
        Ok(root)
    }
}

fn identity(shard: &Shard) -> impl Eq + std::hash::Hash {
    let Shard { tensor, place, .. } = shard;
    let flags = (tensor.conj, tensor.neg);
    (tensor.storage().id(), tensor.layout(), flags, place)
}

fn is_tie(a: &Leaf, b: &Leaf) -> bool {
    let is_known = |shard: &Shard| shard.tensor.storage().id().is_some();
    a.outline == b.outline
        && a.shards.iter().all(is_known)
        && (a.shards.iter().map(identity)).eq(b.shards.iter().map(identity))
}

fn difference(what: &str, name: &str, first: &RankFile, other: &RankFile) -> Error {
    let (first, other) = (&first.name, &other.name);
    corrupt!("{first:?} and {other:?} differ in {what} {name:?}; they may be of different saves")
}

/// Walks two trees in step, and fails where they differ in anything but tensors.
/// `found` gets each of those: its node in `first`, what `other` has of it, and its name.
fn walk(
    first: &RankFile,
    other: &RankFile,
    rank: usize,
    mut found: impl FnMut(Id, Leaf, &dyn Fn() -> String) -> Result<()>,
) -> Result<()> {
    let contents = &other.contents;
    let (ours, theirs, leaves) = (
        &first.contents.graph,
        &contents.graph,
        Leaves { contents, rank },
    );
    let (mut paths, mut seen) = (Paths::default(), HashSet::new());
    let mut pending = vec![(first.root, other.root, None)];
    let mut steps_left = (1 << 20) + 16 * (ours.len() + theirs.len());
    while let Some((a, b, path)) = pending.pop() {
        if !seen.insert((a, b)) {
            continue;
        }
        let name = || paths.name(ours, path);
        if let Some(leaf) = leaves.get(b, &name)? {
            if let Some(saver) = leaf.saved_by.filter(|&saver| saver != rank) {
                let file = &other.name;
                return Err(corrupt!(
                    "{file:?} was saved by rank {saver}, not by rank {rank}"
                ));
            }
            steps_left = spend(steps_left, leaf.shards.len())?;
            found(a, leaf, &name)?;
            continue;
        }
        let (ours_inside, theirs_inside) = (Inside::of(ours, a), Inside::of(theirs, b));
        if !is_alike(&ours[a], &theirs[b]) || ours_inside.items.len() != theirs_inside.items.len() {
            return Err(difference("the value of", &name(), first, other));
        }
        let keys = |inside: &Inside| inside.entries.iter().map(|entry| entry.0.clone()).collect();
        let (our_keys, their_keys): (Vec<_>, Vec<_>) = (keys(&ours_inside), keys(&theirs_inside));
        if our_keys != their_keys {
            let (a, b): (HashSet<_>, HashSet<_>) =
                (our_keys.iter().collect(), their_keys.iter().collect());
            let odd = a
                .symmetric_difference(&b)
                .min()
                .map_or("", |key| key.as_str());
            return Err(unsupported!(
                "{:?} and {:?} have different keys, such as {odd:?}: they are of different saves, \
                 or of the stages of a pipeline, which are not joined",
                first.name,
                other.name
            ));
        }
        steps_left = spend(steps_left, our_keys.len() + ours_inside.items.len())?;
        let items = ours_inside.items.into_iter().zip(theirs_inside.items);
        pending.extend(items.map(|(a, b)| (a, b, path)));
        for ((text, key, a), (_, other_key, b)) in
            ours_inside.entries.into_iter().zip(theirs_inside.entries)
        {
            pending.push((key, other_key, path));
            if !is_of_one_rank(&text) {
                pending.push((a, b, paths.extend(path, key)));
            }
        }
    }
    Ok(())
}

fn spend(steps_left: usize, steps: usize) -> Result<usize> {
    let left = steps_left.checked_sub(steps);
    left.ok_or_else(|| over_limit!("the ranks' trees are past the limit of shared references"))
}

/// Whether two values are equal, apart from the values inside them.
fn is_alike(a: &Node, b: &Node) -> bool {
    match (a, b) {
        (Node::Float(a), Node::Float(b)) => a.to_bits() == b.to_bits(),
        (Node::Tuple(_), Node::Tuple(_))
        | (Node::List(_), Node::List(_))
        | (Node::Set(_), Node::Set(_))
        | (Node::FrozenSet(_), Node::FrozenSet(_))
        | (Node::Dict(_), Node::Dict(_))
        | (Node::Object(_), Node::Object(_)) => true,
        _ => a == b,
    }
}

/// The values inside one, in an order that is the same in every process.
struct Inside {
    items: Vec<Id>,
    /// Each key as text, the key, and the value.
    entries: Vec<(String, Id, Id)>,
}

impl Inside {
    fn of(graph: &Graph, id: Id) -> Self {
        let mut items = Vec::new();
        match &graph[id] {
            Node::Dict(_) => {}
            Node::Object(object) => {
                items.extend([object.callable, object.args]);
                items.extend(
                    object
                        .kwargs
                        .iter()
                        .chain(&object.state)
                        .chain(&object.items),
                );
            }
            Node::Set(members) | Node::FrozenSet(members) => {
                items.extend(members);
                items.sort_by_cached_key(|&member| key_text(graph, member));
            }
            node => node.for_each_child(|child| items.push(child)),
        }
        let entries = graph.entries(id).unwrap_or_default().iter();
        let mut entries: Vec<_> = entries
            .map(|&(key, value)| (key_text(graph, key), key, value))
            .collect();
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        Self { items, entries }
    }
}
