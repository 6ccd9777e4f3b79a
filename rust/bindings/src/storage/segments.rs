//! The shared segments that this process has mapped.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use pyo3::prelude::*;
use tensorkeep_buffer::shared::{self, Region, Segment, SegmentId};

use super::contents::StorageBytes;
use super::error;
use super::untyped::UntypedStorage;
use crate::python_names as python;

/// The segments mapped here, so that each is mapped once.
struct Registry {
    segments: BTreeMap<SegmentId, Weak<Segment>>,
    prune_at: usize,
    next_sweep: Option<Instant>,
}

/// Locked only with the GIL and never while Python code runs, so a fork finds it unlocked.
fn registry(_: Python<'_>) -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
        segments: BTreeMap::new(),
        prune_at: 0,
        next_sweep: None,
    });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remember(py: Python<'_>, segment: &Arc<Segment>) {
    let mut registry = registry(py);
    if registry.segments.len() >= registry.prune_at {
        registry
            .segments
            .retain(|_, segment| segment.strong_count() > 0);
        registry.prune_at = 2 * registry.segments.len() + 64;
    }
    registry
        .segments
        .insert(segment.id(), Arc::downgrade(segment));
}

fn mapped(py: Python<'_>, id: SegmentId) -> Option<Arc<Segment>> {
    registry(py).segments.get(&id)?.upgrade()
}

fn deduplicated(py: Python<'_>, segment: Segment) -> Arc<Segment> {
    let known =
        mapped(py, segment.id()).filter(|known| known.name().is_some() || segment.name().is_none());
    let segment = known.unwrap_or_else(|| Arc::new(segment));
    remember(py, &segment);
    segment
}

/// Readies the process for a shared storage: `multiprocessing` learns how to send it.
pub fn adopt(py: Python<'_>, region: &Region) -> PyResult<()> {
    remember(py, region.segment());
    py.import(python::sharing::MODULE).map(drop)
}

/// Removes what dead processes left behind, spending at most a twentieth of the time on it.
pub fn sweep(py: Python<'_>) {
    let start = Instant::now();
    if registry(py).next_sweep.is_none_or(|due| start >= due) {
        shared::remove_abandoned();
        registry(py).next_sweep = Some(start + 20 * start.elapsed());
    }
}

/// Keeps a segment mapped while its handle travels.
#[pyclass(frozen, weakref, name = "_Segment", module = "tensorkeep._native")]
pub struct SharedSegment(pub Arc<Segment>);

#[pymethods]
impl SharedSegment {
    /// The segment with this key, if it is mapped here.
    #[staticmethod]
    fn find(py: Python<'_>, key: SegmentId) -> Option<Self> {
        mapped(py, key).map(Self)
    }

    #[staticmethod]
    pub fn from_fd(py: Python<'_>, fd: RawFd, len: usize) -> PyResult<Self> {
        let failed = |cause| error::system(py, format_args!("map descriptor {fd}"), cause);
        // SAFETY: duplicating a number that is not an open descriptor only fails.
        let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
        if copy < 0 {
            return Err(failed(io::Error::last_os_error()));
        }
        // SAFETY: the duplicate is open and ours alone.
        let segment =
            Segment::from_fd(unsafe { OwnedFd::from_raw_fd(copy) }, len).map_err(failed)?;
        Ok(Self(deduplicated(py, segment)))
    }

    #[staticmethod]
    pub fn attach(py: Python<'_>, name: &str) -> PyResult<Self> {
        let segment = Segment::attach(name)
            .map_err(|cause| error::system(py, format_args!("attach to '{name}'"), cause))?;
        Ok(Self(deduplicated(py, segment)))
    }

    #[getter]
    fn key(&self) -> SegmentId {
        self.0.id()
    }

    #[getter]
    fn name(&self) -> Option<&str> {
        self.0.name()
    }

    fn fileno(&self) -> RawFd {
        self.0.fd().as_raw_fd()
    }

    pub fn begin_transit(&self, py: Python<'_>) -> PyResult<()> {
        Ok(self.0.begin_transit(
            &python::sharing::POSSIBLE_RECEIVERS
                .call(py, ())?
                .extract::<Vec<u32>>()?,
        )?)
    }

    pub fn end_transit(&self) -> PyResult<()> {
        Ok(self.0.end_transit()?)
    }

    pub fn storage<'py>(
        &self,
        py: Python<'py>,
        offset: usize,
        len: usize,
    ) -> PyResult<Bound<'py, UntypedStorage>> {
        let region = Region::received(Arc::clone(&self.0), offset..offset.saturating_add(len));
        let region = region.ok_or_else(|| {
            error::runtime(format!("the segment has no {len} bytes at offset {offset}"))
        })?;
        adopt(py, &region)?;
        UntypedStorage::create(py, StorageBytes::shared(region))
    }
}
