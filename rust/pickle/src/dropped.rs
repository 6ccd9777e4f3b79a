//! Calls whose result a pickle throws away. It makes them for their effect on another object.

use crate::{Graph, Id, Node};

/// A call that was popped off the stack, and the value that was left on top.
pub struct Dropped {
    pub call: Id,
    pub top: Option<Id>,
}

/// Hangs each call on the object that it acts on, so that writing the graph repeats it.
pub fn attach(graph: &mut Graph, root: Id, dropped: &[Dropped]) {
    if dropped.is_empty() {
        return;
    }
    // A tuple in a cycle has its items popped too, and those are ordinary values.
    let is_value = graph.reachable_from(root);
    for &Dropped { call, top } in dropped.iter().filter(|found| !is_value[found.call.index()]) {
        let Some(record) = graph.object(call) else {
            continue;
        };
        let (callable, args) = (
            record.callable,
            graph.sequence(record.args).unwrap_or_default(),
        );
        let state = match *args {
            [object, state] if Some(object) == top => Some(state),
            _ => None,
        };
        let mut candidates = top.into_iter().chain(args.first().copied());
        let Some(target) = candidates.find(|&id| graph.object(id).is_some()) else {
            continue;
        };
        if let Node::Object(object) = &mut graph[target] {
            if state.is_some() && Some(target) == top && object.state.is_none() {
                (object.state, object.setter) = (state, Some(callable));
            } else {
                object.effects.push(call);
            }
        }
    }
}
