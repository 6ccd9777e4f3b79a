use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;
use std::sync::Arc;

use tensorkeep_buffer::{Buffer, BufferMut};
use tensorkeep_kernels::{DType, interrupt, pool};
use tensorkeep_store::distant::ReadAhead;

use crate::error::invalid;
use crate::schedule::run;
use crate::tensor::Pass;
use crate::tensor::wanted::extents_of;
use crate::{Result, Storage, Tensor, Verify};

/// If two threads fault the same huge page in, both clear it. Long tasks make that rare.
const TASK_SIZES: RangeInclusive<usize> = 2 << 20..=8 << 20;
/// Short tasks keep the threads close together, within what has been downloaded.
const DISTANT_TASK_SIZE: usize = 1 << 20;
/// A read takes about as long as copying this many bytes, however short it is.
const COST_OF_A_READ: usize = 16 << 10;

/// The row-major values of a tensor, as a dtype.
pub type Request<'a> = (&'a Tensor, DType);

/// Fills each destination, which must have exactly the size of its request.
pub fn read_into(mut requests: Vec<(Request, &mut [u8])>, verify: Verify) -> Result<()> {
    for ((tensor, dtype), dst) in &requests {
        tensor.check_readable(*dtype)?;
        if dst.len() != tensor.size_as(*dtype) {
            return Err(invalid!(
                "{} bytes cannot take a {dtype} tensor of shape {:?}",
                dst.len(),
                tensor.layout().shape()
            ));
        }
    }
    let concurrent = requests
        .iter()
        .all(|((tensor, _), _)| tensor.storage().is_concurrent());
    let total: usize = (requests.iter())
        .map(|(_, dst)| dst.len().max(COST_OF_A_READ))
        .sum();
    let ahead = download_in_stored_order(&mut requests)?;
    let task_size = match ahead {
        Some(_) => DISTANT_TASK_SIZE,
        None => (total / (8 * pool::num_threads())).clamp(*TASK_SIZES.start(), *TASK_SIZES.end()),
    };
    let mut blocks = requests.into_iter().flat_map(|((tensor, dtype), dst)| {
        let step = tensor.block_size();
        dst.chunks_mut(step)
            .enumerate()
            .map(move |(index, block)| ((tensor, dtype, index * step / dtype.size()), block))
    });
    let next_task = || {
        let (mut task, mut size) = (Vec::new(), 0);
        while size < task_size
            && let Some((source, block)) = blocks.next()
        {
            size += block.len().max(COST_OF_A_READ);
            task.push((source, block));
        }
        (size > 0).then_some(task)
    };
    let (tasks, pass) = (std::iter::from_fn(next_task), Pass::new(verify));
    run(tasks, concurrent && total > task_size, |task| {
        for ((tensor, dtype, first), block) in task {
            interrupt::check()?;
            tensor.read(&pass, first, dtype, block)?;
        }
        Ok(())
    })?;
    drop(ahead);
    pass.finish()
}

/// If any request is distant, sorts them as they are stored, so that neighbours share downloads.
fn download_in_stored_order(requests: &mut Vec<(Request, &mut [u8])>) -> Result<Option<ReadAhead>> {
    let tensors = requests.iter().map(|((tensor, _), _)| *tensor);
    if !tensors.clone().any(|tensor| tensor.storage().is_distant()) {
        return Ok(None);
    }
    let extents = extents_of(&tensors.collect::<Vec<_>>())?;
    let mut sorted: Vec<_> = requests.drain(..).zip(extents).collect();
    sorted.sort_by_key(|(_, extents)| extents.first().map(|(file, at)| (file.id(), at.start)));
    let extents: Vec<_>;
    (*requests, extents) = sorted.into_iter().unzip();
    ReadAhead::new(extents.concat()).map(Some)
}

/// Reads each request into new memory.
pub fn load(requests: &[Request], verify: Verify) -> Result<Vec<Buffer>> {
    let size =
        |&(tensor, dtype): &Request| tensor.check_readable(dtype).map(|()| tensor.size_as(dtype));
    let sizes = requests.iter().map(size).collect::<Result<Vec<_>>>()?;
    let mut buffers = BufferMut::many_for_overwrite(&sizes)?;
    read_into(
        requests
            .iter()
            .copied()
            .zip(buffers.iter_mut().map(|buffer| &mut **buffer))
            .collect(),
        verify,
    )?;
    Ok(buffers.into_iter().map(BufferMut::freeze).collect())
}

/// Like [`load`], but maps what lies in a file just as it is wanted. Writes to a mapping stay private.
pub fn map(requests: &[Request], verify: Verify) -> Result<Vec<Buffer>> {
    let (pass, mut mappings) = (Pass::new(verify), HashMap::new());
    let mut try_map = |&(tensor, dtype): &Request| -> Result<Option<Buffer>> {
        let Storage::Record(record) = tensor.storage() else {
            return Ok(None);
        };
        let is_mappable = tensor.is_verbatim() && !tensor.storage().is_distant();
        if dtype != tensor.dtype() || !is_mappable || tensor.layout().numel() == 0 {
            return Ok(None);
        }
        let span = record.span()?;
        let key = Arc::as_ptr(span.source()).cast::<()>();
        if let Entry::Vacant(slot) = mappings.entry(key) {
            slot.insert(
                span.source()
                    .map()
                    .map_err(|error| error.in_file(span.name()))?,
            );
        }
        pass.touch(record);
        let start = span.start() as usize + tensor.layout().offset() * dtype.size();
        Ok(mappings[&key]
            .as_ref()
            .and_then(|whole| whole.slice(start..start + tensor.size_as(dtype))))
    };
    let mapped = requests
        .iter()
        .map(&mut try_map)
        .collect::<Result<Vec<_>>>()?;
    pass.finish()?;
    let rest: Vec<_> = requests
        .iter()
        .zip(&mapped)
        .filter(|(_, found)| found.is_none())
        .map(|(&request, _)| request)
        .collect();
    let mut loaded = load(&rest, verify)?.into_iter();
    Ok(mapped
        .into_iter()
        .filter_map(|found| found.or_else(|| loaded.next()))
        .collect())
}
