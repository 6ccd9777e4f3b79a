//! The names by which a delta finds its tensors' counterparts in the base.
//!
//! A name is the dotted path to a tensor, so a nested tree and its flat form agree. Only its hash is
//! kept. The rules are a part of the stored format.

use tensorkeep_pickle::{Graph, Id, Node};

/// The FNV-1a hash of a name that is still being spelt.
#[derive(Clone, Copy)]
struct Name {
    hash: u64,
    is_empty: bool,
}

impl Name {
    const ROOT: Self = Self {
        hash: 0xcbf2_9ce4_8422_2325,
        is_empty: true,
    };

    fn and(self, key: &str) -> Self {
        let dot = (!self.is_empty).then_some(b'.');
        let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self {
            hash: dot.into_iter().chain(key.bytes()).fold(self.hash, mix),
            is_empty: false,
        }
    }
}

pub fn hash_of(name: &str) -> u64 {
    Name::ROOT.and(name).hash
}

/// The hash of each name, with its row of the tensor table, in the tree's order.
///
/// What a container holds is named only along the first path to that container.
pub fn of_rows(graph: &Graph, root: Id) -> Vec<(u64, usize)> {
    let (mut seen, mut named) = (vec![false; graph.len()], Vec::new());
    let mut pending = vec![(root, Name::ROOT)];
    while let Some((id, name)) = pending.pop() {
        if let Some(row) = row_of(graph, id) {
            named.push((name.hash, row));
        }
        if !std::mem::replace(&mut seen[id.index()], true) {
            let first = pending.len();
            push_children(graph, id, name, &mut pending);
            pending[first..].reverse();
        }
    }
    named
}

/// A parameter is a call whose first argument is its tensor.
fn row_of(graph: &Graph, id: Id) -> Option<usize> {
    let first_argument = || graph.sequence(graph.object(id)?.args)?.first().copied();
    match graph[first_argument().unwrap_or(id)] {
        Node::External(row) => Some(row),
        _ => None,
    }
}

fn push_children(graph: &Graph, id: Id, name: Name, pending: &mut Vec<(Id, Name)>) {
    let (items, entries) = match &graph[id] {
        Node::Tuple(items) | Node::List(items) => (&items[..], &[][..]),
        Node::Dict(entries) => (&[][..], &entries[..]),
        Node::Object(object) => {
            pending.push((object.args, name));
            pending.extend(object.state.map(|state| (state, name)));
            (&object.items[..], &object.entries[..])
        }
        _ => return,
    };
    let may_hold = |id: Id| {
        use Node::{Dict, External, List, Object, Tuple};
        matches!(
            graph[id],
            External(_) | Tuple(_) | List(_) | Dict(_) | Object(_)
        )
    };
    for (position, &item) in items
        .iter()
        .enumerate()
        .filter(|(_, item)| may_hold(**item))
    {
        pending.push((item, name.and(&position.to_string())));
    }
    for (position, &(key, value)) in entries.iter().enumerate() {
        if may_hold(value) {
            let key = match &graph[key] {
                Node::Str(text) => name.and(&text[..text.floor_char_boundary(4096)]),
                Node::Int(number) => name.and(&number.to_string()),
                _ => name.and(&format!("#{position}")),
            };
            pending.push((value, key));
        }
    }
}
