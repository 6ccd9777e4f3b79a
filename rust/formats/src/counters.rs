//! Finds what a cast must spare. Step counters are one case: bfloat16 cannot count past 256.

use std::collections::HashSet;

use tensorkeep_pickle::{Graph, Id, Node};

use crate::{Contents, Entry};

const STEP: &str = "step";
const STATE: &str = "state";
const GROUPS: &str = "param_groups";

impl Entry {
    /// Spares the entry if its dotted name is that of a counter, such as `optimizer.state.0.step`.
    pub fn spare_if_counter(&mut self, name: &str) {
        let mut keys = name.rsplit('.');
        if name.ends_with(STEP)
            && keys.next() == Some(STEP)
            && keys.skip(1).any(|key| key == STATE || key == GROUPS)
        {
            self.spare_if_scalar();
        }
    }

    fn spare_if_scalar(&mut self) {
        self.fixed_dtype |= self.tensor.layout().numel() == 1;
    }
}

impl Contents {
    /// Spares every counter in the graph, whether its tree is nested or has dotted names.
    pub fn spare_counters(&mut self) {
        let (graph, entries) = (&self.graph, &mut self.entries);
        let mut holders = Vec::new();
        for table in graph.ids_from(0).filter_map(|id| graph.entries(id)) {
            for &(key, value) in table {
                match (graph.str(key), &graph[value]) {
                    (Some(name), &Node::External(row)) => entries[row].spare_if_counter(name),
                    (Some(STATE | GROUPS), _) => holders.push(value),
                    _ => {}
                }
            }
        }
        holders.sort_unstable_by_key(|id| id.index());
        holders.dedup();
        for member in holders.into_iter().flat_map(|id| members(graph, id)) {
            if let Some(row) = counter_in(graph, member) {
                entries[row].spare_if_scalar();
            }
        }
    }

    /// Spares every tensor that the value holds, at any depth.
    pub fn spare_all_in(&mut self, value: Id) {
        let (mut pending, mut seen) = (vec![value], HashSet::new());
        while let Some(id) = pending.pop() {
            if let Node::External(row) = self.graph[id] {
                self.entries[row].fixed_dtype = true;
            } else if seen.insert(id.index()) {
                pending.extend(members(&self.graph, id));
                if let Some(object) = self.graph.object(id) {
                    pending.push(object.args);
                    pending.extend(object.state);
                }
            }
        }
    }
}

/// The items of a sequence, or the values of a mapping.
fn members(graph: &Graph, holder: Id) -> impl Iterator<Item = Id> {
    let (items, entries) = (graph.sequence(holder), graph.entries(holder));
    let values = entries.unwrap_or_default().iter().map(|(_, value)| value);
    items.unwrap_or_default().iter().chain(values).copied()
}

/// The row of the counter in one parameter's state or in one group, which has a handful of keys.
fn counter_in(graph: &Graph, state: Id) -> Option<usize> {
    let mut fields = graph.entries(state)?.iter().take(64);
    match graph[fields.find(|(key, _)| graph.str(*key) == Some(STEP))?.1] {
        Node::External(row) => Some(row),
        _ => None,
    }
}
