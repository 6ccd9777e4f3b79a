//! Frees drafts from the live state, by copying their tensors into memory that is used again.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tensorkeep_buffer::{ALIGNMENT, Arena, Buffer};
use tensorkeep_cuda::DeviceBuffer;
use tensorkeep_cuda::pinned::Registration;
use tensorkeep_formats::output::{self, Piece};
use tensorkeep_formats::{Layout, Result, Storage, Tensor};
use tensorkeep_kernels::DType;

use super::copy::{TensorCopy, make_all};
use super::late::{LateCopies, LateCopy};
use crate::checkpoint::draft::Draft;
use crate::checkpoint::error::{detached, to_python, unsavable};
use crate::checkpoint::on_cuda;
use crate::checkpoint::view::TensorView;
use crate::cuda::FreedDetached;
use crate::dtype;
use crate::memory::{Hold, torch_storage_of};

/// The address of a torch storage, the storage, and an object that keeps the bytes at that address
/// as they are. Such bytes are copied later.
pub type Kept = (usize, Py<PyAny>, Py<PyAny>);

#[pyclass(module = "tensorkeep._native")]
#[derive(Default)]
pub struct SnapshotArena(pub(in crate::checkpoint) Arena);

#[pymethods]
impl SnapshotArena {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Copies the draft's tensors here, and points the draft at the copies. If any are left for
    /// later, the draft must not be written before those are finished.
    #[pyo3(signature = (draft, kept=Vec::new()))]
    fn snapshot(
        &mut self,
        py: Python<'_>,
        draft: &mut Draft,
        kept: Vec<Kept>,
    ) -> PyResult<Option<LateCopies>> {
        self.take_draft(py, &mut *draft.0, kept)
    }

    /// As `snapshot`, and gives new views, which are cast to `cast`.
    fn snapshot_views(
        &mut self,
        py: Python<'_>,
        views: Vec<PyRef<'_, TensorView>>,
        cast: Option<&Bound<'_, PyAny>>,
        kept: Vec<Kept>,
    ) -> PyResult<(Vec<TensorView>, Option<LateCopies>)> {
        let cast = cast.map(dtype::from_python).transpose()?;
        let mut entries: Vec<_> = views.iter().map(|view| view.0.clone()).collect();
        let tensors = entries.iter_mut().map(|entry| {
            let dtype = entry.dtype_after(cast);
            entry.tensor.check_readable(dtype).map_err(unsavable)?;
            Ok((&mut entry.tensor, dtype))
        });
        let late = self.take(py, tensors.collect::<PyResult<_>>()?, kept)?;
        Ok((entries.into_iter().map(TensorView).collect(), late))
    }
}

impl SnapshotArena {
    pub(in crate::checkpoint) fn take_draft(
        &mut self,
        py: Python<'_>,
        draft: &mut dyn output::Draft,
        kept: Vec<Kept>,
    ) -> PyResult<Option<LateCopies>> {
        let refusal = || PyValueError::new_err("this kind of file cannot be written later");
        let pieces = draft.pieces_mut().ok_or_else(refusal)?;
        let tensors = pieces.into_iter().filter_map(|piece| match piece {
            Piece::Tensor(tensor, dtype) => Some((&mut **tensor, *dtype)),
            Piece::Bytes(_) => None,
        });
        self.take(py, tensors.collect(), kept)
    }

    fn take(
        &mut self,
        py: Python<'_>,
        tensors: Vec<(&mut Tensor, DType)>,
        kept: Vec<Kept>,
    ) -> PyResult<Option<LateCopies>> {
        let slot = |tensor: &Tensor, dtype| tensor.size_as(dtype).next_multiple_of(ALIGNMENT);
        let total = (tensors.iter()).fold(0_usize, |total, (tensor, dtype)| {
            total.saturating_add(slot(tensor, *dtype))
        });
        let memory = (self.0.lend(total)).map_err(|error| to_python(error.into()))?;
        let keepers: HashMap<_, _> = (kept.into_iter())
            .map(|(address, storage, keeper)| (address, (storage, Arc::new(keeper))))
            .collect();

        let (mut now, mut later, mut replacements) = (Vec::new(), Vec::new(), Vec::new());
        let (mut start, mut is_pinned) = (0, None);
        for (tensor, dtype) in &tensors {
            let on_device = on_cuda::memory_of(py, tensor);
            let address = match torch_storage_of(tensor) {
                Some((storage, address)) => Some(address)
                    .filter(|at| keepers.get(at).is_some_and(|(kept, _)| kept.is(storage))),
                None => on_device.as_ref().map(|whole| whole.address() as usize),
            };
            let direct = on_device.and_then(|whole| verbatim_part(&whole, tensor, *dtype));
            let copy = TensorCopy {
                source: (**tensor).clone(),
                dtype: *dtype,
                direct: direct.filter(|it| *is_pinned.get_or_insert_with(|| self.pin(py, it))),
                target: (memory.slice(start..start + tensor.size_as(*dtype))).unwrap_or_default(),
            };
            replacements.push(result_of(&copy).map_err(to_python)?);
            match address.and_then(|address| keepers.get_key_value(&address)) {
                Some((&at, (_, keeper))) => later.push(LateCopy::new(copy, at, keeper.clone())),
                None => now.push(copy),
            }
            start += slot(tensor, *dtype);
        }

        let _hold = Hold::tensors(py, now.iter_mut().map(|copy| &mut copy.source))?;
        detached(py, || make_all(&mut now))?;
        for ((tensor, _), replacement) in tensors.into_iter().zip(replacements) {
            *tensor = replacement;
        }
        Ok((!later.is_empty()).then(|| LateCopies::new(later)))
    }

    /// False if the driver refuses, and then the bytes go through the staging ring.
    fn pin(&mut self, py: Python<'_>, source: &DeviceBuffer) -> bool {
        let register = |memory: &Buffer| Registration::new(source.device(), memory).ok();
        py.detach(|| (self.0).pin_with(|memory| register(memory).map(FreedDetached::new)))
    }
}

/// The device's bytes that are the tensor's values, if there is such a run.
fn verbatim_part(whole: &DeviceBuffer, tensor: &Tensor, dtype: DType) -> Option<DeviceBuffer> {
    let (extent, width) = (tensor.layout().extent(), dtype.size());
    let part = whole.slice(extent.start * width..extent.end * width).ok();
    part.filter(|part| tensor.is_verbatim() && tensor.dtype() == dtype && !part.is_empty())
}

/// The tensor that the copy's target will hold.
fn result_of(copy: &TensorCopy) -> Result<Tensor> {
    let layout = Layout::row_major(copy.source.layout().shape().into())?;
    let storage = Storage::Memory(copy.target.clone().into_read_only());
    Tensor::new(copy.dtype, layout, storage)
}
