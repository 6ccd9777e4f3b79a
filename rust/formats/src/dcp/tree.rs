//! Rebuilds the nested state from flat names and their paths.

use std::collections::{HashMap, HashSet};

use tensorkeep_pickle::{Construction, Graph, Id, Items, Node, Object};

use super::metadata::Step;
use super::notes::Notes;
use crate::Result;
use crate::error::corrupt;

pub struct Tree<'a> {
    notes: &'a Notes,
    root: Id,
    children: HashMap<(Id, Step), Id>,
    leaves: HashSet<Id>,
    /// Lists are padded with `None` where empty values were left out, but not without bound.
    padding_left: usize,
}

impl<'a> Tree<'a> {
    pub fn new(graph: &mut Graph, value_count: usize, notes: &'a Notes) -> Self {
        let root = graph.add(Node::Dict(Vec::new()));
        Self {
            notes,
            root,
            children: HashMap::new(),
            leaves: HashSet::new(),
            padding_left: 256 * value_count + (1 << 20),
        }
    }

    pub fn root(&self) -> Id {
        self.root
    }

    /// A value with no path goes at the top, under its name.
    pub fn insert(
        &mut self,
        graph: &mut Graph,
        name: &str,
        path: Option<&[Step]>,
        leaf: Id,
    ) -> Result<()> {
        let flat = [Step::Key(name.into())];
        let path = path.filter(|path| !path.is_empty()).unwrap_or(&flat);
        let conflict = || corrupt!("the path of {name:?} conflicts with another value's");
        let mut parent = self.root;
        for (depth, step) in path.iter().enumerate() {
            let (place, next) = ((parent, step.clone()), path.get(depth + 1));
            if let Some(&child) = self.children.get(&place) {
                parent = next
                    .filter(|_| !self.leaves.contains(&child))
                    .map(|_| child)
                    .ok_or_else(conflict)?;
                continue;
            }
            let child = match next {
                Some(Step::Key(_)) => graph.add(Node::Dict(Vec::new())),
                Some(Step::Position(_)) => graph.add(Node::List(Items::new())),
                None => leaf,
            };
            self.attach(graph, parent, &path[..=depth], child)
                .ok_or_else(conflict)?;
            self.children.insert(place, child);
            parent = child;
        }
        self.leaves.insert(leaf);
        Ok(())
    }

    /// Does nothing if the dict is there already: another rank may have had values in it.
    pub fn insert_empty_dict(&mut self, graph: &mut Graph, path: &[Step]) {
        if !path.is_empty() {
            let dict = graph.add(Node::Dict(Vec::new()));
            _ = self.insert(graph, "", Some(path), dict);
            self.leaves.remove(&dict);
        }
    }

    /// `path` leads to the child.
    fn attach(&mut self, graph: &mut Graph, parent: Id, path: &[Step], child: Id) -> Option<()> {
        let step = path.last()?;
        let key = match (self.notes.keys.get(path), step) {
            (Some(&key), _) => key,
            (None, Step::Key(key)) => graph.add_str(key),
            (None, Step::Position(position)) => graph.add_int(*position as i64),
        };
        let child = if self.notes.counters.contains(path) && matches!(graph[child], Node::Dict(_)) {
            let class = graph.add_global("collections", "Counter");
            let args = graph.add_tuple(vec![child]);
            graph.add(Object::new(Construction::Call, class, args))
        } else {
            child
        };
        match (&mut graph[parent], step) {
            (Node::Dict(entries), _) => entries.push((key, child)),
            (Node::List(items), &Step::Position(position)) => {
                let added = (position + 1).saturating_sub(items.len());
                self.padding_left = self.padding_left.checked_sub(added)?;
                items.extend(std::iter::repeat_n(Id::NONE, added));
                items[position] = child;
            }
            _ => return None,
        }
        Some(())
    }

    /// Adds the entries of a dict at the top.
    pub fn update(&mut self, graph: &mut Graph, dict: Id) -> Option<()> {
        let more = graph.entries(dict)?.to_vec();
        if let Node::Dict(entries) = &mut graph[self.root] {
            entries.extend(more);
        }
        Some(())
    }
}
