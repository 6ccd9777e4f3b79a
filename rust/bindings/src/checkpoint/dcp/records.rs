//! Builds the objects that `.metadata` has for each chunk, without running any Python code.
//!
//! Only the usual spelling of each is built here. Any other is left to the builder and its checks.

use std::collections::HashMap;
use std::rc::Rc;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple};
use tensorkeep_formats::tensor::Dimensions;
use tensorkeep_pickle::{Construction, Graph, Id, Node, Object};

use crate::checkpoint::to_python::untracked;
use crate::once::intern;
use crate::python_names::metadata_builder::PLAIN_RECORDS;

type Value<'py> = Bound<'py, PyAny>;

const MOST_DIMENSIONS: usize = 64;

/// A class whose objects only hold these fields.
struct RecordClass<'py> {
    class: Value<'py>,
    /// `class.__new__`, and its arguments.
    new: (Value<'py>, Bound<'py, PyTuple>),
    fields: Vec<(String, Bound<'py, PyString>)>,
}

impl<'py> RecordClass<'py> {
    fn new((class, fields): (Value<'py>, Vec<String>)) -> PyResult<Rc<Self>> {
        let py = class.py();
        let with_interned = |name: String| (name.clone(), PyString::intern(py, &name));
        Ok(Rc::new(Self {
            new: (
                class.getattr(intern!(py, "__new__"))?,
                PyTuple::new(py, [&class])?,
            ),
            fields: fields.into_iter().map(with_interned).collect(),
            class,
        }))
    }

    fn field(&self, graph: &Graph, key: Id) -> Option<&Bound<'py, PyString>> {
        let key = graph.str(key)?;
        let found = self.fields.iter().find(|(name, _)| name == key);
        found.map(|(_, interned)| interned)
    }
}

pub struct Records<'py> {
    size_class: Value<'py>,
    /// A `torch.Size` cannot change, so equal ones are one object.
    sizes: HashMap<Dimensions, Value<'py>>,
    classes: Vec<Rc<RecordClass<'py>>>,
}

impl<'py> Records<'py> {
    /// `None` unless the builder is the one for `.metadata`.
    pub fn of(builder: &Value<'py>) -> PyResult<Option<Self>> {
        let Some(method) = builder.getattr_opt(PLAIN_RECORDS.name(builder.py()))? else {
            return Ok(None);
        };
        let (size_class, classes): (_, Vec<_>) = method.call0()?.extract()?;
        Ok(Some(Self {
            size_class,
            sizes: HashMap::new(),
            classes: (classes.into_iter().map(RecordClass::new)).collect::<PyResult<_>>()?,
        }))
    }

    /// The `torch.Size` that the object is, if it is one.
    pub fn size(
        &mut self,
        graph: &Graph,
        object: &Object,
        class: &Value<'py>,
    ) -> PyResult<Option<Value<'py>>> {
        let is_size = class.is(&self.size_class) && object.state.is_none() && is_bare(object);
        let Some(counts) = is_size.then(|| counts_in(graph, object.args)).flatten() else {
            return Ok(None);
        };
        if let Some(size) = self.sizes.get(&counts) {
            return Ok(Some(size.clone()));
        }
        let size = class.call1((PyTuple::new(class.py(), &counts)?,))?;
        self.sizes.insert(counts, size.clone());
        Ok(Some(size))
    }

    /// An empty record, if the object is one whose state has nothing but its fields.
    pub fn start<'g>(
        &self,
        graph: &'g Graph,
        object: &Object,
        class: &Value<'py>,
    ) -> PyResult<Option<Unfilled<'g, 'py>>> {
        let class = self.classes.iter().find(|known| known.class.is(class));
        let (Some(class), Some(Node::Dict(state))) = (class, object.state.map(|id| &graph[id]))
        else {
            return Ok(None);
        };
        let is_usual = object.construction == Construction::New
            && object.args == Id::EMPTY_TUPLE
            && is_bare(object)
            && state.len() <= class.fields.len()
            && state.iter().all(|row| class.field(graph, row.0).is_some());
        if !is_usual {
            return Ok(None);
        }
        Ok(Some(Unfilled {
            object: class.new.0.call1(&class.new.1)?,
            class: class.clone(),
            size_class: self.size_class.clone(),
            graph,
            state,
        }))
    }
}

/// Whether it is given nothing but positional arguments and a state.
fn is_bare(object: &Object) -> bool {
    object.kwargs.is_none()
        && object.setter.is_none()
        && object.items.is_empty()
        && object.entries.is_empty()
        && object.effects.is_empty()
}

fn counts_in(graph: &Graph, args: Id) -> Option<Dimensions> {
    let &[counts] = graph.sequence(args)? else {
        return None;
    };
    let count = |&id: &Id| match graph[id] {
        Node::Int(count) => usize::try_from(count).ok(),
        _ => None,
    };
    let counts = graph.sequence(counts)?;
    (counts.len() <= MOST_DIMENSIONS).then(|| counts.iter().map(count).collect())?
}

pub struct Unfilled<'g, 'py> {
    object: Value<'py>,
    class: Rc<RecordClass<'py>>,
    size_class: Value<'py>,
    graph: &'g Graph,
    state: &'g [(Id, Id)],
}

impl<'py> Unfilled<'_, 'py> {
    pub fn object(&self) -> &Value<'py> {
        &self.object
    }

    pub fn fill(self, mut build: impl FnMut(Id) -> PyResult<Value<'py>>) -> PyResult<Value<'py>> {
        let mut is_leaf = true;
        for &(key, value) in self.state {
            if let Some(field) = self.class.field(self.graph, key) {
                let built = build(value)?;
                let is_scalar =
                    matches!(self.graph[value], Node::None | Node::Int(_) | Node::Str(_));
                is_leaf &= is_scalar || built.get_type_ptr().cast() == self.size_class.as_ptr();
                set_field(&self.object, field, &built)?;
            }
        }
        // It is in no cycle, and the collector's passes over it would cost more than making it.
        Ok(if is_leaf {
            untracked(self.object)
        } else {
            self.object
        })
    }
}

/// `object.__setattr__`, which a frozen dataclass does not refuse.
fn set_field(object: &Value<'_>, name: &Bound<'_, PyString>, value: &Value<'_>) -> PyResult<()> {
    // SAFETY: all three objects are alive, and this thread has the GIL.
    match unsafe { ffi::PyObject_GenericSetAttr(object.as_ptr(), name.as_ptr(), value.as_ptr()) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(object.py())),
    }
}
