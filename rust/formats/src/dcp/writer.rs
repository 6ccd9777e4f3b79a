//! Saves a distributed checkpoint. Each rank writes one file of items under a name that no other
//! save has, and replacing `.metadata` commits them all.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use tensorkeep_kernels::DType;
use tensorkeep_pickle::Id;
use tensorkeep_store::Location;
use tensorkeep_store::publish::{self, Publication};

use super::delta::DESCRIPTOR;
use super::encoding::{EncodedFile, ItemTransform};
use super::files::{DcpFiles, METADATA, deltas_name, items_name, rank_metadata_name};
use super::metadata::Place;
use super::seal::sealed;
use super::small_items::{NewItem, SmallItems};
use crate::output::{Draft, Sequence};
use crate::{Contents, ErrorKind, Progress, Result, torch};

/// Items up to this size come first in their file, so that a reader gets them in one request.
pub(super) const SMALL_ITEM: u64 = 16 << 10;

/// The item that holds the value `root`.
pub fn draft_item(mut contents: Contents, root: Id, cast: Option<DType>) -> Result<Sequence> {
    if cast.is_some() {
        contents.spare_counters();
    }
    torch::draft_with_block_crcs(contents, root, cast)
}

/// A rank's items in the order of their file.
struct Arranged {
    first: Vec<Sequence>,
    small: Arc<SmallItems>,
    last: Vec<Sequence>,
}

impl Arranged {
    /// Also gives the position that each had among `items`.
    fn new(items: Vec<impl Into<NewItem>>) -> (Vec<usize>, Self) {
        let [mut first, mut last]: [(Vec<_>, Vec<_>); 2] = Default::default();
        let mut small = (Vec::new(), Vec::new());
        for (number, item) in items.into_iter().enumerate() {
            match item.into() {
                NewItem::Small(item) => small.extend([(number, item)]),
                NewItem::Zip(zip) if zip.size() <= SMALL_ITEM => first.extend([(number, zip)]),
                NewItem::Zip(zip) => last.extend([(number, zip)]),
            }
        }
        let arranged = Self {
            first: first.1,
            small: SmallItems::new(small.1),
            last: last.1,
        };
        ([first.0, small.0, last.0].concat(), arranged)
    }
}

/// One rank's share of a save. Dropping it removes its file, unless that is committed or handed over.
pub struct RankSave {
    folder: Location,
    publication: Publication,
}

impl RankSave {
    /// For the rank that will commit. It first removes what killed saves left.
    pub fn begin(folder: &Location, durable: bool) -> Result<Self> {
        Ok(Self {
            folder: folder.clone(),
            publication: Publication::begin(folder, Arc::new(DcpFiles), durable)?,
        })
    }

    /// For every other rank.
    pub fn join(folder: &Location, durable: bool) -> Result<Self> {
        Ok(Self {
            folder: folder.clone(),
            publication: Publication::join(folder, Arc::new(DcpFiles), durable)?,
        })
    }

    /// Writes the rank's file, and says where in it each item is.
    pub fn write(
        &mut self,
        rank: usize,
        items: Vec<impl Into<NewItem>>,
        transform: Option<&ItemTransform>,
        progress: &Progress,
    ) -> Result<Vec<Place>> {
        if items.is_empty() {
            return Ok(Vec::new());
        }
        let file = items_name(rank, self.publication.tag());
        let (numbers, items) = Arranged::new(items);
        let ranges = match transform {
            None => self.write_plain(&file, items, progress)?,
            Some(transform) => self.write_transformed(&file, &items, transform, progress)?,
        };
        let mut ranges: Vec<_> = numbers.into_iter().zip(ranges).collect();
        ranges.sort_by_key(|(number, _)| *number);
        let place = |(_, range): (usize, Range<u64>)| Place {
            file: file.clone(),
            offset: range.start,
            length: range.end - range.start,
            transforms: Vec::from_iter(transform.map(|it| it.descriptor.clone())),
        };
        Ok(ranges.into_iter().map(place).collect())
    }

    /// Writes the rank's file of deltas. It is the place of every chunk that it holds.
    pub fn write_deltas(
        &mut self,
        rank: usize,
        deltas: &dyn Draft,
        progress: &Progress,
    ) -> Result<Place> {
        let file = deltas_name(rank, self.publication.tag());
        progress.expect(deltas.work());
        self.publication
            .write(&file, None, |sink| deltas.write(sink, progress))?;
        let written = self.folder.join(&file).stat()?;
        let gone = || ErrorKind::Conflict(format!("{file} was removed during the save"));
        Ok(Place {
            length: written.ok_or_else(gone)?.size,
            file,
            offset: 0,
            transforms: vec![DESCRIPTOR.into()],
        })
    }

    fn write_plain(
        &mut self,
        name: &str,
        items: Arranged,
        progress: &Progress,
    ) -> Result<Vec<Range<u64>>> {
        let (mut file, mut ranges) = (Sequence::default(), Vec::new());
        let append = |file: &mut Sequence, zip| file.append(zip)..file.size();
        ranges.extend(items.first.into_iter().map(|zip| append(&mut file, zip)));
        if !items.small.ranges().is_empty() {
            let start = file.append(items.small.sequence()?);
            let small = items.small.ranges().iter();
            ranges.extend(small.map(|range| start + range.start..start + range.end));
        }
        ranges.extend(items.last.into_iter().map(|zip| append(&mut file, zip)));
        progress.expect(file.work());
        self.publication.write(name, None, |sink| {
            items.small.checked(|| file.write(sink, progress))
        })?;
        Ok(ranges)
    }

    fn write_transformed(
        &mut self,
        name: &str,
        items: &Arranged,
        transform: &ItemTransform,
        progress: &Progress,
    ) -> Result<Vec<Range<u64>>> {
        let small = items.small.ranges().iter().map(|it| it.end - it.start);
        let others = items.first.iter().chain(&items.last).map(Draft::work);
        progress.expect(small.chain(others).sum());
        let ranges = RefCell::default();
        self.publication.write(name, None, |sink| {
            let mut file = EncodedFile::new(&transform.codec, sink, progress);
            items.first.iter().try_for_each(|zip| file.add(zip))?;
            let mut small = items.small.zips();
            (items.small).checked(|| small.try_for_each(|zip| file.add_bytes(&zip?)))?;
            items.last.iter().try_for_each(|zip| file.add(zip))?;
            ranges.replace(file.finish()?);
            Ok(())
        })?;
        Ok(ranges.into_inner())
    }

    /// Leaves the file to the rank that commits. It is safe from other saves until this is dropped.
    pub fn hand_over(&mut self) {
        self.publication.hand_over();
    }

    /// Makes the pickled metadata, which places items in `files`, the folder's checkpoint.
    pub fn commit(self, pickled: &[u8], files: &HashSet<String>) -> Result<()> {
        self.publication.commit(&sealed(pickled), files)
    }

    /// Commits this rank's items alone, in a save without collectives.
    pub fn commit_own_share(self, rank: usize, pickled: &[u8]) -> Result<()> {
        self.publication
            .commit_own_share(&rank_metadata_name(rank), &sealed(pickled))
    }

    /// Gives up a save that has failed, and removes the files that no commit can refer to now.
    pub fn abandon(self) {
        drop(self.publication);
        publish::despite_interrupts(&self.folder, || publish::sweep(&self.folder, &DcpFiles));
    }
}

/// Fails if the folder has a checkpoint, which ranks that commit one by one could not replace whole.
pub fn check_vacant(folder: &Location, rank: usize) -> Result<()> {
    for name in [METADATA, &rank_metadata_name(rank)] {
        if folder.join(name).stat()?.is_some() {
            return Err(ErrorKind::Shadowed(format!(
                "{folder} holds a checkpoint, which ranks that save with use_collectives=False \
                 cannot replace all at once; save to a new folder"
            ))
            .into());
        }
    }
    Ok(())
}

/// Fails if readers of the folder would merge another file over a new checkpoint.
pub fn check_not_shadowed(folder: &Location) -> Result<()> {
    crate::check_not_shadowed(folder, METADATA)
}
