//! A worker's pickled state, kept equal in two processes.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorkeep_buffer::Buffer;
use tensorkeep_transport as transport;

use super::to_python;
use crate::memory::borrow_bytes;

#[pyclass(module = "tensorkeep._native")]
#[derive(Default)]
pub struct Mirror {
    mirror: transport::Mirror,
    version: u64,
}

#[pymethods]
impl Mirror {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// Stores `pieces`, where `None` is unchanged, and returns the delta for the other side.
    fn update<'py>(
        &mut self,
        py: Python<'py>,
        pieces: Vec<Option<Bound<'py, PyAny>>>,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let borrowed = pieces
            .iter()
            .map(|piece| piece.as_ref().map(borrow_bytes).transpose());
        let buffers = borrowed.collect::<PyResult<Vec<_>>>()?;
        let slices: Vec<_> = buffers
            .iter()
            .map(|piece| piece.as_ref().map(Buffer::as_slice))
            .collect();
        Ok(PyBytes::new(
            py,
            &self.mirror.update(&slices).map_err(to_python)?,
        ))
    }

    /// Does nothing if `version` was applied before, so an interrupted caller can try again.
    fn apply(&mut self, version: u64, delta: &[u8]) -> PyResult<()> {
        if version > self.version {
            self.mirror.apply(delta).map_err(to_python)?;
            self.version = version;
        }
        Ok(())
    }

    fn joined<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let pieces = self.mirror.pieces();
        PyBytes::new_with(py, pieces.iter().map(Vec::len).sum(), |mut out| {
            Ok(pieces
                .iter()
                .try_for_each(|piece| std::io::Write::write_all(&mut out, piece))?)
        })
    }
}
