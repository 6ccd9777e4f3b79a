//! CUDA memory as the source of a save and the destination of a load, through pinned staging.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tensorkeep_cuda::staging::{SLOT_SIZE, Uploads};
use tensorkeep_cuda::{self as cuda, DeviceBuffer, Reader};
use tensorkeep_formats::source::{ByteSource, Span};
use tensorkeep_formats::tensor::Record;
use tensorkeep_formats::{Error, Keep, Plan, Planned as Source, Result, Storage, Tensor, bulk};
use tensorkeep_kernels::pool;

use super::bulk::{Destined, Placement, describe, policy, tensors_of};
use super::error::{detached, to_python};
use super::view::TensorView;
use crate::dtype::{self, PyDType};
use crate::memory::{Hold, follow_moves};
use crate::storage::settled_device_memory;

/// An error of either crate, as the formats pass it on.
struct Failure(Error);

impl From<cuda::Error> for Failure {
    fn from(cause: cuda::Error) -> Self {
        Self(io::Error::other(PyRuntimeError::new_err(cause.to_string())).into())
    }
}

pub(super) fn failed(cause: cuda::Error) -> Error {
    Failure::from(cause).0
}

struct DeviceSource(Arc<Reader>);

impl ByteSource for DeviceSource {
    fn size(&self) -> u64 {
        self.0.memory().len() as u64
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.0.read(offset as usize, dst).map_err(failed)
    }

    /// It is asked at the end of each pass, which is when the bytes fetched ahead go stale.
    fn check_unchanged(&self) -> Result<()> {
        self.0.forget();
        Ok(())
    }
}

/// The records over device memory.
struct Records {
    by_extent: BTreeMap<(u64, usize), Weak<Record>>,
    readers_by_id: BTreeMap<u64, Weak<Reader>>,
}

/// Locked only with the GIL and never while Python code runs, so a fork finds it unlocked.
fn records(_: Python<'_>) -> MutexGuard<'static, Records> {
    static RECORDS: Mutex<Records> = Mutex::new(Records {
        by_extent: BTreeMap::new(),
        readers_by_id: BTreeMap::new(),
    });
    RECORDS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn reader_of(py: Python<'_>, record_id: u64) -> Option<Arc<Reader>> {
    records(py).readers_by_id.get(&record_id)?.upgrade()
}

/// The bytes of a CUDA storage, and `None` for any other object.
///
/// Views of the same memory get the same record, which is how a file keeps them shared.
pub fn storage_of(obj: &Bound<'_, PyAny>) -> PyResult<Option<Storage>> {
    let Some(memory) = settled_device_memory(obj)? else {
        return Ok(None);
    };
    let (py, extent) = (obj.py(), (memory.address(), memory.len()));
    let known = records(py).by_extent.get(&extent).and_then(Weak::upgrade);
    if let Some(record) = known {
        if let Some(reader) = reader_of(py, record.id()) {
            py.detach(|| reader.forget());
        }
        return Ok(Some(Storage::Record(record)));
    }
    let name = format!("cuda:{}", memory.device().ordinal());
    let reader = Arc::new(Reader::new(memory, pool::num_threads()));
    let weak_reader = Arc::downgrade(&reader);
    let record = Arc::new(Record::new("", Span::new(DeviceSource(reader), name), None));
    let mut all = records(py);
    if all.readers_by_id.len().is_multiple_of(256) {
        all.by_extent.retain(|_, it| it.strong_count() > 0);
        all.readers_by_id.retain(|_, it| it.strong_count() > 0);
    }
    all.by_extent.insert(extent, Arc::downgrade(&record));
    all.readers_by_id.insert(record.id(), weak_reader);
    Ok(Some(Storage::Record(record)))
}

/// All of the device memory that the tensor is a view of, if it is one.
pub(super) fn memory_of(py: Python<'_>, tensor: &Tensor) -> Option<DeviceBuffer> {
    Some(reader_of(py, tensor.storage().id()?)?.memory().clone())
}

/// The values of a storage to make, their dtype and their size in bytes.
type Planned = (TensorView, Py<PyDType>, usize);

/// The storages that `load_views` would make, and where each view lies in them. Reads no data.
#[pyfunction]
fn plan_views(
    py: Python<'_>,
    views: Vec<Bound<'_, TensorView>>,
    cast: Option<&Bound<'_, PyAny>>,
    whole_storages: bool,
) -> PyResult<(Vec<Planned>, Vec<Option<Placement>>)> {
    let mut entries: Vec<_> = views.iter().map(|view| view.get().0.clone()).collect();
    follow_moves(py, entries.iter_mut().map(|entry| &mut entry.tensor))?;
    let cast = cast.map(dtype::from_python).transpose()?;
    let keep = if whole_storages {
        Keep::WholeStorages
    } else {
        Keep::UsedBytes
    };
    let plan = detached(py, || Plan::new(&entries, cast, keep))?;
    for planned in &plan.storages {
        planned
            .source
            .check_readable(planned.dtype)
            .map_err(to_python)?;
    }
    let storages = plan
        .storages
        .into_iter()
        .map(|Source { source, dtype, .. }| {
            let size = source.size_as(dtype);
            (TensorView(source.into()), dtype::to_python(py, dtype), size)
        });
    Ok((storages.collect(), describe(py, plan.placements)))
}

/// Reads each view's row-major values, as a dtype, into a CUDA storage. Returns when all are there.
#[pyfunction]
fn read_views_onto(
    py: Python<'_>,
    requests: Vec<Destined<'_>>,
    verify: Option<bool>,
) -> PyResult<()> {
    let mut sources = tensors_of(&requests);
    let (_hold, mut jobs) = (Hold::tensors(py, &mut sources)?, Vec::new());
    for (tensor, (_, dtype, storage)) in sources.iter().zip(&requests) {
        let dtype = dtype::from_python(dtype)?;
        let memory = settled_device_memory(storage)?
            .filter(|memory| memory.is_writable() && memory.len() == tensor.size_as(dtype))
            .ok_or_else(|| {
                PyValueError::new_err("a destination is read-only, or has the wrong size")
            })?;
        jobs.push(((tensor, dtype), memory));
    }
    // Destinations that overlap are filled one after another, in the order given.
    let mut sorted: Vec<_> = jobs
        .iter()
        .map(|(_, memory)| memory)
        .filter(|memory| !memory.is_empty())
        .collect();
    sorted.sort_by_key(|memory| memory.address());
    let overlap = sorted.windows(2).any(|pair| pair[0].overlaps(pair[1]));
    let batch_size = if overlap { 1 } else { jobs.len().max(1) };
    detached(py, || {
        jobs.chunks(batch_size).try_for_each(|batch| {
            let wanted: Vec<_> = batch.iter().map(|(request, _)| *request).collect();
            let mut uploads = Uploads::default();
            bulk::read_in_parts(&wanted, SLOT_SIZE, policy(verify), |index, range, read| {
                let target = batch[index].1.slice(range).map_err(failed)?;
                let started = uploads.start(target, |staged| read(staged).map_err(Failure));
                started.map_err(|Failure(error)| error)
            })?;
            uploads.finish().map_err(failed)
        })
    })
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(plan_views, module)?)?;
    module.add_function(wrap_pyfunction!(read_views_onto, module)?)
}
