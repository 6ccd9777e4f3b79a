//! Keeps the memory of torch storages alive while we use it without the GIL.
//!
//! torch frees a storage's memory when any thread shares or resizes it. So for the length of one
//! call we own the memory, and the storage gets a plain pointer to the same address. Reads and
//! writes go on as before, sharing copies the memory and leaves it alone, and resizing is refused.
//!
//! `torch._lazy_clone` would keep the memory too, but every write would then move the storage, and
//! a storage that is resized after a lazy clone fails on its next write. An older torch cannot
//! lend its memory, so there `sharing_gate.py` makes such a clone just before a storage is shared.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use tensorkeep_buffer::Buffer;
use tensorkeep_formats::{Storage, Tensor};

use crate::checkpoint::error::to_python;
use crate::once::intern;
use crate::python_names::holding::{
    ADDRESS_OF, CPU, IS_SHARED, POINTER_TO, SIZE_OF, SWAP_MEMORY, USERS_OF,
};
use crate::python_names::interop::FORBID_RESIZING;
use crate::python_names::sharing_gate::KEEPER_OF;
use crate::python_names::torch::UNTYPED_STORAGE;

/// An address and a size.
type Extent = (usize, usize);

/// Runs no Python code, so it never gives up the GIL.
fn extent_of(storage: &Bound<'_, PyAny>) -> PyResult<Extent> {
    let (address, size) = (ADDRESS_OF.get(storage.py())?, SIZE_OF.get(storage.py())?);
    let address = address.call1((storage,))?.extract()?;
    Ok((address, size.call1((storage,))?.extract()?))
}

/// The owner of a buffer over a torch storage, and where the storage's memory was at the time.
pub(super) struct TorchMemory {
    storage: Py<PyAny>,
    address: usize,
}

impl TorchMemory {
    pub(super) fn buffer(storage: &Bound<'_, PyAny>, (address, size): Extent) -> Buffer {
        let storage = storage.clone().unbind();
        // SAFETY: torch keeps these bytes until the storage dies or is moved. A `Hold` guards
        // against the latter, and a `TorchAnchor` notices it.
        unsafe { Buffer::from_foreign(address as *const u8, size, true, Self { storage, address }) }
    }

    /// The bytes of a plain CPU storage, found without running Python code, since a save asks
    /// once for each tensor. Gives `None` for any other object.
    pub(super) fn of_plain_storage(obj: &Bound<'_, PyAny>) -> PyResult<Option<Buffer>> {
        let py = obj.py();
        // Until a storage has been held, torch may not even be installed.
        let is_plain = CPU.is_imported()
            && obj.get_type().is(UNTYPED_STORAGE.get(py)?)
            && obj.getattr(intern!(py, "device"))?.eq(CPU.get(py)?)?;
        let extent = is_plain.then(|| extent_of(obj)).transpose()?;
        let extent = extent.filter(|(address, _)| *address != 0);
        Ok(extent.map(|extent| Self::buffer(obj, extent)))
    }

    fn of(buffer: &Buffer) -> Option<&Self> {
        buffer.owner().filter(|_| !buffer.is_empty())
    }

    /// The bytes that `part` stood for, in the memory that the storage has now.
    fn find(&self, part: &Buffer, whole: &Buffer) -> PyResult<Buffer> {
        let start = part.as_ptr().addr() - self.address;
        whole.slice(start..start + part.len()).ok_or_else(|| {
            PyRuntimeError::new_err("a torch storage was resized while tensorkeep was using it")
        })
    }
}

/// The torch storage that the tensor is a view of, and the address that it had then.
pub fn torch_storage_of(tensor: &Tensor) -> Option<(&Py<PyAny>, usize)> {
    let Storage::Memory(buffer) = tensor.storage() else {
        return None;
    };
    TorchMemory::of(buffer).map(|memory| (&memory.storage, memory.address))
}

/// Points each tensor in torch's memory at the buffer that `current` gives for its old one.
fn repoint<'a>(
    tensors: impl IntoIterator<Item = &'a mut Tensor>,
    mut current: impl FnMut(&TorchMemory, &Buffer) -> PyResult<Option<Buffer>>,
) -> PyResult<()> {
    for tensor in tensors {
        if let Storage::Memory(old) = tensor.storage()
            && let Some(memory) = TorchMemory::of(old)
            && let Some(new) = current(memory, old)?
        {
            let (layout, flags) = (tensor.layout().clone(), (tensor.conj, tensor.neg));
            *tensor =
                Tensor::new(tensor.dtype(), layout, Storage::Memory(new)).map_err(to_python)?;
            (tensor.conj, tensor.neg) = flags;
        }
    }
    Ok(())
}

/// Brings the tensors' addresses up to date, since those tell which tensors share memory.
pub fn follow_moves<'a>(
    py: Python<'_>,
    tensors: impl IntoIterator<Item = &'a mut Tensor>,
) -> PyResult<()> {
    let mut no_collection = None;
    repoint(tensors, |memory, old| {
        if no_collection.is_none() {
            // An import lets other threads run, so it comes before the pause.
            ADDRESS_OF.get(py)?;
            no_collection = Some(NoCollection::new(py));
        }
        let storage = memory.storage.bind(py);
        let extent = extent_of(storage)?;
        let follow = || memory.find(old, &TorchMemory::buffer(storage, extent));
        (extent.0 != memory.address).then(follow).transpose()
    })
}

/// Pauses the garbage collector, whose finalizers would let other threads run.
///
/// The GIL must stay held throughout, so that no other thread sees the pause or forks during it.
struct NoCollection<'py> {
    was_enabled: bool,
    _attached: Python<'py>,
}

impl<'py> NoCollection<'py> {
    fn new(py: Python<'py>) -> Self {
        Self {
            // SAFETY: this thread has the GIL.
            was_enabled: unsafe { ffi::PyGC_Disable() } != 0,
            _attached: py,
        }
    }
}

impl Drop for NoCollection<'_> {
    fn drop(&mut self) {
        if self.was_enabled {
            // SAFETY: this thread has the GIL.
            unsafe { ffi::PyGC_Enable() };
        }
    }
}

/// One storage's memory, which stays alive as long as this does.
struct Held {
    storage: Py<PyAny>,
    id: usize,
    extent: Extent,
    bytes: Buffer,
    /// The storage that owns the memory meanwhile. Shared memory is mapped again instead, since a
    /// storage with a plain pointer would no longer count as shared.
    keeper: Option<Py<PyAny>>,
    /// Stands in for `keeper` where torch cannot swap memory, and needs only to stay alive.
    _gate_keeper: Option<Py<PyAny>>,
    /// How many tensors and other owners the storage had at the start.
    users: usize,
    is_given_back: AtomicBool,
}

/// By the storage's id, so that calls on several threads take a storage's memory only once.
/// Locked only with the GIL and never while Python code runs, so a fork finds it unlocked.
fn all_held(_: Python<'_>) -> MutexGuard<'static, BTreeMap<usize, Weak<Held>>> {
    static HELD: Mutex<BTreeMap<usize, Weak<Held>>> = Mutex::new(BTreeMap::new());
    HELD.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Held {
    fn of(storage: &Bound<'_, PyAny>) -> PyResult<Arc<Self>> {
        let py = storage.py();
        let (is_shared, swap) = (IS_SHARED.get(py)?, SWAP_MEMORY.get(py)?);
        let (pointer_to, cpu) = (POINTER_TO.get(py)?, CPU.get(py)?);
        let gate_keeper = swap.is_none().then(|| KEEPER_OF.call(py, (storage,)));
        let gate_keeper = gate_keeper.transpose()?.map(Bound::unbind);
        let id = storage.getattr(intern!(py, "_cdata"))?.extract()?;
        let users = USERS_OF.get(py)?.call1((id,))?.extract()?;
        let _no_collection = NoCollection::new(py);
        loop {
            let extent = extent_of(storage)?;
            let known = all_held(py).get(&id).and_then(Weak::upgrade);
            if let Some(held) = known.filter(|held| held.extent == extent) {
                return Ok(held);
            }
            let (mut bytes, mut keeper) = (TorchMemory::buffer(storage, extent), None);
            let mut is_private = !bytes.is_empty();
            if is_private && is_shared.call1((storage,))?.is_truthy()? {
                is_private = false;
                match bytes.map_again() {
                    Ok(again) => bytes = again,
                    Err(error) if error.kind() == ErrorKind::InvalidInput => is_private = true,
                    Err(error) if error.kind() == ErrorKind::Unsupported => {}
                    Err(error) => return Err(error.into()),
                }
            }
            if is_private && !swap.is_none() {
                let other = pointer_to.call1((extent.0, cpu, extent.1))?;
                swap.call1((storage, &other))?;
                // `Tensor.resize_` runs without the GIL, so one that had begun may have just ended.
                if extent_of(&other)? != extent {
                    swap.call1((storage, &other))?;
                    continue;
                }
                keeper = Some(other.unbind());
            }
            let storage = storage.clone().unbind();
            let held = Arc::new(Self {
                storage,
                id,
                extent,
                bytes,
                keeper,
                _gate_keeper: gate_keeper,
                users,
                is_given_back: AtomicBool::new(false),
            });
            all_held(py).insert(id, Arc::downgrade(&held));
            return Ok(held);
        }
    }

    /// Returns the memory to the storage, unless that has moved on.
    ///
    /// Gives whether the storage must now be barred from resizing. `Tensor.numpy()` does that to
    /// protect its array, but the swap undoes it, and the only trace of the call is one more user.
    fn give_back(&self, py: Python<'_>) -> PyResult<bool> {
        let storage = self.storage.bind(py);
        let Some(keeper) = &self.keeper else {
            return Ok(false);
        };
        if self.is_given_back.swap(true, Ordering::Relaxed) || extent_of(storage)? != self.extent {
            return Ok(false);
        }
        let users: usize = USERS_OF.get(py)?.call1((self.id,))?.extract()?;
        SWAP_MEMORY.get(py)?.call1((storage, keeper))?;
        Ok(users > self.users)
    }

    fn forbid_resizing(&self, py: Python<'_>) -> PyResult<()> {
        FORBID_RESIZING.call(py, (&self.storage,)).map(drop)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        Python::attach(|py| {
            let no_collection = NoCollection::new(py);
            let mut all = all_held(py);
            if all
                .get(&self.id)
                .is_some_and(|held| held.strong_count() == 0)
            {
                all.remove(&self.id);
            }
            drop(all);
            let may_be_exported = self.give_back(py);
            drop(no_collection);
            match may_be_exported {
                Ok(false) => {}
                Ok(true) => (self.forbid_resizing(py))
                    .unwrap_or_else(|error| error.write_unraisable(py, None)),
                // The storage may still point at the memory.
                Err(_) => std::mem::forget(self.keeper.take()),
            }
        });
    }
}

/// Keeps torch's memory alive until it is dropped. Other memory needs no help and is passed over.
pub struct Hold<'py> {
    py: Python<'py>,
    held: Vec<Arc<Held>>,
}

impl<'py> Hold<'py> {
    pub fn new(py: Python<'py>) -> Self {
        let held = Vec::new();
        Self { py, held }
    }

    /// Holds the tensors' memory, and points them at where it is now.
    pub fn tensors<'a>(
        py: Python<'py>,
        tensors: impl IntoIterator<Item = &'a mut Tensor>,
    ) -> PyResult<Self> {
        let mut hold = Self::new(py);
        repoint(tensors, |memory, old| {
            let new = hold.part(memory, old)?;
            Ok((new.as_ptr() != old.as_ptr()).then_some(new))
        })?;
        Ok(hold)
    }

    /// Holds memory that is about to be filled, and gives it where it is now.
    pub fn destination(&mut self, buffer: Buffer) -> PyResult<Buffer> {
        match TorchMemory::of(&buffer) {
            Some(memory) => self.part(memory, &buffer).inspect(Buffer::prefault_alias),
            None => Ok(buffer),
        }
    }

    fn part(&mut self, memory: &TorchMemory, part: &Buffer) -> PyResult<Buffer> {
        let held = Held::of(memory.storage.bind(self.py))?;
        let found = memory.find(part, &held.bytes);
        self.held.push(held);
        found
    }
}

/// Ends every hold in a forked child, which lacks the threads that would have ended them.
#[pyfunction]
pub fn end_inherited_holds(py: Python<'_>) -> PyResult<()> {
    let inherited = std::mem::take(&mut *all_held(py));
    for held in inherited.values().filter_map(Weak::upgrade) {
        if held.give_back(py)? {
            held.forbid_resizing(py)?;
        }
    }
    Ok(())
}

/// Calls `work` while the memory of torch's CPU storages is held.
#[pyfunction]
pub fn call_holding<'py>(
    storages: Vec<Bound<'py, PyAny>>,
    work: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let _held = storages
        .iter()
        .map(Held::of)
        .collect::<PyResult<Vec<_>>>()?;
    work.call0()
}
