//! Bounds what a small file can turn into, in a format that writes ties and zero strides in full.

use std::collections::HashSet;

use tensorkeep_kernels::DType;

use crate::error::over_limit;
use crate::{Result, Tensor};

const MOST_GROWTH: u64 = 1024;
const ALWAYS_ALLOWED: u64 = 4 << 30;

/// Takes each tensor with the dtype that it is written as.
pub(crate) fn check_growth<'a>(tensors: impl Iterator<Item = (&'a Tensor, DType)>) -> Result<()> {
    let (mut seen, mut stored, mut size) = (HashSet::new(), 0_u64, 0_u64);
    for (tensor, dtype) in tensors {
        size = size.saturating_add(tensor.size_as(dtype) as u64);
        stored = stored.saturating_add(match tensor.storage().id() {
            Some(id) if seen.insert(id) => tensor.storage().size().unwrap_or(0),
            Some(_) => 0,
            None => tensor.size_as(tensor.dtype()) as u64,
        });
    }
    if size > stored.saturating_mul(MOST_GROWTH).max(ALWAYS_ALLOWED) {
        return Err(over_limit!(
            "shared views expand {stored} stored bytes into {size}; the limit is {MOST_GROWTH} times"
        ));
    }
    Ok(())
}
