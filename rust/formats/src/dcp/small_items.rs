//! The items of small dense tensors. Those of one dtype and shape differ only in their values and
//! in the CRC of those, so one zip is laid out for each kind and filled in for each tensor.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use tensorkeep_kernels::{DType, crc32};

use super::writer::{SMALL_ITEM, draft_item};
use crate::error::invalid;
use crate::output::{Draft, Order, Piece, Sequence, Sink};
use crate::source::{ByteSource, Span};
use crate::tensor::wanted::read_ahead;
use crate::tensor::{Pass, Record};
use crate::{Contents, Entry, Error, Layout, Progress, Result, Role, Storage, Tensor, Verify};

/// Where items start in their file, as `Sequence::append` has it.
const ALIGNMENT: u64 = 64;

/// An item that is ready to be written.
pub enum NewItem {
    Zip(Sequence),
    Small(SmallItem),
}

impl From<Sequence> for NewItem {
    fn from(zip: Sequence) -> Self {
        Self::Zip(zip)
    }
}

/// All that a small item's zip says of its tensor.
#[derive(PartialEq, Eq, Hash)]
struct Kind {
    dtype: DType,
    layout: Layout,
    requires_grad: bool,
    location: Option<Box<str>>,
}

/// Drafts the items of dense tensors, and remembers the zip of each kind of small one.
#[derive(Default)]
pub struct DenseItems(HashMap<Kind, Arc<Blank>>);

impl DenseItems {
    /// Gives the same bytes as [`draft_item`] would.
    pub fn draft(&mut self, entry: Entry, cast: Option<DType>) -> Result<NewItem> {
        let (tensor, dtype) = (&entry.tensor, entry.dtype_after(cast));
        let is_small = (1..=SMALL_ITEM as usize / 2).contains(&tensor.size_as(dtype));
        let is_plain = entry.role == Role::Tensor && tensor.storage().size().is_some();
        if !(is_small && is_plain && tensor.is_verbatim()) {
            return zip_of(entry, cast).map(NewItem::Zip);
        }
        tensor.check_readable(dtype)?;
        let kind = Kind {
            dtype,
            layout: tensor.layout().with_offset(0),
            requires_grad: entry.requires_grad,
            location: entry.location,
        };
        let blank = match self.0.get(&kind) {
            Some(blank) => blank.clone(),
            None => {
                let blank = Arc::new(Blank::new(&kind)?);
                self.0.insert(kind, blank.clone());
                blank
            }
        };
        Ok(NewItem::Small(SmallItem {
            blank,
            tensor: entry.tensor,
            dtype,
        }))
    }
}

fn zip_of(entry: Entry, cast: Option<DType>) -> Result<Sequence> {
    let mut contents = Contents::default();
    let root = contents.add(entry);
    draft_item(contents, root, cast)
}

/// A zip, and the places in it that depend on the tensor's values.
struct Blank {
    zip: Vec<u8>,
    values: Range<usize>,
    crc_offsets: Vec<usize>,
}

impl Blank {
    /// Finds the places by comparing the zips of two tensors that differ in their first byte.
    fn new(kind: &Kind) -> Result<Self> {
        let size = kind.layout.numel() * kind.dtype.size();
        let sample = |first_byte| {
            let mut values = vec![0; size];
            values[0] = first_byte;
            let crc = crc32(&values).to_le_bytes();
            let memory = Storage::Memory(values.into());
            let entry = Entry {
                requires_grad: kind.requires_grad,
                location: kind.location.clone(),
                ..Tensor::new(kind.dtype, kind.layout.clone(), memory)?.into()
            };
            let sink = InMemory::default();
            zip_of(entry, None)?.write(&sink, &Progress::default())?;
            Result::Ok((std::mem::take(&mut *locked(&sink.0)), crc))
        };
        let ((zip, crc), (other, other_crc)) = (sample(0)?, sample(1)?);
        let start = zip.iter().zip(&other).take_while(|(a, b)| a == b).count();
        let is_crc =
            |&at: &usize| zip[at..].starts_with(&crc) && other[at..].starts_with(&other_crc);
        Ok(Self {
            values: start..start + size,
            crc_offsets: (start + size..zip.len()).filter(is_crc).collect(),
            zip,
        })
    }
}

#[derive(Default)]
struct InMemory(Mutex<Vec<u8>>);

impl Sink for InMemory {
    fn order(&self) -> Order {
        Order::SequentialOnCaller
    }

    fn write_at(&self, _offset: u64, bytes: &[u8]) -> Result<()> {
        locked(&self.0).extend_from_slice(bytes);
        Ok(())
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct SmallItem {
    blank: Arc<Blank>,
    tensor: Tensor,
    dtype: DType,
}

impl SmallItem {
    fn size(&self) -> usize {
        self.blank.zip.len()
    }

    fn fill(&self, pass: &Pass, zip: &mut [u8]) -> Result<()> {
        zip.copy_from_slice(&self.blank.zip);
        let values = &mut zip[self.blank.values.clone()];
        self.tensor.read(pass, 0, self.dtype, values)?;
        let crc = crc32(values).to_le_bytes();
        for &at in &self.blank.crc_offsets {
            zip[at..][..crc.len()].copy_from_slice(&crc);
        }
        Ok(())
    }

    fn zip(&self, pass: &Pass) -> Result<Vec<u8>> {
        let mut zip = vec![0; self.size()];
        self.fill(pass, &mut zip).map(|()| zip)
    }
}

/// An item's zip, and the number of its bytes that are still to be read.
type CutItem = (Arc<[u8]>, usize);

/// Small items side by side. Their bytes are worked out as they are read.
pub(super) struct SmallItems {
    items: Vec<SmallItem>,
    ranges: Vec<Range<u64>>,
    pass: Pass,
    /// The items that reads have cut in two, by their position.
    /// A tensor may change meanwhile, and its CRC must fit the values that were written.
    cut: Mutex<HashMap<usize, CutItem>>,
    /// The first failure, kept here since the record around this source would take the blame.
    failure: Mutex<Option<Error>>,
}

impl SmallItems {
    pub fn new(items: Vec<SmallItem>) -> Arc<Self> {
        let mut end = 0_u64;
        let place = |item: &SmallItem| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + item.size() as u64;
            start..end
        };
        Arc::new(Self {
            ranges: items.iter().map(place).collect(),
            items,
            pass: Pass::new(Verify::Always),
            cut: Mutex::default(),
            failure: Mutex::default(),
        })
    }

    /// Where each item lies in [`sequence`](Self::sequence).
    pub fn ranges(&self) -> &[Range<u64>] {
        &self.ranges
    }

    pub fn sequence(self: &Arc<Self>) -> Result<Sequence> {
        let layout = Layout::run(0, self.size() as usize)?;
        let span = Span::new(Shared(self.clone()), "small items");
        let tensor = Tensor::new(DType::UInt8, layout, Record::new("", span, None).into())?;
        Piece::tensor(tensor, DType::UInt8).map(Sequence::from)
    }

    pub fn zips(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.items.iter().map(|item| item.zip(&self.pass))
    }

    /// Runs `write`, which reads all the items, and then checks the tensors that they came from.
    pub fn checked(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        // An upload may ask for the whole file again.
        locked(&self.cut).clear();
        let ahead = read_ahead(self.items.iter().map(|item| &item.tensor))?;
        write().map_err(|error| locked(&self.failure).take().unwrap_or(error))?;
        drop(ahead);
        self.pass.finish()
    }

    fn size(&self) -> u64 {
        self.ranges.last().map_or(0, |last| last.end)
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        dst.fill(0);
        let end = offset + dst.len() as u64;
        let first = self.ranges.partition_point(|range| range.end <= offset);
        let ranges = self.ranges.iter().enumerate().skip(first);
        for (index, range) in ranges.take_while(|(_, range)| range.start < end) {
            let (from, to) = (range.start.max(offset), range.end.min(end));
            let part = &mut dst[(from - offset) as usize..(to - offset) as usize];
            if (from..to) == *range {
                self.items[index].fill(&self.pass, part)?;
            } else {
                self.read_part(index, (from - range.start) as usize, part)?;
            }
        }
        Ok(())
    }

    fn read_part(&self, index: usize, skipped: usize, dst: &mut [u8]) -> Result<()> {
        let known = locked(&self.cut).get(&index).map(|(zip, _)| zip.clone());
        let zip = match known {
            Some(zip) => zip,
            None => self.items[index].zip(&self.pass)?.into(),
        };
        // If another thread has filled it in meanwhile, that copy counts.
        let (mut cut, size) = (locked(&self.cut), zip.len());
        let (zip, unread) = cut.entry(index).or_insert((zip, size));
        dst.copy_from_slice(&zip[skipped..][..dst.len()]);
        *unread = unread.saturating_sub(dst.len());
        if *unread == 0 {
            cut.remove(&index);
        }
        Ok(())
    }
}

struct Shared(Arc<SmallItems>);

impl ByteSource for Shared {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_at(&self, offset: u64, dst: &mut [u8]) -> Result<()> {
        self.0.read_at(offset, dst).map_err(|error| {
            locked(&self.0.failure).get_or_insert(error);
            invalid!("a small tensor cannot be read")
        })
    }

    fn is_concurrent(&self) -> bool {
        let mut items = self.0.items.iter();
        items.all(|item| item.tensor.storage().is_concurrent())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(dtype: DType, shape: &[usize], seed: usize) -> Entry {
        let layout = Layout::row_major(shape.into())
            .unwrap()
            .with_offset(seed % 3);
        let size = layout.extent().end * dtype.size();
        let bytes: Vec<_> = (0..size).map(|at| (at * 7 + seed) as u8 % 60).collect();
        let tensor = Tensor::new(dtype, layout, Storage::Memory(bytes.into()));
        Entry {
            requires_grad: seed.is_multiple_of(2),
            location: seed.is_multiple_of(5).then(|| "cuda:1".into()),
            ..tensor.unwrap().into()
        }
    }

    fn bytes_of(zip: Sequence) -> Vec<u8> {
        let sink = InMemory::default();
        zip.write(&sink, &Progress::default()).unwrap();
        sink.0.into_inner().unwrap()
    }

    #[test]
    fn filled_in_zips_are_those_of_the_general_writer_wherever_reads_cut_them() {
        let dtypes = [
            DType::UInt8,
            DType::Float32,
            DType::Int64,
            DType::Float8E5M2,
        ];
        let shapes: [&[usize]; 4] = [&[], &[1], &[3, 1, 5], &[1000]];
        let (mut dense, mut items, mut expected) = (DenseItems::default(), vec![], vec![]);
        for seed in 0..200 {
            let entry = entry(dtypes[seed % 4], shapes[seed / 4 % 4], seed);
            let cast = (seed % 7 == 0).then_some(DType::BFloat16);
            expected.push(bytes_of(zip_of(entry.clone(), cast).unwrap()));
            match dense.draft(entry, cast).unwrap() {
                NewItem::Small(item) => items.push(item),
                NewItem::Zip(_) => panic!("tensor {seed} is small"),
            }
        }
        let items = SmallItems::new(items);
        for step in [100, 4096, 1 << 20] {
            let mut file = vec![1; items.size() as usize];
            for (index, part) in file.chunks_mut(step).enumerate().rev() {
                items.read_at((index * step) as u64, part).unwrap();
            }
            for (range, zip) in items.ranges().iter().zip(&expected) {
                assert_eq!(&file[range.start as usize..range.end as usize], zip);
            }
            assert!(locked(&items.cut).is_empty());
        }
    }
}
