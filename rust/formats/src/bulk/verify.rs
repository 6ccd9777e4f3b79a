use std::sync::Arc;

use crate::schedule::run_lanes;
use crate::tensor::{Pass, Record};
use crate::{Error, Progress, Result, Storage, Verify};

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
    const BLOCK: u64 = 512 << 10;
    let (pass, size) = (&Pass::new(Verify::Always), record.size());
    pass.touch(record);
    run_lanes(
        size.div_ceil(BLOCK) as usize,
        BLOCK as usize,
        record.is_concurrent(),
        || {
            let mut scratch = vec![0; size.min(BLOCK) as usize];
            Ok(move |index: usize| {
                let offset = index as u64 * BLOCK;
                let block = &mut scratch[..BLOCK.min(size - offset) as usize];
                progress.advance(block.len() as u64);
                pass.read(record, offset, block)
            })
        },
    )?;
    pass.finish()
}
