//! The native half of `tensorkeep.distributed`: files of items, and single items of them.

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use tensorkeep_formats::dcp::{self, Place};
use tensorkeep_formats::output::{Piece, Sequence};
use tensorkeep_formats::torch;

use super::draft::{Draft, collect_contents};
use super::error::{detached, to_python, unsavable};
use super::from_python::collect;
use super::opened::OpenedFile;
use super::view::TensorView;
use crate::dtype;
use crate::transform::Access;

/// A file, an offset, a length and the descriptors of the transforms.
type Location = (String, u64, u64, Vec<String>);

fn place((file, offset, length, transforms): Location) -> Place {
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
    fn new(folder: &super::location::Location, access: &Access) -> Self {
        Self(dcp::ItemReader::new(&folder.0, &access.0))
    }

    fn tensor(
        &mut self,
        py: Python<'_>,
        name: &str,
        location: Location,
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
        location: Location,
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

/// One file of items, and the offset and length of each. With `true`, an item is bytes that are a
/// torch zip already; otherwise it is a value to save as one.
#[pyfunction]
fn draft_items(
    items: Vec<(Bound<'_, PyAny>, bool)>,
    reducer: &Bound<'_, PyAny>,
    cast: Option<&Bound<'_, PyAny>>,
) -> PyResult<(Draft, Vec<(u64, u64)>)> {
    let cast = cast.map(dtype::from_python).transpose()?;
    let (mut file, mut ranges) = (Sequence::default(), Vec::new());
    for (value, is_saved) in items {
        let item = if is_saved {
            Piece::Bytes(value.cast::<PyBytes>()?.as_bytes().into()).into()
        } else {
            let (contents, root) = collect_contents(&value, reducer)?;
            torch::draft_with_block_crcs(contents, root, cast).map_err(unsavable)?
        };
        let size = item.size();
        ranges.push((file.append(item), size));
    }
    Ok((Draft(Box::new(file)), ranges))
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
    module.add_function(wrap_pyfunction!(draft_items, module)?)?;
    module.add_function(wrap_pyfunction!(pickle_tree, module)?)
}
