//! Turns Python values into a graph. A Python reducer describes whatever is not a built-in type.

use std::collections::HashMap;

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PyString,
    PyTuple,
};
use tensorkeep_formats::Contents;
use tensorkeep_pickle::{Construction, Graph, Id, Items, MAX_DEPTH, Node, Object, check_stack};

use super::view::TensorView;
use crate::python_names as python;
use crate::python_names::UnsavableValueError;

type Value<'py> = Bound<'py, PyAny>;

/// `tensorkeep._pickling.reducer.Recipe`.
#[derive(FromPyObject)]
struct Recipe<'py> {
    callable: Value<'py>,
    args: Value<'py>,
    kwargs: Option<Value<'py>>,
    is_new: bool,
    state: Option<Value<'py>>,
    items: Vec<Value<'py>>,
    entries: Vec<(Value<'py>, Value<'py>)>,
    is_container: bool,
    setter: Option<Value<'py>>,
    effects: Vec<Value<'py>>,
    keeps_dtypes: bool,
}

pub fn collect(tree: &Value<'_>, reducer: &Value<'_>) -> PyResult<(Contents, Id)> {
    let (seen, strings, path) = Default::default();
    let mut collector = Collector {
        reducer,
        contents: Contents::default(),
        seen,
        strings,
        path,
        depth: 0,
    };
    match collector.value(tree, false) {
        Ok(root) => {
            collector.contents.spare_counters();
            Ok((collector.contents, root))
        }
        Err(error) if error.is_instance_of::<PyException>(tree.py()) => Err(PyErr::from_value(
            python::reducer::EXPLAIN.call(reducer, (error, collector.path))?,
        )),
        Err(error) => Err(error),
    }
}

struct Collector<'a, 'py> {
    reducer: &'a Value<'py>,
    contents: Contents,
    /// By address. Holding the object keeps a temporary's address from being used again.
    seen: HashMap<usize, (Id, Value<'py>)>,
    /// By value, so that the bytes do not depend on which equal strings are one object.
    strings: HashMap<Box<str>, Id>,
    /// After a failure, the keys that lead to it, innermost first.
    path: Vec<Value<'py>>,
    depth: usize,
}

impl<'py> Collector<'_, 'py> {
    /// `in_object` says that the value is part of an object's private state.
    fn value(&mut self, value: &Value<'py>, in_object: bool) -> PyResult<Id> {
        if self.contents.graph.len() >= Graph::MAX_LEN {
            return Err(UnsavableValueError::new_err(
                "it holds too many Python values",
            ));
        }
        if let Some(id) = self.scalar(value)?.or_else(|| self.recall(value)) {
            return Ok(id);
        }
        if self.depth >= MAX_DEPTH - 16 {
            return Err(UnsavableValueError::new_err("it is nested too deeply"));
        }
        check_stack(self.depth).map_err(|limit| UnsavableValueError::new_err(limit.to_string()))?;
        self.depth += 1;
        let id = self.compound(value, in_object)?;
        self.depth -= 1;
        Ok(id)
    }

    fn recall(&self, value: &Value<'py>) -> Option<Id> {
        self.seen.get(&value.as_ptr().addr()).map(|(id, _)| *id)
    }

    fn remember(&mut self, value: &Value<'py>, node: Node) -> Id {
        let graph = &mut self.contents.graph;
        self.seen
            .entry(value.as_ptr().addr())
            .or_insert_with(|| (graph.add(node), value.clone()))
            .0
    }

    #[inline(never)]
    fn scalar(&mut self, value: &Value<'py>) -> PyResult<Option<Id>> {
        let graph = &mut self.contents.graph;
        Ok(Some(if let Ok(text) = value.cast_exact::<PyString>() {
            match text.to_str() {
                Ok(text) => *self
                    .strings
                    .entry(text.into())
                    .or_insert_with(|| graph.add_str(text)),
                Err(_) => {
                    let bytes = value.call_method1("encode", ("utf-8", "surrogatepass"))?;
                    graph.add(Node::SurrogateStr(bytes.extract::<&[u8]>()?.into()))
                }
            }
        } else if value.is_exact_instance_of::<PyInt>() {
            match value.extract() {
                Ok(small) => graph.add_int(small),
                Err(_) => {
                    let len = value.call_method0("bit_length")?.extract::<usize>()? / 8 + 1;
                    let signed = PyDict::new(value.py());
                    signed.set_item("signed", true)?;
                    let bytes = value.call_method("to_bytes", (len, "little"), Some(&signed))?;
                    graph.add(Node::BigInt(bytes.extract::<&[u8]>()?.into()))
                }
            }
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            graph.add(Node::Float(number.value()))
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            Id::bool(flag.is_true())
        } else if value.is_none() {
            Id::NONE
        } else {
            return Ok(None);
        }))
    }

    fn compound(&mut self, value: &Value<'py>, in_object: bool) -> PyResult<Id> {
        let node = if let Ok(dict) = value.cast_exact::<PyDict>() {
            let id = self.remember(value, Node::None);
            self.contents.graph[id] = Node::Dict(self.entries(dict.iter().collect(), in_object)?);
            return Ok(id);
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            let id = self.remember(value, Node::None);
            self.contents.graph[id] = Node::List(self.items(list.iter().collect(), in_object)?);
            return Ok(id);
        } else if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            Node::Tuple(self.items(tuple.iter().collect(), in_object)?)
        } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            Node::Bytes(bytes.as_bytes().into())
        } else if let Ok(bytes) = value.cast_exact::<PyByteArray>() {
            Node::ByteArray(bytes.to_vec().into())
        } else if value.is_exact_instance_of::<PySet>()
            || value.is_exact_instance_of::<PyFrozenSet>()
        {
            let items = self.items(
                python::reducer::IN_ORDER
                    .call(self.reducer, (value,))?
                    .extract()?,
                true,
            )?;
            if value.is_exact_instance_of::<PySet>() {
                Node::Set(items)
            } else {
                Node::FrozenSet(items)
            }
        } else {
            return self.reduced(value, in_object);
        };
        Ok(self.remember(value, node))
    }

    #[inline(never)]
    fn reduced(&mut self, value: &Value<'py>, in_object: bool) -> PyResult<Id> {
        let reduced = python::reducer::REDUCE.call(self.reducer, (value, in_object))?;
        if let Ok(view) = reduced.cast::<TensorView>() {
            let leaf = self.contents.leaf(view.get().0.clone());
            return Ok(self.remember(value, leaf));
        }
        if reduced.is_exact_instance_of::<PyTuple>() {
            let (module, name) = reduced.extract()?;
            return Ok(self.remember(
                value,
                Node::Global(Box::new(tensorkeep_pickle::Global { module, name })),
            ));
        }
        let recipe: Recipe = reduced.extract()?;
        let in_object = in_object || !recipe.is_container;
        let construction = if recipe.is_new {
            Construction::New
        } else {
            Construction::Call
        };
        let mut object = Object::new(
            construction,
            self.value(&recipe.callable, true)?,
            self.value(&recipe.args, in_object)?,
        );
        object.kwargs = recipe
            .kwargs
            .map(|kwargs| self.value(&kwargs, in_object))
            .transpose()?;
        if let Some(id) = self.recall(value) {
            return Ok(id);
        }
        let id = self.remember(value, Node::None);
        object.items = self.items(recipe.items, in_object)?.into_vec();
        object.entries = self.entries(recipe.entries, in_object)?;
        let mut private =
            |part: Option<Value<'py>>| part.map(|part| self.value(&part, true)).transpose();
        (object.state, object.setter) = (private(recipe.state)?, private(recipe.setter)?);
        object.effects = self.items(recipe.effects, true)?.into_vec();
        self.contents.graph[id] = object.into();
        if recipe.keeps_dtypes {
            self.contents.spare_all_in(id);
        }
        Ok(id)
    }

    fn items(&mut self, items: Vec<Value<'py>>, in_object: bool) -> PyResult<Items> {
        let item = |(index, item): (usize, &Value<'py>)| {
            self.value(item, in_object)
                .inspect_err(|_| self.path.push(PyInt::new(item.py(), index).into_any()))
        };
        items.iter().enumerate().map(item).collect()
    }

    fn entries(
        &mut self,
        entries: Vec<(Value<'py>, Value<'py>)>,
        in_object: bool,
    ) -> PyResult<Vec<(Id, Id)>> {
        let entry = |(key, value): &(Value<'py>, Value<'py>)| {
            Ok((
                self.value(key, true)?,
                self.value(value, in_object)
                    .inspect_err(|_| self.path.push(key.clone()))?,
            ))
        };
        entries.iter().map(entry).collect()
    }
}
