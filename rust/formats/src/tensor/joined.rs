//! One row-major tensor made of the chunks that several ranks saved.

mod downloads;
mod replicas;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tensorkeep_buffer::fork::OnceBox;
use tensorkeep_kernels::{DType, cast, copy_strided};
use tensorkeep_store::distant::Extent;

use super::layout::{boxes, row_major_strides};
use super::storage::next_id;
use super::{Layout, Pass, Record, Storage, Tensor};
use crate::Result;
use crate::error::{corrupt, over_limit};

const MOST_SPLIT_DIMENSIONS: usize = 8;

type Region = Vec<Range<usize>>;

/// A box of the whole tensor's indices, and the tensor that holds it.
pub struct Chunk {
    region: Region,
    source: Source,
    /// All that holds it, if that is in a distant file.
    extent: Option<Extent>,
}

enum Source {
    /// An item of its own, which takes a read to open.
    Item(
        Box<dyn Fn() -> Result<Tensor> + Send + Sync>,
        OnceBox<Tensor>,
    ),
    View(Box<View>),
}

/// A view of a record that other tensors may have views of too.
struct View {
    tensor: Tensor,
    /// Other ranks' copies, which are compared with it before its first use.
    replicas: Vec<Tensor>,
    is_compared: AtomicBool,
}

impl Chunk {
    pub fn new(region: Region, open: impl Fn() -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Self {
            region,
            source: Source::Item(Box::new(open), OnceBox::new()),
            extent: None,
        }
    }

    /// `tensor` and its replicas have the region's shape. It is cast to the joined tensor's dtype.
    pub fn of(region: Region, tensor: Tensor, replicas: Vec<Tensor>) -> Self {
        let extent = match tensor.storage() {
            Storage::Record(record) => record.whole_extent(),
            _ => None,
        };
        let view = View {
            tensor,
            is_compared: AtomicBool::new(replicas.is_empty()),
            replicas,
        };
        Self {
            region,
            source: Source::View(Box::new(view)),
            extent,
        }
    }

    pub fn stored_in(self, extent: Option<Extent>) -> Self {
        Self { extent, ..self }
    }

    /// The record that it is a view of.
    fn shared_record(&self) -> Option<&Arc<Record>> {
        match &self.source {
            Source::View(view) => match view.tensor.storage() {
                Storage::Record(record) => Some(record),
                _ => None,
            },
            Source::Item(..) => None,
        }
    }

    /// The indices that it shares with `other`, if there are any.
    fn overlap(&self, other: &[Range<usize>]) -> Option<Region> {
        let common =
            |(a, b): (&Range<usize>, &Range<usize>)| a.start.max(b.start)..a.end.min(b.end);
        let shared: Region = other.iter().zip(&self.region).map(common).collect();
        (!shared.iter().any(Range::is_empty)).then_some(shared)
    }

    fn rows(&self) -> Range<usize> {
        self.region.first().cloned().unwrap_or(0..1)
    }
}

pub struct Joined {
    id: u64,
    name: String,
    dtype: DType,
    layout: Layout,
    /// Sorted by first row.
    chunks: Vec<Chunk>,
    most_rows: usize,
}

impl Joined {
    /// Fails unless the chunks cover the tensor exactly. Replicas of a chunk count once.
    pub fn new(name: &str, dtype: DType, layout: Layout, mut chunks: Vec<Chunk>) -> Result<Self> {
        let shape = layout.shape();
        chunks.retain(|chunk| !chunk.region.iter().any(Range::is_empty));
        for Chunk { region, .. } in &chunks {
            if region.len() != shape.len()
                || region
                    .iter()
                    .zip(shape)
                    .any(|(range, &len)| range.end > len)
            {
                return Err(corrupt!(
                    "chunk {region:?} of tensor {name:?} lies outside its shape {shape:?}"
                ));
            }
        }
        let corner = |chunk: &Chunk| {
            chunk
                .region
                .iter()
                .map(|range| range.start)
                .collect::<Vec<_>>()
        };
        chunks.sort_by_cached_key(corner);
        chunks.dedup_by(|a, b| a.region == b.region);
        check_coverage(name, &layout, &chunks)?;
        let most_rows = chunks
            .iter()
            .map(|chunk| chunk.rows().len())
            .max()
            .unwrap_or(0);
        let id = next_id();
        for chunk in &chunks {
            if let Source::View(view) = &chunk.source {
                let View {
                    tensor, replicas, ..
                } = &**view;
                (replicas.iter().chain([tensor]))
                    .try_for_each(|view| view.check_readable(dtype))?;
                if let Some(record) = chunk.shared_record() {
                    record.claim(id, tensor.size_as(tensor.dtype()) as u64);
                }
            }
        }
        Ok(Self {
            id,
            name: name.into(),
            dtype,
            layout,
            chunks,
            most_rows,
        })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn size(&self) -> u64 {
        (self.layout.numel() * self.dtype.size()) as u64
    }

    fn open<'a>(&self, chunk: &'a Chunk) -> Result<&'a Tensor> {
        let (open, opened) = match &chunk.source {
            Source::Item(open, opened) => (open, opened),
            Source::View(view) => return self.compared(view),
        };
        if let Some(tensor) = opened.get() {
            return Ok(tensor);
        }
        let tensor = open().map_err(|error| error.in_storage(self.id))?;
        let (dtype, shape) = (tensor.dtype(), tensor.layout().shape());
        if dtype != self.dtype
            || !chunk
                .region
                .iter()
                .map(Range::len)
                .eq(shape.iter().copied())
        {
            let Self {
                name,
                dtype: declared,
                ..
            } = self;
            let region = &chunk.region;
            return Err(corrupt!(
                "chunk {region:?} of the {declared} tensor {name:?} holds {dtype} of shape {shape:?}"
            ));
        }
        tensor.check_readable(dtype)?;
        tensor.storage().for_each_record(&mut |record| {
            record.belongs_to(self.id);
            Ok(())
        })?;
        Ok(opened.get_or_init(|| Box::new(tensor)))
    }

    /// The view's tensor, once its replicas are known to agree with it.
    fn compared<'a>(&self, view: &'a View) -> Result<&'a Tensor> {
        if !view.is_compared.load(Relaxed) {
            for replica in &view.replicas {
                if !view.tensor.agrees(replica)? {
                    return Err(corrupt!(
                        "the replicas of tensor {:?} differ; the files may be of different saves",
                        self.name
                    )
                    .in_storage(self.id));
                }
            }
            view.is_compared.store(true, Relaxed);
        }
        Ok(&view.tensor)
    }

    /// A record that several tensors share is visited for the first of them. For the others, the
    /// outcome of its check is repeated.
    pub(super) fn for_each_record(
        &self,
        visit: &mut dyn FnMut(&Arc<Record>) -> Result<()>,
    ) -> Result<()> {
        let mut seen = HashSet::new();
        for chunk in &self.chunks {
            let storage = self.open(chunk)?.storage();
            match chunk.shared_record() {
                None => storage.for_each_record(visit)?,
                Some(record) if !seen.insert(record.id()) => {}
                Some(record) if record.storage_id() == self.id => visit(record)?,
                Some(record) if record.crc().is_none() => {}
                Some(record) => record.last_check().unwrap_or_else(|| visit(record))?,
            }
        }
        Ok(())
    }

    pub(super) fn read(&self, pass: &Pass, offset: u64, dst: &mut [u8]) -> Result<()> {
        let (width, strides) = (self.dtype.size(), self.layout.strides());
        let first = offset as usize / width;
        for (position, wanted) in boxes(self.layout.shape(), first..first + dst.len() / width) {
            for chunk in self.chunks_in(wanted.first().cloned().unwrap_or(0..1)) {
                if let Some(shared) = chunk.overlap(&wanted) {
                    let start =
                        position - first + self.layout.select(&relative(&shared, &wanted)).offset();
                    let part = relative(&shared, &chunk.region);
                    read_part(
                        self.open(chunk)?,
                        pass,
                        (&part, self.dtype),
                        &mut dst[start * width..],
                        strides,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// At least the chunks that have any of `rows`.
    fn chunks_in(&self, rows: Range<usize>) -> &[Chunk] {
        let start = self
            .chunks
            .partition_point(|chunk| chunk.rows().start + self.most_rows <= rows.start);
        let end = self
            .chunks
            .partition_point(|chunk| chunk.rows().start < rows.end);
        &self.chunks[start..end]
    }
}

fn relative(inner: &[Range<usize>], outer: &[Range<usize>]) -> Region {
    inner
        .iter()
        .zip(outer)
        .map(|(inner, outer)| inner.start - outer.start..inner.end - outer.start)
        .collect()
}

fn read_part(
    chunk: &Tensor,
    pass: &Pass,
    (part, dtype): (&[Range<usize>], DType),
    dst: &mut [u8],
    dst_strides: &[usize],
) -> Result<()> {
    if !(chunk.conj || chunk.neg || chunk.big_endian) && chunk.dtype() == dtype {
        return chunk.gather(pass, part, dst, dst_strides);
    }
    let shape: Vec<_> = part.iter().map(Range::len).collect();
    let (width, strides) = (chunk.dtype().size(), row_major_strides(&shape));
    let mut values = vec![0; shape.iter().product::<usize>() * width];
    chunk.gather(pass, part, &mut values, &strides)?;
    chunk.decode(&mut values);
    if chunk.dtype() != dtype {
        let mut converted = vec![0; values.len() / width * dtype.size()];
        cast(chunk.dtype(), &values, dtype, &mut converted)?;
        values = converted;
    }
    copy_strided(&shape, dtype.size(), &values, &strides, dst, dst_strides);
    Ok(())
}

/// A box is the signed sum of the orthants at its corners. So boxes tile the whole exactly when
/// their signed corners cancel down to the whole's own, which takes linear time to see.
fn check_coverage(name: &str, layout: &Layout, chunks: &[Chunk]) -> Result<()> {
    let shape = layout.shape();
    let volume = |chunk: &Chunk| chunk.region.iter().map(Range::len).product::<usize>();
    let (held, total) = (
        chunks.iter().map(volume).fold(0, usize::saturating_add),
        layout.numel(),
    );
    if held < total {
        return Err(corrupt!(
            "tensor {name:?} has a gap: its chunks cover only {held} of its {total} elements"
        ));
    }
    if chunks.len() <= 1 {
        return Ok(());
    }
    let is_split = |&index: &usize| {
        chunks
            .iter()
            .any(|chunk| chunk.region[index].len() != shape[index])
    };
    let split: Vec<usize> = (0..shape.len()).filter(is_split).collect();
    if split.len() > MOST_SPLIT_DIMENSIONS {
        return Err(over_limit!(
            "tensor {name:?} is split along more than the limit of {MOST_SPLIT_DIMENSIONS} dimensions"
        ));
    }
    let mut corners = HashMap::<usize, i64>::new();
    let whole: Region = shape.iter().map(|&len| 0..len).collect();
    for (region, weight) in chunks
        .iter()
        .map(|chunk| (&chunk.region, 1))
        .chain([(&whole, -1)])
    {
        for ends in 0_u32..1 << split.len() {
            // An orthant that starts on the far edge holds no element.
            let position = split
                .iter()
                .enumerate()
                .try_fold(0, |position, (bit, &index)| {
                    let at = if ends >> bit & 1 == 1 {
                        region[index].end
                    } else {
                        region[index].start
                    };
                    (at < shape[index]).then(|| position + at * layout.strides()[index])
                });
            if let Some(position) = position {
                *corners.entry(position).or_default() += if ends.count_ones() % 2 == 0 {
                    weight
                } else {
                    -weight
                };
            }
        }
    }
    if corners.values().any(|&sum| sum != 0) {
        return Err(corrupt!(
            "the chunks of tensor {name:?} overlap or leave a gap"
        ));
    }
    Ok(())
}
