//! The two ends of the connection between a loader and one worker.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyTuple};
use tensorkeep_transport::{self as transport, Received, SHARED_FROM, StagedPart};

use super::pinning::Pinning;
use super::stacking::Samples;
use super::to_python;
use crate::memory::{Memory, borrow_bytes};

fn duplicate(socket: &Bound<'_, PyAny>) -> PyResult<OwnedFd> {
    let descriptor: i32 = socket.call_method0("fileno")?.extract()?;
    if descriptor < 0 {
        return Err(PyValueError::new_err("the socket is closed"));
    }
    // SAFETY: `socket` keeps the descriptor open during this call, which only duplicates it.
    Ok(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?)
}

/// The parent's end. No call blocks.
#[pyclass(module = "tensorkeep._native")]
pub struct Inbox(Option<transport::Inbox>, Pinning);

impl Inbox {
    fn open(&mut self) -> PyResult<&mut transport::Inbox> {
        self.0
            .as_mut()
            .ok_or_else(|| to_python(io::ErrorKind::UnexpectedEof.into()))
    }
}

#[pymethods]
impl Inbox {
    #[new]
    #[pyo3(signature = (socket, pin=false))]
    fn new(socket: &Bound<'_, PyAny>, pin: bool) -> PyResult<Self> {
        let inbox = transport::Inbox::new(duplicate(socket)?);
        let pinning = if pin { Pinning::Wanted } else { Pinning::Off };
        Ok(Self(Some(inbox), pinning))
    }

    fn fileno(&mut self) -> PyResult<i32> {
        Ok(self.open()?.as_fd().as_raw_fd())
    }

    fn send(&mut self, task: &[u8]) -> PyResult<()> {
        self.1.release();
        self.open()?.send(task).map_err(to_python)
    }

    /// False while tasks are left to send.
    fn flush(&mut self) -> PyResult<bool> {
        self.0
            .as_mut()
            .map_or(Ok(true), |inbox| inbox.flush().map_err(to_python))
    }

    /// The parts of the next reply as writable buffers, or `None` if it has not arrived.
    fn receive<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Vec<Bound<'py, PyAny>>>> {
        if let Some(inbox) = &mut self.0 {
            self.1.start(py, inbox);
        }
        let parts = self.open()?.receive().map_err(to_python)?;
        let wrap = |part| match part {
            Received::Copied(bytes) => Ok(PyByteArray::new(py, &bytes).into_any()),
            Received::Shared(slot) => {
                Ok(Bound::new(py, Memory::new(self.1.watch(slot)))?.into_any())
            }
        };
        parts
            .map(|parts| parts.into_iter().map(wrap).collect())
            .transpose()
    }

    fn close(&mut self) {
        *self = Self(None, Pinning::Off);
    }
}

/// The worker's end.
#[pyclass(frozen, module = "tensorkeep._native")]
pub struct Outbox {
    outbox: transport::Outbox,
    staged: Mutex<Vec<StagedPart>>,
}

impl Outbox {
    fn staged(&self) -> MutexGuard<'_, Vec<StagedPart>> {
        self.staged.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Outbox {
    #[classattr]
    const SHARED_FROM: usize = SHARED_FROM;

    #[new]
    fn new(socket: &Bound<'_, PyAny>) -> PyResult<Self> {
        Ok(Self {
            outbox: transport::Outbox::new(duplicate(socket)?)?,
            staged: Mutex::default(),
        })
    }

    /// Kills this process `grace_ms` after the connection closes or the process `owner` dies.
    fn exit_with_parent(&self, owner: i32, grace_ms: u64) -> PyResult<()> {
        let socket = self.outbox.as_fd().try_clone_to_owned()?;
        Ok(transport::exit_with_parent(
            socket,
            owner,
            Duration::from_millis(grace_ms),
        )?)
    }

    fn receive<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        loop {
            match py.detach(|| self.outbox.receive()) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => py.check_signals()?,
                task => return Ok(PyBytes::new(py, &task.map_err(to_python)?)),
            }
        }
    }

    fn allocate(&self, py: Python<'_>, nbytes: usize) -> PyResult<Memory> {
        py.detach(|| self.outbox.allocate(nbytes))
            .map(Memory::new)
            .map_err(to_python)
    }

    /// The tensors' bytes one after another, ready to be staged. `None` if torch must stack them.
    fn stack<'py>(
        &self,
        py: Python<'py>,
        tensors: Vec<Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some(samples) = Samples::of(&tensors) else {
            return Ok(None);
        };
        let nbytes = samples.nbytes();
        if nbytes < SHARED_FROM {
            let mut bytes = vec![0; nbytes];
            let copied = samples.copy_to(&mut bytes);
            return Ok(copied.map(|()| PyBytes::new(py, &bytes).into_any()));
        }
        let slot = self.outbox.allocate(nbytes).map_err(to_python)?;
        // SAFETY: the slot was free, so no process has a view of it.
        let copied = unsafe { slot.as_mut_slice() }.and_then(|out| samples.copy_to(out));
        copied
            .map(|()| Ok(Bound::new(py, Memory::new(slot))?.into_any()))
            .transpose()
    }

    /// Adds a part to the next reply.
    fn stage(&self, data: &Bound<'_, PyAny>) -> PyResult<()> {
        let part = if let Ok(bytes) = data.cast::<PyBytes>() {
            self.outbox.stage(bytes.as_bytes())
        } else {
            self.outbox.stage(borrow_bytes(data)?.as_slice())
        };
        self.staged().push(part.map_err(to_python)?);
        Ok(())
    }

    /// Forgets the staged parts.
    fn discard(&self) {
        self.staged().clear();
    }

    /// Sends the staged parts, and then `last`, as one reply.
    #[pyo3(signature = (*last))]
    fn send(&self, py: Python<'_>, last: &Bound<'_, PyTuple>) -> PyResult<()> {
        last.iter().try_for_each(|part| self.stage(&part))?;
        let parts = std::mem::take(&mut *self.staged());
        py.detach(|| self.outbox.send(parts)).map_err(to_python)
    }
}
