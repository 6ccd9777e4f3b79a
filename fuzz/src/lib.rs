//! What every format's target does with whatever opens. Errors are fine; panics and hangs are not.

use std::path::Path;

use tempfile::TempDir;
use tensorkeep_buffer::Buffer;
use tensorkeep_formats::output::{Draft, Order, Sink};
use tensorkeep_formats::source::Span;
use tensorkeep_formats::tk::delta::{BaseChoice, Patch, apply_patch, check_patch};
use tensorkeep_formats::{
    Access, Checkpoint, Keep, Plan, Progress, Result, Verify, bulk, open_path, open_source,
    open_source_with, torch,
};
use tensorkeep_kernels::DType;
use tensorkeep_store::Location;

const MOST_BYTES: usize = 1 << 20;
const DELTA_BASE: &str = "tests/transforms/golden/delta-base.v1.tk";

struct Discard;

impl Sink for Discard {
    fn order(&self) -> Order {
        Order::SequentialOnCaller
    }

    fn write_at(&self, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// Opens `data` if it has `signature` at `offset`, which keeps a target on its own parser.
pub fn open_file(data: &[u8], offset: usize, signature: &[u8]) {
    if data
        .get(offset..)
        .is_some_and(|rest| rest.starts_with(signature))
    {
        _ = open_source(&Span::new(Buffer::from(data.to_vec()), "input")).and_then(use_all);
    }
}

/// Opens a folder of files, which `=====` separates in `data`.
pub fn open_folder(data: &[u8], names: &[&str]) {
    _ = open_path(write_folder(data, names).path()).and_then(use_all);
}

/// As [`open_folder`], but opens the first of the files.
pub fn open_first_of(data: &[u8], names: &[&str]) {
    _ = open_path(&write_folder(data, names).path().join(names[0])).and_then(use_all);
}

fn write_folder(mut data: &[u8], names: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for name in names {
        let end = data
            .windows(5)
            .position(|found| found == b"=====")
            .unwrap_or(data.len());
        std::fs::write(folder.path().join(name), &data[..end]).unwrap();
        data = data.get(end + 5..).unwrap_or_default();
    }
    folder
}

/// Opens `data` as a delta of one base, whatever name it records. Also patches zeros with it.
pub fn open_delta(data: &[u8]) {
    let mut access = Access::default();
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    let base = folders
        .map(|folder| folder.join(DELTA_BASE))
        .find(|path| path.exists());
    access.base = BaseChoice::At(Location::local(base.unwrap()));
    let source = Span::new(Buffer::from(data.to_vec()), "input");
    let Ok(checkpoint) = open_source_with(&source, &access) else {
        return;
    };
    for entry in checkpoint.contents.entries.iter().take(32) {
        let (tensor, start) = (&entry.tensor, 0);
        let mut zeros = vec![0; tensor.size_as(tensor.dtype()).min(MOST_BYTES)];
        let memory = &zeros[..];
        _ = check_patch(&[Patch {
            tensor,
            start,
            memory,
        }]);
        let memory = &mut zeros[..];
        _ = apply_patch(vec![Patch {
            tensor,
            start,
            memory,
        }]);
    }
    _ = use_all(checkpoint);
}

fn use_all(checkpoint: Checkpoint) -> Result<()> {
    let entries = &checkpoint.contents.entries;
    let sizes = entries.iter().map(|entry| {
        entry
            .tensor
            .size_as(entry.tensor.dtype())
            .max(entry.tensor.storage().size().unwrap_or(0) as usize)
    });
    if sizes.fold(0, usize::saturating_add) > MOST_BYTES {
        return Ok(());
    }
    let progress = Progress::default();
    bulk::verify(&checkpoint.storages(), &progress)?;
    for entry in entries {
        _ = bulk::compare(
            &entry.tensor,
            &entry.tensor,
            None,
            Verify::Always,
            &progress,
        );
    }
    let plan = Plan::new(entries, Some(DType::Float16), Keep::WholeStorages)?;
    let requests: Vec<_> = plan
        .storages
        .iter()
        .map(|planned| (&planned.source, planned.dtype))
        .collect();
    bulk::load(&requests, Verify::Never)?;
    torch::draft(checkpoint.contents, checkpoint.root, None)?.write(&Discard, &progress)
}
