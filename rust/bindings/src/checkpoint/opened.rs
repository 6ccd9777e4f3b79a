//! An opened checkpoint.

use std::os::fd::{BorrowedFd, RawFd};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyType};
use tensorkeep_formats::source::{FileSource, Span};
use tensorkeep_formats::{Checkpoint, Result, bulk, open_location, open_source_with};

use super::bulk::Progress;
use super::error::{detached, to_python};
use super::file_object::ReadFunction;
use super::location::Location;
use super::to_python::{build, untracked};
use super::view::TensorView;
use crate::memory::borrow_bytes;
use crate::python_names::lazy_tensor;
use crate::transform::Access;

#[pyclass(frozen, module = "tensorkeep._native")]
pub struct OpenedFile {
    checkpoint: Checkpoint,
    /// The rows of the tensor table that the tree uses.
    rows: Vec<usize>,
}

/// Bytes with and without checksums, and the error of each damaged storage.
type Verdict = (u64, u64, Vec<(u64, PyErr)>);

impl OpenedFile {
    pub(super) fn open(
        py: Python<'_>,
        open: impl FnOnce() -> Result<Checkpoint> + Send,
    ) -> PyResult<Self> {
        detached(py, || {
            open().map(|checkpoint| Self {
                rows: checkpoint.leaves(),
                checkpoint,
            })
        })
    }
}

#[pymethods]
impl OpenedFile {
    #[staticmethod]
    fn from_location(py: Python<'_>, location: &Location, access: &Access) -> PyResult<Self> {
        Self::open(py, || open_location(&location.0, &access.0))
    }

    /// The relative path and the standing of each checkpoint in a folder.
    #[staticmethod]
    fn all_in(py: Python<'_>, folder: &Location) -> PyResult<Vec<(String, &'static str)>> {
        let found = detached(py, || Checkpoint::all_in(&folder.0))?.into_iter();
        Ok(found
            .map(|(name, standing)| (name, standing.name()))
            .collect())
    }

    /// From byte `start` of a regular file. The descriptor is duplicated, and its offset is not used.
    #[staticmethod]
    fn from_descriptor(
        py: Python<'_>,
        descriptor: RawFd,
        start: u64,
        name: &str,
        access: &Access,
    ) -> PyResult<Self> {
        if descriptor < 0 {
            return Err(PyValueError::new_err("a descriptor cannot be negative"));
        }
        // SAFETY: the caller's file object keeps the descriptor open, and it is only duplicated.
        let file = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?;
        Self::open(py, || {
            open_source_with(
                &Span::new(FileSource::new(file.into())?, name).skip(start)?,
                &access.0,
            )
        })
    }

    #[staticmethod]
    fn from_memory(memory: &Bound<'_, PyAny>, name: &str, access: &Access) -> PyResult<Self> {
        let source = Span::new(borrow_bytes(memory)?, name);
        Self::open(memory.py(), || open_source_with(&source, &access.0))
    }

    #[staticmethod]
    fn from_function(
        py: Python<'_>,
        read: Py<PyAny>,
        size: u64,
        name: &str,
        access: &Access,
    ) -> PyResult<Self> {
        let source = Span::new(ReadFunction { read, size }, name);
        Self::open(py, || open_source_with(&source, &access.0))
    }

    #[getter]
    fn format(&self) -> &'static str {
        self.checkpoint.format.name()
    }

    /// A new dict each time. Only a GGUF file has values that are not text.
    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let contents = &self.checkpoint.contents;
        match &contents.typed_metadata {
            Some(typed) => build(&typed.graph, typed.table, py.None().bind(py), Vec::new()),
            None => Ok(contents.metadata.iter().into_py_dict(py)?.into_any()),
        }
    }

    #[getter]
    fn lists_metadata(&self) -> bool {
        self.checkpoint.contents.lists_metadata
    }

    #[getter]
    fn data_order(&self) -> Vec<usize> {
        self.checkpoint.contents.data_order.clone()
    }

    #[getter]
    fn end(&self) -> Option<u64> {
        self.checkpoint.end
    }

    #[getter]
    fn assumes_byte_order(&self) -> bool {
        self.checkpoint.contents.assumes_byte_order
    }

    #[getter]
    fn pickled_size(&self) -> u64 {
        self.checkpoint.contents.pickled_size
    }

    #[getter]
    fn recorded_base(&self) -> Option<&str> {
        self.checkpoint.contents.recorded_base.as_deref()
    }

    #[getter]
    fn bases(&self) -> Vec<String> {
        self.checkpoint.contents.bases.clone()
    }

    #[getter]
    fn transforms(&self) -> Vec<String> {
        self.checkpoint.contents.transforms.clone()
    }

    fn globals(&self) -> Vec<(&str, &str)> {
        self.checkpoint.globals().into_iter().collect()
    }

    fn views(&self) -> Vec<TensorView> {
        self.rows
            .iter()
            .map(|&row| TensorView(self.checkpoint.contents.entries[row].clone()))
            .collect()
    }

    /// A `LazyTensor` for each of `views()`. They hold no part of the tree, so they are kept from
    /// the garbage collector, whose passes over them would cost more than making them.
    fn lazy_leaves<'py>(
        &self,
        cls: &Bound<'py, PyType>,
        loader: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let py = cls.py();
        let leaf = |&row: &usize| {
            let view = Bound::new(
                py,
                TensorView(self.checkpoint.contents.entries[row].clone()),
            )?;
            let leaf = cls.call0()?;
            leaf.setattr(lazy_tensor::VIEW.name(py), untracked(view.into_any()))?;
            leaf.setattr(lazy_tensor::LOADER.name(py), loader)?;
            leaf.setattr(lazy_tensor::WRAPPER.name(py), py.None())?;
            Ok(untracked(leaf))
        };
        self.rows.iter().map(leaf).collect()
    }

    /// Makes the saved tree, with one of `leaves` in place of each of `views()`.
    fn build<'py>(
        &self,
        builder: &Bound<'py, PyAny>,
        leaves: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut table = vec![None; self.checkpoint.contents.entries.len()];
        self.rows
            .iter()
            .zip(leaves)
            .for_each(|(&row, leaf)| table[row] = Some(leaf));
        build(
            &self.checkpoint.contents.graph,
            self.checkpoint.root,
            builder,
            table,
        )
    }

    fn verify(&self, py: Python<'_>, progress: &Progress) -> PyResult<Verdict> {
        let verdict = detached(py, || {
            bulk::verify(&self.checkpoint.storages(), &progress.0)
        })?;
        let damaged = verdict
            .damaged
            .into_iter()
            .map(|(storage, error)| (storage, to_python(error)));
        Ok((
            verdict.checksummed_bytes,
            verdict.unchecked_bytes,
            damaged.collect(),
        ))
    }
}
