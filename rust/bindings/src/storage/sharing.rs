//! Moving storages to shared memory, and the handles by which other processes reach them.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorkeep_buffer::shared::{Access, Draft, Region, Segment};
use tensorkeep_kernels::{DType, Interrupted, pool};

use super::contents::{Origin, StorageBytes, bulk};
use super::segments::{SharedSegment, adopt, sweep};
use super::strategy::default_access;
use super::typed::TypedStorage;
use super::untyped::UntypedStorage;
use super::{Storage, error, scalar};
use crate::device::StorageDevice;

type Object<'py> = Bound<'py, PyAny>;

/// Stands where torch's handles name its manager process.
const MANAGER: &[u8] = b"tensorkeep";

struct Failure(io::Error);

impl From<Interrupted> for Failure {
    fn from(_: Interrupted) -> Self {
        Self(io::ErrorKind::Interrupted.into())
    }
}

/// Shared memory of `len` bytes, holding a copy of `source` if there is one.
fn allocate(
    py: Python<'_>,
    len: usize,
    source: Option<&[u8]>,
    access: Access,
    may_pool: bool,
) -> PyResult<StorageBytes> {
    sweep(py);
    let failed = |cause| {
        error::system(
            py,
            format_args!("reserve {len} bytes of shared memory"),
            cause,
        )
    };
    let contents = if may_pool && len <= Region::LARGEST_POOLED {
        let contents = StorageBytes::shared(Region::new(len, access).map_err(failed)?);
        // SAFETY: nothing else refers to the new slot yet.
        if let Some((target, source)) = unsafe { contents.buffer.as_mut_slice() }.zip(source) {
            target.copy_from_slice(source);
        }
        contents
    } else {
        let segment = bulk(py, len, || {
            let mut draft = Draft::new(len, access)?;
            pool::try_for_each(draft.parts(), |part| {
                let range = part.range();
                let target = part.reserve().map_err(Failure)?;
                if let Some(source) = source {
                    target.copy_from_slice(&source[range]);
                }
                Ok(())
            })
            .map_err(|Failure(cause)| cause)?;
            draft.finish()
        })?;
        StorageBytes::shared(Region::whole(segment.map_err(failed)?))
    };
    contents
        .region()
        .map_or(Ok(()), |region| adopt(py, region))?;
    Ok(contents)
}

fn create<'py>(
    size: &Object<'py>,
    dtype: DType,
    access: Access,
    may_pool: bool,
) -> PyResult<Bound<'py, UntypedStorage>> {
    UntypedStorage::create(
        size.py(),
        allocate(
            size.py(),
            scalar::byte_len(size, dtype)?,
            None,
            access,
            may_pool,
        )?,
    )
}

/// Where a shared storage's bytes start in its segment.
fn offset(contents: &StorageBytes, region: &Region) -> usize {
    contents.buffer.as_ptr().addr() - region.segment().buffer().as_ptr().addr()
}

impl Storage {
    /// Moves the storage to shared memory unless `suits` accepts where it is. Returns the region
    /// and the offset in its segment, which are final if `publish` is set.
    fn share(
        &self,
        py: Python<'_>,
        access: Access,
        may_pool: bool,
        publish: bool,
        suits: impl Fn(&Region, usize) -> bool,
    ) -> PyResult<(Arc<Region>, usize)> {
        let turn = self.block.turn(py, true)?;
        loop {
            let contents = self.block.contents();
            if let Some(region) = contents
                .region()
                .filter(|region| suits(region, offset(&contents, region)))
            {
                if publish {
                    region.publish();
                }
                return Ok((Arc::clone(region), offset(&contents, region)));
            }
            if contents.place() != StorageDevice::Cpu {
                return Err(error::runtime("only a CPU storage can be shared"));
            }
            turn.relocate(py, "move the storage to shared memory", |present| {
                allocate(
                    py,
                    present.len(),
                    Some(present.buffer.as_slice()),
                    access,
                    may_pool,
                )
            })?;
        }
    }

    fn segment(&self) -> Option<Arc<Segment>> {
        self.block
            .contents()
            .region()
            .map(|region| Arc::clone(region.segment()))
    }
}

#[pymethods]
impl Storage {
    /// Whether other processes can be given this memory without a copy.
    fn is_shared(&self) -> bool {
        matches!(
            self.block.contents().origin,
            Origin::Shared { .. } | Origin::Cuda(_)
        )
    }

    /// Moves the storage to shared memory, unless it is there already or on a CUDA device.
    fn share_memory_(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        if !slf.get().is_cuda() {
            slf.get()
                .share(slf.py(), default_access(), true, false, |_, _| true)?;
        }
        Ok(slf)
    }

    /// A descriptor, which stays the storage's own, and the size.
    fn _share_fd_cpu_(&self, py: Python<'_>) -> PyResult<(RawFd, usize)> {
        let alone = |region: &Region, offset| {
            offset == 0 && region.segment().buffer().len() == self.block.len()
        };
        let (region, _) = self.share(py, Access::Descriptor, false, true, alone)?;
        Ok((region.segment().fd().as_raw_fd(), self.size()))
    }

    /// The arguments of `_new_shared_filename_cpu`.
    fn _share_filename_cpu_<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(&'static [u8], Bound<'py, PyBytes>, usize)> {
        let (region, offset) = self.share(py, Access::Name, true, true, |region, _| {
            region.segment().name().is_some()
        })?;
        let handle = format!(
            "/{}:{offset}:{}",
            region.segment().name().unwrap_or_default(),
            self.block.len()
        );
        Ok((MANAGER, PyBytes::new(py, handle.as_bytes()), self.size()))
    }

    /// Keeps a named segment for a receiver that has yet to attach.
    fn _shared_incref(&self, py: Python<'_>) -> PyResult<()> {
        self.segment()
            .map_or(Ok(()), |segment| SharedSegment(segment).begin_transit(py))
    }

    fn _shared_decref(slf: Bound<'_, Self>) -> PyResult<Bound<'_, Self>> {
        slf.get()
            .segment()
            .map_or(Ok(()), |segment| SharedSegment(segment).end_transit())?;
        Ok(slf)
    }
}

#[pymethods]
impl TypedStorage {
    #[pyo3(signature = (size, *, device=None))]
    fn _new_shared<'py>(
        slf: &Bound<'py, Self>,
        size: &Object<'py>,
        device: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, Self>> {
        let dtype = slf.as_super().get().dtype;
        let len = scalar::byte_len(size, dtype)?.into_pyobject(slf.py())?;
        Self::wrap(&UntypedStorage::_new_shared(&len, device)?, dtype)
    }
}

#[pymethods]
impl UntypedStorage {
    #[staticmethod]
    #[pyo3(signature = (size, *, device=None))]
    fn _new_shared<'py>(
        size: &Object<'py>,
        device: Option<&Object<'py>>,
    ) -> PyResult<Bound<'py, Self>> {
        match StorageDevice::from_python(device)? {
            StorageDevice::Cpu => create(size, DType::UInt8, default_access(), true),
            place => Self::create(
                size.py(),
                StorageBytes::zeroed(size.py(), scalar::byte_len(size, DType::UInt8)?, place)?,
            ),
        }
    }

    #[staticmethod]
    fn _new_using_fd_cpu<'py>(size: &Object<'py>) -> PyResult<Bound<'py, Self>> {
        create(size, DType::UInt8, Access::Descriptor, false)
    }

    #[staticmethod]
    fn _new_using_filename_cpu<'py>(size: &Object<'py>) -> PyResult<Bound<'py, Self>> {
        create(size, DType::UInt8, Access::Name, true)
    }

    /// Maps `size` bytes of a descriptor, which stays the caller's to close.
    #[staticmethod]
    fn _new_shared_fd_cpu<'py>(fd: RawFd, size: &Object<'py>) -> PyResult<Bound<'py, Self>> {
        let (py, len) = (size.py(), scalar::byte_len(size, DType::UInt8)?);
        SharedSegment::from_fd(py, fd, len)?.storage(py, 0, len)
    }

    #[staticmethod]
    fn _new_shared_filename_cpu<'py>(
        manager: &[u8],
        handle: &[u8],
        size: &Object<'py>,
    ) -> PyResult<Bound<'py, Self>> {
        let (py, len) = (size.py(), scalar::byte_len(size, DType::UInt8)?);
        let handle = String::from_utf8_lossy(handle);
        let parse = || {
            let mut fields = handle
                .strip_prefix('/')
                .filter(|_| manager == MANAGER)?
                .splitn(3, ':');
            let (name, offset, held) = (
                fields.next()?,
                fields.next()?.parse().ok()?,
                fields.next()?.parse().ok()?,
            );
            (len <= held).then_some((name, offset))
        };
        let (name, offset) = parse().ok_or_else(|| {
            error::runtime(format!(
                "'{handle}' is not a tensorkeep handle to {len} bytes"
            ))
        })?;
        SharedSegment::attach(py, name)?.storage(py, offset, len)
    }

    fn _get_shared_fd(slf: &Bound<'_, Self>) -> PyResult<RawFd> {
        let this = slf.as_super().get();
        if this.segment().is_none() {
            return Err(error::runtime("the storage is not in shared memory"));
        }
        Ok(this._share_fd_cpu_(slf.py())?.0)
    }

    /// The segment and the offset in it, for a storage about to be sent; `None` unless shared.
    fn _publish(slf: &Bound<'_, Self>) -> PyResult<Option<(SharedSegment, usize)>> {
        let contents = slf.as_super().get().block.export(slf.py())?;
        Ok(contents.region().map(|region| {
            region.publish();
            (
                SharedSegment(Arc::clone(region.segment())),
                offset(&contents, region),
            )
        }))
    }
}
