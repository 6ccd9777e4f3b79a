//! Writes `.metadata` for a save by one rank, without any object of torch's.

use foldhash::HashMap;
use tensorkeep_kernels::DType;
use tensorkeep_pickle::{self as pickle, Construction, Graph, Id, Items, Node, Object};

use super::metadata::Place;
use crate::Result;
use crate::error::invalid;
use crate::tensor::Dimensions;

const CLASSES: &str = "torch.distributed.checkpoint.metadata";
const FILE_SYSTEM: &str = "torch.distributed.checkpoint.filesystem";
/// At least as many values as describe one item.
const VALUES_PER_ITEM: usize = 16;

/// What the metadata says of one value.
#[derive(PartialEq, Eq, Hash)]
pub enum Described {
    /// A pickled object, in one item.
    Object,
    /// A tensor in one item.
    Whole(DType, Dimensions),
    /// A tensor with an item for each chunk, which is its offsets and its sizes.
    Chunks(DType, Dimensions, Vec<(Dimensions, Dimensions)>),
}

/// The pickle of torch's `Metadata`, whose items lie at `places`.
///
/// `fields` is a dict of the attributes other than the two tables. The keys of its `planner_data`
/// are the names of the `values`.
pub fn pickled_metadata(
    graph: Graph,
    fields: Id,
    values: &[Described],
    places: Vec<Place>,
) -> Result<Vec<u8>> {
    let paths = graph.get(fields, "planner_data");
    let paths = paths.and_then(|paths| graph.entries(paths));
    let names: Vec<_> = paths.unwrap_or_default().iter().map(|row| row.0).collect();
    if names.len() != values.len() {
        return Err(invalid!("each value needs one name"));
    }
    if graph.len() + VALUES_PER_ITEM * places.len() > Graph::MAX_LEN {
        return Err(invalid!("cannot save: it holds too many values"));
    }
    let mut speller = Speller {
        graph,
        ..Speller::default()
    };
    let (mut described, mut placed, mut places) = (Vec::new(), Vec::new(), places.into_iter());
    let mut descriptions = HashMap::default();
    for (name, value) in names.into_iter().zip(values) {
        let (description, offsets) =
            (descriptions.entry(value)).or_insert_with(|| speller.description(value));
        described.push((name, *description));
        for (number, &offsets) in (0..).zip(&*offsets) {
            let place = places.next();
            let place = place.ok_or_else(|| invalid!("an item has no place"))?;
            placed.push((speller.index(name, number, offsets), speller.place(place)));
        }
    }
    drop(places);
    let mut state = vec![
        speller.field("state_dict_metadata", Node::Dict(described)),
        speller.field("storage_data", Node::Dict(placed)),
    ];
    state.extend(speller.graph.entries(fields).unwrap_or_default());
    let state = speller.graph.add(Node::Dict(state));
    let root = speller.instance(CLASSES, "Metadata", Some(state));
    pickle::write_with_copies(&speller.graph, root, &speller.copied)
        .map_err(|error| invalid!("cannot save: {}", error.kind))
}

/// Spells each text, size and kind of tensor once.
#[derive(Default)]
struct Speller {
    graph: Graph,
    texts: HashMap<Box<str>, Id>,
    globals: HashMap<(&'static str, &'static str), Id>,
    sizes: HashMap<Dimensions, Id>,
    properties: HashMap<DType, Id>,
    /// The parts of descriptions that a caller may change, of which each tensor gets its own.
    copied: Vec<Id>,
}

impl Speller {
    fn text(&mut self, text: &str) -> Id {
        if let Some(&id) = self.texts.get(text) {
            return id;
        }
        let id = self.graph.add_str(text);
        self.texts.insert(text.into(), id);
        id
    }

    fn global(&mut self, module: &'static str, name: &'static str) -> Id {
        let add = || self.graph.add_global(module, name);
        *self.globals.entry((module, name)).or_insert_with(add)
    }

    fn field(&mut self, name: &str, value: Node) -> (Id, Id) {
        (self.text(name), self.graph.add(value))
    }

    fn call(&mut self, module: &'static str, name: &'static str, argument: Id) -> Id {
        let (callable, args) = (
            self.global(module, name),
            self.graph.add_tuple(&[argument][..]),
        );
        self.graph
            .add(Object::new(Construction::Call, callable, args))
    }

    fn instance(&mut self, module: &'static str, class: &'static str, state: Option<Id>) -> Id {
        let empty = Object::new(
            Construction::New,
            self.global(module, class),
            Id::EMPTY_TUPLE,
        );
        self.graph.add(Object { state, ..empty })
    }

    fn record(&mut self, module: &'static str, class: &'static str, fields: &[(&str, Id)]) -> Id {
        let fields = fields.iter().map(|&(name, value)| (self.text(name), value));
        let state = Node::Dict(fields.collect());
        let state = self.graph.add(state);
        self.instance(module, class, Some(state))
    }

    fn size(&mut self, counts: &[usize]) -> Id {
        if let Some(&id) = self.sizes.get(counts) {
            return id;
        }
        let items: Items = counts
            .iter()
            .map(|&n| self.graph.add_int(n as i64))
            .collect();
        let items = self.graph.add_tuple(items);
        let id = self.call("torch", "Size", items);
        self.sizes.insert(counts.into(), id);
        id
    }

    fn properties(&mut self, dtype: DType) -> Id {
        if !self.properties.contains_key(&dtype) {
            let (strided, contiguous) = (self.text("torch.strided"), self.graph.add_int(0));
            let (requires_grad, is_pinned) = (Id::FALSE, Id::FALSE);
            let state = vec![
                self.global("torch", dtype.name()),
                self.call("torch.serialization", "_get_layout", strided),
                requires_grad,
                self.call(CLASSES, "_MEM_FORMAT_ENCODING", contiguous),
                is_pinned,
            ];
            self.properties.insert(dtype, self.graph.add_tuple(state));
        }
        self.instance(CLASSES, "TensorProperties", Some(self.properties[&dtype]))
    }

    /// The value's description, and the offsets of each of its items. An object's are `None`.
    fn description(&mut self, value: &Described) -> (Id, Items) {
        let whole;
        let (dtype, shape, boxes) = match value {
            Described::Object => {
                let description = self.instance(CLASSES, "BytesStorageMetadata", None);
                self.copied.push(description);
                return (description, Items::from_slice(&[Id::NONE]));
            }
            Described::Whole(dtype, shape) => {
                whole = [(Dimensions::from_elem(0, shape.len()), shape.clone())];
                (dtype, shape, &whole[..])
            }
            Described::Chunks(dtype, shape, boxes) => (dtype, shape, &boxes[..]),
        };
        let (mut chunks, mut corners) = (Items::new(), Items::new());
        for (offsets, sizes) in boxes {
            let fields = [("offsets", self.size(offsets)), ("sizes", self.size(sizes))];
            chunks.push(self.copied_record("ChunkStorageMetadata", &fields));
            corners.push(fields[0].1);
        }
        let (properties, chunks) = (self.properties(*dtype), self.graph.add(Node::List(chunks)));
        self.copied.extend([properties, chunks]);
        let size = self.size(shape);
        let fields = [
            ("properties", properties),
            ("size", size),
            ("chunks", chunks),
        ];
        (
            self.copied_record("TensorStorageMetadata", &fields),
            corners,
        )
    }

    fn copied_record(&mut self, class: &'static str, fields: &[(&str, Id)]) -> Id {
        let record = self.record(CLASSES, class, fields);
        let state = self.graph.object(record).and_then(|record| record.state);
        self.copied.extend(state.into_iter().chain([record]));
        record
    }

    fn index(&mut self, name: Id, number: i64, offsets: Id) -> Id {
        if offsets == Id::NONE {
            return self.record(
                CLASSES,
                "MetadataIndex",
                &[("fqn", name), ("index", Id::NONE)],
            );
        }
        let number = self.graph.add_int(number);
        let fields = [("fqn", name), ("index", number), ("offset", offsets)];
        self.record(CLASSES, "MetadataIndex", &fields)
    }

    fn place(&mut self, place: Place) -> Id {
        let mut fields = vec![
            ("relative_path", self.text(&place.file)),
            ("offset", self.graph.add_int(place.offset as i64)),
            ("length", self.graph.add_int(place.length as i64)),
        ];
        if !place.transforms.is_empty() {
            let descriptors = place.transforms.iter().map(|it| self.text(it)).collect();
            let descriptors = self.graph.add(Node::List(descriptors));
            fields.push(("transform_descriptors", descriptors));
        }
        self.record(FILE_SYSTEM, "_StorageInfo", &fields)
    }
}
