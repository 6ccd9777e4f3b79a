//! CUDA's errors in Python, and the device and stream that the caller is working on.

use pyo3::prelude::*;
use tensorkeep_cuda::{Device, Error, Stream};

use crate::python_names::cuda::{CURRENT_DEVICE, CURRENT_STREAM};
use crate::storage::error;

/// Turns the result of a CUDA call into Python's.
pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|cause| {
            if cause.is_out_of_memory() {
                error::memory(py, cause)
            } else {
                error::runtime(cause)
            }
        })
    }
}

/// The device with this index, or else the caller's current one.
pub fn device(py: Python<'_>, index: Option<usize>) -> PyResult<Device> {
    let index = match index {
        None => CURRENT_DEVICE.call(py, ())?.extract()?,
        index => index,
    };
    // The first call starts the driver, which takes a while.
    py.detach(|| index.map_or_else(Device::current, Device::new))
        .or_raise(py)
}

/// The stream on which the caller queues work for `device`.
pub fn stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    let handle = CURRENT_STREAM.call(py, (device.ordinal(),))?;
    // SAFETY: it is the default stream or one of torch's, which are never destroyed.
    Ok(unsafe { Stream::from_handle(device, handle.extract()?) })
}

/// Drops memory without the GIL. Freeing waits for the device, whose work may in turn wait for
/// another Python thread, as a collective or a host callback does.
pub struct FreedDetached<T: Send>(Option<T>);

impl<T: Send> FreedDetached<T> {
    pub fn new(memory: T) -> Self {
        Self(Some(memory))
    }

    pub fn get_mut(&mut self) -> Option<&mut T> {
        self.0.as_mut()
    }
}

impl<T: Send> Drop for FreedDetached<T> {
    fn drop(&mut self) {
        let memory = self.0.take();
        Python::try_attach(|py| py.detach(|| drop(memory)));
    }
}

/// Runs `work` with the caller's stream and without the GIL.
pub fn on_stream<T: Send>(
    py: Python<'_>,
    device: Device,
    work: impl FnOnce(Stream) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let stream = stream(py, device)?;
    py.detach(|| work(stream)).or_raise(py)
}
