//! The methods that typed and untyped storages share.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensorkeep_kernels::parallel;

use super::contents::{Origin, StorageBytes, bulk};
use super::exchange::borrow_contents;
use super::on_device::transfer;
use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, error, scalar};
use crate::device::StorageDevice;
use crate::dtype;
use crate::python_names as python;

type Object<'py> = Bound<'py, PyAny>;

impl Storage {
    /// A storage of `slf`'s class and dtype over `contents`.
    pub(super) fn sibling<'py>(
        slf: &Bound<'py, Self>,
        contents: StorageBytes,
    ) -> PyResult<Object<'py>> {
        let untyped = UntypedStorage::create(slf.py(), contents)?;
        if slf.is_exact_instance_of::<UntypedStorage>() {
            Ok(untyped.into_any())
        } else if slf.is_exact_instance_of::<TypedStorage>() {
            Ok(TypedStorage::wrap(&untyped, slf.get().dtype)?.into_any())
        } else {
            python::pickling::LIKE.call(slf.py(), (slf, untyped))
        }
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
        if self.is_cuda() {
            // A loan to another process holds the memory in place until its return is noticed.
            python::cuda_sharing::COLLECT.call(py, ())?;
        }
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
            let resized = StorageBytes::zeroed(py, len, present.place())?;
            if let StorageDevice::Cuda(_) = present.place() {
                let kept =
                    |contents: &StorageBytes| contents.clone().slice(py, 0..len.min(present.len()));
                return transfer(py, &kept(present)?, &kept(&resized)?, false).map(|()| resized);
            }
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

    /// A number that is the same for all storages over one untyped storage.
    #[getter]
    fn _cdata(&self) -> u64 {
        self.block.id
    }

    /// The size of the memory, in bytes.
    fn nbytes(&self) -> usize {
        self.block.len()
    }

    /// The size of one element, in bytes.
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
        let contents = self.block.contents();
        match &contents.origin {
            Origin::Cuda(on_device) => on_device.memory.address() as usize,
            _ if contents.buffer.is_empty() => 0,
            _ => contents.buffer.as_ptr().expose_provenance(),
        }
    }

    /// Whether `resize_` can work. Mapped, shared and borrowed memory has a fixed size.
    fn resizable(&self) -> bool {
        match self.block.contents().origin {
            Origin::Mapped | Origin::Shared { .. } => false,
            Origin::Meta { .. } => true,
            _ => !self.block.is_borrowed(),
        }
    }

    /// Copies the bytes of `src`, a storage or any contiguous array of the same size in bytes.
    #[pyo3(signature = (src, non_blocking=None))]
    pub(super) fn copy_<'py>(
        slf: Bound<'py, Self>,
        src: &Object<'py>,
        non_blocking: Option<bool>,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, block) = (slf.py(), &slf.get().block);
        let source = match src.cast::<Self>() {
            Ok(storage) => storage.get().block.contents(),
            Err(_) => borrow_contents(src)?,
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
        if let (StorageDevice::Cuda(_), _) | (StorageDevice::Cpu, StorageDevice::Cuda(_)) =
            (block.place(), source.place())
        {
            let (_turn, target) = (block.turn(py, false)?, block.contents());
            check(target.len())?;
            transfer(py, &source, &target, non_blocking == Some(true))?;
            return Ok(slf.clone());
        }
        block.write(py, |target| {
            check(target.len())?;
            let mut source = source.data(py)?;
            if source.overlaps(&block.contents().buffer) {
                source = StorageBytes::copy_of(py, source.as_slice())?.buffer;
            }
            bulk(py, len, || parallel::copy(source.as_slice(), target))?.map_err(error::runtime)
        })?;
        Ok(slf)
    }

    /// A copy in new, private memory.
    #[pyo3(name = "clone")]
    fn duplicate<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::sibling(slf, slf.get().block.contents().duplicate(slf.py())?)
    }

    /// An empty storage of the same class, dtype and device.
    #[pyo3(name = "new")]
    fn empty<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::sibling(
            slf,
            StorageBytes::zeroed(slf.py(), 0, slf.get().block.place())?,
        )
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
        python::legacy::STORAGE_TYPE.call(slf.py(), (slf, dtype))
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
        python::pickling::DEEP_COPY.call(slf.py(), (slf, memo))
    }

    #[pyo3(signature = (protocol, /))]
    fn __reduce_ex__<'py>(slf: &Bound<'py, Self>, protocol: i64) -> PyResult<Object<'py>> {
        python::pickling::REDUCE.call(slf.py(), (slf, protocol))
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        Self::__reduce_ex__(slf, 2)
    }
}
