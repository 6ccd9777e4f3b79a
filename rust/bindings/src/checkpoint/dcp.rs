//! Reads the metadata and single items of a distributed checkpoint.

mod save;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorkeep_formats::dcp::{self, MergedMetadata, Place};

use super::error::{detached, to_python};
use super::from_python::collect;
use super::location::Location;
use super::opened::OpenedFile;
use super::view::TensorView;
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
    let region = |(offsets, sizes): (Vec<usize>, Vec<usize>)| {
        offsets
            .into_iter()
            .zip(sizes)
            .map(|(start, len)| start..start.saturating_add(len))
            .collect()
    };
    dcp::check_tiling(name, &shape, chunks.into_iter().map(region).collect()).map_err(to_python)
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

/// A plain pickle of a tree that holds no tensors.
#[pyfunction]
fn pickle_tree<'py>(
    tree: &Bound<'py, PyAny>,
    reducer: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyBytes>> {
    let (contents, root) = collect(tree, reducer)?;
    let pickle =
        tensorkeep_pickle::write(&contents.graph, root).map_err(|error| to_python(error.into()))?;
    Ok(PyBytes::new(tree.py(), &pickle))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<ItemReader>()?;
    module.add_function(wrap_pyfunction!(check_tiling, module)?)?;
    module.add_function(wrap_pyfunction!(read_dcp_metadata, module)?)?;
    module.add_function(wrap_pyfunction!(check_dcp_not_replaced, module)?)?;
    save::register(module)?;
    module.add_function(wrap_pyfunction!(pickle_tree, module)?)
}
