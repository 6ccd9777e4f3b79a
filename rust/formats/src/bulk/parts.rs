//! Reading for destinations that the host cannot write directly, such as a GPU's memory.

use std::ops::Range;

use super::Request;
use crate::schedule::run;
use crate::tensor::Pass;
use crate::tensor::wanted::read_ahead;
use crate::{Result, Verify};

/// Fills a buffer that is as long as its part.
pub type ReadPart<'a> = &'a dyn Fn(&mut [u8]) -> Result<()>;

/// Cuts the requests into parts of at most `part_size` bytes, a multiple of every element's size.
/// `deliver` gets each, on any thread, with the index of its request and its range of bytes.
pub fn read_in_parts(
    requests: &[Request],
    part_size: usize,
    verify: Verify,
    deliver: impl Fn(usize, Range<usize>, ReadPart) -> Result<()> + Sync,
) -> Result<()> {
    requests
        .iter()
        .try_for_each(|(tensor, dtype)| tensor.check_readable(*dtype))?;
    let concurrent = requests
        .iter()
        .all(|(tensor, _)| tensor.storage().is_concurrent());
    let parts = requests
        .iter()
        .enumerate()
        .flat_map(|(index, (tensor, dtype))| {
            let size = tensor.size_as(*dtype);
            (0..size)
                .step_by(part_size)
                .map(move |start| (index, start..size.min(start + part_size)))
        });
    let ahead = read_ahead(requests.iter().map(|(tensor, _)| *tensor))?;
    let pass = Pass::new(verify);
    run(parts, concurrent, |(index, range)| {
        let ((tensor, dtype), start) = (requests[index], range.start);
        let step = tensor.block_size();
        deliver(index, range, &|part| {
            (start..)
                .step_by(step)
                .zip(part.chunks_mut(step))
                .try_for_each(|(at, block)| tensor.read(&pass, at / dtype.size(), dtype, block))
        })
    })?;
    drop(ahead);
    pass.finish()
}
