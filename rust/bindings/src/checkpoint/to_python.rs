//! Turns a graph into Python values. What a class or a call becomes is up to a Python builder.

mod lazy_shape;

use pyo3::IntoPyObjectExt;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString,
    PyTuple,
};
use tensorkeep_pickle::{Construction, Graph, Id, MAX_DEPTH, Node, Object, check_stack};

use super::dcp::Records;
use super::error::to_python;
use crate::python_names as python;
use crate::python_names::{CorruptCheckpointError, LimitExceededError};

type Value<'py> = Bound<'py, PyAny>;

pub fn build<'py>(
    graph: &Graph,
    root: Id,
    builder: &Value<'py>,
    leaves: Vec<Option<Value<'py>>>,
) -> PyResult<Value<'py>> {
    Converter {
        py: builder.py(),
        graph,
        builder,
        records: Records::of(builder)?,
        leaves,
        built: vec![None; graph.len()],
        depth: 0,
    }
    .value(root)
}

/// Keeps an object that is in no cycle from the garbage collector.
pub(super) fn untracked(object: Value<'_>) -> Value<'_> {
    // SAFETY: the object is alive, and only one that the collector tracks is taken from it.
    unsafe {
        if ffi::PyObject_GC_IsTracked(object.as_ptr()) != 0 {
            ffi::PyObject_GC_UnTrack(object.as_ptr().cast());
        }
    }
    object
}

struct Converter<'a, 'py> {
    py: Python<'py>,
    graph: &'a Graph,
    builder: &'a Value<'py>,
    records: Option<Records<'py>>,
    leaves: Vec<Option<Value<'py>>>,
    built: Vec<Option<Value<'py>>>,
    depth: usize,
}

impl<'py> Converter<'_, 'py> {
    fn value(&mut self, id: Id) -> PyResult<Value<'py>> {
        if let Some(value) = &self.built[id.index()] {
            return Ok(value.clone());
        }
        // Opening checked the depth, but a cycle can make this walk take a longer way round.
        if self.depth > 2 * MAX_DEPTH {
            return Err(LimitExceededError::new_err(
                "the pickle exceeds the limit on nesting",
            ));
        }
        check_stack(self.depth).map_err(|limit| to_python(limit.into()))?;
        self.depth += 1;
        let value = self.create(id)?;
        self.depth -= 1;
        // A cycle may have built an immutable value while its parts were being built.
        Ok(self.built[id.index()].get_or_insert(value).clone())
    }

    fn values(&mut self, ids: &[Id]) -> PyResult<Vec<Value<'py>>> {
        ids.iter().map(|&id| self.value(id)).collect()
    }

    fn remember(&mut self, id: Id, value: &Value<'py>) {
        self.built[id.index()] = Some(value.clone());
    }

    fn create(&mut self, id: Id) -> PyResult<Value<'py>> {
        let py = self.py;
        Ok(match &self.graph[id] {
            Node::Tuple(items) => PyTuple::new(py, self.values(items)?)?.into_any(),
            Node::Set(items) => PySet::new(py, self.values(items)?)?.into_any(),
            Node::FrozenSet(items) => PyFrozenSet::new(py, self.values(items)?)?.into_any(),
            Node::List(items) => {
                let list = PyList::empty(py);
                self.remember(id, &list);
                items
                    .iter()
                    .try_for_each(|&item| list.append(self.value(item)?))?;
                list.into_any()
            }
            Node::Dict(entries) => {
                let dict = PyDict::new(py);
                self.remember(id, &dict);
                entries.iter().try_for_each(|&(key, value)| {
                    dict.set_item(self.value(key)?, self.value(value)?)
                })?;
                dict.into_any()
            }
            Node::Object(object) => self.object(id, object)?,
            node => self.leaf(node)?,
        })
    }

    #[inline(never)]
    fn leaf(&self, node: &Node) -> PyResult<Value<'py>> {
        let py = self.py;
        Ok(match node {
            Node::None => py.None().into_bound(py),
            Node::Bool(value) => PyBool::new(py, *value).to_owned().into_any(),
            Node::Int(value) => value.into_bound_py_any(py)?,
            Node::BigInt(bytes) => {
                let signed = PyDict::new(py);
                signed.set_item("signed", true)?;
                py.get_type::<PyInt>().call_method(
                    "from_bytes",
                    (PyBytes::new(py, bytes), "little"),
                    Some(&signed),
                )?
            }
            Node::Float(value) => PyFloat::new(py, *value).into_any(),
            Node::Str(text) => PyString::new(py, text).into_any(),
            Node::SurrogateStr(bytes) => {
                PyBytes::new(py, bytes).call_method1("decode", ("utf-8", "surrogatepass"))?
            }
            Node::Bytes(bytes) => PyBytes::new(py, bytes).into_any(),
            Node::ByteArray(bytes) => PyByteArray::new(py, bytes).into_any(),
            Node::Global(global) => {
                python::builder::SYMBOL.call(self.builder, (&global.module, &global.name))?
            }
            node => {
                let leaf = if let Node::External(row) = node {
                    self.leaves[*row].clone()
                } else {
                    None
                };
                leaf.ok_or_else(|| {
                    CorruptCheckpointError::new_err("the pickle refers to data that is not there")
                })?
            }
        })
    }

    #[inline(never)]
    fn object(&mut self, id: Id, object: &Object) -> PyResult<Value<'py>> {
        let callable = self.value(object.callable)?;
        if let Some(value) = self.record(id, object, &callable)? {
            return Ok(value);
        }
        let args = self.value(object.args)?;
        let kwargs = object.kwargs.map(|kwargs| self.value(kwargs)).transpose()?;
        if let Some(value) = &self.built[id.index()] {
            return Ok(value.clone());
        }
        let is_new = object.construction == Construction::New;
        let created =
            python::builder::CREATE.call(self.builder, (callable, args, kwargs, is_new))?;
        let is_empty = object.items.is_empty() && object.entries.is_empty();
        let filled = if is_empty && object.state.is_none() {
            created
        } else {
            self.remember(id, &created);
            self.fill(created, object)?
        };
        self.remember(id, &filled);
        for &effect in &object.effects {
            let outcome = self.value(effect)?;
            python::builder::NOTE_EFFECT.call(self.builder, (&filled, outcome))?;
        }
        Ok(filled)
    }

    /// Builds the object without the builder, if it is one of the builder's plain records.
    fn record(
        &mut self,
        id: Id,
        object: &Object,
        class: &Value<'py>,
    ) -> PyResult<Option<Value<'py>>> {
        let Some(records) = &mut self.records else {
            return Ok(None);
        };
        if let Some(size) = records.size(self.graph, object, class)? {
            return Ok(Some(size));
        }
        let Some(record) = records.start(self.graph, object, class)? else {
            return Ok(None);
        };
        self.remember(id, record.object());
        record.fill(|value| self.value(value)).map(Some)
    }

    /// An array can be made only once its state is known, so the builder may give a new object.
    fn fill(&mut self, created: Value<'py>, object: &Object) -> PyResult<Value<'py>> {
        let items = self.values(&object.items)?;
        let entries = object
            .entries
            .iter()
            .map(|&(key, value)| Ok((self.value(key)?, self.value(value)?)));
        let entries = entries.collect::<PyResult<Vec<_>>>()?;
        let setter = object.setter.map(|setter| self.value(setter)).transpose()?;
        let state = object.state.map(|state| self.value(state)).transpose()?;
        let arguments = (created, items, entries, state, setter);
        python::builder::FILL.call(self.builder, arguments)
    }
}
