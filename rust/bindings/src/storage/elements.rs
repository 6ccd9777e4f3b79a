//! Reading, writing and showing the elements of a storage.

use std::sync::Arc;

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::slice::PySliceIndices;
use tensorkeep_kernels::{interrupt, parallel};

use super::block::Block;
use super::contents::bulk;
use super::on_device;
use super::typed::TypedStorage;
use super::{Storage, error, scalar};
use crate::cuda::{OrRaise, on_stream};
use crate::device::StorageDevice;

/// How many elements a strided assignment writes between looks for Ctrl-C.
const CHECKED_EVERY: usize = 1 << 16;
/// A longer storage shows only its ends in `repr`.
const LONGEST_SHOWN: usize = 1000;
const SHOWN_AT_EACH_END: usize = 3;

type Object<'py> = Bound<'py, PyAny>;

impl Storage {
    /// The position that a Python index means, counting from the end if it is negative.
    pub(super) fn position(&self, index: i64) -> PyResult<usize> {
        let size = self.size() as i64;
        let position = if index < 0 { index + size } else { index };
        (0..size)
            .contains(&position)
            .then_some(position as usize)
            .ok_or_else(|| self.out_of_range(index))
    }

    fn out_of_range(&self, index: i64) -> PyErr {
        PyIndexError::new_err(format!(
            "index {index} is out of range for a storage of size {}",
            self.size()
        ))
    }

    pub(super) fn item<'py>(&self, py: Python<'py>, index: i64) -> PyResult<Object<'py>> {
        let contents = self.block.contents();
        let (buffer, position) = if let StorageDevice::Cuda(_) = contents.place() {
            let start = self.position(index)? * self.dtype.size();
            (
                contents
                    .slice(py, start..start + self.dtype.size())?
                    .values(py)?,
                0,
            )
        } else {
            (contents.data(py)?, self.position(index)?)
        };
        scalar::item(py, buffer.as_slice(), self.dtype, position)?
            .ok_or_else(|| self.out_of_range(index))
    }

    /// Writes `elements` over a slice with a positive step: one each, or the same one everywhere.
    pub(super) fn assign(
        &self,
        py: Python<'_>,
        slice: &PySliceIndices,
        elements: &[u8],
    ) -> PyResult<()> {
        let (width, count) = (self.dtype.size(), slice.slicelength);
        if count == 0 {
            return Ok(());
        }
        let (start, step) = (
            slice.start as usize,
            if count == 1 { 1 } else { slice.step as usize },
        );
        let range = start * width..(start + (count - 1) * step + 1) * width;
        let scatter = |span: &mut [u8]| {
            bulk(py, span.len(), || {
                if step == 1 && elements.len() == width && count > 1 {
                    return parallel::fill(span, elements);
                }
                if elements.len() == span.len() && count > 1 {
                    return parallel::copy(elements, span);
                }
                let targets = span.chunks_exact_mut(width).step_by(step);
                let pairs = targets.zip(elements.chunks_exact(width).cycle());
                for (index, (target, element)) in pairs.enumerate() {
                    if index % CHECKED_EVERY == 0 {
                        interrupt::check()?;
                    }
                    target.copy_from_slice(element);
                }
                Ok(())
            })?
            .map_err(error::runtime)
        };
        if self.is_cuda() {
            // The gaps of a strided span are written back too, so nobody else may write meanwhile.
            let (_turn, contents) = (self.block.turn(py, step > 1)?, self.block.contents());
            if let Some(memory) = contents.device_memory(py)? {
                let span = memory.slice(range).or_raise(py)?;
                if step > 1 {
                    return on_device::edit(py, &span, scatter);
                }
                on_device::check_writable(py, &span)?;
                if elements.len() > width {
                    return on_device::upload(py, elements, &span);
                }
                return on_stream(py, span.device(), |stream| stream.fill(&span, elements));
            }
        }
        self.block.write(py, |bytes| {
            let shrank = || PyIndexError::new_err("the storage shrank during the assignment");
            scatter(bytes.get_mut(range).ok_or_else(shrank)?)
        })
    }
}

/// The slice of `count` neighbouring elements from `start`.
pub fn run(start: usize, count: usize) -> PySliceIndices {
    let mut indices = PySliceIndices::new(start as isize, (start + count) as isize, 1);
    indices.slicelength = count;
    indices
}

#[pymethods]
impl Storage {
    /// The elements as a list of Python numbers.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let buffer = if self.size() == 0 {
            Default::default()
        } else {
            self.block.contents().values(py)?
        };
        scalar::list(py, buffer.as_slice(), self.dtype)
    }

    fn __iter__(&self) -> Elements {
        Elements {
            block: Arc::clone(&self.block),
            dtype: self.dtype,
            indices: 0..self.size(),
            reversed: false,
        }
    }

    fn __reversed__(&self) -> Elements {
        Elements {
            reversed: true,
            ..self.__iter__()
        }
    }

    fn __repr__(slf: &Bound<'_, Self>) -> PyResult<String> {
        let (this, size) = (slf.get(), slf.get().size());
        let dtype = if slf.is_instance_of::<TypedStorage>() {
            format!("dtype=tensorkeep.{}, ", this.dtype)
        } else {
            String::new()
        };
        let summary = format!(
            "[{}({dtype}device={}) of size {size}]",
            slf.get_type().fully_qualified_name()?,
            this.location()
        );
        if this.block.place() == StorageDevice::Meta
            || !(this.dtype.is_castable() || this.dtype.is_quantized())
        {
            return Ok(format!("...\n{summary}"));
        }
        let show = |indices: std::ops::Range<usize>| -> PyResult<String> {
            let lines = indices.map(|index| Ok(this.item(slf.py(), index as i64)?.to_string()));
            Ok(lines.collect::<PyResult<Vec<_>>>()?.join("\n "))
        };
        if size <= LONGEST_SHOWN {
            return Ok(format!(" {}\n{summary}", show(0..size)?));
        }
        Ok(format!(
            " {}\n ...\n {}\n{summary}",
            show(0..SHOWN_AT_EACH_END)?,
            show(size - SHOWN_AT_EACH_END..size)?
        ))
    }
}

#[pyclass(module = "tensorkeep._native")]
struct Elements {
    block: Arc<Block>,
    dtype: tensorkeep_kernels::DType,
    indices: std::ops::Range<usize>,
    reversed: bool,
}

#[pymethods]
impl Elements {
    fn __iter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        let storage = Storage {
            block: Arc::clone(&self.block),
            dtype: self.dtype,
        };
        let index = if self.reversed {
            self.indices.next_back()
        } else {
            self.indices.next()
        };
        index
            .map(|index| storage.item(py, index as i64))
            .transpose()
    }
}
