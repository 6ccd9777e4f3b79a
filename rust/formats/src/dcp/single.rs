//! Single items of a distributed checkpoint, for callers that have read its metadata themselves.

use std::ops::Range;

use tensorkeep_kernels::DType;
use tensorkeep_pickle::check_limits;
use tensorkeep_store::ErrorKind;
use tensorkeep_store::Location;
use tensorkeep_store::distant::ReadAhead;

use super::item::Items;
use super::metadata::Place;
use crate::error::invalid;
use crate::source::Folder;
use crate::tensor::{Chunk, Joined};
use crate::{Access, Checkpoint, Contents, Format, Layout, Result, Tensor};

pub struct ItemReader(Items, ReadAhead);

impl ItemReader {
    pub fn new(folder: &Location, access: &Access) -> Self {
        let contents = Contents {
            access: access.clone(),
            ..Contents::default()
        };
        let items = Items::new(Folder::new(folder.clone()), &contents);
        Self(items, ReadAhead::default())
    }

    /// Says which items of a distant folder are opened next, so that each need not wait for a
    /// request of its own. A fault in a place is left for its opening to report.
    pub fn expect(&mut self, places: &[Place]) -> Result<()> {
        let mut ends = Vec::new();
        for place in places {
            match self.0.ends_of(place) {
                Ok(more) => ends.extend(more),
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Corrupt(_) | ErrorKind::Incomplete(_)
                    ) =>
                {
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        self.1 = ReadAhead::new(ends)?;
        Ok(())
    }

    /// `size` is what the metadata says that the tensor's values take.
    pub fn tensor(&mut self, name: &str, place: Place, size: u64) -> Result<Tensor> {
        self.0.locate(name, place)?.read_tensor(size)
    }

    pub fn object(&mut self, name: &str, place: Place, size: u64) -> Result<Checkpoint> {
        let mut contents = Contents::default();
        let root = self
            .0
            .locate(name, place)?
            .read_object(&mut contents, size)?;
        check_limits(&contents.graph, root)?;
        Ok(Checkpoint {
            format: Format::Torch,
            contents,
            root,
            end: None,
        })
    }
}

/// Fails unless the boxes of indices cover a tensor of this shape exactly.
pub fn check_tiling(name: &str, shape: &[usize], regions: Vec<Vec<Range<usize>>>) -> Result<()> {
    let layout = Layout::row_major(shape.into())?;
    if (0..shape.len()).any(|along| are_stacked(shape, &regions, along)) {
        return Ok(());
    }
    let unread = |region| Chunk::new(region, || Err(invalid!("only the chunk's place is known")));
    let chunks = regions.into_iter().map(unread).collect();
    Joined::new(name, DType::UInt8, layout, chunks).map(drop)
}

/// Whether the boxes cut the shape along one dimension, in order. Most do, and it is quick to see.
fn are_stacked(shape: &[usize], regions: &[Vec<Range<usize>>], along: usize) -> bool {
    let follow = |reached: usize, region: &Vec<Range<usize>>| {
        let fits = |(dimension, range): (usize, &Range<usize>)| match dimension == along {
            true => range.start == reached && range.end >= reached,
            false => *range == (0..shape[dimension]),
        };
        let is_next = region.len() == shape.len() && region.iter().enumerate().all(fits);
        is_next.then(|| region[along].end)
    };
    regions.iter().try_fold(0, follow) == Some(shape[along])
}
