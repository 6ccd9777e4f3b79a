//! Spells the rows of the tensor table as torch's persistent ids and rebuild calls.

use foldhash::{HashMap, HashMapExt};
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{self as pickle, Construction, Graph, Id, Items, Node, Object};

use super::RETYPE;
use crate::error::invalid;
use crate::output::Piece;
use crate::{Contents, Entry, Keep, Placed, Plan, Planned, Result, Role};

/// A tree as torch stores it.
#[derive(Clone)]
pub struct Lowered {
    pub pickle: Vec<u8>,
    /// The storages, whose keys are their positions.
    pub storages: Vec<Piece>,
    /// Where each row of the tensor table lies. Its `storage` is a key.
    pub placements: Vec<(usize, Placed)>,
}

pub fn lower(contents: Contents, root: Id, cast: Option<DType>) -> Result<Lowered> {
    let Contents { graph, entries, .. } = contents;
    let plan = Plan::new(&entries, cast, Keep::UsedBytes)?;
    let mut speller = Speller {
        graph,
        words: HashMap::new(),
        keys: HashMap::new(),
        storages: Vec::new(),
    };
    for id in speller.graph.ids_from(0) {
        let Node::External(index) = speller.graph[id] else {
            continue;
        };
        let entry = &entries[index];
        speller.graph[id] = match &plan.placements[index] {
            Some(placed) => speller.stored(entry, placed, &plan.storages[placed.storage])?,
            None => speller.meta(entry, entry.dtype_after(cast)),
        };
    }
    speller
        .graph
        .ids_from(0)
        .try_for_each(|id| speller.retyped(id))?;
    let pickle = pickle::write(&speller.graph, root)
        .map_err(|error| invalid!("cannot save: {}", error.kind))?;
    let keyed = |(row, placed): (usize, Option<Placed>)| {
        let mut placed = placed?;
        placed.storage = speller.keys.get(&placed.storage)?.0;
        Some((row, placed))
    };
    let placements = plan.placements.into_iter().enumerate();
    Ok(Lowered {
        pickle,
        placements: placements.filter_map(keyed).collect(),
        storages: speller.storages,
    })
}

struct Speller {
    graph: Graph,
    /// Strings (no module) and globals, each written once.
    words: HashMap<(&'static str, &'static str), Id>,
    /// The key of each planned storage, numbered in order of first use.
    keys: HashMap<usize, (usize, Id)>,
    storages: Vec<Piece>,
}

impl Speller {
    fn word(&mut self, module: &'static str, name: &'static str) -> Id {
        let graph = &mut self.graph;
        let add = || {
            if module.is_empty() {
                graph.add_str(name)
            } else {
                graph.add_global(module, name)
            }
        };
        *self.words.entry((module, name)).or_insert_with(add)
    }

    fn counts(&mut self, counts: &[usize]) -> Id {
        let items: Items = counts
            .iter()
            .map(|&count| self.graph.add_int(count as i64))
            .collect();
        self.graph.add_tuple(items)
    }

    fn call(&mut self, module: &'static str, name: &'static str, args: Vec<Id>) -> Node {
        Object::new(
            Construction::Call,
            self.word(module, name),
            self.graph.add_tuple(args),
        )
        .into()
    }

    fn stored(&mut self, entry: &Entry, placed: &Placed, planned: &Planned) -> Result<Node> {
        let payload = Piece::tensor(planned.source.clone(), planned.dtype)?;
        let typed = planned.dtype.storage_class().filter(|_| !planned.mixed);
        let (class, count) = match typed {
            Some(class) if entry.role != Role::UntypedStorage => (
                self.word("torch", class),
                planned.source.layout().numel() as u64,
            ),
            None if entry.role == Role::TypedStorage => {
                return Err(invalid!(
                    "cannot save a bare {} storage: torch has no class for it; save a tensor",
                    placed.dtype
                ));
            }
            _ => (self.word("torch.storage", "UntypedStorage"), payload.size()),
        };
        let (_, key) = *self.keys.entry(placed.storage).or_insert_with(|| {
            let key = self.storages.len();
            self.storages.push(payload);
            (key, self.graph.add_str(&key.to_string()))
        });
        let location = match &entry.location {
            Some(location) => self.graph.add_str(location),
            None => self.word("", "cpu"),
        };
        let id = vec![
            self.word("", "storage"),
            class,
            key,
            location,
            self.graph.add_int(count as i64),
        ];
        let storage = Node::Persistent(self.graph.add_tuple(id));
        if entry.role != Role::Tensor {
            return Ok(storage);
        }

        let hooks = self.call("collections", "OrderedDict", Vec::new());
        let mut args = vec![
            self.graph.add(storage),
            self.graph.add_int(placed.layout.offset() as i64),
            self.counts(placed.layout.shape()),
            self.counts(placed.layout.strides()),
            Id::bool(entry.requires_grad),
            self.graph.add(hooks),
        ];
        if typed.is_none() {
            args.push(self.word("torch", placed.dtype.name()));
        }
        let set = [("conj", entry.tensor.conj), ("neg", entry.tensor.neg)]
            .into_iter()
            .filter(|&(_, set)| set);
        let flags: Vec<_> = set
            .map(|(name, _)| (self.word("", name), Id::TRUE))
            .collect();
        if !flags.is_empty() {
            args.push(self.graph.add(Node::Dict(flags)));
        }
        Ok(self.call(
            "torch._utils",
            if typed.is_some() {
                "_rebuild_tensor_v2"
            } else {
                "_rebuild_tensor_v3"
            },
            args,
        ))
    }

    fn meta(&mut self, entry: &Entry, dtype: DType) -> Node {
        let layout = entry.tensor.layout();
        let (shape, strides) = (self.counts(layout.shape()), self.counts(layout.strides()));
        let args = vec![
            self.word("torch", dtype.name()),
            shape,
            strides,
            Id::bool(entry.requires_grad),
        ];
        self.call("torch._utils", "_rebuild_meta_tensor_no_storage", args)
    }

    fn retyped(&mut self, id: Id) -> Result<()> {
        let graph = &self.graph;
        let Some(call) = graph
            .object(id)
            .filter(|call| graph.global(call.callable) == Some(RETYPE))
        else {
            return Ok(());
        };
        let args = match graph.sequence(call.args) {
            Some(&[inner, class, state]) => graph
                .object(inner)
                .map(|inner| vec![inner.callable, class, inner.args, state]),
            _ => None,
        };
        let args =
            args.ok_or_else(|| invalid!("cannot save a tensor subclass that wraps no tensor"))?;
        self.graph[id] = self.call("torch._tensor", "_rebuild_from_type_v2", args);
        Ok(())
    }
}
