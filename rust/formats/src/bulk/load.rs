use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use tensorkeep_buffer::{Buffer, BufferMut};
use tensorkeep_kernels::DType;

use crate::error::invalid;
use crate::schedule::run;
use crate::tensor::Pass;
use crate::{Result, Storage, Tensor, Verify};

/// One huge page: two threads that fault the same page in would both clear it.
const TASK: usize = 2 << 20;

/// The row-major values of a tensor, as a dtype.
pub type Request<'a> = (&'a Tensor, DType);

/// Fills each destination, which must have exactly the size of its request.
pub fn read_into(requests: Vec<(Request, &mut [u8])>, verify: Verify) -> Result<()> {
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
    let tasks = requests.into_iter().flat_map(|((tensor, dtype), dst)| {
        let task = tensor.block_size().max(TASK);
        dst.chunks_mut(task)
            .enumerate()
            .map(move |(index, part)| (tensor, dtype, index * task, part))
    });
    let pass = Pass::new(verify);
    run(tasks, concurrent, |(tensor, dtype, start, part)| {
        let step = tensor.block_size();
        let mut blocks = part.chunks_mut(step).enumerate();
        blocks.try_for_each(|(index, block)| {
            tensor.read(&pass, (start + index * step) / dtype.size(), dtype, block)
        })
    })?;
    pass.finish()
}

/// Reads each request into new memory.
pub fn load(requests: &[Request], verify: Verify) -> Result<Vec<Buffer>> {
    let allocate = |&(tensor, dtype): &Request| -> Result<BufferMut> {
        tensor.check_readable(dtype)?;
        Ok(BufferMut::for_overwrite(tensor.size_as(dtype))?)
    };
    let mut buffers = requests.iter().map(allocate).collect::<Result<Vec<_>>>()?;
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
        if dtype != tensor.dtype() || !tensor.is_verbatim() || tensor.layout().numel() == 0 {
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
