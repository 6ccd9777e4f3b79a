//! Finds optimizers' step counters, which a cast must spare: bfloat16 cannot count past 256.

use tensorkeep_pickle::{Graph, Id, Node};

use crate::{Contents, Entry};

const STEP: &str = "step";
const STATE: &str = "state";

impl Entry {
    /// Spares the entry if its dotted name is that of a counter, such as `optimizer.state.0.step`.
    pub fn spare_if_counter(&mut self, name: &str) {
        let mut keys = name.rsplit('.');
        if keys.next() == Some(STEP) && keys.skip(1).any(|key| key == STATE) {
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
        let mut is_state = Vec::new();
        for table in graph.ids_from(0).filter_map(|id| graph.entries(id)) {
            for &(key, value) in table {
                match (graph.str(key), &graph[value]) {
                    (Some(name), &Node::External(row)) => entries[row].spare_if_counter(name),
                    (Some(STATE), _) => is_state.push(value),
                    _ => {}
                }
            }
        }
        is_state.sort_unstable_by_key(|id| id.index());
        is_state.dedup();
        for state in is_state {
            for &(_, of_parameter) in graph.entries(state).unwrap_or_default() {
                if let Some(row) = counter_in(graph, of_parameter) {
                    entries[row].spare_if_scalar();
                }
            }
        }
    }
}

/// The row of the counter in one parameter's state, which has a handful of keys.
fn counter_in(graph: &Graph, state: Id) -> Option<usize> {
    let mut fields = graph.entries(state)?.iter().take(64);
    match graph[fields.find(|(key, _)| graph.str(*key) == Some(STEP))?.1] {
        Node::External(row) => Some(row),
        _ => None,
    }
}
