//! Works out which bytes of distant files a read of some tensors will need.

use std::ops::Range;

use tensorkeep_kernels::DType;
use tensorkeep_store::distant::{Extent, MERGED_GAP, ReadAhead};

use super::{Layout, Record, Storage, Tensor};
use crate::Result;

/// How much of either end of a record or an item tells where its data lies.
const END_SIZE: u64 = 4 << 10;

/// The extents that are needed, in the order of their use.
///
/// To find a part of a record, the record must be opened, which reads its ends. So there are two
/// rounds: the first only lists those ends, and the second opens while they are downloaded together.
#[derive(Default)]
pub(crate) struct Wanted {
    extents: Vec<Extent>,
    /// Only in the first round.
    ends: Option<Vec<Extent>>,
}

/// Starts downloading the tensors, which are to be read in this order. It is free for local ones.
pub fn read_ahead<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<ReadAhead> {
    let tensors = tensors.into_iter();
    let distant: Vec<_> = tensors.filter(|t| t.storage().is_distant()).collect();
    ReadAhead::new(extents_of(&distant)?.concat())
}

/// For series of tensors that are read in step. They share the memory of one.
pub(crate) fn read_ahead_side_by_side(series: &[Vec<&Tensor>]) -> Result<Vec<ReadAhead>> {
    let extents = series
        .iter()
        .map(|tensors| Ok(extents_of(tensors)?.concat()));
    ReadAhead::side_by_side(extents.collect::<Result<_>>()?)
}

/// What reading each of the tensors downloads.
pub fn extents_of(tensors: &[&Tensor]) -> Result<Vec<Vec<Extent>>> {
    let round = |wanted: &mut Wanted| {
        let of_one = |tensor: &&Tensor| {
            wanted.view(tensor.storage(), tensor.layout(), tensor.dtype().size())?;
            Ok(std::mem::take(&mut wanted.extents))
        };
        tensors.iter().map(of_one).collect::<Result<Vec<_>>>()
    };
    let mut first = Wanted {
        ends: Some(Vec::new()),
        ..Wanted::default()
    };
    let extents = round(&mut first)?;
    match first.ends.filter(|ends| !ends.is_empty()) {
        None => Ok(extents),
        Some(ends) => {
            let _ends = ReadAhead::new(ends)?;
            round(&mut Wanted::default())
        }
    }
}

/// Starts downloading whole storages.
pub(crate) fn read_ahead_of_storages(storages: &[&Storage]) -> Result<ReadAhead> {
    let mut extents = Vec::new();
    for storage in storages.iter().filter(|storage| storage.is_distant()) {
        match storage {
            Storage::Record(record) if record.delta().is_some() => {
                let bytes = Layout::run(0, record.size() as usize)?;
                let whole = Tensor::new(DType::UInt8, bytes, (*storage).clone())?;
                extents.extend(extents_of(&[&whole])?.concat());
            }
            Storage::Record(record) => extents.extend(record.whole_extent()),
            Storage::Joined(joined) => extents.extend(joined.whole_extents()),
            Storage::Memory(_) | Storage::Absent => {}
        }
    }
    ReadAhead::new(extents)
}

/// Starts downloading ranges of records that are open.
pub(super) fn read_ahead_of_records<'a>(
    ranges: impl Iterator<Item = (&'a Record, Range<u64>)>,
) -> Result<ReadAhead> {
    let mut extents = Vec::new();
    for (record, range) in ranges {
        extents.extend(record.span()?.extent(range));
    }
    ReadAhead::new(extents)
}

impl Wanted {
    pub fn whole(&mut self, extent: Option<Extent>) {
        self.extents.extend(extent);
    }

    /// Whether what lies in `extent` may be opened now. If not, its ends are noted.
    pub fn may_open(&mut self, extent: Option<Extent>, with_tail: bool) -> bool {
        let (Some(ends), Some((file, Range { start, end }))) = (&mut self.ends, extent) else {
            return true;
        };
        ends.push((file.clone(), start..end.min(start + END_SIZE)));
        if with_tail {
            ends.push((file, end.saturating_sub(END_SIZE).max(start)..end));
        }
        false
    }

    /// Adds a view whose elements have `width` bytes.
    pub fn view(&mut self, storage: &Storage, layout: &Layout, width: usize) -> Result<()> {
        match storage {
            _ if layout.numel() == 0 || !storage.is_distant() => Ok(()),
            Storage::Record(record) => self.part_of(record, layout, width),
            Storage::Joined(joined) => joined.want(self, layout, width),
            Storage::Memory(_) | Storage::Absent => Ok(()),
        }
    }

    fn part_of(&mut self, record: &Record, layout: &Layout, width: usize) -> Result<()> {
        let Range { start, end } = layout.extent();
        let bytes = (start * width) as u64..(end * width) as u64;
        let has_wide_gaps = (layout.widest_gap() * width) as u64 > MERGED_GAP;
        if let Some(delta) = record.delta().filter(|_| !has_wide_gaps) {
            delta.want(self, &bytes)?;
        } else if !has_wide_gaps && record.size() - (bytes.end - bytes.start) <= END_SIZE {
            self.whole(record.whole_extent());
        } else if !record.is_open() && !self.may_open(record.whole_extent(), false) {
            // The second round comes back to it.
        } else if let Some(halves) = layout.halves().filter(|_| has_wide_gaps) {
            for half in &halves {
                self.part_of(record, half, width)?;
            }
        } else {
            self.extents.extend(record.span()?.extent(bytes));
        }
        Ok(())
    }
}
