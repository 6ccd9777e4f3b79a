use std::collections::HashSet;
use std::sync::Arc;

use super::finite::NonFinite;
use super::scan::{Stretch, Tally, scan};
use crate::schedule::run_lanes;
use crate::tensor::wanted::read_ahead_of_storages;
use crate::tensor::{Pass, Record};
use crate::{Error, Progress, Result, Storage, Tensor, Verify};

const BLOCK: usize = 512 << 10;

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
    verify_unless_sound(storages, &HashSet::new(), progress)
}

/// As [`verify`], and counts the values of each of `tensors` that are not finite, unless there is
/// damage. A storage that one of them fills is read only once.
pub fn verify_finite(
    storages: &[&Storage],
    tensors: &[Tensor],
    progress: &Progress,
) -> Result<(Verdict, Vec<NonFinite>)> {
    match scan::<NonFinite>(tensors, progress) {
        Ok(found) => {
            let whole = tensors.iter().filter(|tensor| reads_every_record(tensor));
            let sound = whole.filter_map(|tensor| tensor.storage().id()).collect();
            Ok((verify_unless_sound(storages, &sound, progress)?, found))
        }
        Err(error) if error.is_damage() => match verify(storages, progress)? {
            verdict if verdict.damaged.is_empty() => Err(error),
            verdict => Ok((verdict, Vec::new())),
        },
        Err(error) => Err(error),
    }
}

/// Whether reading the tensor reads all of the records behind its storage.
fn reads_every_record(tensor: &Tensor) -> bool {
    let (layout, mut stored) = (tensor.layout(), 0);
    let read = (layout.extent().len() * tensor.dtype().size()) as u64;
    let counted = tensor.storage().for_each_record(&mut |record| {
        stored += record.size();
        Ok(())
    });
    let fills_storage = read > 0 && layout.is_gapless() && tensor.storage().size() == Some(read);
    fills_storage && counted.is_ok() && stored == read
}

/// The storages whose ids are in `sound` are only counted.
fn verify_unless_sound(
    storages: &[&Storage],
    sound: &HashSet<u64>,
    progress: &Progress,
) -> Result<Verdict> {
    let is_unread = |storage: &&Storage| storage.id().is_none_or(|id| !sound.contains(&id));
    let unread: Vec<_> = storages.iter().copied().filter(is_unread).collect();
    progress.expect(
        unread
            .iter()
            .filter_map(|storage| storage.size())
            .fold(0, u64::saturating_add),
    );
    let _ahead = read_ahead_of_storages(&unread)?;
    let mut verdict = Verdict::default();
    for storage in storages {
        let mut check = |record: &Arc<Record>| {
            if is_unread(storage) {
                verify_record(record, progress)?;
            }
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
    (tensors.iter()).try_for_each(|tensor| tensor.check_readable(tensor.dtype()))?;
    scan::<Nothing>(tensors, &Progress::default()).map(drop)
}

struct Nothing;

impl Tally for Nothing {
    type Outcome = ();

    fn of(stretch: &mut Stretch) -> Result<Self> {
        while stretch.next_block()?.is_some() {}
        Ok(Self)
    }

    fn merge(&mut self, _next: Self) {}

    fn finish(self, _repeats: u64) {}
}
