//! The methods that typed and untyped storages share.

use std::sync::Arc;

use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::types::slice::PySliceIndices;
use tensorkeep_kernels::parallel;

use super::block::{Block, Contents, Origin, bulk};
use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, call_python, error, scalar};
use crate::device::{Device, Place};
use crate::dtype;
use crate::memory::borrow_bytes;

/// A longer storage shows only its ends in `repr`.
const LONGEST_SHOWN: usize = 1000;
const SHOWN_AT_EACH_END: usize = 3;

type Object<'py> = Bound<'py, PyAny>;

impl Storage {
    /// A storage of `slf`'s class and dtype over `contents`.
    fn sibling<'py>(slf: &Bound<'py, Self>, contents: Contents) -> PyResult<Object<'py>> {
        let untyped = UntypedStorage::create(slf.py(), contents)?;
        if slf.is_exact_instance_of::<UntypedStorage>() {
            Ok(untyped.into_any())
        } else if slf.is_exact_instance_of::<TypedStorage>() {
            Ok(TypedStorage::wrap(&untyped, slf.get().dtype)?.into_any())
        } else {
            call_python(slf.py(), "pickling", "like", (slf, untyped))
        }
    }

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
        let buffer = self.block.read(py)?;
        scalar::item(py, buffer.as_slice(), self.dtype, self.position(index)?)?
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
        self.block.write(py, |bytes| {
            let span = bytes.get_mut(start * width..(start + (count - 1) * step + 1) * width);
            let span = span
                .ok_or_else(|| PyIndexError::new_err("the storage shrank during the assignment"))?;
            bulk(py, span.len(), || {
                if step == 1 && elements.len() == width && count > 1 {
                    return parallel::fill(span, elements);
                }
                let targets = span.chunks_exact_mut(width).step_by(step);
                targets
                    .zip(elements.chunks_exact(width).cycle())
                    .for_each(|(target, element)| target.copy_from_slice(element));
                Ok(())
            })?
            .map_err(error::runtime)
        })
    }

    pub(super) fn resize(&self, size: &Object<'_>) -> PyResult<()> {
        let py = size.py();
        if !scalar::is_integer(size) {
            return Err(error::runtime(format!(
                "resize_ expects an int, not {}",
                size.get_type()
            )));
        }
        let len = scalar::byte_len(size, self.dtype)?;
        let turn = self.block.turn(py, true)?;
        if matches!(
            self.block.contents().origin,
            Origin::Mapped | Origin::Shared { .. }
        ) {
            return Err(error::buffer(
                py,
                "a shared or file-backed storage is not resizable",
            ));
        }
        turn.relocate(py, "resize the storage", |present| {
            let resized = Contents::zeroed(py, len, present.place())?;
            let kept = resized.buffer.len().min(present.buffer.len());
            // SAFETY: nothing else refers to the new memory yet.
            let target = unsafe { resized.buffer.as_mut_slice() }.unwrap_or_default();
            bulk(py, kept, || {
                parallel::copy(&present.buffer.as_slice()[..kept], &mut target[..kept])
            })?
            .map_err(error::runtime)?;
            Ok(resized)
        })
    }

    fn moved_to<'py>(slf: &Bound<'py, Self>, place: Place) -> PyResult<Object<'py>> {
        let block = &slf.get().block;
        match (block.place(), place) {
            (Place::Meta, Place::Cpu) => Err(error::no_data()),
            (Place::Cpu, Place::Meta) => {
                Self::sibling(slf, Contents::zeroed(slf.py(), block.len(), place)?)
            }
            _ => Ok(slf.clone().into_any()),
        }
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
    #[classattr]
    fn is_sparse() -> bool {
        false
    }

    #[classattr]
    fn is_sparse_csr() -> bool {
        false
    }

    #[getter(device)]
    fn location(&self) -> Device {
        self.block.place().device()
    }

    #[getter]
    fn is_cuda(&self) -> bool {
        self.location().kind == "cuda"
    }

    #[getter]
    fn is_hpu(&self) -> bool {
        self.location().kind == "hpu"
    }

    /// A number that is the same for all storages over one untyped storage.
    #[getter]
    fn _cdata(&self) -> u64 {
        self.block.id
    }

    fn get_device(&self) -> Option<u8> {
        self.location().index
    }

    fn nbytes(&self) -> usize {
        self.block.len()
    }

    fn element_size(&self) -> usize {
        self.dtype.size()
    }

    /// The number of elements.
    pub(super) fn size(&self) -> usize {
        self.block.len() / self.dtype.size()
    }

    fn __len__(&self) -> usize {
        self.size()
    }

    /// The address of the first byte; 0 if there is none.
    fn data_ptr(&self) -> usize {
        let buffer = self.block.contents().buffer;
        if buffer.is_empty() {
            0
        } else {
            buffer.as_ptr().expose_provenance()
        }
    }

    fn resizable(&self) -> bool {
        matches!(
            self.block.contents().origin,
            Origin::Owned | Origin::Meta { .. }
        )
    }

    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let buffer = if self.size() == 0 {
            Default::default()
        } else {
            self.block.read(py)?
        };
        scalar::list(py, buffer.as_slice(), self.dtype)
    }

    fn __iter__(&self) -> Elements {
        Elements {
            block: Arc::clone(&self.block),
            dtype: self.dtype,
            indices: 0..self.size(),
        }
    }

    /// Copies the bytes of `src`, a storage or any contiguous array of the same size in bytes.
    #[pyo3(signature = (src, non_blocking=None))]
    fn copy_<'py>(
        slf: Bound<'py, Self>,
        src: &Object<'py>,
        non_blocking: Option<bool>,
    ) -> PyResult<Bound<'py, Self>> {
        let _ = non_blocking;
        let (py, block) = (slf.py(), &slf.get().block);
        let source = match src.cast::<Self>() {
            Ok(storage) => storage.get().block.contents(),
            Err(_) => Contents::owned(borrow_bytes(src)?),
        };
        let len = source.len();
        let check = |own: usize| {
            (own == len).then_some(()).ok_or_else(|| {
                error::runtime(format!(
                    "size does not match: cannot copy {len} bytes into {own}"
                ))
            })
        };
        check(block.len())?;
        block.write(py, |target| {
            check(target.len())?;
            let mut source = source.data(py)?;
            if source.overlaps(&block.contents().buffer) {
                source = Contents::copy_of(py, source.as_slice())?.buffer;
            }
            bulk(py, len, || parallel::copy(source.as_slice(), target))?.map_err(error::runtime)
        })?;
        Ok(slf)
    }

    /// A copy in new, private memory.
    #[pyo3(name = "clone")]
    fn duplicate<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        let (py, contents) = (slf.py(), slf.get().block.contents());
        if contents.place() == Place::Meta {
            return Self::sibling(slf, contents);
        }
        Self::sibling(slf, Contents::copy_of(py, contents.data(py)?.as_slice())?)
    }

    /// An empty storage of the same class, dtype and device.
    #[pyo3(name = "new")]
    fn empty<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::sibling(slf, Contents::zeroed(slf.py(), 0, slf.get().block.place())?)
    }

    /// Reverses the bytes of each element of `dtype` in place, and of each part of a complex one.
    fn byteswap(&self, dtype: &Object<'_>) -> PyResult<()> {
        let width = dtype::from_python(dtype)
            .map_err(|cause| error::runtime(cause.value(dtype.py())))?
            .swap_width();
        self._byteswap(dtype.py(), width)
    }

    fn _byteswap(&self, py: Python<'_>, width: usize) -> PyResult<()> {
        if ![1, 2, 4, 8].contains(&width) {
            return Err(error::runtime(format!(
                "elements of {width} bytes cannot be swapped"
            )));
        }
        self.block.write(py, |bytes| {
            if !bytes.len().is_multiple_of(width) {
                return Err(error::runtime(format!(
                    "the size, {} bytes, is not a multiple of {width}",
                    bytes.len()
                )));
            }
            bulk(py, bytes.len(), || parallel::byteswap(bytes, width))?.map_err(error::runtime)
        })
    }

    /// The name of the storage's class or, given a class or its name, the storage as that class.
    #[pyo3(name = "type", signature = (dtype=None, non_blocking=false))]
    fn as_type<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<Object<'py>>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let _ = non_blocking;
        call_python(slf.py(), "legacy", "storage_type", (slf, dtype))
    }

    #[pyo3(signature = (*, device, non_blocking=false))]
    fn to<'py>(
        slf: &Bound<'py, Self>,
        device: &Object<'py>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let _ = non_blocking;
        Self::moved_to(slf, Place::from_python(Some(device))?)
    }

    fn cpu<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::moved_to(slf, Place::Cpu)
    }

    #[pyo3(signature = (device=None, non_blocking=false))]
    fn cuda<'py>(
        slf: &Bound<'py, Self>,
        device: Option<Object<'py>>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let _ = (device, non_blocking);
        Self::moved_to(slf, Place::named("cuda")?)
    }

    #[pyo3(signature = (device=None, non_blocking=false))]
    fn hpu<'py>(
        slf: &Bound<'py, Self>,
        device: Option<Object<'py>>,
        non_blocking: bool,
    ) -> PyResult<Object<'py>> {
        let _ = (device, non_blocking);
        Self::moved_to(slf, Place::named("hpu")?)
    }

    fn mps<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::moved_to(slf, Place::named("mps")?)
    }

    #[pyo3(signature = (device=None))]
    fn is_pinned(&self, device: Option<Object<'_>>) -> bool {
        let _ = device;
        false
    }

    #[pyo3(signature = (device=None))]
    fn pin_memory(&self, device: Option<Object<'_>>) -> PyResult<()> {
        let _ = device;
        Err(match self.block.place() {
            Place::Meta => PyTypeError::new_err("only CPU memory can be pinned"),
            Place::Cpu => error::runtime(
                "pinning memory needs CUDA, which tensorkeep storages do not support",
            ),
        })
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
            this.location().kind
        );
        if this.block.place() == Place::Meta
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

    fn __sizeof__(slf: &Bound<'_, Self>) -> PyResult<usize> {
        Ok(slf
            .get_type()
            .getattr("__basicsize__")?
            .extract::<usize>()?
            + slf.get().nbytes())
    }

    fn __copy__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::duplicate(slf)
    }

    fn __deepcopy__<'py>(
        slf: &Bound<'py, Self>,
        memo: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        call_python(slf.py(), "pickling", "deep_copy", (slf, memo))
    }

    #[pyo3(signature = (protocol, /))]
    fn __reduce_ex__<'py>(slf: &Bound<'py, Self>, protocol: i64) -> PyResult<Object<'py>> {
        call_python(slf.py(), "pickling", "reduce", (slf, protocol))
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::__reduce_ex__(slf, 2)
    }

    fn _weak_ref<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        call_python(slf.py(), "weak", "acquire", (slf,))
    }

    #[staticmethod]
    fn _new_with_weak_ptr<'py>(handle: &Object<'py>) -> PyResult<Object<'py>> {
        call_python(handle.py(), "weak", "resolve", (handle,))
    }

    #[staticmethod]
    fn _expired(handle: &Object<'_>) -> PyResult<bool> {
        Ok(Self::_new_with_weak_ptr(handle)?.is_none())
    }

    #[staticmethod]
    fn _free_weak_ref(handle: &Object<'_>) -> PyResult<()> {
        call_python(handle.py(), "weak", "release", (handle,)).map(drop)
    }

    fn _set_cdata(&self, address: &Object<'_>) -> PyResult<()> {
        let _ = address;
        Err(error::runtime(
            "_set_cdata is refused: a raw address cannot be checked",
        ))
    }
}

#[pyclass(module = "tensorkeep._native")]
struct Elements {
    block: Arc<Block>,
    dtype: tensorkeep_kernels::DType,
    indices: std::ops::Range<usize>,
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
        self.indices
            .next()
            .map(|index| storage.item(py, index as i64))
            .transpose()
    }
}
