use std::sync::{Mutex, PoisonError};

use tensorkeep_kernels::DType;

use crate::error::invalid;
use crate::schedule::run_lanes;
use crate::tensor::Pass;
use crate::tensor::wanted::read_ahead_side_by_side;
use crate::{Progress, Result, Tensor, Verify};

/// How two tensors' values differ.
#[derive(Clone, Copy, Default)]
pub struct Difference {
    pub count: u64,
    /// The largest absolute difference; `None` for dtypes that have no numbers.
    pub largest: Option<f64>,
}

/// Compares tensors of one shape: bit by bit if their dtypes match, and otherwise by value.
///
/// With `cast`, both are compared as they would be in that dtype.
pub fn compare(
    a: &Tensor,
    b: &Tensor,
    cast: Option<DType>,
    verify: Verify,
    progress: &Progress,
) -> Result<Difference> {
    let (a_dtype, b_dtype) = (cast.unwrap_or(a.dtype()), cast.unwrap_or(b.dtype()));
    let same_dtype = a_dtype == b_dtype;
    if a.layout().shape() != b.layout().shape()
        || !(same_dtype || (a.dtype().is_castable() && b.dtype().is_castable()))
    {
        return Err(invalid!(
            "tensors of different shapes, or of dtypes with no casts, cannot be compared"
        ));
    }
    a.check_readable(a_dtype)?;
    b.check_readable(b_dtype)?;
    let (numel, widest) = (a.layout().numel(), a_dtype.size().max(b_dtype.size()));
    let step = (a.block_size().max(b.block_size()) / widest)
        .min(numel)
        .max(1);
    let (pass, total) = (&Pass::new(verify), &Mutex::new(Difference::default()));
    let _ahead = read_ahead_side_by_side(&[vec![a], vec![b]])?;
    let concurrent = a.storage().is_concurrent() && b.storage().is_concurrent();
    run_lanes(numel.div_ceil(step), 2 * step * widest, concurrent, || {
        let (mut left, mut right) = (Vec::new(), Vec::new());
        Ok(move |index: usize| {
            let count = step.min(numel - index * step);
            for (tensor, dtype, block) in [(a, a_dtype, &mut left), (b, b_dtype, &mut right)] {
                block.resize(count * dtype.size(), 0);
                tensor.read(pass, index * step, dtype, block)?;
            }
            progress.advance(left.len() as u64);
            if !same_dtype || left != right {
                let found = compare_blocks((a_dtype, &left), (b_dtype, &right))?;
                total
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner)
                    .merge(found);
            }
            Ok(())
        })
    })?;
    pass.finish()?;
    Ok(*total.lock().unwrap_or_else(PoisonError::into_inner))
}

impl Difference {
    /// A NaN against a number is the largest difference of all.
    fn merge(&mut self, other: Difference) {
        self.count += other.count;
        self.largest = [self.largest, other.largest]
            .into_iter()
            .flatten()
            .max_by(f64::total_cmp);
    }
}

fn compare_blocks(
    (a_dtype, a): (DType, &[u8]),
    (b_dtype, b): (DType, &[u8]),
) -> Result<Difference> {
    const STEP: usize = 1024;
    let (a_width, b_width, mut found) = (a_dtype.size(), b_dtype.size(), Difference::default());
    let widen = |dtype: DType, bytes: &[u8]| -> Result<Vec<[f64; 2]>> {
        let mut wide = vec![0; bytes.len() / dtype.size() * 16];
        tensorkeep_kernels::cast(dtype, bytes, DType::Complex128, &mut wide)?;
        Ok(wide
            .as_chunks()
            .0
            .as_chunks()
            .0
            .iter()
            .map(|parts: &[[u8; 8]; 2]| parts.map(f64::from_ne_bytes))
            .collect())
    };
    for (a, b) in a.chunks(STEP * a_width).zip(b.chunks(STEP * b_width)) {
        let elements = a.chunks(a_width).zip(b.chunks(b_width));
        if !a_dtype.is_castable() {
            found.count += elements.filter(|(a, b)| a != b).count() as u64;
            continue;
        }
        for ((x, y), (a, b)) in widen(a_dtype, a)?
            .into_iter()
            .zip(widen(b_dtype, b)?)
            .zip(elements)
        {
            let same_value =
                || (0..2).all(|part| x[part] == y[part] || (x[part].is_nan() && y[part].is_nan()));
            if if a_dtype == b_dtype {
                a == b
            } else {
                same_value()
            } {
                continue;
            }
            let distance = match (wide_integer(a_dtype, a), wide_integer(b_dtype, b)) {
                (Some(a), Some(b)) => a.abs_diff(b) as f64,
                _ => (x[0] - y[0]).hypot(x[1] - y[1]).abs(),
            };
            found.merge(Difference {
                count: 1,
                largest: Some(distance),
            });
        }
    }
    Ok(found)
}

/// The integers that a float64 cannot always tell apart.
fn wide_integer(dtype: DType, element: &[u8]) -> Option<i128> {
    match dtype {
        DType::Int64 => Some(i64::from_ne_bytes(element.try_into().ok()?).into()),
        DType::UInt64 => Some(u64::from_ne_bytes(element.try_into().ok()?).into()),
        _ => None,
    }
}
