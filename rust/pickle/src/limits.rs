//! Refuses graphs that are small but would be ruinous as Python objects.

use crate::error::{ErrorKind, Result};
use crate::{Graph, Id, MAX_DEPTH, Node, check_stack};

/// Checks the nesting below `root`, and the work of hashing its keys: a tuple that holds the same
/// tuple twice, sixty times over, is a few hundred bytes of pickle and never finishes hashing.
pub fn check_limits(graph: &Graph, root: Id) -> std::result::Result<(), ErrorKind> {
    let hashing_left = (1 << 26) + 16 * graph.len() as u64;
    Survey {
        graph,
        sizes: vec![UNSEEN; graph.len()],
        hashing_left,
    }
    .visit(root, 0)
    .map(drop)
}

#[derive(Clone, Copy)]
struct Size {
    height: u16,
    /// At least 1 for a value that has been seen.
    hash_cost: u32,
}

const UNSEEN: Size = Size {
    height: 0,
    hash_cost: 0,
};

struct Survey<'a> {
    graph: &'a Graph,
    sizes: Vec<Size>,
    hashing_left: u64,
}

const TOO_DEEP: ErrorKind = ErrorKind::Limit("nesting (1000 levels)");

impl Survey<'_> {
    #[inline(always)]
    fn visit(&mut self, id: Id, depth: usize) -> Result<Size> {
        match self.sizes[id.index()] {
            Size { hash_cost: 0, .. } => self.measure(id, depth),
            size => Ok(size),
        }
    }

    fn measure(&mut self, id: Id, depth: usize) -> Result<Size> {
        if depth > MAX_DEPTH {
            return Err(TOO_DEEP);
        }
        check_stack(depth)?;
        let node = &self.graph[id];
        let own_cost = match node {
            Node::Str(text) => text.len() / 64,
            Node::BigInt(bytes) | Node::SurrogateStr(bytes) => bytes.len() / 8,
            Node::Bytes(bytes) => bytes.len() / 64,
            _ => 0,
        };
        let mut size = Size {
            height: 0,
            hash_cost: u32::try_from(own_cost + 1).unwrap_or(u32::MAX),
        };
        self.sizes[id.index()] = size;

        let mut outcome = Ok(());
        let hashed = |child| match node {
            Node::Tuple(_) | Node::FrozenSet(_) => true,
            Node::Object(object) => child == object.args,
            _ => false,
        };
        node.for_each_child(|child| {
            if outcome.is_ok() {
                outcome = self.visit(child, depth + 1).map(|below| {
                    size.height = size.height.max(below.height + 1);
                    size.hash_cost = size.hash_cost.saturating_add(if hashed(child) {
                        below.hash_cost
                    } else {
                        0
                    });
                });
            }
        });
        outcome?;
        if usize::from(size.height) > MAX_DEPTH {
            return Err(TOO_DEEP);
        }
        self.sizes[id.index()] = size;
        match node {
            Node::Set(keys) | Node::FrozenSet(keys) => {
                keys.iter().try_for_each(|&key| self.hash(key))?
            }
            _ => self
                .graph
                .entries(id)
                .unwrap_or_default()
                .iter()
                .try_for_each(|&(key, _)| self.hash(key))?,
        }
        Ok(size)
    }

    fn hash(&mut self, key: Id) -> Result<()> {
        let cost = self.sizes[key.index()].hash_cost;
        let left = self.hashing_left.checked_sub(cost.into());
        self.hashing_left = left.ok_or(ErrorKind::Limit("shared references inside keys"))?;
        Ok(())
    }
}
