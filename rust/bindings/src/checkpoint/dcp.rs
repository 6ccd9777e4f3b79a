//! Reads the metadata and single items of a distributed checkpoint.

mod records;
mod save;

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use tensorkeep_formats::dcp::{self, MergedMetadata, Place};
use tensorkeep_formats::tensor::Dimensions;

pub(super) use self::records::Records;
use super::error::{detached, to_python};
use super::location::Location;
use super::opened::OpenedFile;
use super::view::TensorView;
use crate::once::intern;
use crate::transform::Access;

/// A file, an offset, a length and the descriptors of the transforms.
type ItemPlace = (String, u64, u64, Vec<String>);

fn place((file, offset, length, transforms): ItemPlace) -> Place {
    Place {
        file,
        offset,
        length,
        transforms,
    }
}

#[pyclass(module = "tensorkeep._native")]
pub struct ItemReader(dcp::ItemReader);

#[pymethods]
impl ItemReader {
    #[new]
    fn new(folder: &Location, access: &Access) -> Self {
        Self(dcp::ItemReader::new(&folder.0, &access.0))
    }

    fn expect(&mut self, py: Python<'_>, places: Vec<ItemPlace>) -> PyResult<()> {
        let places: Vec<_> = places.into_iter().map(place).collect();
        detached(py, || self.0.expect(&places))
    }

    fn tensor(
        &mut self,
        py: Python<'_>,
        name: &str,
        location: ItemPlace,
        size: u64,
    ) -> PyResult<TensorView> {
        Ok(TensorView(
            detached(py, || self.0.tensor(name, place(location), size))?.into(),
        ))
    }

    fn object(
        &mut self,
        py: Python<'_>,
        name: &str,
        location: ItemPlace,
        size: u64,
    ) -> PyResult<OpenedFile> {
        OpenedFile::open(py, || self.0.object(name, place(location), size))
    }
}

/// Each chunk is its offsets and its sizes.
#[pyfunction]
fn check_tiling(
    name: &str,
    shape: Vec<usize>,
    chunks: Vec<(Vec<usize>, Vec<usize>)>,
) -> PyResult<()> {
    let regions = chunks.iter().map(|(offsets, sizes)| region(offsets, sizes));
    dcp::check_tiling(name, &shape, regions.collect()).map_err(to_python)
}

/// As `check_tiling`, for torch's `ChunkStorageMetadata`.
#[pyfunction]
fn check_chunks(name: &str, shape: Vec<usize>, chunks: &Bound<'_, PyAny>) -> PyResult<()> {
    let (py, mut regions) = (chunks.py(), Vec::new());
    for chunk in chunks.try_iter()? {
        let chunk = chunk?;
        let offsets = counts(&chunk.getattr(intern!(py, "offsets"))?)?;
        regions.push(region(
            &offsets,
            &counts(&chunk.getattr(intern!(py, "sizes"))?)?,
        ));
    }
    dcp::check_tiling(name, &shape, regions).map_err(to_python)
}

fn counts(sequence: &Bound<'_, PyAny>) -> PyResult<Dimensions> {
    match sequence.cast::<PyTuple>() {
        Ok(tuple) => tuple.iter_borrowed().map(|count| count.extract()).collect(),
        Err(_) => sequence.extract::<Vec<usize>>().map(Into::into),
    }
}

fn region(offsets: &[usize], sizes: &[usize]) -> Vec<Range<usize>> {
    let side = |(&start, &len): (&usize, &usize)| start..start.saturating_add(len);
    offsets.iter().zip(sizes).map(side).collect()
}

/// The pickled metadata as `rank` should see it, the file that it is from, and its fingerprint.
#[pyfunction]
fn read_dcp_metadata<'py>(
    py: Python<'py>,
    folder: &Location,
    rank: usize,
) -> PyResult<(Bound<'py, PyBytes>, String, u32)> {
    let found = detached(py, || MergedMetadata::read(&folder.0, rank))?;
    Ok((
        PyBytes::new(py, &found.pickled),
        found.file,
        found.fingerprint,
    ))
}

/// Raises `ConflictError` if the folder's metadata no longer has this fingerprint.
#[pyfunction]
fn check_dcp_not_replaced(py: Python<'_>, folder: &Location, fingerprint: u32) -> PyResult<()> {
    detached(py, || dcp::check_not_replaced(&folder.0, fingerprint))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ItemReader>()?;
    module.add_function(wrap_pyfunction!(check_tiling, module)?)?;
    module.add_function(wrap_pyfunction!(check_chunks, module)?)?;
    module.add_function(wrap_pyfunction!(read_dcp_metadata, module)?)?;
    module.add_function(wrap_pyfunction!(check_dcp_not_replaced, module)?)?;
    save::register(module)
}
