//! Stacks torch tensors by copying their bytes, which for small ones is far quicker than torch.

use pyo3::prelude::*;
use tensorkeep_kernels::{copy_all, pool};

use crate::once::intern;
use crate::python_names::torch::TENSOR;

/// Dense CPU tensors of one dtype and shape, whose bytes are all that there is to their values.
pub struct Samples<'a, 'py> {
    tensors: &'a [Bound<'py, PyAny>],
    each: usize,
}

impl<'a, 'py> Samples<'a, 'py> {
    /// `None` unless all are such tensors, of no subclass, and not empty.
    pub fn of(tensors: &'a [Bound<'py, PyAny>]) -> Option<Self> {
        let first = tensors.first()?;
        let py = first.py();
        let kind = TENSOR.get(py).ok()?;
        let (dtype, shape) = (intern!(py, "dtype"), intern!(py, "shape"));
        let (first_dtype, first_shape) = (first.getattr(dtype).ok()?, first.getattr(shape).ok()?);
        let is_alike = |tensor: &Bound<'py, PyAny>| -> PyResult<bool> {
            let says = |method| tensor.call_method0(method)?.is_truthy();
            Ok(tensor.is_exact_instance(kind)
                && tensor.getattr(dtype)?.is(&first_dtype)
                && tensor.getattr(shape)?.eq(&first_shape)?
                && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
                && !tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
                && says(intern!(py, "is_contiguous"))?
                && !says(intern!(py, "is_conj"))?
                && !says(intern!(py, "is_neg"))?)
        };
        // Sparse and nested tensors refuse some of these questions.
        if !tensors.iter().all(|t| is_alike(t).unwrap_or(false)) {
            return None;
        }
        let each: usize = first.getattr(intern!(py, "nbytes")).ok()?.extract().ok()?;
        (each.checked_mul(tensors.len())? > 0).then_some(Self { tensors, each })
    }

    pub fn nbytes(&self) -> usize {
        self.each * self.tensors.len()
    }

    /// Fills `out`, which holds [`Self::nbytes`]. `None` if a tensor has no memory.
    pub fn copy_to(&self, out: &mut [u8]) -> Option<()> {
        let bytes_of = |tensor: &Bound<'py, PyAny>| {
            let address = tensor.call_method0(intern!(tensor.py(), "data_ptr")).ok()?;
            let address = address.extract::<usize>().ok().filter(|&at| at != 0)?;
            // SAFETY: a contiguous tensor has its `nbytes` at this address. It is alive, and the
            // GIL is held until the copy is done, so no other thread begins to move its memory.
            Some(unsafe { std::slice::from_raw_parts(address as *const u8, self.each) })
        };
        let sources = self.tensors.iter().map(bytes_of);
        let pairs = sources
            .zip(out.chunks_mut(self.each))
            .map(|(from, to)| Some((from?, to)))
            .collect::<Option<_>>()?;
        // The other cores belong to the other workers.
        let threads = pool::num_threads();
        pool::set_num_threads(1);
        let copied = copy_all(pairs);
        pool::set_num_threads(threads);
        copied.ok()
    }
}
