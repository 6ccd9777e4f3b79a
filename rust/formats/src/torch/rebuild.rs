//! Replaces persistent ids and rebuild calls in a freshly read pickle with rows of the tensor table.

use std::borrow::Cow;

use tensorkeep_kernels::DType;
use tensorkeep_pickle::{Construction, Graph, Id, Node, Object};

use super::device::DeviceTensors;
use super::{RETYPE, legacy};
use crate::error::{corrupt, unsupported};
use crate::tensor::Dimensions;
use crate::{Contents, Entry, Layout, Result, Role, Storage, Tensor};

/// A persistent id that names a storage.
pub struct StorageId<'a> {
    pub key: Cow<'a, str>,
    pub dtype: DType,
    pub count: usize,
    role: Role,
    location: &'a str,
    /// The offset and the count of a storage that is a view of another.
    view: Option<(usize, usize)>,
}

pub fn count(graph: &Graph, id: Id) -> Option<usize> {
    usize::try_from(graph.int(id)?).ok()
}

/// A tuple, a list or a `torch.Size` of counts.
pub fn dimensions(graph: &Graph, id: Id) -> Option<Dimensions> {
    let id = match graph.object(id) {
        Some(size) => *graph.sequence(size.args)?.first()?,
        None => id,
    };
    // Any longer is refused later; reading all of a shared, huge one each time would be quadratic.
    graph
        .sequence(id)?
        .iter()
        .take(65)
        .map(|&item| count(graph, item))
        .collect()
}

pub fn storage_key(graph: &Graph, id: Id) -> Option<Cow<'_, str>> {
    graph
        .str(id)
        .filter(|key| key.len() < 256)
        .map(Cow::from)
        .or_else(|| Some(graph.int(id)?.to_string().into()))
}

pub fn storage_class(graph: &Graph, id: Id) -> Result<(DType, Role)> {
    match graph.global(id) {
        Some((_, "UntypedStorage" | "_UntypedStorage")) => Ok((DType::UInt8, Role::UntypedStorage)),
        Some((module, name)) => match DType::from_storage_class(name) {
            Some(dtype) => Ok((dtype, Role::TypedStorage)),
            None => Err(unsupported!("the storage class {module}.{name} is unknown")),
        },
        None => Err(corrupt!("a storage has no class")),
    }
}

impl<'a> StorageId<'a> {
    /// `None` if the id names something else.
    pub fn parse(graph: &'a Graph, id: Id) -> Result<Option<Self>> {
        let Some(&[tag, class, key, location, elements, ref rest @ ..]) = graph.sequence(id) else {
            return Ok(None);
        };
        if graph.str(tag) != Some("storage") {
            return Ok(None);
        }
        let (dtype, role) = storage_class(graph, class)?;
        let parse = || {
            let view = match rest.first().and_then(|&view| graph.sequence(view)) {
                Some(&[_, offset, len]) => Some((count(graph, offset)?, count(graph, len)?)),
                Some(_) => return None,
                None => None,
            };
            let location = graph
                .str(location)
                .filter(|location| location.len() < 256)?;
            Some(Self {
                key: storage_key(graph, key)?,
                dtype,
                count: count(graph, elements)?,
                role,
                location,
                view,
            })
        };
        parse()
            .map(Some)
            .ok_or_else(|| corrupt!("the id of a storage is malformed"))
    }

    pub fn entry(&self, storage: Storage, big_endian: bool) -> Result<Entry> {
        let (declared, found) = (
            self.count as u128 * self.dtype.size() as u128,
            storage.size().unwrap_or(0),
        );
        if declared != u128::from(found) {
            return Err(corrupt!(
                "storage {:?} has {found} bytes where the pickle declares {declared}",
                self.key
            ));
        }
        let (offset, len) = self.view.unwrap_or((0, self.count));
        let mut tensor = Tensor::new(self.dtype, Layout::run(offset, len)?, storage)?;
        tensor.big_endian = big_endian;
        let location = (self.location != "cpu").then(|| self.location.into());
        Ok(Entry {
            role: self.role,
            location,
            ..tensor.into()
        })
    }
}

/// Rewrites the nodes from position `start` on. `resolve` gives the row for a persistent id.
pub fn rebuild(
    contents: &mut Contents,
    start: usize,
    mut resolve: impl FnMut(&Graph, Id) -> Result<Option<Entry>>,
) -> Result<()> {
    let ids = || contents.graph.ids_from(start);
    // Storages go first: an old tensor is created before the storage in its state.
    let (storages, calls) = (ids(), ids());
    let is_persistent = |&id: &Id| matches!(contents.graph[id], Node::Persistent(_));
    contents
        .entries
        .reserve(2 * ids().filter(is_persistent).count());
    for id in storages {
        let Node::Persistent(key) = contents.graph[id] else {
            continue;
        };
        contents.graph[id] = match resolve(&contents.graph, key)? {
            Some(entry) => contents.leaf(entry),
            None => module_class(&contents.graph, key).ok_or_else(|| {
                unsupported!("the pickle refers to an object outside itself that is not a storage")
            })?,
        };
    }
    let mut rewriter = Rewriter {
        copies_left: 4 * contents.graph.len() + 4096,
        embedded: legacy::Embedded::default(),
        devices: DeviceTensors::default(),
    };
    for id in calls {
        if let Some(node) = rewriter.rewrite(contents, id)? {
            contents.graph[id] = node;
        }
        for row in parameters_of_composite(&contents.graph, id).unwrap_or_default() {
            contents.entries[row].fixed_dtype = true;
        }
    }
    Ok(())
}

/// The rows that a quantized tensor or a wrapper subclass needs in the dtype they have.
fn parameters_of_composite(graph: &Graph, id: Id) -> Option<Vec<usize>> {
    let call = graph.object(id)?;
    let holder = match (graph.global(call.callable)?, graph.sequence(call.args)?) {
        (("torch._utils", "_rebuild_qtensor"), &[_, _, _, _, parameters, ..]) => parameters,
        (RETYPE, &[inner, _, state]) if graph.object(inner).is_some() => state,
        _ => return None,
    };
    let values = graph
        .entries(holder)
        .unwrap_or_default()
        .iter()
        .map(|(_, value)| value);
    let children = graph
        .sequence(holder)
        .unwrap_or_default()
        .iter()
        .chain(values)
        .take(256);
    let row = |&child: &Id| {
        if let Node::External(row) = graph[child] {
            Some(row)
        } else {
            None
        }
    };
    Some(children.filter_map(row).collect())
}

/// Old files introduce each `nn.Module` class by an id that carries its source code.
fn module_class(graph: &Graph, key: Id) -> Option<Node> {
    let class = graph
        .sequence(key)?
        .iter()
        .take(2)
        .find(|&&item| graph.global(item).is_some())?;
    Some(graph[*class].clone())
}

struct Rewriter {
    /// Bounds the items copied out of lists that many calls share.
    copies_left: usize,
    embedded: legacy::Embedded,
    devices: DeviceTensors,
}

impl Rewriter {
    fn rewrite(&mut self, contents: &mut Contents, id: Id) -> Result<Option<Node>> {
        let graph = &contents.graph;
        let Some(call) = graph.object(id) else {
            return Ok(None);
        };
        let (Some(function), Some(args)) = (graph.global(call.callable), graph.sequence(call.args))
        else {
            return Ok(None);
        };
        Ok(Some(match (function, args) {
            (("collections", "OrderedDict"), []) => return Ok(None),
            (("collections", "OrderedDict"), &[pairs]) => {
                return self.ordered_dict(graph, call, pairs);
            }
            (("__builtin__" | "builtins", kind @ ("set" | "frozenset")), &[items])
                if graph.sequence(items).is_some() =>
            {
                let items = self.copy(graph, items)?.into();
                if kind == "set" {
                    Node::Set(items)
                } else {
                    Node::FrozenSet(items)
                }
            }
            (("torch.storage", "_load_from_bytes"), &[bytes]) => {
                self.embedded.storage(contents, bytes)?
            }
            (
                ("torch._tensor" | "torch.tensor", "_rebuild_from_type" | "_rebuild_from_type_v2"),
                &[inner, class, args, state],
            ) if graph.sequence(args).is_some() => {
                let inner = Object::new(Construction::Call, inner, args);
                let inner = match self.tensor(contents, &inner)? {
                    Some(entry) => contents.add(entry),
                    None => contents.graph.add(inner),
                };
                let graph = &mut contents.graph;
                let (retype, args) = (
                    graph.add_global(RETYPE.0, RETYPE.1),
                    graph.add_tuple(vec![inner, class, state]),
                );
                Object::new(Construction::Call, retype, args).into()
            }
            _ => {
                return Ok(self
                    .tensor(contents, call)?
                    .map(|entry| contents.leaf(entry)));
            }
        }))
    }

    fn tensor(&mut self, contents: &Contents, call: &Object) -> Result<Option<Entry>> {
        match tensor(contents, call)? {
            None => self.devices.tensor(contents, call),
            found => Ok(found),
        }
    }

    fn copy<'a>(&mut self, graph: &'a Graph, list: Id) -> Result<&'a [Id]> {
        let items = graph
            .sequence(list)
            .ok_or_else(|| corrupt!("the items of a collection are not a list"))?;
        let left = self.copies_left.checked_sub(items.len());
        self.copies_left = left
            .or((items.len() <= 256).then_some(0))
            .ok_or(tensorkeep_pickle::ErrorKind::Limit("shared references"))?;
        Ok(items)
    }

    /// Python 2 passed the items to the constructor.
    fn ordered_dict(&mut self, graph: &Graph, call: &Object, pairs: Id) -> Result<Option<Node>> {
        let pair = |&pair| match graph.sequence(pair) {
            Some(&[key, value]) => Ok((key, value)),
            _ => Err(corrupt!("an item of an OrderedDict is not a pair")),
        };
        let mut entries = self
            .copy(graph, pairs)?
            .iter()
            .map(pair)
            .collect::<Result<Vec<_>>>()?;
        entries.extend(&call.entries);
        Ok(Some(
            Object {
                args: Id::EMPTY_TUPLE,
                entries,
                ..call.clone()
            }
            .into(),
        ))
    }
}

/// The dense tensor that a call builds, if it builds one.
fn tensor(contents: &Contents, call: &Object) -> Result<Option<Entry>> {
    let graph = &contents.graph;
    let (Some((module, name)), Some(args)) =
        (graph.global(call.callable), graph.sequence(call.args))
    else {
        return Ok(None);
    };
    let entry = match (module, name, args) {
        ("torch._utils", "_rebuild_tensor", &[storage, offset, shape, strides]) => {
            view(contents, storage, None, [offset, shape, strides])?
        }
        (
            "torch._utils",
            "_rebuild_tensor_v2",
            &[storage, offset, shape, strides, grad, ref rest @ ..],
        ) => with_flags(
            graph,
            view(contents, storage, None, [offset, shape, strides])?,
            grad,
            rest.get(1),
        )?,
        (
            "torch._utils",
            "_rebuild_tensor_v3",
            &[
                storage,
                offset,
                shape,
                strides,
                grad,
                _,
                kind,
                ref rest @ ..,
            ],
        ) => {
            let entry = view(
                contents,
                storage,
                Some(dtype(graph, kind)?),
                [offset, shape, strides],
            )?;
            with_flags(graph, entry, grad, rest.first())?
        }
        ("torch._utils", "_rebuild_meta_tensor_no_storage", &[kind, shape, strides, grad]) => {
            let tensor = Tensor::new(
                dtype(graph, kind)?,
                layout(graph, shape, strides, 0)?,
                Storage::Absent,
            )?;
            with_flags(
                graph,
                Entry {
                    location: Some("meta".into()),
                    ..tensor.into()
                },
                grad,
                None,
            )?
        }
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", _) => {
            return Err(corrupt!("{name} is called with {} arguments", args.len()));
        }
        ("torch" | "torch.cuda", class, []) => {
            let dtype = class
                .strip_suffix("Tensor")
                .and_then(|kind| DType::from_storage_class(&format!("{kind}Storage")));
            match (dtype, call.state.and_then(|state| graph.sequence(state))) {
                (Some(dtype), Some(&[Id::NONE, ..]) | None) => empty(dtype)?,
                (Some(_), Some(&[storage, offset, shape, strides])) => {
                    view(contents, storage, None, [offset, shape, strides])?
                }
                _ => return Ok(None),
            }
        }
        _ => return Ok(None),
    };
    Ok(Some(entry))
}

pub fn empty(dtype: DType) -> Result<Entry> {
    Ok(Tensor::new(
        dtype,
        Layout::flat(0..0),
        Storage::Memory(Vec::new().into()),
    )?
    .into())
}

pub fn dtype(graph: &Graph, id: Id) -> Result<DType> {
    match graph.global(id) {
        Some((_, name)) => {
            DType::from_name(name).ok_or_else(|| unsupported!("the dtype torch.{name} is unknown"))
        }
        None => Err(corrupt!("a tensor has no dtype")),
    }
}

fn layout(graph: &Graph, shape: Id, strides: Id, offset: usize) -> Result<Layout> {
    match (dimensions(graph, shape), dimensions(graph, strides)) {
        (Some(shape), Some(strides)) => Layout::new(shape, strides, offset),
        _ => Err(corrupt!(
            "a tensor's shape or strides are negative or not numbers"
        )),
    }
}

fn view(
    contents: &Contents,
    storage: Id,
    dtype: Option<DType>,
    [offset, shape, strides]: [Id; 3],
) -> Result<Entry> {
    let graph = &contents.graph;
    let storage = contents
        .entry(storage)
        .filter(|entry| entry.role != Role::Tensor);
    let storage = storage.ok_or_else(|| corrupt!("a tensor has no storage"))?;
    let offset = count(graph, offset)
        .ok_or_else(|| corrupt!("a tensor's offset lies outside its storage"))?;
    view_of(
        storage,
        dtype.unwrap_or(storage.tensor.dtype()),
        layout(graph, shape, strides, offset)?,
    )
}

/// A tensor over a storage, which may itself be a view.
pub fn view_of(storage: &Entry, dtype: DType, mut layout: Layout) -> Result<Entry> {
    let whole = &storage.tensor;
    let (end, size) = (
        layout.extent().end * dtype.size(),
        whole.size_as(whole.dtype()),
    );
    let start = whole.layout().offset() * whole.dtype().size();
    if end > size || !start.is_multiple_of(dtype.size()) {
        return Err(corrupt!(
            "a view of shape {:?} lies outside its storage: it ends at byte {end} of {size}",
            layout.shape()
        ));
    }
    if start > 0 {
        layout = Layout::new(
            layout.shape().into(),
            layout.strides().into(),
            layout.offset() + start / dtype.size(),
        )?;
    }
    Ok(Entry {
        location: storage.location.clone(),
        ..whole.view(dtype, layout)?.into()
    })
}

fn with_flags(
    graph: &Graph,
    mut entry: Entry,
    requires_grad: Id,
    metadata: Option<&Id>,
) -> Result<Entry> {
    entry.requires_grad = graph.int(requires_grad).is_some_and(|flag| flag != 0);
    for &(name, value) in metadata
        .and_then(|&flags| graph.entries(flags))
        .unwrap_or_default()
        .iter()
        .take(8)
    {
        let set = graph.int(value).is_some_and(|flag| flag != 0);
        match graph.str(name) {
            Some("conj") => entry.tensor.conj = set && entry.tensor.dtype().is_complex(),
            Some("neg") if set && !entry.tensor.dtype().is_castable() => {
                return Err(corrupt!(
                    "a {} tensor cannot be negated",
                    entry.tensor.dtype()
                ));
            }
            Some("neg") => entry.tensor.neg = set,
            // Backends note their own memory layouts here; ignoring one could scramble the values.
            other if set => {
                return Err(unsupported!(
                    "a tensor has the unknown flag {:?}",
                    other.unwrap_or_default()
                ));
            }
            _ => {}
        }
    }
    Ok(entry)
}
