use std::cmp::Reverse;
use std::sync::Arc;

use crate::schedule::run_lanes;
use crate::tensor::wanted::{read_ahead, read_ahead_of_storages};
use crate::tensor::{Pass, Record};
use crate::{Error, Progress, Result, Storage, Tensor, Verify};

const BLOCK: usize = 512 << 10;
/// One thread reads this many bytes in a row, so that few threads decode the same chunk.
const STRETCH: usize = 8 << 20;

/// What [`verify`] found.
#[derive(Default)]
pub struct Verdict {
    pub checksummed_bytes: u64,
    /// Bytes that could be read, but have no checksum.
    pub unchecked_bytes: u64,
    /// One error for each damaged storage, with its id.
    pub damaged: Vec<(u64, Error)>,
}

/// Reads every byte of the storages. Damage is collected; other errors end it.
pub fn verify(storages: &[&Storage], progress: &Progress) -> Result<Verdict> {
    progress.expect(
        storages
            .iter()
            .filter_map(|storage| storage.size())
            .fold(0, u64::saturating_add),
    );
    let _ahead = read_ahead_of_storages(storages)?;
    let mut verdict = Verdict::default();
    for storage in storages {
        let mut check = |record: &Arc<Record>| {
            verify_record(record, progress)?;
            *if record.crc().is_some() || record.span()?.source().checks_itself() {
                &mut verdict.checksummed_bytes
            } else {
                &mut verdict.unchecked_bytes
            } += record.size();
            Ok(())
        };
        match storage.for_each_record(&mut check) {
            Err(error) if error.is_damage() => {
                verdict.damaged.push((storage.id().unwrap_or(0), error))
            }
            outcome => outcome?,
        }
    }
    Ok(verdict)
}

fn verify_record(record: &Arc<Record>, progress: &Progress) -> Result<()> {
    let (pass, size) = (&Pass::new(Verify::Always), record.size());
    pass.touch(record);
    run_lanes(
        size.div_ceil(BLOCK as u64) as usize,
        BLOCK,
        record.is_concurrent(),
        || {
            let mut scratch = vec![0; size.min(BLOCK as u64) as usize];
            Ok(move |index: usize| {
                let offset = index as u64 * BLOCK as u64;
                let block = &mut scratch[..(BLOCK as u64).min(size - offset) as usize];
                progress.advance(block.len() as u64);
                pass.read(record, offset, block)
            })
        },
    )?;
    pass.finish()
}

/// Fails as a load of the tensors would, but keeps none of their values.
/// Of a tensor that several ranks saved, it reads only the chunks that the view touches.
pub fn verify_tensors(tensors: &[Tensor]) -> Result<()> {
    let tensors = (tensors.iter().map(in_stored_order)).collect::<Result<Vec<_>>>()?;
    let ahead = read_ahead(&tensors)?;
    // Threads must stay close together, within what has been downloaded.
    let is_distant = tensors.iter().any(|tensor| tensor.storage().is_distant());
    let stretch = if is_distant { 2 * BLOCK } else { STRETCH };
    let stretches: Vec<_> = (tensors.iter())
        .flat_map(|tensor| {
            let size = tensor.size_as(tensor.dtype());
            let starts = (0..size).step_by(stretch);
            starts.map(move |start| (tensor, start..size.min(start + stretch)))
        })
        .collect();
    let concurrent = (tensors.iter()).all(|tensor| tensor.storage().is_concurrent());
    let (pass, stretches) = (&Pass::new(Verify::Always), &stretches);
    run_lanes(stretches.len(), BLOCK, concurrent, || {
        let mut scratch = vec![0; BLOCK];
        Ok(move |index: usize| {
            let (tensor, bytes) = &stretches[index];
            let dtype = tensor.dtype();
            bytes.clone().step_by(BLOCK).try_for_each(|start| {
                let block = &mut scratch[..BLOCK.min(bytes.end - start)];
                tensor.read(pass, start / dtype.size(), dtype, block)
            })
        })
    })?;
    drop(ahead);
    pass.finish()
}

/// The same elements, with the dimensions ordered so that reading goes forward through the file.
fn in_stored_order(tensor: &Tensor) -> Result<Tensor> {
    tensor.check_readable(tensor.dtype())?;
    let strides = tensor.layout().strides();
    let mut order: Vec<_> = (0..strides.len()).collect();
    order.sort_by_key(|&dimension| Reverse(strides[dimension]));
    let order: Vec<_> = order.into_iter().map(Some).collect();
    tensor.view(tensor.dtype(), tensor.layout().arrange(&order)?)
}
