//! Which indices of a `DTensor` each place on its mesh holds.

use std::ops::Range;

use crate::Result;
use crate::error::over_limit;
use crate::tensor::Dimensions;

/// A strided placement cuts a dimension into at most this many runs.
const MOST_RUNS: usize = 1 << 12;

/// How one dimension of the mesh cuts a dimension of the tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub mesh_dimension: usize,
    pub dimension: usize,
    /// The dimension is first split into this many parts, and each of those is cut. Usually 1.
    pub parts: usize,
}

/// The indices that a shard has along one dimension, as runs in the shard's own order.
pub type Runs = Vec<Range<usize>>;

/// The mesh of a `DTensor`, and its cuts in the order in which they are made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sharding {
    pub mesh: Dimensions,
    pub cuts: Vec<Cut>,
}

impl Sharding {
    /// The same with plain cuts in another order, if that is what its strided cuts stand for.
    ///
    /// FSDP2 cuts what tensor parallelism has already cut, but comes first on the mesh, and says so
    /// by a strided placement. The two readings differ only where the sizes do not divide.
    pub fn reordered(&self) -> Option<Self> {
        let mut cuts = Vec::<Cut>::new();
        for cut in self.cuts.iter().rev() {
            let (mut position, mut parts) = (0, 1_usize);
            while parts != cut.parts {
                let earlier = cuts.get(position)?;
                if earlier.dimension == cut.dimension {
                    parts = parts.checked_mul(self.mesh[earlier.mesh_dimension])?;
                }
                position += 1;
            }
            cuts.insert(position, Cut { parts: 1, ..*cut });
        }
        let mesh = self.mesh.clone();
        Some(Self { mesh, cuts })
    }

    /// For each dimension of a tensor of this shape, what the place at `coordinate` holds.
    pub fn runs(&self, shape: &[usize], coordinate: &[usize]) -> Result<Vec<Runs>> {
        let whole = |&len: &usize| Vec::from_iter((len > 0).then_some(0..len));
        let mut held: Vec<Runs> = shape.iter().map(whole).collect();
        for cut in &self.cuts {
            let runs = &held[cut.dimension];
            if cut.parts.saturating_mul(runs.len()) > MOST_RUNS {
                return Err(over_limit!(
                    "a strided shard has more than the limit of {MOST_RUNS} pieces"
                ));
            }
            let (all, mut kept) = (0..len_of(runs), Runs::new());
            let (count, index) = (
                self.mesh[cut.mesh_dimension],
                coordinate[cut.mesh_dimension],
            );
            for part in 0..cut.parts {
                let part = chunk(&all, cut.parts, part);
                keep(runs, chunk(&part, count, index), &mut kept);
            }
            held[cut.dimension] = kept;
        }
        Ok(held)
    }
}

pub fn len_of(runs: &Runs) -> usize {
    runs.iter().map(Range::len).sum()
}

/// One of `count` chunks as `torch.chunk` makes them: the last ones are short or empty.
fn chunk(whole: &Range<usize>, count: usize, index: usize) -> Range<usize> {
    let size = whole.len().div_ceil(count);
    let edge = |index: usize| whole.start + whole.len().min(size.saturating_mul(index));
    edge(index)..edge(index + 1)
}

/// Appends the indices that lie at `positions` when the runs are laid end to end.
fn keep(runs: &Runs, positions: Range<usize>, kept: &mut Runs) {
    let mut before = 0;
    for run in runs {
        let index_at = |position: usize| run.start + position.saturating_sub(before).min(run.len());
        let part = index_at(positions.start)..index_at(positions.end);
        before += run.len();
        match kept.last_mut() {
            _ if part.is_empty() => {}
            Some(last) if last.end == part.start => last.end = part.end,
            _ => kept.push(part),
        }
    }
}
