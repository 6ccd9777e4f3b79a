//! Which bytes of distant files a view of a joined tensor needs.

use std::ops::Range;

use tensorkeep_store::distant::Extent;

use super::{Chunk, Joined, Region, Source, relative};
use crate::tensor::wanted::Wanted;
use crate::{Layout, Result};

/// Chunks that lie side by side are read in turns, so they are downloaded in bands of this size.
const BAND_SIZE: usize = 4 << 20;

impl Joined {
    pub(in crate::tensor) fn is_distant(&self) -> bool {
        (self.chunks.first()).is_some_and(|chunk| chunk.extent.is_some())
    }

    pub(in crate::tensor) fn whole_extents(&self) -> impl Iterator<Item = Extent> {
        let is_ours = |chunk: &&Chunk| {
            (chunk.shared_record()).is_none_or(|record| record.storage_id() == self.id)
        };
        let ours = self.chunks.iter().filter(is_ours);
        ours.filter_map(|chunk| chunk.extent.clone())
    }

    /// Adds what a view needs of the chunks. The view's elements have `width` bytes.
    pub(in crate::tensor) fn want(
        &self,
        wanted: &mut Wanted,
        view: &Layout,
        width: usize,
    ) -> Result<()> {
        let mut region = self.region_around(view, width);
        let rows = region.first().cloned().unwrap_or(0..1);
        let row_size = region.iter().skip(1).map(Range::len).product::<usize>() * self.dtype.size();
        let spans_columns = |chunk: &Chunk| {
            let lens = chunk.region.iter().map(Range::len);
            lens.skip(1).eq(self.layout.shape().iter().copied().skip(1))
        };
        let is_stacked = self.chunks_in(rows.clone()).iter().all(spans_columns);
        let band = if is_stacked {
            rows.len()
        } else {
            BAND_SIZE / row_size
        };
        for start in rows.clone().step_by(band.max(1)) {
            let band = start..rows.end.min(start + band.max(1));
            if let Some(first) = region.first_mut() {
                *first = band.clone();
            }
            for chunk in self.chunks_in(band) {
                self.want_of_chunk(wanted, chunk, &region)?;
            }
        }
        Ok(())
    }

    fn want_of_chunk(&self, wanted: &mut Wanted, chunk: &Chunk, region: &Region) -> Result<()> {
        let Some(shared) = chunk.overlap(region) else {
            return Ok(());
        };
        let tensor = match &chunk.source {
            Source::View(view) => &view.tensor,
            Source::Item(..) if shared == chunk.region => {
                wanted.whole(chunk.extent.clone());
                return Ok(());
            }
            Source::Item(_, opened)
                if opened.get().is_some() || wanted.may_open(chunk.extent.clone(), true) =>
            {
                self.open(chunk)?
            }
            Source::Item(..) => return Ok(()),
        };
        let part = tensor.layout().select(&relative(&shared, &chunk.region));
        wanted.view(tensor.storage(), &part, tensor.dtype().size())
    }

    /// The box that a view is, or else all of the rows that it touches.
    fn region_around(&self, view: &Layout, width: usize) -> Region {
        let (shape, strides) = (self.layout.shape(), self.layout.strides());
        let index_of =
            |element: usize, dimension: usize| element / strides[dimension] % shape[dimension];
        let Range { start, end } = view.extent();
        let size = self.dtype.size();
        let (first, last) = (start * width / size, (end * width - 1) / size);
        let between: Region = (0..shape.len())
            .map(|dimension| index_of(first, dimension)..index_of(last, dimension) + 1)
            .collect();
        let is_box = view.strides() == strides
            && (between.iter().map(Range::len)).eq(view.shape().iter().copied());
        let widened = |(dimension, range)| match dimension {
            1.. if !is_box => 0..shape[dimension],
            _ => range,
        };
        between.into_iter().enumerate().map(widened).collect()
    }
}
