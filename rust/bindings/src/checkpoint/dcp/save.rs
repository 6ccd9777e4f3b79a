//! Drafts the items of a distributed checkpoint, copies them for later, and saves them.

use std::collections::HashSet;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyList, PyTuple};
use tensorkeep_formats::dcp::{
    self, DenseItems, Described, Encode, ItemCodec, ItemTransform, NewItem, RankSave,
};
use tensorkeep_formats::output::{self, Draft, Order, Piece, Sequence, Sink};
use tensorkeep_formats::{Entry, Result, Tensor};
use tensorkeep_kernels::DType;

use super::ItemPlace;
use crate::checkpoint::bulk::Progress;
use crate::checkpoint::delta::DeltaBase;
use crate::checkpoint::draft::{self, collect_contents};
use crate::checkpoint::error::{detached, unsavable};
use crate::checkpoint::file_object::{WriteFunction, attached};
use crate::checkpoint::from_python::collect;
use crate::checkpoint::location::Location;
use crate::checkpoint::run::SnapshotArena;
use crate::checkpoint::view::TensorView;
use crate::dtype;
use crate::memory::Hold;
use crate::transform::Chain;

/// One item, ready to be written once. Its tensors have not been read yet.
#[pyclass(module = "tensorkeep._native")]
#[derive(Default)]
struct ItemDraft {
    zip: Sequence,
    /// A file that is to be stored as a tensor of bytes, in place of `zip`.
    embedded: Option<Box<dyn Draft>>,
    /// Whether `zip` is no zip yet, but the values of a dense tensor.
    is_values: bool,
}

impl From<Sequence> for ItemDraft {
    fn from(zip: Sequence) -> Self {
        Self {
            zip,
            ..Self::default()
        }
    }
}

impl ItemDraft {
    fn content(&mut self) -> &mut dyn Draft {
        match &mut self.embedded {
            Some(file) => &mut **file,
            None => &mut self.zip,
        }
    }

    fn values(&mut self) -> Option<Piece> {
        let pieces = self.is_values.then(|| self.zip.pieces_mut())??;
        pieces.first().map(|piece| (**piece).clone())
    }

    /// Its tensors must be held from now until the item is written.
    fn into_item(mut self, dense: &mut DenseItems) -> Result<NewItem> {
        if let Some(values) = self.values() {
            return dense.draft(dcp::row_major(values)?.into(), None);
        }
        match self.embedded {
            Some(mut file) => dcp::draft_embedded(&mut *file).map(NewItem::Zip),
            None => Ok(self.zip.into()),
        }
    }
}

/// What Python gives as an item. A view needs no draft, which saves much where there are many.
enum Content {
    View(Entry),
    Draft(ItemDraft),
}

impl Content {
    /// Uses a draft up.
    fn take(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        if let Ok(view) = value.cast::<TensorView>() {
            return Ok(Self::View(view.get().0.clone()));
        }
        let mut draft = value.cast::<ItemDraft>()?.try_borrow_mut()?;
        Ok(Self::Draft(std::mem::take(&mut *draft)))
    }

    fn tensors_mut(&mut self) -> Vec<&mut Tensor> {
        match self {
            Self::View(entry) => vec![&mut entry.tensor],
            Self::Draft(draft) => draft.content().tensors_mut(),
        }
    }
}

/// A value of a tree that one rank saves: an item, or a wrapper subclass with an item per chunk.
fn take_value(
    value: &Bound<'_, PyAny>,
    cast: Option<DType>,
    items: &mut Vec<Content>,
) -> PyResult<Described> {
    type Chunk<'py> = (Vec<usize>, Vec<usize>, Bound<'py, PyAny>);
    if value.is_instance_of::<PyTuple>() {
        let (dtype, shape, chunks): (Bound<'_, PyAny>, Vec<usize>, Vec<Chunk<'_>>) =
            value.extract()?;
        let mut boxes = Vec::new();
        for (offsets, sizes, item) in chunks {
            boxes.push((offsets.into(), sizes.into()));
            items.push(Content::take(&item)?);
        }
        return Ok(Described::Chunks(
            dtype::from_python(&dtype)?,
            shape.into(),
            boxes,
        ));
    }
    let item = Content::take(value)?;
    let described = match &item {
        Content::View(entry) => Described::Whole(
            entry.dtype_after(cast),
            entry.tensor.layout().shape().into(),
        ),
        Content::Draft(_) => Described::Object,
    };
    items.push(item);
    Ok(described)
}

#[pymethods]
impl ItemDraft {
    #[new]
    #[pyo3(signature = (value, reducer, cast=None))]
    fn new(
        value: &Bound<'_, PyAny>,
        reducer: &Bound<'_, PyAny>,
        cast: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let cast = cast.map(dtype::from_python).transpose()?;
        let (contents, root) = collect_contents(value, reducer)?;
        let zip = dcp::draft_item(contents, root, cast).map_err(unsavable)?;
        Ok(zip.into())
    }

    /// The item whose bytes are a torch zip already.
    #[staticmethod]
    fn of_zip(zip: &[u8]) -> Self {
        Sequence::from(Piece::Bytes(zip.into())).into()
    }

    /// The item that is a tensor of a file's bytes, and their number. It uses the file's draft up.
    #[staticmethod]
    fn of_file(file: &mut draft::Draft) -> (Self, u64) {
        let file = std::mem::replace(&mut file.0, Box::new(Sequence::default()));
        let size = file.work();
        let item = Self {
            embedded: Some(file),
            ..Self::default()
        };
        (item, size)
    }

    /// The item of a dense tensor, which is stored row-major and cast to `cast`.
    #[staticmethod]
    #[pyo3(signature = (view, cast=None))]
    fn of_view(view: &TensorView, cast: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        let dtype = view
            .0
            .dtype_after(cast.map(dtype::from_python).transpose()?);
        Ok(Self {
            zip: values_as(&view.0.tensor, dtype)?.into(),
            embedded: None,
            is_values: true,
        })
    }

    /// Whether it came from `of_file` or `of_view`.
    #[getter]
    fn is_dense(&self) -> bool {
        self.embedded.is_some() || self.is_values
    }

    /// Calls `write` with the bytes of its zip or its file, a block at a time.
    fn stream(&mut self, py: Python<'_>, write: Py<PyAny>) -> PyResult<()> {
        stream(py, self.content(), write)
    }
}

/// Takes few and large blocks, since a background thread may wait long for the GIL each time.
struct InLargeBlocks(WriteFunction);

impl Sink for InLargeBlocks {
    fn block_size(&self) -> usize {
        16 << 20
    }

    fn order(&self) -> Order {
        self.0.order()
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.0.write_at(offset, bytes)
    }
}

fn stream(py: Python<'_>, bytes: &mut dyn Draft, write: Py<PyAny>) -> PyResult<()> {
    let _hold = Hold::tensors(py, bytes.tensors_mut())?;
    let sink = InLargeBlocks(WriteFunction(write));
    detached(py, || bytes.write(&sink, &Progress::default().0))
}

fn values_as(tensor: &Tensor, dtype: DType) -> PyResult<Piece> {
    Piece::tensor(tensor.clone(), dtype).map_err(unsavable)
}

#[pymethods]
impl TensorView {
    /// Calls `write` with the bytes of the row-major values, a block at a time.
    fn stream(&self, py: Python<'_>, write: Py<PyAny>) -> PyResult<()> {
        let values = values_as(&self.0.tensor, self.0.tensor.dtype())?;
        stream(py, &mut Sequence::from(values), write)
    }
}

#[pymethods]
impl SnapshotArena {
    /// Copies the tensors of `items` here, and points each item at its copies.
    fn snapshot_items(
        &mut self,
        py: Python<'_>,
        mut items: Vec<PyRefMut<'_, ItemDraft>>,
    ) -> PyResult<()> {
        let pieces = items
            .iter_mut()
            .flat_map(|item| item.content().pieces_mut().unwrap_or_default());
        let tensors = pieces.filter_map(|piece| match piece {
            Piece::Tensor(tensor, dtype) => Some((*dtype, &mut **tensor)),
            Piece::Bytes(_) => None,
        });
        let tensors: Vec<_> = tensors.collect();
        let mut all = Sequence::default();
        for (dtype, tensor) in &tensors {
            all.push(values_as(tensor, *dtype)?);
        }
        let _hold = Hold::tensors(py, all.tensors_mut())?;
        detached(py, || output::snapshot(&mut all, &mut self.0))?;
        for ((_, tensor), copy) in tensors.into_iter().zip(all.tensors_mut()) {
            std::mem::swap(tensor, copy);
        }
        Ok(())
    }
}

#[derive(FromPyObject)]
enum Codec<'py> {
    ZstdLevel(i32),
    Chain(Bound<'py, Chain>),
    /// A function that starts a stream, and returns its `encode(data, ends) -> bytes`.
    Python(Py<PyAny>),
}

impl From<Codec<'_>> for ItemCodec {
    fn from(codec: Codec<'_>) -> Self {
        match codec {
            Codec::ZstdLevel(level) => Self::Zstd { level },
            Codec::Chain(chain) => Self::Chunked(chain.get().0.clone()),
            Codec::Python(start) => Self::Other(Box::new(move || {
                attached(|py| start.call0(py)).map(python_encoder)
            })),
        }
    }
}

fn python_encoder(encode: Py<PyAny>) -> Encode {
    Box::new(move |data, ends| {
        attached(|py| {
            let output = encode.bind(py).call1((PyBytes::new(py, data), ends))?;
            Ok(output.extract::<PyBackedBytes>()?.to_vec().into())
        })
    })
}

/// One rank's share of a save. It ends with a commit, with `close` or `abandon`, or when it is dropped.
#[pyclass(weakref, module = "tensorkeep._native")]
struct DcpSave(Option<RankSave>);

fn row_of(place: dcp::Place) -> ItemPlace {
    (place.file, place.offset, place.length, place.transforms)
}

impl DcpSave {
    /// `cast` applies to the items that are views.
    fn write_items(
        &mut self,
        py: Python<'_>,
        rank: usize,
        (mut items, cast): (Vec<Content>, Option<DType>),
        transform: Option<(String, Codec<'_>)>,
        progress: &Progress,
    ) -> PyResult<Vec<dcp::Place>> {
        let save = self.0.as_mut().ok_or_else(ended)?;
        let transform = transform.map(|(descriptor, codec)| ItemTransform {
            descriptor,
            codec: codec.into(),
        });
        let _hold = Hold::tensors(py, items.iter_mut().flat_map(Content::tensors_mut))?;
        detached(py, || {
            let mut dense = DenseItems::default();
            let items = items.into_iter().map(|item| match item {
                Content::View(entry) => dense.draft(entry, cast),
                Content::Draft(draft) => draft.into_item(&mut dense),
            });
            let items = items.collect::<Result<Vec<_>>>()?;
            save.write(rank, items, transform.as_ref(), &progress.0)
        })
    }
}

fn ended() -> PyErr {
    PyValueError::new_err("the save is over")
}

#[pymethods]
impl DcpSave {
    /// The coordinator also clears up after killed saves.
    #[new]
    fn new(
        py: Python<'_>,
        folder: &Location,
        durable: bool,
        is_coordinator: bool,
    ) -> PyResult<Self> {
        let start = if is_coordinator {
            RankSave::begin
        } else {
            RankSave::join
        };
        Ok(Self(Some(detached(py, || start(&folder.0, durable))?)))
    }

    /// Raises `FileExistsError` if `rank` cannot save here without collectives.
    #[staticmethod]
    fn check_vacant(py: Python<'_>, folder: &Location, rank: usize) -> PyResult<()> {
        detached(py, || dcp::check_vacant(&folder.0, rank))
    }

    /// Raises `FileExistsError` if readers would merge another file over the checkpoint.
    #[staticmethod]
    fn check_not_shadowed(py: Python<'_>, folder: &Location) -> PyResult<()> {
        detached(py, || dcp::check_not_shadowed(&folder.0))
    }

    /// Writes the rank's file, and uses the items up. A transform is a descriptor and a codec.
    fn write(
        &mut self,
        py: Python<'_>,
        rank: usize,
        items: Vec<Bound<'_, PyAny>>,
        transform: Option<(String, Codec<'_>)>,
        progress: &Progress,
    ) -> PyResult<Vec<ItemPlace>> {
        let items = items.iter().map(Content::take).collect::<PyResult<_>>()?;
        let places = self.write_items(py, rank, (items, None), transform, progress)?;
        Ok(places.into_iter().map(row_of).collect())
    }

    /// Writes and commits a whole checkpoint, and empties `values` as it goes.
    ///
    /// `fields` has the attributes of the metadata other than its two tables. The keys of its
    /// `planner_data` name the values.
    fn commit_values(
        &mut self,
        values: &Bound<'_, PyList>,
        cast: Option<&Bound<'_, PyAny>>,
        fields: &Bound<'_, PyAny>,
        reducer: &Bound<'_, PyAny>,
        transform: Option<(String, Codec<'_>)>,
        progress: &Progress,
    ) -> PyResult<()> {
        let (py, cast) = (values.py(), cast.map(dtype::from_python).transpose()?);
        let mut items = Vec::with_capacity(values.len());
        let described = values.iter().map(|it| take_value(&it, cast, &mut items));
        let described = described.collect::<PyResult<Vec<_>>>()?;
        values.del_slice(0, values.len())?;
        let places = self.write_items(py, 0, (items, cast), transform, progress)?;
        let files = places.iter().take(1).map(|it| it.file.clone()).collect();
        let (contents, fields) = collect(fields, reducer)?;
        let save = self.0.take().ok_or_else(ended)?;
        detached(py, || {
            let pickled = dcp::pickled_metadata(contents.graph, fields, &described, places)?;
            save.commit(&pickled, &files)
        })
    }

    /// Writes the rank's file of deltas. Each chunk is a name, offsets and an item from `of_view`.
    #[expect(clippy::too_many_arguments, reason = "Python has no struct to pass")]
    fn write_deltas(
        &mut self,
        py: Python<'_>,
        rank: usize,
        mut chunks: Vec<(String, Vec<usize>, PyRefMut<'_, ItemDraft>)>,
        chain: &Chain,
        base: &DeltaBase,
        base_name: String,
        progress: &Progress,
    ) -> PyResult<ItemPlace> {
        let save = self.0.as_mut().ok_or_else(ended)?;
        let tensors = chunks.iter_mut().flat_map(|it| it.2.zip.tensors_mut());
        let _hold = Hold::tensors(py, tensors)?;
        let chunks = (chunks.into_iter())
            .map(|(name, offsets, mut item)| {
                Some((name, offsets, std::mem::take(&mut *item).values()?))
            })
            .collect::<Option<_>>()
            .ok_or_else(|| PyValueError::new_err("only a dense tensor can be a delta"))?;
        let place = detached(py, || {
            let deltas = dcp::draft_deltas(chunks, chain.0.clone(), base.0.clone(), base_name)?;
            save.write_deltas(rank, &deltas, &progress.0)
        })?;
        Ok(row_of(place))
    }

    /// Leaves the rank's file to the coordinator.
    fn hand_over(&mut self) -> PyResult<()> {
        self.0.as_mut().map(RankSave::hand_over).ok_or_else(ended)
    }

    fn commit(&mut self, py: Python<'_>, pickled: &[u8], files: HashSet<String>) -> PyResult<()> {
        let save = self.0.take().ok_or_else(ended)?;
        detached(py, || save.commit(pickled, &files))
    }

    fn commit_own_share(&mut self, py: Python<'_>, rank: usize, pickled: &[u8]) -> PyResult<()> {
        let save = self.0.take().ok_or_else(ended)?;
        detached(py, || save.commit_own_share(rank, pickled))
    }

    /// Ends this rank's part. Its file goes, unless it was committed or handed over.
    fn close(&mut self, py: Python<'_>) {
        let save = self.0.take();
        py.detach(|| drop(save));
    }

    /// As `close`, and removes the handed-over files of a save that has failed.
    fn abandon(&mut self, py: Python<'_>) {
        let save = self.0.take();
        py.detach(|| save.map(RankSave::abandon));
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("DELTA_DESCRIPTOR", dcp::DELTA_DESCRIPTOR)?;
    module.add_class::<ItemDraft>()?;
    module.add_class::<DcpSave>()
}
